"""The rules by which a model reads its columns, chosen once from the files' types and a sample."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.features.inference.kinds import holds_lists, needs_remainder, tells_case_apart
from embedforest.features.rows import Inputs
from embedforest.runtime.progress import say
from embedforest.spec import Pipeline
from embedforest.tables import columns
from embedforest.tables.ids import id_type_of
from embedforest.tables.listing import partition_values
from embedforest.tables.names import match_columns
from embedforest.tables.sampling import spread_sample
from embedforest.tables.sources import SourceFile, naming
from embedforest.tables.times import calendar_format, epoch_seconds, usual_unit

TYPED_IDS = 1_000  # a column's ID type is that of its first so many different values


def _stored_types(names: Sequence[str], files: Sequence[SourceFile]) -> dict[str, set[pa.DataType | None]]:
    """Each column's types in the files. None stands for a text file's, or a folder name's, which have no types."""
    types: dict[str, set[pa.DataType | None]] = {name: set() for name in names}
    for file in {id(file.schema): file for file in files if file.rows}.values():
        for name, found in match_columns(file.schema.names, names, file.url).items():
            kind = file.schema.field(found).type
            untyped = (file.text or found in partition_values(file.url)) and not columns.is_list(kind)
            types[name].add(None if untyped else kind)
    return types


def _is_text(kind: pa.DataType | None) -> bool:
    while kind is not None and (pa.types.is_dictionary(kind) or columns.is_list(kind)):
        kind = kind.value_type
    return kind is not None and columns.is_string(kind)


def _id_type(column: pa.Array, name: str, stored_as_text: bool) -> str | None:
    items = pc.split_pattern(columns.as_strings(column, name, lists=True), columns.ITEM_SEPARATOR).flatten()
    return id_type_of(columns.utf8(items.unique()[:TYPED_IDS], name).to_pylist(), stored_as_text)


def _epoch_unit(column: pa.Array, name: str, time_format: str | None) -> str | None:
    """The unit of a timestamp column's numbers, if some are too near 1970 or too late for their size to show it."""
    values, plain = columns.time_values(column, name, time_format)
    numbers = values[plain & np.isfinite(values)]
    if digits := calendar_format(numbers):
        raise InputError(f"Column {name!r} holds dates written as digits. Set data.time_format: '{digits}'.")
    if (unit := usual_unit(numbers)) is None:
        return None
    try:
        return None if (epoch_seconds(numbers, name) == epoch_seconds(numbers, name, unit)).all() else unit
    except InputError:
        return unit


def choose_inputs(pipeline: Pipeline, training: Sequence[SourceFile], every_file: Sequence[SourceFile]) -> Inputs:
    data, features = pipeline.data, pipeline.features
    ids = list(dict.fromkeys([*features.category, *filter(None, (data.segment, data.group))]))
    types = _stored_types(ids + features.numeric + features.timestamp, every_file)
    doubles = [name for name in features.numeric if types[name] != {pa.float32()}]
    sampled = list(dict.fromkeys(ids + doubles + features.timestamp))
    sample = spread_sample(training, sampled, typed=False) if sampled else pa.table({})
    column = {name: columns.decoded(sample[name]) for name in sampled}
    with naming(training[0].url if len(training) == 1 else data.train):
        lists = {
            n for n in features.category if holds_lists(column[n]) or any(k and columns.is_list(k) for k in types[n])
        }
        id_types = {name: _id_type(column[name], name, all(map(_is_text, types[name]))) for name in ids}
        lettered = [name for name in features.category if not pa.types.is_primitive(column[name].type)]
        cased = [name for name in lettered if tells_case_apart(column[name], name)]
        units = {name: _epoch_unit(column[name], name, data.time_format) for name in features.timestamp}
        precise = [name for name in doubles if needs_remainder(columns.as_numbers(column[name], name))]
    if cased:
        say(f"IDs that differ only in letter case are kept apart in {', '.join(cased)}.")
    header = data.header or next((file.text.schema.names for file in training if file.text and file.headerless), [])
    return Inputs(
        text=features.text,
        lists=[name for name in features.category if name in lists],
        category=[name for name in features.category if name not in lists],
        numeric=features.numeric,
        timestamp=features.timestamp,
        caseless=[name for name in features.category if name not in cased],
        time_format=data.time_format,
        headers=[header, [name for name in header if name != data.label]] if header else [],
        id_types={name: id_type for name, id_type in id_types.items() if id_type},
        epoch_units={name: unit for name, unit in units.items() if unit},
        precise=precise,
    )
