"""All of one model's derivers, and the values that they add to its rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from embedforest.features.derived.base import Deriver, Firsts, Plan
from embedforest.features.derived.projection import Projection
from embedforest.features.derived.sequences import Sequences
from embedforest.features.derived.words import WordVectors
from embedforest.features.rows import Inputs, Rows
from embedforest.jit import kernel

DERIVERS: list[type[Deriver]] = [
    Projection,
    Sequences,
    WordVectors,
]  # in the order of their columns, which saved models rely on


def joined(plans: Iterable[Plan]) -> Plan:
    return Plan(*([column for run in runs for column in run] for runs in zip(*plans, strict=True)))


@dataclass(frozen=True)
class Derived:
    """The linear score gains the derivers' scores, each times its weight, and a bias. That sum is the *offset*."""

    inputs: Inputs
    derivers: tuple[Deriver, ...]
    score_weights: np.ndarray  # float32 (scores)
    score_bias: np.ndarray  # float32 (outputs)

    @classmethod
    def from_arrays(cls, inputs: Inputs, arrays: Mapping[str, np.ndarray]) -> Self:
        derivers = []
        for kind in DERIVERS:
            prefix = f"{kind.name}_"
            if own := {key.removeprefix(prefix): each for key, each in arrays.items() if key.startswith(prefix)}:
                derivers.append(kind(**own))
        return cls(inputs, tuple(derivers), arrays["score_weights"], arrays["score_bias"])

    def to_arrays(self) -> dict[str, np.ndarray]:
        own = {f"{each.name}_{key}": array for each in self.derivers for key, array in each.arrays().items()}
        return own | {"score_weights": self.score_weights, "score_bias": self.score_bias}

    def for_serving(self) -> Self:
        return replace(self, derivers=tuple(each.for_serving() for each in self.derivers))

    def weighted(self, weights: np.ndarray, bias: float) -> Self:
        """A score of weight 0 may then be left out."""
        ends = np.cumsum([len(each.plan(self.inputs).scores) for each in self.derivers])
        derivers = (
            each.with_scores(own > 0) for each, own in zip(self.derivers, np.split(weights, ends), strict=False)
        )
        return type(self)(self.inputs, tuple(derivers), weights.astype(np.float32), np.full_like(self.score_bias, bias))

    def schema(self) -> Self:
        """It knows its columns, but can't make them."""
        cut = (replace(each, **{key: array[:0] for key, array in each.arrays().items()}) for each in self.derivers)
        return replace(self, derivers=tuple(cut))

    @cached_property
    def plan(self) -> Plan:
        return joined(each.plan(self.inputs) for each in self.derivers)

    @cached_property
    def _firsts(self) -> list[Firsts]:
        """Each deriver's, and last the ends of the three runs."""
        sizes = np.array([[*map(len, each.plan(self.inputs))] for each in self.derivers]) * [1, 1, len(self.score_bias)]
        ends = np.cumsum(sizes.T).reshape(3, -1).T
        return [Firsts(*row) for row in [*(ends - sizes).tolist(), ends[-1].tolist()]]

    def values(self, rows: Rows, fold_tables: np.ndarray) -> np.ndarray:
        """Float32 rows of the label-free columns, the columns by fold, the scores and the offset."""
        ends = self._firsts[-1]
        out = np.empty((rows.size, ends.scores + len(self.score_bias)), np.float32)
        for deriver, firsts in zip(self.derivers, self._firsts, strict=False):
            deriver.write(rows, fold_tables, out, firsts)
        _write_offsets(out, ends.by_fold, self.score_weights, self.score_bias)
        return out

    def scores(self, rows: Rows, fold_tables: np.ndarray) -> np.ndarray:
        """(rows, scores, outputs), with 0 for a score that a row lacks."""
        _, first, end = self._firsts[-1]
        scores = np.nan_to_num(self.values(rows, fold_tables)[:, first:end])
        return scores.reshape(rows.size, len(self.score_weights), len(self.score_bias))


@kernel
def _write_offsets(values: np.ndarray, first_score: int, weights: np.ndarray, bias: np.ndarray) -> None:
    for i in range(len(values)):
        for k in range(len(bias)):
            total = bias[k]
            for s in range(len(weights)):
                score = values[i, first_score + s * len(bias) + k]
                if not np.isnan(score):
                    total += weights[s] * score
            values[i, first_score + len(weights) * len(bias) + k] = total
