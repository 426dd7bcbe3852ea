"""The probability of one of two classes."""

import math
import re
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from embedforest.errors import InputError
from embedforest.features import linear
from embedforest.tables.spellings import plain_id
from embedforest.tasks.calibration import CALIBRATION_BINS
from embedforest.tasks.classification import Classification
from embedforest.tasks.metrics import entropy
from embedforest.tasks.target import FoundLabels, Target, WeightedLabels

FALSE_POSITIVE_RATE = 0.01
MAX_ODDS_RATIO = 4.0  # between two trainings' positive rates
_SPELLINGS = {"true": "1", "t": "1", "yes": "1", "y": "1", "false": "0", "f": "0", "no": "0", "n": "0"}
_DENIAL = re.compile(r"(no|not|non|never|\w+n['\u2019]?t)[\W_]|.*[\W_]not[\W_]")
_DENYING_PREFIXES = ("no", "not", "non", "un", "in", "im", "ir", "il", "dis", "mis")
_NEGATIVE_WORDS = re.compile(r"neg(ative)?|none|absent|off|irrelevant|legit(imate)?|genuine|benign|ham")


def _denies(word: str, other: str) -> bool:
    """Whether a label says that nothing happened, as "no click" does, or "irrelevant" does beside "relevant"."""
    stem = re.sub(r"^is[\W_]", "", other)[:4]
    prefixed = any(re.match(rf"{prefix}[\W_]?{re.escape(stem)}", word) for prefix in _DENYING_PREFIXES)
    return prefixed or bool(_NEGATIVE_WORDS.fullmatch(word) or _DENIAL.match(word))


class Binary(Classification):
    task, link, has_positive_class = "binary", linear.LOGISTIC, True
    objectives: ClassVar = {"lightgbm": "binary", "xgboost": "binary:logistic"}
    missing_words = (*Classification.missing_words, "na", "n/a", "?")

    @staticmethod
    def meaning(label: str) -> str:
        word = plain_id(label).removesuffix(".").casefold()
        return _SPELLINGS.get(word, word)

    @classmethod
    def of_labels(cls, found: FoundLabels) -> Self:
        """Of two numbers, the larger is positive. Of two words, one that denies the other is negative; if neither
        does, the rarer is positive.
        """
        rows, positive = cls.class_rows(found), found.positive
        if len(rows) > 2:
            raise InputError(
                f"Label column {found.column!r} has {len(rows)} different values, but task is binary. Set task: "
                "multiclass or regression, or data.impressions if it counts clicks."
            )
        counts = {cls.meaning(label): count for label, count in rows.items()}
        if positive is None:
            try:
                positive = max(counts, key=float)
            except ValueError:
                others = dict(zip(counts, reversed(counts), strict=True))
                positive = min(counts, key=lambda word: (_denies(word, others[word]), counts[word], word))
        if cls.meaning(positive) not in counts:
            raise InputError(f"data.positive is {positive!r}, which is not a value of label column {found.column!r}.")
        return cls(sorted(rows, key=lambda label: cls.meaning(label) == cls.meaning(positive)))

    def prior_rows(self, mean_outcome: float) -> float:
        """Enough for about one row of the rarer class. It is rounded, so that a single label doesn't move it."""
        return 2.0 ** -round(np.log2(min(mean_outcome, 1 - mean_outcome)))

    def without_effect(self, labelled: WeightedLabels, effects: np.ndarray, base: float) -> WeightedLabels:
        """Weighing positives against negatives by exp(-effect) moves the odds by just that.

        Of all such weights, these lose no information about a row with the usual rate.
        """
        usual, shown = (
            self.predictions(np.array([[base]])),
            self.predictions(base + effects[:, None].astype(np.float64)),
        )
        positives, negatives = labelled.labels * (1 - shown) / (1 - usual), (1 - labelled.labels) * shown / usual
        labels, weights = positives / (positives + negatives), labelled.weights * (positives + negatives)
        return WeightedLabels(labels.astype(np.float32), weights.astype(np.float32), labelled.groups)

    def predictions(self, raw: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(np.minimum(-raw[:, 0], 700 if raw.itemsize == 8 else 80)))

    def prediction(self, raw: np.ndarray) -> float:
        return 1 / (1 + math.exp(min(-raw.item(), 700)))

    def unlinked(self, linked: np.ndarray) -> np.ndarray:
        return np.log(linked.clip(1e-300) / (1 - linked).clip(1e-16))

    def base_score(self, totals: np.ndarray) -> np.ndarray:
        weight, positives = totals[..., :1], totals[..., 1:]
        return np.log((positives + 0.5) / (np.maximum(weight - positives, 0) + 0.5))

    def row_losses(self, raw: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
        scores = raw[:, 0].astype(np.float64)
        return np.logaddexp(0, scores) - labels * scores

    def row_curvatures(self, raw: np.ndarray, weights: np.ndarray) -> np.ndarray:
        predicted = self.predictions(raw)
        return weights * predicted * (1 - predicted)

    def _metrics(self, raw: np.ndarray, labelled: WeightedLabels, weights: np.ndarray) -> dict[str, float]:
        from sklearn import metrics

        predicted, labels = self.predictions(raw), labelled.labels
        rate = float(np.average(labels, weights=weights))
        order = np.argsort(predicted, kind="stable")
        bins = np.empty(len(order), np.intp)
        bins[order] = CALIBRATION_BINS * (np.cumsum(weights[order]) - weights[order]) / weights.sum()
        found = {
            "label_rate": rate,
            "mean_prediction": float(np.average(predicted, weights=weights)),
            "calibration_error": float(np.abs(np.bincount(bins, (predicted - labels) * weights)).sum() / weights.sum()),
        }
        if not 0 < rate < 1:
            return found
        # A row of clicks among impressions counts as one positive and one negative row.
        outcome, scores = np.repeat([1, 0], len(labels)), np.tile(predicted, 2)
        mass = np.concatenate([labels * weights, (1 - labels) * weights])
        outcome, scores, mass = outcome[mass > 0], scores[mass > 0], mass[mass > 0]
        false_rate, recall, _ = metrics.roc_curve(outcome, scores, sample_weight=mass, drop_intermediate=False)
        return found | {
            "auc": float(metrics.auc(false_rate, recall)),
            "average_precision": float(metrics.average_precision_score(outcome, scores, sample_weight=mass)),
            "recall_at_1pct_fpr": float(recall[false_rate <= FALSE_POSITIVE_RATE].max()),
            "normalised_entropy": self.loss(raw, labelled) / float(entropy(rate)),
        }

    def calibration_unit(self, mean_outcome: float, rows: int) -> float:
        """The rarer class's rate."""
        return max(min(mean_outcome, 1 - mean_outcome), 1 / rows)

    def renamed(self, classes: Sequence[str]) -> bool:
        return None in map(self.class_number, classes)

    def same_meaning(self, new: Target) -> bool:
        return self.task == new.task and self.class_number(new.classes[1]) == 1

    def label_shift(self, base: float, new: Target, new_base: float) -> str | None:
        rate, new_rate = self.predictions(np.array([[base], [new_base]]))
        shifted = abs(new_base - base) > np.log(MAX_ODDS_RATIO)
        return f"is positive in {new_rate:.2%} of rows, against {rate:.2%}" if shifted else None
