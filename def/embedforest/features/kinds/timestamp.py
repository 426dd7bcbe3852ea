"""Dates and times, which give three numbers: the day, the hour and the weekday."""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import date
from typing import Any

import numpy as np

from embedforest.errors import InputError
from embedforest.features.kinds.base import Guess, Listed, NumberKind, ReadingRules, Sampled, matching_share
from embedforest.tables.columns import as_array, as_seconds, is_time, time_values
from embedforest.tables.times import (
    DATE,
    MODERN_SECONDS,
    calendar_format,
    epoch_seconds,
    modern_share,
    parse_time,
    seconds_of,
    usual_unit,
)

TIME_PARTS = ("day", "hour", "weekday")
WHOLE_DAYS = 3  # in a sample of fewer dates, the hours show only where it starts and ends
_TIME_NAME = re.compile(r"(?i)date|time|epoch|_at$|(^|_)(ts|t)(_\w?s)?$")


class Timestamp(NumberKind):
    name, keeps_scale = "timestamp", False
    drift_part = TIME_PARTS.index("hour")  # the day and the weekday move as the window does

    def __init__(self, rules: ReadingRules) -> None:
        super().__init__(rules)
        self.expects = f"a time in the format {rules.time_format}" if rules.time_format else "a time"

    @classmethod
    def guess(cls, sampled: Sampled) -> Guess | None:
        if is_time(sampled.column.type) or matching_share(sampled.spellings, DATE) > 0.9:
            return Guess(("timestamp",), "dates or times")
        if (numbers := sampled.numbers) is None or not _TIME_NAME.search(sampled.name):
            return None
        is_epoch = modern_share(numbers) == 1 and not calendar_format(numbers)
        return Guess(("timestamp",), "times since 1970") if is_epoch else None

    @classmethod
    def rule(cls, listed: Listed) -> str | None:
        """The unit of its numbers, if some are too near 1970 or too late for their size to show it."""
        name, column, _, time_format = listed
        values, plain = time_values(column, name, time_format)
        numbers = values[plain & np.isfinite(values)]
        if digits := calendar_format(numbers):
            raise InputError(f"Column {name!r} holds dates written as digits. Set data.time_format: '{digits}'.")
        if (unit := usual_unit(numbers)) is None:
            return None
        try:
            return None if (epoch_seconds(numbers, name) == epoch_seconds(numbers, name, unit)).all() else unit
        except InputError:
            return unit

    @classmethod
    def rules_of(cls, chosen: dict[str, Any]) -> dict[str, Any]:
        return {"timestamp": list(chosen), "epoch_units": {name: unit for name, unit in chosen.items() if unit}}

    def parts(self, name: str) -> Iterable[str]:
        return TIME_PARTS

    def values(self, table: Any, name: str) -> np.ndarray:
        return as_seconds(table[name], name, self.rules.time_format, epoch=True, unit=self.rules.epoch_units.get(name))

    def numbers(self, columns: Any, n_rows: int) -> Iterable[np.ndarray]:
        return [part for name in self.columns for part in _time_parts(self.values(columns, name))]

    def one_row(self, row: Mapping[str, Any]) -> Iterable[float]:
        return [part for name in self.columns for part in _time_parts(self._one_time(row[name], name))]

    def _one_time(self, value: Any, name: str) -> float:
        time_format = self.rules.time_format
        if value is None:
            return math.nan
        if isinstance(value, date) and value == value:  # not pandas.NaT
            return seconds_of(value)
        if type(value) is str or (type(value) is int and time_format not in (None, "%s")):
            if (seconds := parse_time(str(value), time_format)) is not None:
                return seconds
        elif type(value) in (int, float) and time_format is None:
            for seconds in (value, value / 1_000):
                if MODERN_SECONDS[0] <= seconds < MODERN_SECONDS[1]:
                    return float(seconds)
        return float(self.values({name: as_array([value], name)}, name)[0])

    def can_show_drift(self, parts: np.ndarray) -> bool:
        return len(np.unique(parts[:, TIME_PARTS.index("day")])) >= WHOLE_DAYS


def _time_parts(seconds: Any) -> list[Any]:
    """For a number or an array of them."""
    day = seconds // 86_400
    return [day, seconds // 3_600 % 24, (day + 3) % 7]
