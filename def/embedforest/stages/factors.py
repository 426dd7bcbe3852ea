"""The factorisation machine's stage: one process fits it on the training rows' IDs and coarsely binned numbers."""

from dataclasses import dataclass

import numpy as np

from embedforest import spec, storage
from embedforest.datasets.parts import (
    LABEL_COLUMNS,
    Part,
    first_parts,
    matrix_of,
    parts_of,
    stopping_parts,
    total_rows,
    weighted_labels_of,
)
from embedforest.datasets.stage_outputs import FACTORS, Factors, Featurised, FittedFeatures, Prepared
from embedforest.factors.limits import MAX_CATEGORIES, MAX_NUMBERS, row_limit
from embedforest.factors.machine import Fitted, fit_machine
from embedforest.factors.quadratic import QuadraticLoss
from embedforest.features.quantising import MISSING
from embedforest.features.rows import Inputs
from embedforest.model.terms.factors import (
    CATEGORY,
    FIRST,
    FIRST_BIAS,
    NUMBER,
    SECOND,
    SIZE,
    WIDTH,
    FactorTerm,
    column_values,
)
from embedforest.runtime.progress import Progress
from embedforest.runtime.run import Run
from embedforest.runtime.stage import RowCount, Stage, Workspace
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.tasks.levels import StoppingLoss
from embedforest.tasks.regression import Regression
from embedforest.tasks.target import WeightedLabels

NUMBER_GROUPS = 16
VALID_ROWS = 200_000


def _columns(inputs: Inputs, vocabulary_sizes: list[int]) -> np.ndarray:
    """As `FactorTerm.columns_read`, with no limit on sizes yet. A day is left out, since later rows have other days."""
    categories = sorted(np.argsort(-np.array(vocabulary_sizes), kind="stable")[:MAX_CATEGORIES])
    numbers = np.setdiff1d(np.arange(len(inputs.number_sources)), inputs.numbers_of("day"))[:MAX_NUMBERS]
    sources = [*((k, -1) for k in categories), *((-1, k) for k in numbers)]
    return np.array([(*source, np.iinfo(np.int32).max, 0) for source in sources], np.int64)


def _groups(columns: np.ndarray, bin_indices: np.ndarray) -> np.ndarray:
    """Each number's bins in groups of about equally many rows, from 1. Group 0 is for a missing value.

    A bin without rows joins the nearest below it that has some, or else the first that has.
    """
    groups = np.zeros((len(columns), MISSING + 1), np.uint8)
    for own, number in zip(groups, columns[:, NUMBER], strict=True):
        if number >= 0 and (counts := np.bincount(bin_indices[:, number], minlength=MISSING + 1)[:MISSING]).any():
            middles = (np.cumsum(counts) - counts / 2) / (counts.sum() + 1)
            found = 1 + (middles * NUMBER_GROUPS).astype(int)
            own[:MISSING] = np.maximum.accumulate(np.where(counts, found, found[counts > 0][0]))
    return groups


def _encoded(part: Part, n_numbers: int) -> tuple[np.ndarray, np.ndarray]:
    table = part.read(["ids", "bin_indices"] if n_numbers else ["ids"])
    return matrix_of(table, "ids", np.int32), matrix_of(table, "bin_indices", np.uint8)[:, :n_numbers].copy()


