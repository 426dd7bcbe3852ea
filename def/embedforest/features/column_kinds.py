"""Choosing each column's kind from a sample, and spotting columns that give the label away."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.tables import columns
from embedforest.tables.sources import SourceFile, deal_pieces, read_piece

SAMPLE_JOBS, ROWS_A_JOB, SCANNED_BATCHES = 4, 12_000, 16
GIVES_AWAY = 0.98  # the share of the label's variance that one column must explain
_ID_NAME = re.compile(r"(^|[_\W])(?i:u?id|code|key|zip|sku)$|[a-z](Id|ID)$")


class Choice(NamedTuple):
    kinds: tuple[str, ...]  # none leaves the column out
    reason: str
    gives_label_away: bool = False


def spread_sample(files: Sequence[SourceFile]) -> pa.Table:
    """Rows from several places in the log, which may be sorted. Only columns that all of them have are kept."""
    jobs, rng = deal_pieces(files, ROWS_A_JOB), np.random.default_rng(0)
    if not jobs:
        raise InputError(f"{files[0].url} has no rows.")
    chosen = np.unique(np.linspace(0, len(jobs) - 1, SAMPLE_JOBS).astype(int))
    tables = []
    for piece in (piece for number in chosen for piece in jobs[number]):
        kept = ROWS_A_JOB * SAMPLE_JOBS / len(chosen) / min(piece.rows, SCANNED_BATCHES * 65_536)
        for _, table in zip(range(SCANNED_BATCHES), read_piece(piece, None, 65_536), strict=False):
            plain = pa.table([columns.decoded(column) for column in table.columns], table.column_names)
            tables.append(plain.filter(rng.random(table.num_rows) < kept))
    everywhere = [name for name in tables[0].column_names if all(t.column_names.count(name) == 1 for t in tables)]
    try:
        return pa.concat_tables([table.select(everywhere) for table in tables], promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"The files disagree on a column's type ({error}). List the columns under features.") from None


def choose_kinds(sample: pa.Table, label: str, skipped: Sequence[str]) -> dict[str, Choice]:
    columns.require_columns(sample.column_names, [label], "The training data")
    sample = sample.filter(pc.invert(pc.is_null(sample[label], nan_is_null=True)))
    outcomes = _outcomes(sample[label], label)
    choices = {
        name: _choose(name, columns.decoded(sample[name]), outcomes)
        for name in sample.column_names
        if name != label and name not in skipped
    }
    if any(choice.kinds and not choice.gives_label_away for choice in choices.values()):
        return {name: c._replace(kinds=()) if c.gives_label_away else c for name, c in choices.items()}
    return choices


def guess_task(labels: pa.ChunkedArray) -> str:
    distinct = pc.count_distinct(labels).as_py()
    if distinct <= 2:
        return "binary"
    if pa.types.is_floating(labels.type) or pa.types.is_decimal(labels.type):
        return "regression"
    return "regression" if pa.types.is_integer(labels.type) and distinct > 20 else "multiclass"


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


def _choose(name: str, column: pa.Array, outcomes: np.ndarray) -> Choice:
    kind = column.type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    numbers = columns.as_numbers(column, name) if is_number or columns.is_time(kind) else None
    try:
        if numbers is not None and pa.types.is_floating(kind):
            values = np.unique(numbers, return_inverse=True)[1]
        else:
            values = _numbered(column, name)
    except InputError:
        return Choice((), f"its type, {kind}, can't be a feature")
    distinct = int(values.max()) + 1
    if distinct == 1:
        return Choice((), "constant")
    cells = [values] if numbers is None else [values, _ranges(numbers, 256)]
    leak = max(_explained(cell, outcomes, 1e-3) for cell in cells) > GIVES_AWAY

    def choice(chosen: str, reason: str) -> Choice:
        return Choice(tuple(chosen.split()), "it gives the label away" if leak else reason, leak)

    if columns.is_time(kind):
        return choice("timestamp", "dates or times")
    if columns.is_string(kind):
        if pc.all(pc.match_substring_regex(column, r"^(\d{4}-\d\d-\d\d|$)")).as_py():
            with suppress(InputError):
                columns.as_seconds(column, name)
                return choice("timestamp", "ISO 8601 times")
        wordy = pc.mean(pc.match_substring_regex(column.unique(), r"\S\s+\S|\p{Han}{4}|\p{Thai}{4}")).as_py()
        if wordy > 0.4 and distinct > 100:
            return choice("text", "many different phrases")
    if numbers is not None and not np.array_equal(numbers, np.floor(numbers), equal_nan=True):
        return choice("numeric", "fractions")
    id_like = numbers is None or _ID_NAME.search(name) or name.startswith(("__index", "Unnamed: "))
    if id_like and distinct == len(values) > 100 and not columns.is_list(kind):
        return choice("", "a different ID in every row")
    if id_like or numbers is None:
        return choice("category", f"{distinct:,} values in the sample")
    if distinct > 32 and _explained(values, outcomes, 10) > max(
        1.25 * _explained(_ranges(numbers, 32), outcomes, 10), 0
    ):
        return choice("category numeric", "whole numbers whose exact values say more than their order")
    return choice("numeric", "whole numbers")
