"""What a forest engine must do, and what it is given. `spec.ENGINES` registers each engine's `Trainer`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from embedforest.runtime.worker_group import WorkerGroup
from embedforest.tasks.target import Target, WeightedLabels
from embedforest.trees import Forest


class BinnedPart(NamedTuple):
    rows: int
    read: Callable[[], np.ndarray]  # uint8 (rows, columns)


@dataclass(frozen=True)
class BinnedRows:
    """One worker's rows. They are read a part at a time, so only the engine's own copy is ever whole in memory."""

    parts: Sequence[BinnedPart]
    labelled: WeightedLabels
    offset: np.ndarray  # float32 (rows, outputs): the score that boosting starts from

    def __len__(self) -> int:
        return len(self.offset)


@dataclass(frozen=True)
class ForestJob:
    name: str
    engine: str
    target: Target
    train: BinnedRows
    valid: BinnedRows
    bin_counts: np.ndarray  # how many bins each column has
    params: Any  # the section `forest.<engine>`
    rounds: int
    patience: int
    seed: int
    has_fields: bool = True  # whether any column comes from texts or IDs
    one_hots: Sequence[np.ndarray] = ()  # groups of columns of which at most one is 1 in a row, and the rest 0
    monotone: Mapping[int, int] = field(default_factory=dict)  # see `made_monotone`, which has the last word
    external: bool = False  # keep the binned rows on the worker's disk; for an engine that `streams`
    level_free: bool = False  # the log is split by time: see `levels.py`
    checkpoint: str = ""

    def monotone_constraints(self) -> dict[str, tuple[int, ...]]:
        """The parameter by which both boosting libraries take `monotone`, if any column is."""
        signs = tuple(self.monotone.get(column, 0) for column in range(len(self.bin_counts)))
        return {"monotone_constraints": signs} if self.monotone else {}


class Footprint(NamedTuple):
    """The bytes that an engine holds on each worker."""

    row: float  # for one row's bin indices
    histograms: float


class Fitted(NamedTuple):
    forest: Forest
    curve: list[float]  # the validation loss with no trees, then with one more tree for each output at every step
    offset_weight: float | None = None  # for trees that are averaged: the raw score adds this share of the offset


class Trainer(ABC):
    """`params` is always the engine's own section of the pipeline file, `forest.<engine>`."""

    boosts = False  # it grows trees in rounds from any offset, so it can also fit a segment's own trees
    streams = False  # it can keep its rows on the workers' disks
    listens_everywhere = False  # its workers open ports on every interface, whatever address they are given
    max_rows: int | None = None  # over all workers

    @abstractmethod
    def fit(self, job: ForestJob, worker_group: WorkerGroup) -> Fitted:
        """Every worker calls it with its own rows, and all must return the same forest."""

    def check(self, params: Any) -> None:  # noqa: B027
        """Raise InputError for settings that it can't honour. It is called before any work starts."""

    def footprint(self, params: Any, rows: int, bin_counts: np.ndarray, n_outputs: int) -> Footprint:
        return Footprint(row=len(bin_counts), histograms=0)

    def needs_gpu(self, params: Any) -> bool:
        return False

    def reads_embeddings(self, params: Any) -> bool:
        return True
