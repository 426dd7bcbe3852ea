"""Scoring time against another release's, each with its own code and its own default model.

    python -m benchmarks.serving.releases DATA WORK OTHER --sets NAME...

OTHER is a checkout of that release. DATA and WORK are as for `benchmarks.accuracy.losses`, whose models are reused.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.accuracy.losses import ours
from embedforest.reporting.tables import print_table

ROUNDS = 9
# Each line of input asks for one round. It uses only what every release has.
TIMER = """
import sys, time, embedforest, pyarrow.parquet as pq
model = embedforest.load(sys.argv[1])
table = pq.read_table(sys.argv[2], columns=model.columns).slice(0, 4_096).combine_chunks()
rows = table.slice(0, 1_000).to_pylist()
for _ in sys.stdin:
    times = [time.process_time()]
    for row in rows:
        model.predict_one(row)
    times.append(time.process_time())
    for _ in range(3):
        model.predict(table)
    print((times[1] - times[0]) / len(rows) * 1e6, (time.process_time() - times[1]) / len(table) / 3 * 1e6, flush=True)
"""


def one_round(timer):
    print(file=timer.stdin, flush=True)
    return list(map(float, timer.stdout.readline().split()))


def compared(folder, work, other):
    own, theirs = work / f"{folder.name}-0", work / f"{folder.name}-other"
    their_env = os.environ | {"PYTHONPATH": str(other / "def")}
    ours(folder, own, 0)
    if not (theirs / "model").exists():
        command = [sys.executable, "-m", "embedforest", "train", folder / "pipeline.yaml", "--out", theirs]
        tracking = {"MLFLOW_TRACKING_URI": f"sqlite:///{work}/other.db"}
        subprocess.run(command, check=True, capture_output=True, env=their_env | tracking)

    def timer(out, env):
        command = [sys.executable, "-c", TIMER, out / "model", folder / "test.parquet"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)

    with timer(own, None) as first, timer(theirs, their_env) as second:
        now, before = np.min([[one_round(first), one_round(second)] for _ in range(ROUNDS)], axis=0).tolist()
    row = {"set": folder.name}
    for how, ours_us, their_us in zip(("one row", "batch"), now, before, strict=True):
        row |= {f"µs, {how}": ours_us, f"µs, {how}, other": their_us, f"ratio, {how}": ours_us / their_us}
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("data", "work", "other"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("--sets", nargs="+", required=True)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    os.chdir(options.work)
    print_table([compared(options.data / name, options.work, options.other) for name in options.sets])


if __name__ == "__main__":
    main()
