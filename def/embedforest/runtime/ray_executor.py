"""The executor on Ray: a map runs as Ray tasks, and a worker group runs on Ray Train."""

import itertools
import logging
import os
import pickle
import secrets
import site
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from embedforest.errors import InputError, RunError
from embedforest.runtime.environment import environment
from embedforest.runtime.executor import Executor, Job, NodeKind, Result, in_order
from embedforest.runtime.limits import local_cores
from embedforest.runtime.progress import Progress, say, showing_progress
from embedforest.runtime.worker_group import OnPoint, WorkerGroup

# A Ray that we start stays on loopback and reports to nobody. Ray reads these as it is imported.
LOCAL_RAY = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program starves workers that wait for each other
}
# Stages recover by themselves and log to MLflow, so Ray needs fewer helper processes and messages.
LEAN_RAY = {
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a thread that outlives the run would start a Ray of its own
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.3",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}
# Workers learn from the driver where the object store is, unless their node sets it. Credentials never travel.
STORE_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")
AUTOSCALING_MINUTES = 15  # how long a worker group waits for an autoscaler's nodes
LAUNCHER_FILE = "ray_bootstrap_config.yaml"  # where `ray up` leaves the cluster's settings, in the head's home
PROBE_SECONDS = 120


def _with_store(variables: dict[str, str], function: Callable[[Any], Result], argument: Any) -> Result:
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    return function(argument)


def _for_workers(function: Callable[[Any], Result]) -> Callable[[Any], Result]:
    return partial(_with_store, {name: os.environ[name] for name in STORE_VARIABLES if name in os.environ}, function)


def _run_task(pickled: bytes, job: Any) -> Any:
    return pickle.loads(pickled)(job)


@contextmanager
def _explaining() -> Iterator[None]:
    import ray

    from embedforest.runtime.ray_worker_group import explained

    try:
        yield
    except ray.exceptions.RayTaskError as error:
        raise explained(error.cause) from error
    except ray.exceptions.RayError as error:
        raise explained(error) from error


def _nodes() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _autoscaler_limits() -> dict[str, int]:
    import ray

    return ray._private.state.state.get_max_resources_from_cluster_config() or {}


def wait_for_launched_nodes() -> None:
    """`ray up` returns before its workers join, and the first nodes to do so would size the whole job."""
    if not (file := Path.home() / LAUNCHER_FILE).exists():
        return
    groups = (yaml.safe_load(file.read_text()) or {}).get("available_node_types", {}).values()
    wanted = 1 + sum(group.get("min_workers", 0) for group in groups)
    deadline, said = time.monotonic() + 60 * AUTOSCALING_MINUTES, 0
    while (joined := len(_nodes())) < wanted and time.monotonic() < deadline:
        if joined != said:
            say(f"Waiting up to {AUTOSCALING_MINUTES} minutes for the cluster: {joined} of {wanted} nodes have joined.")
        said = joined
        time.sleep(1)


def require_resources(cpus: int, gpus: int) -> None:
    for resource, wanted in (("CPU", cpus), ("GPU", gpus)):
        if wanted > (present := sum(node.get(resource, 0) for node in _nodes())):
            most = max(present, _autoscaler_limits().get(resource, 0))
            if wanted > most:
                raise InputError(
                    f"The pipeline needs {wanted} {resource}s, one per worker, but Ray has {most:.0f}. Add nodes, or "
                    "lower network.workers or forest.workers, and run again."
                )


def _places(node: dict[str, float], cpus: int, gpu: bool) -> float:
    return min(node.get("CPU", 0) // cpus, node.get("GPU", 0) if gpu else float("inf"))


def _cpus_a_worker(nodes: list[dict[str, float]], workers: int, gpu: bool) -> int:
    """The most CPUs that every worker can have on these nodes."""
    return next(cpus for cpus in itertools.count(1) if sum(_places(node, cpus + 1, gpu) for node in nodes) < workers)


class RayExecutor(Executor):
    def __init__(self, workers: int, on_cluster: bool) -> None:
        self.workers, self.on_cluster = workers, on_cluster

    @property
    def parallel_jobs(self) -> int:
        return max(self.workers, int(sum(node.get("CPU", 0) for node in _nodes())))

    def memory_each(self, workers: int) -> float:
        nodes = _nodes()
        cpus = _cpus_a_worker(nodes, workers, False)
        shares = [node["memory"] / min(places, workers) for node in nodes if (places := _places(node, cpus, False))]
        return min(shares) if self.on_cluster and shares else super().memory_each(workers)

    def map(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Ray runs a job again when its worker or node dies, or its storage fails."""
        import ray

        if len(jobs) == 1 and not self.on_cluster:
            yield function(jobs[0])
            return
        task: Any = ray.remote(_run_task).options(retry_exceptions=[OSError])
        # Ray's own arrays are read-only, which kernels would compile anew for.
        shared, running = ray.put(pickle.dumps(_for_workers(function))), set[Any]()

        def start(job: Job) -> Any:
            running.add(reference := task.remote(shared, job))
            return reference

        def wait(reference: Any) -> Result:
            while not ray.wait([reference], timeout=10)[0]:
                require_resources(1, 0)
            running.remove(reference)
            return ray.get(reference)

        try:
            with _explaining():
                yield from in_order(map(start, jobs), 2 * self.parallel_jobs, wait)
        finally:
            for reference in running if ray.is_initialized() else ():
                ray.cancel(reference, force=True)

    def on_each_kind_of_node(self, function: Callable[[NodeKind], Result], with_gpu: bool) -> dict[NodeKind, Result]:
        """A node that is lost meanwhile, or whose GPUs other jobs hold, is left out."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        alive = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        nodes = {NodeKind(node["Resources"]["CPU"], node["Resources"].get("GPU", 0)): node["NodeID"] for node in alive}
        task: Any = ray.remote(_run_task)
        pickled, running, results = pickle.dumps(_for_workers(function)), {}, {}
        for kind, node in nodes.items():
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            options = {"num_cpus": 0, "num_gpus": int(with_gpu and kind.gpus > 0), "scheduling_strategy": there}
            running[task.options(**options).remote(pickled, kind)] = kind
        done, waiting = ray.wait(list(running), num_returns=len(running), timeout=PROBE_SECONDS)
        for reference in waiting:
            ray.cancel(reference, force=True)
        for reference in done:
            with _explaining(), suppress(ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError):
                results[running[reference]] = ray.get(reference)
        return results

    def worker_group(
        self,
        function: Callable[[WorkerGroup], Result],
        workers: int,
        progress: Progress,
        *,
        on_point: OnPoint = WorkerGroup.point,
        torch: bool = False,
        gpu: bool = False,
    ) -> Result:
        if workers == 1 and not self.on_cluster:
            return super().worker_group(function, workers, progress, on_point=on_point, torch=torch)
        from embedforest.runtime.ray_worker_group import run_worker_group

        require_resources(workers, workers * gpu)
        resources: dict[str, float] = {"CPU": _cpus_a_worker(_nodes(), workers, gpu), **({"GPU": 1} if gpu else {})}
        start_attempts = AUTOSCALING_MINUTES if _autoscaler_limits() else 1  # each waits a minute
        with _explaining():
            return run_worker_group(
                _for_workers(function), workers, resources, progress, on_point, torch, start_attempts
            )


@contextmanager
def connect(workers: int, gpus: int, on_cluster: bool) -> Iterator[RayExecutor]:
    """Join the cluster, or start a private Ray on this machine with a CPU slot for every worker."""
    local = LOCAL_RAY | {"RAY_AUTH_TOKEN": secrets.token_hex(32), "PYTHONUSERBASE": site.getuserbase()}
    with environment(**LEAN_RAY | ({} if on_cluster else local)), tempfile.TemporaryDirectory() as home:
        import ray

        ours = not ray.is_initialized()
        quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if not on_cluster:
                # A head probes three clouds' metadata addresses unless it finds this file in its home. Workers get
                # the real home back, for their credentials.
                Path(home, LAUNCHER_FILE).write_text("{}")
                quiet["runtime_env"] = {"env_vars": {"HOME": str(Path.home())}}
                with showing_progress("start Ray"), environment(HOME=home):
                    ray.init("local", num_cpus=max(workers, local_cores()), include_dashboard=False, **quiet)
            elif ours:
                try:
                    ray.init(**quiet)
                except ConnectionError as error:
                    raise RunError(f"The Ray cluster in RAY_ADDRESS can't be reached ({error})") from None
            if on_cluster:
                wait_for_launched_nodes()
            require_resources(workers, gpus)
            yield RayExecutor(workers, on_cluster)
        finally:
            if ours:
                ray.shutdown()
