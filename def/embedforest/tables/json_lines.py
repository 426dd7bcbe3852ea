"""JSON Lines: one object a line.

pyarrow wants one JSON type per key and rounds integers past 63 bits, so numbers and booleans are put in quotes first.
Every value then arrives as text, just as from a CSV file, and 7 and "7" may share a key.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from embedforest.errors import InputError
from embedforest.jit import kernel

_ADVICE = "JSON Lines has one whole object on each line, with no brackets, commas or comments around them."
_QUOTE, _BACKSLASH, _NEWLINE, _NULL, _NAN = b'"\\\nnN'
_BARE = np.array([(chr(code).isalnum() and code < 128) or chr(code) in "+-." for code in range(256)])


@dataclass(frozen=True)
class JsonLines:
    schema: pa.Schema
    start: int = 0

    def row_start(self, window: bytes, place: int) -> int:
        return window.find(b"\n", place) + 1 or len(window)

    def without_footer(self, block: bytes, names: Sequence[str]) -> bytes:
        return block

    def parse(self, block: bytes, names: Sequence[str], last: bool) -> tuple[pa.Table, bytes]:
        """The whole rows at the start of `block`, and the bytes left over."""
        end, schema = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1, pa.schema(map(self.schema.field, names))
        if not block[:end].strip():
            return schema.empty_table(), block[end:]
        text = quote_scalars(np.frombuffer(block, np.uint8, end))
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(pa.py_buffer(text)),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
                pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
            )
        except pa.ArrowInvalid as error:
            cause, _, row = str(error).removeprefix("JSON parse error: ").rpartition(" in row ")
            raise InputError(f"Row #{int(row) + 1}: {cause.rstrip('.')}. {_ADVICE}" if cause else row) from None
        for name in names:
            try:
                table[name].validate(full=True)
            except pa.ArrowInvalid:
                raise InputError(f"Column {name!r} is not UTF-8 text. Save the file as UTF-8.") from None
        return table, block[end:]


@kernel
def quote_scalars(text: np.ndarray) -> np.ndarray:
    """JSON with quotes around each number and boolean, and null for NaN. `text` ends with a line break."""
    out, size = np.empty(3 * len(text) + 4, np.uint8), 0  # at worst, two bytes become five
    at = 0
    while at < len(text):
        first, start = text[at], at
        at += 1
        if first == _QUOTE:
            while at < len(text) and text[at] != _QUOTE and text[at] != _NEWLINE:
                at += 2 if text[at] == _BACKSLASH else 1
            at = min(at + 1, len(text))
        elif _BARE[first]:
            while at < len(text) and _BARE[text[at]]:
                at += 1
        if first == _NAN:
            for byte in b"null":
                out[size] = byte
                size += 1
            continue
        quotes = int(_BARE[first] and first != _NULL)
        out[size] = _QUOTE
        size += quotes
        for byte in text[start:at]:
            out[size] = byte
            size += 1
        out[size] = _QUOTE
        size += quotes
    return out[:size]


def looks_like_json(head: bytes) -> bool:
    return bool(re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*["}]', head))


def find_keys(head: bytes) -> JsonLines:
    """The columns of the objects in `head`: text, lists of text, or objects, which no role accepts."""
    kinds: dict[str, Any] = {}
    for number, line in enumerate(head.splitlines(), 1):
        try:
            record = json.loads(line.decode("utf-8-sig", "replace").strip() or "{}", parse_int=str)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"Line {number} is not a JSON object. {_ADVICE}")
        kinds |= {key: type(value) for key, value in record.items() if type(value) in (list, dict) or key not in kinds}
    types = {list: pa.list_(pa.large_string()), dict: pa.struct([])}
    names = {key: key.encode(errors="replace").decode() for key in kinds}
    return JsonLines(pa.schema([(names[key], types.get(kind, pa.large_string())) for key, kind in kinds.items()]))
