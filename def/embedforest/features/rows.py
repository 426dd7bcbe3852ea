"""A model's input columns, and rows of them packed for the kernels."""

from array import array
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embedforest.errors import InputError
from embedforest.features.kinds import KINDS, Category, IdSequence, Vector
from embedforest.features.kinds.base import FieldKind, Kind, NumberKind, ReadingRules, string_buffers
from embedforest.features.kinds.history import HistoryRule
from embedforest.features.text import fold_id, mix, tokenise
from embedforest.jit import kernel
from embedforest.tables.columns import (
    as_array,
)
from embedforest.tables.limits import MAX_VALUE_BYTES
from embedforest.tables.names import match_keys

NO_VALUES = np.empty((0, 0), np.float32)


class Rows(NamedTuple):
    """Field f of row i is `data[spans[i, f, 0]:spans[i, f, 1]]`; rows that share a value share its span."""

    data: np.ndarray  # uint8, UTF-8
    spans: np.ndarray  # int64 (rows, fields, 2)
    numbers: np.ndarray  # float32 (rows, numbers)
    vectors: np.ndarray = NO_VALUES  # float32 (rows, all vectors' lengths)
    derived: np.ndarray = NO_VALUES  # float32, from `Featuriser.with_derived`

    @property
    def size(self) -> int:
        return len(self.numbers)

    def take(self, which: slice | np.ndarray) -> "Rows":
        vectors = self.vectors[which] if self.vectors.size else NO_VALUES
        return Rows(self.data, self.spans[which], self.numbers[which], vectors)


class Inputs(ReadingRules):
    """Packs rows. A row has numbers, vectors and fields, which are strings: texts, then lists of IDs, then IDs."""

    @cached_property
    def kinds(self) -> list[Kind]:
        """Those that have columns."""
        return [kind for kind in (kind(self) for kind in KINDS) if kind.columns]

    @cached_property
    def number_kinds(self) -> list[NumberKind]:
        return [kind for kind in self.kinds if isinstance(kind, NumberKind)]

    @cached_property
    def vector_kind(self) -> Vector:
        return Vector(self)

    @cached_property
    def sequence_kind(self) -> IdSequence:
        return IdSequence(self)

    @cached_property
    def history_rule(self) -> HistoryRule | None:
        return HistoryRule(**self.history) if self.history else None

    @cached_property
    def history_sources(self) -> list[tuple[str, str]]:
        """The last of `number_sources`. They come from earlier rows, so packing leaves them missing."""
        return self.history_rule.number_sources if self.history_rule else []

    @cached_property
    def n_own_numbers(self) -> int:
        return len(self.number_sources) - len(self.history_sources)

    @cached_property
    def field_kinds(self) -> list[FieldKind]:
        """One for each field. An added kind's columns are also listed under the kind that it is stored as."""
        kinds = [kind for kind in self.kinds if isinstance(kind, FieldKind)]
        owners = {(kind.stored_as, name): kind for kind in kinds for name in kind.columns}
        return [owners[stored, name] for stored in ("text", "lists", "category") for name in getattr(self, stored)]

    @cached_property
    def fields(self) -> list[str]:
        return self.text + self.lists + self.category

    @cached_property
    def columns(self) -> list[str]:
        numbers = [name for _, name in self.number_sources] + ([self.history_rule.time] if self.history_rule else [])
        return list(dict.fromkeys(self.fields + numbers + self.vector_kind.columns))

    @property
    def n_values(self) -> int:
        """A row's size, counting each column and each number of a vector."""
        return len(self.columns) + len(self.history_sources) + int(self.vector_kind.bounds[-1])

    @cached_property
    def number_sources(self) -> list[tuple[str, str]]:
        """For each of a row's numbers, the part of a column that it is ("" for the column itself), and that column."""
        own = [(part, name) for kind in self.number_kinds for name in kind.columns for part in kind.parts(name)]
        return own + self.history_sources

    @cached_property
    def number_names(self) -> list[str]:
        return [f"{part}({name})" if part else name for part, name in self.number_sources]

    def numbers_of(self, *parts: str) -> list[int]:
        """Which of a row's numbers are one of these parts of a column."""
        return [number for number, (part, _) in enumerate(self.number_sources) if part in parts]

    @property
    def monotone_numbers(self) -> dict[int, int]:
        """`monotone` by number. Numbers are the first tabular columns, so it is by stack column too."""
        return {self.number_sources.index(("", name)): sign for name, sign in self.monotone.items()}

    @property
    def n_bags(self) -> int:
        """How many fields, from the first, hold a bag of tokens instead of one ID."""
        return len(self.text) + len(self.lists)

    def listed(self) -> dict[str, Any]:
        """The columns as a pipeline's `features` lists them."""
        listed = {
            kind.name: kind.columns for kind in self.kinds if kind.has_setting and not isinstance(kind, FieldKind)
        }
        for kind, name in zip(self.field_kinds, self.fields, strict=True):
            listed.setdefault(kind.name if kind.has_setting else Category.name, []).append(name)
        return listed | {IdSequence.name: own} if (own := self.sequence_kind.candidates) else listed

    def strings(self, column: pa.Array, field: int) -> pa.Array:
        """A field's canonical strings."""
        return self.field_kinds[field].strings(column, self.fields[field])

    def numbers(self, columns: Any, n_rows: int) -> np.ndarray:
        """From a table, or from a mapping in which a column of one value stands for every row."""
        numbers, at = np.empty((n_rows, len(self.number_sources)), np.float32), 0
        with np.errstate(over="ignore", invalid="ignore"):
            for kind in self.number_kinds:
                parts = kind.numbers(columns, n_rows)
                for block in [parts] if isinstance(parts, np.ndarray) else map(np.atleast_2d, parts):
                    numbers[:, at : at + len(block)] = block.T
                    at += len(block)
        numbers[:, at:] = np.nan
        return numbers

    def pack(self, table: pa.Table, shared: Mapping[str, Any] | None = None) -> Rows:
        """Rows from a table. `shared` gives one value for each column that is the same in every row."""
        columns: Any = table
        if shared:
            columns = {n: as_array([shared[n]], n) if n in shared else table[n] for n in self.columns}
        strings = [self.strings(columns[name], field) for field, name in enumerate(self.fields)]
        return rows_of(
            strings, self.numbers(columns, table.num_rows), self.vector_kind.vectors(columns, table.num_rows)
        )

    def pack_one(self, row: Mapping[str, Any]) -> Rows:
        """One row from a mapping. Common Python types skip Arrow here; all others take `pack`'s route."""
        try:
            values, numbers = self._getter(row), array("f")
            for kind in self.number_kinds:
                numbers.extend(kind.one_row(row))
            vectors = self.vector_kind.one_row(row) if self.vector_kind.columns else NO_VALUES
        except (KeyError, TypeError, IndexError):
            if not isinstance(row, Mapping):
                raise InputError(f"Expected one row as a dict, not a {type(row).__name__}.") from None
            if all(name in row for name in self.columns):
                raise
            return self.pack_one(match_keys(row, self.columns, "The row"))
        if self.history:
            numbers += self._missing_history
        data, bounds, n_fields, plain = bytearray(), array("q"), len(self.fields), self._plain_fields
        for field, value in enumerate(values[:n_fields]):
            bounds.append(len(data))
            if type(value) is str and plain[field] and value.isascii():
                data += value.encode()
            elif type(value) is int and plain[field]:
                data += b"%d" % value
            elif value is not None:
                data += self.field_kinds[field].one_string(value, self.fields[field])
            bounds.append(len(data))
        for first, last in self._caseless_runs:
            data[bounds[first] : bounds[last]] = data[bounds[first] : bounds[last]].lower()
        if len(data) > MAX_VALUE_BYTES:
            self.pack(pa.table({}), row)  # refuses a value that is too long, by name
        return Rows(
            np.frombuffer(data, np.uint8),
            np.ndarray((1, n_fields, 2), np.int64, bounds),
            np.ndarray((1, len(numbers)), np.float32, numbers),
            vectors,
        )

    @cached_property
    def _missing_history(self) -> array:
        return array("f", [np.nan] * len(self.history_sources))

    @cached_property
    def _plain_fields(self) -> list[bool]:
        return [kind.takes_plain_values(name) for kind, name in zip(self.field_kinds, self.fields, strict=True)]

    @cached_property
    def _caseless_runs(self) -> list[tuple[int, int]]:
        """Each run of adjacent caseless fields, as its first and last places in a row's flattened spans."""
        folds = [kind.fold(name) for kind, name in zip(self.field_kinds, self.fields, strict=True)]
        runs = [list(run) for fold, run in groupby(range(len(folds)), folds.__getitem__) if fold is fold_id]
        return [(2 * run[0], 2 * run[-1] + 1) for run in runs]

    @cached_property
    def _getter(self) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
        return itemgetter(*self.fields, *self.columns[:1] * 2)  # the extra names make it always return a tuple


