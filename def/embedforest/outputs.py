"""Checking that what a command would replace is its own earlier output, and never a user's file.

Files are known by their content, so the folders of every release count, wherever they have been copied.
"""

import json
import os
import re
from collections.abc import Callable, Mapping

from embedforest import storage
from embedforest.errors import InputError
from embedforest.tables.listing import would_list

TITLE_BYTES = 8_192  # a report's page has its title within so many
_RUN_FILE = re.compile(r"\.lock(/\d+)?|report\.(json|html)|model/[^/]+|work/[\w-]+-[0-9a-f]{16}/.+|\..+\.[0-9a-f]{32}")


def has_keys(url: str, *keys: str) -> bool:
    """Whether the file is a JSON object with these keys."""
    try:
        content = storage.read_json(url)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, json.JSONDecodeError, UnicodeDecodeError):
        return False
    return isinstance(content, dict) and all(key in content for key in keys)


def require_replaceable(url: str, is_ours: Callable[[str], bool]) -> None:
    """An empty file, such as `mktemp` makes, holds nothing to lose."""
    fs, path = storage.locate(url)
    is_link = storage.is_local(url) and os.path.islink(path)
    if not (is_link or fs.exists(path)):
        return
    if not fs.isfile(path) or (fs.size(path) and not is_ours(url)):
        raise InputError(
            f"{url} would be replaced, but this command did not write it, or it has been edited. "
            "Move it, or choose another place for the output."
        )


def _is_report_page(url: str) -> bool:
    return b": embedforest report</title>" in storage.read_range(url, 0, TITLE_BYTES)


def check_run_folder(out: str, sources: Mapping[str, str]) -> None:
    """`sources` are the pipeline's, by split. Other files may lie in the folder: a run leaves them alone."""
    for split, source in sources.items():
        if any(would_list(source, f"{out}/{name}") for name in ("report.json", "work/stage/part.parquet")):
            raise InputError(
                f"The run's folder {out} lies in data.{split}, so its files would be read as rows. "
                "Choose an --out outside it, or one whose name starts with _."
            )
    for folder in (out, f"{out}/model", f"{out}/work"):
        if storage.is_local(folder) and os.path.lexists(folder) and not os.path.isdir(folder):
            raise InputError(f"{folder} is not a folder, and the run needs one there. Choose another --out.")
    require_replaceable(f"{out}/report.json", lambda url: has_keys(url, "served", "models", "test_digests"))
    require_replaceable(f"{out}/report.html", _is_report_page)
    require_replaceable(f"{out}/model/model.json", lambda url: has_keys(url, "format_version", "arrays", "checksum"))


def check_retraining_folder(outcome: str, run: str) -> None:
    """Retraining replaces the file `outcome`, and removes the folder `run` whole when it is done."""
    require_replaceable(outcome, lambda url: has_keys(url, "status", "version", "gate"))
    check_run_folder(run, {})
    if foreign := [name for name in storage.sizes(run) if not _RUN_FILE.fullmatch(name)]:
        raise InputError(f"{run}/{min(foreign)} would be removed, but retraining did not write it. Move it.")
