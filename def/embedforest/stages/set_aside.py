"""Taking the effect of `features.training_only` out of the labels, so that no later stage needs those columns.

A factorisation machine fits a bias for each of their values *beside* the features. Measured alone, a position would be
credited with the quality of the ads that are shown there. Each row's label and weight are then changed into those of a
log in which every position is alike.

Where an ad is usually shown still says much about it, most of all while it has few clicks. So each row keeps its
effect, and a key's mean of those, its *usual effect*, becomes a counting feature. The machine is given such means too
(Mundlak's device), or else a position would get the credit for whatever an ad's shrunken bias leaves out.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest import storage
from embedforest.datasets.canonical import LOGGED, training_only_name
from embedforest.datasets.parts import Part, packed_rows, parts_of, total_rows, weighted_labels_of, write_part
from embedforest.datasets.shards import read_sample
from embedforest.datasets.splitting import SPLITS
from embedforest.datasets.stage_outputs import Prepared
from embedforest.factors.limits import EFFECT_ROWS, EFFECT_VALUES
from embedforest.factors.machine import Fitted, fit_machine
from embedforest.factors.quadratic import QuadraticLoss
from embedforest.features.rows import Inputs, hash_values
from embedforest.runtime.run import Run
from embedforest.runtime.stage import RowCount, Stage, Workspace
from embedforest.tables.columns import decoded, matrix_column
from embedforest.tasks.levels import level_of

MAX_FIELDS, MAX_NUMBERS = 40, 40
FEATURE_BINS, OWN_BINS = 16, 64
MAX_REPORTED = 64  # values of a column
PAIRS, STOPPING_SHARE = 8, 0.1


def _bin_edges(numbers: np.ndarray, bins: int) -> np.ndarray:
    known = numbers[np.isfinite(numbers)]
    return np.unique(np.quantile(known, np.arange(1, bins + 1) / bins, method="lower") if len(known) else [0.0])


def _bins(numbers: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """From 1, and 0 for a missing number. The last bin has no upper end."""
    return np.where(np.isnan(numbers), 0, 1 + np.searchsorted(edges[:-1], numbers))


def _feature_bins(numbers: np.ndarray) -> np.ndarray:
    return _bins(numbers, _bin_edges(numbers, FEATURE_BINS))


def _ranks(values: np.ndarray) -> np.ndarray:
    """From 1 for the commonest value, and 0 for one that occurs once."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(counts > 1, 1 + np.argsort(np.argsort(-counts, kind="stable")), 0)[inverse]


def _as_numbers(strings: pa.Array) -> np.ndarray:
    """NaN for a string that is no number."""
    numeric = pc.match_substring_regex(strings, r"^-?\d+(\.\d*)?([eE][-+]?\d+)?$")
    return pc.if_else(numeric, strings, None).cast(pa.float64()).to_numpy(zero_copy_only=False)


class Values(NamedTuple):
    """How one column's strings are numbered from 1: in quantile bins if they are numbers, or else by frequency."""

    names: list[str]
    edges: np.ndarray | None

    @classmethod
    def of(cls, strings: pa.Array) -> "Values":
        numbers, missing = _as_numbers(strings), pc.equal(strings, "").to_numpy(zero_copy_only=False)
        if not missing.all() and (missing | ~np.isnan(numbers)).all():
            edges = _bin_edges(numbers, OWN_BINS)
            return cls([f"{edge:g}" for edge in edges], edges)
        counted = strings.filter(~missing).value_counts().sort("descending", by="counts")
        return cls(counted.filter(pc.greater(counted.field("counts"), 1)).field("values").to_pylist(), None)

    def numbered(self, strings: pa.Array) -> np.ndarray:
        if self.edges is not None:
            return _bins(_as_numbers(strings), self.edges)
        return 1 + pc.index_in(strings, pa.array(self.names, strings.type)).fill_null(-1).to_numpy()


class Effects(NamedTuple):
    """What each value of each training-only column adds to the raw score."""

    values: list[Values]
    biases: list[np.ndarray]

    def of(self, table: pa.Table) -> np.ndarray:
        strings = (decoded(table[training_only_name(k)]) for k in range(len(self.values)))
        return np.sum([own[each.numbered(column)] for each, own, column in zip(*self, strings, strict=True)], axis=0)


