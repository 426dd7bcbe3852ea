"""Boosting with early stopping on the validation loss over all workers, whichever library grows the trees."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import numpy as np

from embedforest.errors import InputError
from embedforest.gang import Gang
from embedforest.tasks.metrics import Truth, training_losses
from embedforest.tasks.target import Target, group_numbers, within_groups
from embedforest.trees import Forest

MIN_GAIN = 1e-4  # patience is renewed only when the loss has fallen by this share


class CodePart(NamedTuple):
    rows: int
    read: Callable[[], np.ndarray]  # uint8 (rows, columns)


@dataclass(frozen=True)
class CodeRows:
    """One worker's rows. Their codes are read a part at a time, so only the trainer's binned copy is ever whole."""

    parts: Sequence[CodePart]
    truth: Truth
    offset: np.ndarray  # float32 (rows, outputs): the score that boosting starts from

    def __len__(self) -> int:
        return len(self.offset)


@dataclass(frozen=True)
class ForestJob:
    name: str
    engine: str
    target: Target
    train: CodeRows
    valid: CodeRows
    levels: np.ndarray  # how many codes each column takes
    params: Mapping[str, Any]  # the user's, in the engine's own words
    rounds: int
    patience: int
    seed: int
    has_fields: bool = True  # whether any column comes from texts or IDs


class Shape(NamedTuple):
    """The default settings that both engines share."""

    leaves: int
    learning_rate: float
    column_share: float
    l2: float
    random_cuts: bool  # try one random threshold a column; only LightGBM can


class Booster(Protocol):
    def add_round(self) -> np.ndarray:
        """Grow one more round, and return raw scores for this worker's validation rows."""

    def n_rounds(self) -> int: ...

    def forest(self, rounds: int) -> Forest:
        """The first rounds' trees, without the offset."""


def default_shape(rows: int, columns: int, has_fields: bool) -> Shape:
    """More rows get larger trees and longer steps. On few rows, counting features are too noisy for exact cuts."""
    return Shape(
        leaves=int(np.clip(math.sqrt(rows) / 8, 4, 255)),
        learning_rate=float(np.clip(0.06 * (rows / 50_000) ** 0.3, 0.04, 0.15)),
        column_share=float(np.clip(24 / columns, 0.15, 0.5)),
        l2=20.0,
        random_cuts=has_fields and rows < 100_000,
    )


def ranking_objective(truth: Truth) -> Callable[[np.ndarray, Any], tuple[np.ndarray, np.ndarray]]:
    """Gradients and curvatures of the pairwise squared error, in the form that both libraries call."""
    group = group_numbers(truth.groups)
    return lambda raw, _: (within_groups(raw.ravel() - truth.labels, group) * truth.weights, truth.weights)


def refuse_reserved(engine: str, given: Mapping[str, Any], reserved: Sequence[str]) -> None:
    if clash := sorted(set(given) & set(reserved)):
        raise InputError(
            f"forest.{engine} sets {', '.join(clash)}, which embedforest manages. Remove it; the number of rounds "
            "is forest.rounds and early stopping is forest.patience."
        )


def engine_module(engine: str) -> Any:
    """Each has `check_params(params)` and the context manager `booster(job, shape, gang)`."""
    return import_module(f"embedforest.forests.{engine}_engine")


def fit_forest(job: ForestJob, gang: Gang) -> tuple[Forest, list[float]]:
    """The forest at its best round, which may be round 0, and the validation loss at each round."""
    shard_rows = gang.gather(len(job.train))
    if not min(shard_rows):
        raise InputError(f"The forest has {sum(shard_rows)} rows, too few for {gang.size} workers. Use fewer workers.")
    rows = sum(shard_rows)

    def global_loss(raw: np.ndarray) -> float:
        total, weight = gang.sum(*(part.sum() for part in training_losses(job.target, raw, job.valid.truth)))
        return float(total / max(weight, 1e-300))

    curve, best_rounds, renewed = [global_loss(job.valid.offset)], 0, 0
    shape = default_shape(rows, len(job.levels), job.has_fields)
    engine: AbstractContextManager[Booster] = engine_module(job.engine).booster(job, shape, gang)
    with engine as booster:
        while len(curve) <= (last := min(renewed + job.patience, job.rounds)):
            loss = global_loss(booster.add_round())
            if not math.isfinite(loss):
                break
            if loss < min(curve):
                best_rounds = booster.n_rounds()
            if loss < curve[renewed] * (1 - MIN_GAIN):
                renewed = len(curve)
            gang.report(job.name, len(curve) * rows, last * rows)
            gang.point(job.name, len(curve), loss)
            curve.append(loss)
        forest = booster.forest(max(best_rounds, 1))
    forest = forest if best_rounds else forest.head(0)
    digest = hashlib.sha256(forest.nodes.threshold.tobytes() + forest.nodes.value.tobytes()).hexdigest()
    if len(set(gang.gather(digest))) > 1:
        raise RuntimeError(f"The {job.engine} workers grew different trees, so they did not train together.")
    return forest, curve
