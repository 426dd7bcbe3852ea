"""One MLflow run for each training. Only the driver talks to MLflow."""

import os
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from embedforest.errors import InputError
from embedforest.reporting.progress import say
from embedforest.reporting.tables import Row, model_rows
from embedforest.serving.model import Model
from embedforest.serving.registry import MODEL_ARTIFACT, quiet_mlflow
from embedforest.serving.saved import save_model

SCORING_PACKAGES = ("fsspec", "numba", "numpy", "pyarrow")
MAX_CURVE_POINTS = 250
PACKAGE = Path(__file__).parent.parent


def flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@contextmanager
def mlflow_run(experiment: str, name: str | None = None) -> Iterator[Any]:
    """MLflow, inside a new run. The run is nested if the caller already has one."""
    mlflow = quiet_mlflow()
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    try:
        client = mlflow.MlflowClient()
        found = client.get_experiment_by_name(experiment)
        number = found.experiment_id if found else client.create_experiment(experiment)
        with mlflow.start_run(experiment_id=number, run_name=name, nested=mlflow.active_run() is not None):
            yield mlflow
    except mlflow.MlflowException as error:
        raise InputError(f"MLflow failed: {error.message.rstrip('.')}. Check MLFLOW_TRACKING_URI.") from None


def log_table(mlflow: Any, rows: Sequence[Row], file: str) -> None:
    mlflow.log_table({title: [row.get(title) for row in rows] for title in rows[0]}, file)


def log_training(settings: Mapping[str, Any], report: Mapping[str, Any], model: Model) -> dict[str, str]:
    """Parameters, metrics, learning curves, tables and the served model. Returns the run's id and the model's URI."""
    with mlflow_run(settings["name"]) as mlflow:
        run_id, now = mlflow.active_run().info.run_id, int(time.time() * 1_000)
        mlflow.log_params({key: str(value)[:6_000] for key, value in flattened(settings)})
        mlflow.set_tag("served", report["served"])
        figures = {"rows": report["rows"], "seconds": report["seconds"]} | {
            name: {key: value for key, value in entry.items() if key != "segments"}
            for name, entry in report["models"].items()
        }
        points = [(key, value, 0) for key, value in flattened(figures) if isinstance(value, int | float)]
        for name, curve in report["curves"].items():
            steps = np.unique(np.linspace(0, len(curve) - 1, MAX_CURVE_POINTS).astype(int)).tolist()
            points += [(f"curve.{name}", curve[step], step) for step in steps]
        metrics = [mlflow.entities.Metric(key, value, now, step) for key, value, step in points]
        mlflow.MlflowClient().log_batch(run_id, metrics)
        log_table(mlflow, model_rows(report), "models.json")
        log_table(mlflow, report["loss_by_trees"], "loss_by_trees.json")
        mlflow.log_dict(dict(report), "report.json")
        logged = {"run_id": run_id, "model_uri": log_model(mlflow, model)}
    say(f"MLflow: experiment {settings['name']!r}, run {run_id}, model {logged['model_uri']}")
    return logged


def log_model(mlflow: Any, model: Model) -> str:
    """The model carries this package's source, so its environment needs only the scoring dependencies."""
    types = mlflow.types.schema
    # MLflow would refuse an integer column with a null, or integers for a double; the model takes both.
    inputs = types.Schema([types.ColSpec(types.AnyType(), name) for name in model.columns])
    shape = (-1, len(model.classes)) if model.target.task == "multiclass" else (-1,)
    outputs = types.Schema([types.TensorSpec(np.dtype(np.float64), shape)])
    # It warns about the lack of type hints and of an input example, which would put a user's row in the tracking store.
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(record=True, action="ignore"):
        save_model(model, f"{scratch}/{MODEL_ARTIFACT}")
        info = mlflow.pyfunc.log_model(
            name="model",
            python_model=str(PACKAGE / "reporting" / "mlflow_model.py"),
            artifacts={MODEL_ARTIFACT: f"{scratch}/{MODEL_ARTIFACT}"},
            code_paths=[str(PACKAGE)],
            signature=mlflow.models.ModelSignature(inputs, outputs),
            pip_requirements=[f"{package}=={version(package)}" for package in SCORING_PACKAGES],
        )
    return info.model_uri
