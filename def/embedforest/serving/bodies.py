"""Request bodies to response bodies, with one function for each media type."""

import json
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.history.staleness import collecting
from embedforest.model.model import Model
from embedforest.tables.columns import as_table, is_list
from embedforest.tables.names import match_columns, plain_name

JSON, ARROW = "application/json", "application/vnd.apache.arrow.stream"
MAX_VALUES = 20_000_000  # rows x columns in a request; Arrow can describe far more rows than it has bytes
MAX_EXPANDED_BYTES = 1 << 29
MAX_EXPLAINED_VALUES = 1_000_000  # rows x columns x outputs
FEW_ROWS = 4  # up to this many rows, `predict_one` for each beats building Arrow columns
ROW_KEYS = ("rows", "dataframe_records", "dataframe_split", "instances", "inputs")


class Answer(NamedTuple):
    content: bytes
    media_type: str
    rows: int
    is_stale: bool = False  # whether the model's history was


def _check_size(model: Model, rows: int) -> None:
    if rows * max(len(model.columns), model.target.n_outputs, 20) > MAX_VALUES:
        raise InputError(f"{rows:,} rows are too many for one request. Send them in several.")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python would silently keep only the last of two values with one name."""
    found = dict(pairs)
    if len(found) < len(pairs):
        ((name, times),) = Counter(name for name, _ in pairs).most_common(1)
        raise InputError(f"The body has {name[:100]!r} {times} times in one row or object. Send it once.")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _parsed(body: bytes) -> Any:
    try:
        return _DECODER.decode(body.decode(json.detect_encoding(body)))
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"The body is not JSON: byte {error.start:,} is not UTF-8. Encode it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"The body is not JSON: {error}") from None
    except RecursionError:
        raise InputError("The body is not JSON that can be read: it is nested too deeply.") from None
    except ValueError:
        raise InputError("The body has an integer with too many digits to read. Send a long ID as text.") from None


def _all_are(kind: type, values: Any) -> bool:
    return all(isinstance(value, kind) for value in values)


def _records(key: str, value: Any) -> list[dict[str, Any]]:
    """Any of the accepted layouts as a list of rows."""
    try:
        if key == "dataframe_split":
            if _all_are(list, [value["columns"], value["data"], *value["data"]]):
                names = list(map(str, value["columns"]))
                return [_object(list(zip(names, row, strict=True))) for row in value["data"]]
        elif isinstance(value, dict):
            if not _all_are(list, value.values()):
                return [value]
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
        elif isinstance(value, list) and _all_are(dict, value):
            return value
    except InputError:
        raise
    except (KeyError, TypeError, ValueError):
        pass
    layout = '{"columns": [...], "data": [[...], ...]}' if key == "dataframe_split" else "a list of objects"
    raise InputError(f"{key!r} should be {layout}, with one value for each column in every row.")


def _shared_values(given: dict[str, Any], columns: Sequence[str]) -> dict[str, Any]:
    """Under the model's names."""
    if not given:
        return {}
    others = {plain_name(name) for name in given.keys() - set(columns)}
    wanted = [name for name in columns if name in given or (others and plain_name(name) in others)]
    return {name: given[found] for name, found in match_columns(list(given), wanted, "'shared'").items()}


def named_rows(rows: list[dict[str, Any]], columns: Sequence[str]) -> list[dict[str, Any]]:
    """The rows with the model's names for their columns. Each row may spell them in its own way."""
    wanted, matches, named = set(columns), dict[tuple[str, ...], dict[str, str]](), []
    for number, row in enumerate(rows):
        if not row.keys() >= wanted:
            if (names := tuple(row)) not in matches:
                matches[names] = match_columns(names, columns, f"Row {number}")
            row = {name: row[found] for name, found in matches[names].items()}
        named.append(row)
    return named


def _wants_explanation(request: dict[str, Any]) -> bool:
    """MLflow's clients send their options in `params`."""
    params = request.get("params")
    explain = request.get("explain", params.get("explain") if isinstance(params, dict) else None)
    if explain is not None and not isinstance(explain, bool):
        raise InputError("'explain' should be true or false.")
    return bool(explain)


