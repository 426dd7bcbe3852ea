"""Time ExactTree beside XGBoost's exact method and scikit-learn, on one thread. See docs/benchmarks/other-models.md."""

import argparse
import time

import numpy as np
import xgboost
from sklearn.tree import DecisionTreeClassifier

from embedforest.forests.exact.estimator import ExactTree
from embedforest.forests.exact.growth import presort

COLUMNS = 28
DEPTHS, LEAF_SIZES = (2, 4, 8, 16, 24, 32), (1, 5, 10, 50, 100)  # the article's, with the root as depth 1


def generated_rows(rows: int, columns: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Continuous columns, and balanced noisy labels from sums, products and waves of the first 28."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, columns), np.float32)
    signal = (
        X[:, :12].sum(axis=1) / 4
        + (X[:, 12:18] * X[:, 18:24]).sum(axis=1) / 3
        + np.sin(2 * X[:, 24:28]).sum(axis=1) / 2
    )
    return X, (signal + rng.logistic(size=rows) / 2 > 0).astype(np.int64)


def seconds(work, *arguments) -> float:
    started = time.process_time()
    work(*arguments)
    return time.process_time() - started


def time_ours(X: np.ndarray, y: np.ndarray, **limits: int) -> tuple[int, float, float]:
    """Leaves, then seconds without and with sorting."""
    tree = ExactTree(**limits)
    whole = seconds(tree.fit, X, y)
    return tree.n_leaves_, whole - seconds(presort, X), whole


def time_xgboost(matrix: xgboost.DMatrix, depth: int) -> tuple[int, float]:
    """Squared error on 0 and 1 with no penalty has Gini's gains. The first tree on a matrix sorts it."""
    params = {"tree_method": "exact", "max_depth": depth, "lambda": 0, "min_child_weight": 1, "nthread": 1}
    booster = xgboost.Booster(params | {"base_score": 0.5}, [matrix])
    taken = seconds(booster.update, matrix, 0)
    return booster.get_dump()[0].count("leaf"), taken


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else f"{cell:,}" for cell in cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["xgboost", "scikit-learn", "leaf-sizes"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--depths", type=int, nargs="+", default=DEPTHS)
    options = parser.parse_args()
    X, y = generated_rows(options.rows, COLUMNS, 0)
    ExactTree().fit(X[:100], y[:100])  # compiles, or loads the kernels
    if options.table == "leaf-sizes":
        print("| min_leaf | leaves | without sorting | with |")
        for size in LEAF_SIZES:
            print_row(size, *time_ours(X, y, max_depth=DEPTHS[-1] - 1, min_leaf=size))
    elif options.table == "xgboost":
        print("| depth | leaves | ours without sorting | with | its leaves | without sorting | with | speed-ups |")
        matrix = xgboost.DMatrix(X, y, nthread=1)  # not timed
        sorting = time_xgboost(matrix, 1)[1] - time_xgboost(matrix, 1)[1]
        for depth in options.depths:
            ours, (leaves, grown) = time_ours(X, y, max_depth=depth - 1), time_xgboost(matrix, depth - 1)
            print_row(depth, *ours, leaves, grown, grown + sorting, grown / ours[1], (grown + sorting) / ours[2])
    else:
        print("| depth | leaves | ours with sorting | its leaves | its seconds | speed-up |")
        for depth in options.depths:
            (leaves, _, ours), peer = time_ours(X, y, max_depth=depth - 1), DecisionTreeClassifier(max_depth=depth - 1)
            theirs = seconds(peer.fit, X, y)
            print_row(depth, leaves, ours, peer.get_n_leaves(), theirs, theirs / ours)


if __name__ == "__main__":
    main()
