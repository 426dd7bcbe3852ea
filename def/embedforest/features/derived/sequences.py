"""Columns from sequences: whether, how often and how lately the candidate is listed, and how like the items it is.

An item's *age* is how many items come after it. Each item has two embeddings, which the candidate shares: one from the
items that it is listed with, and one that was trained on the labels. They lie side by side, so one look-up finds both.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedforest.features.counting import find_entries
from embedforest.features.derived.base import MAX_SCORE, DerivedColumn, Deriver, Firsts, Plan, Shape, is_index
from embedforest.features.rows import Inputs, Rows
from embedforest.features.text import WORD_BEGIN, WORD_END, mix, tokenise
from embedforest.features.vectors import dot
from embedforest.jit import inner_loop, kernel

WIDTH = 32
MAX_ITEMS = 128  # the newest so many are compared with the candidate
AGE_GROUPS = np.searchsorted([0, 1, 2, 4, 8, 16, 32], np.arange(MAX_ITEMS))
N_AGE_GROUPS = int(AGE_GROUPS[-1]) + 1
FADING = np.float32(0.8)  # an item weighs this share of the one after it
REPEATS = ("times_listed", "share_listed", "age_listed", "faded_times_listed")
COSINES = ("mean_cosine", "faded_cosine", "best_cosine", "last_cosine")
POOLS = ("attention", "summed_likeness")
_N_REPEATS, _N_COSINES, N_POOLS = len(REPEATS), len(COSINES), len(POOLS)


class Listed(NamedTuple):
    """One sequence of some rows, as hashes or as entries of the vocabulary. Rows that share a list share its span."""

    candidates: np.ndarray  # (rows)
    spans: np.ndarray  # int64 (rows, 2)
    items: np.ndarray


def sequence_fields(inputs: Inputs) -> np.ndarray:
    """For each sequence, its field and its candidate's."""
    pairs = inputs.sequence_kind.candidates.items()
    return np.array([[*map(inputs.fields.index, pair)] for pair in pairs], np.int64).reshape(-1, 2)


@dataclass(frozen=True)
class Sequences(Deriver):
    name, by_table = "sequence", ("embeddings", "age_weights", "gains")

    fields: np.ndarray  # int64 (sequences, 2)
    index: np.ndarray  # uint64 (cells, 2), as `counting.build_index` makes it. Entry 0 is any unknown item.
    embeddings: (
        np.ndarray
    )  # float32 (out-of-fold tables, entries, 2, WIDTH): a unit or zero vector, then the trained one
    age_weights: np.ndarray  # float32 (out-of-fold tables, sequences, pools, age groups)
    gains: np.ndarray  # float32 (out-of-fold tables, sequences, outputs, pools)

    @classmethod
    def plan(cls, inputs: Inputs) -> Plan:
        pairs = sequence_fields(inputs).tolist()
        runs = REPEATS, COSINES + POOLS, ["sequence_score"]
        return Plan(*([DerivedColumn(name, pair) for pair in pairs for name in names] for names in runs))

    def write(self, rows: Rows, fold_tables: np.ndarray, out: np.ndarray, firsts: Firsts) -> None:
        tables = self.fields, self.index, self.embeddings, self.age_weights, self.gains
        _write(*tables, rows.data, rows.spans, fold_tables, out, *firsts)

    def shapes(self, inputs: Inputs, n_outputs: int) -> dict[str, Shape]:
        count = len(inputs.sequence_kind.columns)
        return {
            "fields": ("i8", count, 2),
            "index": ("u8", None, 2),
            "embeddings": ("f4", 1, None, 2, WIDTH),
            "age_weights": ("f4", 1, count, N_POOLS, N_AGE_GROUPS),
            "gains": ("f4", 1, count, n_outputs, N_POOLS),
        }

    def is_safe(self, inputs: Inputs) -> bool:
        return np.array_equal(self.fields, sequence_fields(inputs)) and is_index(self.index, self.embeddings.shape[1])


@kernel
def listed_keys(data: np.ndarray, spans: np.ndarray, fields: np.ndarray, sequence: int) -> Listed:
    """Each sequence has keys of its own, and none is 0."""
    own = np.empty((len(spans), 2, 2), np.int64)
    for i in range(len(spans)):
        for side in range(2):
            own[i, side, 0], own[i, side, 1] = spans[i, fields[sequence, side], 0], spans[i, fields[sequence, side], 1]
    tokens = tokenise(data, own, np.int64(0), np.int64(1), np.int64(1), np.bool_(False))  # type: ignore[arg-type]
    n_items, salt = tokens.spans[-1, 0, WORD_END] if len(spans) else 0, np.uint64(sequence)
    out = Listed(np.empty(len(spans), np.uint64), np.empty((len(spans), 2), np.int64), tokens.words[:n_items])
    for i in range(len(spans)):
        out.candidates[i] = mix(tokens.value_hashes[i, 1], salt) | np.uint64(1 << 63)
        out.spans[i, 0], out.spans[i, 1] = tokens.spans[i, 0, WORD_BEGIN], tokens.spans[i, 0, WORD_END]
    for k in range(n_items):
        out.items[k] = mix(out.items[k], salt) | np.uint64(1 << 63)
    return out


