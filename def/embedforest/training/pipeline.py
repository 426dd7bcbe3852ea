"""The whole training job, stage by stage."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import pyarrow as pa

from embedforest import storage
from embedforest.datasets.stage_outputs import (
    FACTORS,
    Featurised,
    FittedFeatures,
    Networks,
    Prepared,
)
from embedforest.errors import RunError
from embedforest.features.rows import Inputs
from embedforest.forests.engines import needs_gpu
from embedforest.model.model import Model
from embedforest.outputs import check_run_folder
from embedforest.reporting.tables import print_report
from embedforest.runtime.lock import locked
from embedforest.runtime.progress import say
from embedforest.runtime.run import Run, open_executor, read_arrays_once
from embedforest.selection.trained import Trained
from embedforest.sizing.size_estimate import guessed_size_estimate, known_size_estimate, require_room
from embedforest.spec import Pipeline, load_pipeline
from embedforest.stages.embed import embed
from embedforest.stages.evaluate import evaluate
from embedforest.stages.factors import fit_factors, fit_placement
from embedforest.stages.featurise import featurise
from embedforest.stages.fit_features import fit_features
from embedforest.stages.forest import train_forest
from embedforest.stages.network import train_network
from embedforest.stages.prepare import prepare
from embedforest.stages.refine import refine_forests
from embedforest.stages.segments import train_segments
from embedforest.stages.set_aside import set_aside
from embedforest.tables.sampling import spread_sample
from embedforest.tables.sources import SourceFile, first_rows
from embedforest.tracking.results import log_training
from embedforest.tracking.tracker import tracked
from embedforest.training.checks import Files, check_pipeline
from embedforest.training.node_checks import check_nodes
from embedforest.training.saving import save_inspected

FirstStages = tuple[FittedFeatures, Featurised, Networks]
LATENCY_ROWS = 2_048
RESUME = "Finished work is kept: run the same command again to resume."


def train(
    pipeline: str | os.PathLike[str] | Mapping[str, Any], out: str | os.PathLike[str], overrides: Iterable[str] = ()
) -> dict[str, Any]:
    """Train from a pipeline file or mapping, leave `out/model` and `out/report.json`, and return the report.

    `overrides` are settings such as "forest.workers=3". Stages that an earlier call finished in `out` are reused.
    """
    checked, files, inputs = check_pipeline(load_pipeline(pipeline, overrides))
    folder = storage.absolute(out)
    with open_run(checked, folder) as run, tracked(checked, folder, files, os.path.basename(folder)) as tracker:
        run.on_point = tracker.point
        trained = train_stages(run, begin(run, inputs, files))
        model, report = conclude(run, trained, files)
        say(f"Saved {folder}/model, {folder}/report.json and {folder}/report.html")
        report["mlflow"] = log_training(tracker, report, model)
        storage.write_json(f"{folder}/report.json", report)
    return report


@contextmanager
def open_run(pipeline: Pipeline, out: str) -> Iterator[Run]:
    """Lock `out` and get the workers. Failures that aren't the input's fault become a RunError."""
    network, forest = pipeline.network, pipeline.forest
    forest_gpus = forest.workers if any(needs_gpu(forest, engine) for engine in forest.engine) else 0
    gpus = max(network.workers if network.gpu else 0, forest_gpus)
    try:
        check_run_folder(out, pipeline.data.sources)
        with locked(out) as lock, open_executor(pipeline.workers, gpus) as executor:
            check_nodes(executor, out, gpus)
            yield Run(pipeline, out, executor, lock)
    except KeyboardInterrupt:
        say(f"Interrupted. {RESUME}")
        raise
    except Exception as error:
        if not isinstance(error, RunError) and not storage.is_failure(error):
            raise
        raise RunError(f"The run in {out} stopped: {str(error).rstrip('.')}. {RESUME}") from None
    finally:
        read_arrays_once.cache_clear()


def _raw_sample(files: list[SourceFile], inputs: Inputs) -> pa.Table:
    if inputs.history:  # the log's first rows have none
        return spread_sample(files, inputs.columns, typed=False)[-LATENCY_ROWS:]
    return first_rows(files, inputs.columns, LATENCY_ROWS)


def conclude(run: Run, trained: Trained, files: Files) -> tuple[Model, dict[str, Any]]:
    """Choose the served model, and save it and its report in the run's folder."""
    sample = _raw_sample(files["train"], trained.prepared.inputs)
    model, results = run.step("evaluate", partial(evaluate, run, trained, sample))
    report = _report(run, trained, results)
    model = run.step("save", lambda _: save_inspected(run.out, model, trained.prepared, report, sample))
    storage.write_json(f"{run.out}/report.json", report)
    print_report(report)
    return model, report


