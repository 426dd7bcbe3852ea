"""A training's parent run in MLflow, kept up to date from a thread so that no outage can hold the training up."""

import getpass
import socket
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import yaml

from embedforest import storage
from embedforest.errors import InputError
from embedforest.fingerprints import digest
from embedforest.redaction import redacted
from embedforest.reporting.tables import Row
from embedforest.runtime.progress import say
from embedforest.spec import Pipeline
from embedforest.tracking import lineage
from embedforest.tracking.registry import asking_mlflow, cause_of, quiet_mlflow
from embedforest.tracking.runs import (
    NOTE_TAG,
    PARENT_TAG,
    as_note,
    experiment_id,
    log_points,
    log_settings,
    log_table,
    now_ms,
    points_of,
    server_url,
)

SEND_SECONDS = 2.0
ANSWER_SECONDS = 15.0  # how long a training that has ended waits for a silent server
JOB_TAG, FOLDER_TAG = "job", "folder_id"


class Tracker:
    """Only the driver has one. Whatever couldn't be sent is kept, and goes out when the server is back."""

    def __init__(self, pipeline: Pipeline, out: str, files: lineage.Files, name: str) -> None:
        self.mlflow, self.pipeline, self.files, self.name = quiet_mlflow(), pipeline, files, name
        self.out, self.experiment_id, self.run_id = out, "", ""
        self.settings = pipeline.model_dump(mode="json")
        host = socket.gethostname() if storage.is_local(out) else ""
        job = digest([(host, out), self.settings, [lineage.files_digest(found) for found in files.values()]])
        self.tags = {JOB_TAG: job, FOLDER_TAG: digest([host, storage.canonical(out)]), "out": redacted(out)}
        if callers := self.mlflow.active_run():
            self.tags[PARENT_TAG] = callers.info.run_id
        self._started, self._described, self._sent = now_ms(), False, 0
        self._points: list[Any] = []
        self._steps: set[tuple[str, int]] = set()
        self._abandoned = False
        self._replaced: list[str] = []  # unfinished attempts at this same job, and their children
        self._failure: Exception | None = None
        self._ending, self._last_words = threading.Event(), dict[str, str]()
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)
        self._thread.start()

    def point(self, curve: str, step: int, loss: float) -> None:
        """A resumed stage repeats steps, but a curve has one value for each."""
        if (curve, step) not in self._steps:
            self._steps.add((curve, step))
            self._points.append(self.mlflow.entities.Metric(f"curve.{curve}", float(loss), now_ms(), int(step)))

    @property
    def link(self) -> str:
        page = f"#/experiments/{self.experiment_id}/runs/{self.run_id}"
        return f"{url}/{page}" if (url := server_url()) else f"http://127.0.0.1:5000/{page} (`embedforest dashboard`)"

    def _keep_sending(self) -> None:
        while not self._abandoned:
            last = self._ending.is_set()
            try:
                self._send(self.mlflow.MlflowClient(), last)
                self._failure = None
            except Exception as error:  # of a server, a database or an artifact store
                if not self._failure and not self._ending.is_set():
                    say(f"MLflow is not taking this run ({cause_of(error)}). Training goes on, and will try again.")
                self._failure = error
            if last:
                return
            self._ending.wait(SEND_SECONDS)

    def _send(self, client: Any, last: bool) -> None:
        if not self.run_id:
            with suppress(KeyError, OSError):  # a container's user may have no name
                self.tags["mlflow.user"] = getpass.getuser()
            self.experiment_id = experiment_id(client, self.pipeline.name)
            tags = self.tags | lineage.code_tags()
            self.run_id = client.create_run(self.experiment_id, self._started, tags, self.name).info.run_id
            say(f"MLflow run: {self.link}")
        if points := self._points[self._sent :]:
            client.log_batch(self.run_id, points)
            self._sent += len(points)
        if not self._described:
            self._end_unfinished_attempts(client)
            log_settings(client, self.run_id, self.settings)
            client.log_inputs(self.run_id, lineage.datasets(self.pipeline.data.sources, self.files))
            self._described = True
        if last:
            client.get_run(self.run_id)  # the server must answer now, even if there was nothing left to send
        if last and self._last_words:
            client.set_tag(self.run_id, NOTE_TAG, self._last_words["cause"])
            client.set_terminated(self.run_id, self._last_words["status"])

    def _end_unfinished_attempts(self, client: Any) -> None:
        """One that was killed, or lost the server, would show as running for ever. This one now holds its folder."""
        experiments = [self.experiment_id]
        for tag in (FOLDER_TAG, JOB_TAG):  # release 0.1.0 wrote only the second
            for run in client.search_runs(
                experiments, f"tags.{tag} = '{self.tags[tag]}' and attributes.status = 'RUNNING'"
            ):
                if run.info.run_id == self.run_id:
                    continue
                related = [*client.search_runs(experiments, f"tags.`{PARENT_TAG}` = '{run.info.run_id}'"), run]
                for each in related:
                    if each.info.status == "RUNNING":
                        client.set_terminated(each.info.run_id, "KILLED")
                if run.data.tags.get(JOB_TAG) == self.tags[JOB_TAG]:
                    self._replaced += [each.info.run_id for each in related]

    def _stop(self) -> str | None:
        """Send what is left. Returns the cause if that failed."""
        self._ending.set()
        self._thread.join(None if self.mlflow.get_tracking_uri().startswith("sqlite:") else ANSWER_SECONDS)
        if self._thread.is_alive():
            self._abandoned = True
            return f"no answer in {ANSWER_SECONDS:.0f} s"
        return cause_of(self._failure) if self._failure else None

    @contextmanager
    def finishing(self, curves: Mapping[str, list[float]]) -> Iterator[None]:
        """The block logs to the parent run, which ends with the block. Raises InputError if it can't be reached."""
        for name, curve in curves.items():
            for step, loss in enumerate(curve):
                self.point(name, step, loss)
        if cause := self._stop():
            raise InputError(f"MLflow at {redacted(self.mlflow.get_tracking_uri())} didn't take the run: {cause}.")
        nested = self.mlflow.active_run() is not None
        with asking_mlflow("take the run") as mlflow, mlflow.start_run(self.run_id, nested=nested):
            for run_id in self._replaced:
                mlflow.MlflowClient().delete_run(run_id)
            mlflow.log_text(redacted(yaml.safe_dump(self.settings, sort_keys=False)), "pipeline.yaml")
            yield

    def log_figures(self, figures: Mapping[str, Any], tables: Mapping[str, Sequence[Row]]) -> None:
        """This and the next two methods are for use inside `finishing`."""
        client = self.mlflow.MlflowClient()
        log_points(client, self.run_id, {point[0]: point for point in points_of(figures)}.values())
        for name, rows in tables.items():
            log_table(client, self.run_id, rows, f"tables/{name}.json")

    def log_folder(self, folder: str, name: str) -> None:
        self.mlflow.log_artifacts(folder, name)

    def tag(self, tags: Mapping[str, Any]) -> None:
        self.mlflow.set_tags(tags)

    def close(self, error: BaseException | None) -> None:
        """End a run that `finishing` didn't reach."""
        if not self._ending.is_set():
            status = "FAILED" if isinstance(error, Exception) else "KILLED"
            self._last_words = {"status": status, "cause": as_note(f"Stopped. {error or ''}")}
            self._stop()


@contextmanager
def tracked(pipeline: Pipeline, out: str, files: lineage.Files, name: str) -> Iterator[Tracker]:
    """A tracker whose run is marked as failed, with the cause, if the block raises."""
    tracker = Tracker(pipeline, out, files, name)
    try:
        yield tracker
    finally:
        tracker.close(sys.exception())
