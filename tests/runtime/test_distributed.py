"""Several workers against one: as plain processes, then on a private Ray. `test_cluster.py` has a whole job."""

import multiprocessing
import os
import socket
import threading
import time
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

import embedforest
from embedforest import InputError, RunError, spec, storage
from embedforest.datasets.stage_outputs import Featurised, FittedFeatures
from embedforest.forests.boosting import default_shape
from embedforest.forests.engines import fit_forest, trainer_of
from embedforest.forests.trainer import BinnedPart, BinnedRows, ForestJob
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.tasks.binary import Binary
from embedforest.tasks.multiclass import Multiclass
from embedforest.tasks.ranking import Ranking
from embedforest.tasks.regression import Regression
from embedforest.tasks.target import WeightedLabels
from tests.conftest import command, free_port, stage_in

ENGINES = ["lightgbm", "xgboost"]
TARGETS = {
    "binary": Binary(["0", "1"]),
    "multiclass": Multiclass(["a", "b", "c"]),
    "regression": Regression(),
    "ranking": Ranking(),
}


def _worker(function, rank, size, board, barrier):
    def gather(value):
        board[rank] = value
        barrier.wait(100)
        values = list(board)
        barrier.wait(100)
        return values

    return function(WorkerGroup(rank, size, gather=gather))


@pytest.fixture(scope="module")
def in_worker_group():
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(2) as pool:

        def run(function):
            board, barrier = manager.list([None] * 2), manager.Barrier(2)
            return pool.starmap_async(_worker, [(function, rank, 2, board, barrier) for rank in (0, 1)], 1).get(200)

        yield run


