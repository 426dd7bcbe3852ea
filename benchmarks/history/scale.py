"""The time and memory of the `prepare` stage with a history, on a log in which one key has half the events.

    python -m benchmarks.history.scale WORK --rows 16000000 [--plain]

The log has a million events a day, labels that come six hours late, and half a million users.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedforest.reporting.tables import print_table
from embedforest.runtime.executor import Executor
from embedforest.runtime.run import Run
from embedforest.spec import load_pipeline
from embedforest.stages.prepare import prepare
from embedforest.training.checks import check_pipeline

DAY_ROWS, DAY, START = 1_000_000, 86_400, 1_600_000_000


def write_log(folder, rows):
    for day, first in enumerate(range(0, rows, DAY_ROWS)):
        rng, size = np.random.default_rng(day), min(DAY_ROWS, rows - first)
        columns = {
            "at": START + DAY * (day + np.sort(rng.random(size))),
            "user": rng.integers(500_000, size=size),
            "campaign": rng.integers(1_000, size=size) * rng.integers(2, size=size),
            "bid": rng.random(size, np.float32),
            "click": rng.random(size) < 0.05,
        }
        pq.write_table(pa.table(columns), folder / f"{day:04}.parquet", row_group_size=250_000)


def measure(work, rows, plain):
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        (log := Path(scratch, "log")).mkdir()
        write_log(log, rows)
        features = {"category": ["user", "campaign"], "numeric": ["bid"]}
        features |= {} if plain else {"history": {"keys": ["user", "campaign"], "values": ["bid"]}}
        data = {"train": log, "label": "click", "time": "at", "label_delay": "PT6H"}
        pipeline, files, inputs = check_pipeline(load_pipeline({"data": data, "features": features}))
        run, started = Run(pipeline, f"{scratch}/out", Executor()), time.process_time()
        history = prepare(run, inputs, files).history or {}
        return {
            "rows": rows,
            "processor µs a row": (time.process_time() - started) / rows * 1e6,
            "peak GB": run.peak_bytes["prepare"]["driver"] / 1e9,
            "shipped GB": history.get("shipped_bytes", 0) / 1e9,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rows", type=int, default=16_000_000)
    parser.add_argument("--plain", action="store_true", help="without a history")
    arguments = parser.parse_args()
    measure(arguments.work, 50_000, arguments.plain)  # compiles the kernels
    print_table([measure(arguments.work, arguments.rows, arguments.plain)])


if __name__ == "__main__":
    main()
