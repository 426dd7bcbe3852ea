"""The gate: whether a challenger may replace the champion, with a reason for each check."""

import shlex
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from embedforest import spec
from embedforest.model.compatibility import Changes
from embedforest.model.latency import each_call_us, single_rows
from embedforest.model.model import Model
from embedforest.tasks import metrics
from embedforest.tasks.calibration import miscalibration
from embedforest.tasks.target import Target, WeightedLabels

CHALLENGER, CHAMPION, CONSTANT = "challenger", "champion", "constant"
MIN_ROWS = 30  # a bootstrap of fewer says nothing
TIMING_ROUNDS = 5
# The relative loss up to which a challenger counts as being as good as the champion: always, and if it may be chance.
AS_GOOD, AS_GOOD_BY_CHANCE = 100.25, 101.0


class Check(NamedTuple):
    name: str
    passed: bool
    reason: str
    figures: Mapping[str, float] = {}


def one_row_latencies(models: Mapping[str, Model], sample: pa.Table) -> dict[str, float]:
    """Each model's median µs in its best round. They take turns, so that a busy moment doesn't favour either."""
    rows = single_rows(sample)
    with threadpool_limits(1):
        rounds = [[np.median(each_call_us(m.predict_one, rows)) for m in models.values()] for _ in range(TIMING_ROUNDS)]
    return dict(zip(models, np.min(rounds, axis=0).tolist(), strict=True))


def columns_check(changes: Changes, name: str = "columns") -> Check:
    """A failed check, which lists the changes that the user hasn't accepted."""
    flags = " ".join(f"--accept {shlex.quote(column)}" for column in changes)
    return Check(name, False, f"{'; '.join(changes.values())}. If that is intended, run retrain with {flags}")


def _loss_check(
    target: Target, labelled: WeightedLabels, scores: Mapping[str, np.ndarray], baseline: str, limit: float | None
) -> Check:
    """With a `limit`, the whole interval must be below it. Without one, the challenger need only be as good."""
    (ours, weights), (theirs, _) = (target.group_losses(scores[name], labelled) for name in (CHALLENGER, baseline))
    relative, (low, high) = metrics.relative_loss(ours, theirs)
    loss, baseline_loss = (float(each.sum() / max(weights.sum(), 1e-300)) for each in (ours, theirs))
    if limit is None:
        passed = relative <= (AS_GOOD_BY_CHANCE if low <= 100 else AS_GOOD)
        rule = f"and the loss must be at most {AS_GOOD:g}%, or {AS_GOOD_BY_CHANCE:g}% if the interval reaches 100"
    else:
        passed, rule = high < limit, f"which must end below {limit:g}"
    return Check(
        "loss" if baseline == CHAMPION else "skill",
        passed,
        f"{target.loss_name} {loss:.5g} is {relative:.2f}% of the {baseline}'s {baseline_loss:.5g} on "
        f"{len(labelled.labels):,} rows; the 95% interval is {low:.2f} to {high:.2f}, {rule}",
        {"challenger": loss, baseline: baseline_loss, "relative": relative, "low": low, "high": high},
    )


def _calibration_check(
    target: Target, labelled: WeightedLabels, scores: Mapping[str, np.ndarray], limit: float
) -> Check:
    """When the log has moved under both models, turning the challenger away would keep the worse one serving."""
    errors = {name: miscalibration(target, raw, labelled) for name, raw in scores.items() if name != CONSTANT}
    reason = f"the error beyond chance, {errors[CHALLENGER]:.3f}, must be at most {limit:g}"
    reason += f" or the champion's {errors[CHAMPION]:.3f}" if CHAMPION in errors else ""
    return Check("calibration", errors[CHALLENGER] <= max(limit, errors.get(CHAMPION, 0)), reason, errors)


def _latency_check(settings: spec.Gate, latencies: Mapping[str, float]) -> Check:
    ours, limit = latencies[CHALLENGER], settings.max_latency_us
    reason = f"one row takes {ours:.1f} µs, which must be at most {limit:,g}"
    if CHAMPION in latencies:
        limit = min(limit, settings.max_latency_ratio * latencies[CHAMPION])
        reason += f" and {settings.max_latency_ratio:g} times the champion's {latencies[CHAMPION]:.1f}"
    return Check("latency", ours <= limit, reason, latencies)


def judge(
    settings: spec.Gate,
    target: Target,
    labelled: WeightedLabels,
    scores: Mapping[str, np.ndarray],
    latencies: Mapping[str, float],
) -> list[Check]:
    """`scores` has the challenger's, the best constant's and, unless this is the first model, the champion's.

    Every challenger must beat the constant, so that rows on which both models fail can't promote it.
    """
    checks = [_loss_check(target, labelled, scores, CONSTANT, 100)]
    if CHAMPION in scores:
        checks.append(_loss_check(target, labelled, scores, CHAMPION, settings.max_relative_loss))
    if not target.by_group:
        checks.append(_calibration_check(target, labelled, scores, settings.max_calibration_error))
    return [*checks, _latency_check(settings, latencies)]
