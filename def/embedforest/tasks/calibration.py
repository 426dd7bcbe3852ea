"""Predictions against outcomes, in bins of equal weight."""

import numpy as np

from embedforest.tasks.metrics import CALIBRATION_BINS, WeightedLabels
from embedforest.tasks.target import Target

STANDARD_ERRORS = 2


def calibration_bins(target: Target, raw: np.ndarray, labelled: WeightedLabels) -> list[dict[str, float]]:
    """Each bin's share of the weight, mean prediction, mean outcome, and the standard error of their difference.

    For multiclass the prediction is the likeliest class's probability. Ranking scores only order rows, so have none.
    """
    if target.task == "ranking" or not labelled.weights.any():
        return []
    predicted, observed = target.predictions(raw.astype(np.float64)), labelled.labels * target.scale + target.centre
    if target.task == "multiclass":
        predicted, observed = predicted.max(axis=1), predicted.argmax(axis=1) == labelled.labels
    order = np.argsort(predicted, kind="stable")
    order = order[labelled.weights[order] > 0]
    shares = labelled.weights[order] / labelled.weights.sum(dtype=np.float64)
    numbers = (CALIBRATION_BINS * (np.cumsum(shares) - shares / 2)).astype(int)
    bins = []
    for number in np.unique(numbers):
        rows, share = order[numbers == number], shares[numbers == number]
        within = share / share.sum()
        bins.append(
            {
                "share": float(share.sum()),
                "predicted": float(within @ predicted[rows]),
                "observed": float(within @ observed[rows]),
                "standard_error": float(np.linalg.norm(within * (observed[rows] - predicted[rows]))),
            }
        )
    return bins


def miscalibration(target: Target, raw: np.ndarray, labelled: WeightedLabels) -> float:
    """The mean gap between prediction and outcome that chance doesn't explain.

    Its unit is the rarer class's rate for a binary task, and the label's standard deviation for regression.
    """
    bins = calibration_bins(target, raw, labelled)
    gaps = [abs(b["predicted"] - b["observed"]) - STANDARD_ERRORS * b["standard_error"] for b in bins]
    excess = sum(b["share"] * max(gap, 0) for b, gap in zip(bins, gaps, strict=True))
    if target.task != "binary":
        return excess / target.scale
    rate = sum(b["share"] * b["observed"] for b in bins)
    return excess / max(min(rate, 1 - rate), 1 / len(raw))
