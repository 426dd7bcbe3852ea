"""Request bodies to response bodies, one function a media type."""

import json
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.serving.model import Model
from embedforest.tables.columns import as_table, is_list
from embedforest.tables.names import require_columns

JSON, ARROW = "application/json", "application/vnd.apache.arrow.stream"
MAX_VALUES = 20_000_000  # rows x columns in a request; Arrow can describe far more rows than it has bytes
MAX_EXPANDED_BYTES = 1 << 29
FEW_ROWS = 4  # up to so many rows, `predict_one` for each beats building Arrow columns
ROW_KEYS = ("rows", "dataframe_records", "dataframe_split", "instances", "inputs")


class Answer(NamedTuple):
    content: bytes
    media_type: str
    rows: int


def _check_size(model: Model, rows: int) -> None:
    if rows * max(len(model.columns), model.target.n_outputs, 20) > MAX_VALUES:
        raise InputError(f"{rows:,} rows are too many for one request. Send them in several.")


def _records(key: str, value: Any) -> list[dict[str, Any]]:
    """Any of the accepted layouts as a list of rows."""
    try:
        if key == "dataframe_split":
            return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
        if isinstance(value, dict):
            if not all(isinstance(column, list) for column in value.values()):
                return [value]
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
        if isinstance(value, list) and all(isinstance(row, dict) for row in value):
            return value
    except (KeyError, TypeError, ValueError):
        pass
    layout = '{"columns": [...], "data": [[...], ...]}' if key == "dataframe_split" else "a list of objects"
    raise InputError(f"{key!r} should be {layout}, with one value a column in every row.")


def answer_json(model: Model, body: bytes) -> Answer:
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not JSON: {error}") from None
    keys = [key for key in ROW_KEYS if key in request] if isinstance(request, dict) else []
    if len(keys) != 1 or not isinstance(shared := request.get("shared", {}), dict):
        raise InputError(f"The body should be an object with one of {', '.join(ROW_KEYS)}, and optionally shared.")
    rows = _records(keys[0], request[keys[0]])
    _check_size(model, len(rows))
    if len(rows) * len(str(shared)) > MAX_EXPANDED_BYTES:
        raise InputError("The shared values are too large for so many rows. Send fewer rows.")
    if len(rows) <= FEW_ROWS:
        predictions = [model.predict_one(row | shared) for row in rows]
    else:
        own = [name for name in model.columns if name not in shared]
        try:
            columns = {name: [row[name] for row in rows] for name in own} or {"": [None] * len(rows)}
        except KeyError as missing:
            number = next(number for number, row in enumerate(rows) if missing.args[0] not in row)
            require_columns(list(map(str, rows[number])), own, f"Row {number}")
            raise
        predictions = model.predict(columns, shared=shared).tolist()
    content = {"predictions": predictions} | ({"classes": model.classes} if model.target.n_outputs > 1 else {})
    return Answer(json.dumps(content, default=list).encode(), JSON, len(rows))


def _is_compressed(message: pa.ipc.Message) -> bool:
    """pyarrow inflates buffers without a limit and can't say beforehand that it will, so read the flatbuffer."""
    flat = message.metadata.to_pybytes()

    def child(table: int, field: int) -> int:
        layout = table - struct.unpack_from("<i", flat, table)[0]
        size, *_ = struct.unpack_from("<H", flat, layout)
        place = struct.unpack_from("<H", flat, layout + 4 + 2 * field)[0] if 4 + 2 * field < size else 0
        return place and table + place + struct.unpack_from("<I", flat, table + place)[0]

    # Field numbers from Arrow's Message.fbs: Message.header, DictionaryBatch.data and RecordBatch.compression.
    header = child(struct.unpack_from("<I", flat)[0], 2)
    return message.type != "schema" and bool(child(child(header, 1) if message.type == "dictionary" else header, 3))


def _expanded_bytes(array: pa.Array) -> int:
    """A bound on an array's size once values that it stores once and repeats are written out."""
    if pa.types.is_dictionary(array.type):
        values = array.dictionary
        longest = pc.max(pc.binary_length(values)).as_py() if values.type in (pa.string(), pa.large_string()) else None
        return len(array) * (longest or (8 if pa.types.is_primitive(values.type) else _expanded_bytes(values)))
    if array.type in (pa.string_view(), pa.binary_view()) and len(array):
        return int(np.frombuffer(array.buffers()[1], "<i4", 4 * len(array))[::4].sum(dtype=np.int64))
    if isinstance(array, pa.ExtensionArray):
        return _expanded_bytes(array.storage)
    return _expanded_bytes(array.values) if is_list(array.type) else 8 * len(array) + array.get_total_buffer_size()


def answer_arrow(model: Model, body: bytes) -> Answer:
    try:
        if any(map(_is_compressed, pa.ipc.MessageReader.open_stream(body))):
            raise InputError("The Arrow stream is compressed. Send it uncompressed, so that its size is known.")
        table = pa.ipc.open_stream(body).read_all()
        _check_size(model, table.num_rows)
        table.validate(full=True)
    except (pa.ArrowException, OSError, UnicodeDecodeError, struct.error) as error:
        raise InputError(f"The body is not a valid Arrow stream: {error}") from None
    table = as_table(table, model.columns)
    if sum(_expanded_bytes(chunk) for name in model.columns for chunk in table[name].chunks) > MAX_EXPANDED_BYTES:
        raise InputError("The body's repeated values are too large for one request. Send fewer rows.")
    scored, sink = pa.table(model.predict_columns(table)), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, scored.schema) as writer:
        writer.write_table(scored)
    return Answer(sink.getvalue().to_pybytes(), ARROW, table.num_rows)


ANSWERS: dict[str, Callable[[Model, bytes], Answer]] = {JSON: answer_json, ARROW: answer_arrow}
