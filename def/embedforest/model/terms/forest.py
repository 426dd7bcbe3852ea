"""A forest over the stacking vector, with hard or fuzzy splits. Its base score is the model's bias."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from embedforest.features.quantising import MISSING
from embedforest.inspection.columns import AnyForest, ModelView, StackColumns
from embedforest.inspection.dump import forest_lines
from embedforest.inspection.mixtures import Mixtures
from embedforest.inspection.tree_shap import TreeShap
from embedforest.model.array_checks import require
from embedforest.model.terms.base import Batch, Term
from embedforest.storage import Arrays
from embedforest.trees import Forest
from embedforest.trees.fuzzy import FuzzyForest, forest_from_arrays


@dataclass(frozen=True)
class ForestTerm(Term):
    kind = "forest"
    forest: AnyForest

    def score(self, batch: Batch) -> np.ndarray:
        return self.forest.predict_binned(batch.bin_indices)

    @cached_property
    def shap(self) -> TreeShap:
        return TreeShap(self.forest)

    def shapley_values(self, bin_indices: np.ndarray) -> np.ndarray:
        """(rows, outputs, stack columns)."""
        return self.shap.values(np.where(bin_indices == MISSING, np.nan, bin_indices))

    def contributions(self, batch: Batch, mixtures: Mixtures) -> np.ndarray:
        return mixtures.to_inputs(self.shapley_values(batch.bin_indices))

    def scaled(self, weight: float, bias: float = 0.0) -> Self:
        forest = self.forest
        nodes = replace(forest.nodes, value=forest.nodes.value * weight, base=forest.nodes.base * weight + bias)
        return type(self)(
            FuzzyForest(nodes, forest.inverse_width) if isinstance(forest, FuzzyForest) else Forest(nodes)
        )

    def check(self, model: ModelView) -> None:
        shape = self.forest.n_columns, self.forest.n_outputs
        require(shape == (model.n_stack_columns, model.target.n_outputs), "a forest")

    def describe(self) -> str:
        return "the trees"

    @property
    def forests(self) -> Mapping[str | None, AnyForest]:
        return {None: self.forest}

    def to_saved(self) -> tuple[dict[str, Any], Arrays]:
        return {}, self.forest.to_arrays()

    @classmethod
    def from_saved(cls, settings: dict[str, Any], arrays: Arrays) -> Self:
        return cls(forest_from_arrays(arrays))

    def dump(self, stack: StackColumns) -> Iterator[str]:
        return forest_lines(stack, self.forest)
