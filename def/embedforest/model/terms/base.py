"""What every score term provides, and the rows that it is given."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from embedforest.features.featuriser import Featuriser
from embedforest.inspection.columns import AnyForest, ModelView, StackColumns
from embedforest.inspection.dump import setting_lines, table_lines
from embedforest.inspection.mixtures import Mixtures
from embedforest.storage import Arrays
from embedforest.tables.columns import Column

# Input columns that aren't features, by name. A Python list holds one value, which stands for every row.
OtherColumns = Mapping[str, Column | list[Any]]


@dataclasses.dataclass(slots=True)
class Batch:
    """Encoded rows with their whole stacking vector. Scores are float64 when serving, and float32 from stored rows."""

    featuriser: Featuriser
    other: OtherColumns
    ids: np.ndarray  # int32 (rows, categories): each ID's rank in its vocabulary
    bin_indices: np.ndarray  # uint8 (rows, stack columns): the stacking vector, tabular columns first
    linear: np.ndarray  # (rows, outputs): the linear score
    head: np.ndarray  # (rows, outputs): the head's score. It has no columns if the model has no head.


class Term(ABC):
    """One part of the raw score, as a frozen dataclass. Threads share it."""

    kind: ClassVar[str]  # its name in model.json

    @abstractmethod
    def score(self, batch: Batch) -> np.ndarray:
        """A new array of (rows, outputs), which the caller may overwrite."""

    @abstractmethod
    def contributions(self, batch: Batch, mixtures: Mixtures) -> np.ndarray:
        """(rows, outputs, input columns), which sum to the score less one constant for all rows.

        `mixtures.stack` says which input columns each field, number and stack column comes from.
        """

    @abstractmethod
    def scaled(self, weight: float) -> Self:
        """The term whose score is `weight` times this one's."""

    @abstractmethod
    def check(self, model: ModelView) -> None:
        """Raise `InputError` unless the term is safe to score in this model. Kernels don't check bounds."""

    @abstractmethod
    def describe(self) -> str:
        """A few words for the score's formula in `embedforest inspect`."""

    @property
    def columns(self) -> Sequence[str]:
        """The input columns that it reads from `Batch.other`."""
        return ()

    @property
    def forests(self) -> Mapping[str | None, AnyForest]:
        """Its trees by segment, for ranking and drawing splits. Those under None score every row."""
        return {}

    def with_averages(self, sample: Batch) -> Self:
        """The term with whatever means `contributions` measures from, taken over a random sample of rows."""
        return self

    def to_saved(self) -> tuple[dict[str, Any], Arrays]:
        """Its settings for model.json, and its arrays. By default these are its fields."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        return {name: value for name, value in values.items() if name not in arrays}, arrays

    @classmethod
    def from_saved(cls, settings: dict[str, Any], arrays: Arrays) -> Self:
        return cls(**settings, **arrays)

    def dump(self, stack: StackColumns) -> Iterator[str]:
        """Its lines in `inspect --dump`."""
        settings, arrays = self.to_saved()
        yield from setting_lines(self.kind, settings)
        yield from table_lines(self.kind, arrays)
