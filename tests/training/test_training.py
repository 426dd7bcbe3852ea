"""A user's journey: train, read the report, load the model and score."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

import embedforest
from embedforest import InputError
from embedforest.commands.predict import predict_files
from embedforest.tasks.metrics import entropy
from embedforest.tracking.registry import quiet_mlflow
from tests.conftest import QUICK, command


def test_the_report_keeps_its_contract_and_the_model_learns(clicks):
    folder, report = clicks
    test = pq.read_table(folder / "test.parquet")
    assert json.loads((folder / "out/report.json").read_text()) == report
    assert report["rows"] == {"train": 20_000, "valid": 3_000, "test": 3_000}
    models = report["models"]
    assert set(models) == {
        *("deep_crossing", "forest_without_embeddings", "two_step_lightgbm", "two_step_xgboost"),
        *("linear", "leaf_linear", "blend", "segment_mix", "factorisation_machine"),
    }
    assert models["deep_crossing"]["relative_loss"] == 100
    assert report["served"] == min(("two_step_lightgbm", "two_step_xgboost"), key=lambda n: models[n]["valid_loss"])
    best = metrics.log_loss(test["click"], test["click_probability"])
    for name, model in models.items():
        share = 1 if name == "factorisation_machine" else 0.96  # it reads no text
        assert best < model["loss"] < share * entropy(model["label_rate"])
        assert model["relative_loss"] == pytest.approx(100 * model["loss"] / models["deep_crossing"]["loss"])
        low, high = model["relative_loss_interval"]
        assert low <= model["relative_loss"] <= high


def test_the_saved_model_gives_the_reported_figures(clicks):
    folder, report = clicks
    test, served = pq.read_table(folder / "test.parquet").to_pandas(), report["models"][report["served"]]
    test["p"] = embedforest.load(folder / "out/model").predict(test)
    assert served["loss"] == pytest.approx(metrics.log_loss(test.click, test.p), abs=1e-6)
    assert served["auc"] == pytest.approx(metrics.roc_auc_score(test.click, test.p), abs=1e-5)
    assert served["average_precision"] == pytest.approx(metrics.average_precision_score(test.click, test.p), abs=1e-5)
    for segment, rows in test.groupby("match_type"):
        assert served["segments"][segment]["loss"] == pytest.approx(metrics.log_loss(rows.click, rows.p), abs=1e-6)


def test_every_form_of_the_rows_scores_alike(clicks):
    folder, _ = clicks
    model, test = embedforest.load(folder / "out/model"), pq.read_table(folder / "test.parquet")
    expected = model.predict(test)
    for form in (test.to_pandas(), pl.from_arrow(test), test.to_pydict()):
        assert np.array_equal(model.predict(form), expected)
    assert np.array_equal(model.predict(test, threads=2), expected)
    assert [model.predict_one(row) for row in test.slice(0, 200).to_pylist()] == pytest.approx(expected[:200], abs=1e-6)
    assert model.predict(test.slice(0, 0)).shape == (0,)


def test_shared_columns_score_as_if_repeated(clicks):
    folder, _ = clicks
    model, ads = embedforest.load(folder / "out/model"), pq.read_table(folder / "test.parquet").to_pandas()
    shared = {"query": ads["query"][7] + " Café", "match_type": "broad", "price": 3.5}
    assert np.array_equal(
        model.predict(ads.drop(columns=list(shared)), shared=shared), model.predict(ads.assign(**shared))
    )


def test_scoring_in_a_new_process_needs_no_training_library(clicks):
    folder, _ = clicks
    script = f"""
