"""Telling copies of a row, as oversampling or a second delivery leaves them, from rows that are alike by nature.

A row's *pattern* is a hash of everything about it but its label and weight. If a log's repeated patterns are copies,
each pattern is kept in one split and one fold: otherwise a model is tested on rows that it has memorised. If they are
alike by nature, such as many impressions of one ad, they must be spread, or nothing could be learned about the ad.
The choice is made once for the whole log. Made for each pattern by its labels, it would bias the labels of a split.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.datasets.parts import packed_rows
from embedforest.features.folds import uniform
from embedforest.features.inference.kinds import FEW_PATTERNS
from embedforest.features.rows import Inputs, hash_values, string_hashes, vector_hashes
from embedforest.features.text import mix
from embedforest.tables.columns import decoded

SAMPLE_ROWS = 200_000  # about so many rows are sampled, each with all the others of its pattern
BY_CHANCE = 0.8  # a log is alike by nature if it keeps this share of its repeats when each column is shuffled
DISAGREEMENT = 0.5  # or if its repeats differ in label at least so often, relative to unrelated rows
COMMON_ROWS, COMMON_SHARE = 100, 0.02  # a pattern above both is never a copy: it is a default, such as an empty row


def number_bits(numbers: np.ndarray) -> np.ndarray:
    """Equal for equal float32 values, the two zeros and every NaN included."""
    return np.where(np.isnan(numbers), np.nan, numbers + 0.0).astype(np.float32).view(np.uint32).astype(np.uint64)


def label_hashes(rows: pa.Table) -> np.ndarray:
    labels = decoded(rows["label"])
    return number_bits(labels.to_numpy()) if pa.types.is_floating(labels.type) else string_hashes(labels)


def column_hashes(inputs: Inputs, rows: pa.Table) -> list[np.ndarray]:
    """For canonical rows, a hash of the values in each field, each number and each vector."""
    packed = packed_rows(rows, len(inputs.fields))
    fields = hash_values(packed, len(inputs.text), inputs.n_bags)
    vectors = map(vector_hashes, inputs.vector_kind.split(packed.vectors))
    return [
        *np.ascontiguousarray(fields.T),
        *number_bits(np.ascontiguousarray(packed.numbers.T[: inputs.n_own_numbers])),
        *vectors,
    ]


def _joined(columns: list[np.ndarray], seed: int) -> np.ndarray:
    hashes = np.full(len(columns[0]), seed, np.uint64)
    for column in columns:
        hashes = mix(hashes + column, np.uint64(0))
    return hashes


def _pattern_columns(inputs: Inputs, rows: pa.Table) -> list[np.ndarray]:
    groups = rows["group"].to_numpy()
    named_groups = np.where(groups == rows["row"].to_numpy(), np.uint64(0), groups)
    return [*column_hashes(inputs, rows), named_groups, (rows["time"].to_numpy() + 0.0).view(np.uint64)]


def patterns_of(inputs: Inputs, rows: pa.Table, seed: int) -> np.ndarray:
    return _joined(_pattern_columns(inputs, rows), seed)


def sample_patterns(rows: pa.Table, rate: float) -> pa.Table:
    """How many `rows` each sampled pattern has with each label. The patterns are in the column `group`."""
    rows = rows.select(["pattern", "label"]).filter(uniform(rows["pattern"].to_numpy(), 6) < rate)
    return _summed(pa.table({"group": rows["pattern"], "label": label_hashes(rows), "rows": np.ones(len(rows), int)}))


def _summed(sample: pa.Table) -> pa.Table:
    sums = sample.group_by(["group", "label"], use_threads=False).aggregate([("rows", "sum")])
    return sums.rename_columns({"rows_sum": "rows"})


def _is_common(counts: np.ndarray, n_rows: float) -> np.ndarray:
    return counts >= max(COMMON_ROWS, COMMON_SHARE * n_rows)


def _labels_disagree(pattern: np.ndarray, label: np.ndarray, rows: np.ndarray) -> bool:
    """Copies share their label. Rows that are only alike draw theirs apart. Entries are repeated patterns' labels."""
    sizes = np.bincount(pattern, rows)
    repeats = np.maximum(sizes - 1, 0)
    differing = (repeats - np.bincount(pattern, rows * (rows - 1)) / np.maximum(sizes, 1)).sum()
    shares = np.bincount(np.unique(label, return_inverse=True)[1], rows) / rows.sum()
    return bool(differing > 2 and differing > DISAGREEMENT * (1 - shares @ shares) * repeats.sum())


def _repeats(hashes: np.ndarray) -> int:
    return len(hashes) - pc.count_distinct(hashes).as_py()


def _repeat_by_chance(inputs: Inputs, rows: pa.Table) -> bool:
    columns, rng = _pattern_columns(inputs, rows), np.random.default_rng(0)
    ids = range(inputs.n_bags, len(inputs.fields))
    # Shuffling a text or a measurement moves its copies along with it, so that shows nothing.
    if any(_repeats(each) < (1 - FEW_PATTERNS) * len(rows) for k, each in enumerate(columns) if k not in ids):
        return False
    shuffled = _repeats(_joined([rng.permutation(column) for column in columns], 0))
    return shuffled > 0 and shuffled >= BY_CHANCE * _repeats(_joined(columns, 0))


def has_copies(inputs: Inputs, sample: pa.Table, n_rows: int, shard: pa.Table) -> bool:
    """`sample` joins the `sample_patterns` of a log of `n_rows`, and `shard` holds some of its rows."""
    sample = _summed(sample)
    pattern, rows = np.unique(sample["group"].to_numpy(), return_inverse=True)[1], sample["rows"].to_numpy()
    sizes = np.bincount(pattern, rows)
    uncommon = sizes[~_is_common(sizes, n_rows)]
    repeated = ((sizes > 1) & ~_is_common(sizes, n_rows))[pattern]
    if not repeated.any() or len(uncommon) < max(FEW_PATTERNS * uncommon.sum(), min(100, uncommon.sum() / 2)):
        return False
    if _labels_disagree(pattern[repeated], sample["label"].to_numpy()[repeated], rows[repeated]):
        return False
    return not _repeat_by_chance(inputs, shard)


def tie_copies(shard: pa.Table) -> pa.Table:
    """Give each row its pattern as its `row` hash, which chooses its fold, and as its `group` unless it has one."""
    patterns, rows, groups = (shard[name].to_numpy() for name in ("pattern", "row", "group"))
    _, inverse, counts = np.unique(patterns, return_inverse=True, return_counts=True)
    tied = np.where(_is_common(counts, len(shard))[inverse], rows, patterns)
    shard = shard.drop_columns(["row", "group"]).append_column("row", [tied])
    return shard.append_column("group", [np.where(groups == rows, tied, groups)])


def count_copies(shard: pa.Table) -> int:
    """How many tied rows equal an earlier one, in their label too."""
    return _repeats(mix(np.ascontiguousarray(shard["row"].to_numpy()), label_hashes(shard)))


def copied_from_earlier_split(shard: pa.Table) -> np.ndarray:
    """Which tied rows of the validation or test files have a copy in the files that they are held out from."""
    inverse, splits = np.unique(shard["row"].to_numpy(), return_inverse=True)[1], shard["split"].to_numpy()
    earliest = np.full(len(shard), splits.max(initial=0))
    np.minimum.at(earliest, inverse, splits)
    return splits > earliest[inverse]
