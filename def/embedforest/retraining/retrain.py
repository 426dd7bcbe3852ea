"""One retraining run: take the window, train, gate, register a version, and move the alias."""

import json
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from embedforest import storage
from embedforest.datasets.parts import parts_of
from embedforest.datasets.stage_outputs import Prepared
from embedforest.errors import InputError, RunError
from embedforest.features.rows import Inputs
from embedforest.fingerprints import digest
from embedforest.model.compatibility import (
    ACCEPTED_TAG,
    Changes,
    breaking_changes,
    columns_read_alike,
)
from embedforest.model.model import Model
from embedforest.model.saved import save_model
from embedforest.outputs import check_retraining_folder
from embedforest.reporting.tables import Row
from embedforest.retraining import column_changes, drift, recording, unseen
from embedforest.retraining.challenge import Challenge, Verdict
from embedforest.retraining.champion import (
    ARTIFACTS,
    AS_OF_TAG,
    AS_TRAINED,
    NETWORK,
    PROFILE,
    PROFILED_TAG,
    SEEN_ROWS,
    Champion,
    History,
    age_of,
)
from embedforest.retraining.profiles import profile_of
from embedforest.retraining.renamed_classes import require_known_classes, sampled_classes
from embedforest.retraining.reuse import Reuse
from embedforest.retraining.window import SplitFiles, Window, inspect_window, parse_time, split_window, take_window
from embedforest.runtime.folders import retraining_folder
from embedforest.runtime.lock import Busy, locked
from embedforest.runtime.progress import say
from embedforest.runtime.run import Run
from embedforest.spec import Pipeline, load_pipeline
from embedforest.tables.sampling import spread_sample
from embedforest.tables.sources import check_columns
from embedforest.tracking.lineage import files_digest
from embedforest.tracking.results import log_results
from embedforest.tracking.runs import as_note, log_model, recording_refusals
from embedforest.tracking.tracker import tracked
from embedforest.tracking.versions import ALIAS, DATA_KEY, NOBODY, PROMOTED, REPLACES, Versions
from embedforest.training.checks import check_pipeline
from embedforest.training.pipeline import begin, conclude, open_run, train_stages, up_to_network

WORK = "_tick"  # the run folder, which is kept only after a failure
WAIT_SECONDS = 2.0
DAY = timedelta(days=1)
DECIDING = {"network", "catch_up", "gate"}  # the other `retrain` settings choose the files, or the schedule
Outcome = dict[str, Any]


def retrain(
    file: str,
    out: str | None = None,
    overrides: Iterable[str] = (),
    as_of: str | None = None,
    accept: Sequence[str] = (),
) -> Outcome:
    """Do one retraining run. The outcome's `status` is promoted, rejected, unchanged or busy; anything else raises.

    `accept` adds to `retrain.gate.accept_columns`.
    """
    pipeline = load_pipeline(file, overrides := list(overrides))
    if accept:
        columns = json.dumps([*pipeline.retrain.gate.accept_columns, *accept], ensure_ascii=False)
        pipeline = load_pipeline(file, [*overrides, f"retrain.gate.accept_columns={columns}"])
    folder, end = retraining_folder(pipeline, file, out), parse_time(as_of, pipeline) if as_of else None
    with _turn(folder, wait=end is not None) as ours:
        if not ours:
            print(f"Another retraining run is in progress in {folder}, so this one does nothing.")
            return {"status": "busy"}
        check_retraining_folder(f"{folder}/tick.json", f"{folder}/{WORK}")
        outcome = _retrain_once(pipeline, folder, end)
        if outcome["status"] != "unchanged":
            storage.write_json(f"{folder}/tick.json", outcome)
        storage.remove(f"{folder}/{WORK}")
    if outcome["status"] != "promoted":
        _require_young_champion(pipeline, end)
    return outcome