import sys, embedforest, pyarrow.parquet as pq
rows = pq.ParquetFile({str(folder / "test.parquet")!r}).read()
print(embedforest.load({str(folder / "out/model")!r}).predict(rows)[0])
print(*{{"torch", "ray", "lightgbm", "xgboost", "mlflow", "sklearn", "pydantic"}} & set(sys.modules))
"""
    score, loaded = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert float(score) == embedforest.load(folder / "out/model").predict(pq.read_table(folder / "test.parquet"))[0]
    assert not loaded


def test_the_predict_command_keeps_order_and_ids(clicks, tmp_path):
    folder, _ = clicks
    test = pq.read_table(folder / "test.parquet")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/_SUCCESS").touch()
    for number, (start, rows) in enumerate([(0, 1_000), (1_000, 0), (1_000, 2_000)]):
        pq.write_table(test.slice(start, rows), tmp_path / f"in/{number}.parquet")
    done = command(
        "predict", folder / "out/model", tmp_path / "in", "--out", tmp_path / "p.parquet", "--keep", "campaign_id"
    )
    assert done.returncode == 0, done.stderr
    scored = pq.read_table(tmp_path / "p.parquet")
    assert scored["campaign_id"] == test["campaign_id"]
    assert np.array_equal(scored["prediction"], embedforest.load(folder / "out/model").predict(test))


def test_a_failed_predict_leaves_the_old_output(clicks, tmp_path):
    folder, _ = clicks
    test = pq.read_table(folder / "test.parquet").to_pandas().assign(price="dear")
    test.to_parquet(tmp_path / "in.parquet")
    predict_files(str(folder / "out/model"), str(folder / "test.parquet"), str(tmp_path / "p.parquet"))
    old = (tmp_path / "p.parquet").read_bytes()
    done = command("predict", folder / "out/model", tmp_path / "in.parquet", "--out", tmp_path / "p.parquet")
    assert done.returncode == 1
    assert "in.parquet: Column 'price' should hold numbers" in done.stderr
    assert "Traceback" not in done.stderr
    assert sorted(os.listdir(tmp_path)) == ["in.parquet", "p.parquet"]
    assert (tmp_path / "p.parquet").read_bytes() == old


def test_the_benchmark_command_logs_its_table(clicks):
    folder, _ = clicks
    done = command("benchmark", folder / "out/model", folder / "test.parquet")
    assert "forest_us" in done.stdout, done.stderr
    (run,) = quiet_mlflow().search_runs(experiment_names=["embedforest-benchmarks"], output_format="list")
    assert run.data.metrics["batch_us"] > 0


def small_log(rows=3_000, seed=0):
    rng = np.random.default_rng(seed)
    x, colour = rng.normal(size=rows), rng.integers(30, size=rows)
    text = [f"{'cheap' if cheap else 'posh'} item {n}" for cheap, n in zip(rng.random(rows) < 0.5, colour, strict=True)]
    signal = np.abs(x) + np.sin(colour) + np.char.startswith(text, "cheap") + rng.normal(0, 0.3, rows)
    return pd.DataFrame({"x": x, "colour": colour, "text": text, "query": np.arange(rows) // 10}), signal


FEATURES = {"numeric": ["x"], "category": ["colour"], "text": ["text"]}
BOTH = ["forest.engine=[lightgbm, xgboost]"]


def with_trees(report):
    """And the network: all but the linear score and the factorisation machine."""
    return [entry for name, entry in report["models"].items() if name not in ("linear", "factorisation_machine")]


def test_regression_predicts_in_the_labels_units(fit):
    (train, y), (test, labelled) = small_log(), small_log(500, 1)
    report, model = fit(
        train.assign(y=y * 1e4 + 1e6), FEATURES, "regression", BOTH, test=test.assign(y=labelled * 1e4 + 1e6)
    )
    rmse = metrics.root_mean_squared_error(labelled * 1e4 + 1e6, model.predict(test))
    assert report["models"][report["served"]]["rmse"] == pytest.approx(rmse, rel=1e-5)
    assert max(entry["rmse"] for entry in with_trees(report)) < 0.42e4


def test_multiclass_gives_a_probability_a_class(fit):
    (train, y), (test, labelled) = small_log(), small_log(500, 1)
    y, labelled = (np.array(["low", "mid", "high"])[np.digitize(each, [0.8, 1.8])] for each in (y, labelled))
    report, model = fit(train.assign(y=y), FEATURES, "multiclass", BOTH, test=test.assign(y=labelled))
    assert model.classes == ["high", "low", "mid"]
    assert report["models"][report["served"]]["loss"] == pytest.approx(
        metrics.log_loss(labelled, model.predict(test)), 1e-5
    )
    assert min(entry["accuracy"] for entry in with_trees(report)) > 0.7
    assert model.predict_one(test.iloc[0].to_dict()) == pytest.approx(model.predict(test)[0], abs=1e-6)


def test_ranking_reports_ndcg_by_group(fit):
    (train, y), (test, labelled) = small_log(), small_log(500, 1)
    y, labelled = np.digitize(y, [1, 2]), np.digitize(labelled, [1, 2])
    shuffled = train.assign(y=y).sample(frac=1, random_state=0)
    test = test.assign(y=labelled, query=test["query"] + 1_000)
    report, model = fit(shuffled, FEATURES, "ranking", BOTH, test=test, group="query")
    expected = metrics.ndcg_score(2.0 ** labelled.reshape(-1, 10) - 1, model.predict(test).reshape(-1, 10), k=5)
    assert report["models"][report["served"]]["ndcg_at_5"] == pytest.approx(expected, abs=1e-6)
    assert min(entry["ndcg_at_10"] for entry in with_trees(report)) > 0.95


def binary_log(rows=3_000, seed=0):
    frame, signal = small_log(rows, seed)
    return frame.assign(y=signal > 1.3)


def test_the_same_seed_gives_the_same_model(fit):
    log = binary_log()
    first, second, other = (
        fit(log, FEATURES, overrides=[f"seed={seed}"], out=out)[1].predict(log)
        for out, seed in zip("abc", "001", strict=True)
    )
    assert np.array_equal(first, second)
    assert not np.array_equal(first, other)


def test_a_second_run_redoes_only_what_changed(tmp_path, untracked):
    def stages(*overrides):
        before = set(os.listdir(tmp_path / "out/work"))
        pipeline = {"data": {"train": tmp_path / "log.parquet", "label": "y"}, "features": FEATURES}
        embedforest.train(pipeline, tmp_path / "out", [*QUICK, *overrides])
        return {name.split("-")[0] for name in set(os.listdir(tmp_path / "out/work")) - before}

    (tmp_path / "out/work").mkdir(parents=True)
    binary_log().to_parquet(tmp_path / "log.parquet")
    everything = stages()
    assert stages() == set()
    assert stages("forest.lightgbm.max_leaves=3") == {"lightgbm"}
    binary_log(seed=1).to_parquet(tmp_path / "log.parquet")
    assert stages() == everything
    assert len(list((tmp_path / "out/model").glob("forest_*.threshold*"))) == 1


def test_the_papers_recipe_trains_one_network_and_one_forest(fit):
    paper = ["forest.rows=all", "network.head=false", "network.dot_products=false", "network.numbers=embedded"]
    bare = FEATURES | {"counting": False, "overlap": False, "linear_score": False}
    test = binary_log(500, 1)
    report, model = fit(binary_log(), bare, overrides=paper, test=test)
    assert "embeddings" in report["curves"]
    assert "deep_crossing" not in report["curves"]
    assert model.forest.n_columns == 1 + 3 * 32
    assert report["models"]["two_step_lightgbm"]["loss"] == pytest.approx(metrics.log_loss(test.y, model.predict(test)))
    assert report["models"]["two_step_lightgbm"]["auc"] > 0.9


def test_the_forest_can_be_cut_to_a_budget_or_to_the_network(clicks, tmp_path, untracked, monkeypatch):
    def one_microsecond_a_tree(scorer, _):
        return {"one_row_p50_us": 10.0 + getattr(scorer, "n_trees", 0), "batch_us": 1.0}

    folder, _ = clicks
    monkeypatch.setattr("embedforest.stages.evaluate.measure_latency", one_microsecond_a_tree)
    os.symlink(folder / "out/work", tmp_path / "work")

    def train(setting):
        report = embedforest.train(folder / "pipeline.yaml", tmp_path, [*QUICK, "forest.engine=lightgbm", setting])
        assert report["served"] == "two_step_lightgbm"
        assert embedforest.load(tmp_path / "model").forest.n_trees == report["models"]["two_step_lightgbm"]["trees"]
        return report, report["models"]["two_step_lightgbm"]["trees"]

    report, trees = train("serving.budget_us=40")
    assert (
        trees
        == max(cut["trees"] for cut in report["loss_by_trees"] if cut["trees"] <= 30)
        < report["loss_by_trees"][-1]["trees"]
    )
    report, trees = train("serving.match_network=true")
    matching = [
        cut["trees"]
        for cut in report["loss_by_trees"]
        if cut["valid_loss"] <= report["models"]["deep_crossing"]["valid_loss"]
    ]
    assert trees == min(matching, default=report["loss_by_trees"][-1]["trees"])
    with pytest.raises(InputError, match=r"budget_us is 5, but a row takes 10\.0"):
        train("serving.budget_us=5")


def test_columns_are_typed_and_a_leak_is_left_out(tmp_path, fit, capfd):
    log = binary_log().rename(columns={"colour": "colour_id"})
    log = log.assign(
        refund=log.y * np.arange(1.5, len(log) + 1),
        row_id=np.arange(len(log)),
        same=1,
        day=pd.date_range("2024-01-01", periods=len(log), freq="h").astype(str),
        title=log.text + log["query"].astype(str),
    )
    log.to_parquet(tmp_path / "log.parquet")
    done = command("init", tmp_path / "log.parquet", "--label", "y", "--out", tmp_path / "p.yaml")
    assert "refund: left out (it gives the label away)" in done.stderr
    written = embedforest.train(tmp_path / "p.yaml", tmp_path / "init", QUICK)["features"]
    assert written == fit(log)[0]["features"]
    assert "title: text" in capfd.readouterr().err
    assert (written["text"], written["category"], written["timestamp"]) == (["title"], ["colour_id", "text"], ["day"])
    assert "x" in written["numeric"]
    assert "refund" not in written["numeric"]
    assert command("init", tmp_path / "log.parquet", "--label", "y", "--out", tmp_path / "p.yaml").returncode == 1


@pytest.mark.parametrize("kind", ["numeric", "category", "text"])
def test_a_tiny_log_of_one_column_trains(fit, kind):
    report, model = fit(pa.table({"x": np.arange(24) % 4, "y": np.arange(24) % 2}), {kind: ["x"]}, overrides=BOTH)
    assert sum(report["rows"].values()) == 24
    assert 0 < model.predict_one({"x": None}) < 1


@pytest.mark.parametrize("kind", [pa.timestamp("ms"), pa.timestamp("ms", "Asia/Tokyo"), pa.date32()])
def test_a_time_past_the_year_9999_trains(fit, kind):
    forever = np.arange(400) % 2
    days = pa.array(np.where(forever, 5_000_000, 19_000 + np.arange(400) % 7), pa.int32()).cast(pa.date32())
    table = {"until": days.cast(kind), "y": forever}
    _, model = fit(table, {"numeric": ["until"], "timestamp": ["until"]})
    assert np.array_equal(model.predict(pa.table(table)) > 0.5, forever)
