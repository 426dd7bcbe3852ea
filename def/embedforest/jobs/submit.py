"""Running a training, or a retraining run, as a job on a Ray cluster."""

import logging
import os
import re
import shlex
import socket
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil
import requests

from embedforest import storage
from embedforest.errors import InputError, RunError
from embedforest.jobs.job import PIPELINE_FILE
from embedforest.jobs.shipment import pack
from embedforest.redaction import redacted
from embedforest.runtime.environment import environment
from embedforest.runtime.folders import default_out
from embedforest.runtime.progress import say
from embedforest.spec import load_pipeline
from embedforest.tracking.registry import cause_of

POLL_SECONDS, REQUEST_SECONDS, OUTAGE_SECONDS = 1.0, 20.0, 120.0
ENDED = ("SUCCEEDED", "FAILED", "STOPPED")


class Job(NamedTuple):
    pipeline: str
    overrides: Sequence[str] = ()
    out: str | None = None
    retrain: bool = False
    as_of: str | None = None
    shared_paths: bool = False


def _token() -> str:
    """From where Ray's own tools look."""
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")).expanduser()
    return (os.environ.get("RAY_AUTH_TOKEN") or (file.read_text() if file.is_file() else "")).strip()


class JobsApi:
    """Ray's client submits. Everything else is read directly, since that client waits for ever on a silent server."""

    def __init__(self, address: str) -> None:
        if not address.startswith(("http://", "https://")) or redacted(address) != address:
            raise InputError(
                f"--address takes the Jobs API's URL without credentials, such as http://127.0.0.1:8265, not "
                f"{redacted(address)}. The token goes in RAY_AUTH_TOKEN."
            )
        self.address, token = address.rstrip("/"), _token()
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def get(self, path: str) -> dict[str, Any]:
        """The answer, which is empty if there is no such thing."""
        try:
            answer = requests.get(f"{self.address}/api/{path}", headers=self.headers, timeout=REQUEST_SECONDS)
            if answer.status_code in (401, 403):
                fault = "refused the token" if self.headers else "needs a token"
                raise InputError(f"The cluster at {self.address} {fault}. Set RAY_AUTH_TOKEN to the cluster's.")
            if answer.status_code == 404:
                return {}
            answer.raise_for_status()
            return dict(answer.json())
        except requests.RequestException as error:
            raise RunError(f"Ray's Jobs API doesn't answer at {self.address}: {cause_of(error)}.") from None

    def check_version(self) -> None:
        theirs, ours = self.get("version").get("ray_version"), version("ray")
        if theirs is None:
            raise InputError(f"{self.address} is not Ray's Jobs API, which is usually on port 8265.")
        if theirs != ours:
            raise InputError(
                f"The cluster at {self.address} runs Ray {theirs}, but this machine has Ray {ours}. Install "
                f"ray=={theirs} here, or rebuild the cluster's image."
            )

    def is_this_machine(self) -> bool:
        """The address can't tell: a remote cluster is usually reached through a port forwarded to loopback."""
        nodes = self.get("v0/nodes?limit=10000").get("data", {}).get("result", {}).get("result", [])
        own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
        with suppress(OSError):
            if socket.gethostbyname(urlsplit(self.address).hostname or "") in own:
                return bool(nodes) and all(node["node_ip"] in own for node in nodes if node["state"] == "ALIVE")
        return False

    def start(self, arguments: Sequence[str], archive: str, job_id: str | None, name: str) -> str:
        from ray.job_submission import JobSubmissionClient

        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
        try:
            with environment(RAY_API_SERVER_ADDRESS=self.address):  # it would outrank the argument
                client = JobSubmissionClient(self.address, headers=dict(self.headers))
            return client.submit_job(
                entrypoint=shlex.join(["python", "-m", "embedforest.jobs.job", *arguments]),
                runtime_env={"working_dir": archive},
                submission_id=job_id,
                metadata={"pipeline": name},
            )
        except RuntimeError as error:
            if job_id and self.get(f"jobs/{job_id}"):  # another submitter was quicker
                return job_id
            raise RunError(f"The cluster at {self.address} didn't take the job: {cause_of(error)}.") from None

    def next_attempt(self, job_id: str) -> tuple[str, bool]:
        """The id of the job's first attempt that hasn't failed or been stopped, and whether the cluster has it.

        Ray takes each id once. Numbering the attempts lets two submitters agree on the next one.
        """
        attempts = (job_id if number == 1 else f"{job_id}-attempt-{number}" for number in count(1))
        jobs = ((attempt, self.get(f"jobs/{attempt}")) for attempt in attempts)
        return next((attempt, bool(job)) for attempt, job in jobs if job.get("status") not in ("FAILED", "STOPPED"))

    def follow(self, job_id: str) -> int:
        """Print the job's log as it grows, and return its exit status."""
        printed, answered = 0, time.monotonic()
        while True:
            try:
                job, log = self.get(f"jobs/{job_id}"), self.get(f"jobs/{job_id}/logs").get("logs", "")
            except RunError:
                if time.monotonic() - answered > OUTAGE_SECONDS:
                    raise
            else:
                if not job:
                    raise RunError(f"The cluster no longer knows job {job_id}. Submit it again, and it resumes.")
                end = len(log) if job["status"] in ENDED else log.rfind("\n") + 1
                print(redacted(log[printed:end]), end="", flush=True)
                printed, answered = max(printed, end), time.monotonic()
                if job["status"] in ENDED:
                    break
            time.sleep(POLL_SECONDS)
        status = 0 if job["status"] == "SUCCEEDED" else max(job.get("driver_exit_code") or 1, 1)
        cause = redacted(job.get("message") or "").partition("\n")[0].partition(", last available logs")[0]
        say(f"Job {job_id} {job['status'].lower()}" + (f": {cause}" if status else "."))
        return status


