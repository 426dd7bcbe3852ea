"""The data files that a file name, folder or glob stands for, and the columns that their folders' names hold."""

import glob
import os
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fsspec.utils import glob_translate

from embedforest import storage
from embedforest.errors import InputError
from embedforest.tables.table_formats import refuse_tables


def _matches(fs: Any, path: str) -> tuple[str, dict[str, Any]]:
    """The part of the path that has no wildcard, and the files and folders that the whole path names."""
    if fs.exists(path):
        return path, {path: fs.info(path)}
    root = path[: next((at for at, c in enumerate(path) if glob.has_magic(c)), 0)].rpartition("/")[0]
    if "file" in fs.protocol and "**" not in path:  # fsspec's wildcards pass over links to folders
        return root, {name: fs.info(name) for name in glob.glob(path, include_hidden=True) if os.path.exists(name)}
    return root, fs.glob(path, detail=True)


def list_files(source: str) -> list[str]:
    """In name order. Names starting with _ or . are markers and drafts, not data."""
    fs, path = storage.locate(source)
    root, matches = _matches(fs, path)
    folders = [name for name, info in matches.items() if info["type"] == "directory"]
    found: dict[str, Any] = {}
    for name, info in matches.items():
        found |= fs.find(name, detail=True) if info["type"] == "directory" else {name: info}
    every = [name for name, is_folder in _through_links(fs, found) if not is_folder]
    names = sorted(name for name in every if _is_data(name[len(root) :]))
    refuse_tables(fs, source, names, folders, every)
    if not names:
        raise InputError(f"No files found at {source}. Give a Parquet, CSV or JSON Lines file, a folder or a glob.")
    return _once_each(names, root) if storage.is_local(source) else list(map(fs.unstrip_protocol, names))


def _through_links(fs: Any, found: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """Every name, and whether it is a link to a folder. A link back to a folder above it is not followed."""
    for name, info in found.items():
        is_folder = bool(info.get("islink")) and fs.isdir(name)
        yield name, is_folder
        if is_folder and not any(os.path.samefile(name, above) for above in Path(name).parents):
            yield from _through_links(fs, fs.find(name, detail=True))


def _once_each(names: list[str], root: str) -> list[str]:
    """Leaves out a link to a file that is listed itself, as with `latest` beside the day that it leads to."""
    real_root, targets = os.path.realpath(root), {name: os.path.realpath(name) for name in names}
    direct = {name: target for name, target in targets.items() if target == real_root + name[len(root) :]}
    listed = set(direct.values())
    return [name for name in names if name in direct or targets[name] not in listed]


def would_list(source: str, url: str) -> bool:
    """Whether a file written at `url` would be among those of `source`, under any of its names."""
    fs, path = storage.locate(source)
    if type(storage.locate(url)[0]) is not type(fs):
        return False
    root, matches = _matches(fs, path)
    entrances = [root, *matches]  # through which the source reaches other places
    if storage.is_local(source):
        entrances += [name for above in Path(path).parents if "**" not in path for name in glob.glob(str(above))]
        inside = {name: info for match in matches for name, info in fs.find(match, detail=True).items()}
        entrances += [name for name, is_folder in _through_links(fs, inside) if is_folder or os.path.islink(name)]
    pattern = re.compile(re.escape(path) if path in matches else glob_translate(path))
    folder, _, file = url.rpartition("/")
    places = {storage.canonical(url), f"{storage.canonical(folder or '/').rstrip('/')}/{file}"}
    for entrance in filter(None, entrances):
        target = storage.canonical(entrance if storage.is_local(source) else fs.unstrip_protocol(entrance))
        for name in (entrance + place[len(target) :] for place in places if f"{place}/".startswith(f"{target}/")):
            named = any(pattern.fullmatch(each) for each in accumulate(name.split("/"), "{}/{}".format))
            if named and _is_data(name[len(root) :]):
                return True
    return False


def _is_data(path: str) -> bool:
    hidden = any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in path.split("/"))
    return not hidden and not path.endswith(("/", "_$folder$", ".crc"))


def partition_values(url: str) -> dict[str, str | None]:
    """The columns in Hive's folder names, such as day=2024-01-31."""
    pairs = (part.split("=", 1) for part in url.split("/")[:-1] if "=" in part[1:])
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}
