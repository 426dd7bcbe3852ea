"""Loading a model from a folder or from MLflow, which is imported only for a `models:/` or `runs:/` location."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from embedforest import storage
from embedforest.errors import InputError
from embedforest.model.compatibility import ACCEPTED_TAG
from embedforest.model.model import Model
from embedforest.model.saved import load_model
from embedforest.redaction import redacted

MODEL_ARTIFACT = "model"
MLFLOW_SCHEMES = ("models:/", "runs:/")
DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # it would print the URI's password too
    # MLflow's own limits wait a quarter of an hour for a server that doesn't answer.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


def quiet_mlflow() -> ModuleType:
    """MLflow, with `DEFAULTS` for the variables that the user hasn't set."""
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
    import mlflow

    return mlflow


def cause_of(error: BaseException) -> str:
    """An MLflow failure in one line, without credentials."""
    inner: BaseException | None = error
    while inner := inner and inner.__context__:
        error = inner if isinstance(inner, OSError) else error  # a refused connection, under five wrappers
    lines = redacted(str(error)).strip().splitlines() or [type(error).__name__]
    return lines[0][:400].rstrip(".")


@contextmanager
def asking_mlflow(to: str) -> Iterator[ModuleType]:
    """MLflow, with the failures of its server, database or artifact store turned into one clear error."""
    mlflow = quiet_mlflow()
    try:
        yield mlflow
    except Exception as error:
        if not isinstance(error, mlflow.MlflowException) and not type(error).__module__.startswith(
            ("boto", "requests", "sqlalchemy")
        ):
            raise
        raise InputError(
            f"MLflow at {redacted(mlflow.get_tracking_uri())} can't {to}: {cause_of(error)}. Check MLFLOW_TRACKING_URI."
        ) from None


def download(uri: str, folder: str) -> str:
    """Fetch a logged model into `folder`, and return where its `model.json` is."""
    with asking_mlflow(f"provide {uri}") as mlflow:
        return os.path.join(mlflow.artifacts.download_artifacts(uri, dst_path=folder), "artifacts", MODEL_ARTIFACT)


def download_artifact(run_id: str, path: str, folder: str, what: str) -> str:
    with asking_mlflow(f"provide {what}") as mlflow:
        return str(mlflow.MlflowClient().download_artifacts(run_id, path, folder))


def load(location: str | os.PathLike[str], *, state: str | os.PathLike[str] | None = None) -> Model:
    """The model at a path, an `s3://` URL or an MLflow URI such as `models:/name@alias`.

    `state` is a folder or a `redis://` URL that keeps the events which a model with `features.history` observes.
    """
    if os.fspath(location).startswith(MLFLOW_SCHEMES):
        with tempfile.TemporaryDirectory() as scratch:
            model = load_model(download(os.fspath(location), scratch))
    else:
        model = load_model(storage.absolute(location))
    if state and model.history:
        model.live_history.keep_in(os.fspath(state))
    return model


class Pinned(NamedTuple):
    location: str
    version: str
    accepted: Sequence[str] = ()  # the columns whose changes the user has accepted


def accepted_columns(version: Any) -> list[str]:
    return list(json.loads(version.tags.get(ACCEPTED_TAG, "[]")))


def pinned(uri: str) -> Pinned:
    """The version that an alias points to now. Any other URI is already fixed."""
    name, at, alias = uri.removeprefix("models:/").rpartition("@")
    if not at:
        return Pinned(uri, "fixed")
    with asking_mlflow(f"provide {uri}") as mlflow:
        found = mlflow.MlflowClient().get_model_version_by_alias(name, alias)
    return Pinned(f"models:/{name}/{found.version}", str(found.version), accepted_columns(found))
