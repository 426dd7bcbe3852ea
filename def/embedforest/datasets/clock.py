"""Reading `data.time`, and keeping out the rows whose labels had not arrived when the log was written."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from embedforest.errors import InputError
from embedforest.spec import Log
from embedforest.tables.columns import time_values
from embedforest.tables.sampling import spread_sample
from embedforest.tables.sources import SourceFile, naming
from embedforest.tables.times import calendar_format, epoch_seconds, epoch_unit_of

CLOCK_ERROR = 2 * 86_400  # a log's times may run so far ahead of its files', by time zones and bad clocks
STANDARD_ERRORS = 5  # a smaller fall in the label rate may be chance


class Clock(NamedTuple):
    epoch_unit: str | None = None  # set if plain numbers count from 1970; otherwise they only order the rows
    labelled_until: float = math.inf  # a later row's label was not final when the log was written


def _date(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M}"


def _days(seconds: float) -> str:
    return f"{seconds / 86_400:,.3g} days" if seconds < 100 * 86_400 else f"{seconds / 86_400:,.0f} days"


def clock_of(log: Log, files: Sequence[SourceFile]) -> Clock:
    data, delay = log.data, log.data.label_delay
    if data.time is None:
        return Clock()
    with naming(data.train):
        values, plain = time_values(
            spread_sample(files, [data.time], typed=False)[data.time], data.time, data.time_format
        )
    if delay and (digits := calendar_format(values[plain])):
        raise InputError(
            f"Column {data.time!r} holds dates written as digits, from which data.label_delay can't be subtracted. "
            f"Set data.time_format: '{digits}'."
        )
    unit = epoch_unit_of(values[plain])
    if not delay or (plain.any() and unit is None) or data.time_format == "%s":
        return Clock(unit)
    seconds = np.where(plain, epoch_seconds(np.where(plain, values, 0), data.time, unit), values)
    seconds, written = seconds[np.isfinite(seconds)], max(file.written for file in files)
    if not len(seconds) or np.quantile(seconds, 0.99) > written + CLOCK_ERROR:
        return Clock(unit)  # the log's times are not this world's, or the files' are not
    wait = delay if log.delay is None else min(delay, log.delay)
    if seconds.min() > (until := written - wait.total_seconds()):
        raise InputError(
            f"No label in {data.train} is final yet: data.label_delay is {_days(delay.total_seconds())}, but the "
            f"oldest rows were {_days(written - seconds.min())} old when the log was written, at {_date(written)} UTC. "
            "Export the log again once its labels have arrived, or correct data.label_delay, which is in seconds."
        )
    return Clock(unit, until if wait else math.inf)


def check_labels_arrived(log: Log, times: np.ndarray, trials: np.ndarray, positives: np.ndarray) -> None:
    """Refuse a log whose positives dwindle within `label_delay` of its end, as they do if it was exported too soon.

    A file's date can't show that once the file has been copied. Each entry is a sampled group of rows.
    """
    data, ratio = log.data, log.max_label_ratio
    newest, middle = np.quantile(times, [0.999, 0.5])
    span = min(data.label_delay.total_seconds(), newest - times.min()) / 8
    young = times >= newest - span
    old = (times <= middle) & ~young
    if not old.any() or not trials[young].sum() or not trials[old].sum():
        return
    usual, found = positives[old].sum() / trials[old].sum(), positives[young].sum()
    # A rate that falls every night has fallen before, so the last span is compared with the older half's lowest.
    spans = np.unique((newest - times[old]) // span, return_inverse=True)[1]
    sizes, hits = np.bincount(spans, trials[old]), np.bincount(spans, positives[old])
    full = sizes >= min(trials[young].sum(), sizes.max()) / 4
    expected = np.quantile(hits[full] / sizes[full], 0.05) * trials[young].sum()
    if found * ratio < expected and expected - found > STANDARD_ERRORS * math.sqrt(expected):
        raise InputError(
            f"The newest labels in {data.train} have not all arrived: {found / trials[young].sum():.2%} of the last "
            f"rows are positive, against {usual:.2%} of the older half, and they lie within data.label_delay "
            f"({_days(data.label_delay.total_seconds())}) of the log's end. Export the log again once they have, or "
            f"leave those rows out. If the fall is real, raise retrain.max_label_ratio from {ratio:g}."
        )
