"""A model with a history, through every way of scoring and of sending events."""

import json
import pickle
import re

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import yaml
from sklearn.metrics import average_precision_score, log_loss

import embedforest
from embedforest import InputError, StaleHistoryWarning
from embedforest.commands.init import write_pipeline
from embedforest.commands.plan import plan_pipeline
from embedforest.commands.predict import predict_files
from embedforest.history.live import History
from embedforest.model.saved import save_model
from embedforest.spec import load_pipeline
from tests.history.conftest import DAY, DELAY, seconds_of

pytestmark = pytest.mark.filterwarnings("error::embedforest.StaleHistoryWarning")


def predict_command(model_folder, source, tmp_path, **options):
    out = tmp_path / "scores.parquet"
    options = {name: str(value) if name == "history" else value for name, value in options.items()}
    predict_files(str(model_folder), str(source), str(out), **options)
    return pq.read_table(out)


def test_the_history_finds_frauds_and_the_shipped_state_gives_the_reports_figures(cards, model, expected):
    _, report, known, later = cards
    test = known[-report["rows"]["test"] :]
    served = report["models"][report["served"]]
    assert log_loss(test["y"], model.predict(test)) == pytest.approx(served["loss"], rel=1e-4)
    assert average_precision_score(later["y"], expected) > 0.6 > 4 * np.mean(later["y"])
    assert report["history"]["events"] == pytest.approx(len(known), abs=2)


def test_a_row_is_scored_alike_whether_or_not_it_and_later_events_are_known(cards, model, expected):
    later, times = cards[3][:600], seconds_of(cards[3][:600])
    found, labelled = [], 0
    for row, time in zip(later.to_pylist(), times, strict=True):
        arrived = int(np.searchsorted(times, time - DELAY))
        model.observe(later[labelled:arrived])
        found.append(model.predict_one(row))
        model.observe({name: [value] for name, value in row.items() if name != "y"})
        labelled = arrived
    assert labelled > 100
    np.testing.assert_allclose(found, expected[:600], rtol=1e-9)


def test_a_label_counts_only_after_the_delay(cards, model, expected):
    later = cards[3]
    model.observe(later.set_column(4, "y", [np.ones(len(later), np.int8)]))
    found, young = model.predict(later), seconds_of(later) <= seconds_of(later)[0] + DELAY
    np.testing.assert_array_equal(found[young], expected[young])
    assert found[~young].mean() > 2 * expected[~young].mean()


def test_tables_candidates_threads_copies_and_explanations_agree(cards, model, expected):
    later = cards[3]
    texts = {name: later[name].cast(pa.string()) for name in later.column_names}
    model.observe({name.upper(): column for name, column in texts.items()})
    model.observe(later.to_pandas())
    assert model.live_history.status()["events"] == pytest.approx(len(cards[2]) + len(later), rel=0.01)
    np.testing.assert_array_equal(model.predict(texts, threads=2), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(later), expected)
    shared = later.select(["at", "card"])[-1:].to_pylist()[0]
    offers = later.select(["shop", "amount"])[:30]
    each = [model.predict_one(row | shared) for row in offers.to_pylist()]
    np.testing.assert_allclose(model.predict(offers, shared=shared), each, rtol=1e-9)
    explained = model.explain(later[:300])
    np.testing.assert_allclose(1 / (1 + np.exp(-explained.scores)), expected[:300], rtol=1e-5)
    assert np.ptp(explained.base) < 1e-3
    assert np.abs(explained.contributions).mean(axis=0).argmax() == explained.columns.index("shop")


def test_the_predict_command_takes_a_log_that_may_hold_its_rows(cards, expected, tmp_path, monkeypatch):
    folder, later = cards[0], cards[3]
    for module in ("datasets.history.scoring", "commands.predict_history"):
        monkeypatch.setattr(f"embedforest.{module}.SHARD_ROWS", 1_500)
    order = np.random.default_rng(0).permutation(len(later))
    pyarrow.csv.write_csv(later.take(order).drop_columns("y"), tmp_path / "rows.csv")
    for log in ("log", "log/later.parquet", "log/*.parquet"):
        found = predict_command(folder / "out/model", tmp_path / "rows.csv", tmp_path, history=folder / log)
        np.testing.assert_allclose(found["prediction"], expected[order], rtol=1e-9)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rows.csv", "scores.parquet"]
    for options in ({}, {"history": folder / "log/known.parquet"}):
        with pytest.warns(StaleHistoryWarning, match="--history"):
            predict_command(folder / "out/model", tmp_path / "rows.csv", tmp_path, **options)


