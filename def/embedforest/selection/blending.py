"""Mixing models' raw scores and calibrating the mix, on validation rows."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from embedforest.tasks.levels import level_of, periods_of
from embedforest.tasks.target import Target, WeightedLabels, group_numbers

FOLDS, RESAMPLES, BLOCKS = 5, 200, 500
PERIODS = 20
STEPS = 5  # weights are tried in fifths
SLOPES = (0.25, 4)  # the least and the most that calibration gives a score
MIN_WEIGHT = 0.05  # a smaller weight becomes 0, so that the model needn't be served


class Blend(NamedTuple):
    weights: np.ndarray  # one for each score
    bias: float
    losses: np.ndarray  # each unit's part of the loss, cross-fitted: scored with weights that were fitted without it

    def of(self, scores: list[np.ndarray]) -> np.ndarray:
        return np.tensordot(self.weights, scores, 1) + self.bias


def boosted_mixes() -> np.ndarray:
    """For scores (first, second, base): two models boosted from one base, each adding a share of what it learned.

    The shares sum to 1 when the two learned the same things, and to 2 when they learned different ones.
    """
    steps = [(a, b, STEPS - a - b) for a in range(STEPS + 1) for b in range(STEPS + 1) if a + b >= STEPS]
    return np.array(steps) / STEPS


def mean_mixes(n_scores: int) -> np.ndarray:
    """Weighted means of any scores."""
    return np.array([steps for steps in product(range(STEPS + 1), repeat=n_scores) if sum(steps) == STEPS]) / STEPS


def clear_gain(gains: np.ndarray, standard_errors: float) -> bool:
    """Whether the units' gains in loss sum to more than this many standard errors."""
    return bool(gains.sum() > standard_errors * gains.std() * np.sqrt(len(gains)))


class Judge:
    """Validation rows, and the *units* that each count as one piece of evidence: groups, or periods of time.

    Rows of one period share whatever happened in it. And with times, scores are judged at the rows' own level.
    """

    def __init__(self, target: Target, labelled: WeightedLabels, times: np.ndarray | None = None) -> None:
        self.target, self.labelled, self.group = target, labelled, group_numbers(labelled.groups)
        self.level_free, self.units = times is not None and target.has_level, np.arange(self.group[-1] + 1)
        if times is not None:
            periods = periods_of(times[np.searchsorted(self.group, self.units)], PERIODS)
            self.units = periods if periods.max() + 1 >= FOLDS else self.units

    def level(self, raw: np.ndarray) -> float:
        return level_of(self.target, raw, self.labelled) if self.level_free else 0.0

    def losses(self, raw: np.ndarray) -> np.ndarray:
        """Each unit's part of the loss."""
        losses, weights = self.target.training_losses(raw, self.labelled)
        return np.bincount(self.units, losses) / max(weights.sum(), 1e-300)


def fit_blend(judge: Judge, scores: list[np.ndarray], mixes: np.ndarray) -> Blend:
    """Weights for the scores, as an average of the `mixes` that are tried.

    Validation may hold few positives. So the mix is the mean of the best mixes over bootstrap resamples, and
    calibration (a slope and a bias) is kept only if, cross-fitted, it gains more than one standard error.
    """
    stacked, levels = np.array(scores, np.float64), np.array([judge.level(each) for each in scores])
    stacked += levels[:, None, None]
    block, folds = np.arange(judge.units.max() + 1) % BLOCKS, judge.units[judge.group] % FOLDS
    losses = np.array([np.bincount(block, judge.losses(np.tensordot(mix, stacked, 1))) for mix in mixes])
    resampled = losses[:, None] * np.random.default_rng(0).exponential(size=(RESAMPLES, losses.shape[1]))

    def fit(without_fold: int) -> tuple[np.ndarray, np.ndarray]:
        mix = mixes[(resampled @ (np.arange(losses.shape[1]) % FOLDS != without_fold)).argmin(axis=0)].mean(axis=0)
        mix[:-1][mix[:-1] < MIN_WEIGHT] = 0
        mix[-1] = round(1 - mix[:-1].sum(), 12)  # -1e-16 would turn a monotone score round
        rows = folds != without_fold
        return mix, _calibration(judge.target, np.tensordot(mix, stacked[:, rows], 1), judge.labelled.take(rows))

    plain, calibrated = np.empty_like(stacked[0]), np.empty_like(stacked[0])
    for fold in range(FOLDS):
        (mix, (slope, bias)), held = fit(fold), folds == fold
        plain[held] = np.tensordot(mix, stacked[:, held], 1)
        calibrated[held] = slope * plain[held] + bias
    before, after, (mix, (slope, bias)) = judge.losses(plain), judge.losses(calibrated), fit(-1)
    if clear_gain(before - after, 1):
        return Blend(slope * mix, float(bias + slope * mix @ levels), after)
    return Blend(mix, float(mix @ levels), before)


def fit_slopes(
    target: Target, scores: np.ndarray, labelled: WeightedLabels, bounds: Sequence[tuple[float, float]]
) -> np.ndarray:
    """A slope within its bounds for each of the scores, (scores, rows, outputs), and then a bias, for their sum."""
    share = labelled.weights / (labelled.weights.sum(dtype=np.float64) or 1)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        moved = np.tensordot(point[:-1], scores, 1) + point[-1]
        errors = target.row_gradients(moved, labelled.labels, labelled.groups, share)
        gradient = np.append(np.tensordot(scores, errors, 2), errors.sum())
        return float(share @ target.row_losses(moved, labelled.labels, labelled.groups)), gradient

    return minimize(objective, [1.0] + [0.0] * len(scores), jac=True, bounds=[*bounds, (None, None)], tol=1e-8).x


def _calibration(target: Target, raw: np.ndarray, labelled: WeightedLabels) -> np.ndarray:
    return np.array([1.0, 0.0]) if target.by_group else fit_slopes(target, raw[None], labelled, [SLOPES])
