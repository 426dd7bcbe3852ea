"""Deviations: how far a number, or the ratio of two, lies from its usual value for the row's ID.

An amount may be ordinary in the log and yet odd for this card, and a price a unit odd for this product. A deviation is
the difference from the ID's median in units of the ID's typical difference, on a logarithmic scale. No label is in it.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from embedforest.jit import kernel

CATEGORY, NUMBER, DIVISOR, FIRST_ROW = range(4)
MIN_ROWS = 4  # an ID with fewer has no usual value
PRIOR_ROWS = 5  # an ID's typical difference shrinks as if so many more rows had the whole column's
MAX_SCREENED, MAX_NUMBERS, MAX_RATIO_NUMBERS = 64, 12, 6  # the numbers ranked, the best tried alone, and in ratios
MAX_CATEGORIES, MAX_CHOSEN = 8, 8
MAX_SPREAD_LEFT = 0.9  # the share of a number's spread that may remain around its IDs' usual values
MIN_GAIN = 30.0  # chi-squared, over the seven bins that `_SHARES` make
_SHARES = (0.005, 0.03, 0.15, 0.85, 0.97, 0.995)

Source = tuple[int, int, int]  # a category, a number, and the number that divides it or -1


class Deviations(NamedTuple):
    sources: np.ndarray  # int64 (deviations, 4): the category, the number, the divisor or -1, and the first row below
    usual: np.ndarray  # float32 (rows, 2), a row for each of a category's ranks: the median, and 1 / typical difference


NONE = Deviations(np.empty((0, 4), np.int64), np.empty((0, 2), np.float32))


@kernel
def _logarithm(numbers: np.ndarray, row: int, number: int, divisor: int) -> float:
    """The inverse hyperbolic sine is a logarithm that also takes 0 and negative numbers."""
    value = np.float64(numbers[row, number])
    return np.arcsinh(value) if divisor < 0 else np.log(value / numbers[row, divisor])


@kernel
def _logarithms(numbers: np.ndarray, number: int, divisor: int) -> np.ndarray:
    values = np.empty(len(numbers))
    for row in range(len(numbers)):
        values[row] = _logarithm(numbers, row, number, divisor)
    return values


@kernel
def write_deviations(table: Deviations, ranks: np.ndarray, numbers: np.ndarray, out: np.ndarray, first: int) -> None:
    """Into `out` from column `first` on. NaN for an ID that has no usual value."""
    for row in range(len(numbers)):
        for k in range(len(table.sources)):
            at = table.sources[k, FIRST_ROW] + ranks[row, table.sources[k, CATEGORY]]
            value = _logarithm(numbers, row, table.sources[k, NUMBER], table.sources[k, DIVISOR])
            out[row, first + k] = (value - table.usual[at, 0]) * table.usual[at, 1]


def _medians(ranks: np.ndarray, values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """By rank. Two plain sorts are several times faster than `np.lexsort`."""
    order = np.argsort(values)
    places = np.sort(ranks[order].astype(np.int64) << 32 | np.arange(len(order))) & 0xFFFFFFFF
    ordered, firsts = np.append(values[order[places]], 0), np.cumsum(sizes) - sizes
    return (ordered[firsts + np.maximum(sizes - 1, 0) // 2] + ordered[firsts + sizes // 2]) / 2


def _usual(ranks: np.ndarray, values: np.ndarray, n_ranks: int) -> np.ndarray:
    """Rows of `Deviations.usual`. Rank 0 stands for many IDs, so it has no usual value."""
    known = np.isfinite(values) & (ranks > 0)
    ranks, values = ranks[known], values[known]
    sizes = np.bincount(ranks, minlength=n_ranks)
    medians = _medians(ranks, values, sizes)
    differences = np.abs(values - medians[ranks])
    pooled = differences.mean() if differences.any() else 1.0
    typical = (sizes * _medians(ranks, differences, sizes) + PRIOR_ROWS * pooled) / (sizes + PRIOR_ROWS)
    return np.column_stack([np.where(sizes >= MIN_ROWS, medians, np.nan), 1 / typical]).astype(np.float32)


def fit_deviations(
    sources: Sequence[Source], blocks: Iterable[tuple[np.ndarray, np.ndarray]], vocabulary_sizes: Sequence[int]
) -> Deviations:
    """A block has ranks (rows, categories) and numbers (rows, numbers). Only the columns in use are kept of it."""
    if not sources:
        return NONE
    kept = [
        [(ranks[:, category].copy(), _logarithms(numbers, number, divisor)) for category, number, divisor in sources]
        for ranks, numbers in blocks
    ]
    tables = []
    for (category, _, _), own in zip(sources, zip(*kept, strict=True), strict=True):
        ranks, values = map(np.concatenate, zip(*own, strict=True))
        tables.append(_usual(ranks, values, vocabulary_sizes[category] + 1))
    firsts = np.cumsum([0, *map(len, tables)])[:-1]
    return Deviations(np.column_stack([sources, firsts]), np.concatenate(tables))


def _bins(values: np.ndarray, shares: Sequence[float] | np.ndarray) -> np.ndarray:
    """Quantile bins. A missing value joins the middle one."""
    known = values[np.isfinite(values)]
    edges = np.quantile(known, shares) if len(known) else known
    return np.where(np.isfinite(values), np.searchsorted(edges, values), len(shares) // 2)


def _means(cells: np.ndarray, errors: np.ndarray, weights: np.ndarray, prior_rows: float = 1e-9) -> np.ndarray:
    return (np.bincount(cells, errors * weights) / (np.bincount(cells, weights) + prior_rows))[cells]


def _candidates(ranks: np.ndarray, numbers: np.ndarray, best: list[int]) -> dict[Source, np.ndarray]:
    """Each row's bin of each deviation worth trying, for the `best` numbers and the categories with the most IDs."""
    positive = [number for number in best if (numbers[:, number] <= 0).mean() < 0.01][:MAX_RATIO_NUMBERS]
    sizes, candidates = ranks.max(axis=0, initial=0), {}
    for category in np.argsort(-sizes, kind="stable")[:MAX_CATEGORIES].tolist():
        for number, divisor in [*((number, -1) for number in best), *combinations(positive, 2)]:
            values = _logarithms(numbers, number, divisor)
            median, scale = _usual(ranks[:, category], values, sizes[category] + 1)[ranks[:, category]].T
            if not (known := np.isfinite(values - median)).any():
                continue
            # Unless the IDs differ in their usual values, the deviation is only the number again.
            spread = np.abs(values[known] - np.median(values[known])).mean()
            if np.abs(values - median)[known].mean() < MAX_SPREAD_LEFT * spread:
                candidates[category, number, divisor] = _bins((values - median) * scale, _SHARES).astype(np.uint8)
    return candidates


def choose_deviations(
    ranks: np.ndarray, numbers: np.ndarray, n_numeric: int, targets: np.ndarray, weights: np.ndarray
) -> list[Source]:
    """Greedily, those that explain the targets beyond what the first `n_numeric` numbers explain by themselves."""
    weights = weights / (weights.mean() or 1)
    errors, merits = targets - targets @ weights / len(targets), []
    for column in range(min(n_numeric, MAX_SCREENED)):
        moves = _means(_bins(numbers[:, column], np.union1d(_SHARES, np.arange(1, 10) / 10)), errors, weights)
        errors = errors - moves
        merits.append(moves**2 @ weights)
    candidates = _candidates(ranks, numbers, np.argsort(merits, kind="stable")[::-1][:MAX_NUMBERS].tolist())
    chosen: list[Source] = []
    while candidates and len(chosen) < MAX_CHOSEN and (variance := errors**2 @ weights / len(errors)):
        gains = {key: _means(cells, errors, weights, 20) ** 2 @ weights / variance for key, cells in candidates.items()}
        if gains[key := max(gains, key=gains.__getitem__)] < MIN_GAIN:
            break
        chosen.append(key)
        errors = errors - _means(candidates.pop(key), errors, weights)
    return chosen
