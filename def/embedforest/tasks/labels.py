"""Reading a table's labels, which may be clicks among impressions."""

from typing import Any

import numpy as np
import pyarrow as pa

from embedforest.tables.columns import as_numbers
from embedforest.tasks.regression import Regression
from embedforest.tasks.target import Target, refuse_rows


def amounts(table: pa.Table, column: str | None) -> np.ndarray:
    """Weights or impressions, which are 1 without a column."""
    if column is None:
        return np.ones(table.num_rows)
    values = as_numbers(table[column], column)
    refuse_rows(
        ~(np.isfinite(values) & (values >= 0)), column, "must be 0 or more, but is negative, missing or infinite"
    )
    return values


def read_labels(task: type[Target], table: pa.Table, label: str, impressions: str | None) -> tuple[Any, np.ndarray]:
    """Class labels as strings, others as numbers, and which rows have one. Clicks become a share of impressions."""
    if impressions is None:
        return task.read_labels(table[label], label)
    clicks, known = Regression.read_labels(table[label], label)
    trials = np.zeros(len(clicks))
    trials[known] = amounts(table.filter(known), impressions)
    refuse_rows((clicks < 0) | (clicks > trials), label, f"is below 0 or above {impressions!r}")
    known &= trials > 0
    return clicks / np.where(known, trials, 1), known
