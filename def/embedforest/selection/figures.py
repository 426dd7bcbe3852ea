"""The report's figures on test rows. Workers reduce the losses of every row; other metrics read a bounded sample."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embedforest.datasets.parts import LABEL_COLUMNS, Part, first_parts, parts_of, weighted_labels_of
from embedforest.datasets.stage_outputs import BASELINE, Featurised
from embedforest.runtime.progress import Progress
from embedforest.runtime.run import Run
from embedforest.selection.scoring import AnyModel, first_rows, raw_scores
from embedforest.tables.columns import decoded
from embedforest.tasks import metrics
from embedforest.tasks.calibration import calibration_bins
from embedforest.tasks.target import Target, WeightedLabels

MAX_SEGMENTS = 50
METRIC_VALUES, METRIC_ROWS = 4_000_000, 1_000_000  # of scores a model, kept for the metrics that rank rows
CURVE_VALUES, CURVE_ROWS = 1_000_000, 100_000  # of scores, for each point of loss against trees


class _Scored(NamedTuple):
    losses: np.ndarray  # (models, blocks of groups)
    weight: float
    scores: list[np.ndarray]  # for each model, of the part's rows in the sample
    sides: pa.Table  # those rows' labels, weights and segment


def _score_part(scorers: Sequence[AnyModel], job: tuple[Part, int]) -> _Scored:
    part, kept = job
    table = part.read()
    labelled, scores = weighted_labels_of(table), raw_scores(scorers, table)
    losses, weights = zip(*(scorers[0].target.group_losses(raw, labelled) for raw in scores), strict=True)
    # A slice would keep the whole part alive, and be sent whole.
    sides = table.select([name for name in (*LABEL_COLUMNS, "segment") if name in table.column_names]).take(
        np.arange(kept)
    )
    blocks = np.array([metrics.block_sums(each) for each in losses])
    return _Scored(blocks, float(weights[0].sum()), [raw[:kept].copy() for raw in scores], sides)


def _largest_segments(column: pa.ChunkedArray) -> dict[str, np.ndarray]:
    named = decoded(column).dictionary_encode()
    numbers = named.indices.to_numpy()
    largest = np.argsort(-np.bincount(numbers), kind="stable")[:MAX_SEGMENTS]
    return {named.dictionary[k].as_py(): np.flatnonzero(numbers == k) for k in largest}


def _figures(target: Target, raw: np.ndarray, labelled: WeightedLabels) -> dict[str, Any]:
    return {"loss": target.loss(raw, labelled), **target.metrics(raw, labelled)}


def figures_by_model(
    run: Run, featurised: Featurised, scorers: Mapping[str, AnyModel], progress: Progress
) -> tuple[dict[str, dict[str, Any]], int]:
    """Each model's test figures, and how many rows those other than the loss were computed on."""
    target, parts = scorers[BASELINE].target, parts_of(featurised, "test")
    sampled = {part.url: part.rows for part in first_parts(parts, min(METRIC_ROWS, METRIC_VALUES // target.n_outputs))}
    jobs = [(part, sampled.get(part.url, 0)) for part in parts]
    losses, n_blocks, weight, sample = np.zeros((len(scorers), metrics.MAX_BLOCKS)), 0, 0.0, []
    schema = scorers[BASELINE].featuriser.schema()
    score = partial(_score_part, [replace(scorer, featuriser=schema) for scorer in scorers.values()])
    for scored in run.map("score test rows", score, jobs, [part.rows for part in parts], progress):
        losses[:, : scored.losses.shape[1]] += scored.losses
        n_blocks, weight = max(n_blocks, scored.losses.shape[1]), weight + scored.weight
        sample += [scored] if scored.sides.num_rows else []
    sides = pa.concat_tables(scored.sides for scored in sample)
    labelled, by_name = weighted_labels_of(sides), dict(zip(scorers, losses[:, :n_blocks], strict=True))
    segments = _largest_segments(sides["segment"]) if run.pipeline.data.segment else {}
    entries = {}
    for number, name in enumerate(scorers):
        raw = np.concatenate([scored.scores[number] for scored in sample])
        relative, interval = metrics.relative_loss(by_name[name], by_name[BASELINE])
        entries[name] = _figures(target, raw, labelled) | {
            "loss": float(by_name[name].sum() / max(weight, 1e-300)),
            "relative_loss": relative,
            "relative_loss_interval": interval,
            "calibration": calibration_bins(target, raw, labelled),
        }
        if segments:
            entries[name]["segments"] = {
                segment: {"rows": len(rows)} | _figures(target, raw[rows], labelled.take(rows))
                for segment, rows in segments.items()
            }
    return entries, sides.num_rows


def sample_losses(featurised: Featurised, scorers: Sequence[AnyModel]) -> list[float]:
    """Each scorer's loss on the first test rows."""
    target = scorers[0].target
    rows = first_rows(featurised, "test", min(CURVE_ROWS, CURVE_VALUES // target.n_outputs))
    return [target.loss(raw, weighted_labels_of(rows)) for raw in raw_scores(scorers, rows)]
