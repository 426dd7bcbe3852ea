"""Vectors, whether they arrive as lists of numbers or as text in one cell."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.tables.columns import ITEM_SEPARATOR, Column, as_numbers, as_strings, decoded, is_list, is_string, utf8
from embedforest.tables.limits import MAX_VECTOR_LENGTH, MAX_VECTOR_VALUE
from embedforest.tables.spellings import tidied

_BRACKETS, _SEPARATORS = "[](){}", f",;|{ITEM_SEPARATOR}"
_PYTHON_WORDS = r"np\.float\d+\(|,\s*dtype=[\w.]+|^(array|tensor)\(|[)'\"]"
_DECIMAL_COMMA = r"\d,\d+(\s*[;|]\s*|\s+)[-+]?\d"


def _split(texts: pa.Array, name: str) -> pa.Array:
    """Each cell's items, as JSON, Python, NumPy, PostgreSQL or a plain `join` writes them."""
    texts = tidied(utf8(as_strings(texts, name), name))
    if pc.any(pc.match_substring_regex(texts, r"\.\.\.")).as_py():
        raise InputError(
            f"Column {name!r} has vectors that were shortened with '...' when they were written, as NumPy does. "
            "Save them as Parquet, or convert them with tolist() first."
        )
    if pc.any(pc.match_substring_regex(texts, _DECIMAL_COMMA)).as_py():
        raise InputError(f"Column {name!r} has vectors with decimal commas. Save them with decimal points.")
    texts = pc.replace_substring_regex(texts, _PYTHON_WORDS, "")
    for separator in _SEPARATORS:
        texts = pc.replace_substring(texts, separator, " ")
    texts = pc.utf8_trim(texts, f"{_BRACKETS} \t\r\n")
    return pc.ascii_split_whitespace(pc.if_else(pc.equal(texts, ""), None, texts))


def vector_lists(column: Column, name: str) -> tuple[pa.Array, np.ndarray]:
    """The column as lists, and each one's length. A missing vector has the length 0."""
    lists = decoded(column)
    if lists.null_count == len(lists):
        lists = pa.nulls(len(lists), pa.list_(pa.float32()))
    elif is_string(lists.type):
        lists = _split(lists, name)
    if not is_list(lists.type) or pa.types.is_nested(lists.type.value_type):
        raise InputError(f"Column {name!r} should hold vectors, each a flat list of numbers, but has {lists.type}.")
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    if (longest := lengths.max(initial=0)) > MAX_VECTOR_LENGTH:
        raise InputError(
            f"Column {name!r} has a vector of {longest:,} numbers; the limit is {MAX_VECTOR_LENGTH:,}. Shorten it."
        )
    return lists, lengths


def as_vectors(column: Column, name: str, length: int) -> np.ndarray:
    """Float32 (rows, length). A missing vector, which may be null, empty or all NaN, is a row of NaN."""
    lists, lengths = vector_lists(column, name)
    if len(wrong := lengths[(lengths != length) & (lengths != 0)]):
        raise InputError(
            f"Column {name!r} should hold vectors of {length:,} numbers, but has one of {wrong[0]:,} "
            f"({len(wrong):,} of {len(lengths):,} rows read). Use one encoder for all rows, or leave the vector out."
        )
    items = lists.flatten()
    numbers = items.to_numpy(zero_copy_only=False) if items.type == pa.float32() else as_numbers(items, name)
    given = numbers.reshape(-1, length)
    if not is_ordinary(given):
        gaps = np.isnan(given)
        if (gaps.any(axis=1) != gaps.all(axis=1)).any() or not is_ordinary(given[~gaps]):
            raise InputError(
                f"Column {name!r} has a vector with a number that is missing, infinite or beyond "
                f"±{MAX_VECTOR_VALUE:g}. Correct it, or leave the whole vector out."
            )
    if len(given) == len(lists):
        return given.astype(np.float32, copy=False)
    vectors = np.full((len(lists), length), np.nan, np.float32)
    vectors[lengths > 0] = given
    return vectors


def is_ordinary(numbers: np.ndarray) -> bool:
    """Whether none is NaN or so large that a dot product could overflow."""
    return bool(np.abs(numbers).max(initial=0) <= MAX_VECTOR_VALUE)
