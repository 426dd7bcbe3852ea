"""A few statistics of each input column in each period of a window, which a version keeps for later gates.

Periods show how a healthy column varies: a weekday is constant within each, and a counter grows from one to the next.
"""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.features.rows import Inputs
from embedforest.retraining.window import Window
from embedforest.spec import Data
from embedforest.tables.columns import as_seconds, as_strings
from embedforest.tables.sampling import spread_sample
from embedforest.tables.vectors import as_vectors

NEWEST_PARTITIONS, SPREAD_PARTITIONS = 7, 12  # those that are sampled
STRETCHES, STRETCH_ROWS = 10, 200  # a log without partitions has at most this many periods, of at least this size
MIN_ROWS = 30
MAX_VOCABULARY = 300


class Period(NamedTuple):
    """One column in one period."""

    rows: int
    present: float  # the share of rows that have a value
    varied: float  # the share that have one other than the commonest
    size: float | None = None  # of numbers other than 0: the median magnitude
    spread: float | None = None  # and the magnitudes' interquartile range
    vocabulary: list[int] | None = None  # of a category with few IDs: their hashes, the commonest first


Profile = dict[str, list[Period]]  # by column, oldest period first


def period_samples(data: Data, window: Window, columns: list[str]) -> Iterator[pa.Table]:
    """Raw rows of each partition. Without partitions, stretches of the rows in the order of time or of the files."""
    filled = [files for files in window.by_partition() if any(file.rows for file in files)]
    if len(filled) > 1:
        filled = filled if window.sized[-1] else filled[:-1]  # the newest period hasn't ended
        spread = np.linspace(0, len(filled) - 1, SPREAD_PARTITIONS).astype(int)
        for number in sorted({*spread, *range(len(filled))[-NEWEST_PARTITIONS:]}):
            yield spread_sample(filled[number], columns)
    else:
        sample = spread_sample(window.files["train"], list(dict.fromkeys([*columns, data.time or columns[0]])))
        if data.time:
            sample = sample.take(np.argsort(as_seconds(sample[data.time], data.time, data.time_format), kind="stable"))
        for rows in np.array_split(np.arange(len(sample)), np.clip(len(sample) // STRETCH_ROWS, 1, STRETCHES)):
            yield sample.take(rows)
    for split in ("valid", "test"):
        if split in window.files:
            yield spread_sample(window.files[split], columns)


def _counted(rows: int, counts: np.ndarray) -> Period:
    present, commonest = int(counts.sum()), int(counts.max(initial=0))
    return Period(rows, present / max(rows, 1), (present - commonest) / max(rows, 1))


def number_period(values: np.ndarray) -> Period:
    known = values[np.isfinite(values)]
    period, sizes = _counted(len(values), np.unique(known, return_counts=True)[1]), np.abs(known[known != 0])
    if len(sizes) < MIN_ROWS:
        return period
    low, middle, high = np.quantile(sizes, [0.25, 0.5, 0.75]).tolist()
    return period._replace(size=middle, spread=high - low)


def _field_period(strings: pa.Array, is_category: bool) -> Period:
    values, counts = strings.filter(pc.not_equal(strings, "")).value_counts().flatten()
    period = _counted(len(strings), counts.to_numpy())
    if not is_category or len(values) > MAX_VOCABULARY:
        return period
    ids = values.take(np.argsort(-counts.to_numpy(), kind="stable")).cast(pa.large_binary()).to_pylist()
    return period._replace(vocabulary=[zlib.crc32(each.strip().lower()) for each in ids])


def _period(inputs: Inputs, name: str, table: pa.Table) -> Period:
    if length := inputs.vector_kind.lengths.get(name):
        vectors = as_vectors(table[name], name, length)
        sizes = number_period(np.linalg.norm(vectors, axis=1))
        return sizes._replace(varied=number_period(vectors @ np.linspace(1, 2, length)).varied)
    if kind := next((kind for kind in inputs.number_kinds if name in kind.columns), None):
        period = number_period(kind.values(table, name))
        return period if kind.keeps_scale else period._replace(size=None, spread=None)
    if name not in inputs.fields:  # the history's time
        return _field_period(as_strings(table[name], name), False)
    return _field_period(inputs.strings(table[name], inputs.fields.index(name)), name in inputs.category)


def profile_of(data: Data, window: Window, inputs: Inputs) -> Profile:
    profile: Profile = {name: [] for name in inputs.columns}
    for table in period_samples(data, window, inputs.columns):
        if len(table) >= MIN_ROWS:
            for name, periods in profile.items():
                periods.append(_period(inputs, name, table))
    return profile
