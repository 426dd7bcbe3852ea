"""Replaying scanned events bucket by bucket, and sending each row's features back to the job that reads the row."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embedforest import storage
from embedforest.datasets.history.scan import NO_PLACE, Cells, Chunk, ScanJob, Scanner
from embedforest.datasets.parts import table_of
from embedforest.datasets.shuffle import Shuffle, Spill, Stream, Workers
from embedforest.errors import InputError
from embedforest.features.rows import Rows
from embedforest.history.events import EventReader
from embedforest.history.lookups import Reach, describe_entries, ends_of
from embedforest.history.state import Limits, State, without_idlest
from embedforest.history.sums import LABEL
from embedforest.runtime.stage import scratch
from embedforest.tables.columns import column_matrix, decoded, matrix_column
from embedforest.tasks.target import Target

REPLAYED = "\0history"  # the column in which a table carries its rows' features, as a `matrix_column`
Appender = Callable[[pa.Table], pa.Table]


class Scanned(NamedTuple):
    scanner: Scanner
    jobs: list[ScanJob]
    chunks: list[list[Chunk]]  # by job

    def chunks_of(self, are_events: bool) -> list[Chunk]:
        own = (chunks for job, chunks in zip(self.jobs, self.chunks, strict=True) if job.are_events == are_events)
        return [chunk for chunks in own for chunk in chunks]

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Those of the events and of their labels, not yet joined."""
        chunks = self.chunks_of(are_events=True)
        events = [span for chunk in chunks for span in chunk.event_spans]
        labels = [span for chunk in chunks for span in chunk.label_spans]
        return np.reshape(events, (-1, 2)), np.reshape(labels, (-1, 2))


def scan(
    workers: Workers,
    reader: EventReader,
    jobs: list[ScanJob],
    chunk_rows: int,
    least_silence: float,
    labelled_until: float = math.inf,
) -> Scanned:
    files = list({piece.url: piece.file for job in jobs for piece in job.pieces}.values())
    cells = Cells.of(reader, files, chunk_rows)
    shuffle = Shuffle(workers.folder, cells.n_buckets * cells.n_periods)
    scanner = Scanner(reader, cells, shuffle, chunk_rows, least_silence, labelled_until)
    sizes = [sum(piece.rows for piece in job.pieces) for job in jobs]
    found = workers.resumable_map("read events", scanner, list(enumerate(jobs)), sizes)
    return Scanned(scanner, jobs, [[Chunk(*chunk) for chunk in chunks] for chunks in found])


def state_url(folder: str, name: str, bucket: int) -> str:
    return scratch(folder, f"history-{name}-{bucket:05}.npz")


class BucketDone(NamedTuple):
    spills: list[Spill]
    flags: int  # see `lookups.py`
    entries: int
    repeated_entries: int


