"""Choosing each column's kind from a sample, and spotting columns that give the label away."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.tables import columns
from embedforest.tables.spellings import DATE, tidied

LEARNABLE_ROWS = 5  # of one spelling of an ID
GIVES_AWAY = 0.98  # the share of the label's variance that one column must explain
_PUNCTUATED_NUMBER = r"^-?\d+((,\d{3})*\.\d+([eE][-+]?\d+)?|(,\d{3})+|([.\p{Zs}]\d{3})*,\d+)$"
_ID_NAME = re.compile(r"(^|[_\W])(?i:u?id|code|key|zip|sku)$|[a-z](Id|ID)$")
_DATE_NAME = re.compile(r"(?i)date|day|time|_(at|on)$")
SPREADSHEET_DAYS = (32_874, 54_789)  # 1990 to 2050


class Choice(NamedTuple):
    kinds: tuple[str, ...]  # none leaves the column out
    reason: str
    gives_label_away: bool = False


def choose_kinds(sample: pa.Table, label: str, skipped: Sequence[str], time: str | None = None) -> dict[str, Choice]:
    """`time` names a column that is known to hold times, however they look."""
    sample = sample.filter(pc.invert(pc.is_null(sample[label], nan_is_null=True)))
    outcomes = _outcomes(sample[label], label)
    choices = {
        name: _choose(name, columns.decoded(sample[name]), outcomes)
        for name in sample.column_names
        if name != label and name not in skipped
    }
    if time in choices:
        choices[time] = Choice(("timestamp",), "it is data.time")
    if any(choice.kinds and not choice.gives_label_away for choice in choices.values()):
        return {name: c._replace(kinds=()) if c.gives_label_away else c for name, c in choices.items()}
    return choices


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


def guess_task(labels: pa.ChunkedArray) -> str:
    distinct = pc.count_distinct(pc.utf8_lower(labels) if columns.is_string(labels.type) else labels).as_py()
    if distinct <= 2:
        return "binary"
    if not _is_number(labels.type):
        return "multiclass"
    numbers = columns.as_numbers(labels, "label")
    return (
        "multiclass" if distinct <= 20 and np.array_equal(numbers, np.floor(numbers), equal_nan=True) else "regression"
    )


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _share(values: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(values, pattern)).as_py() or 0.0


def _numbered(column: pa.Array, name: str) -> np.ndarray:
    return columns.as_strings(column, name, lists=True).dictionary_encode().indices.to_numpy()


def _outcomes(labels: pa.ChunkedArray, name: str) -> np.ndarray:
    """The label as centred columns: itself for a number, else whether it is each of the commonest classes."""
    if not len(labels):
        raise InputError(f"Label column {name!r} is empty in every sampled row.")
    if guess_task(labels) == "regression":
        outcomes = np.nan_to_num(columns.as_numbers(labels, name), posinf=0, neginf=0)[:, None]
    else:
        classes = _numbered(labels, name)
        outcomes = classes[:, None] == np.argsort(-np.bincount(classes))[:8]
    return outcomes - outcomes.mean(axis=0)


def _explained(cells: np.ndarray, outcomes: np.ndarray, strength: float) -> float:
    """The share of variance explained by the mean of the other rows in each row's cell."""
    others = np.bincount(cells)[cells] - 1 + strength
    errors = sum(((y - (np.bincount(cells, y)[cells] - y) / others) ** 2).sum() for y in outcomes.T)
    return float(1 - errors / total) if (total := (outcomes**2).sum()) else 0.0


def _ranges(numbers: np.ndarray, count: int) -> np.ndarray:
    known = numbers[np.isfinite(numbers)]
    edges = np.unique(np.quantile(known, np.linspace(0, 1, count + 1), method="lower")) if len(known) else known
    return np.where(np.isnan(numbers), len(edges) + 1, np.searchsorted(edges, numbers))


def _like_spreadsheet_dates(name: str, numbers: np.ndarray) -> bool:
    first, last = SPREADSHEET_DAYS
    return bool(_DATE_NAME.search(name)) and not ((numbers < first) | (numbers > last)).any()


def _choose(name: str, column: pa.Array, outcomes: np.ndarray) -> Choice:
    kind = column.type
    numbers = columns.as_numbers(column, name) if _is_number(kind) or columns.is_time(kind) else None
    try:
        if numbers is not None and pa.types.is_floating(kind):
            values = np.unique(numbers, return_inverse=True)[1]
        else:
            values = _numbered(column, name)
    except InputError as error:
        return Choice((), str(error) if columns.is_string(kind) else f"its type, {kind}, can't be a feature")
    distinct = int(values.max()) + 1
    if distinct == 1:
        return Choice((), "constant")
    cells = [values] if numbers is None else [values, _ranges(numbers, 256)]
    leak = max(_explained(cell, outcomes, 1e-3) for cell in cells) > GIVES_AWAY

    def choice(chosen: str, reason: str) -> Choice:
        return Choice(tuple(chosen.split()), "it gives the label away" if leak else reason, leak)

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
    if numbers is not None and not np.array_equal(numbers, np.floor(numbers), equal_nan=True):
        return choice("numeric", "fractions")
    id_like = numbers is None or named_id
    if id_like and distinct == len(values) > 100 and not columns.is_list(kind):
        return choice("", "a different ID in every row")
    if id_like or numbers is None:
        return choice("category", f"{distinct:,} values in the sample")
    if distinct > 32 and _explained(values, outcomes, 10) > max(
        1.25 * _explained(_ranges(numbers, 32), outcomes, 10), 0
    ):
        return choice("category numeric", "whole numbers whose exact values say more than their order")
    return choice("numeric", "whole numbers")
