"""Locks, retries, checkpoints, the shuffle and memory budgets, without Ray. `soak/` kills real workers."""

import errno
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from botocore.exceptions import ClientError
from s3fs.errors import translate_boto_error

import embedforest
from embedforest import InputError, RunError, fingerprints, spec, storage
from embedforest.commands.clean import clean
from embedforest.commands.plan import plan_pipeline
from embedforest.datasets import shuffle
from embedforest.datasets.key_counts import most_frequent
from embedforest.forests.engines import fit_forest
from embedforest.runtime import executor, limits, lock
from embedforest.runtime import run as runs
from embedforest.runtime.stage import Output, RowCount, Stage, Workspace, scratch
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.sizing.budget import GB, ForestSize
from embedforest.training.pipeline import open_run
from tests.conftest import command
from tests.runtime.test_distributed import ENGINES, forest_job, sample

PIPELINE = spec.load_pipeline({"data": {"train": "none", "label": "y"}})


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(executor.Executor, "pause_seconds", 0)
    return str(tmp_path) if request.param == "local" else f"{request.getfixturevalue('bucket')}/{tmp_path.name}"


def test_a_second_run_is_refused_until_the_first_ends(folder):
    with lock.locked(folder) as held:
        with pytest.raises(InputError, match="Another run"), lock.locked(folder):
            pass
        held.confirm()
    with lock.locked(folder):
        pass


def test_a_run_folder_can_be_copied_with_its_lock_to_s3_and_back(bucket, tmp_path):
    with storage.writing(f"{bucket}/copied/.lock"):
        pass
    with lock.locked(f"{bucket}/copied") as held:
        held.confirm()
        (tmp_path / ".lock").mkdir()
        (tmp_path / ".lock/1").write_bytes(storage.read_range(f"{bucket}/copied/.lock/1", 0, 32))
    with lock.locked(str(tmp_path)), pytest.raises(lock.Busy), lock.locked(str(tmp_path)):
        pass


@pytest.mark.parametrize("winner", ["rival", "nobody"])
def test_a_409_in_the_race_for_a_lease_goes_to_whoever_then_holds_it(bucket, monkeypatch, winner):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    lease = lock.Lease(f"{bucket}/race-{winner}")
    write = lease.fs.pipe_file

    def conflict_once(path, *_, **__):
        monkeypatch.setattr(lease.fs, "pipe_file", write)
        if winner == "rival":
            write(path, b"rival")
        answer = {"Error": {"Code": "ConditionalRequestConflict"}, "ResponseMetadata": {"HTTPStatusCode": 409}}
        raise translate_boto_error(ClientError(answer, "PutObject"))

    monkeypatch.setattr(lease.fs, "pipe_file", conflict_once)
    with pytest.raises(lock.Busy) if winner == "rival" else nullcontext():
        lease.acquire()
    assert lease.fs.cat_file(lease.path) == (b"rival" if winner == "rival" else lease.token)


@pytest.mark.parametrize("scheme", ["gs", "abfs", "nonesuch"])
def test_a_store_without_its_driver_is_refused_by_name(scheme, monkeypatch):
    for driver in ("gcsfs", "adlfs"):
        monkeypatch.setitem(sys.modules, driver, None)
    with pytest.raises(InputError, match=f"{scheme}:// locations can't be opened.*s3://"):
        embedforest.train({"data": {"train": f"{scheme}://logs/clicks", "label": "y"}}, "out")
    with pytest.raises(InputError, match=f"^{scheme}:// locations"):
        embedforest.load(f"{scheme}://logs/model")


def test_a_stalled_holder_is_replaced_and_then_cannot_commit(bucket, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock, "STALE_SECONDS", 1)
    stalled = lock.Lease(f"{bucket}/stalled")
    stalled.acquire()
    with lock.locked(f"{bucket}/stalled"):
        stalled.keep(threading.Event())
        with pytest.raises(RunError, match="took"):
            stalled.confirm()


def test_a_lease_that_cannot_be_renewed_ends_a_run_that_hangs(bucket, monkeypatch, request):
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as a shell starts a background job
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock, "OUTAGE_SECONDS", 0.3)
    monkeypatch.setattr(lock.Lease, "keep", lambda *_: None)
    with pytest.raises(RunError, match="down or full"), lock.locked(f"{bucket}/down"):
        [time.sleep(0.01) for _ in range(3_000)]


