"""A run's steps: each is measured, spread over the workers, and tried again after a failure that may pass."""

import errno
import math
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial

import pyarrow as pa
from threadpoolctl import ThreadpoolController

from embedforest import storage
from embedforest.errors import InputError, RunError
from embedforest.runtime.executor import Executor, Job, Result
from embedforest.runtime.limits import local_cores
from embedforest.runtime.lock import Lock
from embedforest.runtime.memory import with_peak
from embedforest.runtime.progress import Progress, say, showing_progress
from embedforest.runtime.worker_group import OnPoint, WorkerGroup
from embedforest.spec import Pipeline

ATTEMPTS, FORGET_SECONDS = 4, 600.0  # see `_Failures`


@lru_cache(maxsize=4)
def read_arrays_once(url: str, _stage_id: str) -> storage.Arrays:
    """A worker runs many jobs of one step, which all read the same arrays."""
    return storage.read_arrays(url)


@lru_cache(maxsize=1)
def _begin_step(_step_id: str) -> None:
    """Drop what this process read for the step before."""
    read_arrays_once.cache_clear()


def _run_job(step_id: str, function: Callable[[Job], Result], job: Job) -> tuple[Result, int]:
    _begin_step(step_id)
    return with_peak(partial(function, job))


def _run_in_worker_group(function: Callable[[WorkerGroup], Result], worker_group: WorkerGroup) -> tuple[Result, int]:
    result, peak = with_peak(partial(function, worker_group))
    return result, max(worker_group.gather(peak))


@dataclass
class _Failures:
    """A step gives up at `ATTEMPTS` failures. One is forgotten when it is old and the step has since got further.

    So a long step outlives any number of lost nodes, but one that always fails at the same point stops.
    """

    times: list[float] = field(default_factory=list)
    furthest: dict[str, float] = field(default_factory=dict)  # the most rows done in any attempt, by part of the step
    advanced_at: float = -math.inf

    def watch(self, progress: Progress, part: str, done: float, total: float) -> None:
        if done > self.furthest.get(part, 0):
            self.furthest[part], self.advanced_at = done, time.monotonic()
        progress(part, done, total)

    def add(self) -> int:
        """Count a failure, and return how many are remembered."""
        now = time.monotonic()
        self.times = [at for at in self.times if at >= self.advanced_at or now - at < FORGET_SECONDS] + [now]
        return len(self.times)


@dataclass
class Run:
    pipeline: Pipeline
    out: str
    executor: Executor
    lock: Lock = field(default_factory=Lock)
    on_point: OnPoint = lambda curve, step, loss: None  # on the driver; a resumed step may repeat points
    seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, dict[str, int]] = field(default_factory=dict)  # each step's `driver` and largest `worker`
    rows_used: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)  # each stage's `Output.rows_used`
    _step_id: str = ""
    _worker_peak: int = 0

    def step(self, name: str, work: Callable[[Progress], Result]) -> Result:
        """Do `work` and measure it. It is called again after a worker or remote storage has failed."""
        started, failures = time.monotonic(), _Failures()
        self._step_id, self._worker_peak = uuid.uuid4().hex, 0
        _begin_step(self._step_id)
        while True:
            self.lock.confirm()
            try:
                with showing_progress(name) as progress:
                    result, peak = with_peak(partial(work, partial(failures.watch, progress)))
                break
            except Exception as error:
                count = failures.add()
                if count == ATTEMPTS or not self._may_pass(error):
                    raise
                say(f"{name}: {str(error).rstrip('.')}. Trying again.")
                time.sleep(self.executor.pause_seconds * count)
        self.lock.confirm()
        self.seconds[name] = time.monotonic() - started
        self.peak_bytes[name] = {"driver": peak, "worker": self._worker_peak}
        return result

    def _may_pass(self, error: Exception) -> bool:
        if isinstance(error, InputError | PermissionError) or getattr(error, "errno", None) == errno.ENOSPC:
            return False
        return isinstance(error, RunError) or (not storage.is_local(self.out) and storage.is_failure(error))

    def map(
        self, step: str, function: Callable[[Job], Result], jobs: Sequence[Job], rows: Sequence[int], progress: Progress
    ) -> Iterator[Result]:
        """The executor's map, reporting each job's `rows` as it ends."""
        done, total = 0, sum(rows)
        results = self.executor.map(partial(_run_job, self._step_id, function), jobs)
        for (result, peak), size in zip(results, rows, strict=True):
            done, self._worker_peak = done + size, max(self._worker_peak, peak)
            progress(step, done, total)
            yield result

    def worker_group(
        self,
        function: Callable[[WorkerGroup], Result],
        workers: int,
        progress: Progress,
        torch: bool = False,
        gpu: bool = False,
    ) -> Result:
        """The executor's worker group, with its memory measured and its learning curves passed on."""
        result, peak = self.executor.worker_group(
            partial(_run_in_worker_group, function), workers, progress, on_point=self.on_point, torch=torch, gpu=gpu
        )
        self._worker_peak = max(self._worker_peak, peak)
        return result


@contextmanager
def _threads_within(cores: int) -> Iterator[None]:
    """Arrow, OpenMP and BLAS size their pools by the host, and a container's quota then throttles every thread."""
    pools, arrow_threads = ThreadpoolController(), pa.cpu_count()
    limits = {pool["prefix"]: min(pool["num_threads"], cores) for pool in pools.info()}
    pa.set_cpu_count(min(arrow_threads, cores))
    try:
        with pools.limit(limits=limits):
            yield
    finally:
        pa.set_cpu_count(arrow_threads)


@contextmanager
def open_executor(workers: int, gpus: int = 0) -> Iterator[Executor]:
    """Ray when there are several workers or a cluster; otherwise this process, without importing Ray."""
    on_cluster = "RAY_ADDRESS" in os.environ or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    with _threads_within(local_cores()):
        if workers == 1 and not on_cluster:
            yield Executor()
            return
        from embedforest.runtime.ray_executor import connect

        with connect(workers, gpus, on_cluster) as executor:
            yield executor
