"""A model's input columns, and rows of them packed for the kernels."""

import math
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.features.text import fold_case
from embedforest.tables.columns import as_array, as_numbers, as_seconds, as_strings, require_columns

TIME_PARTS = ("day", "hour", "weekday")


class Rows(NamedTuple):
    """Field f of row i is `data[spans[i, f, 0]:spans[i, f, 1]]`; rows that share a value share its span."""

    data: np.ndarray  # uint8, UTF-8
    spans: np.ndarray  # int64 (rows, fields, 2)
    numbers: np.ndarray  # float32 (rows, numbers)

    @property
    def size(self) -> int:
        return len(self.numbers)

    def take(self, which: slice | np.ndarray) -> "Rows":
        return Rows(self.data, self.spans[which], self.numbers[which])


@dataclass(frozen=True)
class Inputs:
    """The columns a model reads, by kind. A field is a column of strings: texts, then lists of IDs, then IDs."""

    text: list[str]
    lists: list[str]
    category: list[str]
    numeric: list[str]
    timestamp: list[str]

    @cached_property
    def fields(self) -> list[str]:
        return self.text + self.lists + self.category

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(self.fields + self.numeric + self.timestamp))

    @cached_property
    def number_names(self) -> list[str]:
        return self.numeric + [f"{part}({name})" for name in self.timestamp for part in TIME_PARTS]

    @property
    def n_bags(self) -> int:
        """How many fields, from the first, hold a bag of tokens instead of one ID."""
        return len(self.text) + len(self.lists)

    def strings(self, column: pa.Array, field: int) -> pa.Array:
        """A field's canonical strings. Only texts with non-ASCII letters leave Arrow; the kernel folds the rest."""
        name = self.fields[field]
        strings = as_strings(column, name, lists=name in self.lists)
        if field >= len(self.text):
            return strings
        foreign = pc.invert(pc.string_is_ascii(strings))
        if not foreign.true_count:
            return strings
        distinct = strings.filter(foreign).dictionary_encode()
        folded = pa.array([fold_case(text) for text in distinct.dictionary.to_pylist()], pa.large_string())
        return pc.replace_with_mask(strings, foreign, folded.take(distinct.indices))

    def numbers(self, columns: Mapping[str, Any], n_rows: int) -> np.ndarray:
        values = [as_numbers(columns[name], name) for name in self.numeric]
        by_column = np.empty((len(self.number_names), n_rows), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            for name in self.timestamp:
                values += _time_parts(as_seconds(columns[name], name))
            for row, value in zip(by_column, values, strict=True):
                row[:] = value
        return np.ascontiguousarray(by_column.T)

    def pack(self, table: pa.Table, shared: Mapping[str, Any] | None = None) -> Rows:
        """Rows from a table. `shared` gives one value for each column that is the same in every row."""
        shared = shared or {}
        columns = {name: as_array([shared[name]], name) if name in shared else table[name] for name in self.columns}
        strings = [self.strings(columns[name], field) for field, name in enumerate(self.fields)]
        return rows_of(strings, self.numbers(columns, table.num_rows))

    def pack_one(self, row: Mapping[str, Any]) -> Rows:
        """One row from a mapping. Common Python types are converted here; all others take `pack`'s route."""
        try:
            values = self._getter(row)
        except KeyError:
            require_columns([str(name) for name in row], self.columns, "The row")
            raise
        data, bounds, n_fields = bytearray(), array("q"), len(self.fields)
        for field, value in enumerate(values[:n_fields]):
            bounds.append(len(data))
            if type(value) is str and value.isascii():
                data += value.encode()
            elif type(value) is int:
                data += b"%d" % value
            elif type(value) is str and field < len(self.text) and value.isprintable():
                data += fold_case(value).encode()
            elif value is not None:
                data += self.strings(as_array([value], self.fields[field]), field)[0].as_buffer()
            bounds.append(len(data))
        try:
            numbers = array("f", values[n_fields : n_fields + len(self.numeric)])
        except (TypeError, OverflowError):
            numbers = array("f", (_one(row[name], name, as_numbers) for name in self.numeric))
        for name in self.timestamp:
            numbers.extend(_time_parts(_one(row[name], name, as_seconds)))
        return Rows(
            np.frombuffer(data, np.uint8),
            np.ndarray((1, n_fields, 2), np.int64, bounds),
            np.ndarray((1, len(numbers)), np.float32, numbers),
        )

    @cached_property
    def _getter(self) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
        names = self.fields + self.numeric + self.timestamp
        return itemgetter(*names, names[0])  # the extra name makes it return a tuple even for one column


def rows_of(strings: list[pa.Array], numbers: np.ndarray) -> Rows:
    """Rows from canonical strings, one array a field; an array of one value is shared by every row."""
    spans = np.empty((len(numbers), len(strings), 2), np.int64)
    pieces, size = [np.empty(0, np.uint8)], 0
    for field, column in enumerate(strings if len(numbers) else []):
        _, offset_buffer, data_buffer = column.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(column) + 1, column.offset * 8)
        pieces.append(np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]])
        spans[:, field, 0] = offsets[:-1] + (size - offsets[0])
        spans[:, field, 1] = offsets[1:] + (size - offsets[0])
        size += len(pieces[-1])
    return Rows(np.concatenate(pieces), spans, numbers)


def _one(value: Any, name: str, convert: Callable[[Any, str], np.ndarray]) -> float:
    if value is None or type(value) is float or (type(value) is int and abs(value) < 1 << 63):
        return math.nan if value is None else float(value)
    if type(value) is datetime:
        return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
    return float(convert(as_array([value], name), name)[0])


def _time_parts(seconds: Any) -> list[Any]:
    """For a number or an array of them."""
    day = seconds // 86_400
    return [day, seconds // 3_600 % 24, (day + 3) % 7]
