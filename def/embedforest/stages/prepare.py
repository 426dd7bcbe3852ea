"""Stage 1: read the log once, shuffle it into shards, and split each into training, validation and test rows.

Readers deal rows to shards by a hash of their group, and spill one Arrow batch a shard. Each shard then gathers its
batches. So every shard is a random sample of whole groups, however the files were sorted.
"""

import dataclasses
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from embedforest import storage
from embedforest.errors import InputError
from embedforest.features.rows import Inputs
from embedforest.features.slots import uniform
from embedforest.reporting.progress import Report
from embedforest.spec import Data, Pipeline
from embedforest.stages.canonical import canonical_rows
from embedforest.stages.parts import write_part
from embedforest.stages.run import Manifest, Run, Stage
from embedforest.tables.sources import Piece, SourceFile, deal_pieces, naming, read_piece
from embedforest.tasks.labels import MAX_CLASSES, class_target, encode_labels
from embedforest.tasks.target import Target, group_numbers

SPLITS = ("train", "valid", "test")
TRAIN, VALID, TEST = range(3)
SHARD_ROWS, SHARD_VALUES = 250_000, 1 << 25
MAX_SPLIT_ROWS = 4_000_000  # the most rows that are split off for validation, and for test


class Scattered(NamedTuple):
    spills: list[str]
    labels: Counter[str]
    unlabelled: int


@dataclass(frozen=True)
class Splitter:
    """Moves rows of the training files to the splits that have no files: the newest groups, or else the first."""

    shares: dict[int, float]
    starts: dict[int, float] | None = None  # the time from which a group belongs to each split

    def splits(self, shard: pa.Table) -> np.ndarray:
        splits = shard["split"].to_numpy().copy()
        own = splits == TRAIN
        group = group_numbers(shard["group"].to_numpy()[own])
        if not len(group):
            return splits
        moved = np.full(group[-1] + 1, TRAIN, np.int8)
        if self.starts is None:
            taken = 0
            for split, share in self.shares.items():
                count = max(round(share * len(moved)), 1)
                moved[taken : taken + count] = split
                taken += count
        else:
            for split in sorted(self.starts):
                moved[_group_times(shard) >= self.starts[split]] = split
        splits[own] = moved[group]
        return splits


def _group_times(shard: pa.Table) -> np.ndarray:
    """The time of each group's last row, in the training files."""
    own = shard["split"].to_numpy() == TRAIN
    starts = np.flatnonzero(np.diff(group_numbers(shard["group"].to_numpy()[own]), prepend=-1))
    return np.maximum.reduceat(shard["time"].to_numpy()[own], starts)


def _splitter(data: Data, sample: pa.Table, train_rows: int) -> Splitter:
    wanted = {TEST: data.test_share, VALID: data.valid_share}
    shares = {
        k: min(share, MAX_SPLIT_ROWS / train_rows) for k, share in wanted.items() if SPLITS[k] not in data.sources
    }
    if data.time is None or not shares:
        return Splitter(shares)
    times = np.sort(_group_times(sample))
    if len(distinct := np.unique(times)) <= len(shares):
        raise InputError(
            f"Column {data.time!r} has {len(distinct)} different times, too few to split by. "
            "Give data.valid and data.test, or remove data.time."
        )
    starts, later, place = {}, 0.0, len(distinct)
    for order, (split, share) in enumerate(shares.items()):
        later += share
        wanted_place = np.searchsorted(distinct, times[min(int((1 - later) * len(times)), len(times) - 1)])
        place = int(np.clip(wanted_place, len(shares) - order, place - 1))
        starts[split] = float(distinct[place])
    return Splitter(shares, starts)


def _scatter(
    pipeline: Pipeline, inputs: Inputs, folder: str, shards: int, rows: int, job: tuple[int, int, list[Piece]]
) -> Scattered:
    number, split, pieces = job
    rng, held = np.random.default_rng([pipeline.seed, number]), list[pa.Table]()
    spills, labels, unlabelled = list[str](), Counter[str](), 0

    def spill() -> None:
        table = pa.concat_tables(held)
        held.clear()
        shard = table["group"].to_numpy() % np.uint64(shards)
        table = table.append_column("split", pa.array(np.full(len(shard), split, np.int8)))
        if not len(shard):
            return
        batch = table.take(np.argsort(shard, kind="stable")).combine_chunks().to_batches()[0]
        sizes = np.bincount(shard.astype(np.intp), minlength=shards)
        spills.append(f"{folder}/spill/{number:05}-{len(spills)}.arrow")
        options = pa.ipc.IpcWriteOptions(compression="lz4")
        with storage.writing(spills[-1]) as file, pa.ipc.new_file(file, batch.schema, options=options) as writer:
            for end, size in zip(np.cumsum(sizes), sizes, strict=True):
                writer.write_batch(batch.slice(end - size, size))

    for piece in pieces:
        for table in read_piece(piece, inputs.columns + pipeline.data.columns, min(rows, 65_536)):
            with naming(piece.url):
                held.append(canonical_rows(pipeline, inputs, table, rng))
            unlabelled += table.num_rows - held[-1].num_rows
            if not pa.types.is_floating(held[-1]["label"].type) and len(labels) <= MAX_CLASSES:
                found = held[-1]["label"].value_counts()[: MAX_CLASSES + 1].to_pylist()
                labels.update({entry["values"]: entry["counts"] for entry in found})
            if sum(map(len, held)) >= rows:
                spill()
    if held:
        spill()
    return Scattered(spills, labels, unlabelled)


