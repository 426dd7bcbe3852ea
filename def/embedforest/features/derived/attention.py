"""Training one out-of-fold table's item embeddings on the labels, by Adagrad.

The model is `sequences.pool` times its gains, plus a bias for each candidate and a weight for its being listed at each
age. Those two only keep their effects out of the embeddings, and are not served: other features have them.
"""

from typing import NamedTuple

import numpy as np

from embedforest.features.derived.sequences import AGE_GROUPS, MAX_ITEMS, N_AGE_GROUPS, N_POOLS, WIDTH, Listed, pool
from embedforest.features.linear import IDENTITY, SOFTMAX
from embedforest.features.vectors import dot
from embedforest.jit import inner_loop, kernel

RATE, SMALL_RATE = np.float32(0.1), np.float32(0.05)  # of the weights other than embeddings
START_NOISE, START_FADING = 0.02, 0.85  # in an embedding, and from one age group to the next
FROZEN = 1e12  # a sum of squared gradients that leaves a weight as it is


class Settings(NamedTuple):
    rate: float  # this and the next three are for the embeddings
    penalty: float  # at each touch
    start_length: float
    start_square: float  # of the sum of squared gradients
    gains: tuple[float, float]
    learns_gains: bool  # gains that grow undo the penalty, which embeddings that start from noise can't do without


class Weights(NamedTuple):
    embeddings: np.ndarray  # float32 (entries, 2, WIDTH), of which the second half trains
    age_weights: np.ndarray  # float32 (pools, age groups)
    gains: np.ndarray  # float32 (outputs, pools)
    biases: np.ndarray  # float32 (entries, outputs)
    repeats: np.ndarray  # float32 (age groups + 1, outputs). The last is a constant.


class Attention:
    """It starts from `neighbours`, the embeddings that come from the lists alone."""

    def __init__(self, neighbours: np.ndarray, base: np.ndarray, link: int, settings: Settings) -> None:
        self._rng, self._link, self._settings = np.random.default_rng(0), link, settings
        trained = settings.start_length * neighbours + self._rng.normal(0, START_NOISE, neighbours.shape)
        signs = self._rng.choice([-1, 1], len(base)) if len(base) > 1 else [1]
        weights = (
            np.stack([neighbours, trained], axis=1),
            np.tile(START_FADING ** np.arange(N_AGE_GROUPS), (N_POOLS, 1)),
            np.outer(signs, settings.gains),
            np.zeros((len(neighbours), len(base))),
            np.vstack([np.zeros((N_AGE_GROUPS, len(base))), base]),
        )
        self.weights = Weights(*(np.ascontiguousarray(each, np.float32) for each in weights))
        self._squares = Weights(*map(np.ones_like, self.weights))._replace(
            embeddings=np.full((len(neighbours), 1, 1), settings.start_square, np.float32)
        )
        if not settings.learns_gains:
            self._squares.gains[:] = FROZEN

    def learn(self, listed: Listed, labels: np.ndarray, row_weights: np.ndarray) -> None:
        """One epoch over the rows whose weight is not 0."""
        rows = self._rng.permutation(np.flatnonzero(row_weights))
        rate, penalty = np.float32(self._settings.rate), np.float32(self._settings.penalty)
        _epoch(self.weights, self._squares, listed, rows, labels, row_weights, self._link, rate, penalty)

    def scores(self, listed: Listed, rows: np.ndarray) -> np.ndarray:
        return _scores(self.weights, listed, rows)


@kernel
def _newest(listed: Listed, row: int) -> np.ndarray:
    return listed.items[max(listed.spans[row, 0], listed.spans[row, 1] - MAX_ITEMS) : listed.spans[row, 1]]


@inner_loop
def _forward(
    weights: Weights, candidate: int, items: np.ndarray, work: np.ndarray, pools: np.ndarray, scores: np.ndarray
) -> tuple[bool, int]:
    """Returns whether anything was pooled, and the age group in which the candidate was last listed, or -1."""
    pooled, repeat = pool(weights.embeddings, weights.age_weights, candidate, items, work, pools), -1
    for k in range(len(items) if candidate else 0):
        repeat = AGE_GROUPS[len(items) - 1 - k] if items[k] == candidate else repeat
    for c in range(len(scores)):
        scores[c] = weights.repeats[-1, c] + weights.biases[candidate, c]
        scores[c] += weights.repeats[repeat, c] if repeat >= 0 else 0
        for p in range(N_POOLS if pooled else 0):
            scores[c] += weights.gains[c, p] * pools[p]
    return pooled, repeat


@kernel
def _scores(weights: Weights, listed: Listed, rows: np.ndarray) -> np.ndarray:
    scores = np.empty((len(rows), len(weights.gains)), np.float32)
    work, pools = np.empty((MAX_ITEMS + 2, 2), np.float32), np.empty(N_POOLS, np.float32)
    for k in range(len(rows)):
        _forward(weights, listed.candidates[rows[k]], _newest(listed, rows[k]), work, pools, scores[k])
    return scores


