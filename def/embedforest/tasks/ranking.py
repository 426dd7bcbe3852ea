"""An order for the rows of each group, learned under pairwise squared error and judged by NDCG."""

from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from embedforest.tasks.regression import Regression
from embedforest.tasks.target import FoundLabels, Objective, Target, WeightedLabels, group_numbers, refuse_rows

MAX_GRADE, NDCG_DEPTH = 30, 10


def within_groups(errors: np.ndarray, group: np.ndarray) -> np.ndarray:
    return errors - (np.bincount(group, errors) / np.bincount(group))[group]


class Ranking(Regression):
    """Removing each group's mean error from regression's leaves the pairwise error."""

    task, loss_name, by_group = "ranking", f"1 - NDCG@{NDCG_DEPTH}", True
    objectives: ClassVar = {"lightgbm": "none", "xgboost": "reg:squarederror"}  # `own_objective` replaces both

    @classmethod
    def of_labels(cls, found: FoundLabels) -> Self:
        return cls()

    @classmethod
    def read_labels(cls, labels: pa.ChunkedArray, column: str) -> tuple[Any, np.ndarray]:
        grades, known = super().read_labels(labels, column)
        wrong = known & ~np.isin(grades, np.arange(MAX_GRADE + 1))
        refuse_rows(wrong, column, f"must hold whole grades from 0 to {MAX_GRADE} for ranking, but has others")
        return grades, known

    def outcome(self, labelled: WeightedLabels, output: int) -> np.ndarray:
        grades = labelled.labels
        return within_groups(grades, group_numbers(labelled.groups)) if len(grades) else grades

    def row_losses(self, raw: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return within_groups(raw[:, 0].astype(np.float64) - labels, group_numbers(groups)) ** 2

    def row_gradients(self, raw: np.ndarray, labels: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
        group = group_numbers(groups)
        return 2 * within_groups(weights * within_groups(raw[:, 0] - labels, group), group)[:, None]

    def own_objective(self, labelled: WeightedLabels) -> Objective:
        labels, weights, group = labelled.labels, labelled.weights, group_numbers(labelled.groups)
        return lambda raw, _: (within_groups(raw.ravel() - labels, group) * weights, weights)

    def ndcg(self, raw: np.ndarray, labelled: WeightedLabels, depth: int) -> np.ndarray:
        """Each group's NDCG with gain 2^grade - 1, or 1 if nothing is relevant. Tied scores share their gain."""
        group, scores = group_numbers(labelled.groups), raw[:, 0]
        gains = np.exp2(np.rint(labelled.labels * self.scale + self.centre)) - 1
        position = np.arange(len(group)) - np.searchsorted(group, group)
        discounts = (position < depth) / np.log2(position + 2)
        order = np.lexsort((-scores, group))
        tie = group_numbers(group) + group_numbers(scores[order])
        found = (np.bincount(tie, gains[order]) / np.maximum(np.bincount(tie), 1))[tie]
        ideal = np.bincount(group, gains[np.lexsort((-gains, group))] * discounts)
        return np.divide(np.bincount(group, found * discounts), ideal, out=np.ones_like(ideal), where=ideal > 0)

    def group_losses(self, raw: np.ndarray, labelled: WeightedLabels) -> tuple[np.ndarray, np.ndarray]:
        group = group_numbers(labelled.groups)
        weights = np.bincount(group, labelled.weights) / np.bincount(group)
        return (1 - self.ndcg(raw, labelled, NDCG_DEPTH)) * weights, weights

    def _metrics(self, raw: np.ndarray, labelled: WeightedLabels, weights: np.ndarray) -> dict[str, float]:
        group_weights, depths = self.group_losses(raw, labelled)[1], (1, 5, NDCG_DEPTH)
        return {f"ndcg_at_{k}": float(np.average(self.ndcg(raw, labelled, k), weights=group_weights)) for k in depths}

    def label_shift(self, base: float, new: Target, new_base: float) -> None:
        """The size of the grades doesn't change an order."""
