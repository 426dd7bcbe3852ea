"""What a deriver provides: the names of its columns, and a kernel that writes them."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np

from embedforest.features.rows import Inputs, Rows

MAX_SCORE = 50.0  # an outlying input moves a score no further
Shape = tuple[str, *tuple[int | None, ...]]  # a NumPy type, then each axis's length, or None for any


class DerivedColumn(NamedTuple):
    function: str  # as `inspect` names it
    raw_columns: Sequence[int]  # what it is made from, numbering fields, then numbers, then vectors
    lasting: bool = True  # whether it means the same in every training, as a principal component doesn't


class Plan(NamedTuple):
    """Derived columns, in three runs. The last two are read through a row's out-of-fold table."""

    label_free: Sequence[DerivedColumn] = ()
    by_fold: Sequence[DerivedColumn] = ()
    scores: Sequence[DerivedColumn] = ()  # each a small model of the label, with a value for each output


class Firsts(NamedTuple):
    """Where each run of a deriver's `Plan` starts, in a row of all derivers' values."""

    label_free: int
    by_fold: int
    scores: int


@dataclasses.dataclass(frozen=True)
class Deriver(ABC):
    """A subclass's fields are its arrays."""

    name: ClassVar[str]
    by_table: ClassVar[tuple[str, ...]]  # the arrays whose first axis is that of the out-of-fold tables

    @classmethod
    @abstractmethod
    def plan(cls, inputs: Inputs) -> Plan: ...

    @abstractmethod
    def write(self, rows: Rows, fold_tables: np.ndarray, out: np.ndarray, firsts: Firsts) -> None:
        """Fill its places in float32 (rows, values), with NaN for a value or score that a row lacks."""

    @abstractmethod
    def shapes(self, inputs: Inputs, n_outputs: int) -> dict[str, Shape]:
        """Those that its arrays must have in a served model."""

    @abstractmethod
    def is_safe(self, inputs: Inputs) -> bool:
        """Whether arrays of the right shapes also hold indices that its kernel can follow."""

    def with_scores(self, used: np.ndarray) -> Self:
        """It may save time by giving 0 for the scores that are not `used`."""
        return self

    def arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def for_serving(self) -> Self:
        return dataclasses.replace(self, **{name: getattr(self, name)[-1:].copy() for name in self.by_table})


def is_index(index: np.ndarray, n_entries: int) -> bool:
    """Whether `counting.find_entries` can search it, and finds only entries below `n_entries`."""
    return bool(len(index).bit_count() == 1 and not index[:, 0].all() and index[:, 1].max() < n_entries)
