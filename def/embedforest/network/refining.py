"""The third step's training: soften a two-step model, train it in phases, and anneal it back into hard trees.

A phase is short and starts near a minimum, so its rates fall evenly to zero. It is judged by the served kernels on
validation rows, and leaves the model at its best check, or where it started.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from embedforest import spec
from embedforest.model.model import Model
from embedforest.network.batches import Batcher, Examples
from embedforest.network.fuzzy_model import FuzzyModel
from embedforest.network.loop import ROWS_A_THREAD, STEPS_A_CHECK, batch_size, torch_checkpoint
from embedforest.network.optimiser import Stepper
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.trees.fuzzy import FuzzyForest
from embedforest.trees.fuzzy.forest import MAX_PARAMETER

START_WIDTHS = (0.8, 0.4, 0.2, 0.1)  # in units of each split's scale
SOFTENING_COST = 5e-4  # the start is the widest that adds at most this share to the loss, or else the narrowest
LEARNING_RATE, EMBEDDING_RATE = 0.001, 0.1
START_SQUARES = 3.0  # Adagrad's sum: as if a trained table row had been seen before, so that its first step is short
CHECKS = 6  # a phase has at least so many, if it has the steps
ANNEALED_SHARPNESS, ANNEALING_EPOCHS, ANNEALING_RATE = 8.0, 0.25, 0.3  # the last two are shares of a phase's own


class Phase(NamedTuple):
    train: Sequence[Callable[[], Examples]]  # this worker's rows, a part at a time
    global_rows: int
    embeddings: bool  # whether they learn, with the head; the forest always does
    annealing: bool = False


@dataclass(frozen=True)
class RefineJob:
    name: str
    settings: spec.Refine
    start: Model
    counts: np.ndarray  # `bin_frequencies` of the stacking vector, equal on all workers
    phases: Sequence[Phase]
    loss: Callable[[Model], float]  # on all workers' validation rows; all must call it
    mean_weight: float
    gpu: bool
    seed: int
    checkpoint: str


class Refined(NamedTuple):
    """A model is None unless it beats the start on validation rows."""

    fuzzy: Model | None
    hardened: Model | None
    curve: list[float]  # the start's loss, then the softened model's, then each check's


def _hardened(model: Model) -> Model:
    assert isinstance(model.forest, FuzzyForest)
    return model.with_forest(model.forest.hardened())


def _without_bags(read: Callable[[], Examples]) -> Examples:
    """For a model that serves no embeddings, and so has no table rows for grams."""
    encoded, labelled = read()
    return Examples(
        encoded._replace(tokens=encoded.tokens._replace(spans=encoded.tokens.spans[:, :0].copy())), labelled
    )


class _Refiner:
    """`state` is the checkpoint: the losses of each phase, and the weights that were best with soft and hard splits."""

    def __init__(self, job: RefineJob, worker_group: WorkerGroup) -> None:
        self.job, self.worker_group = job, worker_group
        self.model = FuzzyModel(job.start, job.counts, worker_group.threads, job.gpu).to("cuda" if job.gpu else "cpu")
        self.checkpoint = torch_checkpoint(job.checkpoint, worker_group, self.model.table.device)
        self.state = self.checkpoint.load() or {}
        if self.state:
            return
        start = job.loss(job.start)
        for width in START_WIDTHS:
            self.model.sharpness.fill_(1 / width)
            if (softened := job.loss(self.model.served())) <= start * (1 + SOFTENING_COST):
                break
        self.state = {"start": [start, softened], "checks": [], "fuzzy": self._kept(softened), "stepper": None}

    def _kept(self, loss: float) -> dict[str, Any]:
        return {"loss": loss, "weights": copy.deepcopy(self.model.state_dict())}

    def best(self, kind: str) -> Model:
        self.model.load_state_dict(self.state[kind]["weights"])
        return self.model.served()

    def _check(self, kind: str) -> float:
        """Weights that have diverged count as a bad check."""
        bad, weights = 10 * self.state["start"][0], (self.model.table, self.model.forest_parameters())
        if not all((each.abs() < MAX_PARAMETER).all() for each in (*weights, *self.model.parameters())):
            return bad
        served = self.model.served()
        loss = self.job.loss(served if kind == "fuzzy" else _hardened(served))
        if not math.isfinite(loss):
            return bad
        if kind not in self.state or loss < self.state[kind]["loss"]:
            self.state[kind] = self._kept(loss)
        return loss

    def _stepper(self, phase: Phase) -> Stepper:
        job, rate = self.job, self.job.settings.rate * (ANNEALING_RATE if phase.annealing else 1)
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(phase.embeddings or name == "moves")
        rates = {"learning_rate": LEARNING_RATE * rate, "embedding_rate": EMBEDDING_RATE * rate * phase.embeddings}
        settings = spec.Network().model_copy(update=rates)
        stepper = Stepper(self.model, settings, job.start.target, self.worker_group.size, job.mean_weight)
        stepper.squares.fill_(START_SQUARES)
        return stepper

    def train(self, number: int, phase: Phase) -> None:
        job, worker_group, state, settings = self.job, self.worker_group, self.state, self.job.settings
        if number < len(state["checks"]) - 1:
            return
        self.model.load_state_dict(state["fuzzy"]["weights"])
        stepper, sharpness = self._stepper(phase), float(self.model.sharpness)
        kind = "hardened" if phase.annealing else "fuzzy"
        if number < len(state["checks"]):
            stepper.load_state_dict(state["stepper"])
        else:
            state["checks"].append([])
            if phase.annealing:
                self._check(kind)
        global_batch = settings.batch_size or 2 * batch_size(phase.global_rows)
        torch.set_num_threads(min(worker_group.threads, max(global_batch // worker_group.size // ROWS_A_THREAD, 1)))
        epochs = settings.epochs * (ANNEALING_EPOCHS if phase.annealing else 1)
        n_steps, losses = math.ceil(epochs * phase.global_rows / global_batch), state["checks"][number]
        steps = min(math.ceil(n_steps / (CHECKS // 2 if phase.annealing else CHECKS)), STEPS_A_CHECK[1])
        batcher = Batcher(self.model.reading, whole_groups=job.start.target.by_group)
        readers = [partial(_without_bags, read) if job.start.embedding is None else read for read in phase.train]
        seed = [job.seed, worker_group.rank, number, len(losses)]
        batches = batcher.endless(readers, max(global_batch // worker_group.size, 1), seed)

        def reach(step: int) -> None:
            stepper.rate = 1 - step / n_steps
            if phase.annealing:
                self.model.sharpness.fill_(sharpness * ANNEALED_SHARPNESS ** (step / n_steps))

        while (done := len(losses) * steps) < n_steps and _checks_since_best(losses) < settings.patience:
            reach(done)
            for step, _ in enumerate(stepper.steps(islice(batches, min(steps, n_steps - done))), done + 1):
                reach(step)
                worker_group.progress(f"{job.name}, phase {number + 1}", step * global_batch, n_steps * global_batch)
            losses.append(self._check(kind))
            worker_group.point(job.name, len(self.curve()) - 1, losses[-1])
            self.checkpoint.save(lambda: state | {"stepper": stepper.state_dict()})

    def curve(self) -> list[float]:
        return self.state["start"] + [loss for losses in self.state["checks"] for loss in losses]


def _checks_since_best(losses: list[float]) -> int:
    return len(losses) - 1 - int(np.argmin(losses)) if losses else 0


def refine(job: RefineJob, worker_group: WorkerGroup) -> Refined:
    refiner = _Refiner(job, worker_group)
    state, start = refiner.state, refiner.state["start"][0]
    for step, loss in enumerate(state["start"]):
        worker_group.point(job.name, step, loss)
    for number, phase in enumerate(job.phases):
        refiner.train(number, phase)
    if not state["fuzzy"]["loss"] < start:
        return Refined(None, None, refiner.curve())
    hardened = None
    if job.settings.harden:
        helped = min(range(len(job.phases)), key=lambda number: min(state["checks"][number]))
        refiner.train(len(job.phases), job.phases[helped]._replace(annealing=True))
        hardened = _hardened(refiner.best("hardened")) if state["hardened"]["loss"] < start else None
    return Refined(refiner.best("fuzzy"), hardened, refiner.curve())
