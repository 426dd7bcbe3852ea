"""What a training leaves in MLflow, and what happens when MLflow is away."""

import json
import signal
import socket
import subprocess
import sys
import urllib.request

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import embedforest
from embedforest import InputError
from embedforest.redaction import redacted
from embedforest.spec import load_pipeline
from embedforest.tables.sources import find_files
from embedforest.tracking import tracker as tracking
from embedforest.tracking.registry import quiet_mlflow
from embedforest.tracking.results import log_training
from tests.conftest import QUICK, command, eventually, free_port

mlflow = quiet_mlflow()


def runs_of(experiment, query=""):
    return mlflow.search_runs(experiment_names=[experiment], filter_string=query, output_format="list")


def history(run, metric):
    points = mlflow.MlflowClient().get_metric_history(run.info.run_id, metric)
    return [(point.step, point.value) for point in sorted(points, key=lambda point: point.step)]


def table_of(run, name):
    found = mlflow.artifacts.load_dict(f"{run.info.artifact_uri}/tables/{name}.json")
    return [dict(zip(found["columns"], row, strict=True)) for row in found["data"]]


def test_the_parent_run_has_settings_lineage_figures_tables_and_plots(clicks):
    folder, report = clicks
    run = mlflow.get_run(report["mlflow"]["run_id"])
    assert run.info.status == "FINISHED"
    assert run.data.params["forest.rounds"] == "60"
    resolved = yaml.safe_load(mlflow.artifacts.load_text(f"{run.info.artifact_uri}/pipeline.yaml"))
    assert load_pipeline(resolved) == load_pipeline(folder / "pipeline.yaml", QUICK)
    assert run.data.tags["code.version"].startswith(embedforest.__version__)
    used = {each.tags[0].value: json.loads(each.dataset.profile)["num_rows"] for each in run.inputs.dataset_inputs}
    assert used == report["rows"]
    assert [row["file"] for row in table_of(run, "files")] == [f"{folder}/{split}.parquet" for split in report["rows"]]
    for name, curve in report["curves"].items():
        assert history(run, f"curve.{name}") == list(enumerate(curve))
    for row, latency, (name, model) in zip(
        table_of(run, "models"), table_of(run, "latency"), report["models"].items(), strict=True
    ):
        assert run.data.metrics[f"{name}.relative_loss"] == model["relative_loss"] == pytest.approx(row["relative"])
        assert run.data.metrics[f"{name}.latency.batch_us"] == pytest.approx(latency["batch_us"])
    assert run.data.metrics["seconds.network"] == report["seconds"]["network"]
    assert run.data.metrics["driver_peak_mb.network"] == round(report["peak_bytes"]["network"]["driver"] / 1e6) > 0
    plots = {each.path for each in mlflow.MlflowClient().list_artifacts(run.info.run_id, "plots")}
    assert plots == {f"plots/{name}.png" for name in ("calibration", "learning_curves", "loss_against_latency")}


def test_each_model_is_a_child_run(clicks):
    _, report = clicks
    children = runs_of("clicks", f"tags.mlflow.parentRunId = '{report['mlflow']['run_id']}'")
    by_name = {run.info.run_name: run for run in children}
    assert len(children) == len(report["models"])
    for name, model in report["models"].items():
        assert by_name[name].data.metrics["loss"] == model["loss"]
        assert by_name[name].data.tags["served"] == str(name == report["served"]).lower()
    curves = {key for key in by_name["two_step_xgboost"].data.metrics if key.startswith("curve.")}
    assert curves == {"curve.embeddings", "curve.xgboost_plain", "curve.xgboost_stack"}
    bins = table_of(by_name[report["served"]], "calibration")
    error = sum(each["share"] * abs(each["predicted"] - each["observed"]) for each in bins)
    assert error == pytest.approx(report["models"][report["served"]]["calibration_error"], abs=1e-3)


@pytest.fixture
def job(clicks, tmp_path, monkeypatch):
    """Starts trackers for one job, in an experiment of its own, as running one command again would."""
    monkeypatch.setattr(tracking, "SEND_SECONDS", 0.05)
    pipeline = load_pipeline(clicks[0] / "pipeline.yaml", [f"name={tmp_path.name}"])
    files = {"train": find_files(pipeline.data.train)}
    return lambda: tracking.tracked(pipeline, str(tmp_path), files, "job")


def test_curves_are_live_and_a_failed_run_says_why(job, tmp_path):
    def fail():
        with job() as tracker:
            for step in (0, 1, 1, 0, 2):
                tracker.point("embeddings", step, 1 / (1 + step))
            eventually(lambda: tracker.run_id and mlflow.get_run(tracker.run_id).data.metrics)
            assert mlflow.get_run(tracker.run_id).info.status == "RUNNING"
            raise InputError("s3://key:hunter2@logs/*a* is damaged")

    with pytest.raises(InputError):
        fail()
    (run,) = runs_of(tmp_path.name)
    assert history(run, "curve.embeddings") == [(0, 1), (1, 1 / 2), (2, 1 / 3)]
    assert run.info.status == "FAILED"
    assert run.data.tags["mlflow.note.content"] == "    Stopped. s3://logs/*a* is damaged\n"


