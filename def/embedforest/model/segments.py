"""A global model mixed with the largest segments' own models."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from embedforest.model.model import Model
from embedforest.tables.columns import Column, as_array, as_names
from embedforest.tables.names import match_keys
from embedforest.tables.spellings import plain_id
from embedforest.trees import Forest


@dataclass(frozen=True, repr=False)
class SegmentMix(Model):
    """The inherited fields are the global model, which alone scores a row whose segment is new, small or missing.

    A segment's own model is the global one plus trees, so the mix of the two is the global one plus a share of those.
    """

    segment_column: str
    own: dict[str, Forest]  # by segment, over the global forest's columns, with the share already in the leaves

    @classmethod
    def of(cls, model: Model, segment_column: str, own: dict[str, Forest]) -> "SegmentMix":
        inherited = {field.name: getattr(model, field.name) for field in fields(Model)}
        return cls(**inherited, segment_column=segment_column, own=own)

    @property
    def _other_columns(self) -> list[str]:
        return [self.segment_column]

    @property
    def n_trees(self) -> int:
        return self.forest.n_trees + sum(forest.n_trees for forest in self.own.values())

    @cached_property
    def _by_folded_name(self) -> dict[str, str]:
        return {name.casefold(): name for name in reversed(self.own)}

    def _own_name(self, name: str) -> str | None:
        """The segment in `own` that a plain name means. Letter case counts only if it does in the column's IDs."""
        inputs = self.featuriser.inputs
        if name in self.own or (self.segment_column in inputs.category and self.segment_column not in inputs.caseless):
            return name if name in self.own else None
        return self._by_folded_name.get(name.casefold())

    def _names(self, segments: Column) -> pa.Array:
        return as_names(segments, self.segment_column, self.featuriser.inputs.id_types.get(self.segment_column))

    def rows_by_name(self, segments: Column) -> Iterator[tuple[str, np.ndarray]]:
        """The segment in `own` for each name that the column holds, and that name's row numbers."""
        distinct = self._names(segments).dictionary_encode()
        numbers = distinct.indices.to_numpy()
        for number, name in enumerate(map(self._own_name, distinct.dictionary.to_pylist())):
            if name is not None:
                yield name, np.flatnonzero(numbers == number)

    def segment_rows(
        self, table: pa.Table, shared: Mapping[str, Any] | None = None
    ) -> Iterator[tuple[str, np.ndarray]]:
        """`rows_by_name` for raw rows, whose segment may be among the `shared` values."""
        column = self.segment_column
        if not shared or column not in shared:
            return self.rows_by_name(table[column])
        return ((name, np.arange(table.num_rows)) for name, _ in self.rows_by_name(as_array([shared[column]], column)))

    def _score_chunk(self, table: pa.Table, shared: Mapping[str, Any] | None, raw: np.ndarray) -> None:
        bin_indices, offset = self.stacking_vector(self.featuriser.inputs.pack(table, shared))
        raw[:] = self.forest.predict_binned(bin_indices) + offset
        for name, rows in self.segment_rows(table, shared):
            raw[rows] += self.own[name].predict_binned(bin_indices[rows])

    def predict_one(self, row: Mapping[str, Any]) -> Any:
        if self.segment_column not in row:
            row = match_keys(row, self.columns, "The row")
        value = row[self.segment_column]
        if type(value) in (int, str) and self.segment_column not in self.featuriser.inputs.id_types:
            name = self._own_name(plain_id(str(value)))
        else:
            name = self._own_name(self._names(as_array([value], self.segment_column))[0].as_py())
        bin_indices, offset = self.stacking_vector(self.featuriser.inputs.pack_one(row))
        raw = self.forest.predict_binned(bin_indices) + offset
        if name is not None:
            raw += self.own[name].predict_binned(bin_indices)
        return self.target.prediction(raw)