@dataclass(frozen=True, kw_only=True)
class Got(Output):
    got: Any


@dataclass(frozen=True)
class Toy(Stage[Got]):
    does: Callable[[Workspace], Any] = field(default=lambda _: None, compare=False)
    reads: Any = None

    def work(self, workspace: Workspace) -> Got:
        return Got(rows_used={"toy": RowCount(1, 2)}, got=self.does(workspace))


def test_a_stages_key_follows_what_it_reads_but_not_where_it_runs(tmp_path):
    run = runs.Run(PIPELINE, str(tmp_path), executor.Executor())
    first, moved, wider = (Toy(reads=spec.Network(**each)).run(run, "a") for each in ({}, {"workers": 2}, {"width": 8}))
    assert first == moved
    assert first.folder != wider.folder
    assert run.rows_used == {"a": {"toy": {"used": 1, "available": 2}}}
    with pytest.raises(TypeError, match="ndarray"):
        Toy(reads=np.arange(3)).run(run, "a")


def test_a_failed_map_goes_on_from_its_checkpoint_and_a_redone_stage_outdates_the_next(folder, monkeypatch):
    monkeypatch.setattr("embedforest.runtime.checkpoint.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(executor, "MAX_THREADS", 1)
    done = []

    def job(number):
        done.append(number)
        if done == [0, 1, 2]:
            raise RunError("lost")
        return number * 10

    with open_run(PIPELINE, folder) as run:

        def both():
            first = Toy(lambda workspace: workspace.resumable_map("", job, range(4), [1] * 4)).run(run, "a")
            return first, Toy(reads=first).run(run, "b")

        first, second = both()
        assert (done, first.got) == ([0, 1, 2, 2, 3], [0, 10, 20, 30])
        assert not storage.exists(scratch(first.folder, ".json"))
        assert both() == (first, second)
        storage.remove(first.folder)
        assert both()[1].folder != second.folder


@pytest.mark.parametrize(("error", "attempts"), [(RunError("lost"), 4), (OSError(errno.ENOSPC, "full"), 1)])
def test_a_lasting_failure_ends_in_advice(folder, error, attempts):
    calls = []

    def work(_):
        calls.append(1)
        raise error

    with pytest.raises(RunError, match="same command again"), open_run(PIPELINE, folder) as run:
        run.step("step", work)
    assert len(calls) == attempts


@pytest.mark.parametrize("seconds", [1, 250, 10_000])
@pytest.mark.parametrize("advances", [False, True])
def test_a_slow_failure_stops_unless_each_attempt_gets_further(monkeypatch, seconds, advances):
    clock, calls = SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=lambda _: None), []
    monkeypatch.setattr(runs, "time", clock)

    def work(report):
        calls.append(1)
        clock.now += seconds / 2
        report("rows", len(calls) if advances else 5, 10)
        clock.now += seconds / 2
        if len(calls) < 10:
            raise RunError("the cause")

    survives = advances and seconds > 1
    with nullcontext() if survives else pytest.raises(RunError, match="the cause"):
        runs.Run(PIPELINE, "out", executor.Executor()).step("step", work)
    assert len(calls) == (10 if survives else 4)


def test_a_stage_is_done_again_when_the_source_changes(tmp_path, monkeypatch, request):
    def stage_after(source):
        (tmp_path / "module.py").write_text(source)
        fingerprints.code_version.cache_clear()
        return Toy(lambda _: source).run(runs.Run(PIPELINE, str(tmp_path), executor.Executor()), "a")

    monkeypatch.setattr(fingerprints, "PACKAGE", tmp_path)
    request.addfinalizer(fingerprints.code_version.cache_clear)
    assert stage_after("old") == stage_after("old")
    assert stage_after("new").got == "new"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "1000000000"}),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000", "pod/memory.max": "1000000000", "pod/job/cpu.max": "max 1"}),
        (
            "2:cpu,cpuacct:/docker/a\n1:memory:/docker/a",
            {
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": str(2**63 - 4096),
                "memory/docker/a/memory.limit_in_bytes": "1000000000",
            },
        ),
    ],
)
def test_work_is_sized_by_a_containers_limits(tmp_path, monkeypatch, membership, files):
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    assert limits.local_cores() == 64
    for name, text in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    with runs.open_executor(1) as alone:
        assert (alone.parallel_jobs, alone.memory_each(2)) == (3, 0.5 * GB)
        assert alone.worker_group(lambda worker_group: worker_group.threads, 1, print) == 3


