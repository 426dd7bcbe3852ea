"""The whole training job, stage by stage."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from embedforest import storage
from embedforest.errors import InputError
from embedforest.features.column_kinds import choose_kinds, spread_sample
from embedforest.features.rows import Inputs
from embedforest.forests.boosting import engine_module
from embedforest.reporting.progress import progress, say
from embedforest.reporting.tables import print_report
from embedforest.reporting.tracking import log_training
from embedforest.serving.saved import save_model
from embedforest.spec import Pipeline, load_pipeline
from embedforest.stages.embed import embed
from embedforest.stages.evaluate import Trained, evaluate
from embedforest.stages.executor import open_executor
from embedforest.stages.featurise import featurise
from embedforest.stages.fit_features import fit_features
from embedforest.stages.forest import train_forest
from embedforest.stages.init import announce_kinds
from embedforest.stages.network import train_network
from embedforest.stages.prepare import prepare, target_of
from embedforest.stages.run import Run
from embedforest.tables.columns import is_list
from embedforest.tables.sources import SourceFile, check_columns, find_files, first_rows
from embedforest.tasks.metrics import LOSS_NAMES

LATENCY_ROWS = 2_048


def train(
    pipeline: str | os.PathLike[str] | Mapping[str, Any], out: str | os.PathLike[str], overrides: Iterable[str] = ()
) -> dict[str, Any]:
    """Train from a pipeline file or mapping, leave `out/model` and `out/report.json`, and return the report.

    `overrides` are settings such as "forest.workers=3". Stages that an earlier call finished in `out` are reused.
    """
    checked, files, inputs = check_pipeline(load_pipeline(pipeline, overrides))
    folder, network = storage.absolute(out), checked.network
    sample = first_rows(files["train"], inputs.columns, LATENCY_ROWS)
    with open_executor(max(network.workers, checked.forest.workers), network.workers * network.gpu) as executor:
        run = Run(checked, folder, executor)
        trained = _train_stages(run, inputs, files)
        started = time.monotonic()
        with progress("evaluate") as report_progress:
            model, results = evaluate(run, trained, sample, report_progress)
    report = {
        "name": checked.name,
        "task": checked.task,
        "classes": model.classes,
        "loss": LOSS_NAMES[checked.task],
        **{key: trained.prepared.manifest[key] for key in ("rows", "rows_without_label")},
        **results,
        "features": {**trained.prepared.manifest["inputs"], "counted": trained.features.manifest["counted"]},
        "seconds": run.seconds | {"evaluate": time.monotonic() - started},
        "curves": trained.network.manifest["curves"]
        | {
            f"{e}_{name}": curve
            for e, stage in trained.forests.items()
            for name, curve in stage.manifest["curves"].items()
        },
    }
    save_model(model, f"{folder}/model")
    storage.write_json(f"{folder}/report.json", report)
    print_report(report)
    say(f"Saved {folder}/model and {folder}/report.json")
    report["mlflow"] = log_training(checked.model_dump(mode="json"), report, model)
    storage.write_json(f"{folder}/report.json", report)
    return report


def _train_stages(run: Run, inputs: Inputs, files: dict[str, list[SourceFile]]) -> Trained:
    prepared = prepare(run, inputs, files)
    say("Rows: " + ", ".join(f"{count:,} {split}" for split, count in prepared.manifest["rows"].items()))
    if unlabelled := prepared.manifest["rows_without_label"]:
        say(f"Left out {unlabelled:,} rows without a label.")
    if run.pipeline.task == "binary" and not run.pipeline.data.impressions:
        say(f"Predictions are the probability that {run.pipeline.data.label} is {target_of(prepared).classes[1]}.")
    features = fit_features(run, prepared)
    featurised = featurise(run, prepared, features)
    network = train_network(run, prepared, features, featurised)
    embedded = embed(run, features, featurised, network)
    engines = dict.fromkeys(run.pipeline.forest.engine)
    forests: dict[str, Any] = {e: train_forest(run, e, prepared, features, featurised, embedded) for e in engines}
    return Trained(prepared, features, featurised, network, embedded, forests)


def check_pipeline(pipeline: Pipeline) -> tuple[Pipeline, dict[str, list[SourceFile]], Inputs]:
    """Everything that can be refused from settings and file footers alone, before any work starts."""
    data = pipeline.data
    files = {split: find_files(source) for split, source in data.sources.items()}
    every_file = [file for found in files.values() for file in found]
    for split in ("valid", "test"):
        if shared := {file.url for file in files["train"]} & {file.url for file in files.get(split, ())}:
            raise InputError(f"{min(shared)} is in both data.train and data.{split}. Held-out rows must not train.")
    check_columns(every_file, data.columns)
    if not pipeline.features.columns:
        roles = [name for name in data.columns if name not in (data.time, data.segment)]
        kinds = announce_kinds(choose_kinds(spread_sample(files["train"]), data.label, roles))
        settings = pipeline.model_dump()
        pipeline = load_pipeline(settings | {"features": settings["features"] | kinds})
    features = pipeline.features
    check_columns(every_file, features.columns)
    for engine in pipeline.forest.engine:
        if params := getattr(pipeline.forest, engine):
            engine_module(engine).check_params(params)
    if pipeline.network.gpu and pipeline.network.workers == 1 and "RAY_ADDRESS" not in os.environ:
        import torch

        if not torch.cuda.is_available():
            raise InputError("network.gpu is set, but torch finds no CUDA device here. Remove the setting.")
    lists = _list_columns(every_file, features.category)
    singles = [name for name in features.category if name not in lists]
    return pipeline, files, Inputs(features.text, lists, singles, features.numeric, features.timestamp)


def _list_columns(files: Sequence[SourceFile], names: list[str]) -> list[str]:
    filled = [file.schema for file in files if sum(file.group_rows)]
    return [name for name in names if any(is_list(schema.field(name).type) for schema in filled)]
