"""Counting features: how often a key was seen, and its smoothed label rate.

A key is a hash of one to three columns (whole texts, IDs, numbers or their bins). Such a set of columns is a feature
cross. A key's top bits name its cross, so one table holds them all. A training row reads counts that leave out its own
fold (see `folds.py`), and serving reads the counts of all training rows.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from embedforest.features.cross_codes import COARSE_BINS, FINE_BINS
from embedforest.features.text import mix
from embedforest.jit import kernel, prefetch

CROSS_SHIFT = np.uint64(52)
ROWS_AHEAD = 2  # look-ups prefetch for a later row, since most cells lie in no cache


def cross_edges(sample: np.ndarray) -> np.ndarray:
    """For each number, the 15 edges of its fine bins. Every fourth is also an edge of the coarse bins."""
    edges = np.full((sample.shape[1], FINE_BINS - 1), np.inf, np.float32)
    for own, column in zip(edges, sample.T, strict=True):
        if len(known := column[~np.isnan(column)]):
            own[:] = np.quantile(known, np.arange(1, FINE_BINS) / FINE_BINS, method="lower")
    return edges


@kernel
def make_keys(value_hashes: np.ndarray, numbers: np.ndarray, crosses: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Keys as (rows, crosses). `cross_codes.py` says how a cross lists its columns, and `edges` are `cross_edges`."""
    (n_rows, n_fields), n_numbers = value_hashes.shape, numbers.shape[1]
    first_coarse, first_fine = n_fields + n_numbers, n_fields + 2 * n_numbers
    keys = np.empty((n_rows, len(crosses)), np.uint64)
    for i in range(n_rows):
        for k in range(len(crosses)):
            key = np.uint64(k)
            for part in range(crosses.shape[1]):
                code = crosses[k, part]
                if code >= first_coarse:
                    j, below = code - (first_fine if code >= first_fine else first_coarse), 0
                    for edge in range(FINE_BINS - 1):
                        below += numbers[i, j] > edges[j, edge]
                    if code < first_fine:
                        below //= FINE_BINS // COARSE_BINS
                    key = mix(key, np.uint64(FINE_BINS if np.isnan(numbers[i, j]) else below))
                elif code >= n_fields:
                    number = numbers[i, code - n_fields]
                    number = np.float32(np.inf) if np.isnan(number) else number + np.float32(0)
                    key = mix(key, np.uint64(np.float32(number).view(np.uint32)))
                elif code >= 0:
                    key = mix(key, value_hashes[i, code])
            keys[i, k] = np.uint64(k + 1) << CROSS_SHIFT | key >> np.uint64(12)
    return keys


def crosses_of(codes: Iterable[Sequence[int]]) -> np.ndarray:
    return np.array([[*cross, -1, -1][:3] for cross in codes], np.int64).reshape(-1, 3)


def cross_of(keys: np.ndarray) -> np.ndarray:
    return (keys >> CROSS_SHIFT).astype(np.int64) - 1


def build_index(keys: np.ndarray) -> np.ndarray:
    """An open-addressed table (cells, 2) of key and entry number, at most half full. Key 0 marks an empty cell."""
    index = np.zeros((1 << (2 * len(keys)).bit_length(), 2), np.uint64)
    _fill_index(keys, index)
    return index


@kernel
def _fill_index(keys: np.ndarray, index: np.ndarray) -> None:
    mask = np.uint64(len(index) - 1)
    for entry in range(len(keys)):
        cell = keys[entry] & mask
        while index[cell, 0] != 0:
            cell = (cell + np.uint64(1)) & mask
        index[cell, 0], index[cell, 1] = keys[entry], entry + 1


@kernel
def find_entries(keys: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Each key's entry: 1 more than its place among the keys that were indexed, or 0 for any other key."""
    mask = np.uint64(len(index) - 1)
    entries = np.empty(keys.shape, np.int32)
    for i in range(keys.shape[0]):
        coming = min(i + ROWS_AHEAD, len(keys) - 1)
        for k in range(keys.shape[1]):
            prefetch(index, 2 * np.int64(keys[coming, k] & mask))
        for k in range(keys.shape[1]):
            cell = keys[i, k] & mask
            while index[cell, 0] != keys[i, k] and index[cell, 0] != 0:
                cell = (cell + np.uint64(1)) & mask
            entries[i, k] = index[cell, 1]
    return entries


@kernel
def accumulate(entries: np.ndarray, folds: np.ndarray, terms: np.ndarray, sums: np.ndarray) -> None:
    """Add each row's terms (its weight, then its weight times each target) to sums (entries, folds, terms)."""
    for i in range(entries.shape[0]):
        for k in range(entries.shape[1]):
            for t in range(terms.shape[1]):
                sums[entries[i, k], folds[i], t] += terms[i, t]


@kernel
def counting_features(
    sums: np.ndarray,
    totals: np.ndarray,
    visible: np.ndarray,
    strength: float,
    entries: np.ndarray,
    fold_tables: np.ndarray,
) -> np.ndarray:
    """By entry and out-of-fold table: the count, then each rate less the prior; NaN if the table never saw the key.

    `totals` (folds, terms) sums every row, and `visible` (tables, folds) weighs the folds that each table reads. Counts
    are scaled up to the whole log, and rates shrink as if `strength` more rows had the table's own prior.
    """
    n_folds, n_terms = totals.shape
    fold_table_totals = np.zeros((len(visible), n_terms))
    for fold_table in range(len(visible)):
        for fold in range(n_folds):
            for t in range(n_terms):
                fold_table_totals[fold_table, t] += visible[fold_table, fold] * totals[fold, t]
    features = np.empty((len(entries), n_terms), np.float32)
    for i in range(len(entries)):
        entry, fold_table, count = entries[i], fold_tables[i], 0.0
        for t in range(n_terms):
            seen = 0.0
            for fold in range(n_folds):
                seen += visible[fold_table, fold] * sums[entry, fold, t]
            if t == 0:
                count = seen if entry and seen else np.nan
                features[i, 0] = count * fold_table_totals[-1, 0] / fold_table_totals[fold_table, 0]
            else:
                features[i, t] = (
                    seen - count * fold_table_totals[fold_table, t] / fold_table_totals[fold_table, 0]
                ) / (count + strength)
    return features


@kernel
def read_counts(entries: np.ndarray, fold_tables: np.ndarray, table: np.ndarray, tabular: np.ndarray) -> None:
    """Copy each row's counting features from its out-of-fold table to the first columns of `tabular`."""
    width = table.shape[2]
    for i in range(entries.shape[0]):
        coming = min(i + ROWS_AHEAD, len(entries) - 1)
        for k in range(entries.shape[1]):
            prefetch(table, (np.int64(entries[coming, k]) * table.shape[1] + fold_tables[coming]) * width)
        for k in range(entries.shape[1]):
            for t in range(width):
                tabular[i, k * width + t] = table[entries[i, k], fold_tables[i], t]


def vocabulary_of(keys: np.ndarray, counts: np.ndarray, crosses: range) -> np.ndarray:
    """Each entry's rank from 1 among the IDs of its feature cross, the most frequent first.

    An ID seen once takes rank 0, so that its embedding is trained for the unseen IDs that will land there.
    """
    ranks = np.zeros(len(keys) + 1, np.int32)
    cross = cross_of(keys)
    for wanted in crosses:
        members = np.flatnonzero((cross == wanted) & (counts > 1))
        top = members[np.argsort(-counts[members], kind="stable")]
        ranks[top + 1] = np.arange(1, len(top) + 1)
    return ranks
