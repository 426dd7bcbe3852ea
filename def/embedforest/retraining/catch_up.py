"""Adding the validation and test rows, which are the newest, to a trained model's counting tables."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from embedforest.datasets.key_counts import counter_of, most_frequent
from embedforest.datasets.parts import parts_of
from embedforest.datasets.stage_outputs import Prepared
from embedforest.features import counting
from embedforest.features.featuriser import Featuriser
from embedforest.features.folds import Folds
from embedforest.model.model import Model
from embedforest.runtime.progress import Progress
from embedforest.runtime.run import Run

TRAINING, EARLIER, LATER = range(3)  # the folds of the sums: see `count_newer_rows`
ALWAYS_KEPT = 1 << 60  # the frequency given to an ID that has an embedding


def keys_of(featuriser: Featuriser) -> np.ndarray:
    """The keys of entries 1, 2, 3..., which ascend."""
    return np.sort(featuriser.index[featuriser.index[:, 0] != 0, 0])


@dataclass(frozen=True)
class NewerCounts:
    model: Model
    keys: np.ndarray
    vocabulary: np.ndarray
    sums: np.ndarray  # (entries, folds, terms)
    totals: np.ndarray  # (folds, terms)
    strength: float

    def through(self, fold: int) -> Model:
        """The model with the counts of every fold up to this one, scaled to the training rows as its trees expect."""
        visible = np.array([np.arange(3) <= fold, np.arange(3) == TRAINING], np.float32)
        entries = np.arange(len(self.sums), dtype=np.int32)
        counts = counting.counting_features(self.sums, self.totals, visible, self.strength, entries, entries * 0)
        tables = {"index": counting.build_index(self.keys), "vocabulary": self.vocabulary, "counts": counts[:, None]}
        return replace(self.model, featuriser=replace(self.model.featuriser, **tables))  # type: ignore[arg-type]


def count_newer_rows(run: Run, prepared: Prepared, model: Model, until: float, progress: Progress) -> NewerCounts:
    """Test rows after the time `until` are LATER; the other test rows and the validation rows are EARLIER."""
    featuriser, limit = model.featuriser, run.pipeline.features.max_keys
    counter = counter_of(prepared, Folds(edges=(float(np.nextafter(until, np.inf)),)))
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

    sums, totals = np.zeros((len(entries), 3, old.shape[1])), np.zeros((3, old.shape[1]))
    totals[TRAINING] = np.take(prepared.totals, counter.kept_terms)
    count, prior = old[entries, :1], totals[TRAINING, 1:] / totals[TRAINING, 0]
    sums[:, TRAINING] = np.hstack([count, old[entries, 1:] * (count + counter.strength) + count * prior])
    counted = run.map("count newer rows", partial(counter.exact_sums, featuriser.crosses, keys), jobs, rows, progress)
    for number, (cells, more, more_totals) in enumerate(counted):
        folds = np.array([EARLIER, EARLIER if number < len(valid) else LATER])
        np.add.at(sums, (cells // 2, folds[cells % 2]), more)
        np.add.at(totals, folds, more_totals[:, counter.kept_terms])
    return NewerCounts(model, keys, featuriser.vocabulary[entries], sums, totals, counter.strength)
