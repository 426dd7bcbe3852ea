"""Boosting with early stopping on the validation loss over all workers, whichever library grows the trees."""

import hashlib
import math
from abc import abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from embedforest import storage
from embedforest.errors import InputError
from embedforest.forests.trainer import BinnedRows, Fitted, ForestJob, Trainer
from embedforest.runtime.checkpoint import Checkpoint
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.tasks.levels import StoppingLoss
from embedforest.trees import Forest

MIN_GAIN = 1e-4  # patience is renewed only when the loss has fallen by this share


class Shape(NamedTuple):
    """The default settings that the boosting libraries share."""

    leaves: int
    learning_rate: float
    column_share: float
    l2: float
    random_thresholds: bool  # try one random threshold in each column; only LightGBM can


class Booster(Protocol):
    def add_round(self) -> np.ndarray:
        """Grow one more round, and return raw scores for this worker's validation rows."""

    def n_rounds(self) -> int:
        """The trees so far for each output."""

    def forest(self, rounds: int) -> Forest:
        """The first rounds' trees, without the offset."""


def default_shape(rows: int, columns: int, has_fields: bool) -> Shape:
    """More rows get larger trees and longer steps. On few rows, counts are too noisy for exact thresholds."""
    return Shape(
        leaves=int(np.clip(math.sqrt(rows) / 8, 4, 255)),
        learning_rate=float(np.clip(0.06 * (rows / 50_000) ** 0.3, 0.04, 0.15)),
        column_share=float(np.clip(24 / columns, 0.15, 0.5)),
        l2=20.0,
        random_thresholds=has_fields and rows < 100_000,
    )


@dataclass
class _State:
    """What a checkpoint holds."""

    forest: Forest  # every round so far
    curve: list[float]
    best_rounds: int = 0
    renewed: int = 0  # the round from which patience counts

    def save(self, url: str) -> None:
        storage.write_arrays(
            url, self.forest.to_arrays() | {"curve": self.curve, "at": [self.best_rounds, self.renewed]}
        )

    @classmethod
    def load(cls, url: str) -> "_State":
        arrays = storage.read_arrays(url)
        curve, at = arrays.pop("curve").tolist(), arrays.pop("at").tolist()
        return cls(Forest.from_arrays(arrays), curve, *at)


def _after(forest: Forest, rows: BinnedRows) -> BinnedRows:
    """The rows, with the forest's scores in their offset."""
    scores = [rows.offset[:0], *(forest.predict_binned(part.read()).astype(np.float32) for part in rows.parts)]
    return replace(rows, offset=rows.offset + np.concatenate(scores))


class BoostingTrainer(Trainer):
    boosts = True

    @abstractmethod
    def booster(self, job: ForestJob, shape: Shape, worker_group: WorkerGroup) -> AbstractContextManager[Booster]:
        """The library, ready to grow its first round."""

    def fit(self, job: ForestJob, worker_group: WorkerGroup) -> Fitted:
        return _boost(self, job, worker_group)


def _boost(trainer: BoostingTrainer, job: ForestJob, worker_group: WorkerGroup) -> Fitted:
    """The forest at its best round, which may be round 0, and the validation loss at each round.

    After a checkpoint, a new booster goes on from the scores of the trees in it, so every library resumes alike.
    """
    shard_rows = worker_group.gather(len(job.train))
    if not min(shard_rows):
        raise InputError(
            f"The forest has {sum(shard_rows)} rows, too few for {worker_group.size} workers. Use fewer workers."
        )
    rows, n_outputs = sum(shard_rows), job.target.n_outputs
    global_loss = StoppingLoss(job.target, job.valid.labelled, worker_group.sum, job.level_free)

    def joined(*forests: Forest) -> Forest:
        return Forest.combine([(forest, 1.0, 0) for forest in forests], len(job.bin_counts), np.zeros(n_outputs))

    checkpoint = Checkpoint(job.checkpoint, worker_group, _State.load, lambda url, state: state.save(url))
    if state := checkpoint.load():
        train, valid = _after(state.forest, job.train), _after(state.forest, job.valid)
        job = replace(job, train=train, valid=valid, seed=job.seed ^ len(state.curve))
    else:
        state = _State(joined(), [global_loss(job.valid.offset)])
    earlier, curve = state.forest, state.curve
    shape = default_shape(rows, len(job.bin_counts), job.has_fields)
    with trainer.booster(job, shape, worker_group) as booster:

        def so_far() -> Forest:
            return joined(earlier, booster.forest(booster.n_rounds())) if booster.n_rounds() else earlier

        while len(curve) <= (last := min(state.renewed + job.patience, job.rounds)):
            loss = global_loss(booster.add_round())
            if not math.isfinite(loss):
                break
            if loss < min(curve):
                state.best_rounds = earlier.n_trees // n_outputs + booster.n_rounds()
            if loss < curve[state.renewed] * (1 - MIN_GAIN):
                state.renewed = len(curve)
            curve.append(loss)
            checkpoint.save(lambda: replace(state, forest=so_far()))
            worker_group.point(job.name, len(curve) - 1, loss)
            worker_group.progress(job.name, (len(curve) - 1) * rows, last * rows)
        more = state.best_rounds - earlier.n_trees // n_outputs
        forest = joined(earlier, booster.forest(more)) if more > 0 else earlier.head(state.best_rounds * n_outputs)
    digest = hashlib.sha256(forest.nodes.threshold.tobytes() + forest.nodes.value.tobytes()).hexdigest()
    if len(set(worker_group.gather(digest))) > 1:
        raise RuntimeError(f"The {job.engine} workers grew different trees, so they did not train together.")
    return Fitted(forest, curve)
