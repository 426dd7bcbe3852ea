"""Stage 6: boost two sets of trees with one engine.

The `plain` trees read only the leak-free plain columns, so they train on every training row, starting from the linear
score. The `stack` trees read the whole stacking vector, so they train on rows that the embeddings never saw, starting
from the head. The served forest is a blend of the two.
"""

from functools import partial

import numpy as np

from embedforest import spec, storage
from embedforest.features.embedding import EMBEDDING_LEVELS
from embedforest.forests.boosting import CodePart, CodeRows, ForestJob, fit_forest
from embedforest.gang import Gang
from embedforest.reporting.progress import Report
from embedforest.stages.embed import scale_of
from embedforest.stages.fit_features import featuriser_of
from embedforest.stages.parts import MAX_STOPPING_ROWS, TRUTH, Part, matrix_of, parts_of, share, truth_of
from embedforest.stages.prepare import inputs_of, target_of
from embedforest.stages.run import Manifest, Run, Stage
from embedforest.trees import Forest

PLAIN, STACK = "plain", "stack"


def _read_codes(part: Part, first_column: int) -> np.ndarray:
    return np.ascontiguousarray(matrix_of(part.read(["codes"]), "codes", np.uint8)[:, first_column:])


def _code_rows(parts: list[Part], offset: str, n_outputs: int, first_column: int) -> CodeRows:
    tables = [part.read([*TRUTH, offset]) for part in parts]
    offsets = [np.empty((0, n_outputs), np.float32), *(matrix_of(table, offset, np.float32) for table in tables)]
    codes = [CodePart(part.rows, partial(_read_codes, part, first_column)) for part in parts]
    return CodeRows(codes, truth_of(*tables), np.concatenate(offsets))


def _train(pipeline: spec.Pipeline, engine: str, stages: tuple[Stage, ...], folder: str, gang: Gang) -> Manifest:
    prepared, features, featurised, embedded = stages
    target, settings, plain_levels = target_of(prepared), pipeline.forest, featuriser_of(features).levels
    levels = np.append(plain_levels, np.full(scale_of(embedded).shape[1], EMBEDDING_LEVELS))
    unstacked = len(inputs_of(prepared).number_names) * (pipeline.network.numbers == "embedded")
    plans = {
        PLAIN: (featurised, ("fit", "held_out"), "linear", 0, plain_levels),
        STACK: (embedded, ("train",), "offset", unstacked, levels),
    }
    curves = {}
    for name, (stage, kinds, offset, first, column_levels) in plans.items():
        if not len(column_levels):
            continue
        train = share(parts_of(stage, *kinds), gang.rank, gang.size)
        valid = share(parts_of(stage, "valid"), gang.rank, gang.size, MAX_STOPPING_ROWS)
        job = ForestJob(
            name=f"{engine}_{name}",
            engine=engine,
            target=target,
            train=_code_rows(train, offset, target.n_outputs, first),
            valid=_code_rows(valid, offset, target.n_outputs, first),
            levels=column_levels[first:],
            params=getattr(settings, engine),
            rounds=settings.rounds_of(engine),
            patience=settings.patience,
            seed=pipeline.seed,
            has_fields=bool(inputs_of(prepared).fields),
        )
        forest, curves[name] = fit_forest(job, gang)
        if gang.rank == 0:
            placed = Forest.combine([(forest, 1.0, first)], len(column_levels), np.zeros(target.n_outputs))
            storage.write_arrays(f"{folder}/{name}.npz", placed.to_arrays())
    return {"curves": curves}


def train_forest(run: Run, engine: str, prepared: Stage, features: Stage, featurised: Stage, embedded: Stage) -> Stage:
    settings = run.pipeline.forest

    def work(folder: str, report: Report) -> Manifest:
        train = partial(_train, run.pipeline, engine, (prepared, features, featurised, embedded), folder)
        return run.gang(train, settings.workers, report)

    keyed = settings.model_dump(include={"workers", "rounds", "patience", engine})
    return run.stage(engine, [embedded, keyed], work)


def forests_of(stage: Stage) -> dict[str, Forest]:
    """There are no plain trees when there are no plain columns."""
    return {
        name: Forest.from_arrays(storage.read_arrays(stage.url(f"{name}.npz"))) for name in stage.manifest["curves"]
    }
