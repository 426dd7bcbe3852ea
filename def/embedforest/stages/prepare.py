"""Stage 1: read the log once, shuffle it into shards, and split each into training, validation and test rows.

Rows go to shards by a hash of their group, so every shard is a random sample of whole groups, however the files were
sorted.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from embedforest.datasets import copies
from embedforest.datasets.clock import clock_of
from embedforest.datasets.digests import joined_digests
from embedforest.datasets.history.training import training_history
from embedforest.datasets.reading import FilesRead, Reader, unscaled_target
from embedforest.datasets.sharding import plan_splits, write_shard
from embedforest.datasets.shuffle import Shuffle, Spill, Stream, shard_rows_of
from embedforest.datasets.splitting import SPLITS
from embedforest.datasets.stage_outputs import (
    Prepared,
)
from embedforest.errors import InputError
from embedforest.features.rows import Inputs
from embedforest.runtime.progress import say
from embedforest.runtime.run import Run
from embedforest.runtime.stage import RowCount, Stage, Workspace
from embedforest.spec import Data, History, Log
from embedforest.tables.sources import SourceFile, partition_pieces
from embedforest.tasks.target import Target


def _tie_copies(shuffle: Shuffle, job: tuple[int, list[Stream]]) -> Spill:
    return shuffle.partition(f"tied-{job[0]:05}.arrows", copies.tie_copies(shuffle.gather(job[1])), 0, shuffle.shards)


def _check_splits(data: Data, target: Target, rows: dict[str, int], totals: np.ndarray, crossing: int) -> None:
    for split, count in rows.items():
        if not count:
            if crossing:
                raise InputError(
                    f"No {split} rows are left once the copies of earlier splits' rows are set aside. "
                    "Give data.train, data.valid and data.test different rows."
                )
            if split != "train" and split in data.sources:
                raise InputError(f"{data.sources[split]} has no rows with a final label in column {data.label!r}.")
            raise InputError(f"{data.train} is too small to split: it leaves no {split} rows.")
    if not totals[0]:
        raise InputError(f"Column {data.weight!r} gives every training row a weight of 0.")
    classes = np.append(totals[1:], totals[0] - totals[1:].sum())
    if target.classes and (classes > 1e-9 * totals[0]).sum() < 2:
        raise InputError(f"Label column {data.label!r} has only one class in the training rows.")


@dataclass(frozen=True)
class Prepare(Stage[Prepared]):
    log: Log
    inputs: Inputs
    files: dict[str, list[SourceFile]]
    like: Prepared | None  # the same files in other columns: each row lands in the place that it has there
    history: History | None  # only its limits are read here, and `inputs` has its rule

    def work(self, workspace: Workspace) -> Prepared:
        log, data, inputs, files, like = self.log, self.log.data, self.inputs, self.files, self.like
        shard_rows = shard_rows_of(data, inputs.n_values)
        partitioned = [
            (SPLITS.index(split), job) for split in files for job in partition_pieces(files[split], shard_rows)
        ]
        sizes = [sum(piece.rows for piece in job) for _, job in partitioned]
        shuffle = Shuffle(workspace.folder, max(-(-sum(sizes) // shard_rows), 1))
        clock = clock_of(log, [file for found in files.values() for file in found])
        pattern_rate, each = copies.SAMPLE_ROWS / sum(sizes), sum(sizes) // shuffle.shards
        read = Reader(log, inputs, like.inputs if like else inputs, clock, shuffle, shard_rows, pattern_rate)
        pieces = [job for _, job in partitioned]
        histories, history = training_history(workspace, log, inputs, self.history, pieces, shard_rows, clock)
        jobs = [(number, *job, histories[number]) for number, job in enumerate(partitioned)]
        found = [FilesRead(*result) for result in workspace.resumable_map("read", read, jobs, sizes)]
        if not (spills := [spill for job in found for spill in job.spills]):
            raise InputError(f"{data.train} has no rows with a label in column {data.label!r}.")
        shards, target = shuffle.finish(workspace, "partition", spills, each), unscaled_target(log, found)

        def for_each_shard(step: str, function: Any) -> list[Any]:
            return workspace.resumable_map(step, function, list(enumerate(shards)), [each] * len(shards))

        patterns = shuffle.gather([(name, 0, end) for job in found for name, (_, end) in job.pattern_spills])
        tied = like.tied if like else copies.has_copies(inputs, patterns, sum(sizes), shuffle.gather(shards[0]))
        if tied:
            spills = for_each_shard("find copies", partial(_tie_copies, shuffle))
            shards = shuffle.finish(workspace, "partition copies", spills, each)
        train_rows = sum(file.rows for file in files["train"])
        splitter, target, mean_weight = plan_splits(workspace, log, shuffle, shards, target, train_rows)
        results = for_each_shard("shuffle", partial(write_shard, data, inputs, shuffle, splitter, target, mean_weight))
        sums = {key: np.sum([r[key] for r in results], axis=0) for key in ("rows", "totals", "repeated", "crossing")}
        rows = dict(zip(SPLITS, sums["rows"].tolist(), strict=True))
        _check_splits(data, target, rows, sums["totals"], sums["crossing"])
        if sums["crossing"]:
            say(f"Left out {sums['crossing']:,} held-out rows that are copies of rows in an earlier split.")
        if awaiting := sum(job.awaiting_label for job in found):
            say(f"Left out {awaiting:,} rows that were younger than data.label_delay when the log was written.")
        part_rows = dict(zip(SPLITS, np.transpose([result["written"] for result in results]).tolist(), strict=True))
        return Prepared(
            rows_used={"train": RowCount(sum(part_rows["train"]), rows["train"])},
            part_rows=part_rows,
            inputs=inputs,
            target=target,
            rows=rows,
            rows_without_label=sum(job.unlabelled for job in found) + awaiting,
            repeated_rows=int(sums["repeated"]),
            tied=tied,
            by_time=data.time is not None,
            test_digests=joined_digests(result["digests"] for result in results),
            totals=sums["totals"].tolist(),
            history=history,
        )


def prepare(run: Run, inputs: Inputs, files: dict[str, list[SourceFile]], like: Prepared | None = None) -> Prepared:
    history = None if like else run.pipeline.features.history
    return Prepare(run.pipeline.log, inputs, files, like, history).run(run, "prepare")
