"""Fitting `Sequences`. Each out-of-fold table has embeddings of its own, from only the rows that it may read.

That goes for the embeddings from the lists too: a later row's list shows which candidate an earlier row clicked.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse

from embedforest.features.counting import build_index
from embedforest.features.derived.attention import Attention, Settings, Weights
from embedforest.features.derived.sequences import (
    MAX_ITEMS,
    WIDTH,
    Listed,
    Sequences,
    listed_entries,
    listed_keys,
    sequence_fields,
)
from embedforest.features.folds import is_among
from embedforest.features.text import mix
from embedforest.fitting.linear_models import TrainingRows
from embedforest.runtime.progress import say
from embedforest.tasks.target import WeightedLabels

MAX_ROWS, MAX_LISTED = 4_000_000, 1 << 25  # rows, and items in all their lists
MAX_FACTORISED = 1 << 21  # items in the lists that one table's first embeddings come from
MAX_CELLS = 1 << 26  # in all tables' embeddings
RARITY = 0.2  # each item counts as if it had this share of the mean count more, so that rare ones lead no axis
TRIED = (
    Settings(0.03, 0.003, 2.0, 1.0, (0.5, 0.5), True),  # to adjust what the lists show
    Settings(0.2, 0.005, 0.3, 0.01, (1.0, 0.0), False),  # to learn from the labels, if the lists show nothing
)
TELLING_ITEMS, TELLING_ERRORS = 5, 5.0  # so many equal items are no chance, nor a gap of so many standard errors
MAX_EPOCHS, PATIENCE = 12, 2
MIN_GAIN = 2e-4  # the share of the loss that an epoch must save to count


class Examples(NamedTuple):
    listed: Listed
    labelled: WeightedLabels  # with a mean weight of 1
    folds: np.ndarray


def _newest_items(listed: Listed) -> tuple[np.ndarray, np.ndarray]:
    """Each row's newest items, end to end, and how many it has."""
    sizes = np.minimum(np.diff(listed.spans).ravel(), MAX_ITEMS)
    return listed.items[np.arange(sizes.sum()) + np.repeat(listed.spans[:, 1] - sizes.cumsum(), sizes)], sizes


def _read(training: TrainingRows, fields: np.ndarray, sequence: int, limit: int) -> Examples:
    blocks = []
    for block in training.blocks("read sequences", limit):
        keys = listed_keys(block.rows.data, block.rows.spans, fields, sequence)
        blocks.append((keys.candidates, *_newest_items(keys), *block.labelled, block.folds))
    candidates, items, sizes, labels, weights, groups, folds = map(np.concatenate, zip(*blocks, strict=True))
    spans = np.column_stack([sizes.cumsum() - sizes, sizes.cumsum()])
    return Examples(
        Listed(candidates, spans, items), WeightedLabels(labels, weights / (weights.mean() or 1), groups), folds
    )


def _vocabulary(listed: Listed, room: int) -> np.ndarray:
    """The commonest keys, among those that occur twice."""
    keys, counts = np.unique(np.concatenate([listed.candidates, listed.items]), return_counts=True)
    return keys[np.argsort(-counts, kind="stable")[: min(room, (counts > 1).sum())]]


def neighbour_embeddings(listed: Listed, rows: np.ndarray, n_entries: int) -> np.ndarray:
    """Unit vectors that are alike for items that are listed together, or zeros for an item in none of these rows.

    They are the leading singular vectors of the lists-by-items matrix, normalised as in spectral clustering.
    """
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    rows = rows[np.diff(listed.spans[rows]).cumsum() <= MAX_FACTORISED]
    items, sizes = _newest_items(listed._replace(spans=listed.spans[rows]))
    embeddings = np.zeros((n_entries, WIDTH), np.float32)
    if not items.any():
        return embeddings
    counts = np.bincount(items, minlength=n_entries)
    values = (items > 0) / np.sqrt(np.repeat(sizes, sizes) * (counts[items] + counts[counts > 0].mean() * RARITY))
    matrix = sparse.csr_array((values.astype(np.float32), items, np.append(0, sizes.cumsum())), (len(rows), n_entries))
    _, strengths, axes = randomized_svd(matrix, WIDTH + 1, n_iter=4, power_iteration_normalizer="LU", random_state=0)
    weights = np.sqrt(np.maximum(strengths**2 - strengths[-1] ** 2, 0))  # the last is taken for noise
    embeddings[:, : len(axes) - 1] = (axes.T * weights)[:, 1:]  # the first axis only says how common an item is
    embeddings[0] = embeddings[counts == 0] = 0
    return normalize(embeddings)


