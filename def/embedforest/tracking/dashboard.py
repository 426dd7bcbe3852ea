"""Opening MLflow's dashboard on the store that trainings log to."""

import os
import socket
import subprocess
import sys
import time
import webbrowser

from embedforest.errors import InputError
from embedforest.redaction import redacted
from embedforest.tracking.registry import quiet_mlflow
from embedforest.tracking.runs import server_url

HOST = "127.0.0.1"


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _show(url: str, note: str, browser: bool) -> None:
    print(f"The dashboard is at {url}{note}", flush=True)
    if browser:
        webbrowser.open(url)


def open_dashboard(port: int, browser: bool) -> int:
    """Serve the local store on loopback until interrupted, or point to the tracking server. Returns the exit status."""
    if url := server_url():
        _show(url, "", browser)
        return 0
    store = quiet_mlflow().get_tracking_uri()
    if store.startswith("sqlite:///") and not os.path.exists(path := store.removeprefix("sqlite:///")):
        raise InputError(
            f"There are no runs at {os.path.abspath(path)}. Run this in the folder that you trained from, or set "
            "MLFLOW_TRACKING_URI."
        )
    if _listening(port):
        raise InputError(f"Port {port} is taken. Choose another with --port.")
    # The store is passed in the environment, since any user can read a command line.
    settings = {"MLFLOW_BACKEND_STORE_URI": store, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    settings["PYTHONWARNINGS"] = "ignore"
    options = ["--host", HOST, "--port", str(port), "--workers", "1", "--uvicorn-opts", "--log-level warning"]
    print(f"Starting MLflow on {redacted(store)}", flush=True)
    command = [sys.executable, "-m", "mlflow", "server", *options]
    with subprocess.Popen(command, env=os.environ | settings) as server:
        try:
            while server.poll() is None and not _listening(port):
                time.sleep(0.2)
            if server.poll() is None:
                _show(f"http://{HOST}:{port}", " (Ctrl-C stops it)", browser)
            while server.poll() is None:  # `wait` would miss Ctrl-C, since Polars makes interrupted calls restart
                time.sleep(0.2)
            return server.returncode
        except KeyboardInterrupt:
            server.terminate()
            return 0
