"""Counting features: how often a key was seen, and its smoothed label rate.

A key is a hash of one to three atoms (whole texts, IDs or numbers). Its top bits name its family, the columns it was
made from, so one table holds every family. Training rows are dealt into slots, and a row reads the table through its
slot's view, which leaves out that slot: see `slots.py`. Serving reads the view of all rows.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from embedforest.features.text import mix
from embedforest.jit import kernel

FAMILY_SHIFT = np.uint64(52)


@kernel
def make_keys(whole: np.ndarray, numbers: np.ndarray, families: np.ndarray) -> np.ndarray:
    """Keys (rows, families). A family lists up to three atoms, fields first and then numbers, padded with -1."""
    n_rows, n_fields = whole.shape
    keys = np.empty((n_rows, len(families)), np.uint64)
    for i in range(n_rows):
        for k in range(len(families)):
            key = np.uint64(k)
            for part in range(families.shape[1]):
                atom = families[k, part]
                if atom >= n_fields:
                    number = numbers[i, atom - n_fields]
                    number = np.float32(np.inf) if np.isnan(number) else number + np.float32(0)
                    key = mix(key, np.uint64(np.float32(number).view(np.uint32)))
                elif atom >= 0:
                    key = mix(key, whole[i, atom])
            keys[i, k] = np.uint64(k + 1) << FAMILY_SHIFT | key >> np.uint64(12)
    return keys


def families_of(atoms: Iterable[Sequence[int]]) -> np.ndarray:
    return np.array([[*family, -1, -1][:3] for family in atoms], np.int64).reshape(-1, 3)


def family_of(keys: np.ndarray) -> np.ndarray:
    return (keys >> FAMILY_SHIFT).astype(np.int64) - 1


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
        for k in range(keys.shape[1]):
            cell = keys[i, k] & mask
            while index[cell, 0] != keys[i, k] and index[cell, 0] != 0:
                cell = (cell + np.uint64(1)) & mask
            entries[i, k] = index[cell, 1]
    return entries


@kernel
def accumulate(entries: np.ndarray, slots: np.ndarray, terms: np.ndarray, sums: np.ndarray) -> None:
    """Add each row's terms (its weight, then its weight times each target) to sums (entries, slots, terms)."""
    for i in range(entries.shape[0]):
        for k in range(entries.shape[1]):
            for t in range(terms.shape[1]):
                sums[entries[i, k], slots[i], t] += terms[i, t]


@kernel
def counting_features(
    sums: np.ndarray, totals: np.ndarray, visible: np.ndarray, strength: float, entries: np.ndarray, views: np.ndarray
) -> np.ndarray:
    """For each entry and its view: the count, then each rate above the prior; NaN for a key that the view never saw.

    `totals` (slots, terms) sums every row; `visible` (views, slots) says which slots each view reads. Counts are
    scaled up to the whole log, and rates shrink as if `strength` more rows had the view's own prior.
    """
    n_slots, n_terms = totals.shape
    view_totals = np.zeros((len(visible), n_terms))
    for view in range(len(visible)):
        for slot in range(n_slots):
            for t in range(n_terms):
                view_totals[view, t] += visible[view, slot] * totals[slot, t]
    features = np.empty((len(entries), n_terms), np.float32)
    for i in range(len(entries)):
        entry, view, count = entries[i], views[i], 0.0
        for t in range(n_terms):
            seen = 0.0
            for slot in range(n_slots):
                seen += visible[view, slot] * sums[entry, slot, t]
            if t == 0:
                count = seen if entry and seen else np.nan
                features[i, 0] = count * view_totals[-1, 0] / view_totals[view, 0]
            else:
                features[i, t] = (seen - count * view_totals[view, t] / view_totals[view, 0]) / (count + strength)
    return features


@kernel
def read_counts(entries: np.ndarray, views: np.ndarray, table: np.ndarray, plain: np.ndarray) -> None:
    """Copy each row's features, as its view sees them, to the first columns of `plain`."""
    width = table.shape[2]
    for i in range(entries.shape[0]):
        for k in range(entries.shape[1]):
            for t in range(width):
                plain[i, k * width + t] = table[entries[i, k], views[i], t]


def vocabulary_of(keys: np.ndarray, counts: np.ndarray, families: range, size: int) -> np.ndarray:
    """Each entry's rank from 1 among the `size` most frequent IDs of its family; 0 is the slot for all the rest.

    An ID seen once also takes slot 0, so that the slot is trained for the unseen IDs that will land there.
    """
    ranks = np.zeros(len(keys) + 1, np.int32)
    family = family_of(keys)
    for wanted in families:
        members = np.flatnonzero((family == wanted) & (counts > 1))
        top = members[np.argsort(-counts[members], kind="stable")[:size]]
        ranks[top + 1] = np.arange(1, len(top) + 1)
    return ranks
