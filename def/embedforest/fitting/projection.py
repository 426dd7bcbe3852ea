"""Fitting a `Projection`: principal axes and centroids without labels, then each score's weights out of fold."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from embedforest.features import linear
from embedforest.features.derived.projection import CENTROIDS, COMPONENTS, FAR, Projection, arrangement_of
from embedforest.features.rows import Rows
from embedforest.fitting.linear_models import TrainingRows, choose_prior_stds

SHAPE_ROWS = 16_384  # for means, axes and centroids
ROWS_A_CENTROID = 32  # at least, so that a small log has fewer centroids
SHARPNESS = 2.0  # a membership falls by e to this power, over the usual squared distance to the nearest centroid
SEARCH_VALUES = 1 << 26  # rows x one basis, to choose priors
MAX_VALUES = 1 << 34  # rows x all bases, in all passes
LEADING = 8  # so many of a block's first directions have a prior of their own
START_PRIOR_STD = 0.3  # of what one block adds to a score


def principal_axes(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Variances from the largest, and their axes as columns. Directions in which nothing varies are left out."""
    rows = centred.astype(np.float64)
    variances, axes = np.linalg.eigh(rows.T @ rows / max(len(rows), 1))
    kept = np.flatnonzero(variances > 1e-9 * variances[-1])[::-1]
    return variances[kept], axes[:, kept]


def _mean(rows: np.ndarray) -> np.ndarray:
    return (rows.sum(axis=0, dtype=np.float64) / max(len(rows), 1)).astype(np.float32)


def _present(rows: np.ndarray) -> np.ndarray:
    return rows[~np.isnan(rows[:, 0])][:SHAPE_ROWS]


