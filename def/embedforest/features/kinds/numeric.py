"""Numbers, and for the few columns that need it, the remainder that float32 loses of them."""

import math
import re
from array import array
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from embedforest.features.kinds.base import Guess, Listed, NumberKind, Sampled, matching_share
from embedforest.tables.columns import MATRIX_ROWS, as_array, as_numbers, number_matrix

SPREADSHEET_DAYS = (32_874, 54_789)  # 1990 to 2050
_DATE_NAME = re.compile(r"(?i)date|day|time|_(at|on)$")
_PUNCTUATED_NUMBER = r"^-?\d+((,\d{3})*\.\d+([eE][-+]?\d+)?|(,\d{3})+|([.\p{Zs}]\d{3})*,\d+)$"
_DECIMAL = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", re.ASCII)


class Numeric(NumberKind):
    name, expects = "numeric", "a number"

    @classmethod
    def guess(cls, sampled: Sampled) -> Guess | None:
        numbers, spellings, (first, last) = sampled.numbers, sampled.spellings, SPREADSHEET_DAYS
        if numbers is None:
            digits = matching_share(spellings, r"^-?(0|[1-9]\d{0,14})$")
            mostly = digits < 1 and digits + matching_share(spellings, _PUNCTUATED_NUMBER) > 0.9 and len(spellings) > 10
            return Guess(("numeric",), "mostly numbers") if mostly and not sampled.named_like_id else None
        if _DATE_NAME.search(sampled.name) and not ((numbers < first) | (numbers > last)).any():
            advice = "write them in ISO 8601 to learn from weekdays"
            return Guess(("numeric",), f"numbers like a spreadsheet's dates: {advice}")
        if not np.array_equal(numbers, np.floor(numbers), equal_nan=True):
            return Guess(("numeric",), "fractions")
        # Whole numbers that even float64 can't tell apart are IDs, not measurements.
        if sampled.named_like_id or len(np.unique(numbers)) < 0.9 * sampled.n_distinct:
            return None
        if sampled.exact_values_matter():
            return Guess(("category", "numeric"), "whole numbers whose exact values say more than their order", True)
        return Guess(("numeric",), "whole numbers", True)

    @classmethod
    def needs_sample(cls, stored_types: set[pa.DataType | None]) -> bool:
        return stored_types != {pa.float32()}

    @classmethod
    def rule(cls, listed: Listed) -> bool:
        return needs_remainder(as_numbers(listed.column, listed.name))

    @classmethod
    def rules_of(cls, chosen: dict[str, Any]) -> dict[str, Any]:
        return {"numeric": list(chosen), "precise": [name for name, precise in chosen.items() if precise]}

    def parts(self, name: str) -> Iterable[str]:
        return [""]

    def numbers(self, columns: Any, n_rows: int) -> np.ndarray:
        return number_matrix(columns, self.columns, n_rows)

    @cached_property
    def _getter(self) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
        return itemgetter(*self.columns, self.columns[0])  # the extra name makes it return a tuple even for one column

    def one_row(self, row: Mapping[str, Any]) -> Iterable[float]:
        try:
            return array("f", self._getter(row)[:-1])
        except (TypeError, OverflowError):
            return [_one_number(row[name], name) for name in self.columns]

    def values(self, table: pa.Table, name: str) -> np.ndarray:
        return as_numbers(table[name], name)


class Remainder(NumberKind):
    name, expects, has_setting, drift_part = "precise", Numeric.expects, False, None

    def parts(self, name: str) -> Iterable[str]:
        return ["remainder"]

    def numbers(self, columns: Any, n_rows: int) -> np.ndarray:
        is_matrix = isinstance(columns, pa.Table) and n_rows <= MATRIX_ROWS  # all numeric columns convert in one step
        read = self.rules.numeric if is_matrix else self.columns
        return remainder(number_matrix(columns, read, n_rows)[[read.index(name) for name in self.columns]])

    def one_row(self, row: Mapping[str, Any]) -> Iterable[float]:
        return remainder(np.array([_one_number(row[name], name) for name in self.columns]))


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


def needs_remainder(numbers: np.ndarray) -> bool:
    """Whether float32 would make one value of numbers that differ in enough rows to fill a bin."""
    values, rows = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    if not remainder(values).any():
        return False
    with np.errstate(over="ignore"):
        rounded, gaps = values.astype(np.float32), np.diff(values)
    differs = (gaps >= 1) | (gaps > 1e-13 * np.abs(values[1:]))  # 0.1 + 0.2 and 0.3 don't
    exact_rows = np.add.reduceat(rows, np.flatnonzero(np.append(True, differs)))
    rounded = rounded[np.append(True, differs)]
    firsts = np.flatnonzero(np.append(True, rounded[1:] != rounded[:-1]))
    hidden = np.add.reduceat(exact_rows, firsts) - np.maximum.reduceat(exact_rows, firsts)
    return bool(hidden.max() >= max(rows.sum() / 1_000, 2))