def submit(job: Job, address: str, job_id: str | None = None, detach: bool = False) -> int:
    """Returns the job's exit status, or 0 once it is accepted if `detach`."""
    pipeline, api = load_pipeline(job.pipeline, job.overrides), JobsApi(address)
    if job.as_of and not job.retrain:
        raise InputError("--as-of ends a retraining run's window, so it needs --retrain.")
    if job_id is not None and not re.fullmatch(r"\w[\w.-]{0,99}", job_id, re.ASCII):
        raise InputError(f"--job-id takes up to 100 letters, digits, dots, dashes and underscores, not {job_id!r}.")
    out = storage.absolute(job.out) if job.out else default_out(pipeline, job.pipeline, on_cluster=True)
    places = {f"data.{split}": url for split, url in pipeline.data.sources.items()} | {"--out": out}
    local = {setting: url for setting, url in places.items() if storage.is_local(url)}
    api.check_version()
    same_machine = api.is_this_machine()
    if local and not same_machine and not job.shared_paths:
        named = "; ".join(f"{setting} is {url}" for setting, url in local.items())
        raise InputError(
            f"The cluster at {api.address} can't read this machine's files, but {named}. Use s3:// URLs, or pass "
            "--shared-paths if every node mounts them."
        )
    job_id, known = api.next_attempt(job_id) if job_id else (None, False)
    if job_id and known:
        say(f"Job {job_id} was submitted before, so no other is started.")
    else:
        arguments = ["retrain" if job.retrain else "train", PIPELINE_FILE, f"--out={out}"]
        with tempfile.TemporaryDirectory() as scratch:
            pack(archive := f"{scratch}/job.zip", pipeline, local, same_machine)
            arguments += [f"--as-of={job.as_of}"] if job.as_of else []
            job_id = api.start(arguments, archive, job_id, pipeline.name)
        say(f"Submitted job {job_id}, which writes to {out}.")
    how = f"`ray job logs --follow`, `status` or `stop`, with: --address {api.address} {job_id}"
    if detach:
        say(f"Its log has the MLflow link. Use {how}")
        print(job_id)
        return 0
    try:
        return api.follow(job_id)
    except (KeyboardInterrupt, RunError):
        say(f"The job was not stopped. Use {how}")
        raise
