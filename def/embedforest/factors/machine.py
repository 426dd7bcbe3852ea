"""Fitting a field-aware factorisation machine, with no learning rate, penalty or rank to tune.

A row's score is a constant, a bias for each column's value, and for each chosen pair of columns the dot product of
their values' vectors. A sweep updates all of them once.

Each dimension learns its own prior variance, so one that explains nothing shrinks away and one that explains much is
hardly penalised. That alone drops weak dimensions that are real. So the priors have a floor, which starts where noise
would begin to be fitted and rises with every sweep, and the sweep that is best on validation rows is kept.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from embedforest.factors.pairs import COMMONEST, choose_pairs
from embedforest.factors.updates import MEAN, VARIANCE, WIDTH, add_products, update_biases, update_vectors

BIAS_SWEEPS, MAX_SWEEPS = 4, 60  # vectors start after the first
SETTLING_SWEEPS = 5  # more, after which the biases have converged
FLOOR_GROWTH = 1.05
TRIAL_SWEEPS = 12  # weak interactions take so many to show. If most pairs show one sooner, the rest are dropped.
PATIENCE, MIN_GAIN = 4, 2e-4  # sweeps; and the share by which the loss must fall to renew them
MAX_BLOCKS = 8  # of a pair
# A dimension's mean square as a share of its prior: above LIVE it has learned something, below SEED it is started
# again, and below KEPT it is not served.
LIVE, SEED, KEPT = 0.05, 0.01, 0.02
Quadratic = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # scores to float32 curvatures and residuals


class Fitted(NamedTuple):
    constant: float
    biases: list[np.ndarray]  # by column
    vectors: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]  # by pair: each column's (values, dimensions)


class _Block:
    """WIDTH dimensions of one pair. The side with fewer values is started from noise, and the other follows it."""

    def __init__(self, usage: list[np.ndarray]) -> None:
        """`usage` has each side's values' shares of the rows."""
        self.sides = [np.zeros((len(each), 2, WIDTH), np.float32) for each in usage]
        self.priors, self.small = np.zeros(WIDTH, np.float32), int(len(usage[1]) < len(usage[0]))
        self.usage = usage[self.small]

    def shares(self) -> np.ndarray:
        return self.usage @ np.square(self.sides[self.small][:, MEAN]) / self.priors

    def _restart(self, ids: list[np.ndarray], residuals: np.ndarray, rng: np.random.Generator) -> None:
        """A dimension that has faded keeps its direction, which is the residuals' strongest, at a small length."""
        if not (faded := self.shares() < SEED).any():
            return
        small, before = self.sides[self.small], self.sides[self.small].copy()
        empty = self.shares() < 1e-20
        small[:, MEAN, empty] = rng.normal(size=(len(small), empty.sum()))
        small[:, MEAN] *= np.where(faded, np.sqrt(SEED / self.shares()), 1)
        add_products(ids[self.small], ids[1 - self.small], before - small, self.sides[1 - self.small], residuals)

    def sweep(
        self,
        ids: list[np.ndarray],
        curvatures: np.ndarray,
        residuals: np.ndarray,
        floor: float,
        rng: np.random.Generator,
    ) -> None:
        self.priors = np.maximum(self.priors, np.float32(floor))
        self._restart(ids, residuals, rng)
        for own in (1 - self.small, self.small):
            update_vectors(
                ids[own], ids[1 - own], curvatures, residuals, self.sides[own], self.sides[1 - own], self.priors
            )
        # Only the product of the two sides' scales matters, so they are made equal and share one prior.
        first, second = ((np.square(side[:, MEAN]) + side[:, VARIANCE]).mean(axis=0) for side in self.sides)
        for side, scale in zip(self.sides, ((second / first) ** 0.25, (first / second) ** 0.25), strict=True):
            side *= np.stack([scale, scale**2])
        self.priors = np.sqrt(first * second)


