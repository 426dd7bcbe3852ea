"""The local cluster, a log on it, and the result of a run that nothing disturbed."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from local import LocalCluster, free_ports

from embedforest import storage

LOG, ROWS, ROUNDS = "s3://logs/log", 120_000, 20
SETTINGS = [
    *("data.shard_rows=10000", "features.combinations=0", "network.width=8", "network.residual_units=[16]"),
    *("network.epochs=4", f"forest.rounds={ROUNDS}", "forest.engine=[lightgbm, xgboost]"),
    *("forest.lightgbm={learning_rate: 0.01}", "forest.xgboost={learning_rate: 0.01}"),
]


class Training:
    """The `train` command, running in a process of its own."""

    def __init__(self, log, out, *settings, pipeline=f"{LOG}/pipeline.yaml", env=None, through=()):
        self.log, self.out = log, out
        command = [*through, sys.executable, "-m", "embedforest", "train", pipeline, "--out", out]
        with open(log, "w") as file:
            flags = [f"--set={each}" for each in (*SETTINGS, *settings)]
            self.process = subprocess.Popen([*command, *flags], stdout=file, stderr=file, env=env)

    @property
    def output(self):
        return self.log.read_text()

    def files(self, pattern):
        fs, path = storage.locate(self.out)
        with suppress(FileNotFoundError):  # scratch files come and go
            return fs.glob(f"{path}/work/{pattern}")
        return []

    def until(self, found):
        """The first true value of `found`, which must come before the run ends."""
        while not (value := found()):
            assert self.process.poll() is None, self.output
            time.sleep(0.05)
        return value

    def reaches(self, pattern):
        self.until(lambda: self.files(pattern))

    def finishes(self):
        assert self.process.wait() == 0, self.output
        return storage.read_json(f"{self.out}/report.json")

    def stops(self, message):
        """Within two minutes, in words."""
        assert self.process.wait(120) != 0, self.output
        assert message in self.output
        assert "Traceback" not in self.output


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    os.environ["EMBEDFOREST_CHECKPOINT_SECONDS"] = "0"
    with LocalCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        subprocess.run([sys.executable, "-m", "embedforest", "generate", LOG, "--rows", str(ROWS)], check=True)
        yield cluster


def without_ray(**more):
    return {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | more


@pytest.fixture(scope="session")
def undisturbed(cluster, tmp_path_factory):
    """One process, whose MLflow server is unreachable."""
    env = without_ray(MLFLOW_TRACKING_URI=f"http://127.0.0.1:{free_ports(1)[0]}")
    training = Training(tmp_path_factory.mktemp("undisturbed") / "log", "s3://logs/undisturbed", env=env)
    training.process.wait()
    return training


@pytest.fixture
def train(cluster, tmp_path):
    started = []

    def train(out, *settings, **options):
        started.append(Training(tmp_path / f"{len(started)}.log", out, *settings, **options))
        return started[-1]

    yield train
    for training in started:
        training.process.kill()


def busy_workers(node, title):
    """The processes of one of our nodes that Ray has named after what they run."""
    found = []
    for child in psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * "".join(child.cmdline()[:1]).startswith(f"ray::{title}")
    return found