def _require_young_champion(pipeline: Pipeline, as_of: datetime | None) -> None:
    """A rejection is not a failure, but a long series of them must not go unnoticed."""
    holder, limit = Versions(pipeline.name).champion(), pipeline.retrain.max_champion_age
    if holder and limit and (age := age_of(holder, as_of)) > limit:
        raise RunError(
            f"The champion, version {holder.version}, is {age / DAY:.3g} days old, and nothing has replaced it "
            f"(retrain.max_champion_age is {limit / DAY:.3g} days). Check that the log still grows and why the newer "
            "versions were rejected, promote one with `embedforest rollback --to`, or raise the setting."
        )


@contextmanager
def _turn(folder: str, wait: bool) -> Iterator[bool]:
    """A run in progress makes one that is due now needless. A backfill is still needed, so it waits."""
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


def _retrain_once(pipeline: Pipeline, folder: str, as_of: datetime | None) -> Outcome:
    versions = Versions(pipeline.name)
    holder = versions.champion()
    with recording_refusals(pipeline.name):
        window = take_window(pipeline, as_of)
    settings = pipeline.model_dump(exclude={"retrain"}), pipeline.retrain.model_dump(include=DECIDING)
    key = digest([settings, [files_digest(files) for files in window.files.values()]])
    if done := versions.of_data(key):
        versions.settle(done)
        print(f"The data and settings are unchanged since version {done.version}. {_standing(versions)}")
        return {"status": "unchanged", "version": int(done.version)}
    if window.partitions:
        say(f"Window: {len(window.partitions)} partitions, {window.partitions[0].name} to {window.partitions[-1].name}")
    with tempfile.TemporaryDirectory() as scratch:
        champion = Champion.of(holder, scratch) if holder else None
        with recording_refusals(pipeline.name):
            if champion:
                require_known_classes(pipeline, champion.model.target, sampled_classes(pipeline, window))
            inspect_window(pipeline, window)
        tags = {DATA_KEY: key} | ({AS_OF_TAG: as_of.isoformat()} if as_of else {})
        outcome = _challenge(_splits(pipeline, window, champion), window, champion, f"{folder}/{WORK}", versions, tags)
    print(f"Version {outcome['version']} is {outcome['status']}. {_standing(versions)}")
    return outcome


def _standing(versions: Versions) -> str:
    champion = versions.champion()
    return f"models:/{versions.name}@{ALIAS} is " + (f"version {champion.version}." if champion else "not set.")


def _splits(pipeline: Pipeline, window: Window, champion: Champion | None) -> SplitFiles:
    """A pipeline that lists no features takes the champion's, so that a promotion never asks callers for more."""
    if champion and not pipeline.features.columns and pipeline.data.label not in champion.model.columns:
        inputs = champion.model.featuriser.inputs
        with suppress(InputError):  # a column has gone, so they are typed afresh
            check_columns(window.files["train"], inputs.columns)
            pipeline = pipeline.model_copy(update={"features": pipeline.features.model_copy(update=inputs.listed())})
    old = champion.history if champion else None
    return split_window(pipeline, window, [old.learned_until, old.trained_until] if old and old.order else [])


