"""One tick of retraining: window, training, gate, version, alias."""

import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from embedforest import storage
from embedforest.errors import InputError
from embedforest.operations import drift, recording, unseen
from embedforest.operations.champion import ARTIFACTS, AS_TRAINED, NETWORK, SEEN_ROWS, Champion, History
from embedforest.operations.contest import Contest, Verdict
from embedforest.operations.folders import tick_folder
from embedforest.operations.reuse import Reuse
from embedforest.operations.versions import ALIAS, NOBODY, PROMOTED, REPLACES, TICK, Versions
from embedforest.operations.window import Splits, Window, inspect_window, parse_time, split_window, take_window
from embedforest.reporting.lineage import digest, files_digest
from embedforest.reporting.progress import say
from embedforest.reporting.results import log_results
from embedforest.reporting.tables import Row
from embedforest.reporting.tracker import as_note, tracked
from embedforest.reporting.tracking import log_model
from embedforest.serving.model import Model
from embedforest.serving.registry import asking_mlflow
from embedforest.serving.saved import save_model
from embedforest.spec import Pipeline, load_pipeline
from embedforest.stages.checks import check_pipeline
from embedforest.stages.lock import Busy, locked
from embedforest.stages.parts import parts_of
from embedforest.stages.pipeline import begin, conclude, train_stages, up_to_network
from embedforest.stages.run import Run, Stage, open_run
from embedforest.tables.sources import check_columns

WORK = "_tick"  # the run folder, which is kept only after a failure
WAIT_SECONDS = 2.0
DECIDING = {"network", "catch_up", "gate"}  # the other `retrain` settings choose the files, or the time to fire
Outcome = dict[str, Any]


def retrain(file: str, out: str | None = None, overrides: Iterable[str] = (), as_of: str | None = None) -> Outcome:
    """Do one tick. The outcome's `status` is promoted, rejected, unchanged or busy; anything else raises."""
    pipeline = load_pipeline(file, overrides)
    folder, end = tick_folder(pipeline, file, out), parse_time(as_of, pipeline) if as_of else None
    with _turn(folder, wait=end is not None) as ours:
        if not ours:
            print(f"Another tick is running in {folder}, so this one does nothing.")
            return {"status": "busy"}
        outcome = _tick(pipeline, folder, end)
        if outcome["status"] != "unchanged":
            storage.write_json(f"{folder}/tick.json", outcome)
        storage.remove(f"{folder}/{WORK}")
    return outcome


@contextmanager
def _turn(folder: str, wait: bool) -> Iterator[bool]:
    """A running tick stands in for one that is due now, but not for a backfill, which therefore waits."""
    with ExitStack() as held:
        while True:
            try:
                held.enter_context(locked(folder))
            except Busy:
                if wait:
                    time.sleep(WAIT_SECONDS)
                    continue
                yield False
            else:
                yield True
            return


def _tick(pipeline: Pipeline, folder: str, as_of: datetime | None) -> Outcome:
    with asking_mlflow("provide the model registry"):
        versions = Versions(pipeline.name)
        holder = versions.champion()
    with recording.recording_refusals(pipeline.name):
        window = take_window(pipeline, as_of)
    settings = pipeline.model_dump(exclude={"retrain"}), pipeline.retrain.model_dump(include=DECIDING)
    key = digest([settings, [files_digest(files) for files in window.files.values()]])
    with asking_mlflow("provide the model registry"):
        if done := versions.of_tick(key):
            versions.settle(done)
            print(f"The data and settings are unchanged since version {done.version}. {_standing(versions)}")
            return {"status": "unchanged", "version": int(done.version)}
    if window.partitions:
        say(f"Window: {len(window.partitions)} partitions, {window.partitions[0].name} to {window.partitions[-1].name}")
    with recording.recording_refusals(pipeline.name):
        inspect_window(pipeline, window)
    with tempfile.TemporaryDirectory() as scratch:
        champion = Champion.of(holder, scratch) if holder else None
        outcome = _challenge(_splits(pipeline, window, champion), window, champion, f"{folder}/{WORK}", versions, key)
    with asking_mlflow("provide the model registry"):
        print(f"Version {outcome['version']} is {outcome['status']}. {_standing(versions)}")
    return outcome


