"""One canonical form for each kind of column, whatever type it arrives in.

IDs and texts become strings, so that 7, 7.0 and "7" are one ID; numbers and times become float64, NaN when missing.
Errors name the column and the cause but never a value, which may be private.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.tables.limits import MAX_LIST_ITEMS, MAX_VALUE_BYTES
from embedforest.tables.names import match_columns
from embedforest.tables.spellings import parse_list, parse_numbers, parse_times, plain_id

ITEM_SEPARATOR = "\x1f"
LARGEST_EXACT_FLOAT = 2**53
EPOCH_SECONDS = (1e8, 1e11)  # 1973 to 5138: smaller numbers are no times, and larger ones count finer units
TICKS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}

_SMALL_STRINGS, _LARGE_STRING = (pa.string(), pa.string_view()), pa.large_string()

Column: TypeAlias = pa.Array | pa.ChunkedArray


def as_table(frame: Any, wanted: Sequence[str]) -> pa.Table:
    """An Arrow, pandas or Polars table, or a dict of columns, as an Arrow table. Other columns are never converted."""
    if isinstance(frame, pa.Table | pa.RecordBatch):
        matches = match_columns(frame.column_names, wanted, "The input")
        if all(name == found for name, found in matches.items()):
            return frame
        return frame.select(list(matches.values())).rename_columns(list(matches))
    if not isinstance(frame, Mapping) and not hasattr(frame, "columns"):
        raise InputError(f"Expected an Arrow, pandas or Polars table, not a {type(frame).__name__}.")
    labels = list(frame if isinstance(frame, Mapping) else frame.columns)
    matches = match_columns([str(label) for label in labels], wanted, "The input")
    by_name = {str(label): label for label in labels}
    matches = matches or {name: name for name in list(by_name)[:1]}
    arrays = {name: as_array(frame[by_name[found]], name) for name, found in matches.items()}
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
    return kind == _LARGE_STRING or kind in _SMALL_STRINGS


def is_time(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def decoded(column: Column) -> pa.Array:
    """One chunk of plain values, without dictionary or extension wrappers."""
    if pa.types.is_dictionary(column.type):
        kind = column.type.value_type
        if is_string(kind):
            column = column.cast(pa.dictionary(pa.int64(), pa.large_string()))
        column = column.cast(column.type.value_type)
    if column.type in _SMALL_STRINGS:
        column = column.cast(pa.large_string())
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def as_strings(column: Column, name: str, *, lists: bool = False) -> pa.Array:
    """A text or ID column as large strings, with "" for a missing value and a list's items joined."""
    array = decoded(column)
    if lists and is_string(array.type) and pc.any(pc.match_substring(array, "[")).as_py():
        distinct = utf8(_within_limit(array.fill_null(""), name), name).dictionary_encode()
        items = [parse_list(text) for text in distinct.dictionary.to_pylist()]
        return as_strings(pa.array(items, pa.large_list(pa.large_string())), name, lists=True).take(distinct.indices)
    return _within_limit(_joined(array, name) if lists and is_list(array.type) else _strings(array, name), name)


def as_names(column: Column, name: str) -> pa.Array:
    """`as_strings` for a column of few values that are shown and compared as text, each in its plain spelling."""
    distinct = as_strings(column, name).dictionary_encode()
    names = [plain_id(text) for text in utf8(distinct.dictionary, name).to_pylist()]
    return pa.array(names, _LARGE_STRING).take(distinct.indices)


def _within_limit(strings: pa.Array, name: str) -> pa.Array:
    if strings.get_total_buffer_size() > MAX_VALUE_BYTES:
        offsets = np.frombuffer(strings.buffers()[1], np.int64, len(strings) + 1, strings.offset * 8)
        require_short(int(np.diff(offsets).max(initial=0)), name)
    return strings


def require_short(size: int, name: str) -> None:
    if size > MAX_VALUE_BYTES:
        raise InputError(
            f"Column {name!r} has a value of {size:,} bytes; the limit is {MAX_VALUE_BYTES:,}. Shorten it."
        )


