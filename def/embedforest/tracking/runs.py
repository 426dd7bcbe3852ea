"""What every kind of MLflow run needs: an experiment, metrics, tables, the model and a link."""

import json
import os
import re
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import numpy as np

from embedforest.errors import InputError
from embedforest.fingerprints import PACKAGE
from embedforest.model.model import Model
from embedforest.model.saved import save_model
from embedforest.redaction import redacted
from embedforest.reporting.tables import Row
from embedforest.tracking.registry import MODEL_ARTIFACT, asking_mlflow, quiet_mlflow

SCORING_PACKAGES = ("fsspec", "numba", "numpy", "pyarrow")
MAX_PARAMETER_LENGTH = 6_000
BENCHMARKS = "embedforest-benchmarks"  # an experiment
NOTE_TAG, PARENT_TAG = "mlflow.note.content", "mlflow.parentRunId"
Point = tuple[str, float, int]  # a metric's name, its value and its step


def flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def points_of(figures: Mapping[str, Any], step: int = 0) -> list[Point]:
    """The numbers in a tree of figures, under names that MLflow takes."""
    numbers = ((key, value) for key, value in flattened(figures) if isinstance(value, int | float))
    return [(re.sub(r"[^\w.\- ]|(?<=\.)\.", "_", key)[:250], value, step) for key, value in numbers]


def now_ms() -> int:
    return int(time.time() * 1_000)


def experiment_id(client: Any, name: str) -> str:
    """Without its kind, the dashboard would open a new experiment on the page for language models' traces."""
    found = client.get_experiment_by_name(name)
    kind = {"mlflow.experimentKind": "custom_model_development"}
    return str(found.experiment_id if found else client.create_experiment(name, tags=kind))


@contextmanager
def mlflow_run(experiment: str, name: str | None = None) -> Iterator[Any]:
    """MLflow, inside a new run. The run is nested if the caller already has one."""
    with asking_mlflow("log the run") as mlflow:
        number = experiment_id(mlflow.MlflowClient(), experiment)
        with mlflow.start_run(experiment_id=number, run_name=name, nested=mlflow.active_run() is not None):
            yield mlflow


def log_points(client: Any, run_id: str, points: Iterable[Point]) -> None:
    metric, now = quiet_mlflow().entities.Metric, now_ms()
    client.log_batch(run_id, [metric(key, value, now, step) for key, value, step in points])


def log_settings(client: Any, run_id: str, settings: Mapping[str, Any]) -> None:
    param = quiet_mlflow().entities.Param
    texts = {key: redacted(str(value))[:MAX_PARAMETER_LENGTH] for key, value in flattened(settings)}
    client.log_batch(run_id, params=[param(key, text) for key, text in texts.items()])


def log_table(client: Any, run_id: str, rows: Sequence[Row], file: str) -> None:
    titles = dict.fromkeys(title for row in rows for title in row)
    if titles:
        client.log_table(run_id, {title: [row.get(title) for row in rows] for title in titles}, file)


def server_url() -> str | None:
    """The tracking server's address without its credentials, or None for a database."""
    uri = quiet_mlflow().get_tracking_uri()
    return redacted(uri).rstrip("/") if uri.startswith(("http://", "https://")) else None


def log_model(model: Model) -> str:
    """The model carries this package's source, so its environment needs only the scoring dependencies."""
    mlflow = quiet_mlflow()
    types = mlflow.types.schema
    # MLflow would refuse an integer column with a null, or integers for a double; the model takes both.
    inputs = types.Schema([types.ColSpec(types.AnyType(), name) for name in model.columns])
    shape = (-1, len(model.classes)) if model.target.output_per_class else (-1,)
    outputs = types.Schema([types.TensorSpec(np.dtype(np.float64), shape)])
    # It warns about the lack of type hints and of an input example, which would put a user's row in the tracking store.
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(record=True, action="ignore"):
        save_model(model, f"{scratch}/{MODEL_ARTIFACT}")
        info = mlflow.pyfunc.log_model(
            name="model",
            python_model=str(PACKAGE / "tracking" / "mlflow_model.py"),
            artifacts={MODEL_ARTIFACT: f"{scratch}/{MODEL_ARTIFACT}"},
            code_paths=[str(PACKAGE)],
            signature=mlflow.models.ModelSignature(inputs, outputs),
            pip_requirements=[f"{package}=={version(package)}" for package in SCORING_PACKAGES],
        )
    return info.model_uri


def log_benchmark(settings: Mapping[str, Any], latencies: Sequence[Row]) -> None:
    with mlflow_run(BENCHMARKS) as mlflow:
        mlflow.log_params(settings)
        for row in latencies:
            mlflow.log_metrics(row, step=row["threads"])
        log_table(mlflow.MlflowClient(), mlflow.active_run().info.run_id, latencies, "latency.json")


def as_note(text: str) -> str:
    """A run's description is Markdown, where an indented block keeps file and column names as plain text."""
    return "".join(f"    {line}\n" for line in redacted(text)[:4_000].splitlines())


@contextmanager
def recording_refusals(experiment: str) -> Iterator[None]:
    """A retraining run that never trains would otherwise leave nothing on the dashboard."""
    try:
        yield
    except InputError as error:
        with mlflow_run(experiment, "retraining run refused") as mlflow:
            mlflow.set_tag(NOTE_TAG, as_note(str(error)))
            raise


def logged_report(run: str) -> dict[str, Any] | None:
    """The report of a training's run, or of the training that a model's run belongs to."""
    with asking_mlflow(f"find run {run}") as mlflow:
        client = mlflow.MlflowClient()
        found = client.get_run(run.removeprefix("runs:/").strip("/"))
        for run_id in filter(None, (found.info.run_id, found.data.tags.get(PARENT_TAG))):
            if "report.json" in (artifact.path for artifact in client.list_artifacts(run_id)):
                return json.loads(mlflow.artifacts.load_text(f"runs:/{run_id}/report.json"))
    return None


def shared_tracking_uri(same_machine: bool) -> str | None:
    """Where another process can log, without credentials. A local database serves only this machine."""
    store = quiet_mlflow().get_tracking_uri()
    if same_machine and store.startswith("sqlite:///"):
        return f"sqlite:///{os.path.abspath(store.removeprefix('sqlite:///'))}"
    return server_url()
