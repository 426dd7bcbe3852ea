"""Numbers and lists that are written as text. A spelling with two meanings is refused, never guessed."""

import re
import unicodedata
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError

MISSING_WORDS = ["", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none", "?"]
NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_BOOLEANS, _WHOLE = ("True", "TRUE", "False", "FALSE"), re.compile(r"^(-?\d+)\.0+$")
_ITEM = re.compile(r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s,]+)""")


def tidied(strings: pa.Array) -> pa.Array:
    """Trimmed, with null for the words that stand for a missing number."""
    trimmed = pc.utf8_trim_whitespace(strings)
    return pc.if_else(pc.is_in(pc.ascii_lower(trimmed), pa.array(MISSING_WORDS)), None, trimmed)


def shape_of(text: str) -> str:
    """What a value looks like, without giving it away: "ca. 12,5" has the shape "aa. 99,9"."""
    return repr(re.sub(r"[^\W0-9]", "a", re.sub(r"[0-9]", "9", text[:40])))


def parse_numbers(strings: pa.Array, name: str) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        return strings.cast(pa.float64())
    words = pc.ascii_lower(tidied(strings))
    words = pc.if_else(pc.equal(words, "true"), "1", pc.if_else(pc.equal(words, "false"), "0", words))
    with suppress(pa.ArrowInvalid):
        return words.cast(pa.float64())
    wrong = words.filter(pc.invert(pc.match_substring_regex(words, NUMBER)))
    shape = shape_of(wrong[0].as_buffer().to_pybytes().decode(errors="replace")) if len(wrong) else "no number"
    advice = "Correct or empty them, or list the column as a category or text."
    if re.fullmatch(r"'[-+]?9[9.]*(,|\s|\\\w+|\.9+\.)[9.,]*9'", shape):
        advice = "Save numbers with a decimal point and no thousands separators, since 1,234 has two meanings."
    raise InputError(
        f"Column {name!r} should hold numbers, but {len(wrong):,} of {len(words):,} values read are not, such as one "
        f"shaped like {shape} (9 for a digit 0-9, a for a letter). {advice}"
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
