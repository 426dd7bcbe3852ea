"""Each key's events in the order of time, from which its sums can be read as of any moment.

A key's *timeline* is a stretch of `entries`, found through the hash table `directory`. Before every BLOCK entries there
is a *checkpoint*: the sums of all earlier ones. So a lookup is a binary search and a few additions, however busy the
key. A late event or label of a busy key only marks the checkpoints after it as outdated, and the next lookup that needs
them makes them again. A key's first checkpoint holds its *settled* events, which are no longer kept one by one.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from embedforest.history.sums import (
    EVENTS,
    FIRST_VALUE,
    ID,
    LABEL,
    LABELS,
    LANES,
    TIME,
    Plan,
    add_event,
    add_label,
    clear,
    copy_lane,
    write_event_features,
    write_label_features,
)
from embedforest.jit import inlined, inner_loop, kernel

BLOCK = 4
EAGER_ENTRIES = 64  # beyond the new ones: an insertion makes outdated checkpoints again if they cover no more
KEY, START, SIZE, ROOM, CURRENT = range(5)  # and from CURRENT, for each lane, the last checkpoint that is up to date
NO_KEY = 0


class Timelines(NamedTuple):
    directory: np.ndarray  # int64 (cells, 6): a power of two of them, at most half in use
    entries: np.ndarray  # float64 (places + 1, 3 + values); the last row is scratch space, here and below
    checkpoints: np.ndarray  # float64 (places / BLOCK + 1, `Plan.width`)


class Packed(NamedTuple):
    """Timelines without their spare room and later checkpoints."""

    keys: np.ndarray  # int64 (keys)
    sizes: np.ndarray  # int64 (keys)
    settled: np.ndarray  # float64 (keys, `Plan.width`)
    entries: np.ndarray  # float64 (entries, 3 + values)


def empty_timelines(plan: Plan, n_keys: int, places: int) -> Timelines:
    return Timelines(
        np.zeros((1 << (2 * n_keys + 1).bit_length(), CURRENT + 2), np.int64),
        np.empty((places + 1, FIRST_VALUE + plan.n_values)),
        np.empty((places // BLOCK + 1, plan.width)),
    )


@inlined
def _cell(directory: np.ndarray, key: int) -> int:
    """The key's, or the empty one where it would go."""
    mask = len(directory) - 1
    at = (key >> 24) & mask  # the lowest bits choose the key's job in training
    while directory[at, KEY] != key and directory[at, KEY] != NO_KEY:
        at = (at + 1) & mask
    return at


@inner_loop
def copy_directory(source: np.ndarray, target: np.ndarray) -> None:
    for cell in source:
        if cell[KEY] != NO_KEY:
            _copy(cell, target[_cell(target, cell[KEY])])


@inlined
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for at in range(len(source)):
        target[at] = source[at]


@inlined
def _is_before(entry: np.ndarray, time: float, event_id: float) -> bool:
    return entry[TIME] < time or (entry[TIME] == time and entry[ID] < event_id)


