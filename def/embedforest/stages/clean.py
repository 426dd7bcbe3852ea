"""Removing a run's intermediate data."""

import re

from embedforest import storage
from embedforest.errors import InputError
from embedforest.stages.lock import locked

_STAGE_FOLDER = re.compile(r".*/[\w-]+-[0-9a-f]{16}")


def clean(out: str) -> int:
    """Remove every stage's folder and nothing else, unless a run is using them. Returns the bytes freed."""
    if not storage.exists(f"{out}/work") and not storage.exists(f"{out}/report.json"):
        raise InputError(f"{out} is not a run's folder: it has no work/ or report.json.")
    fs, path = storage.locate(f"{out}/work")
    freed = 0
    with locked(out):
        for folder in filter(_STAGE_FOLDER.fullmatch, fs.ls(path, detail=False) if fs.exists(path) else []):
            freed += fs.du(folder)
            if fs.exists(f"{folder}/manifest.json"):  # first, so that a stage is never half there and finished
                fs.rm_file(f"{folder}/manifest.json")
            if fs.exists(folder):
                fs.rm(folder, recursive=True)
    return freed
