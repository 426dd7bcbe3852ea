"""A probability for each of several classes."""

from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from embedforest.features import linear
from embedforest.tables.spellings import plain_id
from embedforest.tasks.classification import Classification
from embedforest.tasks.target import FoundLabels, Target, WeightedLabels

UNKNOWN_CLASS = np.log(1e-6)  # a model's log probability for a class that it never saw


def log_softmax(raw: np.ndarray) -> np.ndarray:
    shifted = raw - raw.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


class Multiclass(Classification):
    task, link, output_per_class = "multiclass", linear.SOFTMAX, True
    objectives: ClassVar = {"lightgbm": "multiclass", "xgboost": "multi:softprob"}

    @staticmethod
    def meaning(label: str) -> str:
        word = plain_id(label).removesuffix(".")
        return word.casefold() if len(word) > 1 else word  # the letters a and A may be two classes

    @classmethod
    def of_labels(cls, found: FoundLabels) -> Self:
        names = cls.class_rows(found)
        try:
            return cls(sorted(names, key=float))
        except ValueError:
            return cls(sorted(names))

    def outcomes(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, None] == np.arange(self.n_outputs)).astype(np.float32)

    def outcome(self, labelled: WeightedLabels, output: int) -> np.ndarray:
        return labelled.labels == output

    def predictions(self, raw: np.ndarray) -> np.ndarray:
        return np.exp(log_softmax(raw))

    def unlinked(self, linked: np.ndarray) -> np.ndarray:
        return np.log(linked.clip(1e-300))

    def base_score(self, totals: np.ndarray) -> np.ndarray:
        return np.log((totals[..., 1:] + 0.5) / (totals[..., :1] + 0.5 * self.n_outputs))

    def row_losses(self, raw: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return -log_softmax(raw.astype(np.float64))[np.arange(len(raw)), labels.astype(np.intp)]

    def _metrics(self, raw: np.ndarray, labelled: WeightedLabels, weights: np.ndarray) -> dict[str, float]:
        from sklearn.metrics import f1_score

        classes, chosen = labelled.labels.astype(int), self.predictions(raw).argmax(axis=1)
        f1 = f1_score(classes, chosen, average="macro", sample_weight=weights, zero_division=0)
        return {"accuracy": float(np.average(classes == chosen, weights=weights)), "macro_f1": float(f1)}

    def calibration_pairs(self, raw: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest class's probability, and whether that class was right."""
        predicted = self.predictions(raw)
        return predicted.max(axis=1), predicted.argmax(axis=1) == labels

    def converted(self, own: Target, raw: np.ndarray) -> np.ndarray:
        padded = np.pad(log_softmax(raw), ((0, 0), (0, 1)), constant_values=UNKNOWN_CLASS)
        return padded[:, [own.classes.index(name) if name in own.classes else -1 for name in self.classes]]

    def renamed(self, classes: Sequence[str]) -> bool:
        """Some classes may come and go, but not most of them."""
        known = sum(self.class_number(name) is not None for name in classes)
        return 2 * known < min(len(classes), len(self.classes))