@dataclass(frozen=True)
class Replayer:
    reader: EventReader
    target: Target
    limits: Limits
    reach: Reach  # of the whole log, since a bucket's own events would show gaps that the log doesn't have
    cells: Cells
    by_cell: Shuffle
    by_chunk: Shuffle
    first_chunks: list[int]  # each job's
    seeded: bool  # whether each bucket starts from the state named "start"
    final_horizon: float | None  # if set, each bucket leaves the state named "end", which is settled up to here

    def _features(self, state: State, name: str, cell: pa.Table, entries: np.ndarray) -> tuple[Spill, int]:
        wanted = cell["place"].to_numpy() != NO_PLACE
        cell, features = cell.filter(wanted), np.empty((wanted.sum(), state.plan.n_features), np.float32)
        keys = cell["key"].to_numpy().copy()
        flags = describe_entries(state.plan, state.timelines, self.reach, keys, entries[wanted], features)
        chunks = np.array(self.first_chunks)[cell["job"].to_numpy()] + cell["chunk"].to_numpy()
        table = table_of({"group": chunks.astype(np.uint64), "place": cell["place"], "features": features})
        return self.by_chunk.partition(name, table, 0, self.by_chunk.shards), flags

    def __call__(self, job: tuple[int, list[list[Stream]]]) -> BucketDone:
        (bucket, periods), folder, state = job, self.by_cell.folder, State(self.reader.rule, self.limits)
        if self.seeded:
            state.absorb(storage.read_arrays(state_url(folder, "start", bucket)))
        final = math.inf if self.final_horizon is None else self.final_horizon
        spills, flags, n_entries, n_new = [], 0, 0, 0
        for period, streams in enumerate(periods):
            if period:
                ends = ends_of(state.plan, self.reach, self.cells.period_starts[period - 1])[0]
                state.settle(min(*ends, final), max_idle_keys=state.n_keys)
            cell = self.by_cell.gather(streams).combine_chunks()
            entries, is_event = column_matrix(cell["entry"], np.float64), cell["is_event"].to_numpy()
            entries[:, LABEL], before = self.reader.encoded(decoded(cell["label"]), self.target), state.n_entries
            state.add_entries(cell["key"].to_numpy()[is_event], entries[is_event])
            n_entries, n_new = n_entries + int(is_event.sum()), n_new + state.n_entries - before
            spill, own_flags = self._features(state, f"features-{bucket:05}-{period}.arrows", cell, entries)
            spills.append(spill)
            flags |= own_flags
        if self.final_horizon is not None:
            packed = without_idlest(state.packed(final), self.limits.max_events // self.cells.n_buckets)
            storage.write_arrays(state_url(folder, "end", bucket), packed._asdict())
        return BucketDone(spills, flags, n_entries, n_entries - n_new)


class JobHistory(NamedTuple):
    """Where the features of one job's rows are."""

    shuffle: Shuffle
    chunks: list[tuple[int, list[Stream]]]  # each one's rows and streams
    n_keys: int
    n_features: int  # for each key

    def _read(self, rows: int, streams: list[Stream]) -> np.ndarray:
        found, features = self.shuffle.gather(streams), np.full((rows * self.n_keys, self.n_features), np.nan, "f4")
        features[found["place"].to_numpy()] = column_matrix(found["features"], np.float32)
        return features.reshape(rows, -1)

    def appender(self) -> Appender:
        """A function that adds the column REPLAYED to the job's tables, which must come in order."""
        chunks: Iterator[np.ndarray] = (self._read(*chunk) for chunk in self.chunks)
        waiting = np.empty((0, self.n_keys * self.n_features), np.float32)

        def append(table: pa.Table) -> pa.Table:
            nonlocal waiting
            while len(waiting) < len(table):
                if (more := next(chunks, None)) is None:
                    raise InputError("The log gave more rows than when its events were read. Run the command again.")
                waiting = np.concatenate([waiting, more])
            own, waiting = waiting[: len(table)], waiting[len(table) :]
            return table.append_column(REPLAYED, matrix_column(own))

        return append


class Replayed(NamedTuple):
    histories: list[JobHistory]  # of the jobs that want features
    buckets: list[BucketDone]


def replay(
    workers: Workers,
    scanned: Scanned,
    target: Target,
    limits: Limits,
    reach: Reach,
    seeded: bool = False,
    final_horizon: float | None = None,
) -> Replayed:
    scanner, cells, rule = scanned.scanner, scanned.scanner.cells, scanned.scanner.reader.rule
    wanting = [chunks if job.want_features else [] for job, chunks in zip(scanned.jobs, scanned.chunks, strict=True)]
    firsts = [0, *accumulate(map(len, wanting))]
    by_chunk, spills = Shuffle(workers.folder, firsts[-1]), [chunk.spill for own in scanned.chunks for chunk in own]
    streams = scanner.shuffle.finish(workers, "partition events", spills, scanner.chunk_rows)
    replayer = Replayer(
        scanner.reader, target, limits, reach, cells, scanner.shuffle, by_chunk, firsts, seeded, final_horizon
    )
    jobs = [(bucket, streams[bucket * cells.n_periods :][: cells.n_periods]) for bucket in range(cells.n_buckets)]
    sizes = [sum(chunk.rows for own in scanned.chunks for chunk in own) // len(jobs)] * len(jobs)
    buckets = [BucketDone(*each) for each in workers.resumable_map("replay events", replayer, jobs, sizes)]
    spills = [spill for bucket in buckets for spill in bucket.spills]
    streams = by_chunk.finish(workers, "partition history", spills, scanner.chunk_rows)
    shape = len(rule.keys), len(rule.number_sources) // len(rule.keys)
    histories = [
        JobHistory(by_chunk, list(zip((chunk.rows for chunk in chunks), streams[first:end], strict=True)), *shape)
        for job, chunks, (first, end) in zip(scanned.jobs, wanting, pairwise(firsts), strict=True)
        if job.want_features
    ]
    return Replayed(histories, buckets)


def with_replayed(numbers: np.ndarray, table: pa.Table) -> np.ndarray:
    """Rows' numbers, of which the last are overwritten with the table's replayed features, if it has any."""
    if REPLAYED in table.column_names:
        features = column_matrix(table[REPLAYED], np.float32)
        numbers[:, numbers.shape[1] - features.shape[1] :] = features
    return numbers


class FromReplay:
    """Stands in for a model's history when its tables carry their features."""

    def describe(self, rows: Rows, table: pa.Table, shared: Mapping[str, Any] | None) -> None:
        with_replayed(rows.numbers, table)

    def describe_one(self, row: Rows, row_time: Any) -> None:
        raise TypeError("A replay gives features only to tables.")
