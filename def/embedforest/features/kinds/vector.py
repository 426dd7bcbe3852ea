"""Vectors that users bring, such as another model's embeddings: lists of numbers, all of one length."""

import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.features.kinds.base import Guess, Kind, Listed, ReadingRules, Sampled, matching_share
from embedforest.tables.columns import as_array, as_numbers, is_list, is_string
from embedforest.tables.vectors import as_vectors, is_ordinary, vector_lists

GUESSED_ROWS = 500
SAME_LENGTH = 0.95  # the share of lists that must agree. Training names a column that has a few others.
BARE_LENGTH = 4  # without brackets, fewer numbers in a cell may be a price or a pair of coordinates
_BRACKETED = r"^\s*(array|tensor)?[\[({]"
_SHORTENED = r"^\s*\[[-+\d.e,\s]+\.\.\.[-+\d.e,\s]+\]\s*$"


class Vector(Kind):
    name, expects = "vector", "a vector"

    def __init__(self, rules: ReadingRules) -> None:
        super().__init__(rules)
        self.lengths: dict[str, int] = rules.added.get(self.name, {})
        self.bounds = np.cumsum([0, *self.lengths.values()])  # of each column within a row's vectors

    @classmethod
    def guess(cls, sampled: Sampled) -> Guess | None:
        return Guess(("vector",), "lists of fractions, of one length") if holds_vectors(sampled.column) else None

    @classmethod
    def rule(cls, listed: Listed) -> int:
        """The commonest length."""
        lengths = vector_lists(_some_values(listed.column), listed.name)[1]
        if not lengths.any():
            raise InputError(f"Column {listed.name!r} has no vector in any sampled row. Remove it from features.")
        return int(np.bincount(lengths[lengths > 0]).argmax())

    def expected(self, name: str) -> str:
        return f"a vector of {self.lengths[name]:,} numbers"

    def vectors(self, columns: Any, n_rows: int) -> np.ndarray:
        """Each row's vectors end to end, from a table or a mapping in which one value stands for every row."""
        vectors = np.empty((n_rows, self.bounds[-1]), np.float32)
        for (name, length), first in zip(self.lengths.items(), self.bounds, strict=False):
            vectors[:, first : first + length] = as_vectors(columns[name], name, length)
        return vectors

    def split(self, vectors: np.ndarray) -> list[np.ndarray]:
        """Rows of `vectors` by column."""
        return np.split(vectors, self.bounds, axis=1)[1:-1]

    def one_row(self, row: Mapping[str, Any]) -> np.ndarray:
        """`vectors` for one row. Lists and NumPy arrays of ordinary numbers skip Arrow."""
        with suppress(struct.error, OverflowError, TypeError):
            packed = bytearray().join(_packed(row[name], length) for name, length in self.lengths.items())
            if is_ordinary(vectors := np.ndarray((1, len(packed) // 4), np.float32, packed)):
                return vectors
        return self.vectors({name: as_array([row[name]], name) for name in self.columns}, 1)


def _packed(value: Any, length: int) -> bytes:
    if type(value) is np.ndarray and value.shape == (length,) and value.dtype == np.float32:
        return value.tobytes()
    if type(value) is np.ndarray:
        value = value.tolist()
    if type(value) is not list:
        raise TypeError
    return struct.pack(f"{length}f", *value)


def _some_values(column: pa.Array) -> pa.Array:
    """Values from all over a sample. Those that are plainly missing are passed over, as most may be."""
    if is_string(column.type):
        filled = pc.utf8_length(column).fill_null(0).to_numpy() > len("null")
    elif is_list(column.type):
        filled = pc.list_value_length(column).fill_null(0).to_numpy() > 0
    else:
        filled = column.is_valid().to_numpy(zero_copy_only=False)
    rows = np.flatnonzero(filled)
    return column.take(rows[:: len(rows) // GUESSED_ROWS + 1])


def holds_vectors(column: pa.Array) -> bool:
    """Whether a column has lists of one length whose numbers aren't all whole, as IDs would be."""
    if not is_string(column.type) and not is_list(column.type):
        return False
    values, shortest = _some_values(column), 2
    if is_string(column.type):
        if matching_share(values, _SHORTENED) > 0.5:
            return True  # so that training says what is wrong with them
        shortest = 2 if matching_share(values, _BRACKETED) > 0.5 else BARE_LENGTH
    try:
        lists, lengths = vector_lists(values, "")
        numbers = as_numbers(lists.flatten(), "")
    except InputError:
        return False
    counts = np.bincount(lengths[lengths > 0], minlength=1)
    one_length = counts.argmax() >= shortest and counts.max() >= SAME_LENGTH * counts.sum()
    return bool(one_length and (numbers > np.floor(numbers)).any())
