"""scikit-learn's tree is the oracle."""

import pickle

import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import check_estimator

from embedforest import InputError
from embedforest.forests.exact.estimator import ExactTree


def sample(n_classes, seed, missing=0.0, rows=3_000):
    """Two of the columns repeat their values."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 6))
    X[:, 1], X[:, 2] = np.round(X[:, 1] * 3), X[:, 2] > 0.5
    y = X[:, 0] * X[:, 1] / 3 + np.sin(2 * X[:, 3]) + X[:, 2] + rng.normal(size=rows)
    X[:, :3][rng.random((rows, 3)) < missing * (1 + (y[:, None] > 1))] = np.nan
    return X, np.digitize(y, np.linspace(-1, 2, n_classes + 1)[1:-1]) if n_classes else y


@pytest.mark.parametrize("missing", [0, 0.15])
@pytest.mark.parametrize("n_classes", [0, 2, 5])
@pytest.mark.parametrize(
    ("max_depth", "min_leaf", "max_leaves"), [(5, 30, None), (None, 60, None), (None, 25, 20), (4, 25, 11)]
)
def test_it_is_scikit_learns_tree(n_classes, missing, max_depth, min_leaf, max_leaves):
    (X, y), fresh = sample(n_classes, min_leaf, missing), sample(n_classes, 1, 0.1)[0]
    weights = np.random.default_rng(0).exponential(size=len(y)) * (np.arange(len(y)) % 9 > 0)  # so no gains tie
    criterion, peer = ("gini", DecisionTreeClassifier) if n_classes else ("variance", DecisionTreeRegressor)
    ours = ExactTree(criterion=criterion, max_depth=max_depth, min_leaf=min_leaf, max_leaves=max_leaves)
    theirs = peer(max_depth=max_depth, min_samples_leaf=min_leaf, max_leaf_nodes=max_leaves, random_state=0)
    ours.fit(X, y, weights), theirs.fit(X, y, weights)
    assert (ours.n_leaves_, ours.depth_) == (theirs.get_n_leaves(), theirs.get_depth())
    nodes = ours.to_forest().head(1).nodes
    assert sorted(nodes.threshold[nodes.left >= 0]) == sorted(theirs.tree_.threshold[theirs.tree_.feature >= 0])
    assert ours.feature_importances_ == pytest.approx(theirs.feature_importances_)
    expected = theirs.predict_proba(fresh) if n_classes else theirs.predict(fresh)
    np.testing.assert_allclose(ours.predict_proba(fresh) if n_classes else ours.predict(fresh), expected, atol=1e-12)
    np.testing.assert_allclose(ours.to_forest().predict(fresh.astype(np.float32)), expected, atol=1e-12)


def test_a_whole_tree_parts_the_training_rows_as_scikit_learns_does():
    X, y = sample(0, 0)
    ours, theirs = ExactTree(criterion="variance", max_depth=14), DecisionTreeRegressor(max_depth=14)
    assert ours.fit(X, y).predict(X) == pytest.approx(theirs.fit(X, y).predict(X))


def test_a_split_without_gain_is_made_and_ties_go_to_the_first_column():
    X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    tree = ExactTree().fit(X, [0, 1, 1, 0])
    assert tree.predict(X).tolist() == [0, 1, 1, 0]
    assert tree.to_forest().nodes.feature[0] == 0


@pytest.mark.parametrize(
    ("values", "leaves"),
    [([-0.0, 0.0], 1), ([0, 5e-8], 1), ([np.nan, np.nan], 1), ([1, np.nan], 2), ([-3e38, 3e38], 2), ([9, 9.000001], 2)],
)
def test_edge_values(values, leaves):
    X = np.array(values)[:, None]
    tree = ExactTree().fit(X, [0, 1])
    assert tree.n_leaves_ == leaves == DecisionTreeClassifier().fit(X, [0, 1]).get_n_leaves()
    assert tree.score(X, [0, 1]) == leaves / 2


def test_a_chain_of_thousands_of_splits_is_grown_and_pickled():
    X, y = np.arange(3_000)[:, None], np.arange(3_000) % 2
    tree = pickle.loads(pickle.dumps(ExactTree().fit(X, y)))
    assert (tree.depth_, tree.score(X, y)) == (2_999, 1)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("criterion", ["gini", "variance"])
def test_scikit_learns_conventions(criterion):
    check_estimator(ExactTree(criterion=criterion))


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"max_depth": 0}, {}, "max_depth should be a whole number from 1"),
        ({"min_leaf": 0.5}, {}, "min_leaf should"),
        ({"max_leaves": 1}, {}, "max_leaves should"),
        ({"criterion": "entropy"}, {}, "'gini' or 'variance'"),
        ({}, {"y": [0.5, 0.25]}, "criterion='variance'"),
        ({}, {"X": [[np.inf], [0]]}, "infinity"),
        ({}, {"X": [[0]]}, "inconsistent"),
        ({}, {"sample_weight": [1, -1]}, "negative"),
    ],
)
def test_bad_input_is_named(settings, arguments, message):
    with pytest.raises(InputError, match=message):
        ExactTree(**settings).fit(**{"X": [[0], [1]], "y": [0, 1]} | arguments)
