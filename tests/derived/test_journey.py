"""One model with vectors, a sequence and pretrained words: what it learns, and every way of using it."""

import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from benchmarks.accuracy.kind_logs import list_column, write_set
from sklearn.metrics import log_loss

import embedforest
from embedforest import InputError
from embedforest.commands.init import write_pipeline
from embedforest.commands.plan import plan_pipeline
from embedforest.commands.predict import predict_files
from embedforest.model.compatibility import changed_inputs
from embedforest.model.saved import save_model
from embedforest.retraining import drift
from embedforest.retraining.retrain import retrain
from embedforest.serving.bodies import answer_arrow, answer_json
from embedforest.spec import load_pipeline
from embedforest.tracking.registry import quiet_mlflow
from tests.conftest import QUICK, command
from tests.derived.conftest import FEATURES, LENGTH, SYNONYMS, kinds_log

SETTINGS = [*QUICK, "blends.enabled=false"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, encoder, tracking_uri):
    """The encoder is named relative to the pipeline file, and is gone by the time that the model scores."""
    folder = tmp_path_factory.mktemp("kinds")
    shutil.copytree(encoder, folder / "encoder")
    pipeline = write_set(folder, kinds_log(8_000, 0), FEATURES | {"pretrained": "encoder"})
    report = embedforest.train(pipeline, folder / "out", SETTINGS)
    shutil.rmtree(folder / "encoder")
    return folder, report


@pytest.fixture(scope="module")
def model(run):
    return embedforest.load(run[0] / "out/model")


@pytest.fixture(scope="module")
def rows(model):
    """With missing values, unknown items and words, and a very long list."""
    rows = kinds_log(12, 1).select(model.columns).to_pylist()
    rows[0] = dict.fromkeys(rows[0]) | {"price": 0.5}
    rows[1] |= {"recent_items": [], "item_vector": None, "title": "Ünknöwn 中文"}
    rows[2] |= {"recent_items": [999, 3, 998], "item_id": 999}
    rows[3] |= {"recent_items": [*range(60)] * 50, "query_vector": [0.0] * LENGTH}
    return rows


def excess_loss(model, table):
    return log_loss(table["y"], model.predict(table)) - log_loss(table["y"], table["chance"])


def test_it_comes_close_to_the_true_probabilities(model):
    table = kinds_log(5_000, 2)
    assert log_loss(table["y"], np.full(len(table), 0.4)) - log_loss(table["y"], table["chance"]) > 0.15
    assert excess_loss(model, table) < 0.025


def test_it_knows_words_that_only_the_encoder_saw(model):
    table = kinds_log(5_000, 3, synonyms=range(SYNONYMS - 3, SYNONYMS))
    unknown = table.set_column(0, "title", pa.array(["qqqq"] * len(table)))
    assert excess_loss(model, table) < excess_loss(model, unknown) - 0.02


def test_the_order_of_a_sequence_counts(model):
    table = kinds_log(500, 4).drop_columns(["item_id", "recent_items"])
    last, first = (
        model.predict(table, shared={"item_id": 8, "recent_items": items}).mean()
        for items in ([4, 12, 16, 20, 8], [8, 4, 12, 16, 20])
    )
    assert last > first + 0.04


def test_every_interface_gives_one_score(run, model, rows, tmp_path):
    table = pa.Table.from_pylist(rows)
    expected, frame = model.predict(table).tolist(), table.to_pandas()
    assert np.isfinite(expected).all()
    assert [*map(model.predict_one, rows)] == pytest.approx(expected, abs=1e-15)
    assert model.predict(frame).tolist() == expected
    assert json.loads(answer_json(model, json.dumps({"rows": rows}).encode()).content)["predictions"] == expected
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    answer = answer_arrow(model, sink.getvalue().to_pybytes()).content
    assert pa.ipc.open_stream(answer).read_all()["prediction"].to_pylist() == expected
    assert quiet_mlflow().pyfunc.load_model(run[1]["mlflow"]["model_uri"]).predict(frame).tolist() == expected

    pq.write_table(table, tmp_path / "rows.parquet")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    type(frame)(rows).to_csv(tmp_path / "rows.csv")
    for name in ("rows.parquet", "rows.jsonl", "rows.csv"):
        predict_files(str(run[0] / "out/model"), str(tmp_path / name), str(tmp_path / "scores.parquet"))
        assert pq.read_table(tmp_path / "scores.parquet")["prediction"].to_pylist() == expected


def test_candidates_share_a_sequence_a_vector_and_a_text(model, rows):
    shared = {name: rows[5][name] for name in ("recent_items", "query_vector", "title")}
    candidates = pa.Table.from_pylist(rows).drop_columns([*shared])
    expected = [model.predict_one(row | shared) for row in rows]
    assert model.predict(candidates, shared=shared) == pytest.approx(expected, abs=1e-15)


