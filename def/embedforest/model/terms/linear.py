"""The linear score as a term. The featuriser computes it, since it is also a column of the stacking vector."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from embedforest.inspection.columns import ModelView
from embedforest.inspection.mixtures import Mixtures
from embedforest.model.array_checks import require
from embedforest.model.terms.base import Batch, Term


@dataclass(frozen=True)
class LinearTerm(Term):
    kind = "linear"
    weight: float = 1.0

    def score(self, batch: Batch) -> np.ndarray:
        return batch.linear * self.weight

    def contributions(self, batch: Batch, mixtures: Mixtures) -> np.ndarray:
        return self.weight * mixtures.linear

    def scaled(self, weight: float) -> Self:
        return type(self)(self.weight * weight)

    def check(self, model: ModelView) -> None:
        require(math.isfinite(self.weight), "the linear score's weight")

    def describe(self) -> str:
        return f"{self.weight:.3g} x the linear score"
