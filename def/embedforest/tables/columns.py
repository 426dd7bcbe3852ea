"""One canonical form for each kind of column, whatever type it arrives in.

IDs and texts become strings, so that 7, 7.0 and "7" are one ID; numbers and times become float64, NaN when missing.
Errors name the column and the cause but never a value, which may be private.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from itertools import compress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.tables.ids import spell_id
from embedforest.tables.limits import MAX_LIST_ITEMS, MAX_VALUE_BYTES
from embedforest.tables.names import match_columns
from embedforest.tables.spellings import parse_list, parse_numbers, plain_id
from embedforest.tables.times import epoch_seconds, parse_times, seconds_of, timestamp_seconds

ITEM_SEPARATOR = "\x1f"
LARGEST_EXACT_FLOAT = 2**53
NUMBERS = "\0numbers"  # the column in which `as_table` may leave all the numeric ones, as a `matrix_column`
MATRIX_ROWS = 1_024  # up to this many rows, a numeric column costs more to fetch than to convert

_SMALL_STRINGS, _LARGE_STRING = (pa.string(), pa.string_view()), pa.large_string()

Column: TypeAlias = pa.Array | pa.ChunkedArray


def as_table(frame: Any, wanted: Sequence[str], numeric: Sequence[str] = ()) -> pa.Table:
    """An Arrow, pandas or Polars table, or a dict of columns, as an Arrow table. Other columns are never converted.

    `numeric` are those of the wanted columns that will be read only by `number_matrix`, in that order.
    """
    if isinstance(frame, pa.Table | pa.RecordBatch):
        matches = match_columns(frame.column_names, wanted, "The input")
        if all(name == found for name, found in matches.items()):
            return frame
        return frame.select(list(matches.values())).rename_columns(list(matches))
    if not isinstance(frame, Mapping) and not hasattr(frame, "columns"):
        raise InputError(f"Expected an Arrow, pandas or Polars table, not a {type(frame).__name__}.")
    is_pandas = hasattr(frame, "iloc")
    labels = frame.columns.tolist() if is_pandas else list(frame if isinstance(frame, Mapping) else frame.columns)
    places = {str(label): place for place, label in enumerate(labels)}
    matches = match_columns([str(label) for label in labels], wanted, "The input")
    matches, arrays = matches or {name: name for name in list(places)[:1]}, {}
    if is_pandas and len(numeric) > 4 and len(frame) <= MATRIX_ROWS:
        arrays[NUMBERS] = matrix_column(_pandas_numbers(frame, {name: places[matches.pop(name)] for name in numeric}))
    arrays |= {name: as_array(frame[labels[places[found]]], name) for name, found in matches.items()}
    if len({len(array) for array in arrays.values()}) > 1:
        raise InputError("The input's columns differ in length.")
    return pa.table(arrays)


def _pandas_numbers(frame: Any, places: Mapping[str, int]) -> np.ndarray:
    """The columns at these places as a float64 matrix. Those that NumPy holds as numbers are fetched together."""
    matrix, taken = np.empty((len(frame), len(places))), np.array(list(places.values()))
    plain = np.array([isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in frame.dtypes.values[taken]])
    matrix[:, plain] = frame.take(taken[plain], axis=1).to_numpy(np.float64)
    for column, name in zip(np.flatnonzero(~plain), np.array(list(places), object)[~plain], strict=True):
        matrix[:, column] = as_numbers(as_array(frame.iloc[:, places[name]], name), name)
    return matrix


def as_array(values: Any, name: str) -> Column:
    """A column from a Series or a sequence of Python values."""
    if hasattr(values, "to_arrow"):
        return values.to_arrow()
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes | Mapping):
        raise InputError(f"Column {name!r} should be a list of values. For a single row, use predict_one.")
    if isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype.kind == "f" and values.shape[1]:
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    failures = (pa.ArrowException, OverflowError, TypeError, ValueError)
    with suppress(*failures):
        array = pa.array(values, from_pandas=True)
        if getattr(values, "dtype", object) != np.dtype(object) or _kept_every_value(array, values):
            return array
    # Arrow has no type for a mix of numbers and text, or for integers beyond 64 bits, but text holds them all.
    try:
        if all(value is None or isinstance(value, date) for value in values):
            seconds = np.array([value and seconds_of(value) for value in values], float)
            return pa.array((seconds * 1e6).round(), from_pandas=True).cast(pa.int64(), False).cast(pa.timestamp("us"))
        return pa.array([_spelled(value) for value in values], from_pandas=True)
    except UnicodeError:
        raise InputError(
            f"Column {name!r} has a broken character: half of a UTF-16 pair, such as an emoji cut in two. Remove it."
        ) from None
    except failures:
        raise InputError(f"Column {name!r} mixes values that can't be read as one type.") from None


def _kept_every_value(array: Column, values: Any) -> bool:
    """Arrow takes a column's type from its first values, and forces the others into it: a time may lose its hour."""
    if is_list(array.type):
        if all(value is None or (type(value) is np.ndarray and value.dtype.kind == "f") for value in values):
            return True
        items = [item for value in values if hasattr(value, "__len__") for item in value]
        return _kept_every_value(pc.list_flatten(array), items)
    if is_string(array.type) or len(types := set(map(type, values)) - {type(None)}) <= 1 or types == {int, float}:
        return True
    return len(set(map(type, compress(values, array.is_valid().to_pylist())))) <= 1


