"""Which combinations of columns are worth counting."""

from collections.abc import Callable
from itertools import combinations, islice

import numpy as np

MAX_SINGLES, MIN_REPEATS = 64, 8  # number columns tried as keys, and how many rows a value they need
MAX_CROSSED_COLUMNS = 12  # the columns that are best alone, among which pairs and triples are tried
# Gains are in chi-squared units. A cross with a number must beat the luckiest of 300 useless candidates. Crosses of
# IDs and texts help even when each adds little, since the forest averages their noise, so only duplicates are refused.
NUMBER_GAIN, FIELD_GAIN = 14.0, 0.5
_BLOCK = 2  # candidates counted at a time, so that their table stays small

Cross = tuple[int, ...]


def select_crosses(
    counted: Callable[[list[Cross]], np.ndarray],
    others: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    n_fields: int,
    numbers: np.ndarray,
    limit: int,
) -> list[Cross]:
    """Every field by itself, then up to `limit` more feature crosses, by forward selection on a sample.

    `counted` gives out-of-fold counting features as (rows, crosses, 1 + targets). Each step takes the cross that most
    improves a least-squares fit of the targets, given the columns `others` and the crosses already taken.
    """
    chosen: list[Cross] = [(field,) for field in range(n_fields)]
    singles = chosen + [(n_fields + column,) for column in _repeating_columns(numbers)]
    if not limit or singles == chosen[:1] or not weights.any():
        return chosen
    root = np.sqrt(weights / weights.mean()).astype(np.float32)[:, None]

    def centred(columns: np.ndarray) -> np.ndarray:
        return ((columns - np.average(columns, axis=0, weights=weights)) * root).astype(np.float32)

    def columns_of(crosses: list[Cross]) -> np.ndarray:
        """Two columns for each cross: its log count, and its rate for the first target."""
        blocks = [counted(crosses[at : at + _BLOCK])[:, :, :2] for at in range(0, len(crosses), _BLOCK)]
        features = np.nan_to_num(np.concatenate(blocks, axis=1), copy=False)
        features[:, :, 0] = np.log1p(features[:, :, 0])
        return centred(features.reshape(len(weights), -1))

    target = centred(targets[:, None])
    alone = columns_of(singles)
    strength = (alone[:, 1::2].T @ target)[:, 0] / (np.linalg.norm(alone[:, 1::2], axis=0) + 1e-12)
    raw_columns = sorted(singles[best][0] for best in np.argsort(-strength, kind="stable")[:MAX_CROSSED_COLUMNS])
    pairs_and_triples: list[Cross] = [*combinations(raw_columns, 2), *combinations(raw_columns, 3)]
    candidates = [*singles[n_fields:], *pairs_and_triples]
    matrix = np.hstack(
        [centred(others), alone, *([columns_of(pairs_and_triples)] if pairs_and_triples else []), target]
    )
    first = others.shape[1] + 2 * n_fields
    least = np.array([FIELD_GAIN if max(cross) < n_fields else NUMBER_GAIN for cross in candidates]) / len(weights)
    picks = _forward_selection((matrix.T @ matrix).astype(np.float64), first, least, limit)
    return chosen + [candidates[pick] for pick in picks]


def _repeating_columns(numbers: np.ndarray) -> list[int]:
    """Numbers such as prices and hours, whose exact values come up again and again."""
    distinct = (len(np.unique(column, return_counts=True)[0]) for column in numbers.T)  # sorting beats NumPy's hashing
    repeating = (j for j, count in enumerate(distinct) if count < len(numbers) / MIN_REPEATS)
    return list(islice(repeating, MAX_SINGLES))


def _forward_selection(gram: np.ndarray, first: int, least_gains: np.ndarray, limit: int) -> list[int]:
    """Greedy picks among the column pairs from `first` on. The last column is the target."""
    spread = gram.diagonal().copy()

    def project_out(column: int) -> None:
        if gram[column, column] > 1e-4 * spread[column] + 1e-9:
            gram[:] -= np.outer(gram[column], gram[column]) / gram[column, column]

    for column in range(first):
        project_out(column)
    picks: list[int] = []
    while len(picks) < limit and gram[-1, -1] > 1e-4 * spread[-1]:
        covariance = gram[-1, first:-1]
        gains = covariance**2 / (gram.diagonal()[first:-1] + 0.01 * spread[first:-1] + 1e-9) / gram[-1, -1]
        gains[1::2] *= covariance[1::2] > 0  # a rate that predicts backwards is an artefact of the folds
        gains = gains[::2] + gains[1::2]
        gains *= gains >= least_gains
        if not gains.any():
            break
        picks.append(int(gains.argmax()))
        project_out(first + 2 * picks[-1])
        project_out(first + 2 * picks[-1] + 1)
    return picks
