"""Predictions against outcomes, in bins of equal weight."""

import numpy as np

from embedforest.tasks.target import Target, WeightedLabels

CALIBRATION_BINS, STANDARD_ERRORS = 10, 2


def calibration_bins(target: Target, raw: np.ndarray, labelled: WeightedLabels) -> list[dict[str, float]]:
    """Each bin's share of the weight, mean prediction, mean outcome, and the standard error of their difference."""
    if target.by_group or not labelled.weights.any():
        return []
    predicted, observed = target.calibration_pairs(raw.astype(np.float64), labelled.labels)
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
    """The mean gap between prediction and outcome that chance doesn't explain, in the task's `calibration_unit`."""
    bins = calibration_bins(target, raw, labelled)
    gaps = [abs(b["predicted"] - b["observed"]) - STANDARD_ERRORS * b["standard_error"] for b in bins]
    excess = sum(b["share"] * max(gap, 0) for b, gap in zip(bins, gaps, strict=True))
    return excess / target.calibration_unit(sum(b["share"] * b["observed"] for b in bins), len(raw))