@kernel
def listed_entries(keys: Listed, index: np.ndarray) -> Listed:
    candidates, items = (
        find_entries(keys.candidates.reshape(1, -1), index),
        find_entries(keys.items.reshape(1, -1), index),
    )
    return Listed(candidates[0], keys.spans, items[0])


@inner_loop
def _write_repeats(candidate: np.uint64, items: np.ndarray, out: np.ndarray) -> None:
    times, age, faded = 0, np.nan, np.float32(0)
    for k in range(len(items)):
        faded *= FADING if faded > 1e-6 else np.float32(0)  # which keeps clear of slow subnormal numbers
        if items[k] == candidate:
            times, age, faded = times + 1, len(items) - 1 - k, faded + np.float32(1)
    out[0], out[1], out[2], out[3] = times, np.float32(times) / len(items), age, faded


@inner_loop
def _write_cosines(embeddings: np.ndarray, candidate: int, items: np.ndarray, out: np.ndarray) -> None:
    """With the other known items."""
    count, total, faded, faded_count = 0, np.float32(0), np.float32(0), np.float32(0)
    best, last = np.float32(-1), np.float32(0)
    for item in items:
        faded, faded_count = faded * FADING, faded_count * FADING
        if item and item != candidate:
            last = dot(embeddings[candidate, 0], embeddings[item, 0])
            count, total, best = count + 1, total + last, max(best, last)
            faded, faded_count = faded + last, faded_count + np.float32(1)
    if count and dot(embeddings[candidate, 0], embeddings[candidate, 0]):
        out[0], out[1], out[2], out[3] = total / count, faded / faded_count, best, last
    else:
        out[:_N_COSINES] = np.nan


@inner_loop
def pool(
    embeddings: np.ndarray,
    age_weights: np.ndarray,
    candidate: int,
    items: np.ndarray,
    work: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Write the POOLS of the *likenesses*, which are the dot products of the candidate with the other known items.

    `attention` is the logarithm of a weighted mean of their exponentials, so it follows the most alike. The other pool
    is their weighted sum over the root of their number. For the gradient, `work` keeps each item's likeness and its
    weighted exponential, and last their count and the two sums of `attention`. Returns whether there were such items.
    """
    count, summed, attended, weights = 0, np.float32(0), np.float32(0), np.float32(0)
    for k in range(len(items) if candidate else 0):
        if items[k] and items[k] != candidate:
            group = AGE_GROUPS[len(items) - 1 - k]
            likeness = min(max(dot(embeddings[candidate, 1], embeddings[items[k], 1]), np.float32(-20)), np.float32(20))
            work[k, 0], work[k, 1] = likeness, age_weights[0, group] * np.exp(likeness)
            count, summed = count + 1, summed + age_weights[1, group] * likeness
            attended, weights = attended + work[k, 1], weights + age_weights[0, group]
    work[MAX_ITEMS, 0], work[MAX_ITEMS + 1, 0], work[MAX_ITEMS + 1, 1] = count, attended, weights
    out[0], out[1] = np.log(attended / weights), summed / np.sqrt(np.float32(count))
    return count > 0


@kernel
def _write(
    fields: np.ndarray,
    index: np.ndarray,
    embeddings: np.ndarray,
    age_weights: np.ndarray,
    gains: np.ndarray,
    data: np.ndarray,
    spans: np.ndarray,
    fold_tables: np.ndarray,
    out: np.ndarray,
    first_repeat: int,
    first_cosine: int,
    first_score: int,
) -> None:
    work, n_outputs = np.empty((MAX_ITEMS + 2, 2), np.float32), gains.shape[2]
    for s in range(len(fields)):
        keys = listed_keys(data, spans, fields, s)
        entries, at = listed_entries(keys, index), first_cosine + s * (_N_COSINES + N_POOLS)
        for i in range(len(spans)):
            begin, end, table, candidate = keys.spans[i, 0], keys.spans[i, 1], fold_tables[i], entries.candidates[i]
            newest, pools = entries.items[max(begin, end - MAX_ITEMS) : end], out[i, at + _N_COSINES :]
            _write_repeats(keys.candidates[i], keys.items[begin:end], out[i, first_repeat + s * _N_REPEATS :])
            _write_cosines(embeddings[table], candidate, newest, out[i, at:])
            pool(embeddings[table], age_weights[table, s], candidate, newest, work, pools)
            for k in range(n_outputs):
                score = dot(gains[table, s, k], pools)
                out[i, first_score + s * n_outputs + k] = np.minimum(np.maximum(score, -MAX_SCORE), MAX_SCORE)