@inlined
def _count_before(timelines: Timelines, cell: np.ndarray, time: float, event_id: float) -> int:
    """It steps back from the end in doubling strides before it bisects, since most lookups are about the present."""
    entries, high, stride = timelines.entries[cell[START] :], cell[SIZE], 1
    while high >= stride and not _is_before(entries[high - stride], time, event_id):
        high, stride = high - stride, 2 * stride
    low = max(high - stride + 1, 0)
    while low < high:
        middle = (low + high) // 2
        if _is_before(entries[middle], time, event_id):
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _read_lane(plan: Plan, timelines: Timelines, cell: np.ndarray, lane: int, count: int, sums: np.ndarray) -> None:
    """Write into `sums` one lane's sums over the key's first `count` entries."""
    entries, checkpoints = timelines.entries[cell[START] :], timelines.checkpoints[cell[START] // BLOCK :]
    block = min(count // BLOCK, cell[CURRENT + lane])
    copy_lane(plan, lane, checkpoints[block], sums)
    for place in range(block * BLOCK, count):
        if lane == EVENTS:
            add_event(plan, entries[place], sums)
        else:
            add_label(plan, entries[place], sums)
        if (place + 1) % BLOCK == 0 and place + 1 < cell[ROOM]:
            cell[CURRENT + lane] = (place + 1) // BLOCK
            copy_lane(plan, lane, sums, checkpoints[cell[CURRENT + lane]])


@inlined
def describe(
    plan: Plan, timelines: Timelines, key: int, values: np.ndarray, ends: tuple[float, float], out: np.ndarray
) -> None:
    """One key's features, from its events before `ends[EVENTS]` and the labels of those before `ends[LABELS]`."""
    if key == NO_KEY:
        for at in range(plan.n_features):
            out[at] = np.nan
        return
    cell, sums = timelines.directory[_cell(timelines.directory, key)], timelines.checkpoints[-1]
    if cell[KEY] == NO_KEY:
        clear(plan, sums)
    else:
        for lane in (EVENTS, LABELS):
            _read_lane(plan, timelines, cell, lane, _count_before(timelines, cell, ends[lane], -np.inf), sums)
    written = write_event_features(plan, sums, ends[EVENTS], values, out)
    write_label_features(plan, sums, ends[LABELS], out[written:])


@inner_loop
def _outdate(cell: np.ndarray, lane: int, place: int) -> None:
    cell[CURRENT + lane] = min(cell[CURRENT + lane], place // BLOCK)


@inner_loop
def _raise_label(entry: np.ndarray, label: float) -> bool:
    """Of two labels for one event the larger stands, so the order in which they come doesn't matter."""
    rises = label > entry[LABEL] or (math.isnan(entry[LABEL]) and not math.isnan(label))
    if rises:
        entry[LABEL] = label
    return rises


@inner_loop
def _find_new(timelines: Timelines, cell: np.ndarray, arrivals: np.ndarray, new: np.ndarray) -> int:
    """List in `new` the arrivals that the timeline lacks, and return how many. The others only give their labels."""
    count = 0
    for number, arrival in enumerate(arrivals):
        if count and not _is_before(arrivals[new[count - 1]], arrival[TIME], arrival[ID]):
            _raise_label(arrivals[new[count - 1]], arrival[LABEL])
            continue
        place = _count_before(timelines, cell, arrival[TIME], arrival[ID])
        if place < cell[SIZE]:
            entry = timelines.entries[cell[START] + place]
            if not _is_before(arrival, entry[TIME], entry[ID]):
                if _raise_label(entry, arrival[LABEL]):
                    _outdate(cell, LABELS, place)
                continue
        new[count], count = number, count + 1
    return count


@inner_loop
def _move(plan: Plan, timelines: Timelines, cell: np.ndarray, start: int, room: int) -> None:
    entries, checkpoints = timelines.entries, timelines.checkpoints
    clear(plan, checkpoints[start // BLOCK])
    for place in range(cell[SIZE]):
        _copy(entries[cell[START] + place], entries[start + place])
    for block in range(cell[ROOM] // BLOCK):
        _copy(checkpoints[cell[START] // BLOCK + block], checkpoints[start // BLOCK + block])
    cell[START], cell[ROOM] = start, room


@inner_loop
def _merge(timelines: Timelines, cell: np.ndarray, arrivals: np.ndarray, new: np.ndarray) -> None:
    """From the end backwards, so that only the entries after the oldest arrival move."""
    entries, old = timelines.entries[cell[START] :], cell[SIZE]
    for left in range(len(new), 0, -1):
        arrival = arrivals[new[left - 1]]
        while old and not _is_before(entries[old - 1], arrival[TIME], arrival[ID]):
            old -= 1
            _copy(entries[old], entries[old + left])
        _copy(arrival, entries[old + left - 1])
    cell[SIZE] += len(new)
    for lane in (EVENTS, LABELS):
        _outdate(cell, lane, old)


@inner_loop
def _make_checkpoints(plan: Plan, timelines: Timelines, cell: np.ndarray, most_entries: int) -> None:
    """So that no lookup has to. A lane that is outdated over more than `most_entries` is left as it is."""
    for lane in range(len(LANES)):
        if cell[SIZE] - BLOCK * cell[CURRENT + lane] <= most_entries:
            _read_lane(plan, timelines, cell, lane, cell[SIZE], timelines.checkpoints[-1])


@kernel
def room_for(size: Any) -> Any:
    """The places that a timeline of this size is given, or those of an array of sizes."""
    return (size // BLOCK + 1) * BLOCK


@kernel
def insert(
    plan: Plan, timelines: Timelines, used: int, keys: np.ndarray, arrivals: np.ndarray
) -> tuple[int, int, int, int]:
    """Add entries that are sorted by key, time and ID. It stops at a key whose timeline would outgrow `entries`.

    Returns how many arrivals it has dealt with, the places now used, and the new entries and keys.
    """
    new, done, n_entries, n_keys = np.empty(len(keys), np.int64), 0, 0, 0
    while done < len(keys):
        end, cell = done + 1, timelines.directory[_cell(timelines.directory, keys[done])]
        while end < len(keys) and keys[end] == keys[done]:
            end += 1
        count = _find_new(timelines, cell, arrivals[done:end], new)
        if cell[SIZE] + count > cell[ROOM]:
            room = max(room_for(cell[SIZE] + count), 2 * cell[ROOM])
            if used + room >= len(timelines.entries):
                break
            _move(plan, timelines, cell, used, room)
            used += room
        if cell[KEY] == NO_KEY:
            cell[KEY], n_keys = keys[done], n_keys + 1
        _merge(timelines, cell, arrivals[done:end], new[:count])
        _make_checkpoints(plan, timelines, cell, count + EAGER_ENTRIES)
        done, n_entries = end, n_entries + count
    return done, used, n_entries, n_keys


@kernel
def entry_times(timelines: Timelines) -> np.ndarray:
    times, at = np.empty(timelines.directory[:, SIZE].sum()), 0
    for cell in timelines.directory:
        _copy(timelines.entries[cell[START] : cell[START] + cell[SIZE], TIME], times[at:])
        at += cell[SIZE]
    return times


@kernel
def pack(plan: Plan, timelines: Timelines, horizon: float) -> Packed:
    """The events before `horizon` are settled."""
    cells = timelines.directory[timelines.directory[:, KEY] != NO_KEY]
    sizes, settled = np.empty(len(cells), np.int64), np.empty((len(cells), plan.width))
    for number, cell in enumerate(cells):
        count = _count_before(timelines, cell, horizon, -np.inf)
        sizes[number] = cell[SIZE] - count
        for lane in (EVENTS, LABELS):
            _read_lane(plan, timelines, cell, lane, count, settled[number])
    entries, at = np.empty((sizes.sum(), timelines.entries.shape[1])), 0
    for number, cell in enumerate(cells):
        for place in range(cell[SIZE] - sizes[number], cell[SIZE]):
            _copy(timelines.entries[cell[START] + place], entries[at])
            at += 1
    return Packed(cells[:, KEY].copy(), sizes, settled, entries)


@kernel
def unpack(plan: Plan, packed: Packed, timelines: Timelines) -> None:
    """Into empty timelines that have `room_for` every key."""
    start = at = 0
    for number, size in enumerate(packed.sizes):
        cell = timelines.directory[_cell(timelines.directory, packed.keys[number])]
        cell[KEY], cell[START], cell[SIZE], cell[ROOM] = packed.keys[number], start, size, room_for(size)
        _copy(packed.settled[number], timelines.checkpoints[start // BLOCK])
        for place in range(size):
            _copy(packed.entries[at + place], timelines.entries[start + place])
        _make_checkpoints(plan, timelines, cell, size)
        start, at = start + cell[ROOM], at + size
