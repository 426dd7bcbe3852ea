"""What a submitted job takes to the cluster: one zip of this package, the resolved pipeline and a list of checks."""

import glob
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

import yaml

from embedforest.fingerprints import PACKAGE
from embedforest.jit import folder_digest
from embedforest.jobs.job import JOB_FILE, PIPELINE_FILE
from embedforest.spec import Pipeline
from embedforest.tracking.lineage import COMMIT_VARIABLE, commit
from embedforest.tracking.runs import shared_tracking_uri


def _package_files() -> Iterator[Path]:
    """The compiled kernels of today's source go too. A node with the same processor and Numba needn't compile."""
    for path in sorted(PACKAGE.rglob("*")):
        if "__pycache__" not in path.parts[len(PACKAGE.parts) :]:
            yield from [path] * path.is_file()
        elif path.suffix in (".nbi", ".nbc") and f"_{folder_digest(path.parent.parent)}-" in path.name:
            yield path


def _existing_folder(path: str) -> str:
    """A glob names nothing by itself, and `--out` may not have been made yet."""
    while glob.has_magic(path) or not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def _defaults(same_machine: bool) -> dict[str, str]:
    """Variables for a job whose cluster doesn't set them. Anyone who can use the cluster can read them."""
    found = {"MLFLOW_TRACKING_URI": shared_tracking_uri(same_machine), COMMIT_VARIABLE: commit()}
    return {name: value for name, value in found.items() if value}


def pack(archive: str, pipeline: Pipeline, local_paths: Mapping[str, str], same_machine: bool) -> None:
    installed = metadata.metadata("embedforest")
    job = {
        "python": installed["Requires-Python"],
        "requirements": [line for line in installed.get_all("Requires-Dist", []) if "extra ==" not in line],
        "local_folders": {setting: _existing_folder(path) for setting, path in local_paths.items()},
        "defaults": _defaults(same_machine),
    }
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as packed:
        for path in _package_files():
            packed.write(path, path.relative_to(PACKAGE.parent))
        packed.writestr(JOB_FILE, json.dumps(job))
        packed.writestr(PIPELINE_FILE, yaml.safe_dump(pipeline.model_dump(mode="json", exclude_unset=True)))
