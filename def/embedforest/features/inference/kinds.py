"""Choosing each column's kind from a sample, and spotting columns that give the label away."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.features.inference.leaks import GIVES_AWAY, explained, rows_that_imply
from embedforest.features.kinds import KINDS, Category
from embedforest.features.kinds.base import Kind, Sampled
from embedforest.features.kinds.vector import holds_vectors
from embedforest.features.text import mix
from embedforest.tables import columns

FEW_PATTERNS = 0.1  # if fewer than this share of the rows are distinct, equal rows are natural and not copies
_CLASS_NAME = re.compile(r"(?i)class|categor|type|code|kind|intent|topic|cluster|segment|status|digit|(^|_)id$")
_AMOUNT_NAME = re.compile(
    r"(?i)(^|[_\W])(n|num|number|count|cnt|qty|quantity|total|amount|revenue|sales|spend|price|cost|units|"
    r"(click|order|purchase|visit|view|conversion|install|item|claim|call|session|day)s)($|[_\W])"
)


class Choice(NamedTuple):
    kinds: tuple[str, ...]  # none leaves the column out
    reason: str
    gives_label_away: bool = False
    may_be_id: bool = False


def choose_kinds(sample: pa.Table, label: str, skipped: Sequence[str], time: str | None = None) -> dict[str, Choice]:
    """`time` names a column that is known to hold times, however they look."""
    sample = _without_copies(sample.filter(pc.invert(pc.is_null(sample[label], nan_is_null=True))))
    outcomes, events = _outcomes(sample[label], label), _events(sample[label], label)
    choices = {
        name: _choose(name, columns.decoded(sample[name]), outcomes, events)
        for name in sample.column_names
        if name != label and name not in skipped
    }
    if time in choices:
        choices[time] = Choice(("timestamp",), "it is data.time")
    if any(choice.kinds and not choice.gives_label_away for choice in choices.values()):
        return {name: c._replace(kinds=()) if c.gives_label_away else c for name, c in choices.items()}
    return choices


def _without_copies(sample: pa.Table) -> pa.Table:
    """A column would seem to give the label away if it only recognised copies. Copies may have been numbered anew."""
    patterns = np.zeros(len(sample), np.uint64)
    for name, column in zip(sample.column_names, sample.columns, strict=True):
        with suppress(InputError):
            values = _numbered(columns.decoded(column), name)
            if pa.types.is_floating(column.type) or values.max(initial=0) + 1 < len(values):
                patterns = mix(patterns + values.astype(np.uint64), np.uint64(0))
    firsts = np.sort(np.unique(patterns, return_index=True)[1])
    return sample.take(firsts) if len(firsts) >= max(FEW_PATTERNS * len(sample), 100) else sample


def guess_task(labels: pa.ChunkedArray, name: str) -> str:
    distinct = pc.count_distinct(pc.utf8_lower(labels) if columns.is_string(labels.type) else labels).as_py()
    if distinct <= 2:
        return "binary"
    if not _is_number(labels.type):
        return "multiclass"
    numbers = columns.as_numbers(labels, name)
    values, rows = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if distinct > 20 or (values != np.floor(values)).any():
        return "regression"
    if _CLASS_NAME.search(name):
        return "multiclass"
    return "regression" if _AMOUNT_NAME.search(name) or _like_counts(values, rows) else "multiclass"


def _like_counts(values: np.ndarray, rows: np.ndarray) -> bool:
    """Counts thin out to a rare largest value, and prices have gaps above a common 0. Class numbers do neither."""
    if values[0] == 0 and rows.argmax() == 0 and values[-1] > 2 * len(values):
        return True
    tail = rows[rows.argmax() :]
    thins_out = (np.diff(tail) <= 3 * np.sqrt(tail[1:])).all() and tail[-1] < rows.max() / 15
    return bool(values[0] >= 0 and len(values) >= 4 and len(tail) >= 3 and thins_out)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _numbered(column: pa.Array, name: str) -> np.ndarray:
    """Each value's number among the distinct ones."""
    if pa.types.is_floating(column.type):
        return np.unique(columns.as_numbers(column, name), return_inverse=True)[1]
    if holds_vectors(column):  # spelling out all their numbers would take long, and the first few tell them apart
        if columns.is_string(column.type):
            return column.fill_null("").dictionary_encode().indices.to_numpy()
        column = pc.list_slice(column, 0, 8, return_fixed_size_list=False)
    return columns.as_strings(column, name, lists=True).dictionary_encode().indices.to_numpy()


def _outcomes(labels: pa.ChunkedArray, name: str) -> np.ndarray:
    """The label as centred columns: itself for a number, else whether it is each of the commonest classes."""
    if not len(labels):
        raise InputError(f"Label column {name!r} is empty in every sampled row.")
    if guess_task(labels, name) == "regression":
        outcomes = np.nan_to_num(columns.as_numbers(labels, name), posinf=0, neginf=0)[:, None]
    else:
        classes = _numbered(labels, name)
        outcomes = classes[:, None] == np.argsort(-np.bincount(classes))[:8]
    return outcomes - outcomes.mean(axis=0)


def _events(labels: pa.ChunkedArray, name: str) -> list[np.ndarray]:
    """The rows in which something happened: the label is not its usual value, or is the larger of two numbers.

    A value that rules a rare event out, as one kind of payment rules out fraud, is a feature and not a leak.
    """
    classes, task = _numbered(labels, name), guess_task(labels, name)
    rows = np.bincount(classes)
    events = [classes != rows.argmax()] if task != "multiclass" and 2 * rows.max() >= len(classes) else []
    if task == "binary" and not columns.is_string(labels.type) and rows.max() < 0.8 * len(classes):
        numbers = columns.as_numbers(labels, name)
        events.append(numbers == numbers.max())
    return events


def _ranges(numbers: np.ndarray, count: int) -> np.ndarray:
    known = numbers[np.isfinite(numbers)]
    edges = np.unique(np.quantile(known, np.linspace(0, 1, count + 1), method="lower")) if len(known) else known
    return np.where(np.isnan(numbers), len(edges) + 1, np.searchsorted(edges, numbers))


def _choose(name: str, column: pa.Array, outcomes: np.ndarray, events: list[np.ndarray]) -> Choice:
    kind = column.type
    numbers = columns.as_numbers(column, name) if _is_number(kind) or columns.is_time(kind) else None
    try:
        values = _numbered(column, name)
    except InputError as error:
        return Choice((), str(error) if columns.is_string(kind) else f"its type, {kind}, can't be a feature")
    distinct, leak = int(values.max()) + 1, None
    if distinct == 1:
        return Choice((), "constant")
    cells = [values] if numbers is None else [values, _ranges(numbers, 256)]
    if max(explained(cell, outcomes, 1e-3) for cell in cells) > GIVES_AWAY:
        leak = "it gives the label away"
    elif rows := max((rows_that_imply(values, event) for event in events), default=0):
        leak = f"it gives the label away in {rows:,} sampled rows, so it may be known only after the outcome"

    def exact_values_matter() -> bool:
        if numbers is None or distinct <= 32:
            return False
        return explained(values, outcomes, 10) > max(1.25 * explained(_ranges(numbers, 32), outcomes, 10), 0)

    # Later kinds are the more specific ones, and Category takes whatever is left.
    asked: list[type[Kind]] = [*(each for each in reversed(KINDS) if each is not Category), Category]
    sampled = Sampled(name, column, distinct, numbers, exact_values_matter)
    guess = next(filter(None, (each.guess(sampled) for each in asked)))
    return Choice(guess.kinds, leak or guess.reason, bool(leak), guess.may_be_id)
