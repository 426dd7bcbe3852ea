"""What a model predicts. Each task is a subclass of `Target`, which owns its labels, loss, link and metrics.

Raw scores are (rows, outputs). Encoded labels are float32: a probability, a class number, or a standardised number.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from embedforest.errors import InputError

Objective = Callable[[np.ndarray, Any], tuple[np.ndarray, np.ndarray]]  # gradients and curvatures, from raw scores


class WeightedLabels(NamedTuple):
    """Encoded labels, with each group's rows next to each other. Without a group column each row is a group."""

    labels: np.ndarray
    weights: np.ndarray
    groups: np.ndarray

    def take(self, which: np.ndarray | slice) -> "WeightedLabels":
        return WeightedLabels(*(column[which] for column in self))


class FoundLabels(NamedTuple):
    """What reading the log found in its label column."""

    column: str
    counts: Counter[str]  # each class name's rows
    extremes: Sequence[float] = ()  # includes the lowest and the highest, of labels that are numbers
    positive: str | None = None  # data.positive


@dataclass(frozen=True)
class Target(ABC):
    """The methods' defaults suit a task with one output."""

    classes: list[str] = field(default_factory=list)  # for binary: the negative, then the positive
    centre: float = 0.0
    scale: float = 1.0
    lowest: float | None = None  # regression's predictions stay within these, in the label's units
    highest: float | None = None

    task: ClassVar[str]  # its name in the pipeline file
    loss_name: ClassVar[str]
    link: ClassVar[int]  # as the linear score's kernels number it
    objectives: ClassVar[dict[str, str]]  # what each boosting library calls the loss
    classifies: ClassVar[bool] = False  # labels are class names, not numbers
    has_positive_class: ClassVar[bool] = False
    output_per_class: ClassVar[bool] = False
    by_group: ClassVar[bool] = False  # scores only order a group's rows, so groups stay whole and nothing is calibrated

    def to_json(self) -> dict[str, Any]:
        """As `target` in model.json. `registry.target_from_json` reads it."""
        return {"task": self.task, **asdict(self)}

    # Labels

    @classmethod
    @abstractmethod
    def of_labels(cls, found: FoundLabels) -> Self:
        """Numbers are not standardised yet, since that takes the training split."""

    @classmethod
    @abstractmethod
    def read_labels(cls, labels: pa.ChunkedArray, column: str) -> tuple[Any, np.ndarray]:
        """A user's column as class names or as numbers, and which rows have a label."""

    def encode(self, labels: pa.ChunkedArray) -> np.ndarray:
        return ((labels.to_numpy() - self.centre) / self.scale).astype(np.float32)

    def outcomes(self, labels: np.ndarray) -> np.ndarray:
        """Encoded labels as (rows, outputs), whose mean a model should predict."""
        return labels[:, None]

    def outcome(self, labelled: WeightedLabels, output: int) -> np.ndarray:
        """What trees that are averaged, not boosted, learn for one output."""
        return labelled.labels

    def prior_rows(self, mean_outcome: float) -> float:
        """How many rows the overall rate counts as, in a counting feature."""
        return 2.0

    def without_effect(self, labelled: WeightedLabels, effects: np.ndarray, base: float) -> WeightedLabels:
        """Rows whose best raw score is lower by `effects`, for a task with one output. `base` is the usual score."""
        return labelled._replace(labels=(labelled.labels - effects).astype(np.float32))

    # Link

    @property
    def n_outputs(self) -> int:
        return len(self.classes) if self.output_per_class else 1

    @property
    def has_level(self) -> bool:
        """Whether adding one constant to all raw scores changes the loss."""
        return not (self.output_per_class or self.by_group)

    @abstractmethod
    def predictions(self, raw: np.ndarray) -> np.ndarray: ...

    def prediction(self, raw: np.ndarray) -> float | np.ndarray:
        """`predictions` for a single row. A task overrides it to spare the cost of array arithmetic on one number."""
        return self.predictions(raw)[0]

    def unlinked(self, linked: np.ndarray) -> np.ndarray:
        """Raw scores, from a library's predictions of the encoded labels."""
        return linked

    def bounded(self, raw: np.ndarray) -> np.ndarray:
        """Raw scores that stand for the predictions as they are served."""
        return raw

    @abstractmethod
    def base_score(self, totals: np.ndarray) -> np.ndarray:
        """The best constant raw score, from sums (..., 1 + outputs) of the weight and the weighted outcomes."""

    # Loss and metrics

    @abstractmethod
    def row_losses(self, raw: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """The training loss."""

    @abstractmethod
    def row_gradients(self, raw: np.ndarray, labels: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The derivative of `weights @ row_losses` by each raw score."""

    def row_curvatures(self, raw: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The second derivative, or a bound on it, for a task with one output."""
        return 2 * weights

    def own_objective(self, labelled: WeightedLabels) -> Objective | None:
        """For a loss that the boosting libraries lack."""
        return None

    def training_losses(self, raw: np.ndarray, labelled: WeightedLabels) -> tuple[np.ndarray, np.ndarray]:
        """Each group's weighted training loss and its weight. Early stopping and blending minimise this."""
        group = group_numbers(labelled.groups)
        losses = self.row_losses(raw, labelled.labels, labelled.groups) * self.scale**2
        return np.bincount(group, losses * labelled.weights), np.bincount(group, labelled.weights)

    def group_losses(self, raw: np.ndarray, labelled: WeightedLabels) -> tuple[np.ndarray, np.ndarray]:
        """The same for the reported loss, which is that of the served predictions."""
        return self.training_losses(self.bounded(raw), labelled)

    def loss(self, raw: np.ndarray, labelled: WeightedLabels) -> float:
        losses, weights = self.group_losses(raw, labelled)
        return float(losses.sum() / max(weights.sum(), 1e-300))

    def metrics(self, raw: np.ndarray, labelled: WeightedLabels) -> dict[str, float]:
        """The task's usual metrics. Those that the rows leave undefined, such as AUC with one class, are left out."""
        return self._metrics(raw, labelled, labelled.weights.astype(np.float64)) if labelled.weights.any() else {}

    @abstractmethod
    def _metrics(self, raw: np.ndarray, labelled: WeightedLabels, weights: np.ndarray) -> dict[str, float]:
        """It imports scikit-learn itself, if at all: that takes a second, and neither workers nor scoring need it."""

    def calibration_pairs(self, raw: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's prediction and its outcome, whose means agree in a calibrated model."""
        return self.predictions(raw), labels * self.scale + self.centre

    def calibration_unit(self, mean_outcome: float, rows: int) -> float:
        """What a gap between prediction and outcome is measured in."""
        return self.scale

    # Comparing two trainings

    def converted(self, own: "Target", raw: np.ndarray) -> np.ndarray:
        """Raw scores for `own`, as scores for this target: each training scales labels and lists classes anew."""
        return (raw * own.scale + own.centre - self.centre) / self.scale

    def renamed(self, classes: Sequence[str]) -> bool:
        """Whether a later log's classes have other names than these."""
        return False

    def same_meaning(self, new: "Target") -> bool:
        """Whether callers could take the predictions for `new` for these."""
        return self.task == new.task and not self.renamed(new.classes)

    def label_shift(self, base: float, new: "Target", new_base: float) -> str | None:
        """How the labels of `new` differ too much from these, if they do. The bases are the best constant scores."""
        return None


def refuse_rows(wrong: np.ndarray, column: str, cause: str) -> None:
    if wrong.any():
        raise InputError(
            f"Column {column!r} {cause} ({wrong.sum():,} of {len(wrong):,} rows read). Correct or drop them."
        )


def group_numbers(groups: np.ndarray) -> np.ndarray:
    """0, 1, 2... for each run of equal values."""
    return np.cumsum(groups != np.concatenate([groups[:1], groups[:-1]]))
