"""What a worker knows about the others that run a stage with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

OnPoint = Callable[[str, int, float], None]  # a learning curve's name, a step and its validation loss


@dataclass(frozen=True)
class WorkerGroup:
    """The defaults describe a single worker."""

    rank: int = 0
    size: int = 1
    host: str = "127.0.0.1"  # where the other workers reach this one
    threads: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]  # every rank's value, in rank order; all must call it
    progress: Callable[[str, float, float], None] = lambda step, done, total: None  # progress in rows, over all ranks
    point: OnPoint = lambda curve, step, loss: None
    all_reduce: Callable[[np.ndarray], np.ndarray] | None = None  # sends each rank the sum, not every array

    def add(self, array: np.ndarray) -> np.ndarray:
        """The sum of every rank's array; all must call it."""
        return self.all_reduce(array) if self.all_reduce else np.add.reduce(self.gather(array))

    def sum(self, *values: float) -> np.ndarray:
        return np.sum(self.gather(values), axis=0)

    def mean(self, total: float, weight: float) -> float:
        """The weighted mean over all ranks, from each one's weighted sum and weight; all must call it."""
        total, weight = self.sum(total, weight)
        return float(total / max(weight, 1e-300))
