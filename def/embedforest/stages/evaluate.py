"""The last stage: choose the served model on validation rows, time every model, and report on test rows."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from embedforest.datasets.stage_outputs import BASELINE
from embedforest.model.latency import measure_latency
from embedforest.model.model import Model
from embedforest.runtime.progress import Progress
from embedforest.runtime.run import Run
from embedforest.selection.candidates import Candidate, Candidates
from embedforest.selection.choice import Latency, choose
from embedforest.selection.figures import figures_by_model, sample_losses
from embedforest.selection.scoring import AnyModel
from embedforest.selection.trained import Trained


def _described(candidate: Candidate[AnyModel], figures: dict[str, Any], latency: Latency) -> dict[str, Any]:
    for name, entry in figures.get("segments", {}).items() if candidate.own_weights else ():
        entry["own_weight"] = candidate.own_weights.get(name, 0.0)
    return figures | {
        "valid_loss": candidate.valid_loss,
        "trees": candidate.scorer.n_trees if isinstance(candidate.scorer, Model) else 0,
        "latency": latency(candidate),
        "weights": candidate.weights,
        "curves": candidate.curves,
    }


def evaluate(run: Run, trained: Trained, sample: pa.Table, progress: Progress) -> tuple[Model, dict[str, Any]]:
    """The served model, and the report's part about models. Latency is timed on `sample`, which holds raw rows."""
    history = trained.prepared.shipped_history()

    @cache
    def latency(candidate: Candidate[AnyModel]) -> dict[str, float]:
        with threadpool_limits(1):
            return measure_latency(replace(candidate.scorer, history=history), sample)

    candidates = Candidates(trained, run.pipeline.forest.rows)
    if (segment := run.pipeline.data.segment) and segment not in sample.column_names:
        segments = candidates.rows["segment"]
        sample = sample.append_column(segment, segments.take(np.arange(sample.num_rows) % len(segments)))
    choice = choose(run.pipeline, candidates, latency)
    models: dict[str, Candidate[AnyModel]] = {BASELINE: choice.baseline, **choice.models}
    scorers = {name: candidate.scorer for name, candidate in models.items()}
    figures, metric_rows = figures_by_model(run, trained.featurised, scorers, progress)
    points = [(name, truncated) for name, truncations in choice.truncations.items() for truncated in truncations]
    by_trees = [
        {"model": name, "trees": truncated.scorer.n_trees, "valid_loss": truncated.valid_loss, "loss": loss}
        | {key: latency(truncated)[key] for key in ("one_row_p50_us", "batch_us")}
        for (name, truncated), loss in zip(
            points, sample_losses(trained.featurised, [truncated.scorer for _, truncated in points]), strict=True
        )
    ]
    return replace(choice.models[choice.served].scorer, history=history), {
        "served": choice.served,
        "models": {name: _described(candidate, figures[name], latency) for name, candidate in models.items()},
        "metric_rows": metric_rows,
        "loss_by_trees": by_trees,
    }