def _explanation(model: Model, rows: list[dict[str, Any]]) -> dict[str, Any]:
    if len(rows) * len(model.columns) * model.target.n_outputs > MAX_EXPLAINED_VALUES:
        raise InputError(f"{len(rows):,} rows are too many to explain in one request. Send them in several.")
    explained = model.explain({name: [row[name] for row in rows] for name in model.columns})
    arrays = {name: getattr(explained, name).tolist() for name in ("contributions", "base", "scores")}
    return {"columns": explained.columns} | arrays


def request_rows(model: Model, request: Any, columns: Sequence[str]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A request's rows, and its shared values of these columns."""
    keys = [key for key in ROW_KEYS if key in request] if isinstance(request, dict) else []
    if len(keys) != 1:
        raise InputError(f"The body should be an object with exactly one of {', '.join(ROW_KEYS)}.")
    if not isinstance(shared := request.get("shared"), dict | None):
        raise InputError("'shared' should be an object with one value for each column.")
    rows = _records(keys[0], request[keys[0]])
    _check_size(model, len(rows))
    shared = _shared_values(shared or {}, columns)
    if len(rows) * len(str(shared)) > MAX_EXPANDED_BYTES:
        raise InputError("The shared values are too large for so many rows. Send fewer rows.")
    return rows, shared


def _scored(model: Model, request: Any) -> dict[str, Any]:
    rows, shared = request_rows(model, request, model.columns)
    own = [name for name in model.columns if name not in shared]
    rows, content = named_rows(rows, own), dict[str, Any]()
    if _wants_explanation(request):
        content["explanation"] = _explanation(model, [row | shared for row in rows])
    if len(rows) <= FEW_ROWS:
        predictions = [model.predict_one(row | shared) for row in rows]
    else:
        table = {name: [row[name] for row in rows] for name in own} or {"": [None] * len(rows)}
        predictions = model.predict(table, shared=shared).tolist()
    if model.target.n_outputs > 1:
        content["classes"] = model.classes
    return {"predictions": predictions} | content


def from_json(read: Callable[[Model, Any], dict[str, Any]], model: Model, body: bytes) -> dict[str, Any]:
    try:
        return read(model, _parsed(body))
    except RecursionError:
        raise InputError("A value is nested too deeply. Send single values, or flat lists of IDs.") from None


def answer_json(model: Model, body: bytes) -> Answer:
    with collecting() as stale:
        content = from_json(_scored, model, body)
    if stale:
        content["warnings"] = sorted(stale)
    return Answer(json.dumps(content, default=list).encode(), JSON, len(content["predictions"]), bool(stale))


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


def arrow_table(model: Model, body: bytes, columns_among: Callable[[list[str]], list[str]]) -> pa.Table:
    """`columns_among` chooses the columns that will be read, given those that the stream has."""
    try:
        if any(map(_is_compressed, pa.ipc.MessageReader.open_stream(body))):
            raise InputError("The Arrow stream is compressed. Send it uncompressed, so that its size is known.")
        table = pa.ipc.open_stream(body).read_all()
        _check_size(model, table.num_rows)
        table.validate(full=True)
    except (pa.ArrowException, OSError, UnicodeDecodeError, struct.error) as error:
        raise InputError(f"The body is not a valid Arrow stream: {error}") from None
    table = as_table(table, columns := columns_among(table.column_names))
    if sum(_expanded_bytes(chunk) for name in columns for chunk in table[name].chunks) > MAX_EXPANDED_BYTES:
        raise InputError("The body's repeated values are too large for one request. Send fewer rows.")
    return table


def answer_arrow(model: Model, body: bytes) -> Answer:
    table = arrow_table(model, body, lambda _: model.columns)
    with collecting() as stale:
        scored, sink = pa.table(model.predict_columns(table)), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, scored.schema) as writer:
        writer.write_table(scored)
    return Answer(sink.getvalue().to_pybytes(), ARROW, table.num_rows, bool(stale))


ANSWERS: dict[str, Callable[[Model, bytes], Answer]] = {JSON: answer_json, ARROW: answer_arrow}
