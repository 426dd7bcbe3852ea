"""The events that a model knows, in bounded memory.

Adding an event twice changes nothing, and neither does the order in which events come. To stay within its limit, a
state moves its *horizon* forward and settles the events before it. It can no longer tell such an event from a copy,
so it ignores any that still come.
"""

import math
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from embedforest.errors import InputError
from embedforest.features.kinds.history import HistoryRule
from embedforest.history import coverage
from embedforest.history.events import Events, labelled_times
from embedforest.history.lookups import Reach
from embedforest.history.sums import FIRST_VALUE, ID, LAST, TIME, plan_of
from embedforest.history.timelines import (
    BLOCK,
    NO_KEY,
    Packed,
    copy_directory,
    empty_timelines,
    entry_times,
    insert,
    pack,
    room_for,
    unpack,
)
from embedforest.storage import Arrays

FULL = 0.9  # of the limit: a state that can't get below this would be rebuilt for every few events
PRESENT = 0.99  # the quantile of the events' times that stands for now; the newest may come from a wrong clock


@dataclass(frozen=True)
class Limits:
    """The settings of `features.history` that don't change a row's features."""

    max_events: int
    max_silence: float  # seconds
    when_stale: str

    def __post_init__(self) -> None:
        if not (self.max_events > 0 and self.max_silence > 0 and self.when_stale in ("warn", "refuse")):
            raise InputError("the history's limits are not valid")

    def to_json(self) -> dict[str, float | str]:
        return asdict(self)


def latest_horizon(present: float, rule: HistoryRule, max_silence: float) -> float:
    """Rows need the events within the label delay one by one. As long again is left for labels that come late."""
    return present - 2 * rule.label_delay - max_silence


def concatenated(parts: list[Packed]) -> Packed:
    """Parts that share no key."""
    return Packed(*map(np.concatenate, zip(*parts, strict=True)))


def only_keys(packed: Packed, kept: np.ndarray) -> Packed:
    entries = packed.entries[np.repeat(kept, packed.sizes)]
    return Packed(packed.keys[kept], packed.sizes[kept], packed.settled[kept], entries)


def without_idlest(packed: Packed, limit: int) -> Packed:
    """Of the keys that have only settled events, keep the `limit` that were seen last."""
    idle = np.flatnonzero(packed.sizes == 0)
    if len(idle) <= limit:
        return packed
    kept = np.ones(len(packed.keys), bool)
    kept[idle[np.argsort(packed.settled[idle, LAST], kind="stable")[: len(idle) - limit]]] = False
    return only_keys(packed, kept)


def saved_arrays(packed: Packed, reach: Reach) -> Arrays:
    spans = {"event_spans": reach.event_spans, "label_spans": reach.label_spans}
    return packed._asdict() | spans | {"horizon": np.array(reach.horizon)}


