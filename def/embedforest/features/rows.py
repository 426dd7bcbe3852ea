"""A model's input columns, and rows of them packed for the kernels."""

import dataclasses
import math
import re
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.features.text import fold_case, fold_id, one_form, tokenise
from embedforest.tables.columns import (
    ITEM_SEPARATOR,
    LARGEST_EXACT_FLOAT,
    as_array,
    as_ids,
    as_numbers,
    as_seconds,
    number_matrix,
    require_short,
    spell_ids,
    utf8,
)
from embedforest.tables.limits import MAX_LIST_ITEMS, MAX_VALUE_BYTES
from embedforest.tables.names import match_keys
from embedforest.tables.times import MODERN_SECONDS, parse_time, seconds_of

TIME_PARTS = ("day", "hour", "weekday")
_DECIMAL = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", re.ASCII)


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
    headers: list[list[str]] = dataclasses.field(default_factory=list)  # for files without a header row
    id_types: dict[str, str] = dataclasses.field(default_factory=dict)  # by column: see `tables/ids.py`
    epoch_units: dict[str, str] = dataclasses.field(default_factory=dict)  # by column: see `epoch_seconds`
    precise: list[str] = dataclasses.field(default_factory=list)  # numeric columns that also give their `remainder`
    sorts_lists: bool = True  # models of format 1 learned from lists in the order given

    @cached_property
    def fields(self) -> list[str]:
        return self.text + self.lists + self.category

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(self.fields + self.numeric + self.timestamp))

    @cached_property
    def number_sources(self) -> list[tuple[str, str]]:
        """For each of a row's numbers, the part of a column that it is (none for the whole), and that column."""
        parts = [(part, name) for name in self.timestamp for part in TIME_PARTS]
        return [("", name) for name in self.numeric] + parts + [("remainder", name) for name in self.precise]

    @cached_property
    def number_names(self) -> list[str]:
        return [f"{part}({name})" if part else name for part, name in self.number_sources]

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
        strings = as_ids(column, name, self._id_types[field], lists=field in self._list_fields)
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
        return as_seconds(column, name, self.time_format, epoch=True, unit=self.epoch_units.get(name))

    def numbers(self, columns: Any, n_rows: int) -> np.ndarray:
        """From a table, or from a mapping in which a column of one value stands for every row."""
        numbers, whole = np.empty((n_rows, len(self.number_sources)), np.float32), len(self.numeric)
        matrix = number_matrix(columns, self.numeric, n_rows)
        with np.errstate(over="ignore", invalid="ignore"):
            numbers[:, :whole] = matrix.T
            parts = [part for name in self.timestamp for part in _time_parts(self._seconds(columns[name], name))]
            parts += [remainder(matrix[self.numeric.index(name)]) for name in self.precise]
            for column, part in enumerate(parts, whole):
                numbers[:, column] = part
        return numbers

    def pack(self, table: pa.Table, shared: Mapping[str, Any] | None = None) -> Rows:
        """Rows from a table. `shared` gives one value for each column that is the same in every row."""
        columns: Any = table
        if shared:
            columns = {n: as_array([shared[n]], n) if n in shared else table[n] for n in self.columns}
        strings = [self.strings(columns[name], field) for field, name in enumerate(self.fields)]
        return rows_of(strings, self.numbers(columns, table.num_rows))

    def pack_one(self, row: Mapping[str, Any]) -> Rows:
        """One row from a mapping. Common Python types skip Arrow here; all others take `pack`'s route."""
        try:
            values = self._getter(row)
        except (KeyError, TypeError, IndexError):
            if not isinstance(row, Mapping):
                raise InputError(f"Expected one row as a dict, not a {type(row).__name__}.") from None
            return self.pack_one(match_keys(row, self.columns, "The row"))
        data, bounds, n_fields, plain = bytearray(), array("q"), len(self.fields), self._plain_fields
        for field, value in enumerate(values[:n_fields]):
            bounds.append(len(data))
            if type(value) is str and plain[field] and value.isascii():
                data += value.encode()
            elif type(value) is int and plain[field]:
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
        if self.precise:
            numbers.extend(remainder(np.array([_one_number(row[name], name) for name in self.precise])))
        return Rows(
            np.frombuffer(data, np.uint8),
            np.ndarray((1, n_fields, 2), np.int64, bounds),
            np.ndarray((1, len(numbers)), np.float32, numbers),
        )

    def _one_string(self, value: Any, field: int) -> Any:
        name, id_type, text = self.fields[field], self._id_types[field], None
        if field in self._list_fields:
            text = _plain_list(value) if type(value) is list else None
        elif type(value) is str:
            text = value if value.isprintable() else None
        elif id_type and isinstance(value, int | float | date) and value == value:  # NaN and NaT are missing
            text = None if isinstance(value, float) and abs(value) > LARGEST_EXACT_FLOAT else str(value)
        if text is None:
            return self.strings(as_array([value], name), field)[0].as_buffer()
        require_short(len(text.encode()), name)
        text = spell_ids(text, id_type) if id_type else text
        return (text if text.isascii() else self._folds[field](text)).encode()

    def _one_time(self, value: Any, name: str) -> float:
        if value is None:
            return math.nan
        if isinstance(value, date) and value == value:  # not pandas.NaT
            return seconds_of(value)
        if type(value) is str or (type(value) is int and self.time_format not in (None, "%s")):
            if (seconds := parse_time(str(value), self.time_format)) is not None:
                return seconds
        elif type(value) in (int, float) and self.time_format is None:
            for seconds in (value, value / 1_000):
                if MODERN_SECONDS[0] <= seconds < MODERN_SECONDS[1]:
                    return float(seconds)
        return float(self._seconds(as_array([value], name), name)[0])

    @cached_property
    def _id_types(self) -> list[str | None]:
        return [None] * len(self.text) + [self.id_types.get(name) for name in self.lists + self.category]

    @cached_property
    def _plain_fields(self) -> list[bool]:
        """Those in which an ASCII string or an integer is already in its one spelling."""
        return [id_type is None and field not in self._list_fields for field, id_type in enumerate(self._id_types)]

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


def hash_values(rows: Rows, n_texts: int = 0, n_bags: int = 0) -> np.ndarray:
    """A uint64 hash of each field's whole value, as (rows, fields)."""
    blocks = np.array_split(rows.spans, rows.size // 16_384 + 1)  # since the tokens of a block are made on the way
    return np.concatenate([tokenise(rows.data, spans, n_texts, n_bags, 1, False).value_hashes for spans in blocks])


def string_hashes(strings: pa.Array) -> np.ndarray:
    """`hash_values` of one column of IDs."""
    return hash_values(rows_of([strings], np.empty((len(strings), 0), np.float32))).ravel()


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


def remainder(numbers: np.ndarray) -> np.ndarray:
    """What float32 loses of each float64, or the logarithm of one that is beyond its range.

    Rows hold numbers as float32, in which 4,000,000,001 and 4,000,000,002 are equal. This tells them apart, in order.
    """
    with np.errstate(all="ignore"):
        rounded = numbers.astype(np.float32)
        beyond = (np.isinf(rounded) | (rounded == 0)) & (numbers != 0)
        return np.where(beyond, np.sign(numbers) * np.log(np.abs(numbers)), numbers - rounded).astype(np.float32)


def _time_parts(seconds: Any) -> list[Any]:
    """For a number or an array of them."""
    day = seconds // 86_400
    return [day, seconds // 3_600 % 24, (day + 3) % 7]
