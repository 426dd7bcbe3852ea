"""Which combinations of columns are worth counting."""

from collections.abc import Callable, Collection, Sequence
from itertools import combinations, islice, product

import numpy as np

from embedforest.features.cross_codes import COARSE_BINS, FADINGS, FINE_BINS, CrossCodes

MAX_SINGLES, MIN_REPEATS = 64, 8  # number columns tried as keys, and how many rows a value they need
MAX_CROSSED_COLUMNS = 12  # the columns that are best alone, among which pairs and triples are tried
MAX_BINNED = 6  # the best numbers, which are tried in bins, and the best fields, which they are paired with
MAX_BINNED_IN_TRIPLES = 4  # of those fields
MAX_FADED = 8  # the crosses that get faded copies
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
    binnable: list[int],
    limit: int,
    uncrossed: Collection[int] = (),
) -> list[Cross]:
    """Every field by itself, then up to `limit` more feature crosses, by forward selection on a sample.

    `counted` gives out-of-fold counting features as (rows, crosses, 1 + targets). Each step takes the cross that most
    improves a least-squares fit of the targets, given the columns `others` and the crosses already taken. The
    numbers that `binnable` lists are also tried in bins, beside a field. No cross takes the numbers in `uncrossed`.
    """
    chosen: list[Cross] = [(field,) for field in range(n_fields)]
    binnable = [number for number in binnable if number not in uncrossed]
    codes, binnable = CrossCodes(n_fields, numbers.shape[1]), binnable[:MAX_SINGLES] if n_fields else []
    singles = chosen + [(codes.of_number(number),) for number in _repeating_columns(numbers) if number not in uncrossed]
    if not limit or (singles == chosen[:1] and not binnable) or not weights.any():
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

    def strongest(columns: np.ndarray) -> list[int]:
        """The crosses of `columns_of`, from the one whose rate predicts best."""
        strength = (columns[:, 1::2].T @ target)[:, 0] / (np.linalg.norm(columns[:, 1::2], axis=0) + 1e-12)
        return np.argsort(-strength, kind="stable").tolist()

    target, given, alone = centred(targets[:, None]), [centred(others)], columns_of(singles)
    best_singles = [singles[best][0] for best in strongest(alone)]
    crossed = sorted(best_singles[:MAX_CROSSED_COLUMNS])
    pairs_and_triples: list[Cross] = [*combinations(crossed, 2), *combinations(crossed, 3)]
    if binnable:
        # Trees bin a number by themselves, so a cross earns only what it adds to its numbers' own bins.
        binned = columns_of([(codes.of_number(number, FINE_BINS),) for number in binnable])
        best_binned = strongest(binned)[:MAX_BINNED]
        given += [binned[:, 2 * best : 2 * best + 2] for best in best_binned]
        best_fields = [code for code in best_singles if code < n_fields]
        pairs_and_triples += binned_candidates(codes, best_fields, [binnable[best] for best in best_binned])
    candidates = [*singles[n_fields:], *pairs_and_triples]
    matrix = np.hstack([*given, alone, *([columns_of(pairs_and_triples)] if pairs_and_triples else []), target])
    first = sum(columns.shape[1] for columns in given) + 2 * n_fields
    least = np.array([FIELD_GAIN if max(cross) < n_fields else NUMBER_GAIN for cross in candidates]) / len(weights)
    picks = _forward_selection((matrix.T @ matrix).astype(np.float64), first, least, limit)
    return chosen + [candidates[pick] for pick in picks]


def binned_candidates(codes: CrossCodes, fields: Sequence[int], numbers: Sequence[int]) -> list[Cross]:
    """Crosses of fields with binned numbers. Both are listed from the best."""
    few, candidates = fields[:MAX_BINNED_IN_TRIPLES], list[Cross]()
    for bins in (COARSE_BINS, FINE_BINS):
        binned = sorted(codes.of_number(number, bins) for number in numbers[:MAX_BINNED])
        candidates += product(fields[:MAX_BINNED], binned)
        candidates += [(field, *pair) for field in few for pair in combinations(binned, 2)]
        if bins == COARSE_BINS:
            candidates += [(*pair, number) for pair in combinations(sorted(few), 2) for number in binned]
    return candidates


def faded_copies(crosses: list[Cross], n_fields: int) -> list[Cross]:
    """For each half-life, a copy of the first crosses that have one or two fields and no number."""
    of_fields = [cross for cross in crosses if len(cross) < 3 and max(cross) < n_fields]
    return [(*cross, code) for cross in of_fields[:MAX_FADED] for code in FADINGS]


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
