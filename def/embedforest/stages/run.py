"""A run's folder, and how stages commit to it."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from embedforest import __version__, storage
from embedforest.reporting.progress import Report, progress, say
from embedforest.spec import Pipeline
from embedforest.stages.executor import Executor, Job, Result

Manifest = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    """A finished stage. The manifest names files relative to the folder, so a run can be moved."""

    folder: str
    manifest: Manifest

    def url(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def arrays(self, name: str) -> storage.Arrays:
        return _read_once(self.url(f"{name}.npz"), self.manifest["seconds"])


@lru_cache(maxsize=4)
def _read_once(url: str, _attempt: float) -> storage.Arrays:
    """A worker runs many jobs of one stage. A committed file changes only if its stage is deleted and done again."""
    return storage.read_arrays(url)


@dataclass(frozen=True)
class Run:
    pipeline: Pipeline
    out: str
    executor: Executor
    seconds: dict[str, float] = field(default_factory=dict)

    def stage(self, name: str, inputs: list[Any], work: Callable[[str, Report], Manifest]) -> Stage:
        """Do `work` in a folder keyed by the stages and settings in `inputs`, unless its manifest is already there.

        The manifest is written last, and readers follow it, so files left by a failed attempt are never read.
        """
        keyed = [each.folder.rpartition("/")[2] if isinstance(each, Stage) else each for each in inputs]
        key = hashlib.sha256(json.dumps([__version__, keyed], sort_keys=True, default=str).encode()).hexdigest()[:16]
        folder = f"{self.out}/work/{name}-{key}"
        if storage.exists(f"{folder}/manifest.json"):
            say(f"{name}: reused from an earlier run")
        else:
            started = time.monotonic()
            with progress(name) as report:
                manifest = work(folder, report)
            storage.write_json(f"{folder}/manifest.json", manifest | {"seconds": time.monotonic() - started})
        stage = Stage(folder, storage.read_json(f"{folder}/manifest.json"))
        self.seconds[name] = stage.manifest["seconds"]
        return stage

    def map(
        self, step: str, function: Callable[[Job], Result], jobs: Sequence[Job], rows: Sequence[int], report: Report
    ) -> Iterator[Result]:
        """The executor's map, reporting each job's `rows` as it ends."""
        done, total = 0, sum(rows)
        for result, size in zip(self.executor.map(function, jobs), rows, strict=True):
            done += size
            report(step, done, total)
            yield result