def _read_values(columns: np.ndarray, parts: list[Part], n_numbers: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers' groups, chosen on the first part, and every row's values as (columns, rows)."""
    values, at = np.empty((len(columns), total_rows(parts)), np.uint32), 0
    for part in parts:
        ids, bin_indices = _encoded(part, n_numbers)
        if not at:
            groups = _groups(columns, bin_indices)
        values[:, at : at + part.rows] = column_values(columns, groups, ids, bin_indices).T
        at += part.rows
    return groups, values


@dataclass(frozen=True)
class FitFactors(Stage[Factors]):
    settings: spec.Factors
    seed: int
    prepared: Prepared
    features: FittedFeatures
    featurised: Featurised
    of_effects: bool = False  # it predicts the training-only columns' effect, not the label

    def _labels(self, parts: list[Part]) -> WeightedLabels:
        labelled = weighted_labels_of(*(part.read(LABEL_COLUMNS) for part in parts))
        if not self.of_effects:
            return labelled
        effects = np.concatenate([matrix_of(part.read(["effects"]), "effects", np.float32)[:, 0] for part in parts])
        return labelled._replace(labels=effects, weights=np.ones_like(effects))

    def _fit(self, parts: list[Part], progress: Progress) -> tuple[FactorTerm, list[float]]:
        inputs, target = self.prepared.inputs, Regression() if self.of_effects else self.prepared.target
        n_numbers = len(inputs.number_names)
        columns, valid_parts = self._columns, first_parts(stopping_parts(self.featurised), VALID_ROWS)
        groups, values = _read_values(columns, parts, n_numbers)
        columns[:, SIZE] = values.max(axis=1) + 1
        columns[:, FIRST_BIAS] = np.cumsum(columns[:, SIZE]) - columns[:, SIZE]
        valid = list(map(np.concatenate, zip(*(_encoded(part, n_numbers) for part in valid_parts), strict=True)))
        stopping = StoppingLoss(target, self._labels(valid_parts), WorkerGroup().sum, self.prepared.by_time)
        curve, rows = list[float](), total_rows(parts)

        def valid_loss(fitted: Fitted) -> float:
            curve.append(stopping(FactorTerm.of(columns, groups, *fitted).score_encoded(*valid)))
            progress(FACTORS, len(curve) * rows, (len(curve) + 1) * rows)
            return curve[-1]

        base = 0.0 if self.of_effects else target.base_score(np.array(self.prepared.totals)).item()
        loss, signs = QuadraticLoss(target, self._labels(parts)), inputs.monotone_numbers
        monotone = {k: signs[number] for k, number in enumerate(columns[:, NUMBER].tolist()) if number in signs}
        fitted = fit_machine(values, columns[:, SIZE], loss, base, valid_loss, self.settings.pairs, self.seed, monotone)
        return FactorTerm.of(columns, groups, *fitted), curve

    @property
    def _columns(self) -> np.ndarray:
        return _columns(self.prepared.inputs, self.features.vocabulary_sizes)

    def work(self, workspace: Workspace) -> Factors:
        inputs, everything = self.prepared.inputs, parts_of(self.featurised, "fit", "held_out")
        parts = first_parts(everything, row_limit(len(self._columns)))
        term, curve = self._fit(parts, workspace.progress)
        settings, arrays = term.to_saved()
        storage.write_arrays(f"{workspace.folder}/term.npz", arrays)
        sources = term.columns_read[:, [CATEGORY, NUMBER]]
        names = [inputs.category[c] if c >= 0 else inputs.number_names[n] for c, n in sources]
        pairs = [(names[a], names[b], width) for a, b, width in term.pairs[:, [FIRST, SECOND, WIDTH]].tolist()]
        used = RowCount(total_rows(parts), total_rows(everything))
        return Factors(rows_used={"train": used}, settings=settings, pairs=pairs, curve=curve)


def fit_factors(run: Run, prepared: Prepared, features: FittedFeatures, featurised: Featurised) -> Factors | None:
    """It takes a category too large for one-hot columns, and one output. The paper's model, `rows: all`, has none."""
    pipeline = run.pipeline
    has_ids = len(features.schema().one_hot_groups) < len(prepared.inputs.category)
    if not (
        pipeline.factors.enabled and pipeline.forest.rows == "held_out" and has_ids and prepared.target.n_outputs == 1
    ):
        return None
    return FitFactors(pipeline.factors, pipeline.seed, prepared, features, featurised).run(run, "factors")


def fit_placement(run: Run, prepared: Prepared, features: FittedFeatures, featurised: Featurised) -> Factors | None:
    """A machine that predicts where the log showed a row, and so learns what the earlier ranker knew."""
    if not (prepared.set_aside and len(_columns(prepared.inputs, features.vocabulary_sizes))):
        return None
    stage = FitFactors(run.pipeline.factors, run.pipeline.seed, prepared, features, featurised, of_effects=True)
    return stage.run(run, "placement")
