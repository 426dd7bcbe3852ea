"""Retraining from a champion that release 0.1.0 registered. `released/make_registry.py` made it."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.special import logit
from typer.testing import CliRunner

import embedforest
from embedforest import InputError
from embedforest.cli import app
from embedforest.errors import RunError
from embedforest.retraining import retrain as ticks
from embedforest.tracking.registry import pinned, quiet_mlflow
from embedforest.tracking.versions import Versions, rollback

CHAMPION = "models:/released@champion"


@pytest.fixture(autouse=True)
def _registry(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "registry.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in [tmp_path / "mlflow.sql", *tmp_path.rglob("MLmodel")]:
        path.write_text(path.read_text().replace("@PLACE@", str(tmp_path)))
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database:
        database.executescript((tmp_path / "mlflow.sql").read_text())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setattr(quiet_mlflow().tracking._tracking_service.utils, "_tracking_uri", None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ticks, "log_results", lambda tracker, _: {"run_id": tracker.run_id})
    monkeypatch.setattr("embedforest.training.saving.render_page", lambda *_: "")


def retrain(day, *overrides, accept=()):
    return ticks.retrain("pipeline.yaml", None, overrides, f"2024-01-{day:02}", accept)


def rewrite(name, change, since=1):
    for path in sorted(Path("log").glob("*/*.parquet"))[since - 1 :]:
        table = pq.ParquetFile(path).read()
        values = change(table[name].to_numpy() if name in table.column_names else np.arange(len(table)) % 7)
        kept = [column for column in table.column_names if column != name]
        pq.write_table(table.select(kept).append_column(name, [values]), path)


def failures(outcome):
    return {check["name"]: check["reason"] for check in outcome["gate"] if not check["passed"]}


def scores_as_released():
    model, rows = embedforest.load(CHAMPION), pq.read_table("log/date=2024-01-10/part.parquet")
    released = json.loads(Path("last_day_scores.json").read_text())
    np.testing.assert_allclose(model.explain(rows).scores, logit(model.predict(rows)), atol=1e-6)
    return np.allclose(model.predict(rows), released, rtol=0, atol=1e-6)


@pytest.mark.parametrize("network", ["scratch", "warm", "keep"])
def test_retraining_goes_on_from_it_and_rolls_back_to_it(network):
    assert scores_as_released()
    outcome = retrain(9, f"retrain.network={network}")
    assert (outcome["status"], outcome["version"], outcome["network"]) == ("promoted", 2, network)
    assert "loss" in [check["name"] for check in outcome["gate"]]
    assert not scores_as_released()
    assert rollback("pipeline.yaml").endswith("is now version 1; it was 2.")
    assert scores_as_released()


def test_mlflow_loads_it_in_a_process_that_has_imported_this_package():
    rows = pq.read_table("log/date=2024-01-10/part.parquet").to_pandas()
    scores = quiet_mlflow().pyfunc.load_model(CHAMPION).predict(rows)
    np.testing.assert_allclose(scores, json.loads(Path("last_day_scores.json").read_text()), atol=1e-6)


def test_changed_and_new_columns_wait_to_be_accepted():
    """The released champion has no profile of its columns, and its successor has one."""
    rewrite("amount", lambda values: 100 * values)
    rewrite("extra", lambda values: values)
    added = "features.numeric=[amount, rank, extra]"
    held = retrain(9, added)
    assert (held["status"], list(failures(held))) == ("rejected", ["columns"])
    assert failures(held)["columns"].endswith("--accept amount --accept extra")
    assert [row["column"] for row in held["drift"] if row["drifted"]] == ["amount"]

    accept = ["--accept", "amount", "--accept", "extra"]
    CliRunner().invoke(
        app, ["retrain", "pipeline.yaml", "--as-of=2024-01-09", "--set", added, *accept], catch_exceptions=False
    )
    assert pinned(CHAMPION)[1:] == ("3", ["amount", "extra"])

    rewrite("shop", lambda values: 0 * values, since=10)
    with pytest.raises(RunError, match="version 3, is 2 days old"):
        retrain(11, added, "retrain.max_champion_age=P1D")
    reason = failures(json.loads(Path("runs/released/tick.json").read_text()))["columns"]
    assert reason.endswith("run retrain with --accept shop")
    assert retrain(11, added) == {"status": "unchanged", "version": 4}


def test_renamed_labels_are_refused_before_any_work_until_accepted():
    rewrite("click", lambda values: np.array(["legit", "fraud"])[values])
    with pytest.raises(InputError, match=r"'click' has classes that the champion doesn't know.*--accept click"):
        retrain(9)
    assert not Path("runs/released", ticks.WORK).exists()
    assert retrain(9, "data.positive=fraud", accept=["click"])["status"] == "promoted"
    assert Versions("released").champion().tags["accepted_columns"] == '["click", "label"]'


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda values: 1 - values, "seems reversed"),
        (lambda values: values * (np.arange(len(values)) % 4 == 0), "is positive in"),
    ],
)
def test_a_label_that_broke_for_a_whole_window_is_held_back(change, cause):
    rewrite("click", change)
    assert f"'click' {cause}" in failures(retrain(11))["columns"]


def test_a_column_that_the_champion_cant_read_waits_to_be_accepted():
    rewrite("rank", lambda values: np.where(values > 0, "high", "low"))
    moved = ["features.numeric=amount", "features.category=[shop, rank]"]
    assert failures(retrain(9, *moved))["columns"].endswith("--accept rank")
    assert retrain(9, *moved, accept=["rank"])["status"] == "promoted"
