"""What the binary and multiclass tasks share: class names, in whatever spelling."""

from abc import abstractmethod
from collections import Counter
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.tables.columns import as_names
from embedforest.tasks.target import FoundLabels, Target

MAX_CLASSES = 256


class Classification(Target):
    loss_name, classifies = "log loss", True
    missing_words: ClassVar[tuple[str, ...]] = ("", "nan", "null", "#n/a", "<na>")

    @staticmethod
    @abstractmethod
    def meaning(label: str) -> str:
        """One spelling for a label's forms, such as 1 and 1.0, or "Fraud" and "fraud."."""

    @classmethod
    def read_labels(cls, labels: pa.ChunkedArray, column: str) -> tuple[Any, np.ndarray]:
        words = as_names(labels, column)
        missing = pc.is_in(pc.ascii_lower(words), pa.array(cls.missing_words, words.type))
        return words, ~missing.to_numpy(zero_copy_only=False)

    @classmethod
    def class_rows(cls, found: FoundLabels) -> Counter[str]:
        """Each class's rows, under its commonest spelling."""
        if len(found.counts) > MAX_CLASSES:
            raise InputError(
                f"Label column {found.column!r} has more than {MAX_CLASSES} different values, the limit for classes. "
                "For a number, set task: regression."
            )
        spelling, rows = dict[str, str](), Counter[str]()
        for label in sorted(found.counts, key=lambda label: (-found.counts[label], label)):
            rows[spelling.setdefault(cls.meaning(label), label)] += found.counts[label]
        if len(rows) < 2:
            raise InputError(f"Label column {found.column!r} has only one class, so there is nothing to learn.")
        return rows

    def class_number(self, label: str) -> int | None:
        """In any spelling, such as "yes" for 1."""
        return next((k for k, name in enumerate(self.classes) if self.meaning(name) == self.meaning(label)), None)

    def encode(self, labels: pa.ChunkedArray) -> np.ndarray:
        if pa.types.is_floating(labels.type):  # clicks as a share of impressions
            return super().encode(labels)
        numbers, distinct = {self.meaning(label): k for k, label in enumerate(self.classes)}, labels.unique()
        encoded = np.array([numbers[self.meaning(label)] for label in distinct.to_pylist()], np.float32)
        return encoded[pc.index_in(labels, distinct).to_numpy()]

    def row_gradients(self, raw: np.ndarray, labels: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights[:, None] * (self.predictions(raw).reshape(raw.shape) - self.outcomes(labels))