def _standing(versions: Versions) -> str:
    champion = versions.champion()
    return f"models:/{versions.name}@{ALIAS} is " + (f"version {champion.version}." if champion else "not set.")


def _splits(pipeline: Pipeline, window: Window, champion: Champion | None) -> Splits:
    """A pipeline that lists no features takes the champion's, so that a promotion never asks callers for more."""
    if champion and not pipeline.features.columns and pipeline.data.label not in champion.model.columns:
        inputs = champion.model.featuriser.inputs
        kinds = {"text": inputs.text, "category": inputs.lists + inputs.category}
        kinds |= {"numeric": inputs.numeric, "timestamp": inputs.timestamp}
        with suppress(InputError):  # a column has gone, so they are typed afresh
            check_columns(window.files["train"], inputs.columns)
            pipeline = pipeline.model_copy(update={"features": pipeline.features.model_copy(update=kinds)})
    old = champion.history if champion else None
    return split_window(pipeline, window, [old.learned_until, old.trained_until] if old and old.order else [])


def _challenge(
    splits: Splits, window: Window, champion: Champion | None, out: str, versions: Versions, key: str
) -> Outcome:
    pipeline, files, inputs = check_pipeline(splits.pipeline, splits.files)
    name = f"tick {window.end or format(datetime.now(UTC), '%Y-%m-%d %H:%M')}"
    with (
        open_run(pipeline, out) as run,
        tracked(pipeline, out, files, name) as tracker,
        tempfile.TemporaryDirectory() as kept,
    ):
        run.on_point = tracker.point
        prepared = begin(run, inputs, files)
        history = unseen.history_of(splits, prepared)
        reuse = Reuse(run, prepared, history, champion) if pipeline.retrain.network != "scratch" else None
        trained = train_stages(run, prepared, reuse or up_to_network)
        model, report = conclude(run, trained, files)
        verdict = Contest(run, splits, prepared).decide(model, champion)
        drifts = _drift(prepared, model, verdict)
        recording.print_verdict(verdict, drifts)
        if reuse:
            history = reuse.save(trained, f"{kept}/{NETWORK}")
        history = _keep_for_later_gates(run, prepared, history, model, verdict, kept)
        network = pipeline.retrain.network if reuse and reuse.used else "scratch"
        with tracker.finishing(report["curves"]) as mlflow:
            logged = log_results(tracker, report | {"seconds": run.seconds, "peak_bytes": run.peak_bytes})
            recording.log_verdict(mlflow.MlflowClient(), tracker.run_id, verdict, drifts)
            mlflow.log_artifacts(kept, ARTIFACTS)
            logged["model_uri"] = log_model(mlflow, verdict.model)
            tags = {TICK: key, REPLACES: champion.version if champion else NOBODY, "network": network} | history.tag()
            tags[PROMOTED] = "pending" if verdict.passed else "no"
            run.lock.confirm()
            version = versions.register(
                logged["model_uri"], tracker.run_id, tags, as_note(recording.explanation(verdict))
            )
            status = "promoted" if versions.settle(version) else "rejected"
            mlflow.set_tags({"version": version.version, "outcome": status, "network": network})
    return {
        "status": status,
        "version": int(version.version),
        "window": [partition.name for partition in window.partitions],
        "network": network,
        "gate": [check._asdict() for check in verdict.checks],
        "notes": verdict.notes,
        "catch_up": verdict.catch_up | {"applied": history.caught_up},
        "drift": drifts,
        "report": report | {"mlflow": logged},
    }


def _drift(prepared: Stage, model: Model, verdict: Verdict) -> list[Row]:
    training, test = ([(part, None) for part in parts_of(prepared, split)] for split in ("train", "test"))
    return drift.drift_rows(model.featuriser, drift.sample_of(training), drift.sample_of(verdict.rows or test))


def _keep_for_later_gates(
    run: Run, prepared: Stage, history: History, model: Model, verdict: Verdict, folder: str
) -> History:
    """A rejected version needs these too, since it may be promoted by hand."""
    if history.order is None:
        seen = run.step("hash rows", partial(unseen.seen_rows, run, prepared))
        storage.write_arrays(f"{folder}/{SEEN_ROWS}/hashes.npz", seen)
    if verdict.model is not model:
        save_model(model, f"{folder}/{AS_TRAINED}")
    return replace(history, caught_up=verdict.model is not model)
