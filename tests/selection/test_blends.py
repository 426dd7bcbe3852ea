"""The linear score, the layer over leaves, the blend and the segment mix, as models like any other."""

import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

import embedforest
from embedforest import InputError
from embedforest.selection.blending import Judge, fit_blend, mean_mixes
from embedforest.selection.leaf_layer import fit_leaf_layer
from embedforest.tasks.binary import Binary
from embedforest.tasks.registry import TASKS
from embedforest.tasks.regression import Regression
from embedforest.tasks.target import WeightedLabels
from embedforest.trees import Forest
from tests.conftest import QUICK
from tests.trees.test_fuzzy_kernels import random_bin_indices, random_nodes


@pytest.fixture
def retrain(clicks, tmp_path, untracked):
    """Train on the click log again, reusing its finished stages."""
    shutil.copytree(clicks[0] / "out/work", tmp_path / "work")
    return lambda *settings: embedforest.train(clicks[0] / "pipeline.yaml", tmp_path, [*QUICK, *settings])


@pytest.mark.parametrize("name", ["linear", "leaf_linear", "blend"])
def test_any_model_can_be_saved_and_scores_as_reported(retrain, clicks, tmp_path, name):
    report, test = retrain(f"serving.model={name}"), pq.read_table(clicks[0] / "test.parquet").to_pandas()
    model, entry = embedforest.load(tmp_path / "model"), report["models"][name]
    assert report["served"] == name
    assert model.n_trees == entry["trees"]
    test["p"] = model.predict(test)
    assert entry["loss"] == pytest.approx(metrics.log_loss(test.click, test.p), abs=1e-6)
    for segment, rows in test.groupby("match_type"):
        assert entry["segments"][segment]["loss"] == pytest.approx(metrics.log_loss(rows.click, rows.p), abs=1e-6)


def test_an_unknown_model_is_refused_with_the_choices(retrain):
    with pytest.raises(InputError, match=r"serving\.model is 'deep_crossing', but this run can serve linear, "):
        retrain("serving.model=deep_crossing", "forest.engine=lightgbm", "blends.segments=0")


def test_losses_cover_every_test_row_when_other_metrics_read_a_sample(retrain, clicks, monkeypatch):
    monkeypatch.setattr("embedforest.selection.figures.METRIC_ROWS", 1_000)
    report, whole = retrain(), clicks[1]
    assert (report["metric_rows"], whole["metric_rows"]) == (1_000, 3_000)
    for name, entry in report["models"].items():
        assert entry["loss"] == whole["models"][name]["loss"]
        assert entry["auc"] != whole["models"][name]["auc"]
        assert sum(segment["rows"] for segment in entry["segments"].values()) == 1_000


def weighted_labels_of(labels):
    return WeightedLabels(labels.astype(np.float32), np.ones(len(labels), np.float32), np.arange(len(labels)))


def test_the_leaf_layer_learns_what_leaves_miss_and_is_not_flattered_by_noise():
    rng, target = np.random.default_rng(0), Binary(["0", "1"])
    true, bin_indices = Forest(random_nodes(rng, [8] * 20, 1)), random_bin_indices(rng, 40_000)
    timid = Forest.combine([(true, 0.2, 0)], true.n_columns, [0])
    labelled = weighted_labels_of(rng.logistic(size=len(bin_indices)) < true.predict_binned(bin_indices)[:, 0])
    seen, fresh = slice(20_000), slice(20_000, None)

    def loss_of(forest, rows):
        return target.loss(forest.predict_binned(bin_indices[rows]), labelled.take(rows))

    def layered(forest):
        return fit_leaf_layer(
            target, forest, bin_indices[seen], forest.predict_binned(bin_indices[seen]), labelled.take(seen)
        )

    layer, _ = layered(timid)
    assert np.array_equal(layer.nodes.threshold, timid.nodes.threshold)
    assert loss_of(layer, fresh) - loss_of(true, fresh) < 0.3 * (loss_of(timid, fresh) - loss_of(true, fresh))
    layer, held_out = layered(true)
    assert loss_of(layer, seen) < loss_of(true, seen) < target.loss(held_out, labelled.take(seen)) + 2e-5


def test_a_blend_averages_independent_errors_and_drops_a_useless_model():
    rng = np.random.default_rng(0)
    y = rng.normal(size=5_000)
    scores = [(y + rng.normal(0, 0.3, len(y)))[:, None] for _ in range(2)] + [rng.normal(size=(len(y), 1))]
    weights = fit_blend(Judge(Regression(), weighted_labels_of(y)), scores, mean_mixes(3)).weights
    assert weights == pytest.approx([0.48, 0.48, 0], abs=0.11)


def customers(rows, seed):
    """Customers 7 and 8 have rules of their own, and the customer is not a feature."""
    rng = np.random.default_rng(seed)
    customer, (x, z) = rng.choice([7, 8, 9, 10], rows, p=[0.6, 0.15, 0.24, 0.01]), rng.normal(size=(2, rows))
    logit = x + np.select([customer == 7, customer == 8], [z, -3 * z])
    return pd.DataFrame({"customer": customer, "x": x, "z": z, "y": rng.logistic(size=rows) < logit})


def test_large_segments_get_their_own_models_and_new_ones_the_global(fit):
    train, test = customers(10_000, 0), customers(3_000, 1)
    settings = {"features": {"numeric": ["x", "z"]}, "test": test, "segment": "customer"}
    report, model = fit(train, **settings)
    mix, overall = (report["models"][name]["segments"] for name in ("segment_mix", "two_step_lightgbm"))
    assert report["served"] == "segment_mix"
    assert mix["8"]["loss"] < 0.7 * overall["8"]["loss"]
    assert 1 > mix["7"]["own_weight"] > mix["8"]["own_weight"] > mix["10"]["own_weight"] == 0
    predictions = model.predict(test)
    assert report["models"]["segment_mix"]["loss"] == pytest.approx(metrics.log_loss(test.y, predictions), abs=1e-6)

    assert [model.predict_one(row) for row in test[:50].to_dict("records")] == pytest.approx(predictions[:50])
    eights = model.predict(test.assign(customer=8))
    assert np.array_equal(model.predict(test[["x", "z"]], shared={"customer": "8"}), eights)
    assert model.predict_one({"x": test.x[0], "z": test.z[0], "customer": 8.0}) == pytest.approx(eights[0])
    expected = fit(train, overrides=["serving.model=two_step_lightgbm"], **settings)[1].predict(test)
    for other in (10, "new", None):
        assert np.array_equal(model.predict(test.assign(customer=other)), expected)
    for score in (lambda: model.predict(test[["x", "z"]]), lambda: model.predict_one({"x": 0, "z": 0})):
        with pytest.raises(InputError, match="no column 'customer'"):
            score()


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression", "ranking"])
def test_weighted_gradients_match_finite_differences(task):
    rng, target = np.random.default_rng(0), TASKS[task](["a", "b", "c"])
    raw, step = rng.normal(size=(2, 12, target.n_outputs))
    labels, groups, weights = rng.integers(0, 2, 12).astype(np.float32), np.arange(12) // 4, rng.random(12)
    above, below = (weights @ target.row_losses(raw + size * step, labels, groups) for size in (1e-5, -1e-5))
    slope = (target.row_gradients(raw, labels, groups, weights) * step).sum()
    assert slope == pytest.approx((above - below) / 2e-5, rel=1e-6)
