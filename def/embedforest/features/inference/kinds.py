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
from embedforest.features.rows import remainder
from embedforest.features.text import mix
from embedforest.tables import columns
from embedforest.tables.spellings import tidied
from embedforest.tables.times import DATE, calendar_format, modern_share

LEARNABLE_ROWS = 5  # of one spelling of an ID
FEW_PATTERNS = 0.1  # a log with fewer different rows than this share of all has rows that are alike by nature
_PUNCTUATED_NUMBER = r"^-?\d+((,\d{3})*\.\d+([eE][-+]?\d+)?|(,\d{3})+|([.\p{Zs}]\d{3})*,\d+)$"
_ID_NAME = re.compile(r"(^|[_\W])(?i:u?id|code|key|zip|sku)$|[a-z](Id|ID)$")
_DATE_NAME = re.compile(r"(?i)date|day|time|_(at|on)$")
_TIME_NAME = re.compile(r"(?i)date|time|epoch|_at$|(^|_)(ts|t)(_\w?s)?$")
_CLASS_NAME = re.compile(r"(?i)class|categor|type|code|kind|intent|topic|cluster|segment|status|digit|(^|_)id$")
_AMOUNT_NAME = re.compile(
    r"(?i)(^|[_\W])(n|num|number|count|cnt|qty|quantity|total|amount|revenue|sales|spend|price|cost|units|"
    r"(click|order|purchase|visit|view|conversion|install|item|claim|call|session|day)s)($|[_\W])"
)
SPREADSHEET_DAYS = (32_874, 54_789)  # 1990 to 2050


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


def holds_lists(column: pa.Array) -> bool:
    """Whether a column of text has a list written in each cell, as in a CSV file."""
    return (
        columns.is_string(column.type) and _share(column.filter(pc.not_equal(column, "")), r"(?s)^\s*\[.*\]\s*$") == 1
    )


def tells_case_apart(column: pa.Array, name: str) -> bool:
    """Whether letter case distinguishes a column's IDs, as in aB3x, or is only how somebody typed them."""
    items = pc.split_pattern(columns.as_strings(column, name, lists=True), columns.ITEM_SEPARATOR)
    counts = pc.value_counts(pc.list_flatten(items))
    ids = pc.utf8_trim_whitespace(columns.utf8(counts.field("values"), name))
    if _share(ids, r"^\S*[a-z]\d*[A-Z]\S*$") > 0.2 and len(ids) > 100:
        return True
    common = ids.filter(pc.greater_equal(counts.field("counts"), LEARNABLE_ROWS)).unique()
    common = common.filter(pc.invert(pc.match_substring_regex(common, "(?i)^(true|false)$")))
    return len(pc.utf8_lower(common).unique()) < len(common)


def needs_remainder(numbers: np.ndarray) -> bool:
    """Whether float32 would make one value of numbers that differ in enough rows to fill a bin."""
    values, rows = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    if not remainder(values).any():
        return False
    with np.errstate(over="ignore"):
        rounded, gaps = values.astype(np.float32), np.diff(values)
    differs = (gaps >= 1) | (gaps > 1e-13 * np.abs(values[1:]))  # 0.1 + 0.2 and 0.3 don't
    exact_rows = np.add.reduceat(rows, np.flatnonzero(np.append(True, differs)))
    rounded = rounded[np.append(True, differs)]
    firsts = np.flatnonzero(np.append(True, rounded[1:] != rounded[:-1]))
    hidden = np.add.reduceat(exact_rows, firsts) - np.maximum.reduceat(exact_rows, firsts)
    return bool(hidden.max() >= max(rows.sum() / 1_000, 2))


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


def _share(values: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(values, pattern)).as_py() or 0.0


def _numbered(column: pa.Array, name: str) -> np.ndarray:
    """Each value's number among the distinct ones."""
    if pa.types.is_floating(column.type):
        return np.unique(columns.as_numbers(column, name), return_inverse=True)[1]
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


def _like_spreadsheet_dates(name: str, numbers: np.ndarray) -> bool:
    first, last = SPREADSHEET_DAYS
    return bool(_DATE_NAME.search(name)) and not ((numbers < first) | (numbers > last)).any()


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

    def choice(chosen: str, reason: str, may_be_id: bool = False) -> Choice:
        return Choice(tuple(chosen.split()), leak or reason, bool(leak), may_be_id and not columns.is_list(kind))

    if columns.is_time(kind):
        return choice("timestamp", "dates or times")
    named_id = _ID_NAME.search(name.strip()) or name.startswith(("__index", "Unnamed: "))
    if columns.is_string(kind):
        # A few stray values don't change a column's kind: training names them instead.
        spellings = tidied(column.unique()).drop_null()
        if _share(spellings, DATE) > 0.9:
            return choice("timestamp", "dates or times")
        if holds_lists(column):
            return choice("category", "lists of IDs")
        digits = _share(spellings, r"^-?(0|[1-9]\d{0,14})$")
        if not named_id and digits < 1 and digits + _share(spellings, _PUNCTUATED_NUMBER) > 0.9 and len(spellings) > 10:
            return choice("numeric", "mostly numbers")
        if _share(spellings, r"\S\s+\S|\p{Han}{4}|\p{Thai}{4}") > 0.4 and distinct > 100:
            return choice("text", "many different phrases")
    if numbers is not None and _like_spreadsheet_dates(name, numbers):
        return choice("numeric", "numbers like a spreadsheet's dates: write them in ISO 8601 to learn from weekdays")
    if numbers is not None and _TIME_NAME.search(name) and modern_share(numbers) == 1 and not calendar_format(numbers):
        return choice("timestamp", "times since 1970")
    if numbers is not None and not np.array_equal(numbers, np.floor(numbers), equal_nan=True):
        return choice("numeric", "fractions")
    # Whole numbers that even float64 can't tell apart measure nothing.
    id_like = numbers is None or named_id or len(np.unique(numbers)) < 0.9 * distinct
    if id_like and distinct == len(values) > 100 and not columns.is_list(kind):
        return choice("", "a different ID in every row")
    if id_like or numbers is None:
        return choice("category", f"{distinct:,} values in the sample", True)
    if distinct > 32 and explained(values, outcomes, 10) > max(1.25 * explained(_ranges(numbers, 32), outcomes, 10), 0):
        return choice("category numeric", "whole numbers whose exact values say more than their order", True)
    return choice("numeric", "whole numbers", True)
