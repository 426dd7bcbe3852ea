"""Labels must not reach their own features, and probabilities must mean what they say."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

from embedforest.datasets.parts import matrix_of
from embedforest.features.folds import Folds
from embedforest.selection.blending import Judge, boosted_mixes, fit_blend, mean_mixes
from embedforest.tasks.binary import Binary
from embedforest.tasks.metrics import entropy, relative_loss
from embedforest.tasks.target import WeightedLabels


def assert_nothing_is_learned_from_random_labels(fit, tmp_path, n_ids):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"a": rng.integers(n_ids, size=30_000), "b": rng.integers(n_ids, size=30_000)})
    report, _ = fit(log.assign(y=rng.random(30_000) < 0.2), {"category": ["a", "b"]}, test_share=0.4)
    # Early stopping can hide a leak from the test rows, so first ask what the training rows' own features know.
    training = pq.read_table(list((tmp_path / "out").glob("work/featurise*/fit*")))
    for feature in np.hstack(
        [matrix_of(training, "bin_indices", np.uint8), matrix_of(training, "linear", np.float32)]
    ).T:
        assert metrics.roc_auc_score(training["label"], feature) < 0.52, "a feature knows its row's own label"
    for model in report["models"].values():
        assert model["auc"] == pytest.approx(0.5, abs=0.02)
        assert model["loss"] == pytest.approx(entropy(model["label_rate"]), rel=0.004)


@pytest.mark.parametrize("n_ids", [10**9, 3_000, 40])
def test_random_labels_give_the_base_rate(fit, tmp_path, n_ids):
    assert_nothing_is_learned_from_random_labels(fit, tmp_path, n_ids)


def test_a_planted_leak_is_caught(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(Folds, "visible", lambda folds, *_: np.ones((folds.count + 1, folds.count), np.float32))
    with pytest.raises(AssertionError, match="own label"):
        assert_nothing_is_learned_from_random_labels(fit, tmp_path, 3_000)


@pytest.mark.parametrize("roles", [{}, {"time": "row"}])
def test_a_rows_label_never_moves_its_own_features(fit, tmp_path, roles, monkeypatch):
    """The priors and bin edges, a few numbers shared by all rows, are held still: each row's own values are at
    stake.
    """
    from embedforest.features import linear

    even_edges = np.append(np.linspace(-1, 1, 254), np.inf).astype(np.float32)
    monkeypatch.setattr(linear, "search_prior_stds", lambda *_: linear.START_PRIOR_STDS)
    monkeypatch.setattr(
        "embedforest.stages.fit_features.quantile_edges", lambda x: np.tile(even_edges, (x.shape[1], 1))
    )
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"id": rng.integers(40, size=900), "row": np.arange(900), "y": rng.random(900) < 0.5})
    log = log.assign(text="w" + log.id.astype(str), name=log.row.astype(str))

    def features(out, frame):
        kinds = {"category": ["id"], "text": ["text"], "combinations": 0}
        fit(
            frame,
            kinds,
            out=out,
            valid=log.assign(id=log.id + 40, row=1_000),
            test=log.assign(id=log.id + 80, row=2_000),
            segment="name",
            **roles,
        )
        parts = [*(tmp_path / out).glob("work/featurise*/fit*"), *(tmp_path / out).glob("work/featurise*/held*")]
        table = pq.read_table(parts).sort_by("segment")
        values = np.hstack([matrix_of(table, "bin_indices", np.uint8), matrix_of(table, "linear", np.float32)])
        return pd.DataFrame(values, table["segment"].to_numpy().astype(int))

    moved = (features("before", log) != features("after", log.assign(y=log.y ^ (log.row == 450)))).any(axis=1)
    assert not moved[450]
    assert moved.sum() > 100
    if roles:
        assert not moved[moved.index < 450].any()


def rare_log(rows, seed):
    rng = np.random.default_rng(seed)
    x, shop = rng.normal(size=rows), rng.integers(50, size=rows)
    return pd.DataFrame({"x": x, "shop": shop, "y": rng.random(rows) < 0.0062 * np.exp(0.8 * x + 0.8 * np.sin(shop))})


def test_down_sampled_negatives_are_corrected_exactly_once(fit, tmp_path):
    test = rare_log(40_000, 1)
    features = {"numeric": ["x"], "category": ["shop"]}
    report, model = fit(
        rare_log(150_000, 0), features, overrides=["forest.engine=[lightgbm, xgboost]"], test=test, negative_rate=0.1
    )
    kept = sum(pq.read_metadata(part).num_rows for part in (tmp_path / "out").glob("work/prepare*/train*"))
    assert kept == pytest.approx(0.109 * report["rows"]["train"], rel=0.05)
    means = [model.predict(test).mean(), np.mean([model.predict_one(row) for row in test[:5_000].to_dict("records")])]
    assert means + [entry["mean_prediction"] for entry in report["models"].values()] == pytest.approx(
        [0.01] * (2 + len(report["models"])), rel=0.1
    )


def test_clicks_of_impressions_predict_the_rate(fit):
    rng = np.random.default_rng(0)
    ad, shown = rng.integers(20, size=2_000), rng.integers(0, 500, 2_000)
    log = pd.DataFrame({"ad": ad, "shown": shown, "y": rng.binomial(shown, 0.01 + ad / 200)})
    report, model = fit(log, {"category": ["ad"]}, overrides=["forest.engine=[lightgbm, xgboost]"], impressions="shown")
    assert model.predict({"ad": np.arange(20)}) == pytest.approx(0.01 + np.arange(20) / 200, abs=0.006)
    assert report["rows_without_label"] == (shown == 0).sum()


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_weights_count_whatever_their_unit(fit, unit):
    y = np.arange(4_000) % 2
    _, model = fit(pd.DataFrame({"x": 1.0, "y": y, "w": (1 + 3 * y) * unit}), {"numeric": ["x"]}, weight="w")
    assert model.predict_one({"x": 1}) == pytest.approx(0.8, abs=0.03)


def binary_truth(logits, rng):
    n = len(logits)
    return WeightedLabels(
        (rng.random(n) < 1 / (1 + np.exp(-logits))).astype(np.float32), np.ones(n, np.float32), np.arange(n)
    )


def test_calibration_is_applied_only_when_it_is_needed():
    rng, target = np.random.default_rng(0), Binary(["0", "1"])
    logits = rng.normal(-1, 1, 20_000)
    labelled = binary_truth(logits, rng)
    assert fit_blend(Judge(target, labelled), [logits[:, None]], mean_mixes(1))[:2] == ([1.0], 0.0)
    weights, bias, *_ = fit_blend(Judge(target, labelled), [2 * logits[:, None] + 1], mean_mixes(1))
    assert [*weights, bias] == pytest.approx([0.5, -0.5], abs=0.05)


def test_a_blend_adds_what_two_models_learned_apart_and_drops_noise():
    rng, target = np.random.default_rng(0), Binary(["0", "1"])
    a, b, noise = rng.normal(size=(3, 20_000, 1))
    labelled = binary_truth((a + b)[:, 0], rng)
    assert fit_blend(Judge(target, labelled), [a, b, 0 * a], boosted_mixes()).weights[:2] == pytest.approx(
        [1, 1], abs=0.05
    )
    assert fit_blend(Judge(target, labelled), [a + b, noise, 0 * a], boosted_mixes()).weights[1] == 0


def test_weighted_metrics_equal_those_of_repeated_rows():
    rng, target = np.random.default_rng(0), Binary(["0", "1"])
    raw, shown = rng.normal(size=(300, 1)), rng.integers(1, 9, 300)
    clicks = rng.binomial(shown, target.predictions(raw))
    found = target.metrics(raw, WeightedLabels(clicks / shown, shown, np.arange(300)))
    labels = np.concatenate([np.arange(n) < k for n, k in zip(shown, clicks, strict=True)])
    scores = np.repeat(target.predictions(raw), shown)
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(labels, scores))
    assert found["normalised_entropy"] == pytest.approx(metrics.log_loss(labels, scores) / entropy(labels.mean()))
    threshold = np.sort(scores[~labels])[::-1][int(0.01 * (~labels).sum())]
    assert found["recall_at_1pct_fpr"] == pytest.approx((scores[labels] > threshold).mean())


def test_the_bootstrap_interval_is_paired():
    rng = np.random.default_rng(0)
    baseline = rng.exponential(size=10_000)
    difference = rng.normal(0, 0.1, 10_000)
    relative, (low, high) = relative_loss(baseline + difference, baseline)
    assert low < relative < high
    assert high - low == pytest.approx(2 * 1.96 * 100 * 0.1 / 100, rel=0.15)