class _Pair:
    def __init__(self, ids: list[np.ndarray], sizes: tuple[int, int], curvatures: np.ndarray, shown: bool) -> None:
        self.ids, self.sizes, self.alive, self.usage, roots = ids, sizes, shown, [], []
        for column, size in zip(ids, sizes, strict=True):
            by_value = np.bincount(column, curvatures, size) + 1e-9
            if size > COMMONEST:
                by_value[0] = 0  # it stands for all rare IDs at once
            self.usage.append((by_value / by_value.sum()).astype(np.float32))
            roots.append((by_value @ by_value / size) ** 0.25)
        self.blocks = [_Block(self.usage)]
        self.noise_prior = 1 / float(sum(roots))  # about the inverse of the largest singular value that noise has here

    def sweep(self, curvatures: np.ndarray, residuals: np.ndarray, number: int, rng: np.random.Generator) -> None:
        for block in self.blocks:
            block.sweep(self.ids, curvatures, residuals, self.noise_prior * FLOOR_GROWTH**number, rng)
        live = int((self.blocks[-1].shares() > LIVE).sum())
        self.alive |= live > 0
        # At first every dimension takes a part of the strongest few, so the rank shows only later.
        if live == WIDTH and number > TRIAL_SWEEPS and len(self.blocks) < min(MAX_BLOCKS, min(self.sizes) // WIDTH):
            self.blocks.append(_Block(self.usage))

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        kept = [(block, block.shares() > KEPT) for block in self.blocks if block.priors.all()]
        first, second = (np.hstack([block.sides[k][:, MEAN, live] for block, live in kept]) for k in (0, 1))
        return first, second


def _order_biases(
    ids: np.ndarray, curvatures: np.ndarray, residuals: np.ndarray, biases: np.ndarray, sign: int
) -> None:
    """Make them the nearest that rise, or fall, with the value. Value 0 stands for a missing number, and is free."""
    before, weights = biases.copy(), np.bincount(ids, curvatures, len(biases)) + 1e-9
    if len(biases) > 1:
        biases[1:] = isotonic_regression(biases[1:], weights=weights[1:], increasing=sign > 0).x
    residuals += (before - biases)[ids]


def fit_machine(
    ids: np.ndarray,
    sizes: np.ndarray,
    quadratic: Quadratic,
    constant: float,
    valid_loss: Callable[[Fitted], float],
    max_pairs: int,
    seed: int,
    alone: Mapping[int, int],
    settled: bool = False,
) -> Fitted:
    """`ids` is uint32 (columns, rows), each below its column's size. `valid_loss` is called after each sweep.

    The columns in `alone` join no pair. Each maps to 1 if its biases must rise, to -1 if they must fall, or else to 0.
    If `settled`, no early sweep is kept: its loss may be as low while correlated columns still trade their effects.
    """
    rng, scores = np.random.default_rng(seed), np.full(ids.shape[1], constant, np.float32)
    biases, priors = [np.zeros(size, np.float32) for size in sizes], [0.1] * len(ids)
    pairs: dict[tuple[int, int], _Pair] = {}
    best, best_loss, bar, renewed = Fitted(constant, [each.copy() for each in biases], {}), np.inf, np.inf, 0
    for sweep in range(-BIAS_SWEEPS, MAX_SWEEPS):
        curvatures, residuals = quadratic(scores)
        scores += residuals
        residuals -= (move := np.float32(np.average(residuals, weights=curvatures + np.float32(1e-30))))
        constant += float(move)
        priors = [update_biases(ids[k], curvatures, residuals, biases[k], priors[k]) for k in range(len(ids))]
        for k in filter(alone.__getitem__, alone):
            _order_biases(ids[k], curvatures, residuals, biases[k], alone[k])
        if sweep == 0:
            for (a, b), shown in choose_pairs(ids, sizes, curvatures, residuals, max_pairs, alone).items():
                pairs[a, b] = _Pair([ids[a], ids[b]], (sizes[a], sizes[b]), curvatures, shown)
        for pair in pairs.values():
            pair.sweep(curvatures, residuals, sweep, rng)
        scores -= residuals
        if settled and sweep < SETTLING_SWEEPS:
            continue
        vectors = {key: found for key, pair in pairs.items() if (found := pair.vectors())[0].size}
        fitted = Fitted(constant, [each.copy() for each in biases], vectors)
        if (loss := valid_loss(fitted)) < best_loss:
            best, best_loss = fitted, loss
        if loss < bar:
            bar, renewed = loss * (1 - MIN_GAIN), sweep
        if sweep >= max(renewed, TRIAL_SWEEPS if pairs else 0) + PATIENCE:
            break
        if sweep == TRIAL_SWEEPS // 2 and sum(pair.alive for pair in pairs.values()) >= len(pairs) / 2:
            pairs = {key: pair for key, pair in pairs.items() if pair.alive}
    return best
