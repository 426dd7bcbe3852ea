"""What every task's metrics share: the paired bootstrap between two models, and the entropy of a rate."""

from typing import Any

import numpy as np

RESAMPLES, MAX_BLOCKS = 1_000, 2_000


def entropy(rate: Any) -> Any:
    """The log loss of predicting a rate, when it is the true one."""
    return -rate * np.log(rate) - (1 - rate) * np.log1p(-rate)


def block_sums(losses: np.ndarray) -> np.ndarray:
    """The groups' losses added up into at most `MAX_BLOCKS` sums, which is all that `relative_loss` needs."""
    return np.bincount(np.arange(len(losses)) % MAX_BLOCKS, losses)


def relative_loss(losses: np.ndarray, baseline: np.ndarray) -> tuple[float, list[float]]:
    """Equation 7 from two models' losses by group, and its 95% interval when the same groups are resampled for both."""
    sums = np.stack([block_sums(losses), block_sums(baseline)]) + 1e-12
    draws = sums[:, np.random.default_rng(0).integers(sums.shape[1], size=(RESAMPLES, sums.shape[1]))].sum(axis=2)
    interval = np.quantile(100 * (draws[0] / draws[1]), [0.025, 0.975])
    return float(100 * (sums[0].sum() / sums[1].sum())), interval.tolist()
