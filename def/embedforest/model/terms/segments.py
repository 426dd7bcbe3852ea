"""Extra trees for each of the largest segments. They add nothing to a row whose segment is new, small or missing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from embedforest.features.rows import Inputs
from embedforest.inspection.columns import AnyForest, ModelView, StackColumns, quoted
from embedforest.inspection.mixtures import Mixtures
from embedforest.model.terms.base import Batch, Term
from embedforest.model.terms.forest import ForestTerm
from embedforest.storage import Arrays
from embedforest.tables.columns import Column, as_array, as_names
from embedforest.tables.spellings import plain_id


@dataclass(frozen=True)
class SegmentForests(Term):
    kind = "segments"
    column: str
    own: dict[str, ForestTerm]  # by segment

    @property
    def columns(self) -> Sequence[str]:
        return [self.column]

    @cached_property
    def _by_folded_name(self) -> dict[str, str]:
        return {name.casefold(): name for name in reversed(self.own)}

    def _segment(self, inputs: Inputs, name: str) -> str | None:
        """The key in `own` for a segment's name. Letter case counts only if it does in the column's IDs."""
        if name in self.own:
            return name
        if self.column in inputs.category and self.column not in inputs.caseless:
            return None
        return self._by_folded_name.get(name.casefold())

    def _names(self, inputs: Inputs, values: Column) -> pa.Array:
        return as_names(values, self.column, inputs.id_types.get(self.column))

    def _members(self, batch: Batch) -> Iterator[tuple[ForestTerm, np.ndarray | slice]]:
        """Each segment's trees, with the batch's rows that they score."""
        inputs, values = batch.featuriser.inputs, batch.other[self.column]
        if isinstance(values, list):
            if type(values[0]) in (int, str) and self.column not in inputs.id_types:  # quicker without Arrow
                name = plain_id(str(values[0]))
            else:
                name = self._names(inputs, as_array(values, self.column))[0].as_py()
            if (segment := self._segment(inputs, name)) is not None:
                yield self.own[segment], slice(None)
            return
        distinct = self._names(inputs, values).dictionary_encode()
        numbers = distinct.indices.to_numpy()
        for number, name in enumerate(distinct.dictionary.to_pylist()):
            if (segment := self._segment(inputs, name)) is not None:
                yield self.own[segment], np.flatnonzero(numbers == number)

    def score(self, batch: Batch) -> np.ndarray:
        scores = np.zeros(batch.linear.shape)
        for trees, rows in self._members(batch):
            scores[rows] = trees.forest.predict_binned(batch.bin_indices[rows])
        return scores

    def contributions(self, batch: Batch, mixtures: Mixtures) -> np.ndarray:
        """The mean score of a segment's trees is due to the segment column."""
        means = np.zeros(batch.linear.shape)
        of_stack = np.zeros((*means.shape, batch.bin_indices.shape[1]))
        for trees, rows in self._members(batch):
            means[rows], of_stack[rows] = trees.shap.expected, trees.shapley_values(batch.bin_indices[rows])
        of_inputs = mixtures.to_inputs(of_stack)
        of_inputs[..., mixtures.stack.inputs.index(self.column)] += means
        return of_inputs

    def scaled(self, weight: float) -> Self:
        return replace(self, own={name: trees.scaled(weight) for name, trees in self.own.items()})

    def check(self, model: ModelView) -> None:
        for trees in self.own.values():
            trees.check(model)

    def describe(self) -> str:
        return f"the trees of {len(self.own):,} segments of {quoted(self.column)}"

    @property
    def forests(self) -> Mapping[str | None, AnyForest]:
        return {name: trees.forest for name, trees in self.own.items()}

    def to_saved(self) -> tuple[dict[str, Any], Arrays]:
        saved = enumerate(trees.forest.to_arrays() for trees in self.own.values())
        arrays = {f"{number}_{name}": array for number, own in saved for name, array in own.items()}
        return {"column": self.column, "names": list(self.own)}, arrays

    @classmethod
    def from_saved(cls, settings: dict[str, Any], arrays: Arrays) -> Self:
        saved: list[Arrays] = [{} for _ in settings["names"]]
        for key, array in arrays.items():
            number, _, name = key.partition("_")
            saved[int(number)][name] = array
        own = (ForestTerm.from_saved({}, each) for each in saved)
        return cls(settings["column"], dict(zip(settings["names"], own, strict=True)))

    def dump(self, stack: StackColumns) -> Iterator[str]:
        yield f"segments column={quoted(self.column)}"
        for name, trees in self.own.items():
            yield from (f"segment={quoted(name)} {line}" for line in trees.dump(stack))
