"""What a model predicts: how labels are encoded, how raw scores become predictions, and the training loss.

Raw scores are (rows, outputs). Labels are float32: a probability, a class number, or a standardised number.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from embedforest.features import linear

Task = Literal["binary", "multiclass", "regression", "ranking"]


@dataclass(frozen=True)
class Target:
    task: Task
    classes: list[str] = field(default_factory=list)  # for binary: the negative, then the positive
    centre: float = 0.0
    scale: float = 1.0
    lowest: float | None = None  # regression's predictions stay within these, in the label's units
    highest: float | None = None

    @property
    def n_outputs(self) -> int:
        return len(self.classes) if self.task == "multiclass" else 1

    @property
    def link(self) -> int:
        return {"binary": linear.LOGISTIC, "multiclass": linear.SOFTMAX}.get(self.task, linear.IDENTITY)

    def predictions(self, raw: np.ndarray) -> np.ndarray:
        if self.task == "multiclass":
            return np.exp(log_softmax(raw))
        if self.task == "binary":
            return 1 / (1 + np.exp(np.minimum(-raw[:, 0], 700 if raw.itemsize == 8 else 80)))
        return np.clip(raw[:, 0] * self.scale + self.centre, *self._bounds)

    def prediction(self, raw: np.ndarray) -> float | np.ndarray:
        """`predictions` for a single row, without the cost of array arithmetic on one number."""
        if self.task == "multiclass":
            return self.predictions(raw)[0]
        if self.task == "binary":
            return 1 / (1 + math.exp(min(-raw.item(), 700)))
        return min(max(raw.item() * self.scale + self.centre, self._bounds[0]), self._bounds[1])

    @property
    def _bounds(self) -> tuple[float, float]:
        return -math.inf if self.lowest is None else self.lowest, math.inf if self.highest is None else self.highest

    def bounded(self, raw: np.ndarray) -> np.ndarray:
        """Raw scores that stand for the predictions as they are served."""
        low, high = ((bound - self.centre) / self.scale for bound in self._bounds)
        return np.clip(raw, low, high)

    def outcomes(self, labels: np.ndarray) -> np.ndarray:
        """Labels as (rows, outputs), whose mean a model should predict."""
        if self.task == "multiclass":
            return (labels[:, None] == np.arange(self.n_outputs)).astype(np.float32)
        return labels[:, None]

    def base_score(self, totals: np.ndarray) -> np.ndarray:
        """The best constant raw score, from sums (..., 1 + outputs) of the weight and the weighted outcomes."""
        weight, outcomes = totals[..., :1], totals[..., 1:]
        if self.task == "multiclass":
            return np.log((outcomes + 0.5) / (weight + 0.5 * self.n_outputs))
        if self.task == "binary":
            return np.log((outcomes + 0.5) / (np.maximum(weight - outcomes, 0) + 0.5))
        return outcomes / np.maximum(weight, 1e-30)

    def row_losses(self, raw: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Log loss, or squared error. Ranking removes each group's mean error, which leaves the pairwise error."""
        raw = raw.astype(np.float64)
        if self.task == "multiclass":
            return -log_softmax(raw)[np.arange(len(raw)), labels.astype(np.intp)]
        if self.task == "binary":
            return np.logaddexp(0, raw[:, 0]) - labels * raw[:, 0]
        errors = raw[:, 0] - labels
        return (within_groups(errors, group_numbers(groups)) if self.task == "ranking" else errors) ** 2

    def row_gradients(self, raw: np.ndarray, labels: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The derivative of `weights @ row_losses` by each raw score."""
        if self.task in ("binary", "multiclass"):
            return weights[:, None] * (self.predictions(raw).reshape(raw.shape) - self.outcomes(labels))
        errors = raw[:, 0] - labels
        if self.task == "ranking":
            group = group_numbers(groups)
            return 2 * within_groups(weights * within_groups(errors, group), group)[:, None]
        return 2 * (weights * errors)[:, None]


def within_groups(errors: np.ndarray, group: np.ndarray) -> np.ndarray:
    return errors - (np.bincount(group, errors) / np.bincount(group))[group]


def log_softmax(raw: np.ndarray) -> np.ndarray:
    shifted = raw - raw.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def group_numbers(groups: np.ndarray) -> np.ndarray:
    """0, 1, 2... for each run of equal values."""
    return np.cumsum(groups != np.concatenate([groups[:1], groups[:-1]]))