def _gather(spills: list[str], number: int) -> pa.Table:
    """A shard's rows, in random order but for each group's rows being adjacent."""

    def read(url: str) -> pa.RecordBatch:
        with storage.reading(url) as file:
            return pa.ipc.open_file(file).get_batch(number)

    with ThreadPoolExecutor(8) as pool:
        shard = pa.Table.from_batches(pool.map(read, spills))
    return shard.sort_by([("group", "ascending"), ("split", "ascending"), ("row", "ascending")])


def _write_shard(
    data: Data, folder: str, spills: list[str], splitter: Splitter, target: Target, mean_weight: float, number: int
) -> tuple[list[int], list[int], np.ndarray]:
    """Returns each split's rows before and after down-sampling, and the training rows' sums for `base_score`."""
    shard = _gather(spills, number)
    splits, labels = splitter.splits(shard), encode_labels(target, shard["label"])
    weights = shard["weight"].to_numpy() / mean_weight * shard["impressions"].to_numpy()
    # Kept negatives stand for the dropped ones by weight. That is the only correction, so every stage has it once.
    sampled = (splits == TRAIN) & (labels == 0) & (data.negative_rate < 1)
    weights[sampled] /= data.negative_rate
    kept = ~sampled | (uniform(shard["row"].to_numpy(), 3) < data.negative_rate)
    shard = shard.drop_columns(["label", "weight", "impressions", "split"])
    shard = shard.append_column("label", [labels]).append_column("weight", [weights.astype(np.float32)])
    written = [write_part(folder, name, number, shard.filter(kept & (splits == k))) for k, name in enumerate(SPLITS)]
    weights *= kept & (splits == TRAIN)
    return (
        np.bincount(splits, minlength=3).tolist(),
        written,
        np.append(weights.sum(), weights @ target.outcomes(labels)),
    )


def _target(pipeline: Pipeline, labels: Counter[str], sample: pa.Table) -> Target:
    data = pipeline.data
    if data.impressions is not None:
        return Target("binary", ["0", "1"])
    if pipeline.task in ("binary", "multiclass"):
        return class_target(pipeline.task, labels, data.positive, data.label)
    values = sample["label"].to_numpy()
    return Target(pipeline.task, [], float(values.mean()), float(values.std()) or 1.0)


def _check_splits(data: Data, target: Target, rows: dict[str, int], totals: np.ndarray) -> None:
    for split, count in rows.items():
        if not count:
            if split != "train" and split in data.sources:
                raise InputError(f"{data.sources[split]} has no rows with a label in column {data.label!r}.")
            raise InputError(f"{data.train} is too small to split: it leaves no {split} rows.")
    if not totals[0]:
        raise InputError(f"Column {data.weight!r} gives every training row a weight of 0.")
    classes = np.append(totals[1:], totals[0] - totals[1:].sum())
    if target.classes and (classes > 1e-9 * totals[0]).sum() < 2:
        raise InputError(f"Label column {data.label!r} has only one class in the training rows.")


def prepare(run: Run, inputs: Inputs, files: dict[str, list[SourceFile]]) -> Stage:
    pipeline, data = run.pipeline, run.pipeline.data

    def work(folder: str, report: Report) -> Manifest:
        shard_rows = data.shard_rows or min(SHARD_ROWS, SHARD_VALUES // len(inputs.columns))
        dealt = [(SPLITS.index(split), job) for split in files for job in deal_pieces(files[split], shard_rows)]
        sizes = [sum(piece.rows for piece in job) for _, job in dealt]
        shards = max(-(-sum(sizes) // shard_rows), 1)
        scatter = partial(_scatter, pipeline, inputs, folder, shards, shard_rows)
        spills, labels, unlabelled = list[str](), Counter[str](), 0
        for scattered in run.map("read", scatter, [(n, *job) for n, job in enumerate(dealt)], sizes, report):
            spills += scattered.spills
            labels = Counter(dict(islice((labels + scattered.labels).items(), MAX_CLASSES + 1)))
            unlabelled += scattered.unlabelled
        gathered = (_gather(spills, number) for number in range(shards if spills else 0))
        sample = next((shard for shard in gathered if TRAIN in shard["split"].to_numpy()), None)
        if sample is None:
            raise InputError(f"{data.train} has no rows with a label in column {data.label!r}.")
        splitter = _splitter(data, sample, sum(sum(file.group_rows) for file in files["train"]))
        training = splitter.splits(sample) == TRAIN
        sample = sample.filter(training) if training.any() else sample
        target, mean_weight = _target(pipeline, labels, sample), sample["weight"].to_numpy().mean() or 1.0
        write = partial(_write_shard, data, folder, spills, splitter, target, mean_weight)
        read, written, totals = zip(
            *run.map("shuffle", write, range(shards), [sum(sizes) // shards] * shards, report), strict=True
        )
        storage.remove(f"{folder}/spill")
        rows = dict(zip(SPLITS, np.sum(read, axis=0).tolist(), strict=True))
        _check_splits(data, target, rows, np.sum(totals, axis=0))
        return {
            "parts": dict(zip(SPLITS, np.transpose(written).tolist(), strict=True)),
            "rows": rows,
            "rows_without_label": unlabelled,
            "target": dataclasses.asdict(target),
            "inputs": dataclasses.asdict(inputs),
            "totals": np.sum(totals, axis=0).tolist(),
        }

    versions = {split: [(file.url, file.version) for file in found] for split, found in files.items()}
    settings = data.model_dump(exclude={"label_delay"})
    return run.stage("prepare", [versions, settings, pipeline.task, pipeline.seed, dataclasses.asdict(inputs)], work)


def target_of(prepared: Stage) -> Target:
    return Target(**prepared.manifest["target"])


def inputs_of(prepared: Stage) -> Inputs:
    return Inputs(**prepared.manifest["inputs"])
