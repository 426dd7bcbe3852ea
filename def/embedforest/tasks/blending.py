"""Mixing two models' raw scores and calibrating the mix, on validation rows."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from embedforest.tasks.metrics import Truth, group_losses
from embedforest.tasks.target import Target, group_numbers

FOLDS = 5
SHARES = np.linspace(0, 1, 11)
MAX_VALUES = 500_000  # rows x outputs that the few weights here are fitted on


class Blend(NamedTuple):
    weights: np.ndarray  # one for each model
    bias: float
    valid_loss: float  # cross-fitted: each group is scored with weights that were fitted without it

    def of(self, scores: list[np.ndarray]) -> np.ndarray:
        return np.tensordot(self.weights, scores, 1) + self.bias


def fit_blend(target: Target, scores: list[np.ndarray], truth: Truth) -> Blend:
    """Weights for one or two models' scores.

    Validation may hold few positives, so calibration (a slope and a bias) is kept only if, cross-fitted, it gains more
    than one standard error.
    """
    first = slice(MAX_VALUES // target.n_outputs)
    stacked, truth = np.array([part[first] for part in scores], np.float64), truth.take(first)
    fold = group_numbers(truth.groups) % FOLDS
    mixes = np.ones((1, 1)) if len(scores) == 1 else np.stack([1 - SHARES, SHARES], axis=1)
    mix_losses = np.array([_weighted_losses(target, np.tensordot(mix, stacked, 1), truth) for mix in mixes])

    def fit(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mix = mixes[(mix_losses @ rows).argmin()]
        return mix, _calibration(target, np.tensordot(mix, stacked[:, rows], 1), truth.take(rows))

    plain, calibrated = np.empty_like(stacked[0]), np.empty_like(stacked[0])
    for held in (fold == number for number in np.unique(fold)):
        mix, (slope, bias) = fit(~held)
        plain[held] = np.tensordot(mix, stacked[:, held], 1)
        calibrated[held] = slope * plain[held] + bias
    (before, weights), (after, _) = group_losses(target, plain, truth), group_losses(target, calibrated, truth)
    mix, (slope, bias) = fit(fold >= 0)
    total = max(weights.sum(), 1e-300)
    if (before - after).sum() > (before - after).std() * np.sqrt(len(before)):
        return Blend(slope * mix, float(bias), float(after.sum() / total))
    return Blend(mix, 0.0, float(before.sum() / total))


def _weighted_losses(target: Target, raw: np.ndarray, truth: Truth) -> np.ndarray:
    return target.row_losses(raw, truth.labels, truth.groups) * truth.weights


def _calibration(target: Target, raw: np.ndarray, truth: Truth) -> np.ndarray:
    if target.task == "ranking" or not truth.weights.any():
        return np.array([1.0, 0.0])
    outcomes, share = target.outcomes(truth.labels), truth.weights / truth.weights.sum(dtype=np.float64)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        moved = point[0] * raw + point[1]
        errors = 2 * (moved - outcomes) if target.task == "regression" else None
        if errors is None:
            errors = target.predictions(moved).reshape(raw.shape) - outcomes
        gradient = [share @ (errors * raw).sum(axis=1), share @ errors.sum(axis=1)]
        return float(share @ target.row_losses(moved, truth.labels, truth.groups)), np.array(gradient)

    return minimize(objective, [1.0, 0.0], jac=True, bounds=[(0.25, 4), (None, None)], tol=1e-8).x
