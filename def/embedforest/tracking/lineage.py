"""Which data and which code made a model."""

import hashlib
import json
import os
import platform
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from embedforest import __version__
from embedforest.redaction import redacted
from embedforest.reporting.tables import Row
from embedforest.tables.sources import SourceFile
from embedforest.tracking.registry import quiet_mlflow

PACKAGE = Path(__file__).parent.parent
LIBRARIES = ("lightgbm", "numba", "numpy", "pyarrow", "ray", "torch", "xgboost")
COMMIT_VARIABLE = "EMBEDFOREST_COMMIT"  # for a copy of the package that has left its checkout
Files = Mapping[str, Sequence[SourceFile]]  # by split


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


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


@cache
def code_version() -> str:
    """The digest covers every source file, so it also tells uncommitted edits apart."""
    sources = {path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
    return f"{__version__}+{digest(sources)[:8]}"


def code_tags() -> dict[str, str]:
    libraries = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    tags = {
        "mlflow.source.name": "embedforest",
        "mlflow.source.git.commit": commit(),
        "code.version": code_version(),
        "code.libraries": ", ".join(f"{name} {number}" for name, number in libraries.items()),
    }
    return {name: value for name, value in tags.items() if value}
