"""Times as seconds since 1970, UTC. A value's time never depends on the values beside it.

`parse_time` defines what a text means and `epoch_seconds` what a number means. `parse_times` lets Arrow do the texts
on which it agrees with `parse_time`.
"""

import math
import re
from contextlib import suppress
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.tables.spellings import MISSING_WORDS, NUMBER, shape_of, tidied

TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
EPOCH_SECONDS = (1e8, 1e11)  # 1973 to 5138: smaller numbers are no times, and larger ones count finer units
MODERN_SECONDS = (5e8, 4.2e9)  # 1985 to 2103
_EPOCH = datetime(1970, 1, 1)
_MONTHS = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*"
_DAY = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d|\d\d?[ -]{_MONTHS}[ -]\d{{4}}"
DATE = rf"^({_DAY}|{_MONTHS} \d\d?,? \d{{4}})([ T,]+\d\d?:\d\d.*)?$"
_ISO = re.compile(r"\d{4}-\d\d-\d\d([ T]\d|$)", re.ASCII)
_NUMBER = re.compile(NUMBER, re.ASCII | re.IGNORECASE)
_ISO_TYPES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
_DAYS = ("%Y/%m/%d", "%Y-%m-%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y", "%d %B %Y", "%B %d, %Y")
_FORMATS = [day + clock for day in (*_DAYS, "%B %d %Y") for clock in ("", " %H:%M:%S", " %H:%M", "T%H:%M:%S")]
_SHORTHANDS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y", "%e": "%d", "%h": "%b"}
_DIGIT_FORMATS = {8: ("%Y%m%d", "%y%m%d%H"), 10: ("%Y%m%d%H",), 12: ("%Y%m%d%H%M",), 14: ("%Y%m%d%H%M%S",)}


def seconds_of(time: date) -> float:
    if type(time) is datetime and time.tzinfo is None:  # the same as below, in a fifth of the time
        return (time - _EPOCH).total_seconds()
    if not isinstance(time, datetime):
        time = datetime(time.year, time.month, time.day)
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


def timestamp_seconds(times: pa.Array) -> np.ndarray:
    """Of Arrow dates or timestamps. Nanoseconds are cut to microseconds, as in Python's `datetime`."""
    if pa.types.is_date(times.type):
        times = times.cast(pa.timestamp("s"))
    ticks, unit = times.cast(pa.int64()), times.type.unit
    if unit == "ns":
        ticks, unit = pc.divide(ticks, 1_000), "us"
    return ticks.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / TICKS_A_SECOND[unit]


def _with_format(text: str, time_format: str) -> float | None:
    try:
        spelled_out = re.sub("%.", lambda code: _SHORTHANDS.get(code[0], code[0]), time_format)
        return seconds_of(datetime.strptime(text, spelled_out))
    except (ValueError, re.error):
        return None


def _known_format(text: str) -> str | None:
    if not re.search(DATE, text):
        return None
    return next((each for each in _FORMATS if _with_format(text, each) is not None), None)


def parse_time(text: str, time_format: str | None = None) -> float | None:
    """NaN for a missing value, and None for a text that is no time. `time_format` is tried before other spellings."""
    text = text.strip()
    if text.lower() in MISSING_WORDS:
        return math.nan
    if time_format is not None and (seconds := _with_format(text, time_format)) is not None:
        return seconds
    if _ISO.match(text):
        with suppress(ValueError):
            return seconds_of(datetime.fromisoformat(text.removesuffix(" UTC")))
    known = _known_format(text)
    return _with_format(text, known) if known else None


def _parsed_by_arrow(strings: pa.Array, time_format: str | None) -> np.ndarray:
    """NaN where Arrow fails or can't be trusted: its `strptime` turns 30 February into 1 March, and 24 into year 24."""
    first = strings.drop_null()[0].as_py()
    if time_format is None or _with_format(first, time_format) is None:
        if time_format is not None and pc.strptime(strings, time_format, "s", error_is_null=True).is_valid().true_count:
            return np.full(len(strings), np.nan)
        for kind in _ISO_TYPES:
            with suppress(pa.ArrowInvalid):
                return timestamp_seconds(strings.cast(kind))
        time_format = _known_format(first)
    if time_format is None or "%z" in time_format.lower():
        return np.full(len(strings), np.nan)
    times = pc.strptime(strings, time_format, "s", error_is_null=True).cast(pa.timestamp("s"))
    return timestamp_seconds(
        pc.if_else(pc.and_(pc.greater(pc.day(times), 3), pc.greater(pc.year(times), 999)), times, None)
    )


