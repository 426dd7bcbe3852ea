"""Time the random engine beside scikit-learn's forest, and as rows and workers grow.

See docs/benchmarks/other-models.md.
"""

import argparse
import os
import resource
import sys
import time
from dataclasses import replace
from functools import partial
from importlib import import_module

import numpy as np
from scipy.special import logit
from sklearn.ensemble import RandomForestClassifier

from benchmarks.forests.exact_trees import generated_rows
from embedforest.features.quantising import quantile_edges, quantise
from embedforest.forests.random.calibration import calibrate
from embedforest.forests.random.engine import fit_random_forest
from embedforest.forests.trainer import BinnedPart, BinnedRows, ForestJob
from embedforest.runtime.run import open_executor
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.spec import RandomForest
from embedforest.tasks.binary import Binary
from embedforest.tasks.target import WeightedLabels

COLUMNS, HELD_OUT_ROWS, PART_ROWS = 500, 50_000, 50_000
TARGET = Binary(["0", "1"])


def weighted_labels_of(labels: np.ndarray) -> WeightedLabels:
    return WeightedLabels(labels.astype(np.float32), np.ones(len(labels), np.float32), np.arange(len(labels)))


def codes_of(X: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    bin_indices = np.empty(X.shape, np.uint8)
    quantise(X, cuts, bin_indices, 0)
    return bin_indices


def code_rows(parts: list[BinnedPart], labels: np.ndarray) -> BinnedRows:
    return BinnedRows(parts, weighted_labels_of(labels), np.zeros((len(labels), 1), np.float32))


def job_of(train: BinnedRows, valid: BinnedRows) -> ForestJob:
    return ForestJob("", "random", TARGET, train, valid, np.full(COLUMNS, 255), {}, 0, 0, 0)


def compare(rows: int, trees: int, min_leaves: list[int]) -> None:
    """Both start from float32 rows in memory. scikit-learn's loss is the better of its own and its calibrated one."""
    sizes = (rows, HELD_OUT_ROWS, HELD_OUT_ROWS)
    (X, y), valid, test = (generated_rows(size, COLUMNS, seed) for seed, size in enumerate(sizes))
    time_generated(2_000, 1, WorkerGroup())  # compiles, or loads the kernels

    def ours(settings: RandomForest) -> tuple[float, int, int, float]:
        started = time.process_time()
        cuts = quantile_edges(X[: max(rows // 100, 1_000)])
        both = (code_rows([BinnedPart(len(x), partial(codes_of, x, cuts))], labels) for x, labels in ((X, y), valid))
        forest = fit_random_forest(job_of(*both), settings, WorkerGroup()).forest
        seconds, nodes = time.process_time() - started, forest.nodes
        test_loss = TARGET.loss(forest.predict_binned(codes_of(test[0], cuts)), weighted_labels_of(test[1]))
        return seconds, len(nodes.left) // (2 * trees), len(list(nodes.levels())), test_loss

    def theirs(min_leaf: int) -> tuple[float, int, int, float]:
        started = time.process_time()
        peer = RandomForestClassifier(trees, min_samples_leaf=min_leaf, random_state=0).fit(X, y)
        seconds, grown = time.process_time() - started, peer.estimators_
        on_valid, on_test = (logit(peer.predict_proba(x)[:, 1:].clip(0.01, 0.99)) for x, _ in (valid, test))
        calibrated = calibrate(TARGET, on_valid, 0 * on_valid, weighted_labels_of(valid[1])).of(on_test, 0 * on_test)
        test_loss = min(TARGET.loss(raw, weighted_labels_of(test[1])) for raw in (on_test, calibrated))
        return seconds, sum(t.get_n_leaves() for t in grown) // trees, max(t.get_depth() for t in grown), test_loss

    def show(title: str, figures: tuple[float, int, int, float]) -> None:
        print("| {} | {:.1f} | {:,} | {} | {:.4f} |".format(title, *figures), flush=True)

    print("| forest | seconds | leaves a tree | depth | test log loss |")
    show("embedforest, defaults", ours(RandomForest(trees=trees)))
    for min_leaf in min_leaves:
        show(f"embedforest, min_leaf {min_leaf}", ours(RandomForest(trees=trees, min_leaf=min_leaf)))
        show(f"scikit-learn, min_samples_leaf {min_leaf}", theirs(min_leaf))


def generated_codes(rows: int, seeds: range) -> BinnedRows:
    """Parts whose first 28 columns are the generator's and the rest noise. Each is made when it is read."""
    cuts = quantile_edges(generated_rows(10_000, 28, 0)[0])

    def read(seed: int, signal: np.ndarray) -> np.ndarray:
        bin_indices = np.frombuffer(np.random.default_rng(seed).bytes(rows * COLUMNS), np.uint8).reshape(rows, COLUMNS)
        return np.hstack([signal, np.minimum(bin_indices[:, 28:], 254)])

    parts, labels = [], []
    for seed in seeds:
        X, y = generated_rows(rows, 28, seed)
        parts.append(BinnedPart(rows, partial(read, seed, codes_of(X, cuts))))
        labels.append(y)
    return code_rows(parts, np.concatenate(labels))


def time_generated(rows: int, trees: int, worker_group: WorkerGroup) -> str:
    """A table row. The seconds run from the end of the first trees grown together, so they leave out loading."""
    size, marks, waits, sent = min(rows, PART_ROWS), [], [], []

    def all_reduce(array: np.ndarray) -> np.ndarray:
        started = time.perf_counter()
        total = worker_group.add(array)
        waits.append((time.perf_counter() - started) * bool(marks))
        sent.append(array.nbytes)
        return total

    def report(_: str, done: float, __: float) -> None:
        marks.append((done / rows, time.perf_counter(), sum(waits)))

    train = generated_codes(size, range(1 + worker_group.rank, 1 + rows // size, worker_group.size))
    job = job_of(train, generated_codes(1_000, range(1)))
    own = replace(worker_group, threads=1, all_reduce=all_reduce, progress=report)
    forest = fit_random_forest(job, RandomForest(trees=trees), own).forest
    nodes, test = forest.nodes, generated_codes(HELD_OUT_ROWS, range(10_000, 10_001))
    test_loss = TARGET.loss(forest.predict_binned(test.parts[0].read()), test.labelled)
    grown, seconds, waited = np.subtract(marks[-1], marks[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    shape = f"{len(nodes.left) // (2 * trees):,} | {len(list(nodes.levels()))}"
    timing = f"{seconds / max(grown, 1):.2f} | {waited / max(grown, 1):.2f} | {sum(sent) / trees / 1e6:.0f}"
    return f"| {rows:,} | {worker_group.size} | {shape} | {timing} | {peak:.2f} | {test_loss:.4f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["scikit-learn", "scale"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--trees", type=int, default=8, help="for scale, more than the 4,194,304 / rows grown at once")
    parser.add_argument("--min-leaves", type=int, nargs="+", default=[20], help="scikit-learn's min_samples_leaf")
    parser.add_argument("--workers", type=int, default=1, help="for scale; more than one runs on Ray")
    options = parser.parse_args()
    if options.table == "scikit-learn":
        compare(options.rows, options.trees, options.min_leaves)
        return
    print("| rows | workers | leaves a tree | depth | seconds a tree | in exchanges | MB sent | GB | test loss |")
    # Ray's workers import this file by name.
    os.environ["PYTHONPATH"] = os.pathsep.join([*sys.path])
    work = import_module("random_forest_speed").time_generated
    with open_executor(options.workers) as executor:
        print(executor.worker_group(partial(work, options.rows, options.trees), options.workers, lambda *_: None))


if __name__ == "__main__":
    main()
