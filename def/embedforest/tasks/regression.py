"""A number, learned under squared error."""

import math
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from embedforest.features import linear
from embedforest.tables.columns import as_numbers
from embedforest.tasks.target import FoundLabels, Target, WeightedLabels, refuse_rows

MAX_SIZE_RATIO = 8.0  # between two trainings' typical labels


class Regression(Target):
    task, link, loss_name = "regression", linear.IDENTITY, "squared error"
    objectives: ClassVar = {"lightgbm": "regression", "xgboost": "reg:squarederror"}

    @classmethod
    def of_labels(cls, found: FoundLabels) -> Self:
        """Predictions keep the sign of labels that never cross 0, and stay within 0 to 1 if the labels are shares."""
        low, high = min(found.extremes, default=-1.0), max(found.extremes, default=1.0)
        if low >= 0:
            return cls(lowest=0.0, highest=1.0 if 0.5 < high <= 1 else None)
        return cls(highest=0.0 if high <= 0 else None)

    @classmethod
    def read_labels(cls, labels: pa.ChunkedArray, column: str) -> tuple[Any, np.ndarray]:
        numbers = as_numbers(labels, column)
        refuse_rows(np.isinf(numbers), column, "has infinite labels")
        return numbers, ~np.isnan(numbers)

    @property
    def _bounds(self) -> tuple[float, float]:
        return -math.inf if self.lowest is None else self.lowest, math.inf if self.highest is None else self.highest

    def predictions(self, raw: np.ndarray) -> np.ndarray:
        return np.clip(raw[:, 0] * self.scale + self.centre, *self._bounds)

    def prediction(self, raw: np.ndarray) -> float:
        return min(max(raw.item() * self.scale + self.centre, self._bounds[0]), self._bounds[1])

    def bounded(self, raw: np.ndarray) -> np.ndarray:
        low, high = ((bound - self.centre) / self.scale for bound in self._bounds)
        return np.clip(raw, low, high)

    def base_score(self, totals: np.ndarray) -> np.ndarray:
        return totals[..., 1:] / np.maximum(totals[..., :1], 1e-30)

    def row_losses(self, raw: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return (raw[:, 0].astype(np.float64) - labels) ** 2

    def row_gradients(self, raw: np.ndarray, labels: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return 2 * (weights * (raw[:, 0] - labels))[:, None]

    def _metrics(self, raw: np.ndarray, labelled: WeightedLabels, weights: np.ndarray) -> dict[str, float]:
        from sklearn.metrics import r2_score

        scores = self.bounded(raw)[:, 0]
        errors = np.abs((scores - labelled.labels) * self.scale)
        found = {"rmse": self.loss(raw, labelled) ** 0.5, "mae": float(np.average(errors, weights=weights))}
        if len(raw) > 1:
            found["r2"] = float(r2_score(labelled.labels, scores, sample_weight=weights))
        return found

    def label_shift(self, base: float, new: Target, new_base: float) -> str | None:
        ratio = math.hypot(new.centre, new.scale) / math.hypot(self.centre, self.scale)
        return f"has values {ratio:.3g} times as large as those" if max(ratio, 1 / ratio) > MAX_SIZE_RATIO else None
