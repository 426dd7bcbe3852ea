"""The last step: the trees' mean output becomes a raw score, beside the score that boosting would have started from."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from embedforest.tasks.target import Target, WeightedLabels

# Standard deviations of the priors, which hold a fit on a handful of rows near the offset alone.
SLOPE_PRIOR_STD, OFFSET_PRIOR_STD, BIAS_PRIOR_STD = 10.0, 1.0, 1.0


class Calibration(NamedTuple):
    slope: float
    offset_weight: float
    bias: np.ndarray  # one for each output

    def of(self, means: np.ndarray, offset: np.ndarray) -> np.ndarray:
        return self.slope * means + self.offset_weight * offset + self.bias


def calibrate(target: Target, means: np.ndarray, offset: np.ndarray, labelled: WeightedLabels) -> Calibration:
    """Platt scaling with two inputs, each (rows, outputs), under the task's training loss."""
    n_outputs, total = target.n_outputs, labelled.weights.sum(dtype=np.float64)
    if not total:
        return Calibration(0.0, 1.0, np.zeros(n_outputs))
    inputs = np.array([means, offset], np.float64)
    centres = inputs.mean(axis=1)
    inputs -= centres[:, None]
    weights = labelled.weights / total
    start = np.array([0.0, 1.0, *centres[1]])
    precision = np.array([SLOPE_PRIOR_STD, OFFSET_PRIOR_STD, *[BIAS_PRIOR_STD] * n_outputs]) ** -2 / len(weights)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        raw = np.tensordot(point[:2], inputs, 1) + point[2:]
        errors = target.row_gradients(raw, labelled.labels, labelled.groups, weights)
        loss, pull = weights @ target.row_losses(raw, labelled.labels, labelled.groups), precision * (point - start)
        gradient = np.concatenate([np.tensordot(inputs, errors, 2), errors.sum(axis=0)])
        return float(loss + pull @ (point - start) / 2), gradient + pull

    bounds = [(0, None)] * 2 + [(None, None)] * n_outputs
    point = minimize(objective, start, jac=True, bounds=bounds, tol=1e-11).x
    return Calibration(float(point[0]), float(point[1]), point[2:] - point[:2] @ centres)