def _report(run: Run, trained: Trained, results: dict[str, Any]) -> dict[str, Any]:
    prepared, curves = trained.prepared, dict(trained.network.curves)
    for engine, forests in trained.forests.items():
        curves |= {f"{engine}_{name}": trees.curve for name, trees in forests.sets.items()}
    if trained.factors:
        curves[FACTORS] = trained.factors.curve
    return {
        "name": run.pipeline.name,
        "task": prepared.target.task,
        "classes": prepared.target.classes,
        "loss": prepared.target.loss_name,
        "rows": prepared.rows,
        "rows_without_label": prepared.rows_without_label,
        "test_digests": prepared.test_digests,
        "repeated_rows": prepared.repeated_rows,
        "history": prepared.history,
        "forest_rows": {engine: run.rows_used[engine] for engine in trained.forests},
        "rows_used": dict(run.rows_used),
        **results,
        "features": {
            **asdict(prepared.inputs),
            "counted": trained.features.counted,
            "factorised": trained.factors.pairs if trained.factors else [],
            "training_only": prepared.set_aside,
        },
        "seconds": dict(run.seconds),
        "peak_bytes": dict(run.peak_bytes),
        "curves": curves | {f"refine_{engine}": refined.curve for engine, refined in trained.refined.items()},
    }


def begin(run: Run, inputs: Inputs, files: Files) -> Prepared:
    """The prepared rows."""
    require_room(run, guessed_size_estimate(run.pipeline, inputs, files, most=False))
    prepared = set_aside(run, prepare(run, inputs, files))
    say("Rows: " + ", ".join(f"{count:,} {split}" for split, count in prepared.rows.items()))
    if unlabelled := prepared.rows_without_label:
        say(f"Left out {unlabelled:,} rows whose label is missing or not yet final.")
    if repeated := prepared.repeated_rows:
        say(f"{repeated:,} rows are copies of other rows. Copies stay in one split and one fold.")
    if prepared.target.has_positive_class and not run.pipeline.data.impressions:
        say(f"Predictions are the probability that {run.pipeline.data.label} is {prepared.target.classes[1]}.")
    return prepared


def up_to_network(run: Run, prepared: Prepared) -> FirstStages:
    features = fit_features(run, prepared)
    require_room(run, known_size_estimate(run.pipeline, prepared, features))
    featurised = featurise(run, prepared, features)
    return features, featurised, train_network(run, prepared, features, featurised)


def train_stages(
    run: Run, prepared: Prepared, first_stages: Callable[[Run, Prepared], FirstStages] = up_to_network
) -> Trained:
    features, featurised, network = first_stages(run, prepared)
    embedded = embed(run, features, featurised, network)
    engines = dict.fromkeys(run.pipeline.forest.engine)
    forests = {e: train_forest(run, e, prepared, features, featurised, embedded) for e in engines}
    trained = Trained(prepared, features, featurised, network, embedded, forests)
    trained = replace(trained, refined=refine_forests(run, trained))
    segments = train_segments(run, trained)
    factors, placement = (fit(run, prepared, features, featurised) for fit in (fit_factors, fit_placement))
    return replace(trained, segments=segments, factors=factors, placement=placement)
