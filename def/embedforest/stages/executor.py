"""The one seam to Ray. A stage maps a function over jobs, or runs it as a gang; here both are plain calls."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from embedforest.gang import Gang
from embedforest.reporting.progress import Report

# OpenMP threads spin while they wait, which makes training a hundred times slower when another program wants a core.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")

Job = TypeVar("Job")
Result = TypeVar("Result")


def local_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Executor:
    workers = 1

    def map(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Results in the jobs' order."""
        return map(function, jobs)

    def gang(
        self,
        function: Callable[[Gang], Result],
        workers: int,
        report: Report,
        *,
        torch: bool = False,
        gpu: bool = False,
    ) -> Result:
        """Rank 0's result. With `torch`, the workers share a process group."""
        return function(Gang(threads=local_cores(), report=report))


@contextmanager
def open_executor(workers: int, gpus: int = 0) -> Iterator[Executor]:
    """Ray when there are several workers or a cluster; otherwise this process, without importing Ray."""
    on_cluster = "RAY_ADDRESS" in os.environ or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    if workers == 1 and not on_cluster:
        yield Executor()
        return
    from embedforest.stages.ray_executor import connect

    with connect(workers, gpus, on_cluster) as executor:
        yield executor
