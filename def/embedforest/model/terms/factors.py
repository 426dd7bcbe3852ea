"""The factorisation machine as a term: a bias for each value of a column, and for some pairs a dot product of vectors.

Layout. A category's value is its ID's rank, and a number's is a group of its bins. `columns_read` says where each
column's biases start, and `pairs` where each side's vectors start in one flat array, a value's dimensions adjacent.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from embedforest.features.quantising import MISSING
from embedforest.inspection.columns import ModelView
from embedforest.inspection.mixtures import Mixtures
from embedforest.jit import kernel
from embedforest.model.array_checks import check_array, require
from embedforest.model.terms.base import Batch, Term

CATEGORY, NUMBER, SIZE, FIRST_BIAS = range(4)  # one of the first two is -1
FIRST, SECOND, WIDTH, FIRST_VECTORS, SECOND_VECTORS = range(5)


@kernel
def column_values(columns: np.ndarray, groups: np.ndarray, ids: np.ndarray, bin_indices: np.ndarray) -> np.ndarray:
    """uint32 (rows, columns). A value that training never saw counts as 0, like a rare ID."""
    values = np.empty((len(ids), len(columns)), np.uint32)
    for i in range(len(ids)):
        for k in range(len(columns)):
            category = columns[k, CATEGORY]
            value = ids[i, category] if category >= 0 else groups[k, bin_indices[i, columns[k, NUMBER]]]
            values[i, k] = value if value < columns[k, SIZE] else 0
    return values


@kernel
def _product(pairs: np.ndarray, k: int, vectors: np.ndarray, first_value: int, second_value: int) -> np.float32:
    width, total = pairs[k, WIDTH], np.float32(0)
    first, second = pairs[k, FIRST_VECTORS] + first_value * width, pairs[k, SECOND_VECTORS] + second_value * width
    for j in range(width):
        total += vectors[np.uint64(first + j)] * vectors[np.uint64(second + j)]
    return total


@kernel
def _scores(arrays: tuple, weights: tuple, ids: np.ndarray, bin_indices: np.ndarray, by_column: bool) -> np.ndarray:
    """(rows, 1); or `by_column`, each column's part of the score less the constant. A pair's columns get half each."""
    (columns, groups, biases, pairs, vectors), (constant, bias_weight, pair_weight) = arrays, weights
    values, step = column_values(columns, groups, ids, bin_indices), int(by_column)
    scores = np.full((len(ids), len(columns) if by_column else 1), 0.0 if by_column else bias_weight * constant)
    for i in range(len(ids)):
        for k in range(len(columns) if bias_weight else 0):
            scores[i, k * step] += bias_weight * biases[columns[k, FIRST_BIAS] + values[i, k]]
        for k in range(len(pairs)):
            first, second = pairs[k, FIRST], pairs[k, SECOND]
            half = pair_weight / 2 * _product(pairs, k, vectors, values[i, first], values[i, second])
            scores[i, first * step] += half
            scores[i, second * step] += half
    return scores


@dataclass(frozen=True)
class FactorTerm(Term):
    kind = "factors"
    columns_read: np.ndarray  # int64 (columns, 4)
    groups: np.ndarray  # uint8 (columns, 256): a number's value for each of its bins
    biases: np.ndarray  # float32
    pairs: np.ndarray  # int64 (pairs, 5)
    vectors: np.ndarray  # float32
    constant: float
    bias_weight: float = 1.0  # of the constant and the biases
    pair_weight: float = 1.0

    @classmethod
    def of(
        cls,
        columns: np.ndarray,
        groups: np.ndarray,
        constant: float,
        biases: Sequence[np.ndarray],
        vectors: Mapping[tuple[int, int], tuple[np.ndarray, np.ndarray]],
    ) -> Self:
        tables = [side for sides in vectors.values() for side in sides]
        firsts = np.cumsum([0, *(side.size for side in tables)])[:-1].reshape(-1, 2)
        pairs = [(*pair, sides[0].shape[1], *at) for (pair, sides), at in zip(vectors.items(), firsts, strict=True)]
        flat = np.concatenate([np.empty(0, np.float32), *(side.ravel() for side in tables)])
        return cls(columns, groups, np.concatenate(biases), np.array(pairs, np.int64).reshape(-1, 5), flat, constant)

    def _parts(self, ids: np.ndarray, bin_indices: np.ndarray, by_column: bool) -> np.ndarray:
        arrays = self.columns_read, self.groups, self.biases, self.pairs, self.vectors
        return _scores(arrays, (self.constant, self.bias_weight, self.pair_weight), ids, bin_indices, by_column)

    def score_encoded(self, ids: np.ndarray, bin_indices: np.ndarray) -> np.ndarray:
        return self._parts(ids, bin_indices, False)

    def score(self, batch: Batch) -> np.ndarray:
        return self._parts(batch.ids, batch.bin_indices, False)

    def contributions(self, batch: Batch, mixtures: Mixtures) -> np.ndarray:
        stack, inputs, parts = mixtures.stack, batch.featuriser.inputs, self._parts(batch.ids, batch.bin_indices, True)
        by_input = np.zeros((len(parts), 1, len(stack.inputs)))
        for part, (category, number, *_) in zip(parts.T, self.columns_read, strict=True):
            raw_column = inputs.n_bags + category if category >= 0 else len(inputs.fields) + number
            by_input[:, 0, stack.raw_columns[raw_column].sources[0]] += part
        return by_input

    def weighted(self, bias_weight: float, pair_weight: float) -> Self:
        weighted = replace(self, bias_weight=self.bias_weight * bias_weight, pair_weight=self.pair_weight * pair_weight)
        return weighted if pair_weight else replace(weighted, pairs=self.pairs[:0], vectors=self.vectors[:0])

    def scaled(self, weight: float) -> Self:
        return self.weighted(weight, weight)

    def check(self, model: ModelView) -> None:
        inputs, name = model.featuriser.inputs, "the factorisation machine"
        limit = range(-1, 1 << 31)
        categories, numbers, sizes, firsts = check_array(self, "columns_read", "i8", None, 4, within=limit).T
        check_array(self, "groups", "u1", len(sizes), MISSING + 1)
        known = np.where(categories < 0, (numbers >= 0) & (numbers < len(inputs.number_sources)), True)
        require(model.target.n_outputs == 1 and (known & (categories < len(inputs.category))).all(), name)
        require(
            ((sizes > 0) & (firsts >= 0) & (firsts + sizes <= len(check_array(self, "biases", "f4", None)))).all(), name
        )
        pairs = check_array(self, "pairs", "i8", None, 5, within=range(1 << 31))
        require((pairs[:, [FIRST, SECOND]] < len(sizes)).all(), name)
        ends = pairs[:, [FIRST_VECTORS, SECOND_VECTORS]] + sizes[pairs[:, [FIRST, SECOND]]] * pairs[:, [WIDTH]]
        require((ends <= len(check_array(self, "vectors", "f4", None))).all(), name)
        weights = self.constant, self.bias_weight, self.pair_weight
        require(all(type(each) is float and math.isfinite(each) for each in weights), name)

    def describe(self) -> str:
        return f"{self.bias_weight:.3g} x the IDs' biases + {self.pair_weight:.3g} x {len(self.pairs)} pairs' products"
