"""Test loss and training time with default settings, against CatBoost and LightGBM on the same rows.

    python -m benchmarks.accuracy.losses DATA WORK [--sets NAME...] [--seeds 3] [--peer-seconds 720]

DATA has a folder for each set, with a pipeline.yaml that names its train, valid and test files. Results are cached
in WORK. Run it under `taskset -c 0` to time everything on one core; times are processor seconds.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from benchmarks.accuracy.peers import PEERS, TimeLimit, read_splits
from embedforest.reporting.tables import print_table
from embedforest.runtime.executor import local_cores
from embedforest.tasks.registry import TASKS
from embedforest.tasks.target import WeightedLabels


def ours(folder, out, seed):
    """The whole command, start-up and MLflow included."""
    if not (result := out / "result.json").exists():
        before = os.times()
        command = ["train", folder / "pipeline.yaml", "--out", out, f"--set=seed={seed}"]
        subprocess.run([sys.executable, "-m", "embedforest", *command], check=True, capture_output=True)
        seconds = sum(os.times()[2:4]) - sum(before[2:4])
        result.write_text(json.dumps(json.loads((out / "report.json").read_text()) | {"cpu_seconds": seconds}))
    return json.loads(result.read_text())


def peer_loss(pipeline, test, labels, predictions):
    """By our own metric code, so that every model is judged alike."""
    task, order, groups = pipeline["task"], np.arange(len(labels)), np.arange(len(labels))
    if task == "ranking":
        groups = pd.factorize(test[pipeline["data"]["group"]])[0]
        order = np.argsort(groups, kind="stable")
    raw = predictions.reshape(len(labels), -1)
    raw = np.log(raw / (1 - raw)) if task == "binary" else np.log(raw) if task == "multiclass" else raw
    return TASKS[task]().loss(
        raw[order], WeightedLabels(labels.astype(float), np.ones(len(labels)), groups).take(order)
    )


def peer(name, folder, cache, seconds, cached_only):
    pipeline = yaml.safe_load((folder / "pipeline.yaml").read_text())
    if cached_only and not cache.exists():
        return {}
    started, limit = time.process_time(), TimeLimit(seconds)
    frames, labels = read_splits(folder, pipeline)
    if not cache.exists():
        predictions = PEERS[name](pipeline, frames, labels, 0, local_cores(), limit)
        np.savez(cache, predictions=predictions, seconds=time.process_time() - started, stopped=limit.reached)
    with np.load(cache) as saved:
        found = peer_loss(pipeline, frames[2], labels[2], saved["predictions"])
        return {name: found, f"{name} s": f"{saved['seconds']:.0f}" + " (stopped)" * bool(saved.get("stopped"))}


def summary(reports):
    def mean(figure):
        return float(np.mean([figure(report["models"], report["served"]) for report in reports]))

    return {
        "loss": mean(lambda models, served: models[served]["loss"]),
        "relative": mean(lambda models, served: models[served]["relative_loss"]),
        "no embeddings": mean(lambda models, _: models["forest_without_embeddings"]["loss"]),
        "deep crossing": mean(lambda models, _: models["deep_crossing"]["loss"]),
        "s": round(np.mean([report["cpu_seconds"] for report in reports])),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seconds", type=float, default=float("inf"), help="stop CatBoost after so long")
    parser.add_argument("--cached-peers", action="store_true", help="train no peer; show those already in WORK")
    options = parser.parse_args()
    data, work = options.data.resolve(), options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    rows = []
    for name in options.sets or sorted(path.parent.name for path in data.glob("*/pipeline.yaml")):
        rows.append({"set": name} | summary([ours(data / name, work / f"{name}-{s}", s) for s in range(options.seeds)]))
        for each in PEERS:
            rows[-1] |= peer(each, data / name, work / f"{name}-{each}.npz", options.peer_seconds, options.cached_peers)
        print(rows[-1], file=sys.stderr)
    print_table(rows)


if __name__ == "__main__":
    main()
