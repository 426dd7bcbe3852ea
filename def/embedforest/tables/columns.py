"""One canonical form for each kind of column, whatever type it arrives in.

IDs and texts become strings, so that 7, 7.0 and "7" are one ID; numbers and times become float64, NaN when missing.
Errors name the column and the cause but never a value, which may be private.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError

ITEM_SEPARATOR = "\x1f"
LARGEST_EXACT_FLOAT = 2**53
TICKS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}

Column: TypeAlias = pa.Array | pa.ChunkedArray


def require_columns(present: Sequence[str], wanted: Iterable[str], where: str) -> None:
    counts = Counter(present)
    missing = [name for name in wanted if name not in counts]
    if missing:
        shown = ", ".join(present[:40]) + (", ..." if len(present) > 40 else "")
        raise InputError(f"{where} has no column {', '.join(map(repr, missing))}. Its columns are: {shown}.")
    for name in wanted:
        if counts[name] > 1:
            raise InputError(f"{where} has {counts[name]} columns named {name!r}. Rename all but one.")


def as_table(frame: Any, wanted: Sequence[str]) -> pa.Table:
    """An Arrow, pandas or Polars table, or a dict of columns, as an Arrow table. Other columns are never converted."""
    if isinstance(frame, pa.Table | pa.RecordBatch):
        require_columns(frame.column_names, wanted, "The input")
        return frame
    if not isinstance(frame, Mapping) and not hasattr(frame, "columns"):
        raise InputError(f"Expected an Arrow, pandas or Polars table, not a {type(frame).__name__}.")
    labels = list(frame if isinstance(frame, Mapping) else frame.columns)
    require_columns([str(label) for label in labels], wanted, "The input")
    by_name = {str(label): label for label in labels}
    arrays = {name: as_array(frame[by_name[name]], name) for name in wanted or list(by_name)[:1]}
    if len({len(array) for array in arrays.values()}) > 1:
        raise InputError("The input's columns differ in length.")
    return pa.table(arrays)


def as_array(values: Any, name: str) -> Column:
    """A column from a Series or a sequence of Python values."""
    if hasattr(values, "to_arrow"):
        return values.to_arrow()
    if isinstance(values, str | bytes | Mapping):
        raise InputError(f"Column {name!r} should be a list of values. For a single row, use predict_one.")
    try:
        return values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        pass
    # Arrow has no type for a mix of numbers and text, or for integers beyond 64 bits, but text holds them all.
    try:
        return pa.array([_spelled(value) for value in values], from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        raise InputError(f"Column {name!r} mixes values that can't be read as one type.") from None


def _spelled(value: Any) -> Any:
    if isinstance(value, list):
        return [_spelled(item) for item in value]
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating) and not np.isnan(value):
        return str(int(value)) if float(value).is_integer() else repr(float(value))
    return str(value) if isinstance(value, int | np.integer) else value


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_string(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_time(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def decoded(column: Column) -> pa.Array:
    """One chunk of plain values, without dictionary or extension wrappers."""
    if pa.types.is_dictionary(column.type):
        kind = column.type.value_type
        if is_string(kind):
            column = column.cast(pa.dictionary(pa.int64(), pa.large_string()))
        column = column.cast(column.type.value_type)
    if is_string(column.type):
        column = column.cast(pa.large_string())
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def as_strings(column: Column, name: str, *, lists: bool = False) -> pa.Array:
    """A text or ID column as large strings, with "" for a missing value and a list's items joined."""
    array = decoded(column)
    kind = array.type
    if lists and is_list(kind):
        array = array.cast(pa.large_list(kind.value_type))
        items = pa.LargeListArray.from_arrays(array.offsets, as_strings(array.values, name))
        joined = pc.binary_join(items, pa.scalar(ITEM_SEPARATOR, pa.large_string()))
        return pc.if_else(array.is_valid(), joined, "")
    if pa.types.is_nested(kind):
        raise InputError(f"Column {name!r} holds {kind}, where single texts or IDs were expected. Flatten it first.")
    if pa.types.is_floating(kind):
        return _float_ids(array.cast(pa.float64()), name)
    try:
        strings = array.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise InputError(f"Column {name!r} holds {kind} that is not UTF-8 text. Convert it to text first.") from None
    if pa.types.is_decimal(kind) and kind.scale > 0:
        strings = pc.replace_substring_regex(strings, r"\.?0+$", "")
    return strings.fill_null("")


def _float_ids(array: pa.Array, name: str) -> pa.Array:
    values = array.to_numpy(zero_copy_only=False)
    if (np.abs(values) > LARGEST_EXACT_FLOAT).any():
        raise InputError(
            f"Column {name!r} holds IDs above 2^53 as floats, which have lost their last digits. "
            "Store them as integers or text."
        )
    whole = values == np.floor(values)
    integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.large_string())
    return pc.if_else(np.isnan(values), "", pc.if_else(whole, integers, array.cast(pa.large_string())))


def _blank_as_null(strings: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim_whitespace(strings)
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)


def as_numbers(column: Column, name: str) -> np.ndarray:
    """A numeric column as float64; a date or time counts as seconds since 1970."""
    array = decoded(column)
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(array.type):
        return as_numbers(array.cast(pa.int64()), name) / TICKS_A_SECOND[array.type.unit]
    if is_string(array.type):
        array = _blank_as_null(array)
    try:
        return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise InputError(
            f"Column {name!r} should hold numbers, but has {column.type} values that are not. "
            "Correct them, or list the column as a category or text."
        ) from None


def as_seconds(column: Column, name: str) -> np.ndarray:
    """A time column as seconds since 1970. Text is ISO 8601; a time without a zone is UTC; numbers stay as they are."""
    array = decoded(column)
    if not is_string(array.type):
        return as_numbers(array, name)
    for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.float64()):
        try:
            return as_numbers(_blank_as_null(array).cast(kind), name)
        except pa.ArrowInvalid:
            continue
    raise InputError(
        f"Column {name!r} should hold times, but has text that is not ISO 8601 (such as 2024-01-31 18:30:00), "
        "or mixes times with and without a zone. Store it as a timestamp."
    )


def matrix_column(matrix: np.ndarray) -> pa.Array:
    """A matrix as one fixed-size binary value a row, which Parquet stores and reads without transposing."""
    width = matrix.shape[1] * matrix.itemsize
    return pa.Array.from_buffers(pa.binary(width), len(matrix), [None, pa.py_buffer(np.ascontiguousarray(matrix))])


def column_matrix(column: Column, dtype: type[np.generic]) -> np.ndarray:
    """The inverse of `matrix_column`, as a writable array."""
    array = decoded(column)
    width = array.type.byte_width // np.dtype(dtype).itemsize
    if len(array) == 0:
        return np.empty((0, width), dtype)
    flat = np.frombuffer(array.buffers()[1], dtype, len(array) * width, array.offset * array.type.byte_width)
    return np.require(flat.reshape(len(array), width), requirements="W")
