"""A global model mixed with the largest segments' own models."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.serving.model import Model
from embedforest.tables.columns import Column, as_array, as_names
from embedforest.tables.names import require_columns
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
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*super().columns, self.segment_column]))

    @property
    def n_trees(self) -> int:
        return self.forest.n_trees + sum(forest.n_trees for forest in self.own.values())

    @cached_property
    def _names(self) -> pa.Array:
        return pa.array(list(self.own), pa.large_string())

    def rows_by_name(self, segments: Column) -> Iterator[tuple[str, np.ndarray]]:
        """Each segment in `own` that the column holds, and its row numbers."""
        numbers = pc.index_in(as_names(segments, self.segment_column), self._names).fill_null(-1).to_numpy()
        for number in np.unique(numbers[numbers >= 0]):
            yield self._names[number].as_py(), np.flatnonzero(numbers == number)

    def segment_rows(
        self, table: pa.Table, shared: Mapping[str, Any] | None = None
    ) -> Iterator[tuple[str, np.ndarray]]:
        """`rows_by_name` for raw rows, whose segment may be among the `shared` values."""
        column = self.segment_column
        if not shared or column not in shared:
            return self.rows_by_name(table[column])
        return ((name, np.arange(table.num_rows)) for name, _ in self.rows_by_name(as_array([shared[column]], column)))

    def _score_chunk(self, table: pa.Table, shared: Mapping[str, Any] | None, raw: np.ndarray) -> None:
        codes, offset = self.stacking_vector(self.featuriser.inputs.pack(table, shared))
        raw[:] = self.forest.predict_codes(codes) + offset
        for name, rows in self.segment_rows(table, shared):
            raw[rows] += self.own[name].predict_codes(codes[rows])

    def predict_one(self, row: Mapping[str, Any]) -> Any:
        if self.segment_column not in row:
            require_columns([str(name) for name in row], self.columns, "The row")
        name = row[self.segment_column]
        if type(name) is int:
            name = str(name)
        elif type(name) is str:
            name = plain_id(name)
        else:
            name = as_names(as_array([name], self.segment_column), self.segment_column)[0].as_py()
        codes, offset = self.stacking_vector(self.featuriser.inputs.pack_one(row))
        raw = self.forest.predict_codes(codes) + offset
        if name in self.own:
            raw += self.own[name].predict_codes(codes)
        return self.target.prediction(raw)