def code_rows(bin_indices, labels, outputs=1):
    labelled = WeightedLabels(labels.astype(np.float32), np.ones(len(labels), np.float32), np.arange(len(labels)) // 10)
    parts = [BinnedPart(len(part), part.copy) for part in np.array_split(bin_indices.astype(np.uint8), 2)]
    return BinnedRows(parts, labelled, np.zeros((len(labels), outputs), np.float32))


def forest_job(engine, task, train, valid, params=None):
    target = TARGETS[task]
    train, valid = (code_rows(*rows, target.n_outputs) for rows in (train, valid))
    return ForestJob("", engine, target, train, valid, np.full(3, 255), params or {}, 150, 10, 0)


def sample(task, rows, seed):
    rng = np.random.default_rng(seed)
    bin_indices = rng.integers(256, size=(rows, 3))
    signal = (bin_indices[:, 0] > 128) + bin_indices[:, 1] / 255 + (bin_indices[:, 2] == 255) + rng.normal(0, 0.3, rows)
    return bin_indices, signal if task == "regression" else np.digitize(signal, [1] if task == "binary" else [0.7, 1.4])


def _fit_own(jobs, worker_group):
    return fit_forest(jobs[worker_group.rank], worker_group)[:2]


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("engine", ENGINES)
def test_our_scores_equal_the_trainers(engine, task):
    job = forest_job(engine, task, sample(task, 3_000, 0), valid := sample(task, 500, 1))
    offset = np.random.default_rng(0).normal(size=job.valid.offset.shape).astype(np.float32)
    job = replace(job, valid=replace(job.valid, offset=offset))
    with trainer_of(engine).booster(job, default_shape(3_000, 3, True), WorkerGroup()) as booster:
        theirs = [booster.add_round() for _ in range(40)][-1]
        ours = booster.forest(booster.n_rounds()).predict_binned(valid[0].astype(np.uint8)) + offset
    assert np.abs(ours - offset).max() > 0.1
    assert job.target.predictions(ours) == pytest.approx(job.target.predictions(theirs.astype(float)), abs=1e-5)


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("engine", ENGINES)
def test_two_workers_match_one_even_when_sorted_by_the_useful_column(in_worker_group, engine, task):
    (bin_indices, labels), valid = sample(task, 4_000, 0), sample(task, 1_000, 1)
    order = np.argsort(bin_indices[:, 0] > 128, kind="stable") if task != "ranking" else np.arange(4_000)
    bin_indices, labels = bin_indices[order], labels[order]
    halves = [(slice(1_500), slice(300)), (slice(1_500, None), slice(300, None))]
    jobs = [forest_job(engine, task, (bin_indices[a], labels[a]), (valid[0][b], valid[1][b])) for a, b in halves]
    (forest, curve), (_, other_curve) = in_worker_group(partial(_fit_own, jobs))
    alone = forest_job(engine, task, (bin_indices, labels), valid)
    assert curve == other_curve
    assert min(curve) == pytest.approx(min(fit_forest(alone, WorkerGroup())[1]), rel=0.03, abs=0.005)
    losses, weights = alone.target.training_losses(
        forest.predict_binned(valid[0].astype(np.uint8)), alone.valid.labelled
    )
    assert losses.sum() / weights.sum() == pytest.approx(min(curve), 1e-4)


@pytest.mark.parametrize("engine", ENGINES)
def test_workers_of_one_class_each_or_without_validation_rows_train_together(in_worker_group, engine):
    bin_indices, labels = sample("binary", 4_000, 0)
    valid, nothing = sample("binary", 1_000, 1), (np.empty((0, 3)), np.empty(0))
    jobs = [
        forest_job(engine, "binary", (bin_indices[labels == k], labels[labels == k]), v)
        for k, v in enumerate((valid, nothing))
    ]
    (forest, curve), _ = in_worker_group(partial(_fit_own, jobs))
    assert min(curve) < 0.4
    assert forest.predict_binned(valid[0].astype(np.uint8)).mean() == pytest.approx(0, abs=0.3)


@pytest.mark.parametrize("engine", ENGINES)
def test_early_stopping_is_global_when_one_workers_labels_are_flipped(in_worker_group, engine):
    bin_indices, labels = sample("binary", 1_000, 1)
    valids = [(bin_indices[:700], labels[:700]), (bin_indices[700:], 1 - labels[700:])]
    jobs = [forest_job(engine, "binary", sample("binary", 2_000, 2 + k), valid) for k, valid in enumerate(valids)]
    (forest, curve), (_, other_curve) = in_worker_group(partial(_fit_own, jobs))
    assert curve == other_curve
    assert 0 < forest.n_trees == np.argmin(curve) < 100


@pytest.mark.parametrize("engine", ENGINES)
def test_workers_with_opposite_label_rates_and_a_constant_column_predict_a_half(in_worker_group, engine):
    labels, constant = np.arange(1_000) % 10 == 0, np.zeros((1_000, 3))
    jobs = [forest_job(engine, "binary", (constant, y), (constant, y)) for y in (labels, ~labels)]
    (forest, curve), _ = in_worker_group(partial(_fit_own, jobs))
    assert forest.predict_binned(np.zeros((1, 3), np.uint8)) == pytest.approx(0, abs=1e-6)
    assert curve == pytest.approx([np.log(2)] * len(curve))


@pytest.mark.parametrize("engine", ENGINES)
def test_the_root_counts_every_workers_rows(in_worker_group, engine):
    jobs = [forest_job(engine, "regression", *(sample("regression", n, k) for k in (0, 1))) for n in (700, 300)]
    (forest, _), _ = in_worker_group(partial(_fit_own, jobs))
    assert forest.nodes.cover[0] == pytest.approx(1_000)


def _listeners_while_fitting(jobs, worker_group):
    """Rank 1 is slow after each gather, so that rank 0 is seen while it waits for a connection."""
    seen, ended = set(), threading.Event()

    def watch():
        while not ended.wait(0.005):
            seen.update(each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN")

    def gather(value):
        values = worker_group.gather(value)
        time.sleep(0.1 * worker_group.rank)
        return values

    threading.Thread(target=watch).start()
    try:
        fit_forest(replace(jobs[worker_group.rank], rounds=2), replace(worker_group, gather=gather))
    finally:
        ended.set()
    return seen


def test_lightgbm_workers_listen_only_on_their_own_address(in_worker_group):
    jobs = [forest_job("lightgbm", "binary", sample("binary", 500, k), sample("binary", 100, 2)) for k in (0, 1)]
    assert in_worker_group(partial(_listeners_while_fitting, jobs))[0] == {"127.0.0.1"}


def _leave_at_round_3(jobs, worker_group):
    def point(_, step, __):
        if step == 3 and worker_group.rank == 1:
            raise RunError("left")

    try:
        return fit_forest(jobs[worker_group.rank], replace(worker_group, point=point))
    except RunError as error:
        return str(error)


def test_a_lightgbm_worker_that_loses_another_says_so(in_worker_group):
    jobs = [forest_job("lightgbm", "binary", sample("binary", 2_000, k), sample("binary", 500, 2)) for k in (0, 1)]
    assert "lost another" in in_worker_group(partial(_leave_at_round_3, jobs))[0]


def test_three_lightgbm_workers_grow_one_workers_trees_though_a_stranger_calls():
    """Threads will do, since LightGBM keeps its network by thread."""
    board, barrier, curves = [None] * 3, threading.Barrier(3, timeout=60), {}

    def work(rank):
        def gather(value):
            if rank == 0 and isinstance(value, tuple) and isinstance(value[1], bytes):
                with socket.create_connection(value[0]) as stranger:
                    stranger.sendall(bytes(32))
            board[rank] = value
            barrier.wait()
            values = list(board)
            barrier.wait()
            return values

        curves[rank] = fit_forest(job(slice(rank, None, 3)), WorkerGroup(rank, 3, gather=gather))[1]

    def job(rows):
        params = {"feature_fraction": 1, "extra_trees": False}
        return replace(
            forest_job("lightgbm", "regression", (bin_indices[rows], labels[rows]), valid, params), rounds=10
        )

    bin_indices, labels = valid = sample("regression", 6_000, 0)
    threads = [threading.Thread(target=work, args=[rank]) for rank in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert (
        curves[0] == curves[1] == curves[2] == pytest.approx(fit_forest(job(slice(None)), WorkerGroup())[1], rel=1e-4)
    )


def one_hot_job(seed, params):
    """Column 0 is a number, and columns 1 to 4 and 5 to 8 are two categories."""
    rng = np.random.default_rng(seed)
    number, ids = rng.integers(256, size=(4_000, 1)), rng.integers(5, size=(4_000, 2))
    bin_indices = np.hstack([number, ids[:, :1] == np.arange(4), ids[:, 1:] == np.arange(4)])
    labels = rng.logistic(size=4_000) < number[:, 0] / 128 - 1 + 2 * (ids[:, 0] == 1) * (ids[:, 1] == 2) - (
        ids[:, 1] == 0
    )
    job = forest_job(
        "lightgbm", "binary", (bin_indices[:3_000], labels[:3_000]), (bin_indices[3_000:], labels[3_000:]), params
    )
    groups = [np.arange(1, 5), np.arange(5, 9)]
    return replace(job, bin_counts=np.array([255] + [2] * 8), one_hots=groups, has_fields=False, rounds=60)


def test_bundling_one_hot_columns_changes_no_tree_and_goss_costs_little(in_worker_group):
    def curve(**params):
        return in_worker_group(
            partial(_fit_own, [one_hot_job(rank, params | {"feature_fraction": 1}) for rank in (0, 1)])
        )[0][1]

    plain, goss = curve(enable_bundle=False), curve(data_sample_strategy="goss")
    assert curve(enable_bundle=True) == pytest.approx(plain, rel=1e-5)
    assert goss != plain
    assert min(goss) == pytest.approx(min(plain), rel=0.01)


def test_lightgbm_bundles_each_category_by_itself(tmp_path):
    import lightgbm

    from embedforest.forests.lightgbm_engine import BINNING, _reference_rows

    params = BINNING | {"enable_bundle": True, "is_enable_sparse": False, "verbosity": -1}
    lightgbm.Dataset(_reference_rows(one_hot_job(0, {})), params=params).construct()._dump_text(tmp_path / "bins")
    assert "num_groups: 3\n" in (tmp_path / "bins").read_text()


@pytest.mark.parametrize(("engine", "params"), [("lightgbm", {"max_leaves": 2}), ("xgboost", {"max_depth": 1})])
def test_an_engines_own_parameters_are_passed_through(engine, params):
    forest, _, _ = fit_forest(
        forest_job(engine, "binary", sample("binary", 9_000, 0), sample("binary", 500, 1), params), WorkerGroup()
    )
    assert len(forest.nodes.feature) == 3 * forest.n_trees


def network_job(folder, checkpoint=""):
    """A job on the shared run's featurised rows."""
    from embedforest.datasets.featurised import encoded_of
    from embedforest.datasets.parts import parts_of, weighted_labels_of
    from embedforest.network.batches import Examples
    from embedforest.network.layout import plan_embedding
    from embedforest.network.loop import NetworkJob

    features = stage_in(folder / "out", "features", FittedFeatures)
    featurised = stage_in(folder / "out", "featurise", Featurised)
    featuriser, settings = features.featuriser(), spec.Network(residual_units=[16, 8], numbers="both", epochs=9)
    train, valid = (
        Examples(encoded_of(featuriser, t), weighted_labels_of(t))
        for t in (parts_of(featurised, k)[0].read() for k in ("fit", "valid"))
    )
    layout = plan_embedding(settings, featuriser.layout, features.vocabulary_sizes, train.encoded.bin_indices)
    rows = len(train.labelled.labels)
    return NetworkJob(
        "",
        settings,
        TARGETS["binary"],
        layout,
        featuriser,
        True,
        [lambda: train],
        [lambda: valid],
        rows,
        1.0,
        0,
        checkpoint,
    ), featuriser


def _take_steps(folder, port, worker_group):
    import torch

    from embedforest.network.batches import Batcher
    from embedforest.network.deep_crossing import DeepCrossing
    from embedforest.network.optimiser import Stepper

    if worker_group.size > 1:
        torch.distributed.init_process_group(
            "gloo", f"tcp://127.0.0.1:{port}", rank=worker_group.rank, world_size=worker_group.size
        )
    job, _ = network_job(folder)
    torch.manual_seed(0)
    model = DeepCrossing(job.settings, job.layout, job.featuriser)
    stepper, batcher = (
        Stepper(model, job.settings, Binary(["0", "1"]), worker_group.size, 1.0),
        Batcher(job.layout, False),
    )
    cuts = [32, 5, 64, 20]  # the third step leaves one worker without rows
    shares = [
        np.split(np.arange(64) + 64 * step, [cut] * (worker_group.size > 1))[worker_group.rank]
        for step, cut in enumerate(cuts)
    ]
    list(stepper.steps(batcher.batch(job.train[0](), rows) for rows in shares))
    return np.concatenate([tensor.numpy().ravel() for tensor in model.state_dict().values()])


def test_two_network_workers_reach_one_workers_weights(in_worker_group, clicks):
    first, second = in_worker_group(partial(_take_steps, clicks[0], free_port()))
    assert np.array_equal(first, second)
    assert np.abs(first - _take_steps(clicks[0], 0, WorkerGroup())).max() < 1e-4


def test_a_step_as_on_a_gpu_never_reads_a_tensor_and_stays_near_float32(clicks):
    import torch
    from torch.overrides import TorchFunctionMode

    from embedforest.network.batches import Batcher
    from embedforest.network.deep_crossing import DeepCrossing
    from embedforest.network.optimiser import Stepper

    called, (job, _) = set(), network_job(clicks[0])
    batches = list(Batcher(job.layout, False).once(job.train[0](), 256))[:8]

    class Recording(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.add(function.__name__)
            return function(*args, **kwargs or {})

    def loss_after(as_on_a_gpu):
        torch.manual_seed(0)
        stepper = Stepper(
            DeepCrossing(job.settings, job.layout, job.featuriser), job.settings, Binary(["0", "1"]), 1, 1.0
        )
        stepper.bf16 = stepper.ahead = as_on_a_gpu
        with Recording():
            assert len(list(stepper.steps(batches))) == len(batches)
        return stepper.losses(batches[0])[0].tolist()

    low, full = loss_after(True), loss_after(False)
    assert low != full
    assert low == pytest.approx(full, rel=0.01)
    assert "embedding_bag" in called
    assert not called & {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "__bool__", "__float__", "__int__"}


def test_the_served_kernels_equal_the_torch_network(clicks):
    from embedforest.features.embedding import embed_encoded
    from embedforest.model.baseline import Baseline
    from embedforest.network.loop import fit_network

    job, featuriser = network_job(clicks[0], "no checkpoint")
    model, curve = fit_network(job, WorkerGroup())
    (layer, deep), (encoded, labelled) = model.export(), job.valid[0]()
    assert min(curve) < curve[0]
    assert job.target.loss(embed_encoded(layer, encoded)[:, -1:], labelled) == pytest.approx(min(curve), abs=1e-5)

    from embedforest.network.batches import Batcher
    from embedforest.network.optimiser import Stepper

    batch = Batcher(job.layout, False).batch(job.valid[0](), np.arange(len(labelled.labels)))
    theirs = Stepper(model.eval(), job.settings, Binary(["0", "1"]), 1, 1.0).losses(batch)[0][0].item() / len(
        labelled.labels
    )
    ours = Baseline(job.target, featuriser, layer, deep).score_encoded(encoded)
    assert job.target.loss(ours, labelled) == pytest.approx(theirs, abs=1e-5)


def test_the_network_resumes_from_its_checkpoint(clicks, tmp_path, monkeypatch):
    from embedforest.network import loop

    def interrupt(_, done, __):
        if os.path.exists(job.checkpoint):
            raise KeyboardInterrupt

    monkeypatch.setattr("embedforest.runtime.checkpoint.CHECKPOINT_SECONDS", 0)
    job, _ = network_job(clicks[0], str(tmp_path / "checkpoint.pt"))
    whole = loop.fit_network(replace(job, checkpoint=str(tmp_path / "other.pt")), WorkerGroup())[1]
    with pytest.raises(KeyboardInterrupt):
        loop.fit_network(job, WorkerGroup(progress=interrupt))
    seen = []
    resumed = loop.fit_network(job, WorkerGroup(progress=lambda _, done, __: seen.append(done)))[1]
    assert resumed[:2] == whole[:2]
    assert seen[0] > 40 * (seen[1] - seen[0])


def test_two_workers_of_a_private_ray_score_like_one_process(clicks, bucket, tmp_path):
    folder, model = clicks[0], clicks[0] / "out/model"
    pq.write_table(test := pq.read_table(folder / "test.parquet"), tmp_path / "0.parquet")
    pq.write_table(test.take(np.arange(500_000) % 3_000), tmp_path / "1.parquet")
    pq.write_table(test, tmp_path / "2.parquet")
    done = command("predict", model, tmp_path, "--out", f"{bucket}/p.parquet", "--workers", 2)
    assert done.returncode == 0, done.stderr
    expected = embedforest.load(model).predict(pq.read_table(tmp_path))
    assert np.array_equal(storage.read_table(f"{bucket}/p.parquet")["prediction"], expected)


@pytest.mark.parametrize("place", ["local", "s3"])
def test_a_file_appears_whole_or_not_at_all(place, tmp_path, request):
    url = f"{tmp_path if place == 'local' else request.getfixturevalue('bucket')}/deep/file.json"
    storage.write_json(url, "first")
    with pytest.raises(InputError), storage.writing(url) as file:  # noqa: PT012
        file.write(b"x" * 100)
        raise InputError
    assert storage.read_json(url) == "first"
    storage.remove(url)
    assert not storage.exists(url)