@inner_loop
def _to_errors(scores: np.ndarray, label: float, weight: float, link: int) -> None:
    """In place, the loss's derivative by each score."""
    top, total = scores[0], np.float32(0)
    for score in scores:
        top = max(top, score)
    for c in range(len(scores) if link == SOFTMAX else 0):
        total += np.exp(scores[c] - top)
    for c in range(len(scores)):
        if link == SOFTMAX:
            scores[c] = weight * (np.exp(scores[c] - top) / total - (label == c))
        else:
            scores[c] = weight * ((scores[c] if link == IDENTITY else 1 / (1 + np.exp(-scores[c]))) - label)


@inner_loop
def _step(values: np.ndarray, squares: np.ndarray, at: tuple[int, int], gradient: np.float32, rate: np.float32) -> None:
    squares[at] += gradient * gradient
    values[at] -= rate * gradient / np.sqrt(squares[at])


@inner_loop
def _embedding_step(embedding: np.ndarray, square: np.ndarray, gradient: np.ndarray, rate: np.float32) -> None:
    """One sum of squares serves all of an embedding's numbers."""
    square[0] += dot(gradient, gradient) / WIDTH
    rate /= np.sqrt(square[0])
    for j in range(WIDTH):
        embedding[j] -= rate * gradient[j]


@inner_loop
def _pool_backward(
    weights: Weights,
    squares: Weights,
    candidate: int,
    items: np.ndarray,
    work: np.ndarray,
    slopes: np.ndarray,
    rate: np.float32,
    penalty: np.float32,
    gradients: np.ndarray,
) -> None:
    """`slopes` are the loss's derivatives by the pools. A row's penalty is shared among its items."""
    count, attended, total_weight = work[MAX_ITEMS, 0], work[MAX_ITEMS + 1, 0], work[MAX_ITEMS + 1, 1]
    own, of_own, of_item, of_ages = weights.embeddings[candidate, 1], gradients[0], gradients[1], gradients[2:]
    summed_slope, item_penalty = slopes[1] / np.sqrt(count), penalty / count
    for j in range(WIDTH):
        of_own[j], of_ages[0, j], of_ages[1, j] = penalty * own[j], 0, 0
    for k in range(len(items)):
        if items[k] and items[k] != candidate:
            group, share, other = AGE_GROUPS[len(items) - 1 - k], work[k, 1] / attended, weights.embeddings[items[k], 1]
            slope = slopes[0] * share + summed_slope * weights.age_weights[1, group]
            of_ages[0, group] += slopes[0] * (share - weights.age_weights[0, group] / total_weight)
            of_ages[1, group] += summed_slope * work[k, 0]
            for j in range(WIDTH):
                of_own[j] += slope * other[j]
            for j in range(WIDTH):
                of_item[j] = slope * own[j] + item_penalty * other[j]
            _embedding_step(other, squares.embeddings[items[k], 0], of_item, rate)
    _embedding_step(own, squares.embeddings[candidate, 0], of_own, rate)
    for group in range(N_AGE_GROUPS):
        squares.age_weights[0, group] += of_ages[0, group] ** 2  # these stay positive: their logarithms take the step
        weights.age_weights[0, group] *= np.exp(-RATE * of_ages[0, group] / np.sqrt(squares.age_weights[0, group]))
        _step(weights.age_weights, squares.age_weights, (1, group), of_ages[1, group], SMALL_RATE)


@kernel
def _epoch(
    weights: Weights,
    squares: Weights,
    listed: Listed,
    rows: np.ndarray,
    labels: np.ndarray,
    row_weights: np.ndarray,
    link: int,
    rate: np.float32,
    penalty: np.float32,
) -> None:
    work, gradients = np.empty((MAX_ITEMS + 2, 2), np.float32), np.empty((2 + N_POOLS, WIDTH), np.float32)
    pools, slopes, errors = np.empty(N_POOLS, "f4"), np.empty(N_POOLS, "f4"), np.empty(len(weights.gains), "f4")
    for row in rows:
        candidate, items = listed.candidates[row], _newest(listed, row)
        pooled, repeat = _forward(weights, candidate, items, work, pools, errors)
        _to_errors(errors, labels[row], row_weights[row], link)
        slopes[:] = 0
        for c in range(len(errors)):
            shrinking = penalty * row_weights[row] * weights.biases[candidate, c]
            _step(weights.biases, squares.biases, (candidate, c), errors[c] + shrinking, RATE)
            _step(weights.repeats, squares.repeats, (N_AGE_GROUPS, c), errors[c], SMALL_RATE)
            if repeat >= 0:
                _step(weights.repeats, squares.repeats, (repeat, c), errors[c], RATE)
            for p in range(N_POOLS if pooled else 0):
                slopes[p] += errors[c] * weights.gains[c, p]
                _step(weights.gains, squares.gains, (c, p), errors[c] * pools[p], SMALL_RATE)
        if pooled:
            _pool_backward(
                weights, squares, candidate, items, work, slopes, rate, penalty * row_weights[row], gradients
            )
