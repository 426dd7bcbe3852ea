"""The last stage: choose the served model on validation rows, time every model, and report on test rows."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from embedforest.errors import InputError
from embedforest.model.latency import measure_latency
from embedforest.model.model import Model
from embedforest.runtime.progress import Progress, say
from embedforest.runtime.run import Run
from embedforest.selection.blending import clear_gain
from embedforest.selection.candidates import HARDENED_SUFFIX, Candidate, Candidates
from embedforest.selection.figures import figures_by_model, sample_losses
from embedforest.selection.scoring import Scorer
from embedforest.selection.trained import Trained
from embedforest.spec import Pipeline, Serving
from embedforest.stages.network import BASELINE

LEAF_LINEAR, BLEND, SEGMENT_MIX = "leaf_linear", "blend", "segment_mix"
TREE_SHARES = (0.0, 0.03, 0.06, 0.12, 0.25, 0.5, 0.75, 1.0)  # the cuts of the forest that a latency budget picks from
CLEAR_GAIN = 2  # standard errors by which a blend must beat the best single model to be served in its place
FUZZY_GAIN = 1  # and by which a fuzzy forest, which is several times slower, must beat its hardened one

Models = dict[str, Candidate[Model]]
Latency = Callable[[Candidate[Scorer]], dict[str, float]]


def _within_budget(settings: Serving, candidate: Candidate[Model], latency: Latency) -> bool:
    return settings.budget_us is None or latency(candidate)["one_row_p50_us"] <= settings.budget_us


def _truncated(
    settings: Serving, truncations: list[Candidate[Model]], network_loss: float, latency: Latency
) -> Candidate[Model]:
    """The whole forest, unless a setting asks for a smaller cut of it."""
    allowed = [truncated for truncated in truncations if _within_budget(settings, truncated, latency)]
    if not allowed:
        fastest = min(latency(truncated)["one_row_p50_us"] for truncated in truncations)
        raise InputError(
            f"serving.budget_us is {settings.budget_us:g}, but a row takes {fastest:.1f} µs even without trees. "
            "Raise it, or use fewer features, and run again: the finished stages are reused."
        )
    if settings.match_network:
        for truncated in allowed:
            if truncated.valid_loss <= network_loss:
                return truncated
        say("No cut of the forest matches the network on the validation rows, so it keeps its trees.")
    return allowed[-1]


def _best(models: Models) -> str:
    return min(models, key=lambda name: models[name].valid_loss)


def _blends(pipeline: Pipeline, candidates: Candidates, simple: Models, two_step: Models, whole: Models) -> Models:
    """`whole` has the uncut two-step and three-step models, one of which is the segments' global model."""
    blends = {}
    if pipeline.blends.enabled:
        blends[LEAF_LINEAR] = candidates.leaf_linear(two_step[_best(two_step)])
        blends[BLEND] = candidates.blend(two_step | simple)
    if (segments := candidates.trained.segments) and pipeline.data.segment:
        blends[SEGMENT_MIX] = candidates.segment_mix(whole[segments.manifest["global"]], pipeline.data.segment)
    return blends


def _served(settings: Serving, two_step: Models, refined: Models, blends: Models, latency: Latency) -> str:
    """The best on validation rows, within the budget. `match_network` asks for few trees, not for the least loss."""
    if settings.match_network:
        return _best(two_step)
    allowed = {name: each for name, each in refined.items() if _within_budget(settings, each, latency)}
    singles = two_step | {
        name: each
        for name, each in allowed.items()
        if (hard := allowed.get(name + HARDENED_SUFFIX)) is None or clear_gain(hard.losses - each.losses, FUZZY_GAIN)
    }
    name = _best(singles)
    better = {
        blend: each
        for blend, each in blends.items()
        if _within_budget(settings, each, latency) and clear_gain(singles[name].losses - each.losses, CLEAR_GAIN)
    }
    return _best(better) if better else name


def _chosen(name: str, settings: Serving, models: Models, latency: Latency) -> str:
    again = "and run again: the finished stages are reused."
    if name not in models:
        raise InputError(f"serving.model is {name!r}, but this run can serve {', '.join(models)}. Choose one, {again}")
    if not _within_budget(settings, models[name], latency):
        raise InputError(
            f"serving.model {name} takes {latency(models[name])['one_row_p50_us']:.1f} µs a row, which is over "
            f"serving.budget_us. Raise that or choose another model, {again}"
        )
    return name


def _described(candidate: Candidate[Scorer], figures: dict[str, Any], latency: Latency) -> dict[str, Any]:
    for name, entry in figures.get("segments", {}).items() if candidate.own_weights else ():
        entry["own_weight"] = candidate.own_weights.get(name, 0.0)
    return figures | {
        "valid_loss": candidate.valid_loss,
        "trees": candidate.scorer.n_trees if isinstance(candidate.scorer, Model) else 0,
        "latency": latency(candidate),
        "weights": candidate.weights,
    }


def evaluate(run: Run, trained: Trained, sample: pa.Table, progress: Progress) -> tuple[Model, dict[str, Any]]:
    """The served model, and the report's part about models. Latency is timed on `sample`, which holds raw rows."""

    @cache
    def latency(candidate: Candidate[Scorer]) -> dict[str, float]:
        with threadpool_limits(1):
            return measure_latency(candidate.scorer, sample)

    settings, candidates = run.pipeline.serving, Candidates(run.pipeline, trained)
    if (segment := run.pipeline.data.segment) and segment not in sample.column_names:
        segments = candidates.rows["segment"]
        sample = sample.append_column(segment, segments.take(np.arange(sample.num_rows) % len(segments)))
    baseline, simple = candidates.baseline(), candidates.without_embeddings(run.pipeline.blends.enabled)
    curves = {f"two_step_{engine}": candidates.two_step(engine, TREE_SHARES) for engine in trained.forests}
    two_step = {
        name: _truncated(settings, truncations, baseline.valid_loss, latency) for name, truncations in curves.items()
    }
    whole, refined = {name: truncations[-1] for name, truncations in curves.items()}, Models()
    for engine in trained.refined:
        refined |= candidates.three_step(engine, whole[f"two_step_{engine}"])
    blends = _blends(run.pipeline, candidates, simple, two_step, whole | refined)
    servable = simple | two_step | refined | blends
    if settings.model is None:
        served = _served(settings, two_step, refined, blends, latency)
    else:
        served = _chosen(settings.model, settings, servable, latency)

    models: dict[str, Candidate[Scorer]] = {BASELINE: baseline, **servable}
    scorers = {name: candidate.scorer for name, candidate in models.items()}
    figures, metric_rows = figures_by_model(run, trained.featurised, scorers, progress)
    points = [(name, truncated) for name, truncations in curves.items() for truncated in truncations]
    by_trees = [
        {"model": name, "trees": truncated.scorer.n_trees, "valid_loss": truncated.valid_loss, "loss": loss}
        | {key: latency(truncated)[key] for key in ("one_row_p50_us", "batch_us")}
        for (name, truncated), loss in zip(
            points, sample_losses(trained.featurised, [truncated.scorer for _, truncated in points]), strict=True
        )
    ]
    return servable[served].scorer, {
        "served": served,
        "models": {name: _described(candidate, figures[name], latency) for name, candidate in models.items()},
        "metric_rows": metric_rows,
        "loss_by_trees": by_trees,
    }
