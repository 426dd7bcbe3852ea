"""The walk and the sweep against their plain twin, on random trees that no trainer would grow."""

import os
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from embedforest.trees import Forest, Nodes
from embedforest.trees.nodes import MISSING_RIGHT, ZERO, ZERO_IS_MISSING
from embedforest.trees.sweep import pack_sweep
from embedforest.trees.walk import pack_walk

DTYPES = [np.dtype(np.uint8), np.dtype(np.float32), np.dtype(np.float64)]
EDGES = [0.0, -0.0, ZERO, -ZERO, 1e-44, -1.0, -0.5, 253.5, 254.0, 254.5, 255.0, 1e300, -1e300, np.inf, -np.inf]


def plain_scores(nodes, rows):
    """What the format means, with no packing."""
    X = np.where(rows == 255, np.nan, rows) if rows.dtype == np.uint8 else rows.astype(np.float64)
    scores = np.tile(nodes.base, (len(X), 1))
    for root, output in zip(nodes.start[:-1], nodes.output, strict=True):
        at = np.full(len(X), root)
        while (nodes.left[at] >= 0).any():
            value, rule = X[np.arange(len(X)), nodes.feature[at]], nodes.missing[at]
            missing = np.isnan(value) | ((rule & ZERO_IS_MISSING > 0) & (np.abs(value) <= ZERO))
            right = np.where(missing, rule & MISSING_RIGHT, value > nodes.threshold[at])
            at = np.where(nodes.left[at] >= 0, root + nodes.left[at] + right, at)
        scores[:, output] += nodes.value[at]
    return scores


def random_nodes(random, leaves, n_columns, n_outputs=1):
    """Trees with those numbers of leaves, each grown by splitting leaves at random."""
    left, roots = [], []
    for n_leaves in leaves:
        roots.append(len(left))
        open_leaves = [len(left)]
        left.append(-1)
        for draw in random.random(n_leaves - 1):
            left[open_leaves.pop(int(draw * len(open_leaves)))] = len(left)
            open_leaves += [len(left), len(left) + 1]
            left += [-1, -1]
    size, left = len(left), np.array(left)
    fields = {
        "left": left,
        "right": left + 1,
        "feature": random.integers(n_columns, size=size),
        "threshold": np.where(random.random(size) < 0.1, random.choice(EDGES, size), random.uniform(-20, 260, size)),
        "missing": random.choice(random.integers(4, size=3), size),
        "value": random.standard_normal(size),
        "cover": random.integers(3, size=size),
        "gain": np.zeros(size),
    }
    output = random.integers(n_outputs, size=len(roots))
    return Nodes.from_links(fields, np.array(roots), output, random.standard_normal(n_outputs), n_columns)


def random_rows(random, nodes, n_rows, dtype):
    shape = (n_rows, nodes.n_columns)
    if dtype == np.uint8:
        odd, usual = random.choice([0, 254, 255], shape), random.integers(256, size=shape)
    else:
        odd, usual = (
            random.choice([*EDGES, np.nan, -np.nan], shape),
            random.choice(nodes.threshold[nodes.left >= 0], shape),
        )
    with np.errstate(over="ignore"):
        return np.where(random.random(shape) < 0.2, odd, usual).astype(dtype)


def run(scorer, rows, n_outputs):
    scores = np.full((len(rows), n_outputs), np.nan)
    scorer(rows, scores)
    return scores