def _centroids(components: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `Projection` holds them: 2 c·x - c·c differs from minus the squared distance by what all centroids share."""
    from sklearn.cluster import KMeans

    weights, biases = np.zeros((COMPONENTS, CENTROIDS)), np.full(CENTROIDS, -FAR)
    if (count := min(len(components) // ROWS_A_CENTROID, CENTROIDS)) < 2 or not components.any():
        biases[0] = 0
        return weights, biases
    with warnings.catch_warnings(action="ignore"):  # that there are fewer different vectors than centroids
        found = KMeans(count, n_init=1, max_iter=20, random_state=0).fit(components)
    sharpness = SHARPNESS / max(found.inertia_ / len(components), 1e-3 * COMPONENTS)
    weights[:, :count] = 2 * sharpness * found.cluster_centers_.T
    biases[:count] = -sharpness * np.square(found.cluster_centers_).sum(axis=1)
    return weights, biases


def _unscored(lengths: list[int], sample: np.ndarray, n_outputs: int) -> Projection:
    arrangement, fitted = arrangement_of(lengths), []
    for first, end in pairwise(arrangement.bounds):
        vectors, axes = _present(sample[:, first:end]), np.zeros((end - first, COMPONENTS))
        centre = _mean(vectors)
        variances, leading = (each[..., :COMPONENTS] for each in principal_axes(vectors - centre))
        axes[:, : len(variances)] = leading / np.sqrt(variances.sum() / COMPONENTS)
        centroids, centroid_biases = _centroids((vectors - centre) @ axes)
        fitted.append((centre, axes, centroids, centroid_biases[None]))
    centres, axes, centroids, centroid_biases = (np.concatenate(own, dtype="f4") for own in zip(*fitted, strict=True))
    weights = np.zeros((1, n_outputs, arrangement.basis_bounds[-1]), np.float32)
    biases = np.zeros((1, n_outputs, len(arrangement.basis_bounds) - 1), np.float32)
    used = np.ones(biases.shape[2], bool)
    return Projection(np.array(lengths), centres, axes, centroids, centroid_biases, weights, biases, used)


class Block(NamedTuple):
    """A stretch of a basis, as terms that are centred and hardly correlated, which the linear models need."""

    place: slice
    mean: np.ndarray
    rotation: np.ndarray  # (values, terms), or one factor for each value if they are uncorrelated already
    kinds: np.ndarray  # of each term: 0 for the leading ones and 1 for the rest

    def terms(self, bases: np.ndarray) -> np.ndarray:
        centred = bases[:, self.place] - self.mean
        return centred @ self.rotation if self.rotation.ndim == 2 else centred * self.rotation

    def basis_weights(self, weights: np.ndarray) -> np.ndarray:
        """From its terms' weights, along the last axis."""
        return weights @ self.rotation.T if self.rotation.ndim == 2 else weights * self.rotation


def _scales(variances: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Halfway to equal variances, so that a faint direction still counts. Each kind's variances sum to 1."""
    deviations = np.sqrt(variances)
    totals = np.bincount(kinds, deviations)[kinds]
    return np.divide(1, np.sqrt(deviations * totals), out=np.zeros_like(totals), where=deviations > 0)


def _rotated_block(sample: np.ndarray, first: int, end: int) -> Block:
    mean = _mean(sample[:, first:end])
    variances, axes = principal_axes(sample[:, first:end] - mean)
    kinds = (np.arange(len(variances)) >= LEADING).astype(np.uint8)
    return Block(slice(first, end), mean, (axes * _scales(variances, kinds)).astype(np.float32), kinds)


def _product_block(sample: np.ndarray) -> Block:
    place, ranks = slice(0, COMPONENTS**2), np.arange(COMPONENTS)
    mean, kinds = _mean(sample[:, place]), (np.maximum.outer(ranks, ranks).ravel() >= LEADING).astype(np.uint8)
    return Block(place, mean, _scales(_mean(np.square(sample[:, place] - mean)), kinds).astype(np.float32), kinds)


def _blocks(sample: np.ndarray, of_pair: bool) -> list[Block]:
    """For a sample of one basis."""
    size, products = sample.shape[1], COMPONENTS**2
    if not of_pair:
        return [_rotated_block(sample, 0, size - CENTROIDS), _rotated_block(sample, size - CENTROIDS, size)]
    edges = [products, size - 1, size] if size > products else []
    return [_product_block(sample), *(_rotated_block(sample, first, end) for first, end in pairwise(edges))]


class Score:
    """One score's linear models. Term 0 is a constant, and each block has two kinds of term."""

    def __init__(
        self, training: TrainingRows, basis_of: Callable[[Rows], np.ndarray], size: int, of_pair: bool, base: np.ndarray
    ) -> None:
        sample = training.sample.take(slice(SEARCH_VALUES // size))
        present = _present(basis_of(sample.rows))
        self.size, self.blocks = size, _blocks(present, of_pair)
        prior_stds = np.full(1 + 2 * len(self.blocks), START_PRIOR_STD, np.float32)
        if len(present):
            terms_of = lambda rows: self.terms(basis_of(rows))  # noqa: E731
            prior_stds = choose_prior_stds(training.target, sample, terms_of, base[-1], prior_stds)
        by_block = prior_stds[1:].reshape(-1, 2)
        self.blocks = [block for block, own in zip(self.blocks, by_block, strict=True) if own.any()]
        prior_stds = np.append(prior_stds[0], by_block[by_block.any(axis=1)])
        self.models = linear.LinearModels(training.target.link, base, np.tile(prior_stds, (len(base), 1)), size + 1)

    def terms(self, basis: np.ndarray) -> linear.Terms:
        """A row without the vectors has no terms, and so teaches nothing."""
        present = ~np.isnan(basis[:, 0])
        basis = basis[present]
        values = np.hstack([np.ones((len(basis), 1), np.float32), *(block.terms(basis) for block in self.blocks)])
        kinds = np.concatenate([[0], *(1 + 2 * k + block.kinds for k, block in enumerate(self.blocks))])
        return linear.Terms(
            np.append(0, np.cumsum(present)) * len(kinds),
            np.tile(np.arange(len(kinds), dtype=np.uint32), len(basis)),
            values.ravel(),
            np.tile(kinds.astype(np.uint8), len(basis)),
        )

    def weights_and_biases(self) -> tuple[np.ndarray, np.ndarray]:
        """(tables, outputs, basis) and (tables, outputs, 1)."""
        learned, at = self.models.weights.transpose(1, 2, 0), 1
        weights, biases = np.zeros((*learned.shape[:2], self.size), np.float32), learned[..., :1].copy()
        for block in self.blocks:
            weights[..., block.place] = block.basis_weights(learned[..., at : at + len(block.kinds)])
            biases[..., 0] -= weights[..., block.place] @ block.mean
            at += len(block.kinds)
        return weights, biases


def fit_projection(
    training: TrainingRows, lengths: list[int], vectors_of: Callable[[Rows], np.ndarray], base: np.ndarray
) -> tuple[Projection, int]:
    """Also returns the most rows that it reads. `base` is each out-of-fold table's best constant score."""
    projection = _unscored(lengths, vectors_of(training.sample.rows), training.target.n_outputs)
    places = [slice(first, end) for first, end in pairwise(projection.arrangement.basis_bounds.tolist())]

    def basis_of(place: slice) -> Callable[[Rows], np.ndarray]:
        blocks = lambda rows: (rows.take(slice(at, at + 4_096)) for at in range(0, rows.size, 4_096))  # noqa: E731
        return lambda rows: np.concatenate([projection.bases(vectors_of(b))[:, place].copy() for b in blocks(rows)])

    scores = [
        Score(training, basis_of(place), place.stop - place.start, number >= len(lengths), base)
        for number, place in enumerate(places)
    ]
    limit = MAX_VALUES // projection.weights.size
    for block in training.blocks("vector scores", limit, linear.PASSES):
        bases, weights = projection.bases(vectors_of(block.rows)), training.table_weights(block)
        for score, place in zip(scores, places, strict=True):
            score.models.learn(score.terms(bases[:, place]), block.labelled.labels, weights)
    weights, biases = (np.concatenate(own, axis=2) for own in zip(*map(Score.weights_and_biases, scores), strict=True))
    return replace(projection, weights=weights, biases=np.ascontiguousarray(biases)), limit
