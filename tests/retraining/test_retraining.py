"""Whole retraining runs: two weeks of a drifting log, logs without an order, reused networks, and the scheduler."""

import json
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from benchmarks.retraining.drifting_log import date_of, drifting_day, write_day
from sklearn.metrics import log_loss

import embedforest
from embedforest import InputError
from embedforest.datasets.parts import matrix_of, parts_of
from embedforest.datasets.stage_outputs import EMBEDDINGS
from embedforest.retraining import challenge as contest
from embedforest.retraining import retrain as ticks
from embedforest.retraining import reuse
from embedforest.tracking.registry import quiet_mlflow
from embedforest.tracking.versions import Versions, rollback
from tests.conftest import QUICK, command, free_port, server
from tests.training.test_controls import SHOWN, shown_log

mlflow = quiet_mlflow()
pytestmark = pytest.mark.timeout(1_200)
SETTINGS = [*QUICK, "blends.enabled=false", "retrain.gate.max_latency_ratio=1000"]
FEATURES = {"category": ["match_type", "offer_id"], "numeric": ["dense_0", "dense_4"], "linear_score": False}


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    """Writes a pipeline file, and returns it with a function that retraining runs. Plots and pages are tested
    elsewhere.
    """
    monkeypatch.setattr(ticks, "log_results", lambda tracker, _: {"run_id": tracker.run_id})
    monkeypatch.setattr("embedforest.training.saving.render_page", lambda *_: "")

    def write(data, **settings):
        file = tmp_path / "pipeline.yaml"
        file.write_text(yaml.safe_dump({"name": tmp_path.name, "data": {"train": "log", **data}, **settings}))
        return file, lambda *overrides, as_of=None: ticks.retrain(str(file), None, [*SETTINGS, *overrides], as_of)

    return write


def champion_of(name):
    return int(Versions(name).champion().version)


def versions_of(name):
    return mlflow.MlflowClient().search_model_versions(f"name = '{name}'")


def failed(outcome):
    return {check["name"] for check in outcome["gate"] if not check["passed"]}


@contextmanager
def traffic(name, row):
    """Serves the champion under steady requests. Yields a function that waits for a version to answer."""
    base, answers, ended = f"http://127.0.0.1:{(port := free_port())}", [], threading.Event()
    body, headers = json.dumps({"dataframe_records": [row]}).encode(), {"Content-Type": "application/json"}

    def ask():
        while not ended.wait(0.1):
            try:
                with urllib.request.urlopen(
                    urllib.request.Request(f"{base}/invocations", body, headers), timeout=60
                ) as a:
                    answers.append((int(a.headers["Model-Version"]), json.load(a)["predictions"][0]))
            except Exception as error:
                answers.append((None, error))

    def wait_for(version):
        deadline = time.monotonic() + 120
        while not answers or answers[-1][0] != version:
            assert time.monotonic() < deadline, answers[-1:]
            time.sleep(0.05)
        assert answers[-1][1] == embedforest.load(f"models:/{name}/{version}").predict_one(row)

    arguments = ["-m", "embedforest", "serve", f"models:/{name}@champion", "--port", port, "--poll-seconds", 1]
    with server(arguments, f"{base}/health"):
        (thread := threading.Thread(target=ask)).start()
        try:
            yield wait_for
        finally:
            ended.set()
            thread.join()
    assert [answer for answer in answers if answer[0] is None] == []


