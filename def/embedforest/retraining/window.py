"""The files that one retraining run trains, validates and tests on."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

import numpy as np

from embedforest.errors import InputError
from embedforest.retraining.anomalies import anomalies, half_written
from embedforest.retraining.partitions import EPOCH, Log, Partition
from embedforest.runtime.progress import say
from embedforest.spec import Pipeline
from embedforest.tables.sources import SourceFile
from embedforest.training.checks import files_of

Order = Literal["time", "partition"] | None  # what makes the validation and test rows the newest, if anything does


@dataclass(frozen=True)
class Window:
    files: dict[str, list[SourceFile]]  # by split
    partitions: list[Partition]  # none if the log has no dates
    sized: list[bool]  # the partitions whose volume can be judged

    def by_partition(self) -> list[list[SourceFile]]:
        by_url = {file.url: file for found in self.files.values() for file in found}
        return [[by_url[url] for url in partition.urls] for partition in self.partitions]

    @property
    def end(self) -> str | None:
        return f"{self.partitions[-1].end:%Y-%m-%d %H:%M}".removesuffix(" 00:00") if self.partitions else None


@dataclass(frozen=True)
class SplitFiles:
    pipeline: Pipeline
    files: dict[str, list[SourceFile]]
    order: Order
    starts: dict[str, list[float]]  # in partition order: when each of a split's partitions starts


def parse_time(text: str, pipeline: Pipeline) -> datetime:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"--as-of takes a time such as 2024-01-31 or 2024-01-31T03:00+01:00, not {text!r}.") from None
    return time if time.tzinfo else time.replace(tzinfo=pipeline.retrain.partition_timezone)


def _refuse(causes: Sequence[str], remedy: str) -> None:
    if causes:
        shown = [*causes[:10], f"and {len(causes) - 10} more"] if len(causes) > 10 else causes
        raise InputError("The retraining run's data is refused:\n  " + "\n  ".join(shown) + f"\n{remedy}")


def _choose(pipeline: Pipeline, log: Log, as_of: datetime | None) -> tuple[list[Partition], list[bool]]:
    settings, now = pipeline.retrain, datetime.now(UTC)
    delay = pipeline.data.label_delay if settings.delay is None else settings.delay
    clock = now.astimezone(settings.partition_timezone).replace(tzinfo=None)
    if settings.window or as_of or settings.delay or (delay and log.partitions and not log.undated):
        partitions = log.window(settings, (as_of or now) - delay)
        if log.undated:
            say(f"Left out {len(log.undated):,} files that are in no date partition, such as {log.undated[0]}.")
    elif log.undated:
        return [], []
    else:
        partitions = list(log.partitions.values())
    partitions = [partition for partition in partitions if partition.start.date() not in settings.skip]
    unfinished = half_written(partitions)
    # A partition whose period hasn't ended is expected to be unfinished. Only a run without a window meets one.
    partitions = [p for p in partitions if p.end <= clock or unfinished.keys().isdisjoint(p.folders)]
    causes = [unfinished[folder] for partition in partitions for folder in partition.folders if folder in unfinished]
    _refuse(causes, "Wait for the writer, set retrain.delay to give it time, or list the date in retrain.skip.")
    if not partitions:
        raise InputError(f"{log.source} has no finished partition in the window that retrain.skip doesn't list.")
    # A log's whole history includes its launch and quiet days, so only the gate's partitions are judged by volume.
    first_sized = 0 if settings.window else int(len(partitions) * (1 - 2 * pipeline.data.test_share))
    return partitions, [number >= first_sized and p.end <= clock for number, p in enumerate(partitions)]


def take_window(pipeline: Pipeline, as_of: datetime | None) -> Window:
    """Only the window's files are opened. A missing or half-written partition is refused."""
    partitions, sized = list[Partition](), list[bool]()

    def keep(urls: list[str]) -> list[str]:
        partitions[:], sized[:] = _choose(pipeline, Log(pipeline.data.train, urls), as_of)
        return [url for partition in partitions for url in partition.urls] or urls

    sources = pipeline.data.sources
    files = {split: files_of(pipeline, source, keep if split == "train" else None) for split, source in sources.items()}
    dated = {url for partition in partitions for url in partition.urls}
    empty = [
        file.url for file in files["train"] if file.url in dated and not file.size and file.url.endswith(".parquet")
    ]
    _refuse([f"{url} is half written: it has no bytes" for url in empty], "Wait for the writer, or delete the file.")
    return Window(files, partitions, sized)


def inspect_window(pipeline: Pipeline, window: Window) -> None:
    """Reads every label in the window, so it is left until the data is known to have changed."""
    if len(window.partitions) > 1:
        causes = anomalies(pipeline, window.partitions, window.by_partition(), window.sized)
        _refuse(causes, "Repair the data, or list the date in retrain.skip, or in retrain.accept if it is right.")


def _newest(rows: np.ndarray, wanted: float, spare: int) -> int:
    """How many of the last partitions come nearest to `wanted` rows: at least one, and leaving `spare`."""
    return 1 + int(np.abs(np.cumsum(rows[spare:][::-1]) - wanted).argmin())


def split_window(pipeline: Pipeline, window: Window, learned_until: Sequence[float]) -> SplitFiles:
    """With `data.time`, the stages split off the newest rows. Without it, the newest partitions are taken whole.

    Test partitions then start after the first of `learned_until` that leaves any, so the champion hasn't seen them.
    """
    data = pipeline.data
    if len(data.sources) > 1 or (data.time is None and len(window.partitions) < 3):
        return SplitFiles(pipeline, window.files, None, {})
    if data.time is not None:
        return SplitFiles(pipeline, window.files, "time", {})
    files = window.by_partition()
    rows = np.array([sum(file.rows for file in own) for own in files])
    starts = [(partition.start - EPOCH) / timedelta(seconds=1) for partition in window.partitions]
    unseen = next(filter(None, (sum(start > until for start in starts) for until in learned_until)), len(starts))
    test = len(rows) - min(_newest(rows, data.test_share * rows.sum(), 2), unseen)
    valid = test - _newest(rows[:test], data.valid_share * rows.sum(), 1)
    ranges = {"train": slice(valid), "valid": slice(valid, test), "test": slice(test, None)}
    named = {split: window.partitions[ranges[split]][0].name for split in ("valid", "test")}
    return SplitFiles(
        pipeline.model_copy(update={"data": data.model_copy(update=named)}),
        {split: [file for own in files[span] for file in own] for split, span in ranges.items()},
        "partition",
        {split: starts[span] for split, span in ranges.items()},
    )
