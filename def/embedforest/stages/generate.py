"""Writing the synthetic log, in parallel shards."""

from functools import partial

import pyarrow.parquet as pq
import yaml

from embedforest import storage
from embedforest.errors import InputError
from embedforest.reporting.progress import progress
from embedforest.stages.executor import open_executor
from embedforest.stages.prepare import SHARD_ROWS, SHARD_VALUES
from embedforest.tables.synthetic import SyntheticLog
from embedforest.tasks.metrics import entropy

MARKER = "_synthetic.json"


def _write(log: SyntheticLog, folder: str, span: tuple[int, int]) -> float:
    table = log.shard(*span)
    with storage.writing(f"{folder}/part-{span[0]:012}.parquet") as file:
        pq.write_table(table, file, compression="zstd", use_dictionary=["match_type"])
    return float(entropy(table["click_probability"].to_numpy().astype(float)).sum())


def generate(log: SyntheticLog, out: str, workers: int = 1) -> float:
    """Write `out/log/` and `out/pipeline.yaml`, and return the best possible log loss.

    A log generated there before is replaced; anything else is never overwritten.
    """
    folder, settings = f"{out}/log", f"{out}/pipeline.yaml"
    if (storage.exists(folder) or storage.exists(settings)) and not storage.exists(f"{folder}/{MARKER}"):
        raise InputError(f"{out} already has a log or pipeline.yaml that was not generated. Choose another folder.")
    storage.remove(folder)
    storage.write_json(f"{folder}/{MARKER}", vars(log))
    size = min(SHARD_ROWS, SHARD_VALUES // max(log.dense_columns, 1))
    spans = [(begin, min(begin + size, log.rows)) for begin in range(0, log.rows, size)]
    total = 0.0
    with open_executor(workers) as executor, progress("generate") as report:
        for (_, end), part in zip(spans, executor.map(partial(_write, log, folder), spans), strict=True):
            total += part
            report("generate", end, log.rows)
    with storage.writing(settings) as file:
        file.write(yaml.safe_dump(log.pipeline("log"), sort_keys=False, default_flow_style=None).encode())
    return total / log.rows
