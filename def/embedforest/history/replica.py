"""Keeping a process's state in step with a journal.

Most records are batches of events. Once they outweigh the state, the writer adds a *snapshot* of its state, in parts,
and deletes the records that it had read. A state ignores what it already knows, so every reader simply applies every
record, and one that had fallen behind the deleted records finds their events in the snapshot.
"""

import io
import struct
import threading
import uuid
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from embedforest.errors import RunError
from embedforest.history.events import Events
from embedforest.history.journals import Journal
from embedforest.history.state import State

EVENTS, SNAPSHOT = b"E", b"S"  # a record's first byte
_PART = struct.Struct("<16sII")  # after it, for a snapshot: its ID, this part's number, and how many it has
RECORD_BYTES = 1 << 23
MIN_SNAPSHOT_BYTES = 1 << 25
RECORD_OVERHEAD = 256  # bytes that a record is taken to cost beside its content, so that small ones are trimmed too


class Replica:
    """`changing` gives the state for a change. It is not held while the journal is waited for."""

    def __init__(self, journal: Journal, changing: Callable[[], AbstractContextManager[State]]) -> None:
        self.journal, self._changing = journal, changing
        self._lock = threading.Lock()
        self._position, self._bytes_since_snapshot = journal.start, 0
        self._parts: dict[bytes, dict[int, bytes]] = {}
        self._own_snapshot = b""

    def catch_up(self) -> None:
        with self._lock, self.journal.failing_clearly():
            self._catch_up()

    def _catch_up(self) -> None:
        while records := self.journal.read(self._position):
            try:
                self._apply([record for _, record in records])
            except (ValueError, LookupError, TypeError, struct.error, zipfile.BadZipFile) as error:
                raise RunError(f"The history's state has a damaged record ({error}). Restore it.") from None
            self._position = records[-1][0]

    def _apply(self, records: list[bytes]) -> None:
        if content := b"".join(record[1:] for record in records if record.startswith(EVENTS)):
            with self._changing() as state:
                state.add(Events.from_bytes(content, state.rule))
            self._bytes_since_snapshot += len(content) + RECORD_OVERHEAD * len(records)
        for record in records:
            if not record.startswith(EVENTS):
                self._apply_part(record)

    def _apply_part(self, record: bytes) -> None:
        snapshot, number, count = _PART.unpack_from(record, 1)
        self._bytes_since_snapshot = 0
        if snapshot == self._own_snapshot:
            return
        parts = self._parts.setdefault(snapshot, {})
        parts[number] = record[1 + _PART.size :]
        if len(parts) == count:
            del self._parts[snapshot]
            with np.load(io.BytesIO(b"".join(parts[each] for each in range(count)))) as arrays:
                loaded = dict(arrays)
            with self._changing() as state:
                state.absorb(loaded)

    def append(self, events: Events) -> None:
        """The events are in the journal and in the state when this returns."""
        size = max(RECORD_BYTES // (8 * (events.keys.shape[1] + events.entries.shape[1])), 1)
        with self._lock, self.journal.failing_clearly():
            for at in range(0, len(events.keys), size):
                self.journal.append(EVENTS + Events(*(each[at : at + size] for each in events)).to_bytes())
            self._catch_up()
            with self._changing() as state:
                state_bytes = state.n_entries * events.entries[:1].nbytes + state.n_keys * state.plan.width * 8
            if self._bytes_since_snapshot > max(state_bytes, MIN_SNAPSHOT_BYTES):
                self._write_snapshot()

    def _write_snapshot(self) -> None:
        with self._changing() as state:
            arrays = state.to_arrays()
        content, self._own_snapshot = io.BytesIO(), uuid.uuid4().bytes
        np.savez(content, **arrays)  # type: ignore[arg-type]
        starts = range(0, content.tell(), RECORD_BYTES)
        for number, at in enumerate(starts):
            header = SNAPSHOT + _PART.pack(self._own_snapshot, number, len(starts))
            self.journal.append(header + content.getbuffer()[at : at + RECORD_BYTES])
        self.journal.trim(self._position)
        self._bytes_since_snapshot = 0
        self._parts.clear()