def check_kernels(seed, dtype):
    random = np.random.default_rng(seed)
    # One column gets over 255 cuts, and the others fall either side of the kernels' vector widths.
    n_columns, n_outputs = [1, 3, 16, 17, 33, 150][seed % 6], random.choice([1, 2, 11])
    leaves = [256, *random.choice([1, 2, 3, 31, 128, 255], random.integers(1, 25))]
    nodes = random_nodes(random, leaves, n_columns, n_outputs)
    rows = random_rows(random, nodes, 700, dtype)
    walk, sweep = pack_walk(nodes, dtype), pack_sweep(nodes, dtype)
    expected = run(walk, rows, n_outputs)
    np.testing.assert_allclose(expected, plain_scores(nodes, rows), rtol=0, atol=1e-12)
    for size in (0, 1, 3, 4, 7, 8, 9, 31, 32, 33, 96, 97, 128, 129, 257, 700):
        for scorer in (walk, sweep):
            np.testing.assert_array_equal(run(scorer, rows[700 - size :], n_outputs), expected[700 - size :])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_kernels_match_the_plain_twin_and_each_other(seed, dtype):
    check_kernels(seed, dtype)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    ("leaves", "n_columns"),
    [([257, 4], 5), ([100_000], 5), ([30] * 3, 70_000), ([2] * 1500, 5)],
    ids=["too many leaves for a label", "long jumps", "far places", "more trees than cursors"],
)
def test_forests_past_the_packed_forms_limits(leaves, n_columns, dtype):
    random = np.random.default_rng(0)
    nodes = random_nodes(random, leaves, n_columns)
    rows = random_rows(random, nodes, 12 if n_columns > 5 else 200, dtype)
    score = Forest(nodes).predict_binned if dtype == np.uint8 else Forest(nodes).predict
    expected = plain_scores(nodes, rows).ravel()
    np.testing.assert_allclose(score(rows).ravel(), expected, rtol=0, atol=1e-11)
    np.testing.assert_allclose(score(rows[:1]).ravel(), expected[:1], rtol=0, atol=1e-11)


@pytest.mark.parametrize("scale", [1e-200, 1e-9, 1e12, 1e200])
def test_leaves_keep_their_precision_at_any_scale(scale):
    random = np.random.default_rng(0)
    forest = Forest(random_nodes(random, [8] * 50, 4))
    rows = random_rows(random, forest.nodes, 50, DTYPES[1])
    scaled = Forest.combine([(forest, scale, 0)], 4, [0.0])
    np.testing.assert_allclose(scaled.predict(rows) / scale, forest.predict(rows), rtol=0, atol=1e-13)


def test_70_trees_of_16384_leaves_load_and_score():
    random = np.random.default_rng(0)
    tree = Forest(random_nodes(random, [16_384], 8))
    forest = Forest.from_arrays(Forest.combine([(tree, 1.0, first) for first in range(70)], 77, [0.0]).to_arrays())
    rows = random_rows(random, forest.nodes, 20, DTYPES[1])
    np.testing.assert_allclose(forest.predict(rows), plain_scores(forest.nodes, rows)[:, 0], rtol=0, atol=1e-11)


def test_threads_give_the_same_bits():
    random = np.random.default_rng(0)
    forest = Forest(random_nodes(random, [64] * 40, 20, 3))
    rows = random_rows(random, forest.nodes, 2001, DTYPES[1])
    expected = Forest(forest.nodes).predict(rows)
    sizes = [1, 2001, 5, 300] * 5
    with ThreadPoolExecutor(4) as pool:
        for size, scores in zip(sizes, pool.map(lambda size: forest.predict(rows[:size], 3), sizes), strict=True):
            np.testing.assert_array_equal(scores, expected[:size])


@pytest.mark.parametrize("pack", [pack_walk, pack_sweep])
def test_python_runs_while_a_kernel_does(pack):
    random = np.random.default_rng(0)
    nodes = random_nodes(random, [128] * 300, 4)
    scorer, rows = pack(nodes, DTYPES[0]), np.zeros((200_000 if pack is pack_sweep else 30_000, 4), np.uint8)
    scores, saw_part_done = np.full((len(rows), 1), np.nan), False
    thread = threading.Thread(target=scorer, args=(rows, scores))
    thread.start()
    while thread.is_alive():
        saw_part_done |= not np.isnan(scores[0, 0]) and np.isnan(scores[-1, 0])
    assert saw_part_done


@pytest.mark.parametrize("cpu", ["haswell", "generic"])
def test_builds_for_other_processors(cpu, tmp_path):
    features = np._core._multiarray_umath.__cpu_features__
    if cpu == "haswell" and not (platform.machine() in ("x86_64", "AMD64") and features["AVX2"]):
        pytest.skip("needs AVX2")
    # Without an empty feature list, Numba adds the host's features to the named processor's.
    settings = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, __file__], env=os.environ | settings, check=True)


if __name__ == "__main__":
    for seed in range(6):
        check_kernels(seed, DTYPES[0])
        check_kernels(seed, DTYPES[1])
