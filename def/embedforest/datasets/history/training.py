"""The history of a training's rows, and the state at the log's end, which the model ships with."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from embedforest import spec, storage
from embedforest.datasets.clock import Clock
from embedforest.datasets.history.replay import JobHistory, Scanned, replay, scan, state_url
from embedforest.datasets.history.scan import TIME_QUANTILES, Chunk, ScanJob
from embedforest.datasets.reading import FilesRead, unscaled_target
from embedforest.datasets.shuffle import Workers
from embedforest.errors import InputError
from embedforest.features.kinds.history import HistoryRule
from embedforest.features.rows import Inputs
from embedforest.history import coverage
from embedforest.history.events import EventReader
from embedforest.history.lookups import Reach
from embedforest.history.state import FULL, PRESENT, Limits, concatenated, latest_horizon, saved_arrays
from embedforest.history.timelines import Packed
from embedforest.runtime.progress import say
from embedforest.tables.sources import Piece

LEAST_SILENCE = 3_600.0
USUAL_PAUSE = 3  # the log's pauses are ranked by length, and the fewer than so many longest may have been outages
LEAST_MAX_EVENTS = 2_000_000
HEADROOM = 4  # times the events that must be kept one by one at the log's end
SHIPPED_SHARE = 0.75  # of the limit; a longer log is settled down to half of it
ALWAYS = np.array([[-math.inf, math.inf]])


class TrainingHistory(NamedTuple):
    histories: Sequence[JobHistory | None]  # by job
    summary: dict[str, Any] | None  # as `history` in report.json


def _silence(spans: np.ndarray) -> float:
    """Twice a pause that the log often has, such as a night or a weekend."""
    spans = coverage.joined(spans, LEAST_SILENCE / 2)
    pauses = np.sort(spans[1:, 0] - spans[:-1, 1])
    return 2 * float(pauses[-USUAL_PAUSE]) if len(pauses) >= USUAL_PAUSE else LEAST_SILENCE


class _Ages(NamedTuple):
    """An estimate of how the events are spread over time."""

    times: np.ndarray
    older: np.ndarray  # how many events there are up to each time

    @classmethod
    def of(cls, chunks: list[Chunk]) -> Self:
        times = np.concatenate([chunk.times for chunk in chunks])
        rows, order = np.repeat([chunk.rows / TIME_QUANTILES for chunk in chunks], TIME_QUANTILES), np.argsort(times)
        return cls(times[order], rows[order].cumsum())

    def events_after(self, time: float) -> float:
        return float(self.older[-1] - np.interp(time, self.times, self.older, left=0))

    def time_leaving(self, events: float) -> float:
        """The time after which there are at least about so many events."""
        return float(self.times[max(np.searchsorted(self.older, self.older[-1] - events) - 1, 0)])

    @property
    def present(self) -> float:
        return self.time_leaving((1 - PRESENT) * self.older[-1])


def _limits_and_horizon(
    settings: spec.History, rule: HistoryRule, scanned: Scanned, ages: _Ages
) -> tuple[Limits, float]:
    silence = settings.max_silence.total_seconds() if settings.max_silence else _silence(scanned.spans()[0])
    latest = latest_horizon(ages.present, rule, silence)
    needed = math.ceil(ages.events_after(latest))
    limits = Limits(settings.max_events or max(LEAST_MAX_EVENTS, HEADROOM * needed), silence, settings.when_stale)
    if needed > FULL * limits.max_events:
        raise InputError(
            f"features.history.max_events is {limits.max_events:,}, but the model must keep about {needed:,} events "
            "one by one: those within twice data.label_delay of the log's end. Raise the setting, or remove it."
        )
    if ages.events_after(-math.inf) <= SHIPPED_SHARE * limits.max_events:
        return limits, -math.inf
    return limits, min(latest, ages.time_leaving(limits.max_events / 2))


def _without_gaps(spans: np.ndarray, present: float) -> np.ndarray:
    """The model has learned from the log's gaps, so they don't make its history stale. A few events may lie far in
    the future, so the gaps after `present` stay.
    """
    return coverage.joined(np.append(spans, [[spans.min(), np.clip(present, spans.min(), spans.max())]], axis=0), 0)


def training_history(
    workers: Workers,
    log: spec.Log,
    inputs: Inputs,
    settings: spec.History | None,
    jobs: list[list[Piece]],
    chunk_rows: int,
    clock: Clock,
) -> TrainingHistory:
    """Every row is an event, whatever its split or weight, and even if it has no label or won't be sampled.

    The state is left as `history.npz`. Without `settings`, its limits are the default ones.
    """
    if inputs.history_rule is None:
        return TrainingHistory([None] * len(jobs), None)
    reader, settings = EventReader(inputs, log.task), settings or spec.History(keys=inputs.history_rule.keys)
    scan_jobs = [ScanJob(pieces, are_events=True, want_features=True) for pieces in jobs]
    scanned = scan(workers, reader, scan_jobs, chunk_rows, LEAST_SILENCE / 2, clock.labelled_until)
    chunks = scanned.chunks_of(are_events=True)
    if not any(chunk.label_spans for chunk in chunks):
        raise InputError(f"{log.data.train} has no rows with a final label in column {reader.rule.label!r}.")
    ages = _Ages.of(chunks)
    limits, horizon = _limits_and_horizon(settings, reader.rule, scanned, ages)
    target = unscaled_target(log, [FilesRead([], [], chunk.classes, [], 0, 0) for chunk in chunks])
    reach = Reach(ALWAYS, ALWAYS, 0.0, 0.0, -math.inf)
    histories, buckets = replay(workers, scanned, target, limits, reach, final_horizon=horizon)
    urls = (state_url(workers.folder, "end", bucket) for bucket in range(len(buckets)))
    packed = concatenated([Packed(**storage.read_arrays(url)) for url in urls])
    event_spans, label_spans = (_without_gaps(spans, ages.present) for spans in scanned.spans())
    arrays = saved_arrays(packed, Reach(event_spans, label_spans, 0.0, 0.0, horizon))
    storage.write_arrays(f"{workers.folder}/history.npz", arrays)
    rows = sum(chunk.rows for chunk in chunks)
    repeated = round(rows * sum(each.repeated_entries for each in buckets) / max(sum(b.entries for b in buckets), 1))
    if repeated:
        say(
            f"History: {repeated:,} rows repeat another's {', '.join(reader.rule.event_columns)}, and count as "
            "the same event. If they differ, name a column that tells them apart in features.history.id."
        )
    summary = {
        "events": rows - repeated,
        "repeated_events": repeated,
        "shipped_keys": len(packed.keys),
        "shipped_bytes": sum(array.nbytes for array in arrays.values()),
        "limits": limits.to_json(),
    }
    return TrainingHistory(histories, summary)
