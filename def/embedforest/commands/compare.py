"""The paper's table 5: every model's loss in several runs, relative to Deep Crossing in the first."""

import os
from collections.abc import Sequence
from typing import Any

from embedforest import storage
from embedforest.datasets.digests import difference
from embedforest.datasets.stage_outputs import BASELINE
from embedforest.errors import InputError
from embedforest.reporting.tables import Row
from embedforest.tracking.runs import logged_report


def read_report(run: str | os.PathLike[str]) -> dict[str, Any]:
    """The report of an MLflow run (a training's, or one of its models'), or of a folder that `train` wrote."""
    name = os.fspath(run)
    if not name.startswith("runs:/") and storage.exists(url := f"{storage.absolute(name)}/report.json"):
        return storage.read_json(url)
    if report := logged_report(name):
        return report
    raise InputError(
        f"Run {name} has no report.json, so it is not a finished training. Give the id that train printed."
    )


def _difference(first: dict[str, Any], other: dict[str, Any]) -> str | None:
    if (first["task"], first["loss"]) != (other["task"], other["loss"]):
        return f"their tasks are {first['task']} and {other['task']}"
    if first["rows"]["test"] != other["rows"]["test"]:
        return f"they have {first['rows']['test']:,} and {other['rows']['test']:,} test rows"
    return difference(first["test_digests"], other["test_digests"])


def compare(runs: Sequence[str | os.PathLike[str]]) -> list[Row]:
    """A row for each model and a column for each run. The runs (ids or folders) must share their test rows."""
    names = list(dict.fromkeys(os.fspath(run) for run in runs))
    if isinstance(runs, str) or not names:
        raise InputError("Give a list of one or more MLflow run ids or run folders.")
    reports = list(map(read_report, names))
    for name, report in zip(names, reports, strict=True):
        if cause := _difference(reports[0], report):
            raise InputError(
                f"Runs {names[0]} and {name} don't share their test rows: {cause}. "
                "Their losses can't be compared. Train both with the same data.test."
            )
    if not (baseline := reports[0]["models"][BASELINE]["loss"]):
        raise InputError(f"{BASELINE} has a loss of 0 in run {names[0]}, so nothing can be relative to it.")
    rows: dict[str, Row] = {}
    labels = [os.path.basename(name.rstrip("/"))[:12] for name in names]
    for label, report in zip(labels if len(set(labels)) == len(names) else names, reports, strict=True):
        title = f"{report['rows']['train']:,} rows ({label})"
        for model, entry in report["models"].items():
            rows.setdefault(model, {"model": model})[title] = 100 * (entry["loss"] / baseline)
    return list(rows.values())
