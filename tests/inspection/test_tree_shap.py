"""TreeSHAP against the libraries' own, and against Shapley's definition."""

from itertools import permutations

import lightgbm
import numpy as np
import pytest
import xgboost
from scipy.special import expit

from embedforest import Forest
from embedforest.inspection.tree_shap import TreeShap
from embedforest.trees import Nodes
from embedforest.trees.fuzzy import FuzzyForest


def rows(n_classes, n_columns=9):
    rng = np.random.default_rng(0)
    X = np.round(rng.normal(size=(2_000, n_columns)), 1).astype(np.float32)
    signal = X[:, 0] * X[:, 1] + np.sin(3 * X[:, 2]) + rng.normal(size=len(X))
    X[rng.random(X.shape) < 0.1] = np.nan
    return X, np.digitize(signal, [0, 1][: n_classes - 1])


def with_expected(forest, X):
    shap = TreeShap(forest)
    return np.dstack([shap.values(X), np.tile(shap.expected, (len(X), 1))])


@pytest.mark.parametrize(("n_classes", "zero_as_missing"), [(2, False), (2, True), (3, False)])
def test_it_is_lightgbms(n_classes, zero_as_missing):
    X, y = rows(n_classes)
    settings = {"num_leaves": 150, "min_child_samples": 3, "zero_as_missing": zero_as_missing}
    model = lightgbm.LGBMClassifier(n_estimators=8, n_jobs=1, verbose=-1, **settings).fit(X, y)
    ours = with_expected(Forest.from_lightgbm(model), X[:150])
    np.testing.assert_allclose(ours.reshape(150, -1), model.booster_.predict(X[:150], pred_contrib=True), atol=1e-10)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_it_is_xgboosts(n_classes):
    X, y = rows(n_classes)
    booster = xgboost.XGBClassifier(n_estimators=8, max_depth=12, n_jobs=1).fit(X, y).get_booster()
    theirs = booster.predict(xgboost.DMatrix(X[:150]), pred_contribs=True)
    np.testing.assert_allclose(
        with_expected(Forest.from_xgboost(booster), X[:150]).reshape(theirs.shape), theirs, atol=1e-5
    )


@pytest.mark.parametrize("fuzzy", [False, True])
def test_it_is_the_mean_over_every_order_of_the_columns(fuzzy):
    """Columns repeat along the paths, some branches had no training rows, and one tree never splits."""
    rng, node = np.random.default_rng(1), np.arange(64)
    cover = rng.integers(3, size=64).astype(float)
    for parent in range(30, -1, -1):
        cover[parent] = cover[2 * parent + 1] + cover[2 * parent + 2]
    fields = {"feature": rng.integers(4, size=64), "threshold": rng.uniform(0, 9, 64), "missing": node % 2}
    fields |= {"left": np.where(node < 31, 2 * node + 1, -1), "right": 2 * node + 2, "cover": cover, "gain": cover}
    nodes = Nodes.from_links(fields | {"value": rng.normal(size=64)}, np.array([0, 63]), np.zeros(2), np.ones(1), 4)
    steepness = rng.uniform(0.2, 3, 64).astype(np.float32)

    def expectation(row, known, at=0):
        if (left := nodes.left[at]) < 0:
            return nodes.value[at]
        gap = row[nodes.feature[at]] - nodes.threshold[at]
        right = nodes.missing[at] if np.isnan(gap) else expit(steepness[at] * gap) if fuzzy else gap > 0
        if nodes.feature[at] not in known:
            right = float(nodes.cover[left + 1]) / float(nodes.cover[at]) if nodes.cover[at] else 0.5
        return (1 - right) * expectation(row, known, left) + right * expectation(row, known, left + 1)

    X = np.where(rng.random((6, 4)) < 0.2, np.nan, rng.integers(10, size=(6, 4)))
    expected = np.zeros(X.shape)
    for number, row in enumerate(X):
        for order in permutations(range(4)):
            expected[number, order] += np.diff([expectation(row, order[:size]) for size in range(5)]) / 24
    shap = TreeShap(FuzzyForest(nodes, steepness) if fuzzy else Forest(nodes))
    np.testing.assert_allclose(shap.values(X)[:, 0], expected, atol=1e-12)
    assert shap.expected == pytest.approx(1 + nodes.value[63] + expectation(X[0], ()))


def test_paths_with_more_columns_than_quadrature_points_still_sum_to_the_score():
    X = np.eye(130, dtype=np.float32)
    model = lightgbm.LGBMRegressor(num_leaves=130, n_estimators=1, min_child_samples=1, min_data_in_bin=1, verbose=-1)
    forest = Forest.from_lightgbm(model.fit(X, np.arange(130) ** 2 / 1e4))
    assert len(list(forest.nodes.levels())) > 120
    np.testing.assert_allclose(with_expected(forest, X[::10]).sum(axis=2)[:, 0], forest.predict(X[::10]), atol=1e-6)