def test_rows_older_than_the_models_state_need_the_whole_log(cards, model, expected, tmp_path):
    folder, _, known, _ = cards
    old = model.predict(known)
    model.live_history._state.settle(seconds_of(known)[-1] - 10.0 * DAY, max_idle_keys=1_000)
    save_model(model, str(tmp_path / "model"))
    later = folder / "log/later.parquet"
    found = predict_command(tmp_path / "model", later, tmp_path, history=folder / "log")
    np.testing.assert_allclose(found["prediction"], expected, rtol=1e-9)
    found = predict_command(tmp_path / "model", folder / "log/known.parquet", tmp_path, history=folder / "log")
    np.testing.assert_allclose(found["prediction"], old, rtol=1e-9)
    with pytest.raises(InputError, match="whole log"):
        predict_command(tmp_path / "model", folder / "log/known.parquet", tmp_path, history=later)


def test_mlflows_model_reads_the_shared_state(cards, expected, tmp_path, monkeypatch):
    import mlflow

    folder, report, _, later = cards
    monkeypatch.setenv("EMBEDFOREST_STATE", str(tmp_path))
    pyfunc = mlflow.pyfunc.load_model(report["mlflow"]["model_uri"])
    embedforest.load(folder / "out/model", state=tmp_path).observe(later)
    np.testing.assert_array_equal(pyfunc.predict(later.drop_columns("y").to_pandas()), expected)


def test_bad_events_name_the_column_and_change_nothing(cards, model):
    rows, before = cards[3][:3].to_pydict(), model.live_history.status()
    for change in (
        {"at": [None] * 3},
        {"at": ["soon"] * 3},
        {"amount": ["a", 1, 2]},
        {"y": [0, 1, 2]},
        {"card": [[1]] * 3},
    ):
        with pytest.raises(InputError, match=f"'{next(iter(change))}'"):
            model.observe(rows | change)
    with pytest.raises(InputError, match="no column 'shop'"):
        model.observe({name: rows[name] for name in ("at", "card", "amount")})
    with pytest.raises(InputError, match="'at' is missing"):
        model.predict_one(cards[3][:1].to_pylist()[0] | {"at": None})
    assert model.live_history.status() == before


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("sizes", lambda sizes: sizes + 1),
        ("sizes", lambda sizes: sizes + np.append([-1_000, 1_000], np.zeros(len(sizes) - 2, int))),
        ("keys", lambda keys: keys * 0 + 5),
        ("settled", lambda settled: settled[:, 1:]),
        ("entries", lambda entries: entries.astype(np.float32)),
        ("event_spans", np.ravel),
    ],
)
def test_a_damaged_state_is_refused(model, name, damage, tmp_path, monkeypatch):
    arrays = model.live_history.to_arrays()
    monkeypatch.setattr(History, "to_arrays", lambda _: arrays | {name: damage(arrays[name])})
    save_model(model, str(tmp_path))
    with pytest.raises(InputError, match="damaged"):
        embedforest.load(tmp_path)


def test_init_suggests_a_history_and_plan_counts_its_columns(cards, tmp_path):
    write_pipeline(str(cards[0] / "log"), "y", str(tmp_path / "pipeline.yaml"))
    (suggested,) = re.findall(r"^#   (.*)", (tmp_path / "pipeline.yaml").read_text(), re.MULTILINE)
    history = yaml.safe_load(suggested)["history"]
    assert "card" in history["keys"]
    assert history["values"] == ["amount"]
    stored = [
        sum(stage.stored for stage in plan_pipeline(load_pipeline(tmp_path / "pipeline.yaml", overrides)))
        for overrides in ([], [f"features.history={json.dumps(history)}"])
    ]
    assert stored[1] > stored[0]
