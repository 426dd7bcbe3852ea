"""Which data and which code made a model."""

import json
import os
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from embedforest.fingerprints import PACKAGE, code_version, digest
from embedforest.redaction import redacted
from embedforest.reporting.tables import Row
from embedforest.tables.sources import SourceFile
from embedforest.tracking.registry import quiet_mlflow

LIBRARIES = ("lightgbm", "numba", "numpy", "pyarrow", "ray", "torch", "xgboost")
COMMIT_VARIABLE = "EMBEDFOREST_COMMIT"  # for a copy of the package that has left its checkout
Files = Mapping[str, Sequence[SourceFile]]  # by split


def files_digest(files: Sequence[SourceFile]) -> str:
    return digest([(file.url, file.version) for file in files])


def file_rows(files: Files) -> list[Row]:
    return [
        {"split": split, "file": redacted(file.url), "version": file.version, "rows": file.rows, "bytes": file.size}
        for split, found in files.items()
        for file in found
    ]


def datasets(sources: Mapping[str, str], files: Files) -> list[Any]:
    """One MLflow data set for each split that has files."""
    entities, inputs = quiet_mlflow().entities, []
    for split, found in files.items():
        source = redacted(sources[split])
        dataset = entities.Dataset(
            name=os.path.basename(source)[:200] + (f" ({split})" if len(files) > 1 else ""),
            digest=files_digest(found),
            source_type=source.partition("://")[0] if "://" in source else "local",
            source=json.dumps({"uri": source}),
            profile=json.dumps({"num_rows": sum(file.rows for file in found), "num_files": len(found)}),
        )
        inputs.append(entities.DatasetInput(dataset, [entities.InputTag("mlflow.data.context", split)]))
    return inputs


def commit() -> str | None:
    """An installed package may lie inside some other project's checkout, whose commit says nothing about it."""
    if PACKAGE.parent.name != "def":
        return os.environ.get(COMMIT_VARIABLE)
    quiet_mlflow()
    from mlflow.utils.git_utils import get_git_commit

    return get_git_commit(str(PACKAGE))


def code_tags() -> dict[str, str]:
    libraries = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    tags = {
        "mlflow.source.name": "embedforest",
        "mlflow.source.git.commit": commit(),
        "code.version": code_version(),
        "code.libraries": ", ".join(f"{name} {number}" for name, number in libraries.items()),
    }
    return {name: value for name, value in tags.items() if value}
