"""One spelling for each ID, whichever type or program it comes from.

Every interface first writes a value as it would stand in a CSV cell. Most columns need no more, but a boolean, a
fraction or a time has many spellings. A column that holds those in training has that *ID type*, and `spell_id` gives
each of its values one spelling. In other columns, "1.10" and "1.1" stay two IDs.
"""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache

import numpy as np

from embedforest.tables.times import DATE, epoch_seconds, parse_time

BOOLEAN, NUMBER, TIME = ID_TYPES = ("boolean", "number", "time")
MAX_SPELLED = 48  # a longer text is none of them
_BITS = {"true": "1", "false": "0"}
_NUMBER = re.compile(r"[-+]?(?!0\d)(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)  # a leading zero marks a code


def spell_id(text: str, id_type: str) -> str:
    """A text that is not of the column's type is an ID like any other."""
    return _spelled(text.strip(), id_type) if len(text) <= MAX_SPELLED else text


@lru_cache(maxsize=1 << 14)
def _spelled(text: str, id_type: str) -> str:
    if id_type == TIME:
        return _time(text)
    number = _number(_BITS.get(text.lower(), text))
    return {"1": "true", "0": "false"}.get(number, number) if id_type == BOOLEAN else number


def _number(text: str) -> str:
    if not _NUMBER.fullmatch(text) or not abs(number := float(text)) < 2**53:
        return text
    if number.is_integer():
        return str(int(number))
    # A float32 is often written with more digits than it has: 0.1 as 0.10000000149011612, or as 0.1000000015.
    single, digits = np.float32(number), len(Decimal(repr(number)).as_tuple().digits)
    return repr(float(str(single)) if float(f"{float(single):.{digits}g}") == number else number)


def _time(text: str) -> str:
    try:
        seconds = epoch_seconds(np.array(float(text)), "").item() if _NUMBER.fullmatch(text) else parse_time(text)
        if seconds is None:
            return text
        if math.isnan(seconds):
            return ""
        return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None).isoformat(" ").removesuffix(" 00:00:00")
    except (ValueError, OverflowError, OSError):
        return text


def id_type_of(texts: Sequence[str], stored_as_text: bool) -> str | None:
    """The ID type of most of a column's distinct values. `stored_as_text` says that a typed file calls them text."""
    texts = [text.strip() for text in texts if text.strip()]
    words = {text.lower() for text in texts}
    if 2 * len(words & _BITS.keys()) > len(words - {"0", "1"}):
        return BOOLEAN
    if 2 * sum(bool(re.search(DATE, text)) for text in texts) > len(texts):
        return TIME
    numbers = [text for text in texts if _NUMBER.fullmatch(text)]
    if 2 * len(numbers) <= len(texts):
        return None
    if set(map(_number, numbers)) <= {"0", "1"}:
        return NUMBER  # which true and false may stand for
    fractions = [text for text in numbers if not float(text).is_integer()]
    # Version numbers, unlike fractions, end in 0 now and then, and 1.10 is not 1.1.
    decimals = {len(text.partition(".")[2]) for text in fractions}
    versions = len(decimals) > 1 and any(re.fullmatch(r"\d+\.\d+0", text) for text in fractions)
    return NUMBER if fractions and not (stored_as_text or versions) else None
