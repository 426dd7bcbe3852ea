"""A linear layer over a forest's leaves (the paper's section 7), folded into the leaf values.

Each row is a one-hot vector of the leaves that it reaches. The weights start at the leaves' own values, and learn in
one pass of Adagrad over rows that the forest never saw. Each batch is scored before it is learned from, so those
scores are held out from the layer too.
"""

from dataclasses import replace

import numpy as np

from embedforest.jit import kernel
from embedforest.tasks.levels import level_of
from embedforest.tasks.target import Target, WeightedLabels, group_numbers
from embedforest.trees import Forest
from embedforest.trees.nodes import MISSING_BIN, MISSING_RIGHT

RATES = np.array([0.01, 0.04, 0.16, 0.64])  # each is tried; divided by the trees, since all of them move at once
BATCHES = 64
MAX_LEAVES_READ = 30_000_000  # rows x trees


@kernel
def _leaves(
    roots: np.ndarray,
    column: np.ndarray,
    threshold: np.ndarray,
    missing: np.ndarray,
    left: np.ndarray,
    bin_indices: np.ndarray,
) -> np.ndarray:
    """The node that each row reaches in each tree, as (trees, rows)."""
    reached = np.empty((len(roots), len(bin_indices)), np.int64)
    for tree in range(len(roots)):
        for row in range(len(bin_indices)):
            node = roots[tree]
            while left[node] >= 0:
                bin_index = bin_indices[row, column[node]]
                right = missing[node] == MISSING_RIGHT if bin_index == MISSING_BIN else bin_index > threshold[node]
                node = roots[tree] + left[node] + right
            reached[tree, row] = node
    return reached


@kernel
def _add_scores(reached: np.ndarray, output: np.ndarray, moves: np.ndarray, scores: np.ndarray) -> None:
    """`moves` is (nodes, rates), and `scores` (rows, outputs, rates)."""
    for tree in range(len(reached)):
        for row in range(reached.shape[1]):
            for rate in range(moves.shape[1]):
                scores[row, output[tree], rate] += moves[reached[tree, row], rate]


@kernel
def _learn(
    reached: np.ndarray,
    output: np.ndarray,
    gradients: np.ndarray,
    rates: np.ndarray,
    squares: np.ndarray,
    moves: np.ndarray,
) -> None:
    for tree in range(len(reached)):
        for row in range(reached.shape[1]):
            leaf = reached[tree, row]
            squares[leaf] += gradients[row, output[tree], 0] ** 2
            step = 1 / np.sqrt(squares[leaf])
            for rate in range(len(rates)):
                moves[leaf, rate] -= rates[rate] * step * gradients[row, output[tree], rate]


def fit_leaf_layer(
    target: Target, forest: Forest, bin_indices: np.ndarray, raw: np.ndarray, labelled: WeightedLabels
) -> tuple[Forest, np.ndarray]:
    """The forest with new leaf values, and the rows' held-out scores. `raw` holds their scores before the layer."""
    nodes, group = forest.nodes, group_numbers(labelled.groups)
    rates = RATES * forest.n_outputs / max(forest.n_trees, 1)
    moves, squares = np.zeros((len(nodes.value), len(rates))), np.ones(len(nodes.value))
    scores = np.repeat(raw.astype(np.float64)[..., None], len(rates), axis=2)
    weights = labelled.weights / (labelled.weights.mean() or 1)
    n_rows = min(len(raw), MAX_LEAVES_READ // max(forest.n_trees, 1))
    ends = np.unique(np.searchsorted(group, group[np.linspace(0, n_rows - 1, BATCHES).astype(int)], side="right"))
    for rows in map(slice, [0, *ends[:-1]], ends):
        reached = _leaves(
            nodes.start[:-1], nodes.feature, nodes.threshold, nodes.missing, nodes.left, bin_indices[rows]
        )
        _add_scores(reached, nodes.output, moves, scores[rows])
        batch = labelled.labels[rows], group[rows], weights[rows]
        gradients = [target.row_gradients(each, *batch) for each in _by_rate(scores[rows])]
        _learn(reached, nodes.output, np.stack(gradients, 2), rates, squares, moves)
    best = np.argmin([target.training_losses(each, labelled)[0].sum() for each in _by_rate(scores)])
    layered = Forest(replace(nodes, value=nodes.value + moves[:, best]))
    unread = slice(ends[-1], None)
    scores[unread, :, best] += layered.predict_binned(bin_indices[unread]) - forest.predict_binned(bin_indices[unread])
    return layered, scores[..., best]


def forward_scores(
    target: Target,
    forest: Forest,
    bin_indices: np.ndarray,
    raw: np.ndarray,
    labelled: WeightedLabels,
    times: np.ndarray,
) -> np.ndarray:
    """Scores that show what the layer gains on later rows: the newer half's are from a layer fitted on the older."""
    group = group_numbers(labelled.groups)
    older, scores = times[np.searchsorted(group, group)] < np.median(times), raw.copy()
    if older.any() and not older.all():
        own, newer = labelled.take(older), bin_indices[~older]
        level = level_of(target, raw[older], own) if target.has_level else 0.0
        layered, _ = fit_leaf_layer(target, forest, bin_indices[older], raw[older] + level, own)
        scores[~older] += layered.predict_binned(newer) - forest.predict_binned(newer)
    return scores


def _by_rate(scores: np.ndarray) -> np.ndarray:
    return np.moveaxis(scores, 2, 0)