def _feature_values(inputs: Inputs, sample: pa.Table) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each field's ranks, and each number's bins."""
    rows = packed_rows(sample, len(inputs.fields))
    fields = hash_values(rows, len(inputs.text), inputs.n_bags).T[::-1][:MAX_FIELDS]  # categories first
    return list(map(_ranks, fields)), list(map(_feature_bins, rows.numbers.T[:MAX_NUMBERS]))


def _scores(fitted: Fitted, ids: np.ndarray) -> np.ndarray:
    scores = fitted.constant + np.sum([biases[own] for biases, own in zip(fitted.biases, ids, strict=True)], axis=0)
    for (a, b), (left, right) in fitted.vectors.items():
        scores += (left[ids[a]] * right[ids[b]]).sum(axis=1)
    return scores[:, None]


def _fit_effects(prepared: Prepared, sample: pa.Table, n_columns: int, base: float, seed: int) -> Effects:
    """They are measured from the point at which the mean prediction without them is still the mean label."""
    strings = [decoded(sample[training_only_name(k)]) for k in range(n_columns)]
    values, (fields, numbers) = list(map(Values.of, strings)), _feature_values(prepared.inputs, sample)
    own = list(map(Values.numbered, values, strings))
    target, labelled, cut = prepared.target, weighted_labels_of(sample), int(len(sample) * (1 - STOPPING_SHARE))
    quadratic = QuadraticLoss(target, labelled.take(slice(cut)))

    def fit(features: list[np.ndarray]) -> tuple[Effects, np.ndarray]:
        ids = np.array([*features, *own], np.uint32)
        sizes = np.array([*(column.max() + 1 for column in features), *(len(each.names) + 1 for each in values)])

        def loss(fitted: Fitted) -> float:
            return target.training_losses(_scores(fitted, ids[:, cut:]), labelled.take(slice(cut, None)))[0].sum()

        alone = dict.fromkeys(range(len(fields) + len(numbers), len(ids)), 0)
        fitted = fit_machine(ids[:, :cut].copy(), sizes, quadratic, base, loss, PAIRS, seed, alone, settled=True)
        return Effects(values, fitted.biases[len(features) :]), _scores(fitted, ids)

    rough = fit(fields + numbers)[0].of(sample)
    usual = [(np.bincount(ranks, rough) / np.bincount(ranks).clip(1))[ranks] for ranks in fields]
    effects, scores = fit(fields + numbers + list(map(_feature_bins, usual)))
    by_row = effects.of(sample)
    level = level_of(target, scores - by_row[:, None], labelled, float(by_row.mean()))
    effects.biases[0] -= np.float32(level)
    return effects


@dataclass(frozen=True)
class SetAside(Stage[Prepared]):
    """Test rows also keep their own labels, so the report tells what the served scores give on the log as it is."""

    columns: list[str]
    seed: int
    prepared: Prepared

    def _write(self, folder: str, effects: Effects, base: float, job: tuple[str, int, Part]) -> list[float]:
        (split, number, part), target = job, self.prepared.target
        table = part.read()
        by_row = effects.of(table)
        labels, weights, _ = target.without_effect(weighted_labels_of(table), by_row, base)
        table = table.drop_columns([training_only_name(k) for k in range(len(self.columns))])
        table = table.rename_columns(LOGGED) if split == "test" else table.drop_columns(list(LOGGED))
        for name, column in {"label": labels, "weight": weights, "effects": matrix_column(by_row[:, None])}.items():
            table = table.append_column(name, [column])
        write_part(folder, split, number, table)
        return [float(weights.sum(dtype=np.float64)), float(weights.astype(np.float64) @ labels)]

    def work(self, workspace: Workspace) -> Prepared:
        prepared, target, train = self.prepared, self.prepared.target, parts_of(self.prepared, "train")
        sample = read_sample(train, min(EFFECT_ROWS, EFFECT_VALUES // prepared.inputs.n_values))
        base = target.base_score(np.array(prepared.totals)).item()
        effects = _fit_effects(prepared, sample, len(self.columns), base, self.seed)
        numbers = {split: np.flatnonzero(prepared.part_rows[split]).tolist() for split in SPLITS}
        jobs = [
            (split, *job) for split in SPLITS for job in zip(numbers[split], parts_of(prepared, split), strict=True)
        ]
        write = partial(self._write, workspace.folder, effects, base)
        totals = workspace.resumable_map("set aside", write, jobs, [part.rows for *_, part in jobs])
        reported = {
            name: dict(zip(values.names[:MAX_REPORTED], (biases[1:] * target.scale).tolist(), strict=False))
            for name, values, biases in zip(self.columns, *effects, strict=True)
        }
        if prepared.history:
            storage.write_arrays(f"{workspace.folder}/history.npz", prepared.arrays("history"))
        return replace(
            prepared,
            rows_used={"effects": RowCount(len(sample), total_rows(train))},
            totals=np.sum(totals[: len(train)], axis=0).tolist(),
            set_aside=reported,
        )


def set_aside(run: Run, prepared: Prepared) -> Prepared:
    columns = run.pipeline.features.training_only
    return SetAside(columns, run.pipeline.seed, prepared).run(run, "set_aside") if columns else prepared
