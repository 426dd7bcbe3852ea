"""Deep Crossing served with our featuriser and NumPy: the baseline for loss and latency."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from embedforest.features.embedding import Embedding, network_inputs, network_stack
from embedforest.features.featuriser import Encoded
from embedforest.features.rows import Rows
from embedforest.model.model import Scorer
from embedforest.model.terms.base import OtherColumns


class DeepLayers(NamedTuple):
    """Each residual unit's two layers, then the scoring layer; weights are (inputs, outputs)."""

    weights: list[np.ndarray]
    biases: list[np.ndarray]
    gate: np.ndarray  # the weight of the linear score, which is added to the scoring layer's

    def __call__(self, stack: np.ndarray) -> np.ndarray:
        for at in range(0, len(self.weights) - 1, 2):
            inner = stack @ self.weights[at]
            inner += self.biases[at]
            outer = np.maximum(inner, 0, out=inner) @ self.weights[at + 1]
            outer += self.biases[at + 1]
            stack = np.add(outer, stack, out=outer)
        return stack @ self.weights[-1] + self.biases[-1]


@dataclass(frozen=True, repr=False)
class Baseline(Scorer):
    embedding: Embedding
    layers: DeepLayers

    def scaled(self, slope: float, bias: float) -> "Baseline":
        """With raw scores of slope * these + bias."""
        (*weights, last_weights), (*biases, last_biases), gate = self.layers
        weights, biases = [*weights, last_weights * slope], [*biases, last_biases * slope + bias]
        return replace(self, layers=DeepLayers(weights, biases, gate * slope))

    def _score(self, stack: np.ndarray, linear: np.ndarray) -> np.ndarray:
        return linear * self.layers.gate + self.layers(stack)

    def score_encoded(self, encoded: Encoded) -> np.ndarray:
        return self._score(network_stack(self.embedding, encoded, len(self.layers.weights[0])), encoded.linear)

    def raw_scores(self, rows: Rows, other: OtherColumns) -> np.ndarray:
        rows = self.featuriser.with_derived(rows)
        return self._score(*network_inputs(self.featuriser.tables, self.embedding, len(self.layers.weights[0]), rows))
