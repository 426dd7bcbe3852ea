"""Timing a scorer on this machine, from raw rows to predictions."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.model.model import BLOCK_ROWS, Model, Scorer
from embedforest.tables.columns import as_numbers, is_time

SINGLE_ROWS = 500
REPEATS = 3
DATETIME_SECONDS = 6e10  # either side of 1970, within the years that Python's datetime holds


def single_rows(table: pa.Table) -> list[dict[str, Any]]:
    """The first rows as Python values, to time `predict_one` on. A time too remote for Python becomes missing."""
    columns = {name: table[name][:SINGLE_ROWS] for name in table.column_names}
    for name, column in columns.items():
        if is_time(column.type):
            columns[name] = pc.if_else(np.abs(as_numbers(column, name)) < DATETIME_SECONDS, column, None)
    return pa.table(columns).to_pylist()


def each_call_us(function: Callable[[Any], object], arguments: Sequence[Any]) -> np.ndarray:
    """Microseconds for each call, after one call to warm up."""
    function(arguments[0])
    times = np.empty(len(arguments))
    for call, argument in enumerate(arguments):
        start = time.perf_counter_ns()
        function(argument)
        times[call] = time.perf_counter_ns() - start
    return times / 1_000


def measure_latency(scorer: Scorer, table: pa.Table, threads: int = 1) -> dict[str, float]:
    """Microseconds per row: one row at a time, the whole table at once, and a forest's share of that.

    `forest_us` is the paper's T2, and `embedding_us` (T1) is all the rest, from Arrow columns to the stacking vector.
    """
    scorer = scorer.for_timing()
    single = each_call_us(scorer.predict_one, single_rows(table.select(scorer.columns)))
    batch = each_call_us(lambda rows: scorer.predict(rows, threads=threads), [table] * REPEATS).min()
    latency = {
        "one_row_p50_us": float(np.median(single)),
        "one_row_p99_us": float(np.quantile(single, 0.99)),
        "batch_us": float(batch / table.num_rows),
    }
    if isinstance(scorer, Model) and threads == 1:
        bin_indices = scorer.batch(scorer.pack(table.slice(0, BLOCK_ROWS)), {}).bin_indices
        latency["forest_us"] = float(
            each_call_us(scorer.forest.predict_binned, [bin_indices] * REPEATS).min() / len(bin_indices)
        )
        latency["embedding_us"] = max(latency["batch_us"] - latency["forest_us"], 0.0)
    return latency