def test_explanations_credit_each_column(run, model):
    explained = model.explain(kinds_log(300, 5))
    sizes = dict(zip(explained.columns, np.abs(explained.contributions).mean(axis=0), strict=True))
    assert np.ptp(explained.base) < 1e-3
    assert min(size for name, size in sizes.items() if name != "price") > 3 * sizes["price"]
    assert "recent_items" in (run[0] / "out/report.html").read_text()


def test_scoring_imports_no_encoder(run):
    code = f"""
import sys, embedforest
model = embedforest.load({str(run[0] / "out/model")!r})
model.predict_one(dict.fromkeys(model.columns))
assert not {{"torch", "transformers", "sentence_transformers", "sklearn"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("number", range(3))
def test_a_deriver_with_an_array_cut_short_is_refused(model, tmp_path, number):
    derived = model.featuriser.derived
    for name, array in derived.derivers[number].arrays().items():
        derivers = [*derived.derivers]
        derivers[number] = dataclasses.replace(
            derivers[number], **{name: array[:, :-1] if array.ndim > 3 else array[1:]}
        )
        featuriser = dataclasses.replace(model.featuriser, derived=dataclasses.replace(derived, derivers=derivers))
        save_model(dataclasses.replace(model, featuriser=featuriser), str(tmp_path))
        if array.size:
            with pytest.raises(InputError, match="damaged"):
                embedforest.load(tmp_path)


def test_another_encoders_vectors_show_as_drift(model):
    old, new = kinds_log(4_000, 6), kinds_log(1_000, 7)
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(LENGTH, LENGTH)))[0]  # which keeps every norm
    turned = list_column(np.array(new["item_vector"].to_pylist()) @ turn)
    samples = (old, new.set_column(new.column_names.index("item_vector"), "item_vector", turned))
    found = drift.drift_rows(
        model.featuriser, *(drift.in_file_order(model.featuriser.inputs, each) for each in samples)
    )
    assert [row["column"] for row in found if row["drifted"]] == ["item_vector"]
    assert {row["kind"] for row in found} == {"text", "sequence", "category", "numeric", "vector"}


def test_a_vector_of_a_new_length_would_break_callers(model):
    inputs = model.featuriser.inputs
    inputs = dataclasses.replace(inputs, added=inputs.added | {"vector": {"query_vector": LENGTH, "item_vector": 8}})
    other = dataclasses.replace(model, featuriser=dataclasses.replace(model.featuriser, inputs=inputs))
    assert [*changed_inputs(model, other)] == ["item_vector"]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_init_finds_the_vectors_and_the_sequence(tmp_path, suffix):
    frame = kinds_log(1_000, 0).drop_columns("chance").to_pandas()
    frame["user_id"] = np.random.default_rng(0).integers(60, size=len(frame))  # numbered as the items are
    getattr(frame, f"to_{suffix}")(tmp_path / f"log.{suffix}", index=False)
    write_pipeline(str(tmp_path / f"log.{suffix}"), "y", str(tmp_path / "pipeline.yaml"))
    features = yaml.safe_load((tmp_path / "pipeline.yaml").read_text())["features"]
    assert (features["vector"], features["sequence"]) == (FEATURES["vector"], FEATURES["sequence"])
    assert plan_pipeline(load_pipeline(tmp_path / "pipeline.yaml"))[0].stored > 1_000 * 2 * LENGTH * 3


def test_retraining_keeps_the_kinds_and_warms_the_network(tmp_path, encoder, monkeypatch, capsys):
    monkeypatch.setattr("embedforest.retraining.retrain.log_results", lambda tracker, _: {"run_id": tracker.run_id})
    monkeypatch.setattr("embedforest.training.saving.render_page", lambda *_: "")
    settings = {
        "name": "kinds",
        "data": {"train": "log", "label": "y", "time": "order", "test_share": 0.2},
        "features": FEATURES | {"pretrained": str(encoder)},
        "retrain": {"network": "warm", "gate": {"max_latency_ratio": 1_000}},
    }
    (tmp_path / "pipeline.yaml").write_text(yaml.safe_dump(settings))
    (tmp_path / "log").mkdir()
    for part in range(2):
        table = kinds_log(2_000, part).append_column("order", [np.arange(2_000) + 2_000 * part])
        pq.write_table(table, tmp_path / f"log/{part}.parquet")
        assert retrain(str(tmp_path / "pipeline.yaml"), None, SETTINGS, None)["status"] == "promoted"
    assert "".join(capsys.readouterr()).count("The network trains from scratch") == 1


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_two_ray_workers_train_as_one_does(run, model, encoder, tmp_path):
    workers = ["network.workers=2", "forest.workers=2", "data.shard_rows=3000", f"features.pretrained={encoder}"]
    done = command("train", run[0] / "pipeline.yaml", "--out", tmp_path, *(f"--set={s}" for s in SETTINGS + workers))
    assert done.returncode == 0, done.stderr
    table = kinds_log(5_000, 2)
    assert excess_loss(embedforest.load(tmp_path / "model"), table) < excess_loss(model, table) + 0.005
