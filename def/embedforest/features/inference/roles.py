"""Finding, in a sample that keeps the log's order, the columns that say when a row happened and with which others."""

import re
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from embedforest.errors import InputError
from embedforest.features.inference.kinds import Choice
from embedforest.tables.columns import as_seconds, as_strings

MIN_TIMES = 5  # with fewer, a split by time would hold out too much
FOLLOWS_ORDER = 0.8  # the rank correlation with the row number that marks a log's own time
GROUP_SECONDS, MIN_GROUPS = 60, 100  # an ID whose rows all happen within so long names a request
_EVENTS = "event|click|impression|request|log|txn|transaction|order|show|shown|serve|view|occur|record|pay|paid|sent"
_EVENT_TIME = re.compile(rf"(({_EVENTS})(g?r?e?d)?_?)?(time_?stamp|date_?time|time|date|day|ts|dt|at|t)(_\w?s|_utc)?")
_GROUP_NAME = re.compile(r"(.*_)?(request|req|session|auction|search|srch|visit|page_?view|slate)(_?(uu)?id|_key)?")


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name.strip().lower())


def _seconds(sample: pa.Table, name: str) -> np.ndarray | None:
    try:
        seconds = as_seconds(sample[name], name, epoch=True)
    except InputError:
        return None
    return seconds if np.isfinite(seconds).all() and len(np.unique(seconds)) >= MIN_TIMES else None


def _follows_order(seconds: np.ndarray) -> bool:
    ranks = np.unique(seconds, return_inverse=True)[1]
    return len(ranks) > 30 and abs(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]) > FOLLOWS_ORDER


def find_time(sample: pa.Table, choices: Mapping[str, Choice], partitions: Collection[str]) -> str | None:
    """The time by which the log is ordered, or that is named as an event's. Of several, the finest and earliest."""
    merits = {}
    for name in (name for name, choice in choices.items() if "timestamp" in choice.kinds):
        if (seconds := _seconds(sample, name)) is not None:
            ordered, named = _follows_order(seconds), bool(_EVENT_TIME.fullmatch(_plain(name)))
            if ordered or named:
                merits[name] = name not in partitions, ordered, named, bool((seconds % 86_400).any()), -seconds.mean()
    return max(merits, key=merits.__getitem__, default=None)


def find_group(sample: pa.Table, choices: Mapping[str, Choice], time: str | None) -> str | None:
    """An ID that several rows share, and that is named as a request's or a session's, or never outlasts a minute."""
    seconds, found = _seconds(sample, time) if time else None, {}
    for name in (name for name, choice in choices.items() if choice.may_be_id):
        values = as_strings(sample[name], name).dictionary_encode().indices.to_numpy()
        sizes = np.bincount(values)
        if len(sizes) < MIN_GROUPS or (sizes > 1).sum() < MIN_GROUPS // 10:
            continue
        brief = False
        if seconds is not None and len(np.unique(seconds)) >= MIN_GROUPS and np.ptp(seconds) > 100 * GROUP_SECONDS:
            order = np.argsort(values, kind="stable")
            times, firsts = seconds[order], np.cumsum(sizes) - sizes
            spans = np.maximum.reduceat(times, firsts) - np.minimum.reduceat(times, firsts)
            brief = (spans[sizes > 1] <= GROUP_SECONDS).mean() > 0.95
        if brief or _GROUP_NAME.fullmatch(_plain(name)):
            found[name] = len(sizes)
    return min(found, key=found.__getitem__, default=None)  # a session holds its requests
