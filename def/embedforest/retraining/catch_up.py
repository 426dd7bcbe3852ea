"""Adding the validation and test rows, which are the newest, to a trained model's counting tables."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from embedforest.datasets.key_counts import Counter, counter_of, entry_half_lives, most_frequent
from embedforest.datasets.parts import BLOCK_ROWS, parts_of
from embedforest.datasets.stage_outputs import FittedFeatures, Prepared
from embedforest.features import counting
from embedforest.features.featuriser import Featuriser
from embedforest.features.folds import Folds
from embedforest.model.model import Model
from embedforest.runtime.progress import Progress
from embedforest.runtime.run import Run

TRAINING, VALIDATION, EARLIER, LATER = PERIODS = range(4)  # from the oldest: see `count_newer_rows`
ALWAYS_KEPT = 1 << 60  # the frequency given to an ID that has an embedding


def keys_of(featuriser: Featuriser) -> np.ndarray:
    """The keys of entries 1, 2, 3..., which ascend."""
    return np.sort(featuriser.index[featuriser.index[:, 0] != 0, 0])


def _newer_weights(lengths: np.ndarray, half_life: float) -> np.ndarray:
    """How much each period's sums weigh at the end of the last, from the newer periods' lengths in time buckets.

    The training rows have faded among themselves already. A newer period's rows all take the mean of their weights.
    """
    if half_life == np.inf:
        return np.ones(1 + len(lengths))
    step, ages = 0.5 ** (1 / half_life), lengths.sum() - np.append(0, lengths.cumsum())
    means = (1 - step**lengths) / (1 - step) / np.maximum(lengths, 1e-9)
    return step**ages * np.append(1, means)


@dataclass(frozen=True)
class NewerCounts:
    model: Model
    counter: Counter  # with the training rows' folds
    keys: np.ndarray
    vocabulary: np.ndarray
    fold_totals: np.ndarray  # (folds, terms): of the training rows
    trained: np.ndarray  # (entries, terms): the model's counting features, with 0 for a new key
    sums: np.ndarray  # (entries, newer periods, terms)
    totals: np.ndarray  # (newer periods, terms)

    def _counts(self, entries: np.ndarray, half_life: float, period: int) -> np.ndarray:
        strength = self.counter.faded_strength(half_life)
        totals = np.vstack([self.counter.folds.visible(half_life)[-1] @ self.fold_totals, self.totals[:period]])
        count, rates = self.trained[entries, :1], self.trained[entries, 1:]
        training = np.hstack([count, rates * (count + strength) + count * totals[TRAINING, 1:] / totals[TRAINING, 0]])
        sums = np.concatenate([training[:, None], self.sums[entries, :period]], axis=1)
        weights = _newer_weights(self.totals[:period, 0] / self.fold_totals[:, 0].mean(), half_life)
        visible = np.array([weights, np.arange(len(weights)) == TRAINING], np.float32)
        places = np.arange(len(entries), dtype=np.int32)
        return counting.counting_features(sums, totals, visible, strength, places, places * 0)

    def through(self, period: int) -> Model:
        """The model with the counts of every period up to this one, scaled to the training rows as its trees expect."""
        counts = np.full(self.trained.shape, np.nan, np.float32)
        half_lives = entry_half_lives(self.model.featuriser.crosses, self.keys)
        for half_life in np.unique(half_lives):
            own = np.flatnonzero(half_lives == half_life)
            for entries in np.array_split(own, len(own) // BLOCK_ROWS + 1):
                counts[entries] = self._counts(np.append(0, entries), half_life, period)[1:]  # place 0 reads as unseen
        counts[0] = np.nan
        tables = {"index": counting.build_index(self.keys), "vocabulary": self.vocabulary, "counts": counts[:, None]}
        return replace(self.model, featuriser=replace(self.model.featuriser, **tables))  # type: ignore[arg-type]


def count_newer_rows(
    run: Run, prepared: Prepared, features: FittedFeatures, model: Model, until: float, progress: Progress
) -> NewerCounts:
    """Test rows after the time `until` are LATER, and the other test rows are EARLIER."""
    featuriser, limit = model.featuriser, run.pipeline.features.max_keys
    counter = counter_of(prepared, Folds(edges=(float(np.nextafter(until, np.inf)),)), featuriser.cross_edges)
    valid = parts_of(prepared, "valid")
    jobs = [[part] for part in valid + parts_of(prepared, "test")]
    rows = [part.rows for (part,) in jobs]

    old_keys, old = keys_of(featuriser), np.nan_to_num(featuriser.counts[:, 0].astype(np.float64))
    frequencies = np.where(featuriser.vocabulary > 0, ALWAYS_KEPT, np.ceil(old[:, 0]).astype(np.int64).clip(1))[1:]
    found = run.map(
        "find newer keys", partial(counter.frequent_keys, featuriser.crosses, 0, limit), jobs, rows, progress
    )
    keys = most_frequent(chain([(old_keys, frequencies)], found), limit)[0]
    entries = np.append(0, counting.find_entries(keys[:, None], featuriser.index))

    totals = np.zeros((len(PERIODS) - 1, old.shape[1]))
    sums = np.zeros((len(entries), *totals.shape))
    counted = run.map("count newer rows", partial(counter.exact_sums, featuriser.crosses, keys), jobs, rows, progress)
    for number, (cells, more, more_totals) in enumerate(counted):
        periods = np.array([VALIDATION, VALIDATION] if number < len(valid) else [EARLIER, LATER]) - VALIDATION
        np.add.at(sums, (cells // 2, periods[cells % 2]), more)
        np.add.at(totals, periods, more_totals[:, counter.kept_terms])
    fold_totals, vocabulary = np.array(features.fold_totals)[:, counter.kept_terms], featuriser.vocabulary[entries]
    counter = replace(counter, folds=features.folds)
    return NewerCounts(model, counter, keys, vocabulary, fold_totals, old[entries], sums, totals)
