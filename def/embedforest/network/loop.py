"""Training Deep Crossing: checks on validation rows, a learning-rate cut on each plateau, early stopping."""

import copy
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from embedforest import spec, storage
from embedforest.features.embedding import Embedding
from embedforest.features.featuriser import Featuriser
from embedforest.network.batches import Batcher, Examples
from embedforest.network.deep_crossing import DeepCrossing
from embedforest.network.optimiser import Stepper
from embedforest.runtime.checkpoint import Checkpoint
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.tasks.target import Target

PLATEAU_CUT = 0.3
MIN_GAIN = 2e-4  # a check that improves the loss by a smaller share is a plateau
STEPS_A_CHECK = (40, 2_000)  # otherwise, `check_epochs`
ROWS_A_THREAD = 1_024  # with fewer rows of a batch each, threads spend longer waiting than working


@dataclass(frozen=True)
class NetworkJob:
    name: str
    settings: spec.Network
    target: Target
    layout: Embedding
    featuriser: Featuriser
    stop_on_head: bool  # the forest builds on the head, so that is the score to stop on for its embeddings
    train: Sequence[Callable[[], Examples]]  # this worker's rows, a part at a time
    valid: Sequence[Callable[[], Examples]]
    global_rows: int
    mean_weight: float
    seed: int
    checkpoint: str
    check_epochs: float = 0.5


def batch_size(rows: int) -> int:
    """Rows in each step, over all workers: 256 at 50,000 rows, growing with the square root up to 8,192."""
    return 1 << min(max(round(math.log2(max(rows, 1)) / 2), 6), 13)


def torch_checkpoint(url: str, worker_group: WorkerGroup, device: torch.device) -> Checkpoint[dict[str, Any]]:
    def read(url: str) -> Any:
        with storage.reading(url) as file:
            return torch.load(io.BytesIO(file.read()), device, weights_only=True)

    def write(url: str, state: dict[str, Any]) -> None:
        with storage.writing(url) as file:
            torch.save(state, file)

    return Checkpoint(url, worker_group, read, write)


def fit_network(job: NetworkJob, worker_group: WorkerGroup) -> tuple[DeepCrossing, list[float]]:
    torch.manual_seed(job.seed)
    model = DeepCrossing(job.settings, job.layout, job.featuriser)
    return model, fit_model(model, job, worker_group)


def fit_model(model: DeepCrossing, job: NetworkJob, worker_group: WorkerGroup) -> list[float]:
    """Leaves the model at its best check. Returns the validation loss at each check, starting before the first step."""
    settings = job.settings
    model.to("cuda" if settings.gpu else "cpu")
    stepper = Stepper(model, settings, job.target, worker_group.size, job.mean_weight)
    batcher = Batcher(job.layout, whole_groups=job.target.by_group)
    global_batch = settings.batch_size or batch_size(job.global_rows)
    torch.set_num_threads(min(worker_group.threads, max(global_batch // worker_group.size // ROWS_A_THREAD, 1)))
    steps = min(max(int(job.global_rows // global_batch * job.check_epochs), STEPS_A_CHECK[0]), STEPS_A_CHECK[1])
    most_steps = settings.epochs * job.global_rows / global_batch
    steps, max_checks = min(steps, max(math.ceil(most_steps), STEPS_A_CHECK[0])), max(round(most_steps / steps), 1)

    def validation_loss() -> float:
        losses, weight = torch.zeros((), dtype=torch.float64, device=model.table.device), 0.0
        with torch.no_grad():
            for batch in (batch for read in job.valid for batch in batcher.once(read(), 4_096)):
                losses += stepper.losses(batch)[0][-job.stop_on_head]
                weight += float(batch.weights.sum())
        return worker_group.mean(float(losses), weight)

    checkpoint = torch_checkpoint(job.checkpoint, worker_group, model.table.device)
    if state := checkpoint.load() or {}:
        stepper.load_state_dict(copy.deepcopy(state["best"]))
    else:
        state = {"best": copy.deepcopy(stepper.state_dict()), "curve": [validation_loss()], "plateaus": 0}
    curve = state["curve"]
    batches = batcher.endless(
        job.train, max(global_batch // worker_group.size, 1), [job.seed, worker_group.rank, len(curve)]
    )
    while len(curve) <= max_checks and state["plateaus"] < settings.patience:
        stepper.rate = PLATEAU_CUT ** state["plateaus"]
        # The end isn't known, so time left counts to the earliest check that could be the last.
        last_check = min(len(curve) - 1 + settings.patience - state["plateaus"], max_checks)
        for step, _ in enumerate(stepper.steps(islice(batches, steps)), (len(curve) - 1) * steps + 1):
            worker_group.progress(job.name, step * global_batch, last_check * steps * global_batch)
        loss, best = validation_loss(), min(curve)
        curve.append(loss if math.isfinite(loss) else 10 * best)
        worker_group.point(job.name, len(curve) - 1, curve[-1])
        state["plateaus"] += not loss < best * (1 - MIN_GAIN)
        if loss < best:
            state["best"] = copy.deepcopy(stepper.state_dict())
        else:
            stepper.load_state_dict(copy.deepcopy(state["best"]))
        checkpoint.save(lambda: state)
    return curve
