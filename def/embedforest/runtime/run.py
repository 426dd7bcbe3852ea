"""A run's folder: how stages commit to it, and resume after a failure."""

import errno
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from embedforest import storage
from embedforest.errors import InputError, RunError
from embedforest.runtime.checkpoint import Checkpoint
from embedforest.runtime.executor import Executor, Job, Result
from embedforest.runtime.lock import Lock
from embedforest.runtime.memory import with_peak
from embedforest.runtime.progress import Progress, say, showing_progress
from embedforest.runtime.worker_group import OnPoint, WorkerGroup
from embedforest.spec import Pipeline
from embedforest.tracking.lineage import code_version, digest

Manifest = dict[str, Any]
ATTEMPTS, FORGET_SECONDS = 4, 600.0  # see `_Failures`
UNFINISHED = "unfinished.json"  # in a stage's scratch folder from its start, which shows `clean` that it is ours
_reading = threading.Lock()


@dataclass(frozen=True)
class Stage:
    """A finished stage. The manifest names files relative to the folder, so a run can be moved."""

    folder: str
    manifest: Manifest

    def url(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def arrays(self, name: str) -> storage.Arrays:
        with _reading:
            return _read_once(self.url(f"{name}.npz"), self.manifest["id"])


@lru_cache(maxsize=4)
def _read_once(url: str, _stage_id: str) -> storage.Arrays:
    """A worker runs many jobs of one step."""
    return storage.read_arrays(url)


forget_arrays = _read_once.cache_clear


@lru_cache(maxsize=1)
def _begin_step(_step_id: str) -> None:
    """Drop what this process read for the step before."""
    _read_once.cache_clear()


def _run_job(step_id: str, function: Callable[[Job], Result], job: Job) -> tuple[Result, int]:
    _begin_step(step_id)
    return with_peak(partial(function, job))


def _run_in_worker_group(function: Callable[[WorkerGroup], Result], worker_group: WorkerGroup) -> tuple[Result, int]:
    result, peak = with_peak(partial(function, worker_group))
    return result, max(worker_group.gather(peak))


def scratch(folder: str, name: str) -> str:
    """A place for a stage's checkpoints and spills. It outlives failures, and goes when the stage commits."""
    return f"{folder}/scratch/{name}"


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

    def stage(self, name: str, inputs: list[Any], work: Callable[[str, Progress], Manifest]) -> Stage:
        """Do `work` in a folder keyed by this code and the stages and settings in `inputs`, unless it is finished.

        The manifest is written last, and readers follow it, so files left by a failed attempt are never read. It gets
        a new id each time, so a stage that is done again outdates those after it.
        """
        keyed = [each.manifest["id"] if isinstance(each, Stage) else each for each in inputs]
        folder = f"{self.out}/work/{name}-{digest([code_version(), keyed])}"

        def start(progress: Progress) -> Manifest:
            storage.write_json(scratch(folder, UNFINISHED), {})
            return work(folder, progress)

        if storage.exists(f"{folder}/manifest.json"):
            say(f"{name}: reused from an earlier run")
        else:
            manifest = self.step(name, start)
            manifest |= {"id": self._step_id, "seconds": self.seconds[name], "peak_bytes": self.peak_bytes[name]}
            storage.write_json(f"{folder}/manifest.json", manifest)
            storage.remove(scratch(folder, ""))
        stage = Stage(folder, storage.read_json(f"{folder}/manifest.json"))
        self.seconds[name], self.peak_bytes[name] = stage.manifest["seconds"], stage.manifest["peak_bytes"]
        return stage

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

    def resumable_map(
        self,
        step: str,
        function: Callable[[Job], Any],
        jobs: Sequence[Job],
        rows: Sequence[int],
        progress: Progress,
        folder: str,
    ) -> list[Any]:
        """`map` for jobs that write files and return JSON. A later attempt skips those that were checkpointed."""
        checkpoint = Checkpoint[list[Any]](scratch(folder, f"{step}.json"))
        results = checkpoint.load() or []
        if results:
            say(f"{step}: resuming after job {len(results)} of {len(jobs)}")
        skipped = sum(rows[: len(results)])

        def progress_of_all(part: str, done: float, total: float) -> None:
            progress(part, skipped + done, skipped + total)

        for result in self.map(step, function, jobs[len(results) :], rows[len(results) :], progress_of_all):
            results.append(result)
            checkpoint.save(lambda: results, now=len(results) == len(jobs))
        return results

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
