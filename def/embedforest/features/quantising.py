"""One byte a value: 0 to 254 are bins, 255 means missing."""

import numpy as np

from embedforest.jit import kernel

MISSING = 255
MAX_BINS = 255
# Where bin edges fall, as shares of a sample. Bins shrink towards both ends, since rare extremes often matter most.
_TAIL = np.geomspace(1e-4, 0.02, 24, endpoint=False)
_SHARES = np.concatenate([_TAIL, np.linspace(0.02, 0.98, MAX_BINS - 1 - 2 * len(_TAIL)), 1 - _TAIL[::-1]])


def quantile_edges(sample: np.ndarray) -> np.ndarray:
    """For each column, 255 ascending bin edges padded with infinity. A value's bin is how many lie below it."""
    edges = np.full((sample.shape[1], MAX_BINS), np.inf, np.float32)
    largest = np.finfo(np.float32).max
    by_column = np.ascontiguousarray(sample.T).clip(-largest, largest)
    by_column.sort()
    for column, values in zip(edges, by_column, strict=True):
        values = values[~np.isnan(values)]
        distinct = np.append(values[:1], values[1:][values[1:] != values[:-1]])
        below = np.arange(len(distinct) - 1)
        if len(distinct) > MAX_BINS:
            # Half of the bin edges are quantiles of the rows and half of the distinct values, so that a column that is
            # mostly one value keeps its tail apart.
            by_rows = np.searchsorted(distinct, values[(_SHARES[::2] * len(values)).astype(int)])
            by_values = (_SHARES[1::2] * len(distinct)).astype(int)
            below = np.setdiff1d(np.concatenate([by_rows, by_values]), len(distinct) - 1)
        middle = distinct[below] / 2 + distinct[below + 1] / 2
        column[: len(below)] = np.where(middle < distinct[below + 1], middle, distinct[below])
    return edges


def count_bins(edges: np.ndarray) -> np.ndarray:
    """How many bin indices, missing aside, each column can take."""
    return np.isfinite(edges).sum(axis=1) + 1


@kernel
def quantise(values: np.ndarray, edges: np.ndarray, stack: np.ndarray, first: int) -> None:
    """Write the bin indices of float32 (rows, columns) into `stack` from column `first` on.

    Each of the binary search's eight steps runs across a whole row, so no load waits for the one before it.
    """
    n_rows, n_columns = values.shape
    bin_indices = np.empty(n_columns, np.uint32)
    for i in range(n_rows):
        bin_indices[:] = 0
        for bit in range(7, -1, -1):
            for j in range(n_columns):
                above = values[i, j] > edges[j, bin_indices[j] + np.uint32((1 << bit) - 1)]
                bin_indices[j] += np.uint32(above) << np.uint32(bit)
        for j in range(n_columns):
            stack[i, np.uint64(first + j)] = MISSING if np.isnan(values[i, j]) else bin_indices[j]


def affine_scale(sample: np.ndarray, n_bins: int) -> np.ndarray:
    """Each column's origin and bins per unit, as (2, columns): an even grid over all but its extreme values."""
    low, high = np.quantile(sample, [0.0005, 0.9995], axis=0)
    return np.stack([low, (n_bins - 1) / np.maximum(high - low, 1e-12)]).astype(np.float32)


@kernel
def quantise_affine(values: np.ndarray, scale: np.ndarray, n_bins: int, stack: np.ndarray, first: int) -> None:
    """As `quantise`, for columns that are never missing, at one multiply a value. A ReLU's zero keeps its own bin."""
    top = np.float32(n_bins - 1)
    for i in range(len(values)):
        row = stack[i, first:]
        for j in range(values.shape[1]):
            level = np.ceil((values[i, j] - scale[0, j]) * scale[1, j])
            row[j] = np.int32(min(level, top) if level > 0 else np.float32(0))