@pytest.mark.parametrize("shards", [1, 3, 4, 11])
def test_the_shuffle_brings_every_row_to_its_shard_once_in_small_jobs(tmp_path, monkeypatch, shards):
    monkeypatch.setattr(shuffle, "FAN_OUT", 3)
    table = pa.table({"group": np.random.default_rng(0).integers(1 << 63, size=200 * shards, dtype=np.uint64)})
    moving = shuffle.Shuffle(str(tmp_path), shards)
    spills = [moving.partition(str(at), table.slice(at, 200), 0, shards) for at in range(0, len(table), 200)]
    with open_run(PIPELINE, str(tmp_path)) as run:
        streams = moving.finish(Workspace(run, str(tmp_path), lambda *_: None), "partition", spills, 200)
    groups = table["group"].to_numpy()
    assert max(map(len, streams)) <= 3
    for number in range(shards):
        assert sorted(moving.gather(streams[number])["group"].to_numpy()) == sorted(groups[groups % shards == number])


def test_a_key_that_is_once_in_every_shard_is_found_among_ten_times_the_room():
    rng, steady = np.random.default_rng(0), np.arange(1, 51, dtype=np.uint64)
    shards = (np.append(steady, rng.integers(1 << 63, size=500, dtype=np.uint64)) for _ in range(40))
    keys, counts = most_frequent((np.unique(shard, return_counts=True) for shard in shards), 400)
    assert len(keys) == 400
    assert np.array_equal(keys[counts > 1], steady)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_forest_that_dies_at_round_10_of_20_ends_with_20_trees(engine, tmp_path, monkeypatch):
    def die(_, step, __):
        if step == 10:
            raise RunError

    monkeypatch.setattr("embedforest.runtime.checkpoint.CHECKPOINT_SECONDS", 0)
    every_column = {"feature_fraction" if engine == "lightgbm" else "colsample_bytree": 1}
    job = replace(
        forest_job(engine, "multiclass", sample("multiclass", 3_000, 0), sample("multiclass", 500, 1)), rounds=20
    )
    job, steps = replace(job, params=every_column, has_fields=False), []
    whole, expected, _ = fit_forest(job, WorkerGroup())
    job = replace(job, checkpoint=str(tmp_path / "forest.npz"))
    with pytest.raises(RunError):
        fit_forest(job, WorkerGroup(point=die))
    forest, curve, _ = fit_forest(job, WorkerGroup(point=lambda _, step, __: steps.append(step)))
    assert (steps, forest.n_trees) == (list(range(11, 21)), 20 * 3)
    assert curve == pytest.approx(expected, rel=1e-4)
    bin_indices = job.valid.parts[0].read()
    assert forest.predict_binned(bin_indices) == pytest.approx(whole.predict_binned(bin_indices), abs=1e-4)


def test_arrays_read_back_under_just_their_names(tmp_path):
    storage.write_arrays(str(tmp_path / "a.npz"), {"weights_0": np.arange(3)})
    assert list(storage.read_arrays(str(tmp_path / "a.npz"))) == ["weights_0"]


def test_xgboost_grows_the_same_trees_from_external_memory():
    job = forest_job("xgboost", "binary", sample("binary", 3_000, 0), sample("binary", 500, 1))
    streamed = fit_forest(replace(job, external=True, rounds=15), WorkerGroup())[1]
    assert streamed == pytest.approx(fit_forest(replace(job, rounds=15), WorkerGroup())[1], rel=1e-5)


def size(engine, rows=10**9, **settings):
    return ForestSize(spec.Forest(workers=8, **settings), engine, rows, 10**6, 10**5, np.full(512, 64), 1)


def test_rows_that_do_not_fit_are_streamed_sampled_or_refused():
    assert size("lightgbm").fit(128 * GB) == (10**9, False)
    assert size("xgboost").fit(32 * GB) == (10**9, True)
    sampled = size("lightgbm", memory_gb=32)
    assert sampled.worker_bytes(sampled.fit(128 * GB)) == pytest.approx(32 * GB, rel=1e-6)
    with pytest.raises(
        InputError, match=r"needs about 7\d\.\d\d GB on each of 8 .* has 32.00 GB.* use 19 forest.workers"
    ):
        size("lightgbm").fit(32 * GB)
    with pytest.raises(InputError, match="at most 2,147,483,647 rows"):
        size("lightgbm", 3 * 10**9).fit(1_000 * GB)


