"""A log's Hive-style date partitions, and which of them a retraining run takes."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from urllib.parse import unquote

from embedforest.errors import InputError
from embedforest.spec import Retrain

EPOCH, HOUR = datetime(1970, 1, 1), timedelta(hours=1)
FIELDS = ("year", "month", "day", "hour")
_KEYS = {"yyyy": "year", "mm": "month", "dd": "day", "hh": "hour", "hr": "hour"} | {name: name for name in FIELDS}
_DATE = re.compile(r"(\d{4})-(\d\d)(?:-(\d\d)(?:[T _-](\d\d)(?::00){0,2})?)?")
_DIGITS = re.compile(r"(\d{4})(\d\d)(\d\d)(\d\d)?")
_DATE_KEY = re.compile("date|day|dt|ds|hour|time|ymd")  # eight digits under any other key may be an ID
MIN_PARTITIONS_FOR_STEP = 4


@dataclass
class Partition:
    """Every file of one period. Times are on the log's own clock, without a zone."""

    start: datetime
    end: datetime
    urls: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # several, if another key comes before the date

    @property
    def name(self) -> str:
        return self.folders[0]


def _period_of(url: str) -> tuple[tuple[int, ...], str] | None:
    """A file's year and month, with its day and hour if it has them, and the deepest folder that names one."""
    found, folder, names = dict[str, int](), "", url.split("/")[:-1]
    for depth, name in enumerate(names):
        key, _, value = unquote(name).partition("=")
        if date := _DATE.fullmatch(value) or (_DATE_KEY.search(key.lower()) and _DIGITS.fullmatch(value)):
            found = {part: int(digits) for part, digits in zip(FIELDS, date.groups(), strict=True) if digits}
        elif key.lower() in _KEYS and value.isdecimal():
            found[_KEYS[key.lower()]] = int(value)
        else:
            continue
        folder = "/".join(names[: depth + 1])
    if len(found) < 2 or set(found) != set(FIELDS[: len(found)]):
        return None
    period = tuple(found[part] for part in FIELDS[: len(found)])
    try:
        datetime(*(*period, 1)[: max(len(period), 3)])  # type: ignore[arg-type]
    except ValueError:
        return None
    return period, folder


class Calendar:
    """Numbers a log's periods: months, days or hours, or a whole multiple of one, such as weeks."""

    def __init__(self, periods: Sequence[tuple[int, ...]]) -> None:
        self.depth, self.step, self.origin = min(map(len, periods)), 1, 0
        numbers = sorted({self.number_of(period) for period in periods})
        if len(numbers) >= MIN_PARTITIONS_FOR_STEP:
            self.step, self.origin = math.gcd(*(b - a for a, b in pairwise(numbers))), numbers[0]

    def number_of(self, period: Sequence[int]) -> int:
        if self.depth == 2:
            units = 12 * period[0] + period[1] - 1
        else:
            units = (datetime(*period[: self.depth]) - EPOCH) // self._unit  # type: ignore[arg-type]
        return (units - self.origin) // self.step

    def start_of(self, number: int) -> datetime:
        units = self.origin + number * self.step
        return datetime(units // 12, units % 12 + 1, 1) if self.depth == 2 else EPOCH + units * self._unit

    @property
    def _unit(self) -> timedelta:
        return HOUR if self.depth == 4 else 24 * HOUR


class Log:
    """A log's files by partition, from their names alone."""

    def __init__(self, source: str, urls: Sequence[str]) -> None:
        periods = {url: _period_of(url) for url in urls}
        dated = {url: period for url, period in periods.items() if period}
        self.source, self.undated = source, [url for url in urls if url not in dated]
        self.partitions: dict[int, Partition] = {}
        if dated:
            self.calendar = Calendar([period for period, _ in dated.values()])
        for url, (period, folder) in sorted(dated.items(), key=lambda item: item[1]):
            number = self.calendar.number_of(period)
            start, end = map(self.calendar.start_of, (number, number + 1))
            partition = self.partitions.setdefault(number, Partition(start, end))
            partition.urls.append(url)
            if folder not in partition.folders:
                partition.folders.append(folder)

    def window(self, settings: Retrain, end: datetime) -> list[Partition]:
        """The partitions that were complete by `end`, oldest first. A window may start before the log does."""
        if not self.partitions:
            raise InputError(
                f"retrain.window, retrain.delay and --as-of choose among date partitions, such as date=2024-01-31/ or "
                f"year=2024/month=1/day=31/, but {self.source} has none. Partition it, or use all the data."
            )
        clock = end.astimezone(settings.partition_timezone).replace(tzinfo=None)
        last = self.calendar.number_of(clock.timetuple()[:4]) - 1
        numbers = sorted(number for number in self.partitions if number <= last)
        if not numbers:
            oldest = self.partitions[min(self.partitions)].name
            raise InputError(f"No partition had ended by {clock:%Y-%m-%d %H:%M}: the oldest is {oldest}.")
        if settings.window is not None:
            numbers = list(self._expected(settings, numbers[0], last))[::-1]
            if missing := [self.calendar.start_of(number) for number in numbers if number not in self.partitions]:
                style = "%Y-%m-%d %H:00" if self.calendar.depth == 4 else "%Y-%m-%d"
                shown = ", ".join(f"{start:{style}}" for start in missing[:10]) + (", ..." if len(missing) > 10 else "")
                raise InputError(
                    f"The window that ends at {clock:%Y-%m-%d %H:%M} is missing {len(missing)} of its {len(numbers)} "
                    f"partitions: {shown}. The newest there is: {self.partitions[max(self.partitions)].name}. Wait for "
                    "them, list their dates in retrain.skip, or end the window earlier with --as-of."
                )
        return [self.partitions[number] for number in numbers]

    def _expected(self, settings: Retrain, first: int, last: int) -> Iterator[int]:
        zone, end = settings.partition_timezone, self.calendar.start_of(last + 1)
        for number in range(last, first - 1, -1):
            start = self.calendar.start_of(number)
            if number < last and settings.window and end - start > settings.window:
                return
            exists = start.replace(tzinfo=zone).astimezone(UTC).astimezone(zone).replace(tzinfo=None) == start
            if start.date() not in settings.skip and (exists or self.calendar.depth < 4):  # summer time skips an hour
                yield number
