"""A task's loss as the factorisation machine takes it: each row's curvature, and the move that its score wants."""

import numpy as np

from embedforest.tasks.target import Target, WeightedLabels

MAX_RESIDUAL, MIN_CURVATURE = 20, 1e-4  # far from its label, a row's log loss is nearly straight


class QuadraticLoss:
    """Curvatures are scaled to be precisions, so neither the unit of the weights nor that of the label matters."""

    def __init__(self, target: Target, labelled: WeightedLabels) -> None:
        self.target, self.labelled, self.dispersion = target, labelled, 0.0

    def __call__(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        target, (labels, weights, groups), raw = self.target, self.labelled, scores[:, None]
        gradients = target.row_gradients(raw, labels, groups, weights)[:, 0].astype(np.float32, copy=False)
        curvatures = target.row_curvatures(raw, weights).astype(np.float32)
        if not (self.dispersion and target.classifies):  # a number's noise shrinks as the fit improves
            self.dispersion = float(
                np.square(gradients, dtype=np.float64).sum() / (curvatures.sum(dtype=np.float64) + 1e-300)
            )
        np.maximum(curvatures, np.maximum(np.abs(gradients) / MAX_RESIDUAL, weights * MIN_CURVATURE), out=curvatures)
        residuals = -gradients / np.maximum(curvatures, np.finfo(np.float32).tiny)
        return curvatures / np.float32(max(self.dispersion, 1e-4 * float(weights.mean()), 1e-30)), residuals
