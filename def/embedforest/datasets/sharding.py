"""From shuffled rows to written shards: where to split them, their labels' scale, and their weights."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from embedforest.datasets import copies
from embedforest.datasets.clock import check_labels_arrived
from embedforest.datasets.digests import row_digests
from embedforest.datasets.parts import write_part
from embedforest.datasets.shuffle import Shuffle, Stream
from embedforest.datasets.splitting import SPLITS, TEST, TRAIN, Groups, Splitter, choose_splits, groups_of
from embedforest.errors import InputError
from embedforest.features.folds import uniform
from embedforest.features.rows import Inputs
from embedforest.runtime.stage import Workspace
from embedforest.spec import Data, Log
from embedforest.tasks.target import Target

SAMPLE_GROUPS = 20_000  # shards are read until so many groups are known, to find where to split
Shards = list[list[Stream]]


def _gather(shuffle: Shuffle, streams: list[Stream], columns: list[str] | None = None) -> pa.Table:
    """A shard's rows, in random order, except that each group's rows are adjacent."""
    shard = shuffle.gather(streams)
    shard = shard.select(columns or shard.column_names).combine_chunks()
    return shard.sort_by([("group", "ascending"), ("split", "ascending"), ("row", "ascending")])


def _group_sums(shuffle: Shuffle, target: Target, streams: list[Stream]) -> tuple[Groups, np.ndarray]:
    """A shard's groups, and for each the sums of: rows, weights, trials, label x trials, and squares about its mean."""
    shard = _gather(shuffle, streams, ["group", "split", "row", "time", "label", "weight", "impressions"])
    labels = shard["label"].to_numpy() if not target.classes else target.encode(shard["label"])
    weights, trials, groups = shard["weight"].to_numpy(), shard["impressions"].to_numpy(), groups_of(shard)
    means = groups.sums(labels * trials) / groups.sums(trials)
    squares = (labels - np.repeat(means, np.diff(groups.first_rows, append=len(shard)))) ** 2
    by_row = (np.ones(len(shard)), weights, trials, labels * trials, squares)
    return groups, np.column_stack([groups.sums(each) for each in by_row])


def plan_splits(
    workspace: Workspace, log: Log, shuffle: Shuffle, shards: Shards, target: Target, train_rows: int
) -> tuple[Splitter, Target, float]:
    """Where to split, the target with its scale, and the mean weight, from as many shards as hold enough groups."""
    data, read = log.data, partial(_group_sums, shuffle, target)
    found = [read(shards[0])]
    while len(found) < len(shards) and (known := sum((g.splits == TRAIN).sum() for g, _ in found)) < SAMPLE_GROUPS:
        more = shards[len(found) : math.ceil(len(found) * min(1.2 * SAMPLE_GROUPS / max(known, 1), 64))]
        found += workspace.map("sample groups", read, more, [1] * len(more))
    groups = Groups(*map(np.concatenate, zip(*(groups for groups, _ in found), strict=True)))
    sums = np.concatenate([sums for _, sums in found])
    if TRAIN not in groups.splits:
        raise InputError(f"{data.train} has no rows with a label in column {data.label!r}.")
    if data.label_delay and target.has_positive_class:
        check_labels_arrived(log, groups.times, sums[:, 2], sums[:, 3])
    splitter = choose_splits(data, groups, train_rows)
    rows, weights, _, labels, squares = sums[splitter.of_groups(groups) == TRAIN].T
    if not target.classes:
        centre = labels.sum() / rows.sum()
        variance = (squares.sum() + rows @ (labels / rows - centre) ** 2) / rows.sum()
        target = replace(target, centre=float(centre), scale=float(np.sqrt(variance)) or 1.0)
    return splitter, target, weights.sum() / rows.sum() or 1.0


def write_shard(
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