def _spelled(value: Any) -> Any:
    """A Python value as the text that Arrow would make of it alone."""
    if isinstance(value, list | tuple | set | np.ndarray):
        return [_spelled(item) for item in value]
    if value is None or isinstance(value, str | bytes):
        return value
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    alone = pa.array([value], from_pandas=True)
    if pa.types.is_floating(alone.type) and abs(value) > LARGEST_EXACT_FLOAT:
        return repr(float(value))
    return _strings(alone, "")[0].as_py() or None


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


def as_ids(column: Column, name: str, id_type: str | None, *, lists: bool = False) -> pa.Array:
    """`as_strings`, with one spelling for each value of the column's ID type (see `ids.py`)."""
    strings = as_strings(column, name, lists=lists)
    if id_type is None:
        return strings
    return _respelled(strings, name, lambda text: spell_ids(text, id_type))


def spell_ids(text: str, id_type: str) -> str:
    """`spell_id` for one ID, or for each item of a joined list."""
    return ITEM_SEPARATOR.join(spell_id(item, id_type) for item in text.split(ITEM_SEPARATOR))


def as_names(column: Column, name: str, id_type: str | None = None) -> pa.Array:
    """`as_ids` for a column of few values that are shown and compared as text, each in its plain spelling."""
    return _respelled(as_ids(column, name, id_type), name, plain_id)


def _respelled(strings: pa.Array, name: str, spell: Callable[[str], str]) -> pa.Array:
    distinct = strings.dictionary_encode()
    return pa.array(map(spell, utf8(distinct.dictionary, name).to_pylist()), _LARGE_STRING).take(distinct.indices)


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
    if is_time(array.type):
        return timestamp_seconds(array)
    if is_string(array.type):
        array = parse_numbers(array, name)
    try:
        return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise InputError(
            f"Column {name!r} should hold numbers, but has {column.type} values. "
            "Convert them, or list the column as a category or text."
        ) from None


def number_matrix(columns: Any, names: Sequence[str], n_rows: int) -> np.ndarray:
    """`as_numbers` for each named column of a table or a mapping, as (columns, rows)."""
    if isinstance(columns, pa.Table) and len(names) > 4 and 0 < n_rows <= MATRIX_ROWS:
        if columns.schema.get_field_index(NUMBERS) >= 0:
            return column_matrix(columns[NUMBERS], np.float64).T
        with suppress(pa.ArrowTypeError):  # a column is not of a numeric type
            (batch,) = columns.select(names).combine_chunks().to_batches()
            return batch.append_column(NUMBERS, pa.nulls(n_rows, pa.float64())).to_tensor(True).to_numpy().T[:-1]
    matrix = np.empty((len(names), n_rows))
    for row, name in zip(matrix, names, strict=True):
        row[:] = as_numbers(columns[name], name)
    return matrix


def time_values(column: Column, name: str, time_format: str | None) -> tuple[np.ndarray, np.ndarray]:
    """A time column's seconds since 1970, and which values are plain numbers instead, still in their own unit."""
    array = decoded(column)
    counts_seconds, time_format = time_format == "%s", None if time_format == "%s" else time_format
    if time_format is not None and (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        array = as_strings(array, name)
    if is_string(array.type):
        values, plain = parse_times(utf8(array, name), name, time_format)
    else:
        values, plain = as_numbers(array, name), np.full(len(array), not is_time(array.type))
    return values, plain & (not counts_seconds)


def as_seconds(
    column: Column, name: str, time_format: str | None = None, *, epoch: bool = False, unit: str | None = None
) -> np.ndarray:
    """A time column as seconds since 1970; a time without a zone is UTC.

    Plain numbers stay as they are, unless `epoch` says that they count from 1970. `unit` is for `epoch_seconds`.
    """
    values, plain = time_values(column, name, time_format)
    if not epoch or not plain.any():
        return values
    return np.where(plain, epoch_seconds(np.where(plain, values, 0), name, unit), values)


def matrix_column(matrix: np.ndarray) -> pa.Array:
    """A matrix as one fixed-size binary value per row, which Parquet stores and reads without transposing."""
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
