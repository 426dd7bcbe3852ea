"""Time every command and Python call on a tiny input, a large one, and ten times that.

    python -m benchmarks.commands.interfaces FOLDER [--rows 1000 30000 300000] [--only predict ...]

The log is made here, unlike the one that the defaults were tuned on: accented texts, lists, long-tailed IDs and times.
Commands are timed as whole processes, with their peak memory. Run it twice, or the first timings include compiling.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import embedforest
from embedforest.reporting.tables import print_table

TARGETS = {"--help": 0.5, "train": 15, "predict parquet": 3}  # seconds, at 1,000 rows
TEXT_FORMATS = ("csv", "csv.gz", "jsonl")
Timing = tuple[str, Callable[[], object]]


def write_log(folder: Path, rows: int) -> None:
    rng = np.random.default_rng(rows)
    letters = np.array(list("aeiouklmnprstvéü"))
    words = np.array(["".join(word) for word in np.random.default_rng(0).choice(letters, (5_000, 6))])
    picks, shop = rng.zipf(1.2, (rows, 9)) % len(words), rng.zipf(1.3, rows) % 100_000
    numbers = rng.lognormal(size=(rows, 10)).round(3)
    log = pd.DataFrame(numbers, columns=[f"amount_{k}" for k in range(10)]).assign(
        search=[" ".join(row) for row in words[picks[:, :2]]],
        product=[" ".join(row).title() for row in words[picks[:, 2:]]],
        shop_id=shop,
        visitor=[f"{number:08x}" for number in rng.integers(rows // 3 + 1, size=rows) * 2_654_435_761 % 2**32],
        basket=[list(map(str, row[: 1 + row[0] % 4])) for row in picks[:, ::2] % 300],
        seen_at=pd.to_datetime(rng.integers(1_700_000_000, 1_705_000_000, rows), unit="s"),
    )
    odds = (picks[:, 0] == picks[:, 2]) * 2 + np.sin(shop) + np.log(numbers[:, 0] + 0.1) / 2 - 2
    log["bought"] = (rng.logistic(size=rows) < odds).astype(int)
    folder.mkdir(parents=True)
    log.to_parquet(folder / "log.parquet")
    log.to_csv(folder / "log.csv", index=False)
    log.to_csv(folder / "log.csv.gz", index=False, compression={"method": "gzip", "compresslevel": 1})
    log.to_json(folder / "log.jsonl", orient="records", lines=True, date_format="iso")


def start(folder: Path, *arguments: object) -> subprocess.Popen:
    with (folder / "output.txt").open("w") as output:
        command = [sys.executable, "-m", "embedforest", *map(str, arguments)]
        return subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)


def run(folder: Path, *arguments: object) -> int:
    """Returns the process's peak memory in MB."""
    process, peak = start(folder, *arguments), 0
    status = Path(f"/proc/{process.pid}/status")
    while process.poll() is None:  # getrusage would count this process's memory too, from before the exec
        with suppress(OSError, IndexError):
            peak = int(status.read_text().split("VmHWM:")[1].split()[0]) // 1_000
        time.sleep(0.01)
    if process.returncode:
        sys.exit((folder / "output.txt").read_text())
    return peak


def first_answer(folder: Path, row: bytes, port: int = 8_137) -> None:
    server = start(folder, "serve", "run/model", "--port", port)
    request = urllib.request.Request(f"http://127.0.0.1:{port}/predict", row, {"Content-Type": "application/json"})
    try:
        while server.poll() is None:
            with suppress(urllib.error.URLError), urllib.request.urlopen(request):
                return
            time.sleep(0.02)
        sys.exit((folder / "output.txt").read_text())
    finally:
        server.terminate()
        server.wait()


