"""State that a failed attempt leaves in storage for the next one."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from embedforest import storage
from embedforest.runtime.worker_group import WorkerGroup

CHECKPOINT_SECONDS = float(os.environ.get("EMBEDFOREST_CHECKPOINT_SECONDS", 30))
State = TypeVar("State")


@dataclass
class Checkpoint(Generic[State]):
    """Rank 0 writes it and every rank reads it, as JSON by default. Without a `url`, nothing is kept."""

    url: str
    worker_group: WorkerGroup = field(default_factory=WorkerGroup)
    read: Callable[[str], State] = storage.read_json
    write: Callable[[str, State], None] = storage.write_json
    _saved_at: float = field(default_factory=time.monotonic)

    def load(self) -> State | None:
        """All ranks must call it. They follow what rank 0 finds, so they all resume or none does."""
        found = self.url and self.worker_group.gather(self.worker_group.rank == 0 and storage.exists(self.url))[0]
        return self.read(self.url) if found else None

    def save(self, state: Callable[[], State], now: bool = False) -> None:
        """Unless `now` is set, `state` is called and written at most once every `CHECKPOINT_SECONDS`."""
        due = now or time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS
        if due and self.url and self.worker_group.rank == 0:
            self.write(self.url, state())
            self._saved_at = time.monotonic()

    def once(self, work: Callable[[], State]) -> State:
        """The result of `work`, which is skipped if an earlier attempt finished it."""
        if (saved := self.load()) is not None:
            return saved
        result = work()
        self.save(lambda: result, now=True)
        return result
