"""A model's history while it serves: it gives rows their features, and takes new events."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numba
import numpy as np
import pyarrow as pa

from embedforest.errors import RunError
from embedforest.features.rows import Inputs, Rows
from embedforest.history import staleness
from embedforest.history.events import EventReader
from embedforest.history.journals import open_journal
from embedforest.history.lookups import describe_row, describe_rows
from embedforest.history.replica import Replica
from embedforest.history.state import Limits, State
from embedforest.history.sums import TIME
from embedforest.storage import Arrays
from embedforest.tasks.target import Target

RETRY_SECONDS = 5.0  # scoring leaves a journal that has failed alone for so long, so that rows don't wait for it


class Describer(Protocol):
    """What writes the history's numbers into packed rows."""

    def describe(self, rows: Rows, table: pa.Table, shared: Mapping[str, Any] | None) -> object: ...

    def describe_one(self, row: Rows, row_time: Any) -> object: ...


class History:
    """Safe to call from several threads."""

    def __init__(self, inputs: Inputs, target: Target, limits: Limits, arrays: Arrays) -> None:
        self.inputs, self.target, self.limits = inputs, target, limits
        self.reader = EventReader(inputs, target.task)
        self.rule = rule = self.reader.rule
        self._state, self._lock = State.from_arrays(rule, limits, arrays), threading.Lock()
        fields = [inputs.n_bags + inputs.category.index(key) for key in rule.keys]
        self._sources = np.array(fields + [inputs.number_sources.index(("", name)) for name in rule.values], np.int64)
        self.signature = self.reader.signature()
        self._compiled: Any = None
        self._describe_row: Any = None  # the compiled kernel, bound to the state's arrays as they now are
        self._replica: Replica | None = None
        self._failure, self._retry_at = "", 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the events so far, but no journal."""
        return History, (self.inputs, self.target, self.limits, self.to_arrays())

    def to_arrays(self) -> Arrays:
        with self._lock:
            return self._state.to_arrays()

    @contextmanager
    def _changing(self) -> Iterator[State]:
        with self._lock:
            self._describe_row = None
            yield self._state

    def keep_in(self, location: str) -> None:
        """Take the events that are kept in a folder or in Redis, and keep new ones there."""
        replica = Replica(open_journal(location, self.signature), self._changing)
        replica.catch_up()
        self._replica = replica

    @property
    def is_remote(self) -> bool:
        return self._replica is not None and self._replica.journal.is_remote

    def observe(self, table: Any) -> dict[str, int]:
        events = self.reader.read(table, self.target)
        with self._lock:
            self._state.require_room(events)
            too_old = int((events.entries[:, TIME] < self._state.reach.horizon).sum())
        if self._replica:
            self._replica.append(events)
        else:
            with self._changing() as state:
                state.add(events)
        return {"events": len(events.keys) - too_old, "too_old": too_old}

    def refresh(self) -> str:
        """Take the events that other processes have acknowledged. Returns the cause of a failure, or ""."""
        if self._replica and time.monotonic() >= self._retry_at:
            try:
                self._replica.catch_up()
                self._failure = ""
            except RunError as error:
                self._failure, self._retry_at = str(error), time.monotonic() + RETRY_SECONDS
        return self._failure

    def _require_fresh(self) -> None:
        if failure := self.refresh():
            staleness.report(f"The history may be stale. {failure}", self.limits)

    def status(self) -> dict[str, Any]:
        """Times are seconds, as `data.time` counts them."""
        state = self._state
        spans = {"newest_event": state.reach.event_spans, "newest_label": state.reach.label_spans}
        newest = {name: float(each[-1, 1]) if len(each) else None for name, each in spans.items()}
        return {"events": -(-state.n_entries // len(self.rule.keys)), "keys": state.n_keys} | newest

    def summary(self) -> str:
        status, keys = self.status(), ", ".join(map(repr, self.rule.keys))
        return f"{len(self.rule.number_sources)} numbers a row, from {status['keys']:,} values of {keys}"

    def write_features(self, rows: Rows, table: pa.Table, shared: Mapping[str, Any] | None) -> int:
        """Returns the flags of `lookups.py`."""
        name, state = self.rule.time, self._state
        if shared and name in shared:
            times = np.full(rows.size, self.reader.time.one_time(shared[name], name))
        else:
            times = self.reader.time.values(table, name).copy()  # Arrow's may be read-only
        with self._lock:
            return describe_rows(state.plan, state.timelines, state.reach, self._sources, rows, times)

    def write_one_row(self, row: Rows, row_time: Any) -> int:
        seconds = self.reader.time.one_time(row_time, self.rule.time)
        with self._lock:
            if self._describe_row is None:
                self._describe_row = self._bound(row)
            return self._describe_row(row, 0, seconds)

    def _bound(self, like: Rows) -> Any:
        """Calling the compiled kernel skips Numba's choice of a signature, which takes microseconds."""
        state = self._state
        fixed = (state.plan, state.timelines, state.reach, self._sources)
        if self._compiled is None:
            self._compiled = describe_row.compile(tuple(map(numba.typeof, (*fixed, like, 0, 0.0))))  # type: ignore[attr-defined]
        return partial(self._compiled, *fixed)

    def describe(self, rows: Rows, table: pa.Table, shared: Mapping[str, Any] | None) -> None:
        self._require_fresh()
        if flags := self.write_features(rows, table, shared):
            staleness.act_on(flags, self.rule, self.limits, self._state.reach)

    def describe_one(self, row: Rows, row_time: Any) -> None:
        if self._replica:
            self._require_fresh()
        if flags := self.write_one_row(row, row_time):
            staleness.act_on(flags, self.rule, self.limits, self._state.reach)


class Unchecked:
    """Does the same work as a history, but accepts rows of any time. It is for timing and warming up."""

    def __init__(self, history: History) -> None:
        self.describe, self.describe_one = history.write_features, history.write_one_row
