"""The *level* of some rows: the constant that a model's raw scores lack there.

In a log split by time the level wanders, with the weather, the season or a campaign. The validation rows' level then
says little about which model is better, and only a part of it will last into the rows to be scored.
"""

from collections.abc import Callable

import numpy as np

from embedforest.tasks.target import Target, WeightedLabels

Summed = Callable[..., np.ndarray]
MAX_STEPS, LAST_STEP = 5, 3e-3  # after a step so small, the level is off by about its square
NEW_KIND_OF_MOVE = 3  # a move of more standard deviations than this is unlike the past, which so can't foretell it
CARRY_OVERS = np.linspace(-0.5, 1.5, 41)  # equally likely before the data: swings turn round, and a trend's moves grow


def level_of(
    target: Target, raw: np.ndarray, labelled: WeightedLabels, start: float = 0.0, summed: Summed | None = None
) -> float:
    """By Newton's method from `start`. `summed` adds numbers over the workers, if they share the rows."""
    level = start
    for _ in range(MAX_STEPS):
        gradients = target.row_gradients(raw + level, labelled.labels, labelled.groups, labelled.weights)
        own = [
            float(each.sum(dtype=np.float64))
            for each in (gradients, target.row_curvatures(raw + level, labelled.weights))
        ]
        gradient, curvature = summed(*own) if summed else own
        level += (step := float(np.clip(-gradient / (curvature + 1e-300), -1, 1)))
        if abs(step) < LAST_STEP:
            break
    return level


def periods_of(times: np.ndarray, count: int) -> np.ndarray:
    """Each row's period from 0, of at most `count` with about equally many rows. Rows of one time stay together."""
    edges = np.quantile(times, np.arange(1, count) / count, method="lower")
    return np.unique(np.searchsorted(edges, times), return_inverse=True)[1]


class StoppingLoss:
    """The validation loss over all workers, which early stopping follows; if `level_free`, at the rows' own level."""

    def __init__(self, target: Target, labelled: WeightedLabels, summed: Summed, level_free: bool) -> None:
        self.target, self.labelled, self.summed = target, labelled, summed
        self.level_free, self.level = level_free and target.has_level, 0.0

    def __call__(self, raw: np.ndarray) -> float:
        if self.level_free:
            self.level = level_of(self.target, raw, self.labelled, self.level, self.summed)
            raw = raw + self.level
        total, weight = self.summed(*(part.sum() for part in self.target.training_losses(raw, self.labelled)))
        return float(total / max(weight, 1e-300))


def forecast_level(past: np.ndarray, latest: float, window: int) -> float:
    """The next level, from those of the training periods and that of the validation rows, which span `window` periods.

    It lies between the usual level and the latest, as far towards the latest as moves have carried over from one
    window to the next. A trend carries over whole, and noise not at all. So few windows leave that share uncertain,
    and one event could decide its least-squares estimate, so the share used is its posterior mean.
    """
    sums = np.cumsum([0, *past, *[latest] * window])
    ends = np.arange(2 * window, len(past) + 1)
    if len(ends) < window + 3:
        return latest
    usual = sums[ends] / ends
    before, after = ((sums[at] - sums[at - window]) / window - usual for at in (ends, ends + window))
    errors = np.square(after - CARRY_OVERS[:, None] * before).sum(axis=1) + 1e-12
    likelihoods = (errors.min() / errors) ** (len(ends) / window / 2)  # windows overlap, so each counts for a part
    trust, move = np.clip(np.average(CARRY_OVERS, weights=likelihoods), 0, 1), latest - past.mean()
    trust += (1 - trust) * max(1 - (NEW_KIND_OF_MOVE**2 * np.mean(after[:-window] ** 2) / (move**2 + 1e-12)) ** 2, 0)
    return float(past.mean() + trust * move)
