"""Writing the synthetic log, in parallel shards."""

import re
from functools import partial

import pyarrow.parquet as pq
import yaml

from embedforest import storage
from embedforest.datasets.shuffle import SHARD_ROWS, SHARD_VALUES
from embedforest.errors import InputError
from embedforest.outputs import has_keys, require_replaceable
from embedforest.runtime.progress import showing_progress
from embedforest.runtime.run import open_executor
from embedforest.tables.synthetic import SyntheticLog
from embedforest.tasks.metrics import entropy

MARKER = "_synthetic.json"
_PART = re.compile(r"part-\d{12}\.parquet")


def _pipeline_text(log: SyntheticLog) -> bytes:
    return yaml.safe_dump(log.pipeline("log"), sort_keys=False, default_flow_style=None).encode()


def _remove_generated(folder: str, settings: str) -> None:
    """Remove an earlier log and its pipeline file, or nothing if the user has added to either."""
    marker = f"{folder}/{MARKER}"
    earlier = SyntheticLog(**storage.read_json(marker)) if has_keys(marker, "rows", "seed") else None
    names = [name for name in storage.names_in(folder) if not name.startswith((".", "_"))]
    if storage.exists(folder) and not earlier:
        raise InputError(f"{folder} exists already, and was not generated. Choose another folder.")
    if added := [name for name in names if not _PART.fullmatch(name)]:
        raise InputError(f"{folder}/{added[0]} was not generated. Move it, or choose another folder.")

    def is_unedited(url: str) -> bool:
        with storage.reading(url) as file:
            return earlier is not None and file.read() == _pipeline_text(earlier)

    require_replaceable(settings, is_unedited)
    storage.remove(settings)
    storage.remove_files([f"{folder}/{name}" for name in names])


def _write(log: SyntheticLog, folder: str, span: tuple[int, int]) -> float:
    table = log.shard(*span)
    with storage.writing(f"{folder}/part-{span[0]:012}.parquet") as file:
        pq.write_table(table, file, compression="zstd", use_dictionary=["match_type"])
    return float(entropy(table["click_probability"].to_numpy().astype(float)).sum())


def generate(log: SyntheticLog, out: str, workers: int = 1) -> float:
    """Write `out/log/` and `out/pipeline.yaml`, and return the best possible log loss.

    What was generated there before is replaced, unless it has been edited or added to.
    """
    folder, settings = f"{out}/log", f"{out}/pipeline.yaml"
    _remove_generated(folder, settings)
    storage.write_json(f"{folder}/{MARKER}", vars(log))
    size = min(SHARD_ROWS, SHARD_VALUES // max(log.dense_columns, 1))
    spans = [(begin, min(begin + size, log.rows)) for begin in range(0, log.rows, size)]
    total = 0.0
    with open_executor(workers) as executor, showing_progress("generate") as progress:
        for (_, end), part in zip(spans, executor.map(partial(_write, log, folder), spans), strict=True):
            total += part
            progress("generate", end, log.rows)
    with storage.writing(settings) as file:
        file.write(_pipeline_text(log))
    return total / log.rows
