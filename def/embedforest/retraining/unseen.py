"""Finding the challenger's test rows that the champion didn't learn from either.

In an ordered log those are the rows after its newest. Otherwise every version keeps hashes of its rows.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from embedforest import storage
from embedforest.datasets.parts import Part, parts_of, total_rows
from embedforest.datasets.row_keys import input_hashes
from embedforest.datasets.shards import read_shard
from embedforest.datasets.stage_outputs import Prepared
from embedforest.features.folds import Folds, is_among, uniform
from embedforest.retraining.champion import History
from embedforest.retraining.window import SplitFiles
from embedforest.runtime.progress import Progress
from embedforest.runtime.run import Run
from embedforest.tasks.registry import TASKS
from embedforest.tasks.target import group_numbers

MAX_HASHED_ROWS = 4_000_000  # past this a version keeps a share of its rows, chosen by hash
Masks = list[np.ndarray]  # one for each test part


def _span(part: Part) -> tuple[float, float, float]:
    """The times of the oldest row, of the oldest group's last row, and of the newest row."""
    table = part.read(["time", "group"])
    times, starts = table["time"].to_numpy(), np.diff(group_numbers(table["group"].to_numpy()), prepend=-1)
    return times.min(), np.maximum.reduceat(times, np.flatnonzero(starts)).min(), times.max()


def history_of(splits: SplitFiles, prepared: Prepared) -> History:
    if splits.order is None:
        return History()
    if splits.order == "partition":
        valid, test = splits.starts["valid"], splits.starts["test"]
        return History("partition", valid[0], valid[0], valid[-1], test[-1])
    valid_spans, test_spans = (np.array([*map(_span, parts_of(prepared, split))]) for split in ("valid", "test"))
    return History(
        "time",
        newer_from=float(min(valid_spans.min(), test_spans.min())),
        trained_before=float(valid_spans[:, 1].min()),
        trained_until=float(valid_spans.max()),
        tested_until=float(test_spans.max()),
    )


def _whole_groups(part: Part, mask: np.ndarray) -> np.ndarray:
    group = group_numbers(part.read(["group"])["group"].to_numpy())
    return (np.bincount(group, ~mask) == 0)[group]


def _usable(run: Run, parts: Sequence[Part], masks: Masks) -> Masks:
    """A ranking is judged on whole groups."""
    return list(map(_whole_groups, parts, masks)) if TASKS[run.pipeline.task].by_group else masks


def rows_after(run: Run, splits: SplitFiles, prepared: Prepared, until: float) -> Masks:
    parts = parts_of(prepared, "test")
    if splits.order == "partition":
        return [np.full(part.rows, splits.starts["test"][0] > until) for part in parts]
    return _usable(run, parts, [part.read(["time"])["time"].to_numpy() > until for part in parts])


def _hashes(prepared: Prepared, share: float, part: Part) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which rows are in the sample; and for those, a hash of the inputs, and one of the inputs and the row's place."""
    shard = read_shard(prepared.inputs, Folds(), part)
    inputs = input_hashes(prepared.inputs, shard)
    sampled = uniform(inputs, 4) < share
    return sampled, inputs[sampled], (inputs ^ shard.units)[sampled]


def _hash_parts(run: Run, prepared: Prepared, share: float, parts: Sequence[Part], progress: Progress) -> list[Masks]:
    found = run.map("hash rows", partial(_hashes, prepared, share), parts, [part.rows for part in parts], progress)
    return [list(each) for each in zip(*found, strict=True)]


def seen_rows(run: Run, prepared: Prepared, progress: Progress) -> storage.Arrays:
    parts = parts_of(prepared, "train", "valid")
    share = min(MAX_HASHED_ROWS / total_rows(parts), 1.0)
    _, inputs, places = _hash_parts(run, prepared, share, parts, progress)
    return {"share": np.array(share), "inputs": np.concatenate(inputs), "places": np.concatenate(places)}


def rows_not_in(run: Run, prepared: Prepared, seen: storage.Arrays, progress: Progress) -> Masks:
    """Rows may share their inputs. While a seen row is still in its place, rows with the same inputs are known to be
    other rows. Once it has moved, any of them might be it, so none is used.
    """
    test = parts_of(prepared, "test")
    parts = test + parts_of(prepared, "train", "valid")
    sampled, inputs, places = _hash_parts(run, prepared, float(seen["share"]), parts, progress)
    moved = seen["inputs"][~is_among(seen["places"], np.concatenate(places))]
    unseen = ~is_among(np.concatenate(inputs[: len(test)]), moved)
    unseen &= ~is_among(np.concatenate(places[: len(test)]), seen["places"])
    mask = np.concatenate(sampled[: len(test)])
    mask[mask] = unseen
    return _usable(run, test, np.split(mask, np.cumsum([part.rows for part in test])[:-1]))
