"""A model's input columns, and rows of them packed for the kernels."""

import dataclasses
import math
import re
from array import array
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.features.text import fold_case, fold_id, one_form
from embedforest.tables.columns import (
    EPOCH_SECONDS,
    ITEM_SEPARATOR,
    as_array,
    as_numbers,
    as_seconds,
    as_strings,
    require_short,
    utf8,
)
from embedforest.tables.limits import MAX_LIST_ITEMS, MAX_VALUE_BYTES
from embedforest.tables.names import require_columns

TIME_PARTS = ("day", "hour", "weekday")
_DECIMAL = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+]\d\d:\d\d)?)?", re.ASCII)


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
    caseless: list[str] = dataclasses.field(default_factory=list)  # the columns of IDs whose letter case is ignored
    time_format: str | None = None
    headers: list[list[str]] = dataclasses.field(
        default_factory=list
    )  # names for the columns of a file without a header row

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

    @cached_property
    def _folds(self) -> list[Callable[[str], str]]:
        caseless = set(self.caseless)
        ids = [fold_id if name in caseless else one_form for name in self.lists + self.category]
        return [*[fold_case] * len(self.text), *ids]

    def strings(self, column: pa.Array, field: int) -> pa.Array:
        """A field's canonical strings. Only values with non-ASCII letters leave Arrow; the kernel tidies the rest."""
        name, fold = self.fields[field], self._folds[field]
        strings = as_strings(column, name, lists=field in self._list_fields)
        if pa.types.is_integer(column.type) or not len(strings):
            return strings
        if fold is fold_id:
            strings = pc.ascii_lower(strings)
        if _content(strings)[1].max(initial=0) < 128:
            return strings
        foreign = pc.invert(pc.string_is_ascii(strings))
        distinct = strings.filter(foreign).dictionary_encode()
        folded = pa.array(list(map(fold, utf8(distinct.dictionary, name).to_pylist())), pa.large_string())
        return pc.replace_with_mask(strings, foreign, folded.take(distinct.indices))

    def _seconds(self, column: Any, name: str) -> np.ndarray:
        return as_seconds(column, name, self.time_format, epoch=True)

    def numbers(self, columns: Mapping[str, Any], n_rows: int) -> np.ndarray:
        values = [as_numbers(columns[name], name) for name in self.numeric]
        by_column = np.empty((len(self.number_names), n_rows), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            for name in self.timestamp:
                values += _time_parts(self._seconds(columns[name], name))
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
        except (KeyError, TypeError, IndexError):
            if not isinstance(row, Mapping):
                raise InputError(f"Expected one row as a dict, not a {type(row).__name__}.") from None
            require_columns([str(name) for name in row], self.columns, "The row")
            raise
        data, bounds, n_fields, lists = bytearray(), array("q"), len(self.fields), self._list_fields
        for field, value in enumerate(values[:n_fields]):
            bounds.append(len(data))
            if type(value) is str and value.isascii() and field not in lists:
                data += value.encode()
            elif type(value) is int:
                data += b"%d" % value
            elif value is not None:
                data += self._one_string(value, field)
            bounds.append(len(data))
        for first, last in self._caseless_runs:
            data[bounds[first] : bounds[last]] = data[bounds[first] : bounds[last]].lower()
        if len(data) > MAX_VALUE_BYTES:
            self.pack(pa.table({}), row)  # refuses a value that is too long, by name
        try:
            numbers = array("f", values[n_fields : n_fields + len(self.numeric)])
        except (TypeError, OverflowError):
            numbers = array("f", (_one_number(row[name], name) for name in self.numeric))
        for name in self.timestamp:
            numbers.extend(_time_parts(self._one_time(row[name], name)))
        return Rows(
            np.frombuffer(data, np.uint8),
            np.ndarray((1, n_fields, 2), np.int64, bounds),
            np.ndarray((1, len(numbers)), np.float32, numbers),
        )

    def _one_string(self, value: Any, field: int) -> Any:
        name = self.fields[field]
        if field not in self._list_fields:
            if type(value) is str and value.isprintable():
                require_short(len(value.encode()), name)
                return self._folds[field](value).encode()
        elif type(value) is list and (joined := _plain_list(value)) is not None:
            return joined.encode()
        return self.strings(as_array([value], name), field)[0].as_buffer()

    def _one_time(self, value: Any, name: str) -> float:
        with suppress(ValueError):
            if self.time_format is not None:
                if type(value) in (str, int):
                    value = datetime.strptime(str(value), self.time_format)
            elif type(value) is str and _ISO_TIME.fullmatch(value):
                value = datetime.fromisoformat(value)
            elif type(value) in (int, float) and EPOCH_SECONDS[0] <= value < EPOCH_SECONDS[1]:
                return float(value)
        if type(value) is date:
            value = datetime(value.year, value.month, value.day)
        if isinstance(value, datetime) and value == value:  # not pandas.NaT
            return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
        return math.nan if value is None else float(self._seconds(as_array([value], name), name)[0])

    @cached_property
    def _list_fields(self) -> frozenset[int]:
        lists = set(self.lists)
        return frozenset(field for field in range(self.n_bags) if self.fields[field] in lists)

    @cached_property
    def _caseless_runs(self) -> list[tuple[int, int]]:
        """Each run of adjacent caseless fields, as its first and last places in a row's flattened spans."""
        runs = [list(run) for fold, run in groupby(range(len(self.fields)), self._folds.__getitem__) if fold is fold_id]
        return [(2 * run[0], 2 * run[-1] + 1) for run in runs]

    @cached_property
    def _getter(self) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
        names = self.fields + self.numeric + self.timestamp
        return itemgetter(*names, names[0])  # the extra name makes it return a tuple even for one column


def rows_of(strings: list[pa.Array], numbers: np.ndarray) -> Rows:
    """Rows from canonical strings, one array a field; an array of one value is shared by every row."""
    spans = np.empty((len(numbers), len(strings), 2), np.int64)
    pieces, size = [np.empty(0, np.uint8)], 0
    for field, column in enumerate(strings if len(numbers) else []):
        offsets, content = _content(column)
        pieces.append(content)
        spans[:, field, 0] = offsets[:-1] + (size - offsets[0])
        spans[:, field, 1] = offsets[1:] + (size - offsets[0])
        size += len(pieces[-1])
    return Rows(np.concatenate(pieces), spans, numbers)


def _content(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of an array of large strings, and the bytes between the first and the last."""
    _, offset_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1, strings.offset * 8)
    return offsets, np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]


def _plain_list(items: list[Any]) -> str | None:
    """A list of ASCII strings or integers, joined as `as_strings` would."""
    if len(items) > MAX_LIST_ITEMS or not set(map(type, items)) <= {str, int}:
        return None
    joined = ITEM_SEPARATOR.join(map(str, items))
    return joined if joined.isascii() else None


def _one_number(value: Any, name: str) -> float:
    if value is None or type(value) is float or (type(value) is int and abs(value) < 1 << 63):
        return math.nan if value is None else float(value)
    if type(value) is str and _DECIMAL.fullmatch(value):  # as in a row from a text file
        return float(value)
    return float(as_numbers(as_array([value], name), name)[0])


def _time_parts(seconds: Any) -> list[Any]:
    """For a number or an array of them."""
    day = seconds // 86_400
    return [day, seconds // 3_600 % 24, (day + 3) % 7]
