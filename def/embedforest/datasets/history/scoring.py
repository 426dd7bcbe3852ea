"""The history of rows that are scored from files: the model's own state, and a log of events."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from embedforest import storage
from embedforest.datasets.history.replay import JobHistory, Scanned, replay, scan, state_url
from embedforest.datasets.history.scan import ScanJob
from embedforest.datasets.shuffle import SHARD_ROWS
from embedforest.errors import InputError
from embedforest.history import staleness
from embedforest.history.live import History
from embedforest.history.lookups import Reach
from embedforest.history.state import State, only_keys, saved_arrays
from embedforest.history.timelines import Packed
from embedforest.runtime.executor import Executor
from embedforest.runtime.progress import Progress
from embedforest.tables.sources import Piece


@dataclass
class PlainWorkers:
    """For work outside a training, which isn't resumed."""

    executor: Executor
    folder: str
    progress: Progress

    def resumable_map(
        self, step: str, function: Callable[[Any], Any], jobs: Sequence[Any], rows: Sequence[int]
    ) -> list[Any]:
        results = []
        for result in self.executor.map(function, jobs):
            results.append(result)
            self.progress(step, sum(rows[: len(results)]), sum(rows))
        return results


def _seed(folder: str, scanned: Scanned, packed: Packed, reach: Reach) -> None:
    buckets = scanned.scanner.cells.buckets(packed.keys)
    for bucket in range(scanned.scanner.cells.n_buckets):
        arrays = saved_arrays(only_keys(packed, buckets == bucket), reach)
        storage.write_arrays(state_url(folder, "start", bucket), arrays)


def scoring_history(
    workers: PlainWorkers, history: History, log: list[list[Piece]], scored: list[list[Piece]]
) -> list[JobHistory]:
    """For each job of `scored`: what its rows would see after `model.observe` had been given the whole log.

    Rows that are too old for the model's state see the log alone, which must then reach as far back as that state.
    """
    rule, limits, own = history.rule, history.limits, history.to_arrays()
    jobs = [ScanJob(pieces, are_events=True, want_features=False) for pieces in log]
    jobs += [ScanJob(pieces, are_events=False, want_features=True) for pieces in scored]
    scanned = scan(workers, history.reader, jobs, SHARD_ROWS, limits.max_silence)
    if not (chunks := scanned.chunks_of(are_events=False)):  # a text file's rows are only estimated beforehand
        return [JobHistory(scanned.scanner.shuffle, [], len(rule.keys), 0)] * len(scored)
    whole, horizon = State(rule, limits), float(own["horizon"])
    if seeded := min(chunk.times[0] for chunk in chunks) - rule.label_delay >= horizon:
        whole.cover(own["event_spans"], own["label_spans"])
        whole.reach = whole.reach._replace(horizon=horizon)
        _seed(workers.folder, scanned, Packed(*(own[name] for name in Packed._fields)), whole.reach)
    elif scanned.spans()[0].min(initial=horizon) > own["event_spans"][0, 0] + limits.max_silence:
        raise InputError(
            f"Column {rule.time!r} has times too old for the history that the model holds, so --history must give "
            "every event since the first training row. It starts later. Give it the whole log."
        )
    whole.cover(*scanned.spans())
    histories, buckets = replay(workers, scanned, history.target, limits, whole.reach, seeded)
    staleness.act_on(reduce(or_, (bucket.flags for bucket in buckets)), rule, limits, whole.reach)
    return histories
