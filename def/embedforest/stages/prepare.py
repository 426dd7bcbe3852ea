"""Stage 1: read the log once, shuffle it into shards, and split each into training, validation and test rows.

Rows go to shards by a hash of their group, so every shard is a random sample of whole groups, however the files were
sorted.
"""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.datasets import copies
from embedforest.datasets.canonical import canonical_rows
from embedforest.datasets.clock import Clock, check_labels_arrived, clock_of
from embedforest.datasets.digests import joined_digests, row_digests
from embedforest.datasets.parts import write_part
from embedforest.datasets.shuffle import Shuffle, Spill, Stream
from embedforest.datasets.splitting import SPLITS, TEST, TRAIN, Groups, Splitter, choose_splits, groups_of
from embedforest.errors import InputError
from embedforest.features.folds import uniform
from embedforest.features.rows import Inputs
from embedforest.runtime.progress import Progress, say
from embedforest.runtime.run import Manifest, Run, Stage
from embedforest.spec import Data, Pipeline
from embedforest.tables.sources import Piece, SourceFile, naming, partition_pieces, read_piece
from embedforest.tasks.binary import Binary
from embedforest.tasks.classification import MAX_CLASSES
from embedforest.tasks.registry import TASKS, target_from_json
from embedforest.tasks.target import FoundLabels, Target

SHARD_ROWS, SHARD_VALUES = 250_000, 1 << 25
SAMPLE_GROUPS = 20_000  # shards are read until so many groups are known, to find where to split
Shards = list[list[Stream]]


