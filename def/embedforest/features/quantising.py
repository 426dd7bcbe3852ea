"""One byte a value: 0 to 254 are levels, 255 means missing."""

import numpy as np

from embedforest.jit import kernel

MISSING = 255
LEVELS = 255
# Where cuts fall, as shares of a sample. Bins shrink towards both ends, since rare extremes often matter most.
_TAIL = np.geomspace(1e-4, 0.02, 24, endpoint=False)
_SHARES = np.concatenate([_TAIL, np.linspace(0.02, 0.98, LEVELS - 1 - 2 * len(_TAIL)), 1 - _TAIL[::-1]])


def quantile_cuts(sample: np.ndarray) -> np.ndarray:
    """For each column, 255 ascending cuts padded with infinity. A value's code is the number of cuts below it."""
    cuts = np.full((sample.shape[1], LEVELS), np.inf, np.float32)
    largest = np.finfo(np.float32).max
    by_column = np.ascontiguousarray(sample.T).clip(-largest, largest)
    by_column.sort()
    for column, values in zip(cuts, by_column, strict=True):
        values = values[~np.isnan(values)]
        distinct = np.append(values[:1], values[1:][values[1:] != values[:-1]])
        below = np.arange(len(distinct) - 1)
        if len(distinct) > LEVELS:
            # Half of the cuts are quantiles of the rows and half of the distinct values, so that a column that is
            # mostly one value keeps its tail apart.
            by_rows = np.searchsorted(distinct, values[(_SHARES[::2] * len(values)).astype(int)])
            by_values = (_SHARES[1::2] * len(distinct)).astype(int)
            below = np.setdiff1d(np.concatenate([by_rows, by_values]), len(distinct) - 1)
        middle = distinct[below] / 2 + distinct[below + 1] / 2
        column[: len(below)] = np.where(middle < distinct[below + 1], middle, distinct[below])
    return cuts


def level_counts(cuts: np.ndarray) -> np.ndarray:
    """How many codes, missing aside, each column can take."""
    return np.isfinite(cuts).sum(axis=1) + 1


@kernel
def quantise(values: np.ndarray, cuts: np.ndarray, stack: np.ndarray, first: int) -> None:
    """Write the codes of float32 (rows, columns) into `stack` from column `first` on.

    Each of the binary search's eight steps runs across a whole row, so no load waits for the one before it.
    """
    n_rows, n_columns = values.shape
    codes = np.empty(n_columns, np.uint32)
    for i in range(n_rows):
        codes[:] = 0
        for bit in range(7, -1, -1):
            for j in range(n_columns):
                above = values[i, j] > cuts[j, codes[j] + np.uint32((1 << bit) - 1)]
                codes[j] += np.uint32(above) << np.uint32(bit)
        for j in range(n_columns):
            stack[i, np.uint64(first + j)] = MISSING if np.isnan(values[i, j]) else codes[j]


def affine_scale(sample: np.ndarray, levels: int) -> np.ndarray:
    """Each column's origin and levels a unit, as (2, columns): an even grid over all but its extreme values."""
    low, high = np.quantile(sample, [0.0005, 0.9995], axis=0)
    return np.stack([low, (levels - 1) / np.maximum(high - low, 1e-12)]).astype(np.float32)


@kernel
def quantise_affine(values: np.ndarray, scale: np.ndarray, levels: int, stack: np.ndarray, first: int) -> None:
    """As `quantise`, for columns that are never missing, at one multiply a value. A ReLU's zero keeps its own code."""
    top = np.float32(levels - 1)
    for i in range(len(values)):
        row = stack[i, first:]
        for j in range(values.shape[1]):
            level = np.ceil((values[i, j] - scale[0, j]) * scale[1, j])
            row[j] = np.int32(min(level, top) if level > 0 else np.float32(0))