def rows_of(strings: list[pa.Array], numbers: np.ndarray, vectors: np.ndarray = NO_VALUES) -> Rows:
    """Rows from canonical strings, one array a field; an array of one value is shared by every row."""
    spans = np.empty((len(numbers), len(strings), 2), np.int64)
    pieces, size = [np.empty(0, np.uint8)], 0
    for field, column in enumerate(strings if len(numbers) else []):
        offsets, content = string_buffers(column)
        pieces.append(content)
        spans[:, field, 0] = offsets[:-1] + (size - offsets[0])
        spans[:, field, 1] = offsets[1:] + (size - offsets[0])
        size += len(pieces[-1])
    return Rows(np.concatenate(pieces), spans, numbers, vectors)


def hash_values(rows: Rows, n_texts: int = 0, n_bags: int = 0) -> np.ndarray:
    """A uint64 hash of each field's whole value, as (rows, fields)."""
    blocks = np.array_split(rows.spans, rows.size // 16_384 + 1)  # since the tokens of a block are made on the way
    return np.concatenate([tokenise(rows.data, spans, n_texts, n_bags, 1, False).value_hashes for spans in blocks])


@kernel
def vector_hashes(vectors: np.ndarray) -> np.ndarray:
    """A uint64 hash of each row of float32 values, in which the two zeros are equal and so is every NaN."""
    hashes = np.zeros(len(vectors), np.uint64)
    for i in range(len(vectors)):
        for value in vectors[i]:
            plain = np.float32(np.inf) if np.isnan(value) else value + np.float32(0)
            hashes[i] = mix(hashes[i], np.uint64(np.float32(plain).view(np.uint32)))
    return hashes


def string_hashes(strings: pa.Array) -> np.ndarray:
    """`hash_values` of one column of IDs."""
    return hash_values(rows_of([strings], np.empty((len(strings), 0), np.float32))).ravel()
