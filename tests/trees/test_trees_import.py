"""Imported forests reach the same leaves as LightGBM and XGBoost."""

import json

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb

from embedforest.errors import InputError
from embedforest.trees import Forest

N_COLUMNS = 6
ODD_VALUES = [np.nan, 0.0, -0.0, np.inf, -np.inf, 1e-35, -1e-35, 1e-40, -1e-40, 3e38, -3e38]


def table(seed, missing=0.0, n_rows=600):
    """Rows with ties, zeros and very different scales, and a score that depends on them."""
    random = np.random.default_rng(seed)
    X = random.standard_normal((n_rows, N_COLUMNS))
    X[:, 1] = np.round(X[:, 1] * 2)
    X[:, 2] = np.maximum(X[:, 2], 0)
    X[random.random(X.shape) < missing] = np.nan
    score = np.nan_to_num(X, nan=random.normal()) @ random.standard_normal(N_COLUMNS) + random.standard_normal(n_rows)
    return X * [1, 1, 1, 1e-6, 1e9, 1], score


def hard_rows(forest, X, dtype):
    """Rows in which half the values are thresholds, their float32 and float64 neighbours, or odd values."""
    random = np.random.default_rng(0)
    rows = np.tile(X, (2, 1))
    for column in range(N_COLUMNS):
        exact = np.append(forest.nodes.threshold[forest.nodes.feature == column], ODD_VALUES)
        with np.errstate(over="ignore", invalid="ignore"):
            near = [
                np.nextafter(x, x + step * np.float32(1e38)) for x in (exact, exact.astype("f4")) for step in (-1, 0, 1)
            ]
        chosen = random.random(len(rows)) < 0.5
        rows[chosen, column] = random.choice(np.concatenate([*near, ODD_VALUES * 8]), chosen.sum())
    with np.errstate(over="ignore"):
        return rows.astype(dtype)


def train_lightgbm(X, y, rounds=8, **settings):
    settings = {"num_threads": 1, "verbose": -1, "min_data_in_leaf": 2} | settings
    return lgb.train(settings, lgb.Dataset(X, y), rounds)


def train_xgboost(X, y, rounds=8, **settings):
    return xgb.train({"nthread": 1} | settings, xgb.DMatrix(X, y, nthread=1), rounds)


def assert_same_scores(booster, X, **options):
    is_lightgbm = isinstance(booster, lgb.Booster)
    forest = Forest.from_lightgbm(booster) if is_lightgbm else Forest.from_xgboost(booster)
    for dtype in (np.float32, np.float64):
        rows = hard_rows(forest, X, dtype)
        if is_lightgbm:
            expected, tolerance = booster.predict(rows, raw_score=True, num_threads=1, **options), 1e-12
        else:
            expected, tolerance = booster.inplace_predict(rows, predict_type="margin", **options), 1e-5
        np.testing.assert_allclose(forest.predict(rows), expected, rtol=0, atol=tolerance)
        np.testing.assert_allclose(forest.predict(rows[:3]), expected[:3], rtol=0, atol=tolerance)
    return forest


@pytest.mark.parametrize("seed", range(18))
def test_random_lightgbm_models(seed):
    random = np.random.default_rng(seed)
    X, score = table(seed, missing=[0, 0.2][seed % 2])
    missing_type = [{}, {"zero_as_missing": True}, {"use_missing": False}][seed % 3]
    shape = {"num_leaves": random.choice([2, 5, 31, 128, 280]), "max_bin": random.choice([7, 255, 2000])}
    assert_same_scores(train_lightgbm(X, score, random.integers(1, 30), **missing_type, **shape), X)


@pytest.mark.parametrize("seed", range(12))
def test_random_xgboost_models(seed):
    random = np.random.default_rng(seed)
    X, score = table(seed, missing=[0, 0.2][seed % 2])
    method = ["hist", "exact", "approx"][seed % 3]  # exact with gamma prunes, which leaves dead nodes in the model
    shape = {"max_depth": random.integers(1, 11), "gamma": random.choice([0, 3])}
    assert_same_scores(train_xgboost(X, score, random.integers(1, 30), tree_method=method, **shape), X)


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "binary"},
        {"objective": "poisson"},
        {"objective": "multiclass", "num_class": 4},  # one class never occurs, so its trees are single leaves
        {"objective": "multiclassova", "num_class": 3},
        {"boosting": "dart"},
        {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5},
        {"min_data_in_leaf": 10_000},
    ],
    ids=str,
)
def test_kinds_of_lightgbm_model(settings):
    X, score = table(0, missing=0.1)
    assert_same_scores(train_lightgbm(X, np.digitize(score, [0, 2]), **settings), X)


