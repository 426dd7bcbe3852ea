"""Real training on a private Ray with two workers."""

import ipaddress
import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

import embedforest
from embedforest.runtime.ray_worker_group import group_failure
from tests.conftest import QUICK


def listeners(root):
    """The addresses on which a process and its descendants listen, each with a program that does."""
    found = {}
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                found |= {
                    each.laddr.ip: process.name() for each in process.net_connections() if each.status == "LISTEN"
                }
    return found


@pytest.fixture(scope="module")
def two_workers(clicks, tmp_path_factory):
    """The shared run again on two workers: its folder, and what listened meanwhile."""
    out, heard = tmp_path_factory.mktemp("two-workers"), {}
    settings = [f"--set={each}" for each in (*QUICK, "name=two-workers", "network.workers=2", "forest.workers=2")]
    arguments = [sys.executable, "-m", "embedforest", "train", clicks[0] / "pipeline.yaml", "--out", out, *settings]
    environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    with psutil.Popen(arguments, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                heard |= listeners(process)
                time.sleep(1)
        finally:
            with suppress(psutil.Error):
                process.terminate()
    assert process.returncode == 0
    return out, heard


@pytest.mark.soak
def test_two_ray_workers_train_the_model_that_one_does(clicks, two_workers):
    (folder, alone), (out, _) = clicks, two_workers
    report, test = json.loads((out / "report.json").read_text()), pq.read_table(folder / "test.parquet")
    assert (report["rows"], report["forest_rows"]) == (alone["rows"], alone["forest_rows"])
    for stage in ("network", "lightgbm"):
        assert report["peak_bytes"][stage]["worker"] != report["peak_bytes"][stage]["driver"]
    for name, model in alone["models"].items():
        assert report["models"][name]["loss"] == pytest.approx(model["loss"], rel=0.02), name
    predictions = [embedforest.load(run / "model").predict(test) for run in (out, folder / "out")]
    assert np.corrcoef(predictions)[0, 1] > 0.85


@pytest.mark.soak
def test_nothing_in_a_local_run_listens_beyond_loopback(two_workers):
    heard = two_workers[1]
    assert heard
    assert not {
        ip: name for ip, name in heard.items() if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback
    }


def test_a_worker_group_that_cannot_start_gives_the_cause():
    from ray.train import ControllerError, WorkerGroupError
    from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError

    cause = "RuntimeError: The NVIDIA driver on your system is too old"
    remote = f"Failed:\n\x1b[36mray::RayTrainWorker.execute()\x1b[39m\n  File 'a.py', line 1\n    init()\n{cause}"
    assert str(group_failure(ControllerError(WorkerGroupStartupFailedError(remote)))).endswith(f"not start ({cause})")
    assert "no GPU" in str(group_failure(WorkerGroupError("", {1: ValueError("no GPU")})))