@pytest.mark.soak
def test_two_weeks_of_a_drifting_log(pipeline, tmp_path):
    name, log, days = tmp_path.name, str(tmp_path / "log"), [drifting_day(day, 3_000) for day in range(15)]
    data = {"label": "click", "time": "time", "test_share": 0.25}
    file, tick = pipeline(data, features=FEATURES, retrain={"window": "P4D"})

    def next_days_loss(version, day):
        model, labelled = embedforest.load(f"models:/{name}/{version}"), days[day + 1]["click_probability"].to_numpy()
        predicted = np.tile(model.predict(days[day + 1]), 2)
        return log_loss(np.repeat([1, 0], len(labelled)), predicted, sample_weight=np.append(labelled, 1 - labelled))

    def relabelled(table, labels):
        return table.set_column(table.column_names.index("click"), "click", pa.array(labels))

    for day in range(4):
        write_day(log, day, days[day])
    first = tick(as_of=date_of(4))
    assert (first["status"], [check["name"] for check in first["gate"]]) == (
        "promoted",
        ["skill", "calibration", "latency"],
    )
    champions = [1]
    with traffic(name, {"match_type": "exact", "offer_id": 200, "dense_0": 0.5, "dense_4": 1.0}) as served:
        served(1)
        for day in range(4, 14):
            as_of, clicks = date_of(day + 1), days[day]["click"].to_numpy()
            if day == 8:
                write_day(log, day, relabelled(days[day], 1 - clicks))
                refused = command("retrain", file, "--as-of", as_of)
                assert refused.returncode == 1
                assert f"date={date_of(day)} has a label rate" in refused.stderr
                # Shuffled labels keep their rate, so only the gate can catch them.
                write_day(log, day, relabelled(days[day], np.random.default_rng(0).permutation(clicks)))
                corrupted = tick(as_of=as_of)
                assert (corrupted["status"], champion_of(name)) == ("rejected", champions[-1])
                assert "FAIL  skill" in mlflow.MlflowClient().get_model_version(name, corrupted["version"]).description
                write_day(log, day, days[day])
                continue
            write_day(log, day, days[day])
            outcome = tick(as_of=as_of)
            assert [each.rpartition("=")[2] for each in outcome["window"]] == [*map(date_of, range(day - 3, day + 1))]
            if outcome["status"] == "promoted":
                assert next_days_loss(outcome["version"], day) < 1.02 * next_days_loss(champions[-1], day)
                champions.append(outcome["version"])
            assert champion_of(name) == champions[-1]
            served(champions[-1])
        assert len(champions) >= 4
        assert f"now version {champions[-2]}" in command("rollback", file).stdout
        served(champions[-2])
        assert tick(as_of=as_of) == {"status": "unchanged", "version": 11}
        assert champion_of(name) == champions[-2]
        rollback(name)
        served(champions[-3])
    backfill = tick("seed=1", as_of=date_of(5))
    assert (failed(backfill), champion_of(name)) == ({"rows"}, champions[-3])
    run = mlflow.get_run(outcome["report"]["mlflow"]["run_id"])
    assert run.data.metrics["drift.offer_id.unseen"] > 0.1 > run.data.metrics["drift.match_type.unseen"]
    assert run.data.metrics["gate.loss.high"] == outcome["gate"][1]["figures"]["high"]
    assert sorted(path.name for path in (tmp_path / "runs" / name).glob("[!.]*")) == ["tick.json"]


