"""Telling callers that rows were scored without the newest events."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from embedforest.errors import InputError, StaleHistoryWarning
from embedforest.features.kinds.history import HistoryRule, duration_name
from embedforest.history.lookups import NO_TIME, STALE_EVENTS, STALE_LABELS, TOO_OLD, Reach
from embedforest.history.state import Limits

_collected: ContextVar[set[str]] = ContextVar("stale history")
_SUPPLY = "with model.observe, POST /events or predict --history"


@contextmanager
def collecting() -> Iterator[set[str]]:
    """Gather this thread's reports, which are then not Python warnings."""
    token = _collected.set(reports := set[str]())
    try:
        yield reports
    finally:
        _collected.reset(token)


def report(message: str, limits: Limits) -> None:
    if limits.when_stale == "refuse":
        raise InputError(message)
    warn(message)


def warn(message: str) -> None:
    if (reports := _collected.get(None)) is None:
        warnings.warn(message, StaleHistoryWarning, stacklevel=2)
    else:
        reports.add(message)


def act_on(flags: int, rule: HistoryRule, limits: Limits, reach: Reach) -> None:
    """Raise or report what a lookup's flags say."""
    if flags & NO_TIME:
        raise InputError(f"Column {rule.time!r} is missing in a row, but features.history needs its time. Send it.")
    if flags & TOO_OLD:
        raise InputError(
            f"Column {rule.time!r} has a time so old that the model's history has merged earlier events with later "
            "ones. Score such rows with `embedforest predict --history` and a log that reaches back as far as the "
            "training rows, or train with a larger features.history.max_events."
        )
    lanes = {STALE_EVENTS: ("events", reach.event_silence), STALE_LABELS: ("labels", reach.label_silence)}
    for flag, (things, silence) in lanes.items():
        if flags & flag:
            report(
                f"The history is stale: before a row's time in {rule.time!r}, it lacks {things} for a stretch of over "
                f"{duration_name(round(silence))}. Supply them {_SUPPLY}.",
                limits,
            )
