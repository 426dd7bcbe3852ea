"""A worker group on Ray Train, with an actor through which the workers talk to each other and to the driver."""

import asyncio
import errno
import itertools
import logging
import os
import pickle
import re
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil

from embedforest import storage
from embedforest.errors import InputError, RunError
from embedforest.runtime.progress import Progress
from embedforest.runtime.worker_group import OnPoint, WorkerGroup

PROGRESS_SECONDS = 0.5
GRACE_SECONDS = 20.0  # for Ray Train to give back a group's CPUs
TORCH_WAIT = timedelta(minutes=30)  # for another worker
MAX_CAUSE_LENGTH = 500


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
    return RunError(f"A worker {'could not use storage' if storage.is_failure(error) else 'failed'} ({_cause(error)})")


def _cause(error: BaseException) -> str:
    """One line. Ray passes a remote error on as a traceback, in which the last exception is the one that counts."""
    text = re.sub(r"\x1b\[[\d;]*m", "", f"{type(error).__name__}: {error}").strip()
    remote = re.findall(r"^[\w.()]*(?:Error|Exception)\)?: .+", text.partition("\n")[2], re.MULTILINE)
    return remote[-1] if remote else " ".join(text.split())[:MAX_CAUSE_LENGTH]


def group_failure(error: BaseException) -> RunError:
    """Why Ray Train gave a worker group up, when no worker survived to report an error."""
    import ray

    failures = getattr(error, "worker_failures", {}).values()
    inner = getattr(error, "controller_failure", next(iter(failures), error))
    inner = getattr(inner, "health_check_failure", inner)
    if isinstance(inner, ray.exceptions.RayActorError):
        return RunError(f"A worker died: its node may be lost or out of memory ({_cause(inner)})")
    return RunError(f"The workers {'stopped' if failures else 'could not start'} ({_cause(inner)})")


def _join_process_group(worker_group: WorkerGroup) -> None:
    """Gloo, on this node's address. By default torch's store listens on every interface, and Gloo on whichever one
    the host's name resolves to: https://github.com/ray-project/ray/issues/37461
    """
    from torch import distributed

    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == worker_group.host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    port, descriptor = None, None
    if worker_group.rank == 0:
        listener = socket.create_server(
            (worker_group.host, 0), family=socket.AF_INET6 if ":" in worker_group.host else socket.AF_INET
        )
        port, descriptor = listener.getsockname()[1], listener.detach()
    host, port = worker_group.gather((worker_group.host, port))[0]
    # In torch 2.6 only the store without libuv takes a socket.
    store = distributed.TCPStore(
        host, port, worker_group.size, worker_group.rank == 0, TORCH_WAIT, master_listen_fd=descriptor, use_libuv=False
    )
    distributed.init_process_group(
        "gloo", store=store, rank=worker_group.rank, world_size=worker_group.size, timeout=TORCH_WAIT
    )


def _run_worker(config: dict[str, Any]) -> None:
    import ray.train

    hub, context, rounds, reported = config["hub"], ray.train.get_context(), itertools.count(), [0.0]
    rank = context.get_world_rank()

    def end_with_hub() -> None:
        """A worker that waits for a lost peer inside LightGBM or NCCL can't be interrupted."""
        with suppress(ray.exceptions.RayError):
            ray.get(hub.lifetime.remote())
        os._exit(1)

    def progress(*state: Any) -> None:
        if rank == 0 and time.monotonic() - reported[0] >= PROGRESS_SECONDS:
            reported[0] = time.monotonic()
            hub.post.remote("progress", *state)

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
        worker_group = WorkerGroup(rank, size, host, config["threads"], gather, progress, point, all_reduce)
        if config["gloo"]:
            _join_process_group(worker_group)
        progress("workers started", 0, 1)  # so that rates leave the start-up out
        result = function(worker_group)
    except Exception as error:
        logging.getLogger(__name__).exception("Worker %d failed", rank)
        ray.get(hub.post.remote("error", explained(error)))
        raise
    if rank == 0:
        ray.get(hub.post.remote("result", result))


def run_worker_group(
    function: Callable[[WorkerGroup], Any],
    workers: int,
    resources: dict[str, float],
    progress: Progress,
    on_point: OnPoint,
    torch: bool,
    start_attempts: int,
) -> Any:
    """One attempt, which ends at the first error of any worker."""
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    trainer: Any = DataParallelTrainer
    gpu = "GPU" in resources
    if torch and gpu:
        from ray.train.torch import TorchTrainer as trainer  # type: ignore[no-redef]
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    hub: Any = ray.remote(num_cpus=0)(_Hub).options(max_concurrency=10_000).remote(workers)
    # As bytes, so that Ray Train's controller and helper actors don't each import the training libraries.
    config = {"function": pickle.dumps(function), "hub": hub, "threads": int(resources["CPU"])}
    config["gloo"] = torch and not gpu and workers > 1
    scaling = ray.train.ScalingConfig(num_workers=workers, use_gpu=gpu, resources_per_worker=resources)
    failures: Any = ray.train.FailureConfig(controller_failure_limit=start_attempts - 1)  # type: ignore[call-arg]

    def fit() -> None:
        """In a thread, since in the main one Ray Train takes Ctrl-C over and exits with status 0."""
        try:
            # Stages keep their own checkpoints, and Ray Train would resume any run whose name it had seen before.
            with tempfile.TemporaryDirectory() as scratch:
                run = ray.train.RunConfig(name=uuid.uuid4().hex, storage_path=scratch, failure_config=failures)
                trainer(_run_worker, train_loop_config=config, scaling_config=scaling, run_config=run).fit()
        except Exception as error:
            explain = group_failure if isinstance(error, ray.train.TrainingFailedError) else explained
            if not ended.is_set():
                hub.post.remote("error", explain(error))

    ended, fitting = threading.Event(), threading.Thread(target=fit, daemon=True)
    fitting.start()
    try:
        while (event := ray.get(hub.next_event.remote()))[0] != "result":
            if event[0] == "error":
                raise event[1]
            (progress if event[0] == "progress" else on_point)(*event[1:])
        fitting.join(GRACE_SECONDS)
        return event[1]
    finally:
        ended.set()
        ray.kill(hub)
        fitting.join(GRACE_SECONDS)
