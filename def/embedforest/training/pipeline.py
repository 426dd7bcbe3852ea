"""The whole training job, stage by stage."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from embedforest import storage
from embedforest.commands.inspect import save_inspected
from embedforest.errors import RunError
from embedforest.features.rows import Inputs
from embedforest.forests.engines import needs_gpu
from embedforest.model.model import Model
from embedforest.reporting.tables import print_report
from embedforest.runtime.executor import open_executor
from embedforest.runtime.lock import locked
from embedforest.runtime.progress import say
from embedforest.runtime.run import Run, Stage, forget_arrays
from embedforest.sizing.size_estimate import guessed_size_estimate, known_size_estimate, require_room
from embedforest.spec import Pipeline, load_pipeline
from embedforest.stages.embed import embed
from embedforest.stages.evaluate import Trained, evaluate
from embedforest.stages.featurise import featurise
from embedforest.stages.fit_features import fit_features
from embedforest.stages.forest import rows_used, train_forest
from embedforest.stages.network import train_network
from embedforest.stages.prepare import inputs_of, prepare, target_of
from embedforest.stages.refine import refine_forests
from embedforest.stages.segments import train_segments
from embedforest.tables.sources import first_rows
from embedforest.tasks.registry import TASKS
from embedforest.tracking.results import log_training
from embedforest.tracking.tracker import tracked
from embedforest.training.checks import Files, check_pipeline
from embedforest.training.outputs import check_run_folder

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
            yield Run(pipeline, out, executor, lock)
    except KeyboardInterrupt:
        say(f"Interrupted. {RESUME}")
        raise
    except Exception as error:
        if not isinstance(error, RunError) and not storage.is_failure(error):
            raise
        raise RunError(f"The run in {out} stopped: {str(error).rstrip('.')}. {RESUME}") from None
    finally:
        forget_arrays()


def conclude(run: Run, trained: Trained, files: Files) -> tuple[Model, dict[str, Any]]:
    """Choose the served model, and save it and its report in the run's folder."""
    sample = first_rows(files["train"], inputs_of(trained.prepared).columns, LATENCY_ROWS)
    model, results = run.step("evaluate", partial(evaluate, run, trained, sample))
    report = _report(run, trained, model.classes, results)
    model = run.step("save", lambda _: save_inspected(run.out, model, trained.prepared, report, sample))
    storage.write_json(f"{run.out}/report.json", report)
    print_report(report)
    return model, report


def _report(run: Run, trained: Trained, classes: list[str], results: dict[str, Any]) -> dict[str, Any]:
    checked = run.pipeline
    return {
        "name": checked.name,
        "task": checked.task,
        "classes": classes,
        "loss": TASKS[checked.task].loss_name,
        **{key: trained.prepared.manifest[key] for key in ("rows", "rows_without_label", "test_digests")},
        "repeated_rows": trained.prepared.manifest["repeated_rows"],
        "forest_rows": {engine: rows_used(stage) for engine, stage in trained.forests.items()},
        **results,
        "features": {**trained.prepared.manifest["inputs"], "counted": trained.features.manifest["counted"]},
        "seconds": dict(run.seconds),
        "peak_bytes": dict(run.peak_bytes),
        "curves": trained.network.manifest["curves"]
        | {
            f"{e}_{name}": curve
            for e, stage in trained.forests.items()
            for name, curve in stage.manifest["curves"].items()
        }
        | {f"refine_{engine}": stage.manifest["curve"] for engine, stage in trained.refined.items()},
    }


def begin(run: Run, inputs: Inputs, files: Files) -> Stage:
    """The prepared rows."""
    require_room(run, guessed_size_estimate(run.pipeline, inputs, files, most=False))
    prepared = prepare(run, inputs, files)
    say("Rows: " + ", ".join(f"{count:,} {split}" for split, count in prepared.manifest["rows"].items()))
    if unlabelled := prepared.manifest["rows_without_label"]:
        say(f"Left out {unlabelled:,} rows without a label.")
    if repeated := prepared.manifest["repeated_rows"]:
        say(f"{repeated:,} rows are copies of other rows. Copies stay in one split and one fold.")
    if target_of(prepared).has_positive_class and not run.pipeline.data.impressions:
        say(f"Predictions are the probability that {run.pipeline.data.label} is {target_of(prepared).classes[1]}.")
    return prepared


def up_to_network(run: Run, prepared: Stage) -> tuple[Stage, Stage, Stage]:
    features = fit_features(run, prepared)
    require_room(run, known_size_estimate(run.pipeline, prepared, features))
    featurised = featurise(run, prepared, features)
    return features, featurised, train_network(run, prepared, features, featurised)


def train_stages(
    run: Run, prepared: Stage, first_stages: Callable[[Run, Stage], tuple[Stage, Stage, Stage]] = up_to_network
) -> Trained:
    features, featurised, network = first_stages(run, prepared)
    embedded = embed(run, features, featurised, network)
    engines = dict.fromkeys(run.pipeline.forest.engine)
    forests: dict[str, Any] = {e: train_forest(run, e, prepared, features, featurised, embedded) for e in engines}
    trained = Trained(prepared, features, featurised, network, embedded, forests)
    trained = replace(trained, refined=refine_forests(run, trained))
    return replace(trained, segments=train_segments(run, trained))
