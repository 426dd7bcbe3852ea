"""Stage 6: grow two sets of trees with one engine.

The tabular trees read only the tabular columns, which never hold a row's own label, so they train on every training
row, starting from the linear score. The embedding trees read the whole stacking vector, so they train on rows that the
embeddings never saw, starting from the head. The served forest is a blend of the two.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from embedforest import storage
from embedforest.datasets.parts import (
    LABEL_COLUMNS,
    Part,
    first_parts,
    matrix_of,
    parts_of,
    rank_shard,
    stopping_parts,
    total_rows,
    weighted_labels_of,
)
from embedforest.datasets.stage_outputs import Embedded, Featurised, FittedFeatures, Forests, GrownTrees, Prepared
from embedforest.forests.engines import TABULAR, fit_forest, trainer_of, tree_sets
from embedforest.forests.trainer import BinnedPart, BinnedRows, ForestJob
from embedforest.network.layout import hidden_columns, stack_bin_counts
from embedforest.runtime.checkpoint import Checkpoint
from embedforest.runtime.progress import say
from embedforest.runtime.run import Run
from embedforest.runtime.stage import RowCount, Stage, Workspace, scratch
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.sizing.budget import Fit, ForestSize
from embedforest.tasks.target import WeightedLabels
from embedforest.trees import Forest


def _read_bin_indices(part: Part, first_column: int) -> np.ndarray:
    return np.ascontiguousarray(matrix_of(part.read(["bin_indices"]), "bin_indices", np.uint8)[:, first_column:])


def _binned_rows(parts: list[Part], offset: str, n_outputs: int, first_column: int) -> BinnedRows:
    rows = total_rows(parts)
    labelled = WeightedLabels(*(np.empty(rows, column.dtype) for column in weighted_labels_of()))
    offsets, at = np.empty((rows, n_outputs), np.float32), 0
    for part in parts:
        table = part.read([*LABEL_COLUMNS, offset])
        for whole, some in zip(
            (*labelled, offsets), (*weighted_labels_of(table), matrix_of(table, offset, np.float32)), strict=True
        ):
            whole[at : at + part.rows] = some
        at += part.rows
    return BinnedRows(
        [BinnedPart(part.rows, partial(_read_bin_indices, part, first_column)) for part in parts], labelled, offsets
    )


class _Trees(NamedTuple):
    """A set of trees, and the rows that it trains on."""

    train: list[Part]
    valid: list[Part]
    offset: str
    first_column: int
    bin_counts: np.ndarray  # of all the columns, from 0


@dataclass(frozen=True)
class GrowForests(Stage[Forests]):
    engine: str
    params: Any
    rounds: int
    patience: int
    seed: int
    hidden: int  # see `hidden_columns`
    prepared: Prepared
    features: FittedFeatures
    featurised: Featurised
    embedded: Embedded
    rows: dict[str, int] = field(default_factory=dict)  # the sets of trees to grow, and the most rows for each
    streamed: Collection[str] = field(default=(), compare=False)  # the sets whose rows stay on the workers' disks
    workers: int = field(default=1, compare=False)

    def trees(self, name: str) -> _Trees:
        featurised, embedded, tabular = self.featurised, self.embedded, self.features.schema().bin_counts
        if name == TABULAR:
            return _Trees(parts_of(featurised, "fit", "held_out"), stopping_parts(featurised), "linear", 0, tabular)
        bin_counts = stack_bin_counts(tabular, embedded.scale().shape[1])
        return _Trees(parts_of(embedded, "train"), stopping_parts(embedded), "offset", self.hidden, bin_counts)

    def _grow(self, folder: str, name: str, worker_group: WorkerGroup) -> tuple[list[float], float | None, float]:
        started, trees, target = time.monotonic(), self.trees(name), self.prepared.target
        first, rank, size = trees.first_column, worker_group.rank, worker_group.size
        train, valid = (
            _binned_rows(rank_shard(parts, rank, size), trees.offset, target.n_outputs, first)
            for parts in (first_parts(trees.train, self.rows[name]), trees.valid)
        )
        job = ForestJob(
            name=f"{self.engine}_{name}",
            engine=self.engine,
            target=target,
            train=train,
            valid=valid,
            bin_counts=trees.bin_counts[first:],
            params=self.params,
            rounds=self.rounds,
            patience=self.patience,
            seed=self.seed,
            has_fields=bool(self.prepared.inputs.fields),
            one_hots=[group - first for group in self.features.schema().one_hot_groups],
            monotone=self.prepared.inputs.monotone_numbers,
            external=name in self.streamed,
            level_free=self.prepared.by_time,
            checkpoint=scratch(folder, f"{name}.npz"),
        )
        forest, curve, offset_weight = fit_forest(job, worker_group)
        if rank == 0:
            placed = Forest.combine([(forest, 1.0, first)], len(trees.bin_counts), np.zeros(target.n_outputs))
            storage.write_arrays(f"{folder}/{name}.npz", placed.to_arrays())
        return curve, offset_weight, time.monotonic() - started

    def _grow_all(self, folder: str, worker_group: WorkerGroup) -> dict[str, GrownTrees]:
        grown = {}
        for name in self.rows:
            checkpoint = Checkpoint[Any](scratch(folder, name), worker_group)
            grown[name] = GrownTrees(*checkpoint.once(partial(self._grow, folder, name, worker_group)))
        return grown

    def work(self, workspace: Workspace) -> Forests:
        trainer, workers = trainer_of(self.engine), self.workers
        gpu = trainer.needs_gpu(self.params)
        if workers > 1 and trainer.listens_everywhere and not gpu and not workspace.on_cluster:
            say(f"{self.engine}: on one machine, its workers run as the threads of one process, which opens no port.")
            workers = 1
        sets = workspace.worker_group(partial(self._grow_all, workspace.folder), workers, gpu=gpu)
        parts = {name: self.trees(name).train for name in self.rows}
        used = {k: RowCount(total_rows(first_parts(parts[k], self.rows[k])), total_rows(parts[k])) for k in parts}
        return Forests(rows_used=used, sets=sets)


def _within_memory(run: Run, stage: GrowForests, name: str) -> Fit:
    """Parts are random samples of whole groups, so the first rows are one too."""
    settings, engine, trees = run.pipeline.forest, stage.engine, stage.trees(name)
    rows, bin_counts = total_rows(trees.train), trees.bin_counts[trees.first_column :]
    largest, n_outputs = max((part.rows for part in trees.train), default=0), stage.prepared.target.n_outputs
    size = ForestSize(settings, engine, rows, total_rows(trees.valid), largest, bin_counts, n_outputs)
    fit = size.fit(run.executor.memory_each(settings.workers))
    which = f"{engine}: the {'tabular' if name == TABULAR else 'embedding'} trees"
    if fit.rows < rows:
        say(f"{which} train on a sample of {fit.rows:,} of {rows:,} rows, to fit forest.memory_gb.")
    if fit.external:
        say(f"{which}' rows don't fit in memory, so they stream from the workers' disks.")
    return fit


def train_forest(
    run: Run, engine: str, prepared: Prepared, features: FittedFeatures, featurised: Featurised, embedded: Embedded
) -> Forests:
    settings, hidden = run.pipeline.forest, hidden_columns(run.pipeline.network, features.inputs)
    own = settings.params_of(engine), settings.rounds_of(engine), settings.patience
    stage = GrowForests(engine, *own, run.pipeline.seed, hidden, prepared, features, featurised, embedded)
    fits = {name: _within_memory(run, stage, name) for name in tree_sets(settings, engine, features.schema().n_columns)}
    rows, streamed = {name: fit.rows for name, fit in fits.items()}, [name for name in fits if fits[name].external]
    return replace(stage, rows=rows, streamed=streamed, workers=settings.workers).run(run, engine)
