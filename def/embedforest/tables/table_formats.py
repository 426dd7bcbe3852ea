"""Recognising Delta, Iceberg and Hudi tables, whose folders keep replaced and deleted rows beside the live ones."""

import os
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from embedforest.errors import InputError

# By format: the folder that a table keeps its history in, and the name of a file there.
_HISTORIES = {
    "a Delta": ("_delta_log", ".+"),
    "an Iceberg": ("metadata", r"(v\d+|\d+-[^/]+)(\.gz)?\.metadata\.json(\.gz)?"),
    "a Hudi": (".hoodie", ".+"),
}
_HISTORY_FILES = {kind: re.compile(f"(.*)/{re.escape(folder)}/{name}") for kind, (folder, name) in _HISTORIES.items()}


def _folders_above(paths: Collection[str]) -> set[str]:
    folders = set[str]()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders


def _history_files(fs: Any, folder: str) -> list[str]:
    """Credentials often reach only one prefix of a bucket, so a folder that can't be listed counts as no table."""
    found = []
    for history, _ in _HISTORIES.values():
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            found += fs.ls(f"{folder}/{history}", detail=False)
    return found


def _tables(files: Collection[str]) -> Iterator[tuple[str, str]]:
    for kind, pattern in _HISTORY_FILES.items():
        for match in filter(None, map(pattern.fullmatch, files)):
            yield kind, match[1]


def refuse_tables(
    fs: Any, source: str, data: Collection[str], searched: Collection[str], found: Collection[str]
) -> None:
    """Refuse `data` files that lie in a table. `found` has every file under the `searched` folders, hidden ones too."""
    folders, searched = _folders_above(data), set(searched)
    unseen = [folder for folder in folders if searched.isdisjoint([folder, *_folders_above([folder])])]
    if "file" in fs.protocol:  # a link may lead into a table
        behind_links = _folders_above([os.path.realpath(path) for path in data]) - folders
        folders, unseen = folders | behind_links, [*unseen, *behind_links]
    with ThreadPoolExecutor(1 if "file" in fs.protocol else 32) as pool:
        histories = [file for files in pool.map(partial(_history_files, fs), unseen) for file in files]
    for kind, table in _tables([*histories, *found]):
        if table in folders:
            raise InputError(
                f"{source} reads files of {kind} table, {table}, whose folder may still hold replaced and deleted "
                "rows. Export its live rows to Parquet in another folder, and give that."
            )
