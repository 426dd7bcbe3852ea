"""A loop that runs `retrain` at the times of a cron expression."""

import subprocess
import sys
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from embedforest import storage
from embedforest.errors import InputError
from embedforest.outputs import has_keys, require_replaceable
from embedforest.runtime.folders import retraining_folder
from embedforest.runtime.progress import say
from embedforest.spec import load_pipeline

NAP_SECONDS = 30.0  # sleeping doesn't count the time that a machine is suspended


def next_firing(cron: str, zone: ZoneInfo, last: datetime, now: datetime) -> datetime:
    """The first firing after `last`. Any number that were missed by `now` count as one, which is due at once."""
    try:
        # In the repeated hour of a clock change, the next time on the clock may be one that has already passed.
        firings = (each.astimezone(UTC) for each in CronSim(cron, last.astimezone(zone)))
        due = next(each for each in firings if each > last)
    except (CronSimError, StopIteration) as error:
        raise InputError(
            f"{cron!r} is not a cron expression such as '0 3 * * *': {str(error) or 'it never fires'}."
        ) from None
    return max(due, now)


def _run_retraining(arguments: Sequence[str]) -> int:
    """In a process of its own, so that no crash or leak outlives it."""
    with subprocess.Popen(
        [sys.executable, "-m", "embedforest", "retrain", *arguments], start_new_session=True
    ) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.terminate()
            process.wait()
            raise


def schedule(file: str, out: str | None, overrides: Sequence[str], cron: str | None, timezone: str | None) -> None:
    """Runs until interrupted. A firing is recorded only when its run has ended, so a restart resumes that run."""
    pipeline = load_pipeline(file, [*overrides, f"retrain.timezone={timezone}"] if timezone else overrides)
    cron, zone = cron or pipeline.retrain.cron, pipeline.retrain.timezone
    folder = retraining_folder(pipeline, file, out)
    if not cron:
        raise InputError("There is no schedule. Give --cron '0 3 * * *', or set retrain.cron.")
    record = f"{folder}/schedule.json"
    require_replaceable(record, lambda url: has_keys(url, "fired"))
    last = (
        datetime.fromisoformat(storage.read_json(record)["fired"]) if has_keys(record, "fired") else datetime.now(UTC)
    )
    while True:
        due = next_firing(cron, zone, last, datetime.now(UTC))
        try:
            storage.write_json(record, {"fired": last.isoformat()})
        except Exception as error:
            if not storage.is_failure(error):
                raise
            say(f"Can't write {record}: {error}. A restart would fire the last retraining run again.")
        say(f"Next retraining run: {due.astimezone(zone):%Y-%m-%d %H:%M:%S %Z}")
        while (left := due - datetime.now(UTC)) > timedelta(0):
            time.sleep(min(left.total_seconds(), NAP_SECONDS))
        last = datetime.now(UTC)
        if status := _run_retraining([f"--out={folder}", *(f"--set={each}" for each in overrides), "--", file]):
            say(f"The retraining run failed with status {status}. The champion stays as it was.")
