"""The executor on Ray: maps are Ray tasks and gangs are Ray Train worker groups."""

import asyncio
import itertools
import logging
import os
import pickle
import secrets
import site
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from embedforest.errors import InputError
from embedforest.gang import Gang
from embedforest.reporting.progress import Report, progress
from embedforest.stages.executor import Executor, Job, Result, local_cores

REPORT_SECONDS = 0.5
# A Ray that we start stays on loopback and reports to nobody. Ray reads these as it is imported.
LOCAL_RAY = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.3",
}


class _Hub:
    """An actor through which a gang's workers gather small values, and tell the driver how they are doing."""

    def __init__(self, size: int) -> None:
        self.size, self.posted = size, dict[str, Any]()
        self.rounds: dict[int, tuple[dict[int, Any], asyncio.Event]] = {}

    async def gather(self, round_number: int, rank: int, value: Any) -> list[Any]:
        values, complete = self.rounds.setdefault(round_number, ({}, asyncio.Event()))
        values[rank] = value
        if len(values) == self.size:
            del self.rounds[round_number]
            complete.set()
        await complete.wait()
        return [values[each] for each in range(self.size)]

    async def post(self, key: str, value: Any) -> None:
        self.posted[key] = value

    async def read(self, key: str) -> Any:
        return self.posted.get(key)


def _run_worker(config: dict[str, Any]) -> None:
    import ray.train

    hub, context, rounds, reported = config["hub"], ray.train.get_context(), itertools.count(), [0.0]
    rank = context.get_world_rank()

    def report(*state: Any) -> None:
        if rank == 0 and time.monotonic() - reported[0] >= REPORT_SECONDS:
            reported[0] = time.monotonic()
            hub.post.remote("progress", state)

    def gather(value: Any) -> list[Any]:
        return ray.get(hub.gather.remote(next(rounds), rank, value))

    gang = Gang(rank, context.get_world_size(), ray.util.get_node_ip_address(), config["threads"], gather, report)
    try:
        result = pickle.loads(config["function"])(gang)
    except InputError as error:
        ray.get(hub.post.remote("refusal", str(error)))
        raise
    if rank == 0:
        ray.get(hub.post.remote("result", result))


class RayExecutor(Executor):
    def __init__(self, workers: int, on_cluster: bool) -> None:
        self.workers, self.on_cluster = workers, on_cluster

    def map(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """A bounded window of tasks is in flight, so results can't pile up on the driver."""
        import ray

        if len(jobs) == 1 and not self.on_cluster:
            yield function(jobs[0])
            return
        task: Any = ray.remote(lambda pickled, job: pickle.loads(pickled)(job))
        shared = ray.put(pickle.dumps(function))  # Ray's own arrays are read-only, which kernels would compile anew for
        window = 2 * max(self.workers, int(ray.cluster_resources().get("CPU", 1)))
        waiting = (task.remote(shared, job) for job in jobs)
        running = deque(itertools.islice(waiting, window))
        try:
            while running:
                result = ray.get(running.popleft())
                running.extend(itertools.islice(waiting, 1))
                yield result
        except ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, InputError) else error from None
        finally:
            for reference in running:
                ray.cancel(reference)

    def gang(
        self,
        function: Callable[[Gang], Result],
        workers: int,
        report: Report,
        *,
        torch: bool = False,
        gpu: bool = False,
    ) -> Result:
        if workers == 1 and not self.on_cluster:
            return super().gang(function, workers, report)
        import ray.train
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        trainer: Any = DataParallelTrainer
        if torch:
            from ray.train.torch import TorchTrainer as trainer  # type: ignore[no-redef]
        logging.getLogger("ray.train").setLevel(logging.ERROR)
        hub: Any = ray.remote(num_cpus=0)(_Hub).options(max_concurrency=10_000).remote(workers)
        threads = _cpus_a_worker(workers, gpu)
        # As bytes, so that Ray Train's controller and helper actors don't each import the training libraries.
        config = {"function": pickle.dumps(function), "hub": hub, "threads": threads}
        scaling = ray.train.ScalingConfig(
            num_workers=workers, use_gpu=gpu, resources_per_worker={"CPU": threads, **({"GPU": 1} if gpu else {})}
        )
        finished = threading.Event()

        def relay() -> None:
            while not finished.wait(REPORT_SECONDS):
                if state := ray.get(hub.read.remote("progress")):
                    report(*state)

        relaying = threading.Thread(target=relay, daemon=True)
        relaying.start()
        try:
            # Stages keep their own checkpoints, and Ray Train would resume any run whose name it had seen before.
            with tempfile.TemporaryDirectory() as scratch:
                run = ray.train.RunConfig(name=uuid.uuid4().hex, storage_path=scratch)
                trainer(_run_worker, train_loop_config=config, scaling_config=scaling, run_config=run).fit()
            return ray.get(hub.read.remote("result"))
        except ray.train.TrainingFailedError:
            if refusal := ray.get(hub.read.remote("refusal")):
                raise InputError(refusal) from None
            raise
        finally:
            finished.set()
            relaying.join()
            ray.kill(hub)


def _cpus_a_worker(workers: int, gpu: bool) -> int:
    """The most CPUs that every worker can have on the cluster's present nodes."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def places(cpus: int) -> float:
        return sum(min(node.get("CPU", 0) // cpus, node.get("GPU", 0) if gpu else workers) for node in nodes)

    return next(cpus for cpus in itertools.count(1) if places(cpus + 1) < workers)


@contextmanager
def connect(workers: int, gpus: int, on_cluster: bool) -> Iterator[RayExecutor]:
    """Join the cluster, or start a private Ray on this machine with a CPU slot for every worker."""
    local = LOCAL_RAY | {"RAY_AUTH_TOKEN": secrets.token_hex(32), "PYTHONUSERBASE": site.getuserbase()}
    with mock.patch.dict(os.environ, {} if on_cluster else local), tempfile.TemporaryDirectory() as home:
        import ray

        ours = not ray.is_initialized()
        quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if not on_cluster:
                # A head probes three clouds' metadata addresses unless it finds this file in its home. Workers get
                # the real home back, for their credentials.
                Path(home, "ray_bootstrap_config.yaml").write_text("{}")
                quiet["runtime_env"] = {"env_vars": {"HOME": str(Path.home())}}
                with progress("start Ray"), mock.patch.dict(os.environ, HOME=home):
                    ray.init("local", num_cpus=max(workers, local_cores()), include_dashboard=False, **quiet)
            elif ours:
                ray.init(**quiet)
            for resource, wanted in (("CPU", workers), ("GPU", gpus)):
                if wanted > (present := ray.cluster_resources().get(resource, 0)):
                    raise InputError(
                        f"The pipeline needs {wanted} {resource}s, one a worker, but Ray has {present:.0f}. "
                        "Lower network.workers or forest.workers, or add nodes."
                    )
            yield RayExecutor(workers, on_cluster)
        finally:
            if ours:
                ray.shutdown()
