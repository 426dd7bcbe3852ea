import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs

import embedforest
from embedforest import spec
from embedforest.runtime.executor import Executor
from embedforest.runtime.run import Run
from embedforest.stages.prepare import prepare
from embedforest.tables.synthetic import SyntheticLog
from embedforest.training.checks import check_pipeline

QUICK = ["network.epochs=3", "network.residual_units=[16]", "forest.rounds=60", "forest.patience=10"]


@pytest.fixture(scope="session", autouse=True)
def tracking_uri(tmp_path_factory):
    """Tests track to their own SQLite file, and keep its artifacts out of the checkout."""
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.chdir(folder)
        yield os.environ["MLFLOW_TRACKING_URI"]


@pytest.fixture
def untracked(monkeypatch):
    """For tests that train many small models and don't look at MLflow."""
    monkeypatch.setattr("embedforest.training.pipeline.log_training", lambda *_: {})
    monkeypatch.setattr("embedforest.training.saving.render_page", lambda *_: "")
    monkeypatch.setattr("embedforest.tracking.tracker.Tracker._send", lambda *_: None)


@pytest.fixture
def fit(tmp_path, untracked):
    """Train on in-memory tables; returns the report and the loaded model."""

    def fit(train, features=None, task="binary", overrides=(), out="out", **data):
        for split, table in {"train": train, **{k: data.pop(k) for k in ("valid", "test") if k in data}}.items():
            data[split] = str(tmp_path / f"{out}-{split}.parquet")
            pq.write_table(pa.table(table), data[split])
        pipeline = {"task": task, "data": {"label": "y", **data}, "features": features}
        report = embedforest.train(pipeline, tmp_path / out, [*QUICK, *overrides])
        return report, embedforest.load(tmp_path / out / "model")

    return fit


def prepared_run(folder, table, features, name="log", **data):
    pq.write_table(pa.table(table), folder / f"{name}.parquet")
    settings = {"data": {"train": folder / f"{name}.parquet", "label": "y", **data}, "features": features}
    pipeline, files, inputs = check_pipeline(spec.load_pipeline(settings, QUICK))
    run = Run(pipeline, str(folder / name), Executor())
    return run, prepare(run, inputs, files)


def stage_in(out, name, output):
    """The typed output of a stage that has run once in `out`."""
    (manifest,) = out.glob(f"work/{name}-*/manifest.json")
    return output.read(str(manifest.parent))


def click_log(rows, seed):
    """The synthetic log, with a list column and missing values added."""
    table, rng = SyntheticLog(rows, 4, seed).shard(0, rows), np.random.default_rng(seed)
    tags = [[f"t{tag}" for tag in rng.integers(20, size=size)] for size in rng.integers(4, size=rows)]
    price = pa.array(rng.integers(50, size=rows) + 0.5, mask=rng.random(rows) < 0.2)
    return table.append_column("tags", pa.array(tags)).append_column("price", price)


@pytest.fixture(scope="session")
def clicks(tmp_path_factory, tracking_uri):
    """One run with both engines and every kind of column, shared by the tests that only read it."""
    folder = tmp_path_factory.mktemp("clicks")
    for split, rows, seed in (("train", 20_000, 0), ("valid", 3_000, 1), ("test", 3_000, 2)):
        pq.write_table(click_log(rows, seed), folder / f"{split}.parquet", row_group_size=4_000)
    (folder / "pipeline.yaml").write_text(
        """
        name: clicks
        data: {train: train.parquet, valid: valid.parquet, test: test.parquet, label: click, segment: match_type,
               shard_rows: 9000}
        features:
          text: [query, keyword, title]
          category: [match_type, campaign_id, tags]
          numeric: [dense_0, dense_1, dense_2, dense_3, price]
          timestamp: [time]
        network: {numbers: both}
        forest: {engine: [lightgbm, xgboost]}
        """
    )
    report = embedforest.train(folder / "pipeline.yaml", folder / "out", QUICK)
    return folder, report


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "embedforest", *map(str, arguments)], capture_output=True, text=True)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def server(arguments, ready_url, env=None):
    process = subprocess.Popen([sys.executable, *map(str, arguments)], env={**os.environ, **(env or {})})
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                urllib.request.urlopen(ready_url, timeout=5).close()
                break
            except OSError:
                assert process.poll() is None, "the server exited"
                assert time.monotonic() < deadline, "the server didn't start"
                time.sleep(0.1)
        yield
    finally:
        process.terminate()
        process.wait(30)


@pytest.fixture(scope="session")
def bucket():
    """An S3 server on loopback, and the URL of an empty bucket on it."""
    import boto3

    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    with server(["-m", "moto.server", "-H", "127.0.0.1", "-p", port], endpoint), pytest.MonkeyPatch.context() as patch:
        credentials = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1"}
        for name, value in (credentials | {"ENDPOINT_URL": endpoint, "EC2_METADATA_DISABLED": "true"}).items():
            patch.setenv(f"AWS_{name}", value)
        boto3.client("s3").create_bucket(Bucket="logs")
        yield "s3://logs"


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("the local cluster needs SeaweedFS's weed on the PATH")
    folder = tmp_path_factory.mktemp("cluster")
    script = Path(__file__).parent.parent / "cluster" / "local.py"
    with subprocess.Popen([sys.executable, script, folder], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("Ready") for line in process.stdout), "the cluster didn't start"
            lines = (folder / "env.sh").read_text().splitlines()
            yield folder, dict(shlex.split(line)[1].split("=", 1) for line in lines)
        finally:
            process.terminate()


@pytest.fixture
def cluster(running_cluster, monkeypatch):
    """Three Ray nodes, SeaweedFS with the bucket s3://logs, and an MLflow server. Sets and returns their variables."""
    for name, value in running_cluster[1].items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    yield running_cluster[1]
    s3fs.S3FileSystem.clear_instance_cache()