@pytest.mark.parametrize(
    "settings",
    [
        *({"objective": f"binary:{name}"} for name in ("logistic", "logitraw", "hinge")),
        *({"objective": f"rank:{name}", "base_score": 0.3} for name in ("ndcg", "map", "pairwise")),
        *({"objective": f"reg:{name}"} for name in ("logistic", "tweedie", "squaredlogerror", "absoluteerror")),
        {"objective": "binary:logistic", "base_score": 0.9999},
        {"objective": "binary:logistic", "base_score": 1e-8},
        {"objective": "reg:pseudohubererror"},
        {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.9]},
        {"objective": "count:poisson"},
        {"objective": "multi:softprob", "num_class": 3},
        {"objective": "multi:softmax", "num_class": 3, "num_parallel_tree": 2, "subsample": 0.5},
        {"objective": "multi:softprob", "num_class": 3, "multi_strategy": "multi_output_tree"},
        {"booster": "dart", "rate_drop": 0.5},
        {"gamma": 1e9},
        {"rounds": 0, "base_score": 0.3},
    ],
    ids=str,
)
def test_kinds_of_xgboost_model(settings):
    X, score = table(0, missing=0.1)
    assert_same_scores(train_xgboost(X, score > 1, **settings), X)


@pytest.mark.parametrize("objective", ["reg:gamma", "survival:cox", "survival:aft"])
def test_xgboost_objectives_of_positive_labels(objective):
    X, score = table(0)
    y = np.abs(score) + 1
    data = xgb.DMatrix(X, y, label_lower_bound=y, label_upper_bound=y, nthread=1)
    assert_same_scores(xgb.train({"objective": objective, "nthread": 1}, data, 4), X)


@pytest.mark.parametrize("condition", [-np.inf, -3.4028235e38, 0.0, 1e-45, 3.4028235e38, np.inf])
def test_xgboost_thresholds_at_the_ends_of_float32(condition):
    X, score = table(0, missing=0.2)
    model = json.loads(train_xgboost(X, score).save_raw("json"))
    for tree in model["learner"]["gradient_booster"]["model"]["trees"]:
        tree["split_conditions"][0] = condition
    assert_same_scores(xgb.Booster({"nthread": 1}, model_file=bytearray(json.dumps(model), "ascii")), X)


def test_early_stopping_with_rare_positives_keeps_the_best_round():
    X, score = table(0, n_rows=4000)
    y = score > np.quantile(score, 0.99)
    train, valid = (X[:3000], y[:3000]), (X[3000:], y[3000:])

    settings = {"objective": "binary", "num_threads": 1, "verbose": -1, "early_stopping_round": 5}
    booster = lgb.train(settings, lgb.Dataset(*train), 200, [lgb.Dataset(*valid)], keep_training_booster=True)
    forest = assert_same_scores(booster, X, num_iteration=booster.best_iteration)
    assert forest.n_trees == booster.best_iteration < booster.num_trees()

    settings, watched = {"objective": "binary:logistic", "nthread": 1}, [(xgb.DMatrix(*valid), "valid")]
    booster = xgb.train(settings, xgb.DMatrix(*train), 200, evals=watched, early_stopping_rounds=5, verbose_eval=False)
    forest = assert_same_scores(booster, X, iteration_range=(0, booster.best_iteration + 1))
    assert forest.n_trees == booster.best_iteration + 1 < booster.num_boosted_rounds()


