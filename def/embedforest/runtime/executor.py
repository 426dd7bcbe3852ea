"""Mapping a function over jobs, or running it as a worker group, in this process. `RayExecutor` does both on Ray."""

import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from embedforest.runtime.isolated import in_own_process
from embedforest.runtime.limits import local_cores, local_memory
from embedforest.runtime.progress import Progress
from embedforest.runtime.worker_group import OnPoint, WorkerGroup

# OpenMP threads spin while they wait, which makes training a hundred times slower when another program wants a core.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")

Job = TypeVar("Job")
Result = TypeVar("Result")
Handle = TypeVar("Handle")
MAX_THREADS = 4  # each holds a shard
# torch and LightGBM bring two OpenMP runtimes that crash together: https://github.com/microsoft/LightGBM/issues/6595
ISOLATE_TORCH = sys.platform == "darwin"


def in_order(started: Iterator[Handle], window: int, wait: Callable[[Handle], Result]) -> Iterator[Result]:
    """Results of jobs that start as they are drawn. At most `window` are in flight, so results can't pile up."""
    running = deque(itertools.islice(started, window))
    while running:
        result = wait(running.popleft())
        running.extend(itertools.islice(started, 1))
        yield result


class NodeKind(NamedTuple):
    cpus: float
    gpus: float


class Executor:
    pause_seconds = 5.0  # before a failed step is tried again
    on_cluster = False

    @property
    def parallel_jobs(self) -> int:
        """How many jobs of a map run at once."""
        return min(local_cores(), MAX_THREADS)

    def memory_each(self, workers: int) -> float:
        """The bytes that each of so many workers can count on."""
        return local_memory() / workers

    def map(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Results in the jobs' order. Arrow and the kernels release the GIL, so threads run side by side."""
        if min(self.parallel_jobs, len(jobs)) <= 1:
            yield from map(function, jobs)
            return
        with ThreadPoolExecutor(self.parallel_jobs) as pool:
            yield from in_order(
                (pool.submit(function, job) for job in jobs), self.parallel_jobs, lambda job: job.result()
            )

    def on_each_kind_of_node(self, function: Callable[[NodeKind], Result], with_gpu: bool) -> dict[NodeKind, Result]:
        """One call on one node of each kind that runs work. `with_gpu` lets it see a GPU where there is one."""
        kind = NodeKind(local_cores(), 0)
        return {kind: function(kind)}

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
        """Rank 0's result. With `torch`, the workers share a process group."""
        worker_group = WorkerGroup(threads=local_cores(), progress=progress, point=on_point)
        return in_own_process(function, worker_group) if torch and ISOLATE_TORCH else function(worker_group)
