"""The thresholds (cuts) that nodes may try, from a small sample of the rows, and each node's random draw of them.

Every draw is a hash of the seed and of a row's or a node's place, so a forest doesn't depend on the number of workers.
"""

import math
from typing import NamedTuple

import numpy as np

from embedforest import spec
from embedforest.features.folds import uniform
from embedforest.features.quantising import MISSING
from embedforest.features.text import mix
from embedforest.runtime.worker_group import WorkerGroup

CUTS = 32  # that a node tries in a column
GRIDS = 8  # a column's candidates are partitioned into this many interleaved sets of cuts
MISSING_BIN = CUTS + 1
EVERY_BIN = MISSING - 1  # the cut that leaves only missing values on the right
MIN_SAMPLE_ROWS = 1_000
_BLOCK_ROWS = 1_024


class Candidates(NamedTuple):
    """Grid g belongs to column g // GRIDS."""

    cuts: np.ndarray  # uint8 (grids, CUTS + 1): the highest bin index in each of the grid's intervals
    bins: np.ndarray  # uint8 (grids, 256): the interval that each bin index falls in
    usable: np.ndarray  # the columns that aren't constant
    branches: np.ndarray  # bool (columns): whether missing values get the third branch
    medians: np.ndarray  # the bin index that stands in for a missing value in the other columns
    n_drawn: int  # columns for each node

    def draw(self, keys: np.ndarray) -> np.ndarray:
        """Grids (nodes, n_drawn): one from each of that many runs of the columns, which start anywhere."""
        edges = np.arange(self.n_drawn + 1) * len(self.usable) // self.n_drawn
        hashes = mix(keys[:, None], np.arange(self.n_drawn, dtype=np.uint64))
        turn = (keys >> np.uint64(32)).astype(np.int64)[:, None]
        places = turn + edges[:-1] + (hashes >> np.uint64(32)).astype(np.int64) % np.diff(edges)
        return self.usable[places % len(self.usable)] * GRIDS + (hashes % np.uint64(GRIDS)).astype(np.int64)


def find_candidates(
    bin_indices: np.ndarray, row_keys: np.ndarray, n_rows: int, settings: spec.RandomForest, worker_group: WorkerGroup
) -> Candidates:
    """A column's candidates are the bin indices that the sample holds. `n_rows` counts every worker's rows."""
    n_columns = bin_indices.shape[1]
    sampled = np.flatnonzero(uniform(row_keys, 0) < max(settings.sample, MIN_SAMPLE_ROWS / n_rows))
    counts, firsts = np.zeros(n_columns * 256, np.int64), np.arange(n_columns) * 256
    for at in range(0, len(sampled), _BLOCK_ROWS):
        counts += np.bincount((bin_indices[sampled[at : at + _BLOCK_ROWS]] + firsts).ravel(), minlength=len(counts))
    own = (
        counts.reshape(-1, 256)[:, :MISSING],
        bin_indices.min(axis=0, initial=MISSING),
        bin_indices.max(axis=0, initial=0),
    )
    every_count, every_low, every_high = zip(*worker_group.gather(own), strict=True)
    seen, low, high = np.sum(every_count, axis=0), np.min(every_low, axis=0), np.max(every_high, axis=0)

    branches = (high == MISSING) & settings.missing_branch
    medians = (2 * seen.cumsum(axis=1) >= seen.sum(axis=1, keepdims=True)).argmax(axis=1)
    cuts = np.full((n_columns, GRIDS, CUTS + 1), EVERY_BIN, np.uint8)
    bins = np.empty((n_columns, GRIDS, 256), np.uint8)
    for column in range(n_columns):
        # The lowest and highest bin indices set apart rare values, such as a flag's, that the sample lacks.
        found = np.union1d(np.flatnonzero(seen[column]), np.clip([low[column], int(high[column]) - 1], 0, EVERY_BIN))
        step = math.ceil(len(found) / CUTS)
        for grid in range(GRIDS):
            spaced = found[grid % step :: step]
            cuts[column, grid, : len(spaced)] = spaced
            bins[column, grid] = np.searchsorted(cuts[column, grid], np.arange(256))
        if not branches[column]:
            bins[column, :, MISSING] = bins[column, :, medians[column]]
    usable = np.flatnonzero(low < high)
    n_drawn = min(settings.columns or math.ceil(math.sqrt(len(usable))), len(usable))
    return Candidates(cuts.reshape(-1, CUTS + 1), bins.reshape(-1, 256), usable, branches, medians, n_drawn)
