"""Choosing the pairs of columns that get vectors.

If two columns interact through a few hidden dimensions, the table of residuals by their commonest values has singular
values above those of noise. That costs one pass a pair. Columns of many IDs meet too rarely for such a table to show
anything, so their pairs are always tried.
"""

from collections.abc import Collection
from itertools import combinations

import numpy as np

from embedforest.jit import kernel

COMMONEST = 64  # values of a column in the table
ALWAYS_TRIED = 4  # the columns with the most IDs
MAX_ROWS = 2_000_000


@kernel
def _table(first: np.ndarray, second: np.ndarray, curvatures: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    table = np.zeros((COMMONEST + 1, COMMONEST + 1, 2), np.float32)
    for i in range(len(first)):
        table[first[i], second[i], 0] += gradients[i]
        table[first[i], second[i], 1] += curvatures[i]
    return table[:COMMONEST, :COMMONEST]


def _evidence(table: np.ndarray) -> float:
    """Chi-squared beyond that of noise, whose largest singular value follows from the cells that have rows."""
    gradients, curvatures = table[..., 0], table[..., 1]
    filled = curvatures / (curvatures + 1)
    noise = (np.sqrt(filled.sum(axis=0).max()) + np.sqrt(filled.sum(axis=1).max())) ** 2
    squares = np.linalg.svd(gradients / np.sqrt(curvatures + 1), compute_uv=False) ** 2
    return float(np.maximum(squares - 1.2 * noise - 4, 0).sum())


def choose_pairs(
    ids: np.ndarray,
    sizes: np.ndarray,
    curvatures: np.ndarray,
    residuals: np.ndarray,
    limit: int,
    alone: Collection[int],
) -> dict[tuple[int, int], bool]:
    """Up to `limit` pairs, the likeliest first, and whether each showed an interaction. `ids` is (columns, rows)."""
    common = [np.minimum(column[:MAX_ROWS], COMMONEST).astype(np.uint8) for column in ids]
    gradients = curvatures[:MAX_ROWS] * residuals[:MAX_ROWS]
    paired = [k for k in range(len(ids)) if k not in alone]
    pairs = list(combinations(paired, 2))
    evidence = {(a, b): _evidence(_table(common[a], common[b], curvatures, gradients)) for a, b in pairs}
    shown = sorted(filter(evidence.__getitem__, pairs), key=evidence.__getitem__, reverse=True)
    largest = sorted(k for k in sorted(paired, key=lambda k: -int(sizes[k]))[:ALWAYS_TRIED] if sizes[k] > COMMONEST)
    tried = list(combinations(largest, 2))[: max(limit // 2, 1)]
    chosen = [pair for pair in shown if pair not in tried][: limit - len(tried)] + tried
    return {pair: evidence[pair] > 0 for pair in sorted(chosen, key=evidence.__getitem__, reverse=True)}
