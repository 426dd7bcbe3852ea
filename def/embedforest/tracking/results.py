"""A finished training in MLflow: the parent run's figures, tables and plots, and a child run for each model."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from embedforest import storage
from embedforest.errors import InputError
from embedforest.model.model import Model
from embedforest.redaction import redacted
from embedforest.reporting import plots, tables
from embedforest.runtime.progress import say
from embedforest.tracking import lineage
from embedforest.tracking.runs import PARENT_TAG, log_model, log_points, log_settings, log_table, points_of
from embedforest.tracking.tracker import Tracker

MAX_CHILD_CURVE_POINTS = 250


def log_training(tracker: Tracker, report: Mapping[str, Any], model: Model) -> dict[str, str]:
    """The run's id and the model's URI; or, if MLflow can't be reached, the `error`, since the training stands."""
    try:
        with tracker.finishing(report["curves"]):
            logged = log_results(tracker, report) | {"model_uri": log_model(model)}
    except (InputError, OSError) as error:
        say(f"{redacted(str(error))} The model is saved. To log it, run the same command again: no stage is redone.")
        return {"error": redacted(str(error))}
    say(f"MLflow: logged {logged['model_uri']} in {tracker.link}")
    return logged


def _figures(entry: Mapping[str, Any]) -> dict[str, Any]:
    low, high = entry["relative_loss_interval"]
    figures = {key: value for key, value in entry.items() if key != "segments"}
    return figures | {"relative_loss_low": low, "relative_loss_high": high}


def log_results(tracker: Tracker, report: Mapping[str, Any]) -> dict[str, str]:
    client, run_id, models = tracker.mlflow.MlflowClient(), tracker.run_id, report["models"]
    served, stages = models[report["served"]], tables.stage_rows(report)
    figures = {
        **{key: served[key] for key in ("loss", "relative_loss")},
        "one_row_us": served["latency"]["one_row_p50_us"],
        "rows": report["rows"],
        "seconds": report["seconds"],
        **{title: {row["stage"]: row[title] for row in stages} for title in ("driver_peak_mb", "worker_peak_mb")},
        **{name: _figures(entry) for name, entry in models.items()},
    }
    listed = {
        "models": tables.model_rows(report),
        "latency": tables.latency_rows(report),
        "loss_by_trees": report["loss_by_trees"],
        "stages": stages,
        "files": lineage.file_rows(tracker.files),
    }
    tracker.log_figures(figures, listed)
    tracker.tag({"served": report["served"]})
    for name, figure in plots.figures(report).items():
        client.log_figure(run_id, figure, f"plots/{name}.png")
    client.log_text(run_id, redacted(json.dumps(report, indent=1)), "report.json")
    if storage.exists(url := f"{tracker.out}/report.html"):
        with storage.reading(url) as page:
            client.log_text(run_id, page.read().decode(), "report.html")
    for name in models:
        _log_child(client, tracker, report, name)
    return {"run_id": run_id}


def _log_child(client: Any, tracker: Tracker, report: Mapping[str, Any], name: str) -> None:
    entry = report["models"][name]
    tags = {PARENT_TAG: tracker.run_id, "served": str(name == report["served"]).lower()}
    run_id = client.create_run(tracker.experiment_id, tags=tags, run_name=name).info.run_id
    log_settings(client, run_id, {"model": name})
    points = points_of(_figures(entry) | {"one_row_us": entry["latency"]["one_row_p50_us"]})
    for curve in entry["curves"]:
        losses = report["curves"][curve]
        steps = np.unique(np.linspace(0, len(losses) - 1, min(MAX_CHILD_CURVE_POINTS, len(losses))).round())
        points += [(f"curve.{curve}", losses[step], step) for step in steps.astype(int).tolist()]
    for trees, cut in {cut["trees"]: cut for cut in report["loss_by_trees"] if cut["model"] == name}.items():
        points += points_of({"by_trees": {key: value for key, value in cut.items() if key != "trees"}}, trees)
    log_points(client, run_id, points)
    segments = [{"segment": value} | figures for value, figures in entry.get("segments", {}).items()]
    log_table(client, run_id, segments, "tables/segments.json")
    log_table(client, run_id, entry.get("calibration", []), "tables/calibration.json")
    client.set_terminated(run_id)
