"""The kernels that turn rows into events, and that give rows their features. Training and serving both use them."""

import math
from typing import NamedTuple

import numpy as np

from embedforest.features.rows import Rows

# Saved models fix these two hashes, so their copies in this folder's compiled kernels can't go out of date.
from embedforest.features.text import hash_id, mix
from embedforest.history.coverage import TICK, seen_until
from embedforest.history.sums import FIRST_VALUE, ID, LABEL, TIME, Plan
from embedforest.history.timelines import NO_KEY, Timelines, describe
from embedforest.jit import inner_loop, kernel

STALE_EVENTS, STALE_LABELS, TOO_OLD, NO_TIME = 1, 2, 4, 8  # the flags that lookups return
TICKS_A_SECOND = round(1 / TICK)


class Reach(NamedTuple):
    """The times of which a state can tell."""

    event_spans: np.ndarray
    label_spans: np.ndarray  # by the times of the labels' events
    event_silence: float
    label_silence: float
    horizon: float  # earlier events are settled


@inner_loop
def _rounded(time: float) -> float:
    """So that a time is the same in whichever unit it was sent."""
    return np.rint(time * TICKS_A_SECOND) / TICKS_A_SECOND + 0.0


@inner_loop
def _key(rows: Rows, row: int, field: int, number: int) -> int:
    """The hash of a row's value in key column `number`, or NO_KEY if it is missing."""
    begin, end = rows.spans[row, field, 0], rows.spans[row, field, 1]
    if begin == end:
        return NO_KEY
    return np.int64(mix(hash_id(rows.data[begin:end]), np.uint64(number)))  # type: ignore[return-value]


@kernel
def make_events(rows: Rows, times: np.ndarray, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's keys, and its entry without a label. An event's ID is a hash of all its fields and numbers."""
    (n_rows, n_fields, _), n_values = rows.spans.shape, rows.numbers.shape[1]
    keys, entries = np.empty((n_rows, n_keys), np.int64), np.empty((n_rows, FIRST_VALUE + n_values))
    bits = entries.view(np.uint64)
    for row in range(n_rows):
        hashed = np.uint64(0)
        for field in range(n_fields):
            key = _key(rows, row, field, field)
            hashed = mix(hashed, np.uint64(key))
            if field < n_keys:
                keys[row, field] = key
        for number in range(n_values):
            value = rows.numbers[row, number]
            entries[row, FIRST_VALUE + number] = np.nan if math.isnan(value) else value + 0.0
            hashed = mix(hashed, bits[row, FIRST_VALUE + number])
        entries[row, TIME], entries[row, LABEL] = _rounded(times[row]), np.nan
        entries[row, ID] = hashed >> np.uint64(11)  # as many bits as a float64 holds
    return keys, entries


@inner_loop
def ends_of(plan: Plan, reach: Reach, time: float) -> tuple[tuple[float, float], int]:
    """Where the events and the labels that a row sees end, and its flags."""
    if not math.isfinite(time):
        return (reach.horizon, reach.horizon), NO_TIME
    time, memory = _rounded(time), math.log(2) / plan.decay_rates[-1]  # the longest half-life
    events, stale_events = seen_until(reach.event_spans, reach.event_silence, memory, time)
    labels, stale_labels = seen_until(reach.label_spans, reach.label_silence, memory, _rounded(time - plan.label_delay))
    flags = (STALE_EVENTS if stale_events else 0) | (STALE_LABELS if stale_labels else 0)
    if time - plan.label_delay < reach.horizon:
        flags |= TOO_OLD
    return (max(events, reach.horizon), max(labels, reach.horizon)), flags


@inner_loop
def describe_entries(
    plan: Plan, timelines: Timelines, reach: Reach, keys: np.ndarray, entries: np.ndarray, out: np.ndarray
) -> int:
    """Write one key's features for each entry. Returns the flags that any has."""
    flags = 0
    for row, entry in enumerate(entries):
        ends, own = ends_of(plan, reach, entry[TIME])
        describe(plan, timelines, keys[row], entry[FIRST_VALUE:], ends, out[row])
        flags |= own
    return flags


@inner_loop
def describe_row(
    plan: Plan, timelines: Timelines, reach: Reach, sources: np.ndarray, rows: Rows, row: int, time: float
) -> int:
    """Write a packed row's features over its last numbers. `sources` has the keys' fields, then the values' places."""
    n_keys, numbers = len(sources) - plan.n_values, rows.numbers[row]
    ends, flags = ends_of(plan, reach, time)
    values = timelines.entries[-1]
    for number in range(plan.n_values):
        values[number] = numbers[sources[n_keys + number]]
    for number in range(n_keys):
        out = numbers[len(numbers) - (n_keys - number) * plan.n_features :]
        describe(plan, timelines, _key(rows, row, sources[number], number), values, ends, out)
    return flags


@inner_loop
def describe_rows(
    plan: Plan, timelines: Timelines, reach: Reach, sources: np.ndarray, rows: Rows, times: np.ndarray
) -> int:
    flags = 0
    for row, time in enumerate(times):
        flags |= describe_row(plan, timelines, reach, sources, rows, row, time)
    return flags