def utf8(strings: pa.Array, name: str) -> pa.Array:
    """Parquet readers trust a column that calls itself text, but Python won't."""
    try:
        strings.validate(full=True)
    except pa.ArrowInvalid:
        raise InputError(f"Column {name!r} is not UTF-8 text. Convert it to UTF-8.") from None
    return strings


def _joined(array: pa.Array, name: str) -> pa.Array:
    array = array.cast(pa.large_list(array.type.value_type))
    if (longest := pc.max(pc.list_value_length(array)).as_py() or 0) > MAX_LIST_ITEMS:
        raise InputError(f"Column {name!r} has a list of {longest:,} IDs; the limit is {MAX_LIST_ITEMS:,}. Shorten it.")
    offsets = array.offsets.to_numpy()
    values = _strings(decoded(array.values[offsets[0] : offsets[-1]]), name)
    items = pa.LargeListArray.from_arrays(offsets - offsets[0], values)
    return pc.if_else(array.is_valid(), pc.binary_join(items, pa.scalar(ITEM_SEPARATOR, pa.large_string())), "")


def _strings(array: pa.Array, name: str) -> pa.Array:
    kind = array.type
    if pa.types.is_nested(kind):
        raise InputError(f"Column {name!r} holds {kind}, where single texts or IDs were expected. Flatten it first.")
    if pa.types.is_floating(kind):
        return _float_ids(array, name)
    try:
        strings = array if kind == _LARGE_STRING else array.cast(_LARGE_STRING)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise InputError(f"Column {name!r} holds {kind} that is not UTF-8 text. Convert it to text first.") from None
    if pa.types.is_decimal(kind) and kind.scale > 0:
        strings = pc.replace_substring_regex(strings, r"\.?0+$", "")
    return strings.fill_null("") if strings.null_count else strings


def _float_ids(array: pa.Array, name: str) -> pa.Array:
    values = array.cast(pa.float64()).to_numpy(zero_copy_only=False)
    if (np.abs(values) > LARGEST_EXACT_FLOAT).any():
        raise InputError(
            f"Column {name!r} holds IDs above 2^53 as floats, which have lost their last digits. "
            "Store them as integers or text."
        )
    whole = values == np.floor(values)
    integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.large_string())
    return pc.if_else(np.isnan(values), "", pc.if_else(whole, integers, array.cast(pa.large_string())))


def as_numbers(column: Column, name: str) -> np.ndarray:
    """A numeric column as float64; a date or time counts as seconds since 1970."""
    array = decoded(column)
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(array.type):
        return as_numbers(array.cast(pa.int64()), name) / TICKS_A_SECOND[array.type.unit]
    if is_string(array.type):
        array = parse_numbers(array, name)
    try:
        return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise InputError(
            f"Column {name!r} should hold numbers, but has {column.type} values. "
            "Convert them, or list the column as a category or text."
        ) from None


def as_seconds(column: Column, name: str, time_format: str | None = None, *, epoch: bool = False) -> np.ndarray:
    """A time column as seconds since 1970; a time without a zone is UTC.

    Plain numbers stay as they are, unless `epoch` asks for real times. Their size then gives their unit.
    """
    array = decoded(column)
    if time_format == "%s":
        time_format, epoch = None, False
    if time_format is not None and (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        array = as_strings(array, name)
    if is_string(array.type):
        array = parse_times(array, name, time_format)
    values = as_numbers(array, name)
    if not epoch or is_time(array.type) or not len(sizes := np.abs(values[np.isfinite(values) & (values != 0)])):
        return values
    if (size := np.median(sizes)) < EPOCH_SECONDS[0]:
        raise InputError(
            f"Column {name!r} should hold times, but has numbers too small to count seconds since 1970, such as a "
            "spreadsheet's day numbers. Write times in ISO 8601, or train with a data.time_format: '%Y%m%d' for "
            "20240131, or '%s' for seconds from any start."
        )
    return values / next((ticks for ticks in TICKS_A_SECOND.values() if size < EPOCH_SECONDS[1] * ticks), 1e9)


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
