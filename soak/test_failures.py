"""Runs on the local cluster whose workers, nodes, driver, storage and disk fail. Start it with `make soak`."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import ROUNDS, ROWS, busy_workers, without_ray

import embedforest
from embedforest import storage

TASK, GANG = "_run_task", "RayTrainWorker"
TWO_WORKERS = ("network.workers=2", "forest.workers=2")


def column(training, pattern, name):
    tables = [storage.read_table(f"s3://{path}", [name]) for path in training.files(f"{pattern}.parquet")]
    return np.sort(pa.concat_tables(tables)[name].to_numpy())


def assert_whole(training, undisturbed):
    """Every stage has every row exactly once, and the models are as good as ever."""
    report, expected = training.finishes(), storage.read_json(f"{undisturbed.out}/report.json")
    assert report["rows"] == expected["rows"]
    for stage in ("prepare", "featurise"):
        assert len(np.unique(rows := column(training, f"{stage}-*/*", "group"))) == len(rows) == ROWS
    assert np.array_equal(column(training, "embed-*/*", "group"), column(undisturbed, "embed-*/*", "group"))
    for name in ("deep_crossing", "two_step_lightgbm", "two_step_xgboost"):
        assert report["models"][name]["loss"] == pytest.approx(expected["models"][name]["loss"], rel=0.01)
    for engine in ("lightgbm", "xgboost"):
        curve, (path,) = report["curves"][f"{engine}_plain"], training.files(f"{engine}-*/plain.npz")
        assert len(curve) == 1 + ROUNDS
        assert embedforest.Forest.from_arrays(storage.read_arrays(f"s3://{path}")).n_trees == np.argmin(curve)
    assert embedforest.load(f"{training.out}/model").columns


def kill_one(cluster, training, title):
    training.until(
        lambda: [each for node in cluster.nodes if node.any_processes_alive() for each in busy_workers(node, title)]
    )[0].kill()


def test_an_unreachable_mlflow_loses_nothing(undisturbed):
    assert "Traceback" not in undisturbed.output
    assert "MLflow" in undisturbed.output
    assert sum(storage.read_json(f"{undisturbed.out}/report.json")["rows"].values()) == ROWS
    assert embedforest.load(f"{undisturbed.out}/model").columns


@pytest.mark.parametrize(("setting", "numbers"), [("forest.workers=9", "9 CPUs"), ("network.gpu=true", "1 GPUs")])
def test_more_than_the_cluster_has_is_refused(train, setting, numbers):
    train("s3://logs/greedy", setting).stops(f"needs {numbers}, one a worker, but Ray has")


def test_a_worker_is_killed_in_every_stage(cluster, train, undisturbed):
    training = train("s3://logs/workers", "network.workers=2", "forest.workers=3")
    for reached, title in [
        ("prepare-*/scratch/read-*", TASK),
        ("prepare-*/manifest.json", TASK),
        ("featurise-*/fit-*", TASK),
        ("network-*/scratch/*.pt", GANG),
        ("embed-*/scale.npz", TASK),
        ("lightgbm-*/scratch/plain.npz", GANG),
        ("xgboost-*/scratch/plain.npz", GANG),
        ("xgboost-*/manifest.json", TASK),
    ]:
        training.reaches(reached)
        kill_one(cluster, training, title)
        if reached.startswith("network"):
            train(training.out).stops("Another run is using")
    assert_whole(training, undisturbed)
    assert training.output.count("Trying again") >= 3


def test_the_driver_is_killed_then_interrupted_then_storage_stops_then_a_node_dies(cluster, train, undisturbed):
    training = train("s3://logs/driver", *TWO_WORKERS)
    training.reaches("prepare-*/scratch/shuffle.json")
    training.process.kill()

    training = train(training.out, *TWO_WORKERS)
    training.reaches("featurise-*/scratch/featurise.json")
    assert "resuming after job" in training.output
    cluster.s3.kill()
    time.sleep(30)
    cluster.start_s3()
    training.reaches("network-*/scratch/*.pt")
    training.process.send_signal(signal.SIGINT)
    training.stops("run the same command again")
    time.sleep(5)
    assert not any(busy_workers(node, GANG) for node in cluster.nodes)

    training = train(training.out, *TWO_WORKERS)
    training.reaches("lightgbm-*/scratch/plain.npz")
    assert "featurise: reused" in training.output
    doomed = next(node for node in cluster.nodes[1:] if busy_workers(node, GANG))
    cluster.ray.remove_node(doomed, allow_graceful=False)
    assert_whole(training, undisturbed)
    cluster.add_node()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
def test_storage_that_stays_down_stops_the_run_within_two_minutes(cluster, train, how):
    training = train(f"s3://logs/outage-{how}", *TWO_WORKERS)
    training.reaches("prepare-*/manifest.json")
    cluster.s3.send_signal(how)
    try:
        training.stops("run the same command again")
    finally:
        cluster.s3.send_signal(signal.SIGCONT) if how == signal.SIGSTOP else cluster.start_s3()


def test_a_full_disk_keeps_the_old_model(train, tmp_path):
    def resize(kilobytes):
        subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", disk], check=True)

    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", disk]).returncode:
        pytest.skip("a small disk can be mounted only by root")
    try:
        out, settings = str(disk / "out"), ["forest.engine=lightgbm", "network.epochs=1"]
        train(out, *settings, env=without_ray()).finishes()
        before, used = (disk / "out/model/model.json").read_text(), os.statvfs(disk)
        resize((used.f_blocks - used.f_bfree) * used.f_frsize // 1_024 + 2_000)
        train(out, *settings, "seed=1", env=without_ray()).stops("No space left on device")
        assert (disk / "out/model/model.json").read_text() == before
        assert embedforest.load(f"{out}/model").columns
        resize(1_000_000)
        assert sum(train(out, *settings, "seed=1", env=without_ray()).finishes()["rows"].values()) == ROWS
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_four_workers_two_files_with_all_positives_in_one_and_eleven_test_rows(cluster, train, tmp_path):
    """At once with a second job, which also needs ports."""
    cluster.add_node(cpus=3)
    log = storage.read_table("s3://logs/log/log/part-000000000000.parquet").slice(0, 8_011)
    rows, positive = log.slice(11), log["click"].to_numpy()[11:] == 1
    for name, table in {"two/0": rows.filter(positive), "two/1": rows.filter(~positive), "eleven": log[:11]}.items():
        with storage.writing(f"s3://logs/{name}.parquet") as file:
            pq.write_table(table, file)
    settings = ["data.train=s3://logs/two", "data.test=s3://logs/eleven.parquet", "data.time=null"]
    settings += ["forest.engine=lightgbm", "network.epochs=1"]
    for training in [train(f"s3://logs/few-{n}", *settings, f"forest.workers={n}") for n in (4, 2)]:
        report = training.finishes()
        assert report["rows"]["test"] == len(column(training, "featurise-*/test-*", "group")) == 11
        assert report["curves"]["lightgbm_plain"][-1] < report["curves"]["lightgbm_plain"][0]


def test_a_private_ray_trains_like_the_cluster(train, undisturbed):
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    assert_whole(train("s3://logs/private", *TWO_WORKERS, env=env), undisturbed)


def test_a_random_forest_and_its_third_step_train_on_two_workers_under_plain_ray_job_submit(train):
    submit = [Path(sys.executable).with_name("ray"), "job", "submit", "--"]
    settings = ["forest.engine=random", "forest.random.trees=8", "refine={enabled: true, epochs: 0.5}"]
    report = train("s3://logs/random", *TWO_WORKERS, *settings, "network.epochs=2", through=submit).finishes()
    assert report["models"]["two_step_random"]["trees"] >= 8
    assert report["models"]["two_step_random"]["auc"] > 0.68
    assert len(report["curves"]["refine_random"]) > 1
    assert report["models"]["three_step_random"]["loss"] < 1.01 * report["models"]["two_step_random"]["loss"]


def test_no_secret_reached_a_log_a_stored_object_or_mlflow(cluster, tmp_path_factory):
    secret, (fs, bucket) = cluster.env["AWS_SECRET_ACCESS_KEY"].encode(), storage.locate("s3://logs")
    objects = [path for path in fs.find(bucket) if not path.endswith((".parquet", ".arrows"))]
    assert any("mlflow" in path for path in objects)
    assert not [path for path in objects if secret in fs.cat_file(path)]
    logs = [*tmp_path_factory.getbasetemp().rglob("*.log"), cluster.folder / "mlflow.db"]
    logs += [path for path in Path(cluster.ray_folder, "session_latest/logs").rglob("*") if path.is_file()]
    assert not [path for path in logs if secret in path.read_bytes()]
