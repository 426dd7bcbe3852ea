"""The kernels that update one column's biases, or one side of a pair's vectors, from all rows at once.

The model is fitted by variational Bayes: each parameter has a mean and a variance, under a Gaussian prior. The loss is
taken as quadratic about the present scores, so a row is a `curvature` and a `residual`, the move that its score wants.
An update moves the parameters and takes their move off the residuals.

Layout. Vectors come in blocks of WIDTH dimensions, as float32 (IDs, 2, WIDTH): means, then variances. An ID's block is
one cache line and one SIMD register a half, and the rows are read in their stored order with the next IDs prefetched.
"""

import numpy as np

from embedforest.jit import kernel, prefetch

WIDTH = 8
MEAN, VARIANCE = range(2)
AHEAD = 12  # rows
MAX_MOVE = 1.0  # of a bias in one update: further away, the loss is not quadratic


@kernel
def update_biases(
    ids: np.ndarray, curvatures: np.ndarray, residuals: np.ndarray, biases: np.ndarray, prior: float
) -> float:
    """Returns the prior variance that the new biases suggest, by MacKay's rule."""
    sums = np.zeros((len(biases), 2))
    for i in range(len(ids)):
        sums[ids[i], 0] += curvatures[i] * residuals[i]
        sums[ids[i], 1] += curvatures[i]
    moves, squares, determined = np.empty(len(biases), np.float32), 0.0, 1e-9
    for k in range(len(biases)):
        precision = sums[k, 1] + 1 / prior
        moves[k] = min(max((sums[k, 0] - biases[k] / prior) / precision, -MAX_MOVE), MAX_MOVE)
        biases[k] += moves[k]
        squares, determined = squares + biases[k] ** 2, determined + sums[k, 1] / precision
    for i in range(len(ids)):
        residuals[i] -= moves[ids[i]]
    return min(max(squares / determined, 1e-5), 9.0)


@kernel
def _dot(first: np.ndarray, a: int, second: np.ndarray, b: int) -> np.float32:
    """Of two IDs' means. The halves are summed apart, which shortens the chain of additions."""
    low, high = np.float32(0), np.float32(0)
    for j in range(WIDTH // 2):
        low += first[a, MEAN, j] * second[b, MEAN, j]
        high += first[a, MEAN, j + WIDTH // 2] * second[b, MEAN, j + WIDTH // 2]
    return low + high


@kernel
def add_products(ids: np.ndarray, other_ids: np.ndarray, own: np.ndarray, other: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(ids)):
        out[i] += _dot(own, ids[i], other, other_ids[i])


@kernel
def update_vectors(
    ids: np.ndarray,
    other_ids: np.ndarray,
    curvatures: np.ndarray,
    residuals: np.ndarray,
    own: np.ndarray,
    other: np.ndarray,
    priors: np.ndarray,
) -> None:
    """Move `own` with `other` held still. Each ID takes a diagonal Newton step, scaled by an exact line search.

    The other side's variance adds to the precision, so an ID is not fitted to vectors that are themselves guesses.
    """
    n_rows, last = len(ids), len(ids) - 1
    sums = np.zeros((len(own), 4, WIDTH), np.float32)  # the gradient, the curvature, the other side's variance
    row = np.empty((3, WIDTH), np.float32)  # a copy, so that the compiler knows that nothing overlaps
    for i in range(n_rows):
        prefetch(sums, 4 * WIDTH * np.int64(ids[min(i + AHEAD, last)]))
        prefetch(other, 2 * WIDTH * np.int64(other_ids[min(i + AHEAD, last)]))
        a, b, curvature, gradient = ids[i], other_ids[i], curvatures[i], curvatures[i] * residuals[i]
        for j in range(WIDTH):
            mean = other[b, MEAN, j]
            row[0, j], row[1, j], row[2, j] = (
                gradient * mean,
                curvature * mean * mean,
                curvature * other[b, VARIANCE, j],
            )
        for k in range(3):
            for j in range(WIDTH):
                sums[a, k, j] += row[k, j]
    steps = np.zeros_like(own)  # each ID's direction, then the slope and the curvature along it
    for a in range(len(own)):
        for j in range(WIDTH):
            shrinking = 1 / priors[j] + sums[a, 2, j]
            own[a, VARIANCE, j] = 1 / (shrinking + sums[a, 1, j])
            gradient = sums[a, 0, j] - shrinking * own[a, MEAN, j]
            steps[a, MEAN, j] = step = gradient * own[a, VARIANCE, j]
            steps[a, 1, 0] += gradient * step
            steps[a, 1, 1] += shrinking * step * step
    moves = np.empty(n_rows, np.float32)
    for i in range(n_rows):
        prefetch(steps, 2 * WIDTH * np.int64(ids[min(i + AHEAD, last)]))
        prefetch(other, 2 * WIDTH * np.int64(other_ids[min(i + AHEAD, last)]))
        moves[i] = move = _dot(steps, ids[i], other, other_ids[i])
        steps[ids[i], 1, 1] += curvatures[i] * move * move
    lengths = np.empty(len(own), np.float32)
    for a in range(len(own)):
        lengths[a] = steps[a, 1, 0] / (steps[a, 1, 1] + np.float32(1e-20))
        for j in range(WIDTH):
            own[a, MEAN, j] += lengths[a] * steps[a, MEAN, j]
    for i in range(n_rows):
        residuals[i] -= lengths[ids[i]] * moves[i]
