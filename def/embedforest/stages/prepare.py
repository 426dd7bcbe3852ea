"""Stage 1: read the log once, shuffle it into shards, and split each into training, validation and test rows.

Rows go to shards by a hash of their group, so every shard is a random sample of whole groups, however the files were
sorted.
"""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from embedforest.errors import InputError
from embedforest.features.rows import Inputs
from embedforest.features.slots import uniform
from embedforest.reporting.progress import Report
from embedforest.spec import Data, Pipeline
from embedforest.stages.canonical import canonical_rows
from embedforest.stages.digests import joined_digests, row_digests
from embedforest.stages.parts import write_part
from embedforest.stages.run import Manifest, Run, Stage
from embedforest.stages.shuffle import Shuffle, Spill, Stream
from embedforest.tables.sources import Piece, SourceFile, deal_pieces, naming, read_piece
from embedforest.tasks.labels import MAX_CLASSES, class_target, encode_labels
from embedforest.tasks.target import Target, group_numbers

SPLITS = ("train", "valid", "test")
TRAIN, VALID, TEST = range(3)
SHARD_ROWS, SHARD_VALUES = 250_000, 1 << 25
MAX_SPLIT_ROWS = 4_000_000  # the most rows that are split off for validation, and for test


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


def shard_rows_of(data: Data, n_columns: int) -> int:
    return data.shard_rows or min(SHARD_ROWS, SHARD_VALUES // n_columns)


def _scatter(
    pipeline: Pipeline, inputs: Inputs, shuffle: Shuffle, rows: int, job: tuple[int, int, list[Piece]]
) -> tuple[list[Spill], dict[str, int], int]:
    """Returns the spills, each class's rows, and the rows without a label."""
    number, split, pieces = job
    rng, held = np.random.default_rng([pipeline.seed, number]), list[pa.Table]()
    spills, labels, unlabelled, held_rows = list[Spill](), Counter[str](), 0, 0

    def spill() -> None:
        table = pa.concat_tables(held).combine_chunks()
        held.clear()
        table = table.append_column("split", pa.array(np.full(table.num_rows, split, np.int8)))
        spills.append(shuffle.deal(f"read-{number:05}-{len(spills)}.arrows", table, 0, shuffle.shards))

    for piece in pieces:
        for table in read_piece(piece, inputs.columns + pipeline.data.columns, max(rows // 8, min(rows, 8_192))):
            with naming(piece.url):
                held.append(canonical_rows(pipeline, inputs, table, rng))
            unlabelled, held_rows = unlabelled + table.num_rows - len(held[-1]), held_rows + len(held[-1])
            if not pa.types.is_floating(held[-1]["label"].type) and len(labels) <= MAX_CLASSES:
                found = held[-1]["label"].value_counts()[: MAX_CLASSES + 1].to_pylist()
                labels.update({entry["values"]: entry["counts"] for entry in found})
            if held_rows >= rows:
                spill()
                held_rows = 0
    if held_rows:
        spill()
    return spills, dict(labels), unlabelled


def _gather(shuffle: Shuffle, streams: list[Stream]) -> pa.Table:
    """A shard's rows, in random order but for each group's rows being adjacent."""
    shard = shuffle.gather(streams).combine_chunks()
    return shard.sort_by([("group", "ascending"), ("split", "ascending"), ("row", "ascending")])


def _write_shard(
    data: Data,
    inputs: Inputs,
    shuffle: Shuffle,
    splitter: Splitter,
    target: Target,
    mean_weight: float,
    job: tuple[int, list[Stream]],
) -> tuple[list[int], list[int], list[float], dict[str, int]]:
    """Returns each split's rows before and after down-sampling, the sums for `base_score` and the test digests."""
    folder, number, shard = shuffle.folder, job[0], _gather(shuffle, job[1])
    splits, labels = splitter.splits(shard), encode_labels(target, shard["label"])
    digests = row_digests(inputs, shard.filter(splits == TEST))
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
        np.append(weights.sum(), weights @ target.outcomes(labels)).tolist(),
        digests,
    )


def _target(pipeline: Pipeline, labels: Counter[str], sample: pa.Table) -> Target:
    data = pipeline.data
    if data.impressions is not None:
        return Target("binary", ["0", "1"])
    if pipeline.task in ("binary", "multiclass"):
        return class_target(pipeline.task, labels, data.positive, data.label)
    values = sample["label"].to_numpy()
    return Target(pipeline.task, [], float(values.mean()), float(values.std()) or 1.0)


def _from_sample(
    pipeline: Pipeline, shuffle: Shuffle, shards: list[list[Stream]], labels: Counter[str], train_rows: int
) -> tuple[Splitter, Target, float]:
    """Where to split, the target and the mean weight, from the first shard with training rows."""
    data, gathered = pipeline.data, (_gather(shuffle, streams) for streams in shards)
    sample = next((shard for shard in gathered if TRAIN in shard["split"].to_numpy()), None)
    if sample is None:
        raise InputError(f"{data.train} has no rows with a label in column {data.label!r}.")
    splitter = _splitter(data, sample, train_rows)
    training = splitter.splits(sample) == TRAIN
    sample = sample.select(["label", "weight"]).filter(training | ~training.any())
    return splitter, _target(pipeline, labels, sample), sample["weight"].to_numpy().mean() or 1.0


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
        shard_rows = shard_rows_of(data, len(inputs.columns))
        dealt = [(SPLITS.index(split), job) for split in files for job in deal_pieces(files[split], shard_rows)]
        sizes = [sum(piece.rows for piece in job) for _, job in dealt]
        shuffle = Shuffle(folder, max(-(-sum(sizes) // shard_rows), 1))
        scatter, jobs = (
            partial(_scatter, pipeline, inputs, shuffle, shard_rows),
            [(n, *job) for n, job in enumerate(dealt)],
        )
        spills, labels, unlabelled = list[Spill](), Counter[str](), 0
        for more_spills, more_labels, more in run.resumable_map("read", scatter, jobs, sizes, report, folder):
            spills += more_spills
            labels = Counter(dict(islice((labels + Counter(more_labels)).items(), MAX_CLASSES + 1)))
            unlabelled += more
        each = sum(sizes) // shuffle.shards
        shards = shuffle.finish(run, spills, each, report) if spills else []
        train_rows = sum(file.rows for file in files["train"])
        splitter, target, mean_weight = _from_sample(pipeline, shuffle, shards, labels, train_rows)
        write = partial(_write_shard, data, inputs, shuffle, splitter, target, mean_weight)
        results = run.resumable_map("shuffle", write, list(enumerate(shards)), [each] * len(shards), report, folder)
        read, written, totals, digests = zip(*results, strict=True)
        rows = dict(zip(SPLITS, np.sum(read, axis=0).tolist(), strict=True))
        _check_splits(data, target, rows, np.sum(totals, axis=0))
        return {
            "parts": dict(zip(SPLITS, np.transpose(written).tolist(), strict=True)),
            "rows": rows,
            "rows_without_label": unlabelled,
            "test_digests": joined_digests(digests),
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
