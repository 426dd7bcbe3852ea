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
from embedforest.factors.machine import Fitted, fit_machine
from embedforest.factors.quadratic import QuadraticLoss
from embedforest.features.quantising import MISSING
from embedforest.features.rows import Inputs
from embedforest.model.terms.factors import CATEGORY, FIRST_BIAS, NUMBER, SIZE, FactorTerm, column_values
from embedforest.runtime.run import Run
from embedforest.runtime.stage import RowCount, Stage, Workspace
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.tasks.levels import StoppingLoss

MAX_CATEGORIES, MAX_NUMBERS = 40, 24
MAX_ROWS, MAX_VALUES = 20_000_000, 1 << 28  # rows, and rows x columns, which take 4 bytes each
NUMBER_GROUPS = 16
VALID_ROWS = 200_000


def _columns(inputs: Inputs, vocabulary_sizes: list[int]) -> np.ndarray:
    """As `FactorTerm.columns_read`, with no limit on sizes yet. A day is left out, since later rows have other days."""
    categories = sorted(np.argsort(-np.array(vocabulary_sizes), kind="stable")[:MAX_CATEGORIES])
    numbers = [k for k, (part, _) in enumerate(inputs.number_sources) if part != "day"][:MAX_NUMBERS]
    sources = [*((k, -1) for k in categories), *((-1, k) for k in numbers)]
    return np.array([(*source, np.iinfo(np.int32).max, 0) for source in sources], np.int64)


def _groups(columns: np.ndarray, bin_indices: np.ndarray) -> np.ndarray:
    """Each number's bins in groups of about equally many rows, from 1. Group 0 is for a missing value."""
    groups = np.zeros((len(columns), MISSING + 1), np.uint8)
    for own, number in zip(groups, columns[:, NUMBER], strict=True):
        if number >= 0:
            counts = np.bincount(bin_indices[:, number], minlength=MISSING + 1)[:MISSING]
            middles = (np.cumsum(counts) - counts / 2) / (counts.sum() + 1)
            own[:MISSING] = 1 + (middles * NUMBER_GROUPS).astype(int)
    return groups


def _encoded(part: Part, n_numbers: int) -> tuple[np.ndarray, np.ndarray]:
    table = part.read(["ids", "bin_indices"] if n_numbers else ["ids"])
    return matrix_of(table, "ids", np.int32), matrix_of(table, "bin_indices", np.uint8)[:, :n_numbers].copy()


@dataclass(frozen=True)
class FitFactors(Stage[Factors]):
    settings: spec.Factors
    seed: int
    prepared: Prepared
    features: FittedFeatures
    featurised: Featurised

    def work(self, workspace: Workspace) -> Factors:
        inputs, target, n_numbers = self.prepared.inputs, self.prepared.target, len(self.prepared.inputs.number_names)
        columns, everything = (
            _columns(inputs, self.features.vocabulary_sizes),
            parts_of(self.featurised, "fit", "held_out"),
        )
        parts = first_parts(everything, min(MAX_ROWS, MAX_VALUES // len(columns)))
        groups, values, at = (
            _groups(columns, _encoded(parts[0], n_numbers)[1]),
            np.empty((len(columns), total_rows(parts)), np.uint32),
            0,
        )
        for part in parts:
            values[:, at : at + part.rows] = column_values(columns, groups, *_encoded(part, n_numbers)).T
            at += part.rows
        columns[:, SIZE] = values.max(axis=1) + 1
        columns[:, FIRST_BIAS] = np.cumsum(columns[:, SIZE]) - columns[:, SIZE]
        valid_parts = first_parts(stopping_parts(self.featurised), VALID_ROWS)
        valid = [
            np.concatenate(each) for each in zip(*(_encoded(part, n_numbers) for part in valid_parts), strict=True)
        ]
        labelled, valid_labelled = (
            weighted_labels_of(*(part.read(LABEL_COLUMNS) for part in own)) for own in (parts, valid_parts)
        )
        stopping, curve = StoppingLoss(target, valid_labelled, WorkerGroup().sum, self.prepared.by_time), list[float]()

        def valid_loss(fitted: Fitted) -> float:
            curve.append(stopping(FactorTerm.of(columns, groups, *fitted).score_encoded(*valid)))
            workspace.progress(FACTORS, len(curve) * at, (len(curve) + 1) * at)
            return curve[-1]

        base = target.base_score(np.array(self.prepared.totals)).item()
        fitted = fit_machine(
            values, columns[:, SIZE], QuadraticLoss(target, labelled), base, valid_loss, self.settings.pairs, self.seed
        )
        settings, arrays = FactorTerm.of(columns, groups, *fitted).to_saved()
        storage.write_arrays(f"{workspace.folder}/term.npz", arrays)
        names = [inputs.category[c] if c >= 0 else inputs.number_names[n] for c, n in columns[:, [CATEGORY, NUMBER]]]
        pairs = [(names[a], names[b], sides[0].shape[1]) for (a, b), sides in fitted.vectors.items()]
        return Factors(
            rows_used={"train": RowCount(at, total_rows(everything))}, settings=settings, pairs=pairs, curve=curve
        )


def fit_factors(run: Run, prepared: Prepared, features: FittedFeatures, featurised: Featurised) -> Factors | None:
    """It takes a category too large for one-hot columns, and one output. The paper's model, `rows: all`, has none."""
    pipeline = run.pipeline
    has_ids = len(features.schema().one_hot_groups) < len(prepared.inputs.category)
    if not (
        pipeline.factors.enabled and pipeline.forest.rows == "held_out" and has_ids and prepared.target.n_outputs == 1
    ):
        return None
    return FitFactors(pipeline.factors, pipeline.seed, prepared, features, featurised).run(run, "factors")
