"""When events and labels were arriving, so that a feed that has stopped isn't taken for keys that are all idle.

A *span* is the first and last time of a run of events in which no pause is longer than the *silence* allowed. Spans
are a float64 array (spans, 2) in the order of time, and a *gap* lies between two.
"""

import numpy as np

from embedforest.jit import inlined

NO_SPANS = np.empty((0, 2))
TICK = 1e-6  # times are rounded to so many seconds


def joined(spans: np.ndarray, silence: float) -> np.ndarray:
    """Spans in any order, which may overlap, as the fewest that cover them."""
    if not len(spans):
        return NO_SPANS
    spans = spans[np.argsort(spans[:, 0], kind="stable")]
    starts, ends = spans[:, 0], np.maximum.accumulate(spans[:, 1])
    breaks = starts[1:] - ends[:-1] > silence
    return np.column_stack([starts[np.append(True, breaks)], ends[np.append(breaks, True)]])


def extended(spans: np.ndarray, more: np.ndarray, silence: float) -> np.ndarray:
    """Events from long before the first span, which may come from a wrong clock, open no gap."""
    both = joined(np.concatenate([spans, more]), silence)
    return both[both[:, 1] >= spans[0, 0]] if len(spans) else both


def instants(times: np.ndarray) -> np.ndarray:
    return np.column_stack([times, times])


def from_time(spans: np.ndarray, time: float) -> np.ndarray:
    """Without the spans that no row after `time` needs."""
    return spans[max(np.searchsorted(spans[:, 0], time) - 2, 0) :]


@inlined
def seen_until(spans: np.ndarray, silence: float, memory: float, time: float) -> tuple[float, bool]:
    """Where the events that a row at `time` sees should end, and whether they are stale.

    In a gap or after the last span, the row is described as it would have been when the feed stopped. After a gap,
    its events are missing from the sums, so rows are stale for as long again as it lasted, or for `memory`.
    """
    low, high = 0, len(spans)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if spans[middle, 0] <= time else (low, middle)
    if low == 0:
        return time, False
    start, end = spans[low - 1, 0], spans[low - 1, 1]
    if time > end + silence:
        return end + TICK, True
    return time, low > 1 and time - start < min(start - spans[low - 2, 1], memory)
