"""Test loss and scoring time with and without `features.pretrained`.

    python -m benchmarks.accuracy.pretrained DATA WORK --sets home_depot banking77 [--encoder NAME]

DATA is as for `losses`, and results are cached in WORK. The two models take turns on the first test rows, and each
time is the least processor time of its turns.
"""

import argparse
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import yaml

import embedforest
from benchmarks.accuracy.losses import ours
from embedforest.reporting.tables import print_table
from embedforest.spec import load_pipeline

BATCH_ROWS, SINGLE_ROWS, TURNS = 2_048, 300, 30


def microseconds_a_row(models, table):
    """For each model: in a batch, and one row at a time."""
    table, calls = table[:BATCH_ROWS], []
    for model in models:
        rows = table.select(model.columns)[:SINGLE_ROWS].to_pylist()
        calls += [partial(model.predict, table), lambda model=model, rows=rows: [*map(model.predict_one, rows)]]
    seconds = np.empty((TURNS, len(calls)))
    for turn, number in np.ndindex(seconds.shape):
        started = time.thread_time()
        calls[number]()
        seconds[turn, number] = time.thread_time() - started
    return seconds.min(axis=0).reshape(-1, 2) * 1e6 / [len(table), min(len(table), SINGLE_ROWS)]


def compared(folders, test):
    """A row of figures for each folder, which has a pipeline.yaml."""
    reports = [ours(folder, folder / "out", 0) for folder in folders]
    times = microseconds_a_row([embedforest.load(folder / "out/model") for folder in folders], pq.read_table(test))
    return [
        {"loss": report["models"][report["served"]]["loss"], "s": round(report["cpu_seconds"])}
        | {"batch µs": round(batch, 1), "one row µs": round(single, 1)}
        for report, (batch, single) in zip(reports, times.tolist(), strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sets", nargs="+", required=True)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    data, work, rows = options.data.resolve(), options.work.resolve(), []
    work.mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    for name in options.sets:
        encoders = {work / f"{name}-without": None, work / f"{name}-with": options.encoder}
        for folder, encoder in encoders.items():
            pipeline = load_pipeline(data / name / "pipeline.yaml", [f"features.pretrained={encoder or ''}"])
            folder.mkdir(exist_ok=True)
            (folder / "pipeline.yaml").write_text(yaml.safe_dump(pipeline.model_dump(exclude_unset=True)))
        found = compared([*encoders], pipeline.data.test)
        rows += [{"set": name, "encoder": each or ""} | own for each, own in zip(encoders.values(), found, strict=True)]
        print(rows[-2:], flush=True)
    print_table(rows)


if __name__ == "__main__":
    main()