def commands(folder: Path, rows: int) -> Iterator[Timing]:
    def afresh(output: str, *arguments: object) -> int:
        path = folder / output
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        return run(folder, *arguments)

    yield "--help", partial(run, folder, "--help")
    yield "generate", partial(afresh, "generated", "generate", "generated", "--rows", rows)
    yield "init csv", partial(afresh, "csv.yaml", "init", "log.csv", "--label", "bought", "--out", "csv.yaml")
    yield "init parquet", partial(afresh, "pipeline.yaml", "init", "log.parquet", "--label", "bought")
    yield "plan", partial(run, folder, "plan", "pipeline.yaml")
    yield "train", partial(afresh, "run", "train", "pipeline.yaml", "--out", "run")
    yield "train, finished", partial(run, folder, "train", "pipeline.yaml", "--out", "run")
    for kind in ("parquet", *TEXT_FORMATS):
        yield f"predict {kind}", partial(run, folder, "predict", "run/model", f"log.{kind}", "--out", "scores.parquet")
    explain = ["predict", "run/model", "log.parquet", "--explain", "--out", "scores.parquet"]
    yield "predict --explain", partial(run, folder, *explain)
    yield "inspect", partial(run, folder, "inspect", "run/model")
    yield "inspect --dump", partial(run, folder, "inspect", "run/model", "--dump")
    yield "benchmark", partial(run, folder, "benchmark", "run/model", "log.parquet")
    yield "compare", partial(run, folder, "compare", "run")
    with (folder / "log.jsonl").open("rb") as lines:
        yield "serve, to the first answer", partial(first_answer, folder, b'{"rows": [%b]}' % next(lines))
    yield "clean", partial(run, folder, "clean", "run")


def calls(folder: Path) -> Iterator[Timing]:
    frame = pd.read_parquet(folder / "log.parquet")
    table, model = pa.Table.from_pandas(frame), embedforest.load(folder / "run/model")
    rows, numbers = table[:1_000].to_pylist(), frame.filter(like="amount").to_numpy()
    model.predict(table[:1_000])
    model.predict_one(rows[0])
    yield "load()", partial(embedforest.load, folder / "run/model")
    for name, each in {"Arrow": table, "pandas": frame, "Polars": pl.from_arrow(table)}.items():
        yield f"predict() {name}", partial(model.predict, each)
    yield "predict_one() x 1,000", lambda: list(map(model.predict_one, rows))
    model.explain(table[:10])
    yield "explain() x 1,000", partial(model.explain, table[:1_000])
    booster = lightgbm.train({"verbose": -1}, lightgbm.Dataset(numbers[:30_000], frame.bought[:30_000]))
    forest = embedforest.Forest.from_lightgbm(booster)
    forest.predict(numbers[:1_000])
    embedforest.ExactTree().fit(numbers[:200], frame.bought[:200])
    yield "Forest.from_lightgbm()", partial(embedforest.Forest.from_lightgbm, booster)
    yield "Forest.predict()", partial(forest.predict, numbers)
    yield "ExactTree.fit()", partial(embedforest.ExactTree().fit, numbers, frame.bought)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000, 30_000, 300_000])
    parser.add_argument("--only", nargs="+", help="names from the table; earlier steps' files must be there")
    options = parser.parse_args()
    results: dict[str, dict[str, object]] = {}
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    for rows in options.rows:
        if not (folder := options.folder.absolute() / str(rows)).exists():
            write_log(folder, rows)
        groups = [commands(folder, rows)] + [calls(folder)] * (not options.only or "python" in options.only)
        for name, timed in (timing for group in groups for timing in group):
            if options.only and ("python" if "()" in name else name) not in options.only:
                continue
            started = time.perf_counter()
            peak = timed()
            seconds = time.perf_counter() - started
            cell = f"{seconds:.3g} s" + (f", {peak} MB" if isinstance(peak, int) else "")
            if rows == 1_000 and name in TARGETS:
                cell += f" ({'within' if seconds < TARGETS[name] else 'MISSES'} {TARGETS[name]} s)"
            print(f"{rows:,} rows, {name}: {cell}", file=sys.stderr)
            results.setdefault(name, {"interface": name})[f"{rows:,} rows"] = cell
    print_table(list(results.values()))


if __name__ == "__main__":
    main()
