"""Setting each model's level for the rows that will come after a log's validation rows. See `tasks/levels.py`."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from embedforest.datasets.parts import first_parts, matrix_of, parts_of, table_of, weighted_labels_of
from embedforest.selection.candidates import MAX_VALUES, Candidate, Candidates
from embedforest.selection.scoring import AnyModel, raw_scores
from embedforest.tasks.levels import forecast_level, level_of, periods_of

PERIODS, MAX_WINDOW = 16, 4


def _past_rows(candidates: Candidates) -> pa.Table:
    """Training rows dated like those to come, which lie after the last training day."""
    featurised, featuriser = candidates.trained.featurised, candidates.parts.featuriser
    parts = parts_of(featurised, "held_out") or parts_of(featurised, "fit")
    rows = pa.concat_tables(part.read() for part in first_parts(parts, MAX_VALUES))
    if not (days := featuriser.inputs.numbers_of("day")):
        return rows
    bin_indices, newest = (
        matrix_of(rows, "bin_indices", np.uint8).copy(),
        matrix_of(candidates.rows, "bin_indices", np.uint8),
    )
    bin_indices[:, days] = newest[np.random.default_rng(0).integers(len(newest), size=len(bin_indices))][:, days]
    return rows.drop_columns("bin_indices").append_column("bin_indices", table_of({"own": bin_indices})["own"])


def level_shifts(candidates: Candidates, models: Mapping[str, Candidate[AnyModel]]) -> dict[str, float]:
    """What to add to the raw scores of each model, which is at the validation rows' level."""
    if not candidates.judge.level_free:
        return dict.fromkeys(models, 0.0)
    rows, split_rows, target = _past_rows(candidates), candidates.trained.prepared.rows, candidates.target
    period, labelled = periods_of(rows["time"].to_numpy(), PERIODS), weighted_labels_of(rows)
    periods = [np.flatnonzero(period == number) for number in range(period.max() + 1)]
    window = int(np.clip(round(len(periods) * split_rows["valid"] / split_rows["train"]), 1, MAX_WINDOW))
    shifts = {}
    for name, raw in zip(models, raw_scores([each.scorer for each in models.values()], rows), strict=True):
        past = np.array([level_of(target, raw[own], labelled.take(own)) for own in periods])
        shifts[name] = forecast_level(past, 0.0, window)
    return shifts
