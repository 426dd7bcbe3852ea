"""The random engine against a plain grower, and a worker group of it against one worker."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss

from embedforest.forests.random import engine, growth
from embedforest.forests.random.engine import fit_random_forest, grow_trees
from embedforest.forests.random.leaves import as_nodes
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.spec import RandomForest
from embedforest.trees import Forest
from tests.runtime.test_distributed import TARGETS, forest_job, sample


def job_of(train, valid=None, task="binary"):
    return replace(forest_job("random", task, train, valid or train), bin_counts=np.full(train[0].shape[1], 255))


def in_threads(jobs, settings):
    board, barrier = [None] * len(jobs), threading.Barrier(len(jobs), timeout=60)

    def work(rank):
        def gather(value):
            board[rank] = value
            barrier.wait()
            values = list(board)
            barrier.wait()
            return values

        return fit_random_forest(jobs[rank], settings, WorkerGroup(rank, len(jobs), threads=1 + rank, gather=gather))

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(work, range(len(jobs))))


def plain_tree(bin_indices, labels, weights, rows, parent, settings, rates):
    """Sift's tree by recursion over every cut. It writes each row's rate, those of weight 0 included."""
    own = np.array([weights[rows] @ labels[rows], weights[rows].sum()])

    def gini(part):
        weight, positive = weights[part].sum(), weights[part] @ labels[part]
        return 2 * positive * (1 - positive / weight) if weight else 0

    best, count = (gini(rows) - 1e-9, None), np.count_nonzero(weights[rows])
    for values in bin_indices[rows].T if count > settings.leaf_size else ():
        for cut in np.unique(values[(values < 255) & (weights[rows] > 0)]):
            cut = cut if (weights[rows][(values > cut) & (values < 255)] > 0).any() else 254
            parts = rows[values <= cut], rows[(values > cut) & (values < 255)], rows[values == 255]
            best = min(best, (sum(map(gini, parts)), parts), key=lambda each: each[0])
    if best[1] is None:
        tally = own + parent if settings.smoothing or not count else own
        rates[rows] = tally[0] / tally[1]
    for part in best[1] or ():
        plain_tree(bin_indices, labels, weights, part, own, settings, rates)


@pytest.mark.parametrize(("smoothing", "steepness"), [(False, 0), (True, 0), (True, 1.5)])
def test_a_tree_is_the_plain_one(smoothing, steepness):
    rng = np.random.default_rng(0)
    bin_indices = np.where(rng.random((2_000, 3)) < [0.2, 0.03, 0], 255, rng.integers(12, size=(2_000, 3)))
    labels = rng.random(2_000) < expit(
        (bin_indices[:, 0] == 255) + (bin_indices[:, 1] % 5) * (bin_indices[:, 2] > 6) / 2 - 2
    )
    weights = (rng.exponential(size=2_000) * (rng.random(2_000) < 0.7)).astype(np.float32)
    job = job_of((bin_indices, labels))
    job = replace(job, train=replace(job.train, labelled=job.train.labelled._replace(weights=weights)))
    settings = RandomForest(leaf_size=60, min_leaf=1, columns=3, row_share=1, smoothing=smoothing, steepness=steepness)
    [(_, nodes)], expected = grow_trees(job, settings, 1, WorkerGroup()), np.empty(2_000)
    plain_tree(bin_indices, labels, weights.astype(float), np.arange(2_000), 0, settings, expected)
    if steepness:
        odds = expected / (1 - expected) * (weights @ ~labels) / (weights @ labels)
        expected = 1 / (1 + odds**-steepness)
    assert len(np.unique(expected)) > 20
    np.testing.assert_allclose(Forest(nodes).predict_binned(bin_indices.astype(np.uint8))[:, 0], expected, atol=1e-5)
    splits = nodes.left >= 0
    children = nodes.cover[nodes.left[splits]] + nodes.cover[nodes.left[splits] + 1]
    np.testing.assert_allclose(nodes.cover[splits], children, rtol=1e-5)


def test_only_the_third_branch_tells_missing_from_the_median():
    bin_indices = np.resize([0, 1, 1, 2, 255], (1_000, 1))
    job, probes = job_of((bin_indices, bin_indices[:, 0] == 255)), np.array([[1], [255]], np.uint8)
    for branch in (True, False):
        settings = RandomForest(trees=5, missing_branch=branch)
        median, missing = fit_random_forest(job, settings, WorkerGroup()).forest.predict_binned(probes)[:, 0]
        assert missing > median + 5 if branch else missing == median


def test_it_is_calibrated_and_as_good_as_scikit_learns_forest():
    train, valid, (bin_indices, labels) = (
        sample("binary", rows, seed) for seed, rows in enumerate((4_000, 2_000, 6_000))
    )
    ours = expit(
        fit_random_forest(job_of(train, valid), RandomForest(trees=40), WorkerGroup()).forest.predict_binned(
            bin_indices.astype(np.uint8)
        )
    )
    theirs = RandomForestClassifier(40, min_samples_leaf=10, random_state=0).fit(*train).predict_proba(bin_indices)
    assert log_loss(labels, ours) < log_loss(labels, theirs) * 1.02
    assert ours.mean() == pytest.approx(labels.mean(), abs=0.015)


@pytest.mark.parametrize("task", TARGETS)
def test_uneven_workers_and_small_batches_grow_one_workers_forest(task, monkeypatch):
    """The middle worker has no rows, and the labels are sorted, so no worker's rows are like another's."""
    (bin_indices, labels), valid, settings = sample(task, 2_000, 0), sample(task, 600, 1), RandomForest(trees=6)
    order = np.argsort(labels) if task != "ranking" else np.arange(2_000)
    train = bin_indices[order], labels[order]
    whole = job_of(train, valid, task)
    alone = fit_random_forest(whole, settings, WorkerGroup())
    monkeypatch.setattr(growth, "HISTOGRAM_BYTES", 20_000)
    cuts = (slice(0, 300), slice(0, 0), slice(300, None))
    jobs = [job_of(*(tuple(array[cut] for array in rows) for rows in (train, valid)), task) for cut in cuts]
    scores = alone.forest.predict_binned(valid[0].astype(np.uint8))
    losses, weights = whole.target.training_losses(scores, whole.valid.labelled)
    assert losses.sum() / weights.sum() == pytest.approx(alone.curve[-1], rel=1e-4)
    assert alone.curve[-1] < 0.75 * alone.curve[0]
    assert alone.forest.nodes.output.tolist() == list(range(whole.target.n_outputs)) * 6
    for fitted in in_threads(jobs, settings):
        assert fitted.curve == pytest.approx(alone.curve, rel=5e-3)
        if task in ("binary", "multiclass"):  # sums of other labels round, which breaks ties another way
            assert np.array_equal(fitted.forest.nodes.threshold, alone.forest.nodes.threshold)


def test_constant_columns_give_the_rate_over_all_workers():
    jobs = [job_of((np.zeros((1_000, 2)), np.arange(1_000) < positives)) for positives in (100, 900)]
    forest = in_threads(jobs, RandomForest(trees=3, row_share=1))[0].forest
    assert forest.nodes.cover.tolist() == [2_000] * 3
    assert expit(forest.predict(np.zeros((1, 2)))) == pytest.approx(0.5, abs=1e-3)


def test_leaf_size_and_depth_stop_growth():
    rng = np.random.default_rng(0)
    job = job_of((rng.integers(255, size=(20_000, 8)), rng.integers(2, size=20_000)))
    [(_, deep)] = grow_trees(job, RandomForest(leaf_size=10, min_leaf=3), 2, WorkerGroup())
    assert len(list(deep.levels())) > 20
    assert (deep.cover[deep.left >= 0].min(), deep.cover.min()) == (11, 3)
    [(_, shallow)] = grow_trees(job, RandomForest(max_depth=5), 2, WorkerGroup())
    assert len(list(shallow.levels())) == 5


def test_a_second_attempt_grows_only_the_missing_trees(tmp_path, monkeypatch):
    job, settings, calls = job_of(sample("binary", 1_000, 0)), RandomForest(trees=7), []
    whole = fit_random_forest(job, settings, WorkerGroup())
    monkeypatch.setattr(engine, "ROWS_AT_ONCE", 2_000)
    job = replace(job, checkpoint=str(tmp_path / "trees"))
    list(islice(grow_trees(job, settings, 7, WorkerGroup()), 2))
    monkeypatch.setattr(engine, "as_nodes", lambda *given: calls.append(len(given[1])) or as_nodes(*given))
    resumed = fit_random_forest(job, settings, WorkerGroup())
    assert calls == [2, 1]
    assert np.array_equal(resumed.forest.nodes.value, whole.forest.nodes.value)
