"""Stage 6: boost two sets of trees with one engine.

The `plain` trees read only the leak-free plain columns, so they train on every training row, starting from the linear
score. The `stack` trees read the whole stacking vector, so they train on rows that the embeddings never saw, starting
from the head. The served forest is a blend of the two.
"""

import time
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from embedforest import spec, storage
from embedforest.forests.boosting import CodePart, CodeRows, ForestJob
from embedforest.forests.engines import PLAIN, STACK, grow_forest, listens_everywhere, tree_sets
from embedforest.gang import Gang
from embedforest.reporting.progress import Report, say
from embedforest.stages.budget import ForestSize
from embedforest.stages.embed import hidden_columns, scale_of, stack_levels
from embedforest.stages.fit_features import outline_of
from embedforest.stages.parts import (
    TRUTH,
    Part,
    matrix_of,
    parts_of,
    share,
    stopping_parts,
    total_rows,
    truth_of,
)
from embedforest.stages.prepare import inputs_of, target_of
from embedforest.stages.run import Manifest, Run, Stage, once, scratch
from embedforest.tasks.metrics import Truth
from embedforest.trees import Forest


def _read_codes(part: Part, first_column: int) -> np.ndarray:
    return np.ascontiguousarray(matrix_of(part.read(["codes"]), "codes", np.uint8)[:, first_column:])


def _code_rows(parts: list[Part], offset: str, n_outputs: int, first_column: int) -> CodeRows:
    rows = total_rows(parts)
    truth = Truth(*(np.empty(rows, column.dtype) for column in truth_of()))
    offsets, at = np.empty((rows, n_outputs), np.float32), 0
    for part in parts:
        table = part.read([*TRUTH, offset])
        for whole, some in zip(
            (*truth, offsets), (*truth_of(table), matrix_of(table, offset, np.float32)), strict=True
        ):
            whole[at : at + part.rows] = some
        at += part.rows
    return CodeRows([CodePart(part.rows, partial(_read_codes, part, first_column)) for part in parts], truth, offsets)


class _Trees(NamedTuple):
    """A set of trees, and the rows that it trains on."""

    train: list[Part]
    valid: list[Part]
    offset: str
    first_column: int
    levels: np.ndarray  # of all the columns, from 0
    external: bool = False


def _train(
    pipeline: spec.Pipeline,
    engine: str,
    prepared: Stage,
    features: Stage,
    sets: dict[str, _Trees],
    folder: str,
    gang: Gang,
) -> Manifest:
    target, settings = target_of(prepared), pipeline.forest

    def grow(name: str, trees: _Trees) -> dict[str, Any]:
        started, first = time.monotonic(), trees.first_column
        train, valid = (share(parts, gang.rank, gang.size) for parts in (trees.train, trees.valid))
        job = ForestJob(
            name=f"{engine}_{name}",
            engine=engine,
            target=target,
            train=_code_rows(train, trees.offset, target.n_outputs, first),
            valid=_code_rows(valid, trees.offset, target.n_outputs, first),
            levels=trees.levels[first:],
            params=getattr(settings, engine),
            rounds=settings.rounds_of(engine),
            patience=settings.patience,
            seed=pipeline.seed,
            has_fields=bool(inputs_of(prepared).fields),
            one_hots=[group - first for group in outline_of(features).one_hot_groups],
            external=trees.external,
            checkpoint=scratch(folder, f"{name}.npz"),
        )
        forest, results = grow_forest(settings, job, gang)
        if gang.rank == 0:
            placed = Forest.combine([(forest, 1.0, first)], len(trees.levels), np.zeros(target.n_outputs))
            storage.write_arrays(f"{folder}/{name}.npz", placed.to_arrays())
        return results | {"rows": total_rows(trees.train), "growing_seconds": time.monotonic() - started}

    grown = {name: once(gang, scratch(folder, name), partial(grow, name, trees)) for name, trees in sets.items()}
    return {key: {name: grown[name][key] for name in sets} for key in next(iter(grown.values()))}


def _within_memory(run: Run, engine: str, n_outputs: int, name: str, trees: _Trees) -> _Trees:
    """Parts are random samples of whole groups, so the first rows are one too."""
    settings, rows, levels = run.pipeline.forest, total_rows(trees.train), trees.levels[trees.first_column :]
    largest = max((part.rows for part in trees.train), default=0)
    size = ForestSize(settings, engine, rows, total_rows(trees.valid), largest, levels, n_outputs)
    fit = size.fit(run.executor.memory_each(settings.workers))
    if fit.rows < rows:
        say(f"{engine}: the {name} trees train on a sample of {fit.rows:,} of {rows:,} rows, to fit forest.memory_gb.")
    if fit.external:
        say(f"{engine}: the {name} trees' rows don't fit in memory, so they stream from the workers' disks.")
    return trees._replace(train=share(trees.train, 0, 1, fit.rows), external=fit.external)


def train_forest(run: Run, engine: str, prepared: Stage, features: Stage, featurised: Stage, embedded: Stage) -> Stage:
    pipeline, settings, plain = run.pipeline, run.pipeline.forest, outline_of(features).levels
    names = tree_sets(settings, engine, len(plain))
    levels, n_outputs = stack_levels(plain, scale_of(embedded).shape[1]), target_of(prepared).n_outputs
    hidden = hidden_columns(pipeline, inputs_of(features))
    both = {
        PLAIN: _Trees(parts_of(featurised, "fit", "held_out"), stopping_parts(featurised), "linear", 0, plain),
        STACK: _Trees(parts_of(embedded, "train"), stopping_parts(embedded), "offset", hidden, levels),
    }
    sets = {name: _within_memory(run, engine, n_outputs, name, both[name]) for name in names}

    def work(folder: str, report: Report) -> Manifest:
        train = partial(_train, pipeline, engine, prepared, features, sets, folder)
        workers, gpu = settings.workers, engine == "xgboost" and settings.xgboost_on_gpu
        if workers > 1 and listens_everywhere(engine) and not gpu and not run.executor.on_cluster:
            say(f"{engine}: on one machine, its workers run as the threads of one process, which opens no port.")
            workers = 1
        available = {name: total_rows(both[name].train) for name in names}
        return run.gang(train, workers, report, gpu=gpu) | {"available_rows": available}

    keyed = settings.model_dump(include={"patience", engine}) | {"rounds": settings.rounds_of(engine)}
    return run.stage(engine, [embedded, keyed, {name: total_rows(sets[name].train) for name in names}], work)


def rows_used(stage: Stage) -> dict[str, dict[str, int]]:
    """For each set of trees, the rows that it trained on, and those it would have with memory enough."""
    used, available = stage.manifest["rows"], stage.manifest["available_rows"]
    return {name: {"used": used[name], "available": available[name]} for name in used}


def forests_of(stage: Stage) -> dict[str, Forest]:
    """There are no plain trees when there are no plain columns."""
    return {
        name: Forest.from_arrays(storage.read_arrays(stage.url(f"{name}.npz"))) for name in stage.manifest["curves"]
    }
