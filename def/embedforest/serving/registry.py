"""Finding models in MLflow. Scoring imports this only for a `models:/` or `runs:/` location."""

import os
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


def download(uri: str, folder: str) -> str:
    """Fetch a logged model into `folder`, and return where its `model.json` is."""
    mlflow = quiet_mlflow()
    try:
        root = mlflow.artifacts.download_artifacts(uri, dst_path=folder)
    except mlflow.MlflowException as error:
        raise InputError(f"MLflow can't provide {uri}: {error.message}") from None
    return os.path.join(root, "artifacts", MODEL_ARTIFACT)