class State:
    """Not safe for several threads: even a lookup writes checkpoints."""

    def __init__(self, rule: HistoryRule, limits: Limits) -> None:
        self.rule, self.limits, self.plan = rule, limits, plan_of(rule)
        # Labels often come in daily batches, and only the rare positive ones may be sent.
        silences = float(limits.max_silence), float(max(limits.max_silence, rule.label_delay / 2))
        self.reach = Reach(coverage.NO_SPANS, coverage.NO_SPANS, *silences, -math.inf)
        self.timelines = empty_timelines(self.plan, 0, 0)
        self.n_entries = self.n_keys = self._used = 0

    @classmethod
    def from_arrays(cls, rule: HistoryRule, limits: Limits, arrays: Arrays) -> Self:
        state = cls(rule, limits)
        state.absorb(arrays)
        return state

    def to_arrays(self) -> Arrays:
        return saved_arrays(self.packed(self.reach.horizon), self.reach)

    def packed(self, horizon: float) -> Packed:
        return pack(self.plan, self.timelines, horizon)

    def _load(self, packed: Packed, horizon: float) -> None:
        places = int(room_for(packed.sizes).sum())
        timelines = empty_timelines(self.plan, len(packed.keys), 2 * places)  # untouched pages take no memory
        unpack(self.plan, packed, timelines)
        self.timelines, self.reach = timelines, self.reach._replace(horizon=horizon)
        self.n_entries, self.n_keys, self._used = len(packed.entries), len(packed.keys), places

    def absorb(self, arrays: Arrays) -> None:
        """Add another state's `to_arrays`. The settled sums are those of the one whose horizon is later."""
        other = self._checked(arrays)
        if (horizon := float(arrays["horizon"])) > self.reach.horizon or not self.n_keys:
            own = self.packed(max(horizon, self.reach.horizon))
            self._load(other, horizon)
            other = own
        self.add_entries(np.repeat(other.keys, other.sizes), other.entries)
        self.cover(arrays["event_spans"], arrays["label_spans"])

    def _checked(self, arrays: Arrays) -> Packed:
        """The kernels don't check bounds."""
        n_keys, sizes = len(arrays["keys"]), arrays["sizes"]
        layouts = {
            "keys": ("i8", (n_keys,)),
            "sizes": ("i8", (n_keys,)),
            "settled": ("f8", (n_keys, self.plan.width)),
            "entries": ("f8", (sizes.sum(), FIRST_VALUE + self.plan.n_values)),
            "event_spans": ("f8", (len(arrays["event_spans"]), 2)),
            "label_spans": ("f8", (len(arrays["label_spans"]), 2)),
            "horizon": ("f8", ()),
        }
        wrong = [name for name, layout in layouts.items() if (arrays[name].dtype, arrays[name].shape) != layout]
        if not wrong:
            keys, entries = np.sort(arrays["keys"]), arrays["entries"]
            sound = {
                "keys": (keys != NO_KEY).all() and (keys[1:] != keys[:-1]).all(),
                "sizes": ((sizes >= 0) & (sizes <= len(entries))).all(),
                "entries": np.isfinite(entries[:, [TIME, ID]]).all(),
                "horizon": arrays["horizon"] < math.inf,
            }
            wrong = [name for name, is_sound in sound.items() if not is_sound]
        if wrong:
            raise InputError(f"the history's {wrong[0]} don't fit the rest of the model")
        return Packed(*(np.require(arrays[name], requirements=["C", "W"]) for name in Packed._fields))

    def cover(self, event_spans: np.ndarray, label_spans: np.ndarray) -> None:
        reach = self.reach
        self.reach = reach._replace(
            event_spans=coverage.extended(reach.event_spans, event_spans, reach.event_silence),
            label_spans=coverage.extended(reach.label_spans, label_spans, reach.label_silence),
        )

    def add(self, events: Events) -> None:
        self.add_entries(*events.by_key())
        entries = events.entries[events.entries[:, TIME] >= self.reach.horizon]
        self.cover(*map(coverage.instants, (entries[:, TIME], labelled_times(entries))))
        if self.n_entries > self._max_entries:
            self._shrink()

    def add_entries(self, keys: np.ndarray, entries: np.ndarray) -> None:
        order = np.lexsort((entries[:, ID], entries[:, TIME], keys))
        order = order[entries[order, TIME] >= self.reach.horizon]
        keys, entries = keys[order], entries[order]
        self._reserve_keys(self.n_keys + 1 + int(np.count_nonzero(np.diff(keys))))
        while True:
            done, self._used, n_entries, n_keys = insert(self.plan, self.timelines, self._used, keys, entries)
            self.n_entries, self.n_keys = self.n_entries + n_entries, self.n_keys + n_keys
            keys, entries = keys[done:], entries[done:]
            if not len(keys):
                return
            self._reserve_places(2 * (len(self.timelines.entries) + len(keys)))

    def _reserve_keys(self, n_keys: int) -> None:
        if 2 * n_keys > len(self.timelines.directory):
            directory = empty_timelines(self.plan, n_keys, 0).directory
            copy_directory(self.timelines.directory, directory)
            self.timelines = self.timelines._replace(directory=directory)

    def _reserve_places(self, places: int) -> None:
        old, new, used = self.timelines, empty_timelines(self.plan, 0, places), self._used
        new.entries[:used], new.checkpoints[: used // BLOCK] = old.entries[:used], old.checkpoints[: used // BLOCK]
        self.timelines = new._replace(directory=old.directory)

    @property
    def _max_entries(self) -> int:
        return self.limits.max_events * len(self.rule.keys)

    def _horizon_for(self, times: np.ndarray) -> float:
        """It leaves half the limit, or more if that many entries must stay."""
        half = np.quantile(times, max(1 - self._max_entries / 2 / len(times), 0))
        return min(float(half), latest_horizon(float(np.quantile(times, PRESENT)), self.rule, self.limits.max_silence))

    def require_room(self, events: Events) -> None:
        """Refuse events after which the state couldn't get back well within its limit."""
        if self.n_entries + events.keys.size <= self._max_entries:
            return
        times = np.concatenate([entry_times(self.timelines), events.by_key()[1][:, TIME]])
        if len(times) > self._max_entries and (times >= self._horizon_for(times)).sum() > FULL * self._max_entries:
            raise InputError(
                "The history is full, so none of these events was taken: those within twice data.label_delay of the "
                f"newest must be kept one by one, and it has room for {self.limits.max_events:,}. Train with a larger "
                "features.history.max_events."
            )

    def _shrink(self) -> None:
        self.settle(self._horizon_for(entry_times(self.timelines)), self.limits.max_events)

    def settle(self, horizon: float, max_idle_keys: int) -> None:
        if horizon > self.reach.horizon:
            self._load(without_idlest(self.packed(horizon), max_idle_keys), horizon)
            events, labels = (coverage.from_time(spans, horizon) for spans in self.reach[:2])
            self.reach = self.reach._replace(event_spans=events, label_spans=labels)