@pytest.mark.parametrize("seed", [0, 1], ids=["same settings", "other settings"])
def test_a_killed_run_is_ended_when_the_next_starts_in_its_folder(clicks, tmp_path, seed):
    def started(folder, seed):
        pipeline = load_pipeline(clicks[0] / "pipeline.yaml", [f"name={tmp_path.name}", f"seed={seed}"])
        tracker = tracking.Tracker(pipeline, str(folder), {"train": find_files(pipeline.data.train)}, "job")
        tracker._stop()  # and nobody ends its run, as after kill -9
        return tracker.run_id

    runs = started(tmp_path, 0), started(tmp_path / "elsewhere", 0), started(tmp_path, seed)
    assert [mlflow.get_run(run).info.status for run in runs] == ["KILLED", "RUNNING", "RUNNING"]


@pytest.mark.parametrize("outage", ["start", "midway", "end"])
def test_an_outage_loses_nothing_and_leaves_one_run(job, clicks, tmp_path, monkeypatch, outage):
    report, model = clicks[1], embedforest.load(clicks[0] / "out/model")
    monkeypatch.setattr("embedforest.tracking.results.log_model", lambda *_: "models:/unused")
    monkeypatch.setattr("embedforest.reporting.plots.figures", lambda _: {})
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.MonkeyPatch.context() as away:

        def go_away(when):
            if outage == when:
                away.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")

        go_away("start")
        with job() as tracker:
            eventually(lambda: tracker.run_id or tracker._failure)
            go_away("midway")
            tracker.point("embeddings", 0, report["curves"]["embeddings"][0])
            eventually(lambda: tracker._sent or tracker._failure)
            away.undo()
            go_away("end")
            logged = log_training(tracker, report, model)
    assert ("error" in logged) == (outage == "end")
    if outage == "end":
        with job() as tracker:
            logged = log_training(tracker, report, model)
    (run,) = runs_of(tmp_path.name, "attributes.run_name = 'job'")
    assert (run.info.run_id, run.info.status) == (logged["run_id"], "FINISHED")
    assert history(run, "curve.embeddings") == list(enumerate(report["curves"]["embeddings"]))


def test_a_silent_server_neither_holds_nor_loses_a_training_nor_shows_its_password(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tracking, "ANSWER_SECONDS", 0.5)
    x = np.random.default_rng(0).normal(size=600)
    pq.write_table(pa.table({"x": x, "y": x > 0}), tmp_path / "log.parquet")
    pipeline = {"name": "silent", "data": {"train": tmp_path / "log.parquet", "label": "y"}}
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://ann:hunter2@127.0.0.1:{silent.getsockname()[1]}")
        report = embedforest.train(pipeline, tmp_path / "out", QUICK)
    assert "no answer" in report["mlflow"]["error"]
    assert embedforest.load(tmp_path / "out/model").predict_one({"x": 2.0}) > 0.9
    assert "hunter2" not in "".join(capfd.readouterr()) + (tmp_path / "out/report.json").read_text()
    again = embedforest.train(pipeline, tmp_path / "out", QUICK)
    assert again["seconds"]["network"] == report["seconds"]["network"]
    assert mlflow.get_run(again["mlflow"]["run_id"]).info.status == "FINISHED"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://ann:p@ss/w0rd@host:5000/x failed", "at https://host:5000/x failed"),
        ("https://token@host/x", "https://host/x"),
        ("postgresql://db/runs?user=ann&password=hunter2", "postgresql://db/runs?user=ann&password=***"),
        ("https://b/k?X-Amz-Signature=abc&x=1", "https://b/k?X-Amz-Signature=***&x=1"),
        ("the key wJalrXUtnFEMI is wrong", "the key *** is wrong"),
        ("models:/a@champion s3://b/x@y http://host:80/x@y", None),
    ],
)
def test_credentials_are_taken_out_of_text(monkeypatch, text, shown):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wJalrXUtnFEMI")
    assert redacted(text) == (shown or text)


def test_the_dashboard_command_serves_the_local_store_until_stopped(clicks, tmp_path, monkeypatch):
    port = free_port()
    arguments = [sys.executable, "-m", "embedforest", "dashboard", "--port", str(port), "--no-browser"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(f"http://127.0.0.1:{port}" in line for line in process.stdout)
            url = f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={clicks[1]['mlflow']['run_id']}"
            with urllib.request.urlopen(url, timeout=60) as answer:
                assert json.load(answer)["run"]["info"]["status"] == "FINISHED"
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/none.db")
    assert "There are no runs at" in command("dashboard").stderr


def test_a_model_loads_by_alias_in_a_new_process(clicks, tmp_path):
    """Only the registry is given, and a null turns the integer IDs into floats."""
    folder, report = clicks
    version = mlflow.register_model(report["mlflow"]["model_uri"], "by-alias").version
    mlflow.MlflowClient().set_registered_model_alias("by-alias", "champion", version)
    uri, rows = "models:/by-alias@champion", pq.read_table(folder / "test.parquet").slice(0, 20).to_pandas()
    rows.loc[3, "campaign_id"] = None
    rows.to_parquet(tmp_path / "r")
    expected = embedforest.load(folder / "out/model").predict(rows)
    assert np.array_equal(embedforest.load(uri).predict(rows), expected)
    script = (
        f"import mlflow, pandas; print(mlflow.pyfunc.load_model({uri!r}).predict(pandas.read_parquet('r')).tolist())"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) == expected.tolist()
    assert len(mlflow.models.get_model_info(uri).signature.inputs) == 12
    with open(mlflow.pyfunc.get_model_dependencies(uri)) as file:
        assert {line.split("==")[0] for line in file} - {"mlflow"} == {"fsspec", "numba", "numpy", "pyarrow"}
