"""A stage: a step whose output is kept in the run's folder, and reused while nothing that it reads has changed."""

import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import Any, Generic, Self, TypeVar, get_type_hints

from pydantic import BaseModel, TypeAdapter

from embedforest import storage
from embedforest.fingerprints import code_version, digest
from embedforest.runtime.checkpoint import Checkpoint
from embedforest.runtime.executor import Job, Result
from embedforest.runtime.progress import Progress, say
from embedforest.runtime.run import Run, read_arrays_once
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.tables.sources import SourceFile

MANIFEST = "manifest.json"
UNFINISHED = "unfinished.json"  # in a stage's scratch folder from its start, which shows `clean` that it is ours
PLACEMENT = {"workers", "gpu"}  # settings that say where a stage runs, so that a run can resume on other hardware
_reading = threading.Lock()


def scratch(folder: str, name: str) -> str:
    """A place for a stage's checkpoints and spills. It outlives failures, and goes when the stage commits."""
    return f"{folder}/scratch/{name}"


@dataclass(frozen=True)
class RowCount:
    used: int
    available: int


@dataclass(frozen=True, kw_only=True)
class Output:
    """A finished stage. Its fields are its manifest, whose file names are relative, so a run can be moved."""

    rows_used: dict[str, RowCount]  # for each thing that the stage fitted or wrote
    folder: str = ""  # `Stage.run` fills in this field and the rest
    id: str = ""  # new each time, so a stage that is done again outdates those after it
    seconds: float = 0.0
    peak_bytes: dict[str, int] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: str) -> Self:
        return TypeAdapter(cls).validate_python(storage.read_json(f"{folder}/{MANIFEST}") | {"folder": folder})

    def write(self, folder: str) -> None:
        storage.write_json(f"{folder}/{MANIFEST}", TypeAdapter(type(self)).dump_python(self, exclude={"folder"}))

    def url(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def arrays(self, name: str) -> storage.Arrays:
        with _reading:
            return read_arrays_once(self.url(f"{name}.npz"), self.id)


class Workspace:
    """A stage's folder and the run's workers. It hides the pipeline, so a stage sees only what its key covers."""

    def __init__(self, run: Run, folder: str, progress: Progress) -> None:
        self._run, self.folder, self.progress = run, folder, progress
        self.parallel_jobs, self.on_cluster = run.executor.parallel_jobs, run.executor.on_cluster

    def worker_group(
        self, function: Callable[[WorkerGroup], Result], workers: int, torch: bool = False, gpu: bool = False
    ) -> Result:
        return self._run.worker_group(function, workers, self.progress, torch, gpu)

    def map(
        self, step: str, function: Callable[[Job], Result], jobs: Sequence[Job], rows: Sequence[int]
    ) -> Iterator[Result]:
        return self._run.map(step, function, jobs, rows, self.progress)

    def resumable_map(
        self, step: str, function: Callable[[Job], Any], jobs: Sequence[Job], rows: Sequence[int]
    ) -> list[Any]:
        """`map` for jobs that write files and return JSON. A later attempt skips those that were checkpointed."""
        checkpoint = Checkpoint[list[Any]](scratch(self.folder, f"{step}.json"))
        if results := checkpoint.load() or []:
            say(f"{step}: resuming after job {len(results)} of {len(jobs)}")
        skipped = sum(rows[: len(results)])

        def progress(part: str, done: float, total: float) -> None:
            self.progress(part, skipped + done, skipped + total)

        for result in self._run.map(step, function, jobs[len(results) :], rows[len(results) :], progress):
            results.append(result)
            checkpoint.save(lambda: results, now=len(results) == len(jobs))
        return results


def _keyed(value: Any) -> Any:
    """A stage's input as JSON. One of an unknown type is refused, since its text might not show all that it holds."""
    match value:
        case Output():
            return value.id
        case SourceFile():
            return value.url, value.version
        case BaseModel():
            return value.model_dump(exclude=PLACEMENT)
        case Mapping():
            return [(key, _keyed(each)) for key, each in value.items()]
        case list() | tuple():
            return [_keyed(each) for each in value]
        case None | str() | int() | float():
            return value
    if not is_dataclass(value):
        raise TypeError(f"A stage's key can't be derived from a {type(value).__name__}.")
    return {each.name: _keyed(getattr(value, each.name)) for each in fields(value) if each.compare}


Out = TypeVar("Out", bound=Output)


class Stage(ABC, Generic[Out]):
    """A subclass is a frozen dataclass whose fields are all that it reads: settings, and other stages' outputs.

    Its cache key is derived from those fields and this package's source. A field with `compare=False` is left out,
    and must only say where the work runs.
    """

    @abstractmethod
    def work(self, workspace: Workspace) -> Out:
        """Write files in the workspace's folder. It is called again after a failure that may pass."""

    def run(self, run: Run, name: str) -> Out:
        """The manifest is written last, and readers follow it, so files left by a failed attempt are never read."""
        folder = f"{run.out}/work/{name}-{digest([code_version(), _keyed(self)])}"

        def attempt(progress: Progress) -> Out:
            storage.write_json(scratch(folder, UNFINISHED), {})
            return self.work(Workspace(run, folder, progress))

        if storage.exists(f"{folder}/{MANIFEST}"):
            say(f"{name}: reused from an earlier run")
        else:
            made = run.step(name, attempt)
            replace(made, id=uuid.uuid4().hex, seconds=run.seconds[name], peak_bytes=run.peak_bytes[name]).write(folder)
            storage.remove(scratch(folder, ""))
        output = get_type_hints(self.work)["return"].read(folder)
        run.seconds[name], run.peak_bytes[name] = output.seconds, output.peak_bytes
        run.rows_used[name] = {part: asdict(rows) for part, rows in output.rows_used.items()}
        return output
