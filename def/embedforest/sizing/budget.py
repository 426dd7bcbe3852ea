"""Fitting a forest's rows into its workers' memory."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedforest import spec
from embedforest.datasets.parts import MAX_STOPPING_ROWS
from embedforest.errors import InputError
from embedforest.forests.engines import needs_gpu, trainer_of

GB = 1e9
PROCESS_BYTES = 0.45 * GB  # a worker with its libraries loaded
ROW_BYTES, OUTPUT_BYTES = 40, 40  # labels, weights and row lists; then scores and gradients, for each output
PART_COPIES = 4  # of the part being read
CACHED_PAGES = 4  # that a streaming engine holds of the rows on its disk


class Fit(NamedTuple):
    rows: int  # how many of the rows to train on
    external: bool


class Costs(NamedTuple):
    """A worker's bytes."""

    fixed: float  # however many rows it has, histograms included
    row: float
    histograms: float


@dataclass(frozen=True)
class ForestSize:
    """One set of trees to grow."""

    settings: spec.Forest
    engine: str
    rows: int
    valid_rows: int
    part_rows: int
    bin_counts: np.ndarray
    n_outputs: int

    def costs(self, external: bool) -> Costs:
        trainer, params = trainer_of(self.engine), self.settings.params_of(self.engine)
        binned, histograms = trainer.footprint(params, self.rows, self.bin_counts, self.n_outputs)
        reading = self.part_rows * (PART_COPIES * len(self.bin_counts) + (CACHED_PAGES * binned if external else 0))
        row = (0 if external else binned) + ROW_BYTES + OUTPUT_BYTES * self.n_outputs
        return Costs(PROCESS_BYTES + reading + histograms, row, histograms)

    def _held_rows(self, rows: int) -> int:
        return rows + min(self.valid_rows, MAX_STOPPING_ROWS)

    def worker_bytes(self, fit: Fit) -> float:
        fixed, each, _ = self.costs(fit.external)
        return fixed + each * self._held_rows(fit.rows) / self.settings.workers

    def workers_needed(self, budget: float) -> int | None:
        """To hold every row in memory; None if the histograms alone don't fit."""
        fixed, each, _ = self.costs(False)
        return int(np.ceil(each * self._held_rows(self.rows) / (budget - fixed))) if budget > fixed else None

    def fit(self, available: float) -> Fit:
        """Every row in memory if they fit. Otherwise they are streamed, or sampled if `forest.memory_gb` is set."""
        settings, whole, streamed = self.settings, Fit(self.rows, False), Fit(self.rows, True)
        budget = settings.memory_gb * GB if settings.memory_gb else available
        trainer = trainer_of(self.engine)
        most = trainer.max_rows or self.rows
        if self.rows <= most and self.worker_bytes(whole) <= budget:
            return whole
        # On a GPU, XGBoost builds and keeps its index on the host too. Streaming to one has never been tried.
        if trainer.streams and not needs_gpu(settings, self.engine) and self.worker_bytes(streamed) <= budget:
            return streamed
        fixed, each, _ = self.costs(False)
        room = min(int((budget - fixed) / each * settings.workers) - self._held_rows(0), most)
        if not trainer.streams and settings.memory_gb and room >= max(self.rows // 1_000, 1_000):
            return Fit(room, False)
        needed = self.workers_needed(budget)
        ways = [f"use {needed} forest.workers"] if needed is not None and self.rows <= most else []
        ways.append("give each more memory")
        if not trainer.streams and not settings.memory_gb:
            ways += ["set forest.memory_gb to train on a sample that fits", "use forest.engine: xgboost, which streams"]
        raise InputError(
            f"{self.engine} needs about {self.worker_bytes(whole) / GB:,.2f} GB on each of {settings.workers} "
            f"worker(s) for {self.rows:,} rows of {len(self.bin_counts):,} columns, but each has {budget / GB:,.2f} GB"
            + (f", and it takes at most {most:,} rows" if self.rows > most else "")
            + f". Of that, {fixed / GB:,.2f} GB is for the process and the histograms. You can {', or '.join(ways)}."
        )
