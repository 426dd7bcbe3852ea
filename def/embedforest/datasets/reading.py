"""Reading a log's files into canonical rows, spilled on their way to their shards."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.datasets import copies
from embedforest.datasets.canonical import canonical_rows
from embedforest.datasets.clock import Clock
from embedforest.datasets.history.replay import Appender, JobHistory
from embedforest.datasets.shuffle import Shuffle, Spill
from embedforest.datasets.splitting import TRAIN
from embedforest.features.rows import Inputs
from embedforest.spec import Log
from embedforest.tables.sources import Piece, naming, read_piece
from embedforest.tasks.binary import Binary
from embedforest.tasks.classification import MAX_CLASSES
from embedforest.tasks.registry import TASKS
from embedforest.tasks.target import FoundLabels, Target


class FilesRead(NamedTuple):
    """What one job found in its files."""

    spills: list[Spill]
    pattern_spills: list[Spill]  # see `copies.sample_patterns`
    classes: dict[str, int]  # each one's rows
    label_range: list[float]  # of labels that are numbers, in the training files
    unlabelled: int
    awaiting_label: int


@dataclass(frozen=True)
class Reader:
    log: Log
    inputs: Inputs
    pattern_inputs: Inputs  # the columns by which copies are known
    clock: Clock
    shuffle: Shuffle
    spill_rows: int
    pattern_rate: float

    def _canonical(self, table: pa.Table, rng: np.random.Generator, with_history: Appender | None) -> pa.Table:
        row_hashes = rng.integers(1 << 64, size=table.num_rows, dtype=np.uint64)
        read = partial(canonical_rows, self.log, row_hashes=row_hashes, epoch_unit=self.clock.epoch_unit)
        rows = known_by = read(with_history(table) if with_history else table, inputs=self.inputs)
        if self.pattern_inputs != self.inputs:
            known_by = read(table, inputs=self.pattern_inputs)
        return rows.append_column("pattern", [copies.patterns_of(self.pattern_inputs, known_by, self.log.seed)])

    def __call__(self, job: tuple[int, int, list[Piece], JobHistory | None]) -> FilesRead:
        number, split, pieces, history = job
        with_history = history.appender() if history else None
        rng, held = np.random.default_rng([self.log.seed, number]), list[pa.Table]()
        spills, pattern_spills, classes, label_range = list[Spill](), list[Spill](), Counter[str](), list[float]()
        unlabelled = awaiting = 0

        def spill() -> None:
            table, name = pa.concat_tables(held).combine_chunks(), f"{number:05}-{len(spills)}.arrows"
            held.clear()
            if not pa.types.is_floating(table["label"].type):
                found = table["label"].value_counts()[: MAX_CLASSES + 1].to_pylist()
                classes.update({entry["values"]: entry["counts"] for entry in found if len(classes) <= MAX_CLASSES})
            elif split == TRAIN:
                label_range.extend(pc.min_max(table["label"]).as_py().values())
            table = table.append_column("split", pa.array(np.full(table.num_rows, split, np.int8)))
            spills.append(self.shuffle.partition(f"read-{name}", table, 0, self.shuffle.shards))
            patterns = copies.sample_patterns(table, self.pattern_rate)
            pattern_spills.append(self.shuffle._replace(shards=1).partition(f"patterns-{name}", patterns, 0, 1))

        columns = self.inputs.columns + self.pattern_inputs.columns + self.log.data.columns + self.log.training_only
        for piece in pieces:
            for table in read_piece(piece, columns, max(self.spill_rows // 8, min(self.spill_rows, 8_192))):
                with naming(piece.url):
                    labelled = self._canonical(table, rng, with_history)
                final = labelled["time"].to_numpy() <= self.clock.labelled_until
                held.append(labelled if final.all() else labelled.filter(final))
                unlabelled, awaiting = unlabelled + len(table) - len(labelled), awaiting + int((~final).sum())
                if sum(map(len, held)) >= self.spill_rows:
                    spill()
        if sum(map(len, held)):
            spill()
        return FilesRead(spills, pattern_spills, dict(classes), label_range, unlabelled, awaiting)


def unscaled_target(log: Log, found: list[FilesRead]) -> Target:
    data, classes = log.data, Counter[str]()
    if data.impressions is not None:
        return Binary(["0", "1"])
    for each in found:
        classes = Counter(dict(islice((classes + Counter(each.classes)).items(), MAX_CLASSES + 1)))
    extremes = [label for each in found for label in each.label_range]
    return TASKS[log.task].of_labels(FoundLabels(data.label, classes, extremes, data.positive))