def test_a_run_samples_to_its_budget_sees_changed_input_and_cleans_up(tmp_path, untracked, monkeypatch):
    def train(flip, *settings):
        pq.write_table(pa.table({"x": x, "y": (x > 0) ^ flip}), tmp_path / "log.parquet")
        pipeline = {"data": {"train": str(tmp_path / "log.parquet"), "label": "y"}, "features": {"numeric": "x"}}
        embedforest.train(pipeline, tmp_path / "out", ["network={epochs: 1, width: 8}", "forest.rounds=30", *settings])
        return embedforest.load(tmp_path / "out/model").predict_one({"x": 2.0})

    x = np.random.default_rng(0).normal(size=6_000)
    monkeypatch.setattr("embedforest.sizing.budget.PROCESS_BYTES", 0)
    with pytest.raises(InputError, match="lightgbm needs about"):
        train(False, "forest.memory_gb=0.00001")
    assert not (tmp_path / "out/work").exists()
    assert train(False, "forest.memory_gb=0.0003") > 0.7
    (manifest,) = (tmp_path / "out/work").glob("lightgbm-*/manifest.json")
    assert 1_000 < storage.read_json(str(manifest))["rows_used"]["plain"]["used"] < 4_000
    sampled = storage.read_json(str(tmp_path / "out/report.json"))["forest_rows"]["lightgbm"]["plain"]
    assert (
        sampled["used"] == storage.read_json(str(manifest))["rows_used"]["plain"]["used"] < 4_500 < sampled["available"]
    )
    with monkeypatch.context() as patch:  # the budget is under test, so the workers share this process
        patch.setattr("embedforest.training.pipeline.open_executor", lambda *_: nullcontext(executor.Executor()))
        train(False, "forest.memory_gb=0.0003", "forest.workers=8")
    whole = storage.read_json(str(tmp_path / "out/report.json"))["forest_rows"]["lightgbm"]["plain"]
    assert whole["used"] == whole["available"] == sampled["available"]
    assert train(True, "forest.memory_gb=0.0003") < 0.3
    (tmp_path / "out/work/notes.txt").write_text("mine")
    assert clean(str(tmp_path / "out")) > 10_000
    assert [path.name for path in (tmp_path / "out/work").iterdir()] == ["notes.txt"]
    assert embedforest.load(tmp_path / "out/model").predict_one({"x": 2.0}) < 0.3
    with pytest.raises(InputError, match="not a run's folder"):
        clean(str(tmp_path))


def test_plan_reads_no_rows_and_bounds_the_storage_of_a_real_run(clicks, monkeypatch):
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", None)
    planned = {stage.name: stage.stored for stage in plan_pipeline(spec.load_pipeline(clicks[0] / "pipeline.yaml"))}
    assert list(planned) == [
        "prepare",
        "features",
        "featurise",
        "network",
        "embed",
        "lightgbm",
        "xgboost",
        "factors",
        "evaluate",
    ]
    for name in ("prepare", "featurise", "network", "embed"):
        stored = sum(path.stat().st_size for path in clicks[0].glob(f"out/work/{name}-*/*"))
        assert 0.7 < planned[name] / stored < 4, name
    done = command("plan", clicks[0] / "pipeline.yaml", "--memory-gb", 0.2)
    assert "would be refused" in done.stdout


def test_a_url_with_a_password_is_refused_without_repeating_it():
    with pytest.raises(InputError, match="password") as caught:
        spec.load_pipeline({"data": {"train": "s3://KEY:se/cret@logs/clicks", "label": "y"}})
    assert "cret" not in str(caught.value)


def _which_process(worker_group):
    import os

    worker_group.point("curve", 1, 0.5)
    print("noise")
    return os.getpid()


def test_torch_gets_its_own_process_where_it_cannot_share_one(monkeypatch, request):
    import os

    monkeypatch.setattr(executor, "ISOLATE_TORCH", True)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=os.pathsep)
    points, alone = [], executor.Executor()
    assert (
        alone.worker_group(_which_process, 1, print, on_point=lambda *point: points.append(point), torch=True)
        != os.getpid()
    )
    assert points == [("curve", 1, 0.5)]
    assert alone.worker_group(_which_process, 1, print) == os.getpid()