def test_scikit_learn_estimators():
    X, score = table(0)
    model = lgb.LGBMClassifier(n_estimators=3, n_jobs=1, verbose=-1).fit(X, score > 0)
    np.testing.assert_allclose(Forest.from_lightgbm(model).predict(X), model.booster_.predict(X, raw_score=True))
    model = xgb.XGBRegressor(n_estimators=3, n_jobs=1).fit(X, np.column_stack([score, -score]))
    np.testing.assert_allclose(Forest.from_xgboost(model).predict(X), model.predict(X), atol=1e-5)


def test_thousands_of_trees_on_byte_codes():
    random = np.random.default_rng(0)
    bin_indices = random.integers(0, 256, (300, N_COLUMNS), dtype=np.uint8)
    bin_indices[:, :3][random.random((300, 3)) < 0.2] = 255
    X, y = np.where(bin_indices == 255, np.nan, bin_indices), random.random(300) < bin_indices[:, 0] / 255

    booster = train_lightgbm(X, y, 3000, objective="binary", num_leaves=4, learning_rate=0.02)
    scores = Forest.from_lightgbm(booster).predict_binned(bin_indices)
    np.testing.assert_allclose(scores[:, 0], booster.predict(X, raw_score=True, num_threads=1), rtol=0, atol=1e-11)

    data = xgb.QuantileDMatrix(bin_indices, y, missing=255, nthread=1)
    booster = xgb.train(
        {"objective": "binary:logistic", "max_depth": 2, "eta": 0.005, "base_score": 0.5, "nthread": 1}, data, 2000
    )
    scores = Forest.from_xgboost(booster).predict_binned(bin_indices)
    # XGBoost keeps its running sum in float32, which drifts by over 1e-5 here, so its leaves are also summed exactly.
    np.testing.assert_allclose(scores[:, 0], booster.predict(data, output_margin=True), rtol=1e-5, atol=1e-5)
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    reached = booster.predict(data, pred_leaf=True).astype(int).T
    leaves = [np.float32(tree["split_conditions"])[leaf] for tree, leaf in zip(trees, reached, strict=True)]
    np.testing.assert_allclose(scores[:, 0], np.sum(leaves, axis=0, dtype=np.float64), rtol=0, atol=1e-11)


def test_cover_and_gain_are_the_trainers():
    X, score = table(0)
    light, boosted = train_lightgbm(X, score), train_xgboost(X, score)
    for nodes, gains in [
        (Forest.from_lightgbm(light).nodes, light.feature_importance("gain")),
        (Forest.from_xgboost(boosted).nodes, list(boosted.get_score(importance_type="total_gain").values())),
    ]:
        splits, tree = nodes.splits()
        left = nodes.start[tree] + nodes.left[splits]
        np.testing.assert_allclose(np.bincount(nodes.feature[splits], nodes.gain[splits]), gains, rtol=1e-4)
        np.testing.assert_array_equal(nodes.cover[nodes.start[:-1]], len(X))
        np.testing.assert_array_equal(nodes.cover[splits], nodes.cover[left] + nodes.cover[left + 1])


def test_what_cannot_be_represented_is_refused_by_name():
    X, score = table(0)
    X[:, 0] = np.digitize(score, [-1, 0, 1])
    by_category = lgb.train({"verbose": -1, "num_threads": 1}, lgb.Dataset(X, score, categorical_feature=[0]), 2)
    typed = xgb.DMatrix(X, score, feature_types=["c"] + ["q"] * 5, enable_categorical=True)
    for load, model, name in [
        (Forest.from_lightgbm, by_category, "categorical splits"),
        (Forest.from_lightgbm, train_lightgbm(X, score, linear_tree=True), "linear trees"),
        (Forest.from_lightgbm, lgb.LGBMRegressor(), "fitted estimator"),
        (Forest.from_xgboost, xgb.train({"nthread": 1}, typed, 2), "categorical splits"),
        (Forest.from_xgboost, train_xgboost(X, score, booster="gblinear"), "gblinear"),
        (Forest.from_xgboost, xgb.XGBRegressor(n_estimators=1, missing=0, n_jobs=1).fit(X, score), "missing=0"),
        (Forest.from_xgboost, xgb.XGBRegressor(), "fitted estimator"),
        (Forest.from_xgboost, by_category, "XGBoost Booster"),
    ]:
        with pytest.raises(InputError, match=name):
            load(model)
