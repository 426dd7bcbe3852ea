"""Vocabularies and counting tables, in two passes of jobs whose memory doesn't grow with the rows or the IDs.

The first pass finds the most frequent keys, and the second counts those exactly. The driver only merges.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from embedforest import spec
from embedforest.datasets.parts import BLOCK_ROWS, Part, total_rows
from embedforest.datasets.shards import Shard, read_shard
from embedforest.datasets.stage_outputs import Prepared
from embedforest.features import counting
from embedforest.features.cross_codes import half_lives_of
from embedforest.features.crosses import Cross
from embedforest.features.featuriser import Featuriser
from embedforest.features.folds import Folds, uniform
from embedforest.features.rows import Inputs
from embedforest.runtime.stage import Workspace
from embedforest.tasks.target import Target

MAX_TABLE_CELLS = 1 << 27  # keys x out-of-fold tables x features for each key
MAX_RATES = 8  # with many classes, counting features keep rates for the commonest
MAX_ONE_HOT = 12  # a category with at most so many IDs is stacked as one-hot columns, not embedded
MAX_JOB_PARTS = 8
MIN_FADED_STRENGTH = 2.0
Summary = tuple[np.ndarray, np.ndarray]  # ascending keys, and the rows that each was seen in


def most_frequent(summaries: Iterable[Summary], room: int) -> Summary:
    """The summaries' sum, cut to the `room` most frequent keys after each one.

    Ties are drawn afresh at every cut, so a key that is rare in each summary but is in all of them gets its chance.
    """
    keys, counts = np.empty(0, np.uint64), np.empty(0, np.int64)
    for number, (more_keys, more_counts) in enumerate(summaries):
        keys, counts = np.concatenate([keys, more_keys]), np.concatenate([counts, more_counts])
        order = np.argsort(keys, kind="stable")  # which merges two sorted runs in one pass
        keys, counts = keys[order], counts[order]
        repeats = np.flatnonzero(keys[1:] == keys[:-1])
        counts[repeats] += counts[repeats + 1]
        counts[repeats + 1] = 0
        merit = counts + uniform(keys, number) if len(keys) - len(repeats) > room else counts
        kept = np.flatnonzero(merit >= (1 if merit is counts else np.partition(merit, -room)[-room]))[:room]
        keys, counts = keys[kept], counts[kept]
    return keys, counts


def key_limit(max_keys: int, folds: int, terms: int) -> int:
    return min(max_keys, MAX_TABLE_CELLS // (folds + 1) // terms)


@dataclass(frozen=True)
class Counter:
    """Counts keys and their labels, fold by fold."""

    inputs: Inputs
    folds: Folds
    target: Target
    rate_columns: np.ndarray  # which outcomes get a rate
    strength: float
    cross_edges: np.ndarray

    def terms(self, shard: Shard) -> np.ndarray:
        weights = shard.labelled.weights.astype(np.float64)[:, None]
        return np.hstack([weights, weights * self.target.outcomes(shard.labelled.labels), weights * shard.effects])

    def _keys(self, crosses: np.ndarray, part: Part) -> tuple[Shard, np.ndarray]:
        shard = read_shard(self.inputs, self.folds, part, numbers=bool((crosses >= len(self.inputs.fields)).any()))
        return shard, counting.make_keys(shard.value_hashes, shard.rows.numbers, crosses, self.cross_edges)

    def frequent_keys(self, crosses: np.ndarray, first: int, room: int, parts: Sequence[Part]) -> Summary:
        """Of the feature crosses from `first` on."""
        found = (np.unique(self._keys(crosses, part)[1][:, first:], return_counts=True) for part in parts)
        return most_frequent(found, room)

    def add(self, shard: Shard, entries: np.ndarray, sums: np.ndarray, totals: np.ndarray) -> None:
        terms = self.terms(shard)
        counting.accumulate(entries, shard.folds, terms.take(self.kept_terms, axis=1), sums)
        counting.accumulate(np.zeros((len(terms), 1), np.int32), shard.folds, terms, totals[None])

    @property
    def n_terms(self) -> int:
        return 1 + self.target.n_outputs + self.inputs.counts_effects

    @property
    def kept_terms(self) -> np.ndarray:
        return np.array([0, *(1 + self.rate_columns), *range(1 + self.target.n_outputs, self.n_terms)])

    def zeros(self, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
        """Sums (entries, folds, kept terms) and totals (folds, terms)."""
        count = self.folds.count
        return np.zeros((n_keys + 1, count, len(self.kept_terms))), np.zeros((count, self.n_terms))

    def exact_sums(self, crosses: np.ndarray, keys: np.ndarray, parts: Sequence[Part]) -> tuple[np.ndarray, ...]:
        """The cells (entry and fold) that these parts touch, their sums, and the totals."""
        index, (sums, totals) = counting.build_index(keys), self.zeros(len(keys))
        for part in parts:
            shard, found = self._keys(crosses, part)
            self.add(shard, counting.find_entries(found, index), sums, totals)
        sums = sums.reshape(-1, sums.shape[2])
        cells = np.flatnonzero(sums[:, 0])
        return cells.astype(np.int32), sums[cells], totals

    def table(self, sums: np.ndarray, totals: np.ndarray, half_lives: np.ndarray) -> np.ndarray:
        """Every entry's features in every out-of-fold table. Each entry has a half-life."""
        table = np.empty((len(sums), self.folds.count + 1, sums.shape[2]), np.float32)
        for half_life in np.unique(half_lives):
            own = np.flatnonzero(half_lives == half_life)
            for entries in np.array_split(own, len(own) // BLOCK_ROWS + 1):
                table[entries] = self.features(sums, totals, entries[:, None], np.arange(table.shape[1]), half_life)
        return table

    def faded_strength(self, half_life: float) -> float:
        """The prior fades as the rows do, or else it would outweigh the few that are left."""
        share = float(self.folds.visible(half_life)[-1].mean())
        return max(self.strength * share, min(self.strength, MIN_FADED_STRENGTH))

    def features(
        self,
        sums: np.ndarray,
        totals: np.ndarray,
        entries: np.ndarray,
        fold_tables: np.ndarray,
        half_life: float = np.inf,
    ) -> np.ndarray:
        """For entries and out-of-fold tables that broadcast together, with the features along a new last axis."""
        entries, fold_tables = (np.array(each, np.int32) for each in np.broadcast_arrays(entries, fold_tables))
        totals, visible = totals.take(self.kept_terms, axis=1), self.folds.visible(half_life)
        features = counting.counting_features(
            sums, totals, visible, self.faded_strength(half_life), entries.ravel(), fold_tables.ravel()
        )
        return features.reshape(*entries.shape, totals.shape[1])

    def sample_features(self, sample: Shard, crosses: list[Cross]) -> np.ndarray:
        keys = counting.make_keys(
            sample.value_hashes, sample.rows.numbers, counting.crosses_of(crosses), self.cross_edges
        )
        distinct = np.unique(keys, return_counts=True)[0]  # with counts NumPy sorts, which beats its hashing
        entries = counting.find_entries(keys, counting.build_index(distinct))
        sums, totals = self.zeros(len(distinct))
        self.add(sample, entries, sums, totals)
        return self.features(sums, totals, entries, sample.folds[:, None])


def counter_of(prepared: Prepared, folds: Folds, cross_edges: np.ndarray) -> Counter:
    target, totals = prepared.target, np.array(prepared.totals)
    strength = target.prior_rows(totals[1] / totals[0])
    rate_columns = np.argsort(-totals[1:], kind="stable")[:MAX_RATES]
    return Counter(prepared.inputs, folds, target, rate_columns, strength, cross_edges)


def entry_half_lives(crosses: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For entry 0, which stands for every unseen key, and then for each key."""
    return np.append(np.inf, half_lives_of(crosses)[counting.cross_of(keys)])


def count_keys(
    workspace: Workspace, settings: spec.Features, counter: Counter, featuriser: Featuriser, parts: list[Part]
) -> tuple[Featuriser, np.ndarray, list[int]]:
    """The featuriser with its counts and vocabularies, each fold's totals, and each vocabulary's size."""
    inputs, crosses = featuriser.inputs, featuriser.crosses
    limit = key_limit(settings.max_keys, counter.folds.count, len(counter.kept_terms))
    n_jobs = min(len(parts), workspace.parallel_jobs * -(-len(parts) // (workspace.parallel_jobs * MAX_JOB_PARTS)))
    jobs = [parts[first::n_jobs] for first in range(n_jobs)]
    rows = [total_rows(job) for job in jobs]
    find = partial(counter.frequent_keys, crosses, 0 if settings.counting else inputs.n_bags, limit)
    keys, frequencies = most_frequent(workspace.map("find keys", find, jobs, rows), limit)
    sums, totals = counter.zeros(len(keys))
    for cells, more, more_totals in workspace.map("count", partial(counter.exact_sums, crosses, keys), jobs, rows):
        for at in range(0, len(cells), BLOCK_ROWS):
            sums.reshape(-1, sums.shape[2])[cells[at : at + BLOCK_ROWS]] += more[at : at + BLOCK_ROWS]
        totals += more_totals
    categories, cross = range(inputs.n_bags, len(inputs.fields)), counting.cross_of(keys)
    vocabulary = counting.vocabulary_of(keys, frequencies, categories)
    sizes = [int(vocabulary[1:][cross == field].max(initial=0)) for field in categories]
    small = [(c, kept) for c, size in enumerate(sizes) if (kept := min(size, settings.top_ids)) <= MAX_ONE_HOT]
    one_hots = [(c, rank + 1) for c, size in small for rank in range(max(size, 1))]
    counts = counter.table(sums, totals, entry_half_lives(crosses, keys))
    featuriser = replace(
        featuriser,
        index=counting.build_index(keys),
        vocabulary=vocabulary,
        one_hots=np.array(one_hots, np.int64).reshape(-1, 2),
        counts=counts if settings.counting else counts[:, :, :0].copy(),
    )
    return featuriser, totals, sizes
