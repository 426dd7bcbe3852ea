"""The data files that a file name, folder or glob stands for, and the columns that their folders' names hold."""

import glob
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from embedforest import storage
from embedforest.errors import InputError


def list_files(source: str) -> list[str]:
    """In name order. Names starting with _ or . are markers and drafts, not data."""
    fs, path = storage.locate(source)
    if fs.exists(path):
        root, found = path, fs.find(path, detail=True)
    else:
        root, found = path[: next((at for at, c in enumerate(path) if glob.has_magic(c)), 0)].rpartition("/")[0], {}
        for match, info in fs.glob(path, detail=True).items():
            found |= fs.find(match, detail=True) if info["type"] == "directory" else {match: info}
    if any(name.startswith(f"{path}/_delta_log/") for name in found):
        raise InputError(
            f"{source} is a Delta table, whose folder may still hold replaced and deleted rows. Export it to Parquet."
        )
    names = sorted(name for name in _through_links(fs, found) if _is_data(name[len(root) :]))
    if not names:
        raise InputError(f"No files found at {source}. Give a Parquet, CSV or JSON Lines file, a folder or a glob.")
    return names if storage.is_local(source) else list(map(fs.unstrip_protocol, names))


def _through_links(fs: Any, found: dict[str, Any]) -> Iterator[str]:
    for name, info in found.items():
        if info.get("islink") and fs.isdir(name):
            yield from _through_links(fs, fs.find(name, detail=True))
        else:
            yield name


def _is_data(path: str) -> bool:
    hidden = any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in path.split("/"))
    return not hidden and not path.endswith(("/", "_$folder$", ".crc"))


def partition_values(url: str) -> dict[str, str | None]:
    """The columns in Hive's folder names, such as day=2024-01-31."""
    pairs = (part.split("=", 1) for part in url.split("/")[:-1] if "=" in part[1:])
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}
