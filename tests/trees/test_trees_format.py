"""Saving, cutting and combining forests, and refusing damaged arrays and bad input."""

import pickle
import subprocess
import sys

import lightgbm as lgb
import numpy as np
import pytest

from embedforest.errors import InputError
from embedforest.trees import Forest, Nodes

CODES = np.random.default_rng(0).integers(0, 255, (400, 5), dtype=np.uint8)


@pytest.fixture(scope="module")
def booster():
    settings = {"objective": "multiclass", "num_class": 3, "num_leaves": 6, "num_threads": 1, "verbose": -1}
    return lgb.train(settings, lgb.Dataset(CODES.astype(float), CODES[:, :3].argmax(axis=1)), 4)


@pytest.fixture(scope="module")
def forest(booster):
    return Forest.from_lightgbm(booster)


def test_round_trips_keep_the_scores(forest):
    arrays = forest.to_arrays()
    for array in arrays.values():
        array.flags.writeable = False
    expected = forest.predict_binned(CODES)
    for copy in (Forest.from_arrays(arrays), pickle.loads(pickle.dumps(forest))):
        assert (copy.n_trees, copy.n_columns, copy.n_outputs) == (12, 5, 3)
        np.testing.assert_array_equal(copy.predict_binned(CODES), expected)


def test_head_is_the_first_rounds(forest, booster):
    expected = booster.predict(CODES, raw_score=True, num_iteration=2)
    np.testing.assert_allclose(forest.head(6).predict_binned(CODES), expected, atol=1e-12)
    assert forest.head(99).n_trees == 12
    empty = Forest.from_arrays(forest.head(0).to_arrays())
    np.testing.assert_array_equal(empty.predict_binned(CODES), np.zeros((400, 3)))
    with pytest.raises(InputError, match="n_trees"):
        forest.head(-1)


def test_combine_weights_shifts_and_adds(forest):
    wide, bias = np.hstack([CODES, CODES[::-1]]), np.array([1.0, 2.0, 3.0])
    inner = Forest.combine([(forest.head(3), 1.0, 0)], 5, bias)
    combined = Forest.combine([(forest, 0.25, 0), (inner, -2.0, 4), (forest.head(0), 1.0, 5)], 10, bias)
    expected = 0.25 * forest.predict_binned(CODES) - 2 * (forest.head(3).predict_binned(wide[:, 4:9]) + bias) + bias
    np.testing.assert_allclose(combined.predict_binned(wide), expected, atol=1e-12)
    np.testing.assert_array_equal(Forest.combine([], 10, bias).predict(wide), np.tile(bias, (400, 1)))
    for first_column, other_bias, message in [(6, bias, "doesn't fit"), (-1, bias, "doesn't fit"), (0, [0.0], "bias")]:
        with pytest.raises(InputError, match=message):
            Forest.combine([(forest, 1.0, first_column)], 10, other_bias)


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        *[("feature", 0, 5), ("feature", 0, -1), ("feature", -1, -2), ("feature", -1, 0)],
        *[("left", 0, 0), ("left", 0, 2), ("left", 0, 10**9), ("left", 0, -1), ("left", -1, 1)],
        *[("start", 0, 1), ("start", 1, 0), ("start", 1, -(2**63)), ("output", 0, 3), ("output", 0, -1)],
        *[("value", -1, np.nan), ("value", -1, np.inf), ("base", 0, np.nan), ("threshold", 0, np.nan)],
        *[("missing", 0, 4), ("cover", 0, np.nan), ("n_columns", 0, 0), ("n_columns", 0, 2**40)],
    ],
)
def test_a_damaged_entry_is_named(forest, name, index, value):
    arrays = forest.to_arrays()
    arrays[name][index] = value
    with pytest.raises(InputError, match=f"damaged: `{name}`"):
        Forest.from_arrays(arrays)


def test_absent_short_reshaped_and_retyped_arrays_are_refused(forest):
    arrays = forest.to_arrays()
    for name, array in arrays.items():
        with pytest.raises(InputError, match=f"`{name}` is absent"):
            Forest.from_arrays({key: arrays[key] for key in arrays if key != name})
        for damaged in (array[:-1], array[:0], array[None], array.astype(np.complex64), array[0]):
            with pytest.raises(InputError, match="damaged"):
                Forest.from_arrays(arrays | {name: damaged})


def test_cycles_are_refused(forest):
    arrays = forest.head(1).to_arrays()
    # The links are in breadth-first order, but the root is a leaf and node 1 is its own child.
    arrays["feature"][:], arrays["left"][:] = -1, -1
    arrays["feature"][1:6], arrays["left"][1:6] = 0, [1, 3, 5, 7, 9]
    with pytest.raises(InputError, match="cycles"):
        Forest.from_arrays(arrays)
    with pytest.raises(InputError, match="each node once"):
        Nodes.from_links(arrays | {"right": arrays["left"] + 1}, np.array([1]), np.array([0]), np.zeros(1), 5)


def test_any_layout_of_rows_gives_the_same_scores(forest):
    expected = forest.predict_binned(CODES)
    read_only = np.frombuffer(CODES.tobytes(), np.uint8).reshape(CODES.shape)
    for bin_indices in (read_only, np.asfortranarray(CODES)):
        np.testing.assert_array_equal(forest.predict_binned(bin_indices), expected)
    for X in (CODES, CODES.tolist(), np.asfortranarray(CODES, np.float32), CODES.astype(">f4")):
        np.testing.assert_array_equal(forest.predict(X), expected)
    assert forest.predict(CODES[:0]).shape == forest.predict_binned(CODES[:0]).shape == (0, 3)


def test_bad_input_is_refused(forest):
    for X in (CODES[0], CODES[:, :4], CODES[None], 1.0):
        with pytest.raises(InputError, match=r"shape \(rows, 5\)"):
            forest.predict(X)
    with pytest.raises(InputError, match="matrix of numbers"):
        forest.predict([["a"] * 5])
    with pytest.raises(InputError, match="threads"):
        forest.predict(CODES, threads=0)
    with pytest.raises(InputError, match="uint8"):
        forest.predict_binned(CODES.astype(np.int8))
    with pytest.raises(InputError, match=r"shape \(rows, 5\)"):
        forest.predict_binned(CODES[:, :4])


def test_importing_loads_no_trainer():
    script = "import sys, embedforest.trees; sys.exit('lightgbm' in sys.modules or 'xgboost' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
