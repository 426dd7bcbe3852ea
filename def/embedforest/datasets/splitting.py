"""Which rows of the training files go to the validation and test splits that have no files of their own."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from embedforest.errors import InputError
from embedforest.spec import Data
from embedforest.tasks.target import group_numbers

SPLITS = ("train", "valid", "test")
TRAIN, VALID, TEST = range(3)
MAX_SPLIT_ROWS = 4_000_000  # the most rows that are split off for validation, and for test


class Groups(NamedTuple):
    """One entry for each group in each split's files. Without `data.group`, a row and its copies are a group."""

    hashes: np.ndarray
    splits: np.ndarray
    times: np.ndarray  # of the last row
    first_rows: np.ndarray

    def sums(self, by_row: np.ndarray) -> np.ndarray:
        return np.add.reduceat(by_row, self.first_rows) if len(by_row) else by_row


def groups_of(shard: pa.Table) -> Groups:
    """The shard is sorted by group and then by split."""
    hashes, splits, times = (shard[name].to_numpy() for name in ("group", "split", "time"))
    first = np.flatnonzero(np.diff(group_numbers(hashes) + group_numbers(splits), prepend=-1))
    return Groups(hashes[first], splits[first], np.maximum.reduceat(times, first) if len(first) else times, first)


class Splitter(NamedTuple):
    """Groups are ranked by time, newest last, or else by hash, smallest last. The last are held out."""

    by_time: bool
    starts: dict[int, float]  # the rank key from which a group belongs to each split

    def of_groups(self, groups: Groups) -> np.ndarray:
        splits, keys = groups.splits.copy(), _keys(groups, self.by_time)
        for split in sorted(self.starts):
            splits[(groups.splits == TRAIN) & (keys >= self.starts[split])] = split
        return splits

    def of_rows(self, shard: pa.Table) -> np.ndarray:
        groups = groups_of(shard)
        return np.repeat(self.of_groups(groups), np.diff(groups.first_rows, append=len(shard)))


def _keys(groups: Groups, by_time: bool) -> np.ndarray:
    return groups.times if by_time else -groups.hashes.astype(np.float64)


def choose_splits(data: Data, sample: Groups, train_rows: int) -> Splitter:
    """`sample` holds the groups of some shards, which are a random sample of all groups."""
    wanted = {TEST: data.test_share, VALID: data.valid_share}
    shares = {
        k: min(share, MAX_SPLIT_ROWS / train_rows) for k, share in wanted.items() if SPLITS[k] not in data.sources
    }
    keys = np.sort(_keys(sample, data.time is not None)[sample.splits == TRAIN])
    if len(distinct := np.unique(keys)) <= len(shares):
        if data.time is None:
            raise InputError(f"{data.train} is too small to split: it has {len(distinct)} different rows or groups.")
        raise InputError(
            f"Column {data.time!r} has {len(distinct)} different times, too few to split by. "
            "Give data.valid and data.test, or remove data.time."
        )
    starts, later, place = {}, 0, len(distinct)
    for order, (split, share) in enumerate(shares.items()):
        later += max(round(share * len(keys)), 1)
        wanted_place = np.searchsorted(distinct, keys[max(len(keys) - later, 0)])
        place = int(np.clip(wanted_place, len(shares) - order, place - 1))
        starts[split] = float(distinct[place])
    return Splitter(data.time is not None, starts)
