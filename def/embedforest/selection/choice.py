"""Building every model that a run can serve, and choosing one on validation rows within the latency budget."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

from embedforest.datasets.stage_outputs import BASELINE
from embedforest.errors import InputError
from embedforest.model.baseline import Baseline
from embedforest.model.model import Model
from embedforest.runtime.progress import say
from embedforest.selection.blending import clear_gain
from embedforest.selection.candidates import Candidate, Candidates, Kind, two_step_name
from embedforest.selection.factor_mixing import FactorMixer
from embedforest.selection.forecasting import level_shifts
from embedforest.selection.scoring import AnyModel
from embedforest.spec import Pipeline, Serving

LEAF_LINEAR, BLEND, SEGMENT_MIX = "leaf_linear", "blend", "segment_mix"
TREE_SHARES = (0.0, 0.03, 0.06, 0.12, 0.25, 0.5, 0.75, 1.0)  # the forest sizes that a latency budget picks from
CLEAR_GAIN = 2  # standard errors by which a blend must beat the best single model to be served in its place
FUZZY_GAIN = 1  # and by which a fuzzy forest, which is several times slower, must beat its hardened one

Models = dict[str, Candidate[Model]]
Latency = Callable[[Candidate[AnyModel]], dict[str, float]]


class Choice(NamedTuple):
    served: str
    models: Models
    baseline: Candidate[Baseline]
    truncations: dict[str, list[Candidate[Model]]]  # each two-step model with each of TREE_SHARES of its trees


def _within_budget(settings: Serving, candidate: Candidate[Model], latency: Latency) -> bool:
    return settings.budget_us is None or latency(candidate)["one_row_p50_us"] <= settings.budget_us


def _truncated(
    settings: Serving, truncations: list[Candidate[Model]], network_loss: float, latency: Latency
) -> Candidate[Model]:
    """The whole forest, unless a setting asks for fewer trees."""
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
        say("No smaller forest matches the network on the validation rows, so the forest keeps its trees.")
    return allowed[-1]


def _best(models: Models) -> str:
    return min(models, key=lambda name: models[name].valid_loss)


def _blends(pipeline: Pipeline, candidates: Candidates, simple: Models, two_step: Models, whole: Models) -> Models:
    """`whole` has the untruncated two-step and three-step models, one of which is the segments' global model."""
    blends = {}
    if pipeline.blends.enabled:
        if not pipeline.features.monotone:  # the layer moves each leaf by itself
            blends[LEAF_LINEAR] = candidates.leaf_linear(two_step[_best(two_step)])
        blends[BLEND] = candidates.blend(two_step | simple)
    if (segments := candidates.trained.segments) and pipeline.data.segment:
        blends[SEGMENT_MIX] = candidates.segment_mix(whole[segments.global_model], pipeline.data.segment)
    return blends


def _served(settings: Serving, two_step: Models, refined: Models, blends: Models, latency: Latency) -> str:
    """The best on validation rows, within the budget. `match_network` asks for few trees, not for the least loss."""
    if settings.match_network:
        return _best(two_step)
    allowed = {name: each for name, each in refined.items() if _within_budget(settings, each, latency)}
    singles = two_step | {
        name: each
        for name, each in allowed.items()
        if each.hardened is None
        or each.hardened not in allowed.values()
        or clear_gain(each.hardened.losses - each.losses, FUZZY_GAIN)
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


def _shifted(candidate: Candidate[Kind], shift: float) -> Candidate[Kind]:
    return replace(candidate, scorer=cast(Kind, candidate.scorer.scaled(1, shift))) if shift else candidate


def choose(pipeline: Pipeline, candidates: Candidates, latency: Latency) -> Choice:
    settings, trained = pipeline.serving, candidates.trained
    plain = {two_step_name(engine): candidates.two_step(engine, TREE_SHARES) for engine in trained.forests}
    baseline, simple = candidates.baseline(), candidates.without_embeddings(pipeline.blends.enabled)
    mix = FactorMixer(candidates)
    if not all(_within_budget(settings, mix(truncations[0]), latency) for truncations in plain.values()):
        mix.leave_out()
    by_size = {name: list(map(mix, truncations)) for name, truncations in plain.items()}
    two_step = {
        name: _truncated(settings, truncations, baseline.valid_loss, latency) for name, truncations in by_size.items()
    }
    kept = {name: plain[name][by_size[name].index(truncated)] for name, truncated in two_step.items()}
    whole, refined = {name: truncations[-1] for name, truncations in plain.items()}, Models()
    for engine in trained.refined:
        refined |= candidates.three_step(engine, whole[two_step_name(engine)])
    blends = {name: mix(each) for name, each in _blends(pipeline, candidates, simple, kept, whole | refined).items()}
    refined = {name: mix(each) for name, each in refined.items()}
    servable = simple | mix.alone | two_step | refined | blends
    if settings.model is None:
        served = _served(settings, two_step, refined, blends, latency)
    else:
        served = _chosen(settings.model, settings, servable, latency)
    shift = level_shifts(candidates, {BASELINE: baseline, **servable})
    return Choice(
        served,
        {name: _shifted(each, shift[name]) for name, each in servable.items()},
        _shifted(baseline, shift[BASELINE]),
        {name: [_shifted(each, shift[name]) for each in truncations] for name, truncations in by_size.items()},
    )