def lists_show_labels(training: TrainingRows, examples: Examples) -> bool:
    """Whether a row's label goes with its list and candidate turning up, as a list, in a row that its table reads.

    That happens when a user's rows lie in several folds, and a clicked candidate joins the user's later lists.
    """
    (listed, labelled, folds), ends = examples, examples.listed.spans[:, 1]
    rows = np.flatnonzero(np.diff(listed.spans).ravel() >= TELLING_ITEMS)
    last = [listed.items[ends[rows] - back].astype(np.uint64) for back in range(TELLING_ITEMS, 0, -1)]
    own, continued = reduce(mix, last), reduce(mix, [*last[1:], listed.candidates[rows].astype(np.uint64)])
    found = np.zeros(len(rows), bool)
    for fold, reads in enumerate(training.folds.visible()[:-1]):
        found[folds[rows] == fold] = is_among(continued[folds[rows] == fold], own[reads[folds[rows]] > 0])
    labels = labelled.labels[rows]
    if not found.any() or not labels.std():
        return False
    return bool(abs(labels[found].mean() - labels.mean()) > TELLING_ERRORS * labels.std() / np.sqrt(found.sum()))


def _choose_schedule(
    training: TrainingRows, examples: Examples, neighbours: np.ndarray, base: np.ndarray
) -> tuple[Settings, int]:
    """The settings and the epochs that do best on the last fold, for that fold's own table."""
    (listed, labelled, folds), target, last = examples, training.target, training.folds.count - 1
    held, row_weights = np.flatnonzero(folds == last), labelled.weights * training.folds.visible()[last, folds]
    labels, weights, groups = labelled.take(held)
    best = (np.inf, TRIED[0], 1)
    for settings in TRIED if weights.any() else ():
        model, losses = Attention(neighbours, base[last], target.link, settings), list[float]()
        kept = 0
        while len(losses) < min(MAX_EPOCHS, kept + 1 + PATIENCE):
            model.learn(listed, labelled.labels, row_weights)
            losses.append(float(target.row_losses(model.scores(listed, held), labels, groups) @ weights))
            kept = len(losses) - 1 if losses[-1] < (1 - MIN_GAIN) * losses[kept] else kept
        best = min(best, (losses[kept], settings, kept + 1))
    return best[1:]


def _fit_tables(
    training: TrainingRows, name: str, examples: Examples, n_entries: int, base: np.ndarray
) -> list[Weights]:
    (listed, labelled, folds), visible = examples, training.folds.visible()
    if leaks := not training.folds.edges and lists_show_labels(training, examples):
        say(
            f"Lists in {name} show other rows' labels, so items are compared only by what the labels teach. "
            "To learn from the lists too, set data.time, or set data.group to the user."
        )
    read_rows = (np.empty(0, int) if leaks else np.flatnonzero(reads[folds]) for reads in visible)
    neighbours = [neighbour_embeddings(listed, rows, n_entries) for rows in read_rows]
    settings, epochs = _choose_schedule(training, examples, neighbours[-2], base)
    tables = []
    for table, reads in enumerate(visible):
        model = Attention(neighbours[table], base[table], training.target.link, settings)
        for _ in range(epochs):
            model.learn(listed, labelled.labels, labelled.weights * reads[folds])
        tables.append(model.weights)
        training.progress("sequence embeddings", (table + 1) * len(folds), len(visible) * len(folds))
    return tables


def fit_sequences(training: TrainingRows, base: np.ndarray) -> tuple[Sequences, int]:
    """Also returns the most rows that it reads. `base` is each out-of-fold table's best constant score."""
    fields, sample = sequence_fields(training.inputs), training.sample.rows
    room, limits = MAX_CELLS // (len(fields) * len(base) * 2 * WIDTH), []
    vocabularies, embeddings, age_weights, gains = [], [np.zeros((len(base), 1, 2, WIDTH), np.float32)], [], []
    for sequence, name in enumerate(training.inputs.sequence_kind.columns):
        sizes = np.diff(listed_keys(sample.data, sample.spans, fields, sequence).spans).clip(max=MAX_ITEMS)
        limits.append(min(MAX_ROWS, int(MAX_LISTED / max(sizes.mean(), 1))))
        examples = _read(training, fields, sequence, limits[-1])
        vocabularies.append(_vocabulary(examples.listed, room))
        examples = examples._replace(listed=listed_entries(examples.listed, build_index(vocabularies[-1])))
        tables = _fit_tables(training, name, examples, len(vocabularies[-1]) + 1, base)
        embeddings.append(np.stack([table.embeddings[1:] for table in tables]))
        age_weights.append(np.stack([table.age_weights for table in tables]))
        gains.append(np.stack([table.gains for table in tables]))
    index = build_index(np.concatenate(vocabularies))
    fitted = np.concatenate(embeddings, axis=1), np.stack(age_weights, axis=1), np.stack(gains, axis=1)
    return Sequences(fields, index, *fitted), min(limits)