def _challenge(
    splits: SplitFiles, window: Window, champion: Champion | None, out: str, versions: Versions, tags: dict[str, str]
) -> Outcome:
    pipeline, files, inputs = check_pipeline(splits.pipeline, splits.files)
    name = f"retraining run {window.end or format(datetime.now(UTC), '%Y-%m-%d %H:%M')}"
    with (
        open_run(pipeline, out) as run,
        tracked(pipeline, out, files, name) as tracker,
        tempfile.TemporaryDirectory() as kept,
    ):
        run.on_point = tracker.point
        prepared = begin(run, inputs, files)
        if champion:
            require_known_classes(pipeline, champion.model.target, prepared.target.classes)
        changed = _profile_columns(pipeline, window, inputs, champion, kept)
        history = unseen.history_of(splits, prepared)
        reuse = Reuse(run, prepared, history, champion) if pipeline.retrain.network != "scratch" else None
        trained = train_stages(run, prepared, reuse or up_to_network)
        model, report = conclude(run, trained, files)
        verdict = Challenge(run, splits, prepared, trained.features, changed).decide(model, champion)
        drifts = _drift(splits, prepared, model, verdict, changed)
        recording.print_verdict(verdict, drifts)
        if reuse:
            history = reuse.save(trained, f"{kept}/{NETWORK}")
        history = _keep_for_later_gates(run, prepared, history, model, verdict, kept)
        network = pipeline.retrain.network if reuse and reuse.used else "scratch"
        with tracker.finishing(report["curves"]):
            logged = log_results(tracker, report | {"seconds": run.seconds, "peak_bytes": run.peak_bytes})
            recording.log_verdict(tracker, verdict, drifts)
            tracker.log_folder(kept, ARTIFACTS)
            logged["model_uri"] = log_model(verdict.model)
            tags = tags | {REPLACES: champion.version if champion else NOBODY, "network": network} | history.tag()
            tags |= {PROFILED_TAG: "yes", ACCEPTED_TAG: json.dumps(_accepted(pipeline, champion, verdict))}
            tags[PROMOTED] = "pending" if verdict.passed else "no"
            run.lock.confirm()
            version = versions.register(
                logged["model_uri"], tracker.run_id, tags, as_note(recording.explanation(verdict))
            )
            status = "promoted" if versions.settle(version) else "rejected"
            tracker.tag({"version": version.version, "outcome": status, "network": network})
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


def _profile_columns(
    pipeline: Pipeline, window: Window, inputs: Inputs, champion: Champion | None, folder: str
) -> Changes:
    """Keep the window's profile for later gates, and return the columns that have changed since the champion's."""
    profile = profile_of(pipeline.data, window, inputs)
    saved = {name: [period._asdict() for period in periods] for name, periods in profile.items()}
    storage.write_json(f"{folder}/{PROFILE}", saved)
    if champion is None or not (alike := columns_read_alike(champion.model.featuriser.inputs, inputs)):
        return {}
    profile = {name: profile[name] for name in alike}
    if champion.profiled:
        return column_changes.changed_columns(champion.profile(), profile)
    sample = spread_sample([file for files in window.files.values() for file in files], alike)
    return column_changes.changed_within(profile) | column_changes.changed_since_model(
        champion.model.featuriser, sample
    )


def _accepted(pipeline: Pipeline, champion: Champion | None, verdict: Verdict) -> list[str]:
    """The changes that servers may take. Earlier ones stay listed, for a server that missed a version."""
    if champion is None or not verdict.passed:
        return []
    named = pipeline.retrain.gate.accept_columns
    return sorted({*champion.accepted, *named, *breaking_changes(champion.model, verdict.model)})


def _drift(splits: SplitFiles, prepared: Prepared, model: Model, verdict: Verdict, changed: Changes) -> list[Row]:
    training, test = ([(part, None) for part in parts_of(prepared, split)] for split in ("train", "test"))
    data, inputs = splits.pipeline.data, model.featuriser.inputs
    if data.test and not (data.time or data.group):  # only the files' order shows which rows belong together
        before = drift.in_file_order(inputs, spread_sample(splits.files["train"], inputs.columns))
    else:
        before = drift.sample_of(training)
    rows = drift.drift_rows(model.featuriser, before, drift.sample_of(verdict.rows or test))
    return [row | {"drifted": row["drifted"] or row["column"] in changed} for row in rows]


def _keep_for_later_gates(
    run: Run, prepared: Prepared, history: History, model: Model, verdict: Verdict, folder: str
) -> History:
    """A rejected version needs these too, since it may be promoted by hand."""
    if history.order is None:
        seen = run.step("hash rows", partial(unseen.seen_rows, run, prepared))
        storage.write_arrays(f"{folder}/{SEEN_ROWS}/hashes.npz", seen)
    if verdict.model is not model:
        save_model(model, f"{folder}/{AS_TRAINED}")
    return replace(history, caught_up=verdict.model is not model)
