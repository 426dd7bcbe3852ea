"""The head as a term: a linear layer over the embeddings, which computes it as a column of the stacking vector."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from embedforest.inspection.columns import ModelView
from embedforest.inspection.mixtures import Mixtures
from embedforest.model.array_checks import require
from embedforest.model.terms.base import Batch, Term


@dataclass(frozen=True)
class HeadTerm(Term):
    kind = "head"
    weight: float = 1.0

    def score(self, batch: Batch) -> np.ndarray:
        return batch.head * self.weight

    def contributions(self, batch: Batch, mixtures: Mixtures) -> np.ndarray:
        return self.weight * mixtures.head

    def scaled(self, weight: float) -> Self:
        return type(self)(self.weight * weight)

    def check(self, model: ModelView) -> None:
        require(math.isfinite(self.weight), "the head's weight")
        require(model.embedding is not None and len(model.embedding.head_bias), "the head")

    def describe(self) -> str:
        return f"{self.weight:.3g} x the head"
