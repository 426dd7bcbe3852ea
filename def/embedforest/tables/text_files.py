"""Streaming a text file, compressed or not, in blocks of whole rows."""

import io
import lzma
import math
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, Any, TypeAlias

import pyarrow as pa

from embedforest.errors import InputError
from embedforest.tables.delimited import HEAD_ROWS, Delimited, find_table
from embedforest.tables.json_lines import JsonLines, find_keys, looks_like_json
from embedforest.tables.limits import MAX_ROW_BYTES, MAX_VALUE_BYTES
from embedforest.tables.names import plain_name

TextLayout: TypeAlias = Delimited | JsonLines
HEAD_BYTES, BLOCK_BYTES, BLOCK_BYTES_A_COLUMN = 1 << 16, 1 << 22, 1 << 14


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise InputError(f"The archive holds {len(names)} files, where one was expected. Unpack it.")
    return archive.open(names[0])


_CODECS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".deflate": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
}
_OPENERS: dict[str, Callable[[Any], Any]] = {
    **{suffix: partial(pa.input_stream, compression=codec) for suffix, codec in _CODECS.items()},
    ".xz": lzma.open,
    ".zip": _only_member,
}


def is_compressed(url: str) -> bool:
    return os.path.splitext(url)[1].lower() in _OPENERS


def inflated(file: Any, url: str, buffer_bytes: int = HEAD_BYTES) -> Any:
    """The file's contents as a stream, which closes the file when it is dropped."""
    opener = _OPENERS.get(os.path.splitext(url)[1].lower())
    return opener(io.BufferedReader(file, buffer_bytes)) if opener else file


def _heads(file: IO[bytes], stream: Any) -> Iterator[tuple[bytes, float]]:
    """Ever longer runs of whole lines from the start, each with the stored bytes that it came from."""
    head, stored, ratio = bytearray(), 0, 0.0
    for target in (HEAD_BYTES, 16 * HEAD_BYTES, MAX_ROW_BYTES):
        while len(head) < MAX_ROW_BYTES and (len(head) < target or not ratio):
            chunk = stream.read(HEAD_BYTES // 4)
            if not chunk:
                yield bytes(head), math.inf
                return
            if file.tell() > stored > 0:  # a decompressor reads ahead, so the ratio is known when it reads again
                ratio = stored / len(head)
            head += chunk
            stored = file.tell()
        end = max(head.rfind(b"\n"), head.rfind(b"\r", 0, -1)) + 1
        yield bytes(head[:end]), end * (ratio or stored / len(head))


def describe_text(
    file: IO[bytes], url: str, size: int, expected: Sequence[str], headers: Sequence[Sequence[str]]
) -> tuple[TextLayout | None, int]:
    """A file's layout (None if it is blank) and about how many rows it has, from its first rows."""
    layout: TextLayout | None = None
    for head, stored in _heads(file, inflated(file, url)):  # noqa: B007
        lines = max(head.count(b"\n"), head.count(b"\r"))
        if looks_like_json(head) or re.search(r"\.(jsonl?|ndjson)(\.\w+)?$", url.lower()):
            layout = find_keys(head)
            if lines and set(map(plain_name, expected)) <= set(map(plain_name, layout.schema.names)):
                break
        elif lines >= HEAD_ROWS // 2:
            break
    if not stored:
        raise InputError(f"Its first line is longer than the limit of {MAX_ROW_BYTES:,} bytes.")
    if not head.strip() and stored == math.inf:
        return None, 0
    layout = layout or find_table(head, expected, headers)
    rows = len(head[layout.start :].splitlines())
    return layout, rows if stored == math.inf else max(round(rows * size / stored), 1)


def _row_start(file: IO[bytes], layout: TextLayout, place: int, size: int) -> int:
    """The start of a row at or after `place`. The pieces on both sides of a cut work out the same one."""
    if place >= size:
        return size
    if place <= layout.start:
        return layout.start
    begin = max(place - MAX_VALUE_BYTES, layout.start - 1, 0)
    for reach in (MAX_VALUE_BYTES, MAX_ROW_BYTES):
        file.seek(begin)
        window = file.read(place + reach - begin)
        if (found := layout.row_start(window, place - begin)) < len(window):
            break
    return begin + found


def read_text(
    file: IO[bytes], stream: Any, size: int, layout: TextLayout, start: int, stop: int, names: Sequence[str]
) -> Iterator[pa.Table]:
    """The rows between two places in a file. A compressed file can only be read whole."""
    block_bytes = max(BLOCK_BYTES, BLOCK_BYTES_A_COLUMN * min(len(layout.schema), 4_096))
    if stream is file:
        start, stop = (_row_start(file, layout, place, size) for place in (start, stop))
        file.seek(start)
        left = stop - start
    else:
        stream.read(layout.start)
        left = sys.maxsize
    rest, rows, ahead = b"", 0, stream.read(max(min(block_bytes, left), 0))
    while ahead:
        left -= len(ahead)
        block, ahead = rest + ahead, stream.read(min(block_bytes, left))
        try:
            if not ahead and not block.endswith(b"\n"):
                block = block.removesuffix(b"\r") + b"\n"
            if not ahead and stop == size:
                block = layout.without_footer(block, names)
            table, rest = layout.parse(block, names, not ahead)
            if len(rest) > MAX_ROW_BYTES:
                raise InputError(f"Row #{table.num_rows + 1} is longer than the limit of {MAX_ROW_BYTES:,} bytes.")
        except InputError as error:
            raise InputError(_renumbered(str(error), rows, start if start > layout.start else 0)) from None
        rows += table.num_rows
        yield table


def _renumbered(message: str, rows_before: int, start: int) -> str:
    """Parsers count rows from the start of their block, as "Row #3"."""
    after = f" after byte {start:,}" if start else ""
    return re.sub(r"^Row #(\d+)", lambda row: f"Data row {rows_before + int(row[1]):,}{after}", message)