def shard_rows_of(data: Data, n_columns: int) -> int:
    return data.shard_rows or min(SHARD_ROWS, SHARD_VALUES // n_columns)


class _Read(NamedTuple):
    """What one job found in its files."""

    spills: list[Spill]
    pattern_spills: list[Spill]  # see `copies.sample_patterns`
    classes: dict[str, int]  # each one's rows
    label_range: list[float]  # of labels that are numbers, in the training files
    unlabelled: int
    awaiting_label: int


@dataclass(frozen=True)
class _Reader:
    pipeline: Pipeline
    inputs: Inputs
    pattern_inputs: Inputs  # the columns by which copies are known
    clock: Clock
    shuffle: Shuffle
    spill_rows: int
    pattern_rate: float

    def _canonical(self, table: pa.Table, rng: np.random.Generator) -> pa.Table:
        row_hashes = rng.integers(1 << 64, size=table.num_rows, dtype=np.uint64)
        read = partial(canonical_rows, self.pipeline, table, row_hashes, self.clock.epoch_unit)
        rows = read(self.inputs)
        known_by = rows if self.pattern_inputs == self.inputs else read(self.pattern_inputs)
        return rows.append_column("pattern", [copies.patterns_of(self.pattern_inputs, known_by, self.pipeline.seed)])

    def __call__(self, job: tuple[int, int, list[Piece]]) -> _Read:
        number, split, pieces = job
        rng, held = np.random.default_rng([self.pipeline.seed, number]), list[pa.Table]()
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

        columns = self.inputs.columns + self.pattern_inputs.columns + self.pipeline.data.columns
        for piece in pieces:
            for table in read_piece(piece, columns, max(self.spill_rows // 8, min(self.spill_rows, 8_192))):
                with naming(piece.url):
                    labelled = self._canonical(table, rng)
                final = labelled["time"].to_numpy() <= self.clock.labelled_until
                held.append(labelled if final.all() else labelled.filter(final))
                unlabelled, awaiting = unlabelled + len(table) - len(labelled), awaiting + int((~final).sum())
                if sum(map(len, held)) >= self.spill_rows:
                    spill()
        if sum(map(len, held)):
            spill()
        return _Read(spills, pattern_spills, dict(classes), label_range, unlabelled, awaiting)


def _tie_copies(shuffle: Shuffle, job: tuple[int, list[Stream]]) -> Spill:
    return shuffle.partition(f"tied-{job[0]:05}.arrows", copies.tie_copies(shuffle.gather(job[1])), 0, shuffle.shards)


def _gather(shuffle: Shuffle, streams: list[Stream], columns: list[str] | None = None) -> pa.Table:
    """A shard's rows, in random order but for each group's rows being adjacent."""
    shard = shuffle.gather(streams)
    shard = shard.select(columns or shard.column_names).combine_chunks()
    return shard.sort_by([("group", "ascending"), ("split", "ascending"), ("row", "ascending")])


def _group_sums(shuffle: Shuffle, target: Target, streams: list[Stream]) -> tuple[Groups, np.ndarray]:
    """A shard's groups, and for each the sums of: rows, weights, trials, label x trials, and squares about its mean."""
    shard = _gather(shuffle, streams, ["group", "split", "row", "time", "label", "weight", "impressions"])
    labels = shard["label"].to_numpy() if not target.classes else target.encode(shard["label"])
    weights, trials, groups = shard["weight"].to_numpy(), shard["impressions"].to_numpy(), groups_of(shard)
    means = groups.sums(labels * trials) / groups.sums(trials)
    spread = (labels - np.repeat(means, np.diff(groups.first_rows, append=len(shard)))) ** 2
    by_row = (np.ones(len(shard)), weights, trials, labels * trials, spread)
    return groups, np.column_stack([groups.sums(each) for each in by_row])


def _from_sample(
    run: Run, shuffle: Shuffle, shards: Shards, target: Target, train_rows: int, progress: Progress
) -> tuple[Splitter, Target, float]:
    """Where to split, the target with its scale, and the mean weight, from as many shards as hold enough groups."""
    data, read = run.pipeline.data, partial(_group_sums, shuffle, target)
    found = [read(shards[0])]
    while len(found) < len(shards) and (known := sum((g.splits == TRAIN).sum() for g, _ in found)) < SAMPLE_GROUPS:
        more = shards[len(found) : math.ceil(len(found) * min(1.2 * SAMPLE_GROUPS / max(known, 1), 64))]
        found += run.map("sample groups", read, more, [1] * len(more), progress)
    groups = Groups(*map(np.concatenate, zip(*(groups for groups, _ in found), strict=True)))
    sums = np.concatenate([sums for _, sums in found])
    if TRAIN not in groups.splits:
        raise InputError(f"{data.train} has no rows with a label in column {data.label!r}.")
    if data.label_delay and target.has_positive_class:
        check_labels_arrived(run.pipeline, groups.times, sums[:, 2], sums[:, 3])
    splitter = choose_splits(data, groups, train_rows)
    rows, weights, _, labels, spread = sums[splitter.of_groups(groups) == TRAIN].T
    if not target.classes:
        centre = labels.sum() / rows.sum()
        variance = (spread.sum() + rows @ (labels / rows - centre) ** 2) / rows.sum()
        target = replace(target, centre=float(centre), scale=float(np.sqrt(variance)) or 1.0)
    return splitter, target, weights.sum() / rows.sum() or 1.0


def _write_shard(
    data: Data,
    inputs: Inputs,
    shuffle: Shuffle,
    splitter: Splitter,
    target: Target,
    mean_weight: float,
    job: tuple[int, list[Stream]],
) -> dict[str, Any]:
    """Returns each split's rows before and after down-sampling, the sums for `base_score`, and its copies."""
    folder, number, shard = shuffle.folder, job[0], _gather(shuffle, job[1])
    repeated, crossing = copies.count_copies(shard), copies.copied_from_earlier_split(shard)
    shard = shard.filter(~crossing) if crossing.any() else shard
    splits, labels = splitter.of_rows(shard), target.encode(shard["label"])
    digests = row_digests(inputs, shard.filter(splits == TEST))
    weights = shard["weight"].to_numpy() / mean_weight * shard["impressions"].to_numpy()
    # Kept negatives stand for the dropped ones by weight. That is the only correction, so every stage has it once.
    sampled = (splits == TRAIN) & (labels == 0) & (data.negative_rate < 1)
    weights[sampled] /= data.negative_rate
    kept = ~sampled | (uniform(shard["row"].to_numpy(), 3) < data.negative_rate)
    shard = shard.drop_columns(["label", "weight", "impressions", "split", "pattern"])
    shard = shard.append_column("label", [labels]).append_column("weight", [weights.astype(np.float32)])
    written = [write_part(folder, name, number, shard.filter(kept & (splits == k))) for k, name in enumerate(SPLITS)]
    weights *= kept & (splits == TRAIN)
    return {
        "rows": np.bincount(splits, minlength=3).tolist(),
        "written": written,
        "totals": np.append(weights.sum(), weights @ target.outcomes(labels)).tolist(),
        "digests": digests,
        "repeated": repeated,
        "crossing": int(crossing.sum()),
    }


def _unscaled_target(pipeline: Pipeline, found: list[_Read]) -> Target:
    data, classes = pipeline.data, Counter[str]()
    if data.impressions is not None:
        return Binary(["0", "1"])
    for each in found:
        classes = Counter(dict(islice((classes + Counter(each.classes)).items(), MAX_CLASSES + 1)))
    extremes = [label for each in found for label in each.label_range]
    return TASKS[pipeline.task].of_labels(FoundLabels(data.label, classes, extremes, data.positive))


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


def prepare(run: Run, inputs: Inputs, files: dict[str, list[SourceFile]], like: Stage | None = None) -> Stage:
    """With `like`, the same files' rows are prepared in other columns, and land in the places that they have there."""
    pipeline, data = run.pipeline, run.pipeline.data

    def work(folder: str, progress: Progress) -> Manifest:
        shard_rows = shard_rows_of(data, len(inputs.columns))
        partitioned = [
            (SPLITS.index(split), job) for split in files for job in partition_pieces(files[split], shard_rows)
        ]
        sizes = [sum(piece.rows for piece in job) for _, job in partitioned]
        shuffle = Shuffle(folder, max(-(-sum(sizes) // shard_rows), 1))
        clock = clock_of(pipeline, [file for found in files.values() for file in found])
        pattern_rate, each = copies.SAMPLE_ROWS / sum(sizes), sum(sizes) // shuffle.shards
        read = _Reader(pipeline, inputs, inputs_of(like) if like else inputs, clock, shuffle, shard_rows, pattern_rate)
        jobs = [(number, *job) for number, job in enumerate(partitioned)]
        found = [_Read(*result) for result in run.resumable_map("read", read, jobs, sizes, progress, folder)]
        if not (spills := [spill for job in found for spill in job.spills]):
            raise InputError(f"{data.train} has no rows with a label in column {data.label!r}.")
        shards, target = shuffle.finish(run, "deal", spills, each, progress), _unscaled_target(pipeline, found)

        def for_each_shard(step: str, function: Any) -> list[Any]:
            return run.resumable_map(step, function, list(enumerate(shards)), [each] * len(shards), progress, folder)

        patterns = shuffle.gather([(name, 0, end) for job in found for name, (_, end) in job.pattern_spills])
        tied = (
            like.manifest["tied"]
            if like
            else copies.has_copies(inputs, patterns, sum(sizes), shuffle.gather(shards[0]))
        )
        if tied:
            spills = for_each_shard("find copies", partial(_tie_copies, shuffle))
            shards = shuffle.finish(run, "deal copies", spills, each, progress)
        train_rows = sum(file.rows for file in files["train"])
        splitter, target, mean_weight = _from_sample(run, shuffle, shards, target, train_rows, progress)
        results = for_each_shard("shuffle", partial(_write_shard, data, inputs, shuffle, splitter, target, mean_weight))
        sums = {key: np.sum([r[key] for r in results], axis=0) for key in ("rows", "totals", "repeated", "crossing")}
        rows = dict(zip(SPLITS, sums["rows"].tolist(), strict=True))
        _check_splits(data, target, rows, sums["totals"], sums["crossing"])
        if sums["crossing"]:
            say(f"Left out {sums['crossing']:,} held-out rows that are copies of rows in an earlier split.")
        if awaiting := sum(job.awaiting_label for job in found):
            say(f"Left out {awaiting:,} rows that were younger than data.label_delay when the log was written.")
        return {
            "parts": dict(zip(SPLITS, np.transpose([result["written"] for result in results]).tolist(), strict=True)),
            "rows": rows,
            "rows_without_label": sum(job.unlabelled for job in found) + awaiting,
            "repeated_rows": int(sums["repeated"]),
            "tied": tied,
            "test_digests": joined_digests(result["digests"] for result in results),
            "target": target.to_json(),
            "inputs": dataclasses.asdict(inputs),
            "totals": sums["totals"].tolist(),
        }

    versions = {split: [(file.url, file.version) for file in found] for split, found in files.items()}
    settings = data.model_dump(), pipeline.retrain.model_dump(include={"delay", "max_label_ratio"})
    keyed = [versions, settings, pipeline.task, pipeline.seed, dataclasses.asdict(inputs), like]
    return run.stage("prepare", keyed, work)


def target_of(prepared: Stage) -> Target:
    return target_from_json(prepared.manifest["target"])


def inputs_of(prepared: Stage) -> Inputs:
    return Inputs(**prepared.manifest["inputs"])
