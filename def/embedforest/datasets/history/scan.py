"""Reading a log's events, and spilling each key's to the cell that will replay them.

A *cell* holds the events of one *bucket* of keys in one *period*. A bucket's job replays its cells one after another,
so even a key that has most of the log's events is never in memory all at once.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from embedforest.datasets.parts import table_of
from embedforest.datasets.shuffle import Shuffle, Spill
from embedforest.history import coverage
from embedforest.history.events import EventReader
from embedforest.history.sums import TIME
from embedforest.history.timelines import NO_KEY
from embedforest.tables.columns import column_matrix
from embedforest.tables.sampling import spread_sample
from embedforest.tables.sources import Piece, SourceFile, naming, read_piece
from embedforest.tasks.classification import MAX_CLASSES

NO_PLACE = -1  # of an event that wants no features
TIME_QUANTILES = 64


class Cells(NamedTuple):
    n_buckets: int
    period_starts: list[float]  # of every period after the first

    @classmethod
    def of(cls, reader: EventReader, files: list[SourceFile], cell_rows: int) -> Self:
        wanted, name = sum(file.rows for file in files) * len(reader.rule.keys) / cell_rows, reader.rule.time
        n_periods = max(math.isqrt(math.ceil(wanted)), 1)
        with naming(files[0].url):
            times = reader.time.values(spread_sample(files, [name], typed=False), name)
        known = times[np.isfinite(times)]
        starts = np.unique(np.quantile(known, np.arange(1, n_periods) / n_periods)).tolist() if len(known) else []
        return cls(max(math.ceil(wanted / (len(starts) + 1)), 1), starts)

    @property
    def n_periods(self) -> int:
        return len(self.period_starts) + 1

    def buckets(self, keys: np.ndarray) -> np.ndarray:
        return keys % self.n_buckets

    def numbers(self, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The cells of entries. A bucket's are consecutive."""
        periods = np.searchsorted(self.period_starts, times, side="right")
        return (self.buckets(keys) * self.n_periods + periods).astype(np.uint64)


class ScanJob(NamedTuple):
    pieces: list[Piece]
    are_events: bool
    want_features: bool


class Chunk(NamedTuple):
    """Consecutive rows of one job, as they were spilled."""

    spill: Spill
    rows: int
    classes: dict[str, int]  # each one's rows
    event_spans: list[list[float]]  # see `coverage.py`
    label_spans: list[list[float]]
    times: list[float]  # evenly spaced quantiles, from the oldest to the newest


@dataclass(frozen=True)
class Scanner:
    reader: EventReader
    cells: Cells
    shuffle: Shuffle
    chunk_rows: int
    least_silence: float  # shorter pauses are not reported as gaps
    labelled_until: float = math.inf  # later labels aren't final, and are left out

    def _read(self, job: ScanJob, piece: Piece, table: pa.Table) -> pa.Table:
        with naming(piece.url):
            events = self.reader.unlabelled(table, identified=job.are_events)
            labels = pa.nulls(len(table), self.reader.label_type)
            if job.are_events and self.reader.rule.label in table.column_names:
                labels = self.reader.labels(table)
        final = pa.array(np.arange(len(table)), mask=events.entries[:, TIME] > self.labelled_until)
        times = events.entries[:, TIME]
        return table_of({"keys": events.keys, "entry": events.entries, "time": times, "label": labels.take(final)})

    def _spans(self, times: np.ndarray) -> list[list[float]]:
        return coverage.joined(coverage.instants(times), self.least_silence).tolist()

    def _spill(self, job_number: int, job: ScanJob, chunk_number: int, rows: pa.Table) -> Chunk:
        keys, times = column_matrix(rows["keys"], np.int64), rows["time"].to_numpy()
        row_numbers, columns = np.nonzero(keys != NO_KEY)
        own, count = keys[row_numbers, columns], len(row_numbers)
        places = row_numbers * keys.shape[1] + columns if job.want_features else np.full(count, NO_PLACE)
        entries = {
            "group": self.cells.numbers(own, times[row_numbers]),
            "key": own,
            "entry": rows["entry"].take(row_numbers),
            "label": rows["label"].take(row_numbers),
            "is_event": np.full(count, job.are_events),
            "job": np.full(count, job_number),
            "chunk": np.full(count, chunk_number),
            "place": places,
        }
        name = f"events-{job_number:05}-{chunk_number}.arrows"
        labels, classes = rows["label"].drop_null(), []
        if not pa.types.is_floating(labels.type):
            classes = labels.value_counts()[: MAX_CLASSES + 1].to_pylist()
        labelled = times[rows["label"].is_valid().to_numpy()]
        return Chunk(
            self.shuffle.partition(name, pa.table(entries), 0, self.shuffle.shards),
            len(rows),
            {each["values"]: each["counts"] for each in classes},
            self._spans(times),
            self._spans(labelled),
            np.quantile(times, np.linspace(0, 1, TIME_QUANTILES), method="lower").tolist(),
        )

    def __call__(self, numbered: tuple[int, ScanJob]) -> list[Chunk]:
        (number, job), chunks, held = numbered, list[Chunk](), list[pa.Table]()

        def spill() -> None:
            chunks.append(self._spill(number, job, len(chunks), pa.concat_tables(held).combine_chunks()))
            held.clear()

        for piece in job.pieces:
            present = piece.file.schema.names
            columns = self.reader.columns_among(present) if job.are_events else self.reader.rule.scoring_columns
            for table in read_piece(piece, columns, min(self.chunk_rows, 65_536)):
                held.append(self._read(job, piece, table))
                if sum(map(len, held)) >= self.chunk_rows:
                    spill()
        if sum(map(len, held)):
            spill()
        return chunks