def test_a_plain_file_is_gated_on_rows_that_neither_model_learned_from(pipeline, tmp_path, monkeypatch):
    """No time, no partitions and no features; the file grows and is shuffled, and the second model reads more."""
    rng, judged = np.random.default_rng(0), []
    x, z = rng.normal(size=(2, 4_000)).astype(np.float32)
    table = pa.table({"x": x, "z": z, "y": 50 + 10 * (x + z + rng.normal(0, 0.2, len(x)))})
    _, tick = pipeline({"train": "log.parquet", "label": "y", "test_share": 0.3}, task="regression")
    score, begin, learned = contest.score_prepared, ticks.begin, []

    def first_column(table):
        return set(matrix_of(table, "numbers", np.float32)[:, 0].tolist())

    def watched_begin(*arguments):
        prepared = begin(*arguments)
        learned.append(set().union(*(first_column(part.read()) for part in parts_of(prepared, "train", "valid"))))
        return prepared

    def watched_score(model, job):
        judged.append(first_column(job[0].read().filter(job[1])))
        return score(model, job)

    monkeypatch.setattr(ticks, "begin", watched_begin)
    monkeypatch.setattr(contest, "score_prepared", watched_score)
    pq.write_table(table.slice(0, 3_000), tmp_path / "log.parquet")
    assert tick("features.numeric=x")["status"] == "promoted"
    assert tick("features.numeric=x")["status"] == "unchanged"

    pq.write_table(table.take(rng.permutation(len(table))), tmp_path / "log.parquet")
    accept = "retrain.gate.accept_columns=z"
    with monkeypatch.context() as crash:
        crash.setattr(Versions, "settle", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            tick("features.numeric=[x, z]", accept)
    assert judged[-1] == judged[-2]
    assert len(judged[-1]) > 400
    assert judged[-1].isdisjoint(learned[0] | learned[1])
    assert champion_of(tmp_path.name) == 1
    assert tick("features.numeric=[x, z]", accept) == {"status": "unchanged", "version": 2}
    assert champion_of(tmp_path.name) == 2

    assert "now version 1" in rollback(tmp_path.name)
    with pytest.raises(InputError, match="replaced no other champion"):
        rollback(tmp_path.name)
    assert tick()["report"]["features"]["numeric"] == ["x"]  # the champion's, so that its callers keep working
    assert "now version 2" in rollback(tmp_path.name, to=2)
    pq.write_table(table.set_column(2, "y", [100 * table["y"].to_numpy()]), tmp_path / "log.parquet")
    assert tick()["gate"][-1]["reason"].endswith("--accept y")


def test_the_gate_promotes_a_model_that_sets_the_position_aside_over_one_that_learned_it(pipeline, tmp_path):
    log = shown_log(40_002)[0].rename(columns={"query": "t"})
    _, tick = pipeline({"train": "log.parquet", "label": "y", "time": "t"}, features=SHOWN)
    log[:24_000].to_parquet(tmp_path / "log.parquet")
    assert tick()["status"] == "promoted"
    log.to_parquet(tmp_path / "log.parquet")
    outcome = tick("features.training_only=position", "features.monotone={match: increasing}")
    assert outcome["status"] == "promoted", failed(outcome)
    assert outcome["gate"][1]["figures"]["high"] < 100
    assert outcome["catch_up"]["with"] == pytest.approx(outcome["catch_up"]["without"], rel=0.01)


def test_several_impressions_a_request_are_no_drift_in_partitions_without_times(pipeline, tmp_path):
    for day in range(8):
        rng, request = np.random.default_rng(day), np.arange(400) // 10
        user, x = rng.integers(10**6, size=40)[request], rng.normal(size=400)
        table = {
            "user": user,
            "age": rng.normal(size=40)[request],
            "x": x,
            "moved": rng.normal(size=400) + 2 * (day > 5),
        }
        write_day(str(tmp_path / "log"), day, pa.table(table | {"y": x + rng.normal(size=400) > 0}))
    _, tick = pipeline({"label": "y"}, features={"category": ["user"], "numeric": ["age", "x", "moved"]})
    assert [row["column"] for row in tick()["drift"] if row["drifted"]] == ["moved"]


@pytest.mark.soak
def test_a_reused_network_never_trained_on_the_rows_that_judge_it(pipeline, tmp_path, monkeypatch):
    """Without `data.time`, so the partitions give the order."""
    features = FEATURES | {"text": ["keyword"], "grams": 512, "linear_score": True}
    _, tick = pipeline(
        {"label": "click"}, features=features, retrain={"window": "P5D", "gate": {"max_relative_loss": 110}}
    )
    save, roles, layers = reuse.Reuse.save, [], []

    def watched_save(self, trained, folder):
        def rows(stage, kind, column):
            return np.concatenate([part.read()[column].to_numpy() for part in parts_of(stage, kind)])

        roles.append(
            {kind: set(rows(trained.featurised, kind, "field_0")) for kind in ("fit", "held_out", "valid", "test")}
        )
        layers.append(trained.network.layers(EMBEDDINGS)[0])
        return save(self, trained, folder)

    for day in range(7):  # a text of its own for each row
        table = drifting_day(day, 1_500)
        keywords = pa.array([f"{word} {day}x{n}" for n, word in enumerate(table["keyword"].to_pylist())])
        write_day(str(tmp_path / "log"), day, table.drop_columns("keyword").append_column("keyword", keywords))
    monkeypatch.setattr(reuse.Reuse, "save", watched_save)
    modes = {5: "warm", 6: "keep", 7: "warm"}
    outcomes = [tick(f"retrain.network={mode}", as_of=date_of(day)) for day, mode in modes.items()]
    assert [(each["status"], each["network"]) for each in outcomes] == [
        ("promoted", n) for n in ("scratch", "keep", "warm")
    ]
    for number, later in enumerate(roles):
        trained_on = set().union(*(each["fit"] for each in roles[: number + 1]))
        assert trained_on.isdisjoint(later["held_out"] | later["valid"] | later["test"])
    assert len(roles[0]["held_out"] & roles[1]["held_out"]) > 400
    assert np.array_equal(layers[0].table[:512], layers[1].table[:512])
    assert layers[0].table[:512].any()
    cold, _, warm = (each["report"]["curves"]["embeddings"] for each in outcomes)
    assert len(warm) > 1
    assert warm[0] < cold[0]
    assert tick("retrain.network=keep", "forest.rounds=5", as_of=date_of(5))["network"] == "scratch"


@pytest.mark.soak
def test_a_tick_that_fires_twice_overruns_and_is_restarted_makes_one_version(pipeline, tmp_path):
    file, tick = pipeline({"label": "click"}, features=FEATURES)
    write_day(str(tmp_path / "log"), 0, drifting_day(0, 3_000))
    arguments = [sys.executable, "-m", "embedforest", "schedule", file, "--cron", "* * * * * *"]
    arguments += ["--timezone", "Asia/Tokyo", *(f"--set={each}" for each in SETTINGS)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(arguments, **output) as scheduler:
        try:
            assert "JST" in scheduler.stdout.readline()
            assert any(line.startswith("featurise: done") for line in scheduler.stdout)
            (running,) = psutil.Process(scheduler.pid).children()
            running.suspend()
            assert tick() == {"status": "busy"}
        finally:
            for process in [*psutil.Process(scheduler.pid).children(), scheduler]:
                process.kill()
    with subprocess.Popen(arguments, **output) as scheduler:
        try:
            lines = list(iter(lambda: (line := scheduler.stdout.readline()) * ("unchanged" not in line), ""))
        finally:
            scheduler.terminate()
    assert "prepare: reused from an earlier run\n" in lines
    assert sum("Version 1 is promoted" in line for line in lines) == 1
    assert len(versions_of(tmp_path.name)) == 1
    runs = mlflow.search_runs(experiment_names=[tmp_path.name], output_format="list")
    assert [run.info.status for run in runs if "mlflow.parentRunId" not in run.data.tags] == ["FINISHED"]
