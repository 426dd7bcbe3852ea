"""A whole job, submitted to the three-node local cluster."""

import json
import urllib.request

import numpy as np
import pyarrow.parquet as pq
import pytest

import embedforest
from embedforest import storage
from embedforest.tracking.registry import quiet_mlflow
from tests.conftest import QUICK, command


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_submitted_job_on_several_workers_matches_one_worker(clicks, cluster, monkeypatch):
    folder, alone = clicks
    for name in ("train.parquet", "valid.parquet", "test.parquet", "pipeline.yaml"):
        with storage.writing(f"s3://logs/submitted/{name}") as file:
            file.write((folder / name).read_bytes())
    address, tracking = cluster["RAY_API_SERVER_ADDRESS"], cluster["MLFLOW_TRACKING_URI"]
    settings = [f"--set={each}" for each in (*QUICK, "network.workers=2", "forest.workers=2")]
    arguments = ["submit", "s3://logs/submitted/pipeline.yaml", "--address", address, "--job-id", "whole", *settings]
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", tracking.replace("//", "//ann:hunter2@"))
        done = command(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr

    out = "s3://logs/_embedforest/clicks"
    report, test = storage.read_json(f"{out}/report.json"), pq.read_table(folder / "test.parquet")
    assert report["rows"] == alone["rows"]
    for name, model in alone["models"].items():
        assert report["models"][name]["loss"] == pytest.approx(model["loss"], rel=0.02)
    predictions = embedforest.load(f"{out}/model").predict(test)
    assert np.corrcoef(predictions, embedforest.load(folder / "out/model").predict(test))[0, 1] > 0.85

    mlflow, run_id = quiet_mlflow(), report["mlflow"]["run_id"]
    runs = mlflow.search_runs(experiment_names=["clicks"], output_format="list")
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    assert f"{tracking}/#/experiments/{parent.info.experiment_id}/runs/{run_id}" in done.stdout
    for name, curve in report["curves"].items():
        points = mlflow.MlflowClient().get_metric_history(run_id, f"curve.{name}")
        assert sorted((point.step, point.value) for point in points) == list(enumerate(curve))
    assert np.array_equal(embedforest.load(report["mlflow"]["model_uri"]).predict(test), predictions)

    headers = {"Authorization": f"Bearer {cluster['RAY_AUTH_TOKEN']}"}
    with urllib.request.urlopen(urllib.request.Request(f"{address}/api/jobs/whole", headers=headers)) as answer:
        job = json.load(answer)
    visible = json.dumps(job) + done.stdout + done.stderr + str(runs) + json.dumps(report)
    assert job["status"] == "SUCCEEDED"
    for secret in ("hunter2", cluster["AWS_SECRET_ACCESS_KEY"], cluster["RAY_AUTH_TOKEN"]):
        assert secret not in visible
