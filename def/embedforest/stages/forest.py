"""Stage 6: boost two sets of trees with one engine.

The `plain` trees read only the leak-free tabular columns, so they train on every training row, starting from the linear
score. The `stack` trees read the whole stacking vector, so they train on rows that the embeddings never saw, starting
from the head. The served forest is a blend of the two.
"""

import time
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from embedforest import spec, storage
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
from embedforest.forests.engines import EMBEDDED, TABULAR, fit_forest, needs_gpu, trainer_of, tree_sets
from embedforest.forests.trainer import BinnedPart, BinnedRows, ForestJob
from embedforest.runtime.checkpoint import Checkpoint
from embedforest.runtime.progress import Progress, say
from embedforest.runtime.run import Manifest, Run, Stage, scratch
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.sizing.budget import ForestSize
from embedforest.stages.embed import hidden_columns, scale_of, stack_bin_counts
from embedforest.stages.fit_features import schema_of
from embedforest.stages.prepare import inputs_of, target_of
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
    external: bool = False


def _train(
    pipeline: spec.Pipeline,
    engine: str,
    prepared: Stage,
    features: Stage,
    sets: dict[str, _Trees],
    folder: str,
    worker_group: WorkerGroup,
) -> Manifest:
    target, settings = target_of(prepared), pipeline.forest

    def grow(name: str, trees: _Trees) -> dict[str, Any]:
        started, first = time.monotonic(), trees.first_column
        train, valid = (rank_shard(parts, worker_group.rank, worker_group.size) for parts in (trees.train, trees.valid))
        job = ForestJob(
            name=f"{engine}_{name}",
            engine=engine,
            target=target,
            train=_binned_rows(train, trees.offset, target.n_outputs, first),
            valid=_binned_rows(valid, trees.offset, target.n_outputs, first),
            bin_counts=trees.bin_counts[first:],
            params=settings.params_of(engine),
            rounds=settings.rounds_of(engine),
            patience=settings.patience,
            seed=pipeline.seed,
            has_fields=bool(inputs_of(prepared).fields),
            one_hots=[group - first for group in schema_of(features).one_hot_groups],
            external=trees.external,
            checkpoint=scratch(folder, f"{name}.npz"),
        )
        forest, curve, offset_weight = fit_forest(job, worker_group)
        results = {"curves": curve} | ({} if offset_weight is None else {"offset_weights": offset_weight})
        if worker_group.rank == 0:
            placed = Forest.combine([(forest, 1.0, first)], len(trees.bin_counts), np.zeros(target.n_outputs))
            storage.write_arrays(f"{folder}/{name}.npz", placed.to_arrays())
        return results | {"rows": total_rows(trees.train), "growing_seconds": time.monotonic() - started}

    grown = {
        name: Checkpoint[Any](scratch(folder, name), worker_group).once(partial(grow, name, trees))
        for name, trees in sets.items()
    }
    return {key: {name: grown[name][key] for name in sets} for key in next(iter(grown.values()))}


def _within_memory(run: Run, engine: str, n_outputs: int, name: str, trees: _Trees) -> _Trees:
    """Parts are random samples of whole groups, so the first rows are one too."""
    settings, rows, bin_counts = run.pipeline.forest, total_rows(trees.train), trees.bin_counts[trees.first_column :]
    largest = max((part.rows for part in trees.train), default=0)
    size = ForestSize(settings, engine, rows, total_rows(trees.valid), largest, bin_counts, n_outputs)
    fit = size.fit(run.executor.memory_each(settings.workers))
    if fit.rows < rows:
        say(f"{engine}: the {name} trees train on a sample of {fit.rows:,} of {rows:,} rows, to fit forest.memory_gb.")
    if fit.external:
        say(f"{engine}: the {name} trees' rows don't fit in memory, so they stream from the workers' disks.")
    return trees._replace(train=first_parts(trees.train, fit.rows), external=fit.external)


def train_forest(run: Run, engine: str, prepared: Stage, features: Stage, featurised: Stage, embedded: Stage) -> Stage:
    pipeline, settings, tabular = run.pipeline, run.pipeline.forest, schema_of(features).bin_counts
    names = tree_sets(settings, engine, len(tabular))
    bin_counts, n_outputs = stack_bin_counts(tabular, scale_of(embedded).shape[1]), target_of(prepared).n_outputs
    hidden = hidden_columns(pipeline, inputs_of(features))
    both = {
        TABULAR: _Trees(parts_of(featurised, "fit", "held_out"), stopping_parts(featurised), "linear", 0, tabular),
        EMBEDDED: _Trees(parts_of(embedded, "train"), stopping_parts(embedded), "offset", hidden, bin_counts),
    }
    sets = {name: _within_memory(run, engine, n_outputs, name, both[name]) for name in names}

    def work(folder: str, progress: Progress) -> Manifest:
        train = partial(_train, pipeline, engine, prepared, features, sets, folder)
        workers, gpu = settings.workers, needs_gpu(settings, engine)
        if workers > 1 and trainer_of(engine).listens_everywhere and not gpu and not run.executor.on_cluster:
            say(f"{engine}: on one machine, its workers run as the threads of one process, which opens no port.")
            workers = 1
        available = {name: total_rows(both[name].train) for name in names}
        return run.worker_group(train, workers, progress, gpu=gpu) | {"available_rows": available}

    keyed = settings.model_dump(include={"patience", engine}) | {"rounds": settings.rounds_of(engine)}
    return run.stage(engine, [embedded, keyed, {name: total_rows(sets[name].train) for name in names}], work)


def rows_used(stage: Stage) -> dict[str, dict[str, int]]:
    """For each set of trees, the rows that it trained on, and those it would have with memory enough."""
    used, available = stage.manifest["rows"], stage.manifest["available_rows"]
    return {name: {"used": used[name], "available": available[name]} for name in used}


def forests_of(stage: Stage) -> dict[str, Forest]:
    """There are no tabular trees when there are no tabular columns."""
    return {
        name: Forest.from_arrays(storage.read_arrays(stage.url(f"{name}.npz"))) for name in stage.manifest["curves"]
    }
