"""CSV, TSV and their like: where the table starts and where a row ends. pyarrow parses the rows.

Every cell is read as text, so that "007" keeps its zeros and a long ID its digits. A column's role then converts it.
"""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from embedforest.errors import InputError
from embedforest.tables.limits import MAX_ROW_BYTES
from embedforest.tables.names import plain_name

SEPARATORS = ",\t;|\x01"  # the last is Hive's
HEAD_ROWS = 40  # the header is among this many rows
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_POSITION = re.compile(r"column_\d+")
_GROUP = "[. \u00a0\u202f]\\d{3}"
_EUROPEAN = rf"^\s*[-+]?(\d{{1,3}}({_GROUP}){{1,2}}|\d+({_GROUP})*,\d+([eE][-+]?\d+)?)\s*$"
_LINE_END = rb"(?:\r?\n|\r(?=[^\n]))"
csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


class _Row(NamedTuple):
    cells: list[str]
    start: int
    end: int


@dataclass(frozen=True)
class Delimited:
    schema: pa.Schema
    start: int  # the first row's place, in bytes
    separator: bytes
    headerless: bool
    spaced: bool  # a space follows each separator
    decimal_comma: bool

    @property
    def _row(self) -> bytes:
        """A pattern for one row. A quote opens a cell only as its first character, and must then also end it."""
        edge = re.escape(self.separator) + b"\r\n"
        quoted = rb'(?<![^%b])"(?:[^"]++|"")*+"(?=[ ]*[%b])' % (edge, edge)
        return rb'(?:[^"\r\n]++|%b|(?<=[^%b])")*+%b' % (quoted, edge, _LINE_END)

    def row_start(self, window: bytes, place: int) -> int:
        """Where a row starts after `place`, in bytes from the middle of a file whose cells may hold line breaks.

        An odd run of quotes beside an ordinary character has a side that is outside any cell, and rows are followed
        from there. With no such run in a window that reaches further than any text, `place` is not inside quotes.
        """
        ordinary = b'[^%b\r\n" ]' % re.escape(self.separator)
        anchor = rb'"(?:(?<=%b")(?P<closes>(?:"")*+)(?!")|(?<=[^"]")(?:"")*+%b)' % (ordinary, ordinary)
        if found := re.search(anchor, window):
            outside = found.start() if found["closes"] is None else found.end()
            outside = self._whole_rows(window, outside, max(place, outside))
            if (row := re.compile(self._row).match(window, outside)) and row.end() > place:
                return row.end()
        return found.end() if (found := re.compile(_LINE_END).search(window, place)) else len(window)

    def _whole_rows(self, text: bytes, start: int, stop: int) -> int:
        """Where the well-formed rows from `start` end."""
        rows = re.compile(b"(?:%b)*+" % self._row).match(text, start, stop)
        return rows.end() if rows else start

    def parse(self, block: bytes, names: Sequence[str], last: bool) -> tuple[pa.Table, bytes]:
        """The whole rows at the start of `block`, and the bytes left over."""
        if self.spaced:
            block = block.replace(self.separator + b' "', self.separator + b'"')
        end, quoted = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1, b'"' in block
        if quoted:
            whole = self._whole_rows(block, 0, len(block))
            if len(block) - whole <= (0 if last else MAX_ROW_BYTES):
                end = whole
            elif self.separator in b",;":
                raise InputError(
                    f"Row #{block.count(10, 0, whole) + 1} has a quote that is never closed, or text after its closing "
                    'quote. Put such a cell in quotes, with each quote inside it doubled ("").'
                )
            else:  # logs with other separators are often written without any quoting
                quoted = False
        return self._table(block[:end], names, quoted), block[end:]

    def without_footer(self, block: bytes, names: Sequence[str]) -> bytes:
        """The file's last block, less the rows of bare separators that spreadsheets leave below a table.

        In a file that has only the columns asked for, such a row may be a real one with every value missing.
        """
        size = len(block.rstrip(b"\r\n " + self.separator))
        line = block[max(block.rfind(b"\n", 0, size), block.rfind(b"\r", 0, size)) + 1 : size]
        total = rb'"?(?:Total|TOTAL|Grand [Tt]otal):?"?%b[-\d.,;|"\s]*'
        if re.fullmatch(total % re.escape(self.separator), line) and block.count(line[:5]) == 1:
            raise InputError("Its last row is a total of the others. Remove that row.")
        if len(names) == len(self.schema) or not (end := re.compile(rb"[\r\n]").search(block, size)):
            return block
        return block[: end.start() if size else 0] + b"\n"

    def _table(self, rows: bytes, names: Sequence[str], quoted: bool) -> pa.Table:
        if not rows.strip(b"\r\n") and (len(self.schema) > 1 or not rows):
            return self.schema.empty_table().select(names)
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(rows),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(rows) + 1, column_names=self.schema.names),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator.decode(),
                    quote_char=quoted and '"',
                    newlines_in_values=quoted,
                    ignore_empty_lines=len(self.schema) > 1,
                    invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
                ),
                pyarrow.csv.ConvertOptions(
                    include_columns=names,
                    column_types=dict.fromkeys(names, pa.large_string()),
                    null_values=["", r"\N"],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid as error:
            raise InputError(self._explained(str(error))) from None
        return pa.table(list(map(_with_decimal_point, table.columns)), names) if self.decimal_comma else table

    def _explained(self, message: str) -> str:
        """pyarrow's message, without the values that it quotes."""
        if found := re.search(r"(Row #\d+): Expected (\d+) columns, got (\d+)", message):
            return (
                f"{found[1]} has {found[3]} cells, but the table has {found[2]} columns. Remove any line that is not "
                f"a row, and put quotes around cells that hold {self.separator.decode()!r} or a line break."
            )
        if found := re.search(r"column #(\d+).*invalid UTF8", message):
            return f"Column {self.schema.names[int(found[1])]!r} is not UTF-8 text. Save the file as UTF-8."
        return message


def _with_decimal_point(column: pa.ChunkedArray) -> pa.ChunkedArray:
    pointed = pc.replace_substring(pc.replace_substring_regex(column, r"[^-+\deE,]", ""), ",", ".")
    return pc.if_else(pc.match_substring_regex(column, _EUROPEAN), pointed, column)


def find_table(head: bytes, expected: Sequence[str], headers: Sequence[Sequence[str]]) -> Delimited:
    """The layout of the table that starts in `head`.

    The header is the row with the most `expected` names, so titles and notes above it are skipped. A file without one
    takes the one of `headers` that is as wide as it is, or else is numbered from column_1.
    """
    wanted, lines = set(map(plain_name, expected)), head.splitlines(keepends=True)
    readings = {mark: _rows(lines, mark) for mark in SEPARATORS if mark == "," or mark.encode() in head}
    separator = max(readings, key=lambda mark: _regularity(readings[mark]))
    rows = readings[separator]
    if not rows:
        raise InputError("It has no rows.")

    def matches(row: _Row) -> int:
        return len(wanted.intersection(plain_name(_text(cell, "replace")) for cell in row.cells))

    width = _width(rows)
    header = next((row for row in rows if matches(row) == len(wanted)), None) or max(rows, key=matches)
    nameless = bool(headers) or any(map(_POSITION.fullmatch, expected))
    if wanted and matches(header) > (len(wanted) // 2 if nameless else 0):
        nameless = False
    else:
        full = [row for row in rows if len(row.cells) == width]
        nameless = nameless or any(map(_NUMBER.fullmatch, full[0].cells))
        header = rows[0] if nameless else max(full[:5], key=lambda row: 2 * sum(map(bool, row.cells)) > width)
    if nameless:
        fitting = [list(names) for names in headers if len(names) == width]
        if headers and not fitting:
            raise InputError(
                f"It has {width} columns and no header that fits, but data.header names {len(headers[0])}."
            )
        names = fitting[0] if fitting else [f"column_{number + 1}" for number in range(width)]
    else:
        names = [_text(cell).strip() or f"Unnamed: {number}" for number, cell in enumerate(header.cells)]
    line, mark = head[header.start : header.end], separator.encode() if len(names) > 1 else b","
    return Delimited(
        pa.schema([(name, pa.large_string()) for name in names]),
        0 if nameless else header.end,
        mark,
        nameless,
        spaced=0 < line.count(mark + b" ") >= width - 1,
        decimal_comma=separator == ";" and _has_decimal_commas(rows),
    )


def _text(cell: str, errors: str = "strict") -> str:
    try:
        return cell.encode("latin-1").decode("utf-8", errors)
    except UnicodeDecodeError:
        raise InputError("It is neither Parquet nor UTF-8 text. Save it as one of those.") from None


def _rows(lines: list[bytes], separator: str) -> list[_Row]:
    """The first rows that aren't blank. Latin-1 keeps one character a byte, so any encoding has a layout."""
    rows, start, end = list[_Row](), 0, 0

    def decoded(line: bytes) -> str:
        nonlocal end
        end += len(line)
        return (line.removeprefix(b"\xef\xbb\xbf") if end == len(line) else line).decode("latin-1")

    with suppress(csv.Error):
        for cells in csv.reader(map(decoded, lines), delimiter=separator, skipinitialspace=True):
            if cells and cells != [""]:
                rows.append(_Row(cells, start, end))
            if len(rows) == HEAD_ROWS:
                break
            start = end
    return rows


def _width(rows: list[_Row]) -> int:
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _regularity(rows: list[_Row]) -> tuple[int, int]:
    """How many rows a separator cuts into the commonest number of cells, and that number."""
    width = _width(rows) if rows else 0
    return (sum(len(row.cells) == width for row in rows) if width > 1 else 0), width


def _has_decimal_commas(rows: list[_Row]) -> bool:
    """Whether some number can only be read with a decimal comma, and none only with a decimal point."""
    cells = "\n".join(cell for row in rows for cell in row.cells)
    comma, point = (re.search(rf"^-?[\d.]*\d{mark}(\d\d?|\d{{4,}})$", cells, re.MULTILINE) for mark in (",", r"\."))
    return bool(comma) and not (point and point[0].count(".") == 1)
