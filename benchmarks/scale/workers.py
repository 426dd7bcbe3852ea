"""Two one-CPU workers against one on the local cluster, for the same work at the paper's shape.

python -m benchmarks.scale.workers FOLDER
"""

import argparse
import time
from pathlib import Path

from benchmarks.scale.common import PAPER_SHAPE, S3, LocalCluster, generated
from embedforest.reporting.tables import print_table
from embedforest.spec import load_pipeline
from embedforest.training.checks import check_pipeline
from embedforest.training.pipeline import begin, open_run, train_stages

TARGET = 1.6
# The batch is that of a billion rows. Nothing stops early.
WORK = ["network.epochs=2", "network.batch_size=8192", "network.patience=99", "forest.rounds=40", "forest.patience=99"]


def seconds_with(workers, rows):
    """Each stage's, and each set of trees' without Ray Train's start-up."""
    settings = [*PAPER_SHAPE, *WORK, f"network.workers={workers}", f"forest.workers={workers}"]
    pipeline, files, inputs = check_pipeline(load_pipeline(generated(f"{S3}/log-{rows}", rows, 300), settings))
    with open_run(pipeline, f"{S3}/{time.time_ns()}") as run:
        forest = train_stages(run, begin(run, inputs, files)).forests["lightgbm"]
    return run.seconds | {f"{name} trees": each.seconds for name, each in forest.sets.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=600_000)
    given = parser.parse_args()
    with LocalCluster(given.folder, (0, 1)) as cluster:
        one = seconds_with(1, given.rows)
        cluster.add_node()
        two = seconds_with(2, given.rows)
    rows = [{"": name, "one": one[name], "two": two[name], "ratio": one[name] / two[name]} for name in one]
    print_table(rows, f"Seconds for {given.rows:,} rows. The target is {TARGET} in long stages.")


if __name__ == "__main__":
    main()
