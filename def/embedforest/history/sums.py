"""Decayed sums over one key's events, and the features that they give.

An *entry* is one event as a float64 row: its TIME, ID and LABEL, and then its values. There are two *lanes* of sums,
since a row sees events up to its own time but labels only up to `label_delay` before it. A lane is a float64 vector:

| lane | times | terms, each with one sum for each half-life |
|---|---|---|
| EVENTS | the last event | the count; then for each value its count, sum and sum of squares |
| LABELS | the last label, positive and negative | the count; then the sum for each rate |

The sums are as they stood at the lane's first time, so a ratio of two never fades to 0 / 0.
"""

import math
from typing import NamedTuple

import numpy as np

from embedforest.features.kinds.history import HistoryRule
from embedforest.jit import inlined

TIME, ID, LABEL, FIRST_VALUE = range(4)
EVENTS, LABELS = LANES = (0, 1)
LAST, LAST_POSITIVE, LAST_NEGATIVE, FIRST_LABEL_SUM = range(4)
FIRST_EVENT_SUM = 1
BINARY, NUMBER, CLASS = range(3)
LEAST_SPREAD = 1e-3  # as a share of the mean, so that rounding doesn't decide the z-score of a value that never varied


class Plan(NamedTuple):
    """A `HistoryRule` as the kernels take it."""

    decay_rates: np.ndarray  # float64 (half-lives): per second
    n_counts: int
    n_values: int
    n_rates: int
    label_kind: int
    label_delay: float
    labels_start: int  # the lanes lie side by side in one vector
    width: int
    n_features: int  # for each key


def plan_of(rule: HistoryRule) -> Plan:
    n_scales, n_values = len(rule.half_lives), len(rule.values)
    labels_start = FIRST_EVENT_SUM + (1 + 3 * n_values) * n_scales
    return Plan(
        decay_rates=math.log(2) / np.array(rule.half_lives, np.float64),
        n_counts=int(rule.n_counts),
        n_values=n_values,
        n_rates=rule.n_rates,
        label_kind={"binary": BINARY, "number": NUMBER, "class": CLASS}[rule.label_kind],
        label_delay=float(rule.label_delay),
        labels_start=labels_start,
        width=labels_start + FIRST_LABEL_SUM + (1 + rule.n_rates) * n_scales,
        n_features=len(rule.number_sources) // len(rule.keys),
    )


@inlined
def clear(plan: Plan, sums: np.ndarray) -> None:
    """Both lanes, for a key without events."""
    for at in range(plan.width):
        is_time = at == LAST or 0 <= at - plan.labels_start < FIRST_LABEL_SUM
        sums[at] = -np.inf if is_time else 0.0


@inlined
def copy_lane(plan: Plan, lane: int, source: np.ndarray, target: np.ndarray) -> None:
    first, end = (0, plan.labels_start) if lane == EVENTS else (plan.labels_start, plan.width)
    for at in range(first, end):
        target[at] = source[at]


@inlined
def _fade(rate: float, seconds: float) -> float:
    exponent = rate * seconds
    return math.exp(-exponent) if exponent < 200 else 0.0  # further on come subnormal numbers, which are slow


@inlined
def add_event(plan: Plan, entry: np.ndarray, sums: np.ndarray) -> None:
    n_scales, elapsed = len(plan.decay_rates), entry[TIME] - sums[LAST]
    sums[LAST] = entry[TIME]
    for scale in range(n_scales):
        fade, at = _fade(plan.decay_rates[scale], elapsed), FIRST_EVENT_SUM + scale
        sums[at] = sums[at] * fade + 1
        for number in range(plan.n_values):
            value = entry[FIRST_VALUE + number]
            term, value = (1.0, value) if math.isfinite(value) else (0.0, 0.0)
            for _ in range(3):
                at += n_scales
                sums[at] = sums[at] * fade + term
                term *= value


@inlined
def add_label(plan: Plan, entry: np.ndarray, sums: np.ndarray) -> None:
    """In a binary task an event without a label is a negative, since many feeds report only clicks or frauds."""
    label, lane, n_scales = entry[LABEL], sums[plan.labels_start :], len(plan.decay_rates)
    if math.isnan(label):
        if plan.label_kind != BINARY:
            return
        label = 0.0
    elapsed = entry[TIME] - lane[LAST]
    lane[LAST] = lane[LAST_POSITIVE if label > 0 else LAST_NEGATIVE] = entry[TIME]
    for scale in range(n_scales):
        fade, at = _fade(plan.decay_rates[scale], elapsed), FIRST_LABEL_SUM + scale
        lane[at] = lane[at] * fade + 1
        for rate in range(plan.n_rates):
            at += n_scales
            outcome = (1.0 if label == rate else 0.0) if plan.label_kind == CLASS else label
            lane[at] = lane[at] * fade + outcome


@inlined
def _since(time: float, then: float) -> float:
    return time - then if then > -np.inf else np.nan


@inlined
def write_event_features(plan: Plan, sums: np.ndarray, time: float, values: np.ndarray, out: np.ndarray) -> int:
    """Returns how many it wrote. `HistoryRule.number_sources` names them."""
    n_scales, at = len(plan.decay_rates), plan.n_counts + 1
    for scale in range(plan.n_counts):
        out[scale] = sums[FIRST_EVENT_SUM + scale] * _fade(plan.decay_rates[scale], time - sums[LAST])
    out[plan.n_counts] = _since(time, sums[LAST])
    for number in range(plan.n_values):
        counts = sums[FIRST_EVENT_SUM + (1 + 3 * number) * n_scales :]
        totals, squares, longest = counts[n_scales:], counts[2 * n_scales :], n_scales - 1
        usual = totals[longest] / counts[longest]
        for scale in range(n_scales):
            mean = totals[scale] / counts[scale]
            out[at + scale] = values[number] / mean
            if scale < longest:
                out[at + n_scales + scale] = mean / usual
        variance = max(squares[longest] / counts[longest] - usual**2, (LEAST_SPREAD * usual) ** 2)
        at += 2 * n_scales
        out[at - 1] = (values[number] - usual) / math.sqrt(variance)
    return at


@inlined
def write_label_features(plan: Plan, sums: np.ndarray, time: float, out: np.ndarray) -> None:
    """`time` is the end of the labels that the row sees."""
    lane, n_scales = sums[plan.labels_start :], len(plan.decay_rates)
    counts, n_rates = lane[FIRST_LABEL_SUM:], plan.n_rates * n_scales
    for rate in range(plan.n_rates):
        for scale in range(n_scales):
            out[rate * n_scales + scale] = counts[(1 + rate) * n_scales + scale] / counts[scale]
    if plan.label_kind == BINARY:
        out[n_rates] = _since(time + plan.label_delay, lane[LAST_POSITIVE])
        out[n_rates + 1] = _since(time + plan.label_delay, lane[LAST_NEGATIVE])