def parse_times(strings: pa.Array, name: str, time_format: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Each text's seconds, and which texts are plain numbers instead. Those keep their own value."""
    strings = tidied(strings)
    present = strings.is_valid().to_numpy(zero_copy_only=False)
    if time_format is None or not present.any():
        with suppress(pa.ArrowInvalid):
            return strings.cast(pa.float64()).to_numpy(zero_copy_only=False), present
    values, plain = _parsed_by_arrow(strings, time_format), np.zeros(len(strings), bool)
    if (left := present & np.isnan(values)).any():
        distinct = strings.filter(left).dictionary_encode()
        texts, places = distinct.dictionary.to_pylist(), distinct.indices.to_numpy()
        numbers = np.array([time_format is None and bool(_NUMBER.match(text)) for text in texts])
        parsed = [float(text) if numbers[k] else parse_time(text, time_format) for k, text in enumerate(texts)]
        if None in parsed:
            wrong = np.array([each is None for each in parsed])[places]
            cause = f"don't fit data.time_format {time_format!r}" if time_format else "have no one meaning as a time"
            raise InputError(
                f"Column {name!r} has {wrong.sum():,} values that {cause} or are not in the calendar, such as one "
                f"shaped like {shape_of(texts[parsed.index(None)])} (9 for a digit, a for a letter). Write times in "
                "ISO 8601, as 2024-01-31 18:30:00, or train with a data.time_format such as '%d/%m/%Y' or "
                "'%m/%d/%Y %H:%M'."
            )
        values[left], plain[left] = np.array(parsed)[places], numbers[places]
    return values, plain


def _ticks_by_size(numbers: np.ndarray) -> np.ndarray:
    return 1_000.0 ** np.searchsorted(EPOCH_SECONDS[1] * np.array([1, 1e3, 1e6]), np.abs(numbers), side="right")


def _is_modern(seconds: np.ndarray) -> np.ndarray:
    return (MODERN_SECONDS[0] <= seconds) & (seconds < MODERN_SECONDS[1])


def epoch_seconds(numbers: np.ndarray, name: str, unit: str | None = None) -> np.ndarray:
    """Counts of seconds to nanoseconds since 1970, as seconds. Each number's size gives its unit.

    Size can't tell the unit of a time near 1970 or far in the future. Such a time is in `unit`, if there is one.
    """
    ticks = _ticks_by_size(numbers)
    if unit is not None:
        return numbers / np.where(_is_modern(numbers / ticks), ticks, TICKS_A_SECOND[unit])
    if ((numbers != 0) & (np.abs(numbers) < EPOCH_SECONDS[0])).any():
        raise InputError(
            f"Column {name!r} should hold times, but has numbers too small to count seconds since 1970, such as a "
            "spreadsheet's day numbers. Write times in ISO 8601, or train with a data.time_format: '%Y%m%d' for "
            "20240131, or '%s' for seconds from any start."
        )
    return numbers / ticks


def usual_unit(numbers: np.ndarray) -> str | None:
    """The unit of a sample's median, unless that is too small to be a time since 1970."""
    sizes = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])
    if not len(sizes) or (median := np.quantile(sizes, 0.5, method="lower")) < EPOCH_SECONDS[0]:
        return None
    return next(unit for unit, ticks in TICKS_A_SECOND.items() if ticks == _ticks_by_size(median))


def modern_share(numbers: np.ndarray) -> float:
    """The share of a sample that, in some unit, counts from 1970 to a time in `MODERN_SECONDS`."""
    known = numbers[np.isfinite(numbers)]
    return float(_is_modern(known / _ticks_by_size(known)).mean()) if len(known) else 0.0


def calendar_format(numbers: np.ndarray) -> str | None:
    """The format of numbers whose digits spell dates, such as 2024013118, if all of a sample's do."""
    distinct = np.unique(numbers[np.isfinite(numbers)])
    texts = [f"{number:.15g}" for number in distinct[:: len(distinct) // 200 + 1]]
    for time_format in _DIGIT_FORMATS.get(len(texts[0]), ()) if len(texts) > 1 else ():
        seconds = np.array([_with_format(text, time_format) for text in texts], float)
        if _is_modern(seconds).all() and len(set(map(len, texts))) == 1:
            return time_format
    return None


def epoch_unit_of(numbers: np.ndarray) -> str | None:
    """The unit of a sample that counts from 1970, or None if its numbers may only order the rows."""
    return usual_unit(numbers) if modern_share(numbers) > 0.9 and not calendar_format(numbers) else None
