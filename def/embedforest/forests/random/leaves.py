"""Grown trees in the tree format, with Sift's smoothing and logistic function applied to their leaves."""

import numpy as np
from scipy.special import expit, logit

from embedforest.forests.random.candidates import EVERY_BIN, GRIDS
from embedforest.forests.random.growth import Grower, NodeSplits
from embedforest.forests.random.splits import ABSENT, BRANCHES, COUNT, LEFT, RIGHT, STATS, SUM, WEIGHT
from embedforest.trees import Nodes
from embedforest.trees.nodes import MISSING_RIGHT

_TINY = 1e-300


def smoothed(own: np.ndarray, parent: np.ndarray) -> np.ndarray:
    """The mean of a leaf's rate and its parent's, weighted by their sample counts."""
    return (own[:, SUM] + parent[:, SUM]) / np.maximum(own[:, WEIGHT] + parent[:, WEIGHT], _TINY)


def logistic(rates: np.ndarray, overall_rate: float, steepness: float) -> np.ndarray:
    """Sift's logistic function, on the log odds: it passes 1/2 at the overall rate, however rare positives are."""
    return expit(steepness * (logit(rates.clip(0, 1)) - logit(np.clip(overall_rate, 1e-12, 1 - 1e-12))))


def _gain(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The weighted variance that is removed by splitting rows into these two tallies."""
    difference = first[:, SUM] * second[:, WEIGHT] - second[:, SUM] * first[:, WEIGHT]
    weights = first[:, WEIGHT] * second[:, WEIGHT] * (first[:, WEIGHT] + second[:, WEIGHT])
    return difference**2 / np.maximum(weights, _TINY)


def as_nodes(grower: Grower, roots: np.ndarray, splits: NodeSplits, overall_rate: float) -> Nodes:
    """The trees, each with an output of its own.

    A three-way split is two binary ones: the first sends missing values right, and its left child makes the cut.
    """
    settings, candidates, n_trees, n_splits = grower.settings, grower.candidates, len(roots), len(splits.node)
    left, right, absent = (splits.children[:, branch] for branch in (LEFT, RIGHT, ABSENT))
    tallies = np.concatenate([roots, splits.children.reshape(-1, STATS), left + right])
    parents = np.concatenate([roots, np.repeat(left + right + absent, BRANCHES, axis=0), left + right])
    if not settings.smoothing:  # only an empty branch takes its parent's rate
        parents = parents * (tallies[:, COUNT, None] == 0)
    value = np.where(tallies[:, COUNT] + parents[:, COUNT] > 0, smoothed(tallies, parents), overall_rate)
    if grower.gini and settings.steepness:
        value = logistic(value, overall_rate, settings.steepness)
    fields = {name: np.full(len(tallies), -1) for name in ("feature", "missing", "left", "right")}
    fields |= {"threshold": 0 * value, "gain": 0 * value, "value": value, "cover": tallies[:, WEIGHT]}

    def link(at: np.ndarray, which: np.ndarray | slice, **columns: np.ndarray) -> None:
        for name, column in columns.items():
            fields[name][at[which]] = np.broadcast_to(column, n_splits)[which]

    column, cut = splits.grid // GRIDS, candidates.cuts[splits.grid, splits.last_left]
    first_child, branches = n_trees + BRANCHES * np.arange(n_splits), candidates.branches[column]
    inner = n_trees + BRANCHES * n_splits + np.arange(n_splits)
    scale = 2 if grower.gini else 1  # Gini impurity is twice the variance of a 0 or 1
    link(
        np.where(branches, inner, splits.node),
        slice(None),
        feature=column,
        threshold=cut + 0.5,
        missing=(~branches & (candidates.medians[column] > cut)) * MISSING_RIGHT,
        left=first_child + LEFT,
        right=first_child + RIGHT,
        gain=scale * _gain(left, right),
    )
    link(
        splits.node,
        branches,
        feature=column,
        threshold=np.array(EVERY_BIN + 0.5),
        missing=np.array(MISSING_RIGHT),
        left=np.where(right[:, COUNT] > 0, inner, first_child + LEFT),
        right=first_child + ABSENT,
        gain=scale * _gain(left + right, absent),
    )
    trees = np.arange(n_trees)
    return Nodes.from_links(fields, trees, trees, np.zeros(n_trees), grower.bin_indices.shape[1])
