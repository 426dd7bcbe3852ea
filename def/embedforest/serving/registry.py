"""Finding models in MLflow. Scoring imports this only for a `models:/` or `runs:/` location."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from embedforest.errors import InputError

MODEL_ARTIFACT = "model"


def quiet_mlflow() -> ModuleType:
    """MLflow, with its telemetry and online model catalogue off unless the user has set them."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    import mlflow

    return mlflow


@contextmanager
def _asking_for(uri: str) -> Iterator[ModuleType]:
    mlflow = quiet_mlflow()
    try:
        yield mlflow
    except mlflow.MlflowException as error:
        raise InputError(f"MLflow can't provide {uri}: {error.message}") from None


def download(uri: str, folder: str) -> str:
    """Fetch a logged model into `folder`, and return where its `model.json` is."""
    with _asking_for(uri) as mlflow:
        return os.path.join(mlflow.artifacts.download_artifacts(uri, dst_path=folder), "artifacts", MODEL_ARTIFACT)


def pinned(uri: str) -> tuple[str, str]:
    """The URI and number of the version that an alias points to now. Any other URI is already fixed."""
    name, at, alias = uri.removeprefix("models:/").rpartition("@")
    if not at:
        return uri, "fixed"
    with _asking_for(uri) as mlflow:
        version = str(mlflow.MlflowClient().get_model_version_by_alias(name, alias).version)
    return f"models:/{name}/{version}", version
