"""Moving rows to their shards through storage, in jobs that each hold about one shard.

A job partitions its rows among at most `FAN_OUT` ranges of shards, and spills them as one file with an Arrow stream a
range. Each range is partitioned again until it is one shard. So 4,000 shards take two rounds and 500,000 reads, not 16
million.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from embedforest import storage
from embedforest.runtime.stage import scratch
from embedforest.spec import Data

FAN_OUT = 64
SHARD_ROWS, SHARD_VALUES = 250_000, 1 << 25
Spill = tuple[str, list[int]]  # a file's name, and the bounds of its streams
Stream = tuple[str, int, int]


class Workers(Protocol):
    """What a shuffle needs of a stage's `Workspace`."""

    folder: str

    def resumable_map(
        self, step: str, function: Callable[[Any], Any], jobs: Sequence[Any], rows: Sequence[int]
    ) -> list[Any]: ...


class Pile(NamedTuple):
    """Rows on their way to the shards from `first` up to `end`."""

    first: int
    end: int
    streams: list[Stream]


class Shuffle(NamedTuple):
    folder: str
    shards: int

    def _edges(self, first: int, end: int) -> np.ndarray:
        rounds = next(rounds for rounds in count(1) if FAN_OUT**rounds >= end - first)
        ranges = next(ranges for ranges in count(1) if ranges**rounds >= end - first)
        return first + (end - first) * np.arange(ranges + 1) // ranges

    def partition(self, name: str, table: pa.Table, first: int, end: int) -> Spill:
        """A row's shard follows from the hash of its group."""
        edges = self._edges(first, end)
        place = np.searchsorted(edges[1:], table["group"].to_numpy() % np.uint64(self.shards), side="right")
        table, bounds = table.combine_chunks(), [0]
        with storage.writing(scratch(self.folder, name)) as file:
            for number in range(len(edges) - 1):
                stream = pa.BufferOutputStream()
                with pa.ipc.new_stream(stream, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as out:
                    out.write_table(table.take(np.flatnonzero(place == number)))
                bounds.append(bounds[-1] + file.write(memoryview(stream.getvalue())))
        return name, bounds

    def gather(self, streams: list[Stream]) -> pa.Table:
        def read(stream: Stream) -> pa.Table:
            name, start, end = stream
            return pa.ipc.open_stream(storage.read_range(scratch(self.folder, name), start, end)).read_all()

        pool = ThreadPoolExecutor(8)
        try:
            return pa.concat_tables(pool.map(read, streams))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _piles(self, spills: list[Spill], first: int, end: int) -> list[Pile]:
        ranges = enumerate(pairwise(self._edges(first, end).tolist()))
        return [Pile(*shards, [(name, at[k], at[k + 1]) for name, at in spills]) for k, shards in ranges]

    def _partition_again(self, name: str, job: tuple[int, Pile]) -> Spill:
        number, (first, end, streams) = job
        return self.partition(f"{name}-{first:05}-{number:05}.arrows", self.gather(streams), first, end)

    def finish(self, workspace: Workers, step: str, spills: list[Spill], shard_rows: int) -> list[list[Stream]]:
        """Each shard's streams, given the spills that partitioned all rows among all shards."""
        piles = self._piles(spills, 0, self.shards)
        for round_number in count(2):
            if len(piles) == self.shards:
                break
            cuts = [min(pile.end - pile.first, len(pile.streams)) for pile in piles]
            jobs = [
                (k, pile._replace(streams=pile.streams[k::n]))
                for pile, n in zip(piles, cuts, strict=True)
                for k in range(n)
            ]
            partition, rows = partial(self._partition_again, f"{step}-{round_number}"), [shard_rows] * len(jobs)
            partitioned = iter(workspace.resumable_map(f"{step} {round_number}", partition, jobs, rows))
            piles = [
                smaller
                for pile, n in zip(piles, cuts, strict=True)
                for smaller in self._piles([next(partitioned) for _ in range(n)], pile.first, pile.end)
            ]
        return [pile.streams for pile in piles]


def shard_rows_of(data: Data, n_values: int) -> int:
    return data.shard_rows or min(SHARD_ROWS, SHARD_VALUES // n_values)
