"""What the scale benchmarks and the soak share."""

import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq

from embedforest import storage

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "cluster"))
from local import BUCKET, LocalCluster  # noqa: E402

__all__ = ["LocalCluster"]
S3 = f"s3://{BUCKET}"
COMMAND = [sys.executable, "-m", "embedforest"]
# Section 6 of the paper: three texts and the dense columns, each embedded in 128, and no added features.
PAPER_SHAPE = [
    "network={width: 128, residual_units: [128, 64], numbers: embedded, dot_products: false, head: false}",
    *(f"features.{name}=false" for name in ("counting", "overlap", "linear_score")),
    "forest.rows=all",
    "forest.lightgbm={num_leaves: 128}",
    "forest.xgboost={max_depth: 7}",
]
NARROW_SHAPE = ["network.width=8", "network.residual_units=[32]", "features.combinations=0"]


def sets(settings):
    return [f"--set={each}" for each in settings]


def embedforest(*arguments, **options):
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, **options)


def generated(url, rows, dense, seed=0):
    """The pipeline file of a synthetic log, which is written unless it is there."""
    if not storage.exists(f"{url}/pipeline.yaml"):
        embedforest("generate", url, "--rows", rows, "--dense", dense, "--seed", seed)
    return f"{url}/pipeline.yaml"


def stored_bytes(url):
    fs, path = storage.locate(url)
    return fs.du(path)


def stage_folders(out):
    """Each stage's folder by name, for a run folder that has been used with one set of settings."""
    fs, path = storage.locate(f"{out}/work")
    names = [found.rpartition("/")[2] for found in fs.ls(path, detail=False)]
    return {name.rpartition("-")[0]: f"{out}/work/{name}" for name in names}


def write_parquet(url, table):
    with storage.writing(url) as file:
        pq.write_table(table, file)
