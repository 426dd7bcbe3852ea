"""Which training rows may see which labels.

Rows are partitioned into folds. A feature made from labels is read through the out-of-fold table of the row's fold,
which never includes that fold, so a row's label can't move its own features. The last out-of-fold table holds every
fold: validation, test and served rows use it. Leaving out only the row itself would not do, since a forest learns to
undo the subtraction.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.features.text import mix

FOLDS = 7  # with the table of all rows, that makes one vector of eight floats
TIME_BUCKETS = 15


@dataclass(frozen=True)
class Folds:
    """Hash folds, or time buckets when there are `edges`."""

    field: int | None = None  # rows that share this field's value share a fold; with None, each unit draws its own
    by_group: bool = False  # the unit is a row's group, not the row
    edges: tuple[float, ...] | None = None  # where each time bucket after the first starts
    delay: float = 0.0  # how long after its row a label is known

    @property
    def count(self) -> int:
        return FOLDS if self.edges is None else len(self.edges) + 1

    def visible(self, half_life: float = np.inf) -> np.ndarray:
        """(out-of-fold tables, folds): 1 where an out-of-fold table reads a fold, and 0 elsewhere.

        With a half-life, which is counted in time buckets, only the newest fold that a table reads weighs 1.
        """
        if self.edges is None:
            seen = 1 - np.eye(self.count)
        else:
            starts, ends = np.array([-np.inf, *self.edges]), np.array([*self.edges, np.inf])
            seen = ends[None, :] + self.delay <= starts[:, None]
        seen = np.vstack([seen, np.ones(self.count)])
        ages = np.maximum(seen.sum(axis=1, keepdims=True) - 1 - np.arange(self.count), 0)
        return (seen * 0.5 ** (ages / half_life)).astype(np.float32)

    def units(self, value_hashes: np.ndarray, row_hashes: np.ndarray, group_hashes: np.ndarray) -> np.ndarray:
        """A hash for each row, equal for rows that must stay together."""
        if self.field is not None:
            return value_hashes[:, self.field]
        return group_hashes if self.by_group else row_hashes

    def of(self, units: np.ndarray, times: np.ndarray) -> np.ndarray:
        if self.edges is None:
            return (uniform(units, 1) * FOLDS).astype(np.int64)
        return np.searchsorted(self.edges, times, side="right")


def uniform(hashes: np.ndarray, salt: int) -> np.ndarray:
    """A number in [0, 1) for each hash, independent between salts."""
    return (mix(np.ascontiguousarray(hashes), np.uint64(salt)) >> np.uint64(11)) / 2.0**53


def is_among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`np.isin`, which on 64-bit hashes is ten times slower."""
    return pc.is_in(pa.array(hashes), pa.array(known)).to_numpy(zero_copy_only=False)


def time_buckets(times: np.ndarray, delay: float) -> Folds:
    edges = np.unique(np.quantile(times, np.arange(1, TIME_BUCKETS) / TIME_BUCKETS, method="lower"))
    return Folds(edges=tuple(edges[edges > times.min()].tolist()), delay=delay)


def folds_like_validation(train: np.ndarray, valid: np.ndarray) -> int | None:
    """The column of hashes whose values repeat in training but are mostly new in validation, if there is one.

    Such a column (a campaign, a session, a headline under test) will be new when serving too. With folds of single
    rows the forest would lean on counts that it won't have then.
    """
    best, widest = None, 0.0
    for column in range(train.shape[1]):
        values, counts = np.unique(train[:, column], return_counts=True)
        repeated = counts[counts > 1].sum() / len(train)
        known = is_among(valid[:, column], values).mean()
        if len(values) >= 10 * FOLDS and known < repeated / 2 and repeated - known > max(widest, 0.25):
            best, widest = column, repeated - known
    return best
