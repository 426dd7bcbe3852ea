"""Numbers, times and lists that are written as text. A spelling with two meanings is refused, never guessed."""

import re
import unicodedata
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError

_MISSING = ["", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none", "?"]
NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_MONTHS = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*"
_CLOCK = r"([ T,]+\d\d?:\d\d.*)?"
DATE = rf"^(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d|\d\d?[ -]{_MONTHS}[ -]\d{{4}}|{_MONTHS} \d\d?,? \d{{4}}){_CLOCK}$"  # noqa: E501
_ISO_TYPES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
_DAYS = ("%Y/%m/%d", "%Y-%m-%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y")
_FORMATS = [day + clock for day in _DAYS for clock in ("", " %H:%M:%S", " %H:%M", "T%H:%M:%S")]
_BOOLEANS, _WHOLE = ("True", "TRUE", "False", "FALSE"), re.compile(r"^(-?\d+)\.0+$")
_ITEM = re.compile(r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s,]+)""")


def tidied(strings: pa.Array) -> pa.Array:
    """Trimmed, with null for the words that stand for a missing number."""
    trimmed = pc.utf8_trim_whitespace(strings)
    return pc.if_else(pc.is_in(pc.ascii_lower(trimmed), pa.array(_MISSING)), None, trimmed)


def _shape(values: pa.Array) -> str:
    """What the first value looks like, without giving it away: "ca. 12,5" has the shape "aa. 99,9"."""
    text = values[0].as_buffer().to_pybytes()[:40].decode(errors="replace")
    return repr(re.sub(r"[^\W0-9]", "a", re.sub(r"[0-9]", "9", text)))


def parse_numbers(strings: pa.Array, name: str) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        return strings.cast(pa.float64())
    words = pc.ascii_lower(tidied(strings))
    words = pc.if_else(pc.equal(words, "true"), "1", pc.if_else(pc.equal(words, "false"), "0", words))
    with suppress(pa.ArrowInvalid):
        return words.cast(pa.float64())
    wrong = words.filter(pc.invert(pc.match_substring_regex(words, NUMBER)))
    shape = _shape(wrong) if len(wrong) else "no number"
    advice = "Correct or empty them, or list the column as a category or text."
    if re.fullmatch(r"'[-+]?9[9.]*(,|\s|\\\w+|\.9+\.)[9.,]*9'", shape):
        advice = "Save numbers with a decimal point and no thousands separators, since 1,234 has two meanings."
    raise InputError(
        f"Column {name!r} should hold numbers, but {len(wrong):,} of {len(words):,} values read are not, such as one "
        f"shaped like {shape} (9 for a digit 0-9, a for a letter). {advice}"
    )


def parse_times(strings: pa.Array, name: str, time_format: str | None) -> pa.Array:
    """Timestamps, or floats where the texts are plain numbers."""
    strings = tidied(strings)
    if time_format is not None:
        with suppress(pa.ArrowInvalid):
            return pc.strptime(strings, time_format, "s")
    for kind in _ISO_TYPES:
        with suppress(pa.ArrowInvalid):
            return strings.cast(kind)
    if time_format is None:
        with suppress(pa.ArrowInvalid):
            return strings.cast(pa.float64())
    # Each value by itself, so that spellings may be mixed and a row's time never depends on the rows beside it.
    times = pa.nulls(len(strings), pa.timestamp("us"))
    iso = pc.replace_substring_regex(strings, r"(\.\d{6})\d+", r"\1")
    iso = pc.replace_substring_regex(iso, r"(:\d\d(\.\d+)?)( UTC)?$", r"\1Z")
    iso = pc.replace_substring_regex(iso, r"([-+]\d\d:\d\d)Z$", r"\1")
    full = pc.match_substring_regex(iso, r"^\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d(:?\d\d)?)$")
    with suppress(pa.ArrowInvalid):
        times = pc.if_else(full, iso, None).cast(pa.timestamp("us", "UTC")).cast(times.type)
    dated = pc.if_else(pc.match_substring_regex(strings, r"\d{4}"), strings, None)  # strptime takes 24 for a year
    for spelling in [time_format] * (time_format is not None) + _FORMATS:
        found = pc.strptime(strings if spelling == time_format else dated, spelling, "us", error_is_null=True)
        if (times := pc.coalesce(times, found)).null_count == strings.null_count:
            return times
    wrong = strings.filter(pc.and_(strings.is_valid(), times.is_null()))
    cause = f"that don't fit data.time_format {time_format!r}" if time_format else "that have no one meaning as a time"
    raise InputError(
        f"Column {name!r} has {len(wrong):,} values {cause}, such as one shaped like {_shape(wrong)} (9 for a digit, "
        "a for a letter). Write times in ISO 8601, as 2024-01-31 18:30:00, or train with a data.time_format such as "
        "'%d/%m/%Y' or '%m/%d/%Y %H:%M'."
    )


def plain_id(text: str) -> str:
    """One spelling for a label or a segment's name, whichever program wrote it: 7 for 7.0, and true for True."""
    text = text.strip() if text.isascii() else unicodedata.normalize("NFKC", text).strip()
    return text.lower() if text in _BOOLEANS else _WHOLE.sub(r"\1", text) if "." in text else text


def parse_list(text: str) -> list[str]:
    """The items of a list as JSON, Python or NumPy writes it into one cell. Other text is a list of itself."""
    text = text.strip()
    if not (text.startswith("[") and text.endswith("]")):
        return [text]
    found = _ITEM.findall(text[1:-1])
    return [
        _unescaped(double or single) or bare for double, single, bare in found if bare not in ("null", "None", "nan")
    ]


def _unescaped(item: str) -> str:
    if "\\" not in item:
        return item
    with suppress(UnicodeError):
        item = item.encode("latin-1", "backslashreplace").decode("unicode_escape")
        item = item.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON writes an emoji as two escapes
    return item.encode(errors="replace").decode()
