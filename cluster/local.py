"""Three Ray nodes, an S3 server and an MLflow server on this machine's loopback, until Ctrl-C.

    python cluster/local.py runs/cluster      # then, in another shell: source runs/cluster/env.sh

SeaweedFS's `weed` must be on the PATH. Each node has its own home, working and temporary folder.
"""

import argparse
import os
import secrets
import shlex
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Any, Self
from unittest import mock

import boto3
import psutil

from embedforest.runtime.ray_executor import LOCAL_RAY

BUCKET = "logs"
START_SECONDS = 180
WEED_SERVICES = ("master", "volume", "filer", "s3")


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class LocalCluster:
    """While it is entered, this process and its children have the variables in `env`."""

    def __init__(self, folder: str | Path, cpus: Sequence[int] = (1, 1, 1)) -> None:
        self.folder, self.cpus, self.stack = Path(folder).absolute(), cpus, ExitStack()
        ray_port, self.jobs_port, self.mlflow_port, *weed_ports = free_ports(3 + 2 * len(WEED_SERVICES))
        names = [f"{service}.{port}" for service in WEED_SERVICES for port in ("port", "port.grpc")]
        self.ray_port, self.weed_ports = ray_port, dict(zip(names, weed_ports, strict=True))
        self.env = LOCAL_RAY | {
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ADDRESS": f"127.0.0.1:{ray_port}",
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self.jobs_port}",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.weed_ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": secrets.token_hex(10),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{self.mlflow_port}",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }

    def __enter__(self) -> Self:
        if not shutil.which("weed"):
            sys.exit("SeaweedFS is not on the PATH. Install it with: conda install -c conda-forge seaweedfs")
        with self.stack:
            (self.folder / "s3").mkdir(parents=True, exist_ok=True)
            self.stack.enter_context(mock.patch.dict(os.environ, self.env))
            self.start_s3()
            mlflow = self._start_mlflow()
            self._start_ray()
            self._wait("MLflow", mlflow, lambda: urllib.request.urlopen(f"{self.env['MLFLOW_TRACKING_URI']}/health"))
            self.stack = self.stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def _spawn(self, name: str, command: list[str], **env: str) -> subprocess.Popen[bytes]:
        with open(self.folder / f"{name}.log", "ab") as log:
            process = subprocess.Popen(
                command, cwd=self.folder, env=os.environ | env, stdout=log, stderr=log, start_new_session=True
            )

        def end() -> None:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                try:
                    process.wait(3)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()

        self.stack.callback(end)
        return process

    def _wait(self, name: str, process: subprocess.Popen[bytes], probe: Callable[[], Any]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                return probe()
            except Exception as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{name} didn't start. See {self.folder / name.lower()}.log") from error
                time.sleep(0.3)

    def start_s3(self) -> None:
        """It takes its one account from the AWS variables, and keeps its objects between starts."""
        settings = self.weed_ports | {
            "dir": "s3",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1_024,
            "volume.max": 1_000,
            "s3": "true",
            "s3.port.iceberg": 0,
        }
        flags = [f"-{name}={value}" for name, value in settings.items()]
        self.s3 = self._spawn("s3", ["weed", "-logtostderr", "server", *flags])
        client = boto3.Session().client("s3")

        def ready() -> None:
            socket.create_connection(("127.0.0.1", self.weed_ports["s3.port"])).close()
            if BUCKET not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key=".ready", Body=b"ready")

        self._wait("S3", self.s3, ready)

    def _start_mlflow(self) -> subprocess.Popen[bytes]:
        flags = ["--host=127.0.0.1", f"--port={self.mlflow_port}", "--workers=1"]
        flags += ["--backend-store-uri=sqlite:///mlflow.db", f"--artifacts-destination=s3://{BUCKET}/mlflow"]
        command = [sys.executable, "-m", "mlflow", "server", *flags]
        return self._spawn("mlflow", command, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")

    def _start_ray(self) -> None:
        from ray.cluster_utils import Cluster  # `ray start --address` won't stay on loopback

        self.ray, self.nodes = Cluster(), list[Any]()
        # Ray's sockets need a short path.
        self.ray_folder = self.stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.stack.callback(self.ray.shutdown)
        for cpus in self.cpus:
            self.add_node(cpus)

    def add_node(self, cpus: int = 1) -> None:
        own = self.folder / f"node-{len(self.nodes)}"
        (own / "ray").mkdir(parents=True, exist_ok=True)
        (own / "ray_bootstrap_config.yaml").write_text("{}")  # or the head probes three clouds' metadata addresses
        head = {"gcs_server_port": self.ray_port, "dashboard_port": self.jobs_port, "temp_dir": self.ray_folder}
        settings = {} if self.nodes else head | {"include_dashboard": True, "dashboard_agent_listen_port": 0}
        settings["runtime_env_dir_name"] = own.name  # or the nodes delete each other's copy of a job's files
        memory = psutil.virtual_memory().total // len(self.cpus)
        env = {"HOME": str(own), "TMPDIR": str(own), "PYTHONUSERBASE": site.getuserbase()}
        env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # for a job's `python`
        with chdir(own), mock.patch.dict(os.environ, env):
            self.nodes.append(self.ray.add_node(num_cpus=cpus, memory=memory, object_store_memory=1 << 30, **settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the objects, the MLflow database and the logs are kept")
    parser.add_argument("--cpus", type=int, nargs="+", default=[1, 1, 1], help="each node's CPUs, the head's first")
    arguments = parser.parse_args()
    with LocalCluster(arguments.folder, arguments.cpus) as cluster:
        script, draft = cluster.folder / "env.sh", cluster.folder / ".env.sh"
        draft.touch(0o600)
        draft.write_text("".join(f"export {name}={shlex.quote(value)}\n" for name, value in cluster.env.items()))
        draft.replace(script)
        cluster.stack.callback(script.unlink)
        print(f"Ready. In another shell: source {script}\nBucket: s3://{BUCKET}")
        print(
            f"Jobs API: {cluster.env['RAY_API_SERVER_ADDRESS']}\nMLflow: {cluster.env['MLFLOW_TRACKING_URI']}",
            flush=True,
        )
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: sys.exit())
        while True:
            signal.pause()


if __name__ == "__main__":
    main()
