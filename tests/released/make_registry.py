"""Write registry.tar.xz: a generated log, and the registry and folder that `retrain` leaves after one run on it.

Run it with release 0.1.0 on the path. The archive has `PLACE` wherever a path stood, and the database as SQL, so
that a test can put it anywhere. The model's copy of the source, the plots and the HTML report are left out.
"""

import json
import os
import re
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from embedforest.operations.retrain import retrain

import embedforest

ARCHIVE = Path(__file__).resolve().with_name("registry.tar.xz")
PLACE, DAYS, ROWS = "@PLACE@", 10, 600
PIPELINE = """\
name: released
data: {train: log, label: click, time: time, test_share: 0.2}
features: {text: [query], category: [shop], numeric: [amount, rank], grams: 64, combinations: 2}
network: {epochs: 3, width: 8, residual_units: [8]}
forest: {rounds: 20, patience: 5}
blends: {enabled: false}
retrain: {window: P5D, network: warm, gate: {max_latency_ratio: 1000}}
"""


def day_of_log(day: int) -> pa.Table:
    """The effect of `rank` grows by the day, so that a newer model is a better one."""
    rng = np.random.default_rng(day)
    shop, word, rank = rng.integers(30, size=ROWS), rng.integers(4, size=ROWS), rng.normal(size=ROWS).round(2)
    amount = rng.lognormal(3, 1, ROWS).round(2)
    logit = 1.5 * (np.log(amount) - 3) + shop % 3 - 1 + (word - 1.5) / 2 + 0.6 * max(day - 3, 0) * rank
    return pa.table(
        {
            "time": np.datetime64("2024-01-01", "s") + day * 86_400 + np.sort(rng.integers(86_400, size=ROWS)),
            "query": np.array(["red shoes", "blue hat", "warm coat", "long scarf"])[word],
            "shop": shop,
            "amount": amount,
            "rank": rank,
            "click": (rng.random(ROWS) < 1 / (1 + np.exp(-logit))).astype(np.int8),
        }
    )


def without_paths(text: str, folder: str) -> str:
    text = text.replace(folder.replace("/", r"\/"), PLACE).replace(folder, PLACE).replace(sys.argv[0], "embedforest")
    return re.sub(re.escape(tempfile.gettempdir()) + r"/[\w-]+", PLACE, text)


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if {"code", "plots", "report.html"} & set(Path(member.name).parts):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(folder: str) -> None:
    os.chdir(folder)
    os.environ.update(MLFLOW_TRACKING_URI=f"sqlite:///{folder}/mlflow.db", LOGNAME="user")
    for day in range(DAYS):
        (partition := Path(f"log/date=2024-01-{day + 1:02}")).mkdir(parents=True)
        pq.write_table(day_of_log(day), partition / "part.parquet")
    Path("pipeline.yaml").write_text(PIPELINE)
    assert retrain("pipeline.yaml", as_of="2024-01-06")["status"] == "promoted"
    scores = embedforest.load("models:/released@champion").predict(day_of_log(DAYS - 1))
    Path("last_day_scores.json").write_text(json.dumps(scores.tolist()))
    with closing(sqlite3.connect("mlflow.db")) as database:
        Path("mlflow.sql").write_text("\n".join(database.iterdump()))
    os.remove("mlflow.db")
    for path in Path().rglob("*"):
        if path.suffix in (".sql", ".json", ".yaml") or path.name == "MLmodel":
            path.write_text(without_paths(path.read_text(), folder))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in sorted(os.listdir()):
            archive.add(name, filter=anonymous)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
