"""Removing a run's intermediate data."""

import os
import re

from embedforest import storage
from embedforest.errors import InputError
from embedforest.outputs import has_keys
from embedforest.runtime.lock import locked
from embedforest.runtime.stage import UNFINISHED, scratch

_STAGE_FOLDER = re.compile(r"[\w-]+-[0-9a-f]{16}")
# Release 0.1.0 didn't mark an unfinished stage, which is known by its name and its scratch folder.
_UNMARKED = re.compile(r"(prepare|featurise|network|embed|lightgbm|xgboost|random|refine_\w+|segments)-\w+")
# What a stage writes, and the drafts that a killed one leaves.
_STAGE_FILE = re.compile(r"scratch/.+|manifest\.json|[\w-]+\.npz|\w+-\d{5,}\.parquet|\..+\.[0-9a-f]{32}")


def _is_stage(folder: str) -> bool:
    name = os.path.basename(folder)
    if not _STAGE_FOLDER.fullmatch(name) or os.path.islink(folder):
        return False
    return (
        has_keys(f"{folder}/manifest.json", "id", "seconds", "peak_bytes")
        or storage.exists(scratch(folder, UNFINISHED))
        or (bool(_UNMARKED.fullmatch(name)) and storage.exists(scratch(folder, "")))
    )


def _remove_stage(folder: str) -> int:
    """The stage is unfinished from the first step to the last, so an interrupted removal can be run again."""
    sizes = {name: size for name, size in storage.sizes(folder).items() if _STAGE_FILE.fullmatch(name)}
    storage.write_json(scratch(folder, UNFINISHED), {})
    storage.remove(f"{folder}/manifest.json")
    storage.remove_files([f"{folder}/{name}" for name in sizes if name != "manifest.json" and "/" not in name])
    storage.remove(scratch(folder, ""))
    if storage.is_local(folder) and not os.listdir(folder):
        os.rmdir(folder)
    return sum(sizes.values())


def clean(out: str) -> int:
    """Remove the stages' files and nothing else, unless a run is using them. Returns the bytes freed."""
    if not storage.exists(f"{out}/work") and not storage.exists(f"{out}/report.json"):
        raise InputError(f"{out} is not a run's folder: it has no work/ or report.json.")
    with locked(out):
        folders = [f"{out}/work/{name}" for name in storage.names_in(f"{out}/work")]
        return sum(map(_remove_stage, filter(_is_stage, folders)))
