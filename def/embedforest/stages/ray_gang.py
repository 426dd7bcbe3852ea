"""A gang as a Ray Train worker group, with an actor through which its workers talk to each other and the driver."""

import asyncio
import errno
import itertools
import logging
import os
import pickle
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from embedforest import storage
from embedforest.errors import InputError, RunError
from embedforest.gang import Gang, OnPoint
from embedforest.reporting.progress import Report

REPORT_SECONDS = 0.5
GRACE_SECONDS = 20.0  # for Ray Train to give back a group's CPUs


class _Hub:
    def __init__(self, size: int) -> None:
        self.size, self.events = size, asyncio.Queue[tuple[Any, ...]]()
        self.rounds: dict[int, tuple[dict[int, Any], asyncio.Future[Any]]] = {}

    async def gather(self, round_number: int, rank: int, value: Any, summed: bool) -> Any:
        values, result = self.rounds.setdefault(round_number, ({}, asyncio.Future()))
        values[rank] = value
        if len(values) == self.size:
            del self.rounds[round_number]
            ordered = [values[each] for each in range(self.size)]
            result.set_result(sum(ordered) if summed else ordered)
        return await result

    async def post(self, *event: Any) -> None:
        self.events.put_nowait(event)

    async def next_event(self) -> tuple[Any, ...]:
        return await self.events.get()

    async def lifetime(self) -> None:
        await asyncio.Event().wait()


def explained(error: BaseException) -> BaseException:
    """A worker's error as the driver raises it. What a failed peer makes a library raise can't be told from a bug."""
    if isinstance(error, InputError | RunError | PermissionError) or getattr(error, "errno", 0) == errno.ENOSPC:
        return error
    cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    return RunError(f"A worker {'could not use storage' if storage.is_failure(error) else 'failed'} ({cause})")


def _run_worker(config: dict[str, Any]) -> None:
    import ray.train

    hub, context, rounds, reported = config["hub"], ray.train.get_context(), itertools.count(), [0.0]
    rank = context.get_world_rank()

    def end_with_hub() -> None:
        """A worker that waits for a lost peer inside LightGBM or NCCL can't be interrupted."""
        with suppress(ray.exceptions.RayError):
            ray.get(hub.lifetime.remote())
        os._exit(1)

    def report(*state: Any) -> None:
        if rank == 0 and time.monotonic() - reported[0] >= REPORT_SECONDS:
            reported[0] = time.monotonic()
            hub.post.remote("report", *state)

    def point(*values: Any) -> None:
        if rank == 0:
            hub.post.remote("point", *values)

    def gather(value: Any, summed: bool = False) -> Any:
        return ray.get(hub.gather.remote(next(rounds), rank, value, summed))

    def all_reduce(array: Any) -> Any:
        return gather(array, summed=True).copy()  # Ray's own arrays are read-only

    threading.Thread(target=end_with_hub, daemon=True).start()
    size, host = context.get_world_size(), ray.util.get_node_ip_address()
    try:
        function = pickle.loads(config["function"])
        report("workers started", 0, 1)  # so that rates leave the start-up out
        result = function(Gang(rank, size, host, config["threads"], gather, report, point, all_reduce))
    except Exception as error:
        logging.getLogger(__name__).exception("Worker %d failed", rank)
        ray.get(hub.post.remote("error", explained(error)))
        raise
    if rank == 0:
        ray.get(hub.post.remote("result", result))


def run_gang(
    function: Callable[[Gang], Any],
    workers: int,
    resources: dict[str, float],
    report: Report,
    on_point: OnPoint,
    torch: bool,
    start_attempts: int,
) -> Any:
    """One attempt, which ends at the first error of any worker."""
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    trainer: Any = DataParallelTrainer
    if torch:
        from ray.train.torch import TorchTrainer as trainer  # type: ignore[no-redef]
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    hub: Any = ray.remote(num_cpus=0)(_Hub).options(max_concurrency=10_000).remote(workers)
    # As bytes, so that Ray Train's controller and helper actors don't each import the training libraries.
    config = {"function": pickle.dumps(function), "hub": hub, "threads": int(resources["CPU"])}
    scaling = ray.train.ScalingConfig(num_workers=workers, use_gpu="GPU" in resources, resources_per_worker=resources)
    failures: Any = ray.train.FailureConfig(controller_failure_limit=start_attempts - 1)  # type: ignore[call-arg]

    def fit() -> None:
        """In a thread, since in the main one Ray Train takes Ctrl-C over and exits with status 0."""
        try:
            # Stages keep their own checkpoints, and Ray Train would resume any run whose name it had seen before.
            with tempfile.TemporaryDirectory() as scratch:
                run = ray.train.RunConfig(name=uuid.uuid4().hex, storage_path=scratch, failure_config=failures)
                trainer(_run_worker, train_loop_config=config, scaling_config=scaling, run_config=run).fit()
        except Exception as error:
            lost = RunError("A worker died or never started: its node may be lost or out of memory")
            if not ended.is_set():
                hub.post.remote("error", lost if isinstance(error, ray.train.TrainingFailedError) else explained(error))

    ended, fitting = threading.Event(), threading.Thread(target=fit, daemon=True)
    fitting.start()
    try:
        while (event := ray.get(hub.next_event.remote()))[0] != "result":
            if event[0] == "error":
                raise event[1]
            (report if event[0] == "report" else on_point)(*event[1:])
        fitting.join(GRACE_SECONDS)
        return event[1]
    finally:
        ended.set()
        ray.kill(hub)
        fitting.join(GRACE_SECONDS)
