"""The rules by which a model reads its columns, chosen once from the files' types and a sample."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from embedforest.errors import InputError
from embedforest.features.kinds import KINDS
from embedforest.features.kinds.base import FieldKind, Listed
from embedforest.features.kinds.category import id_type
from embedforest.features.kinds.sequence import with_sequences
from embedforest.features.rows import Inputs
from embedforest.runtime.progress import say
from embedforest.spec import Pipeline
from embedforest.tables import columns
from embedforest.tables.listing import partition_values
from embedforest.tables.names import match_columns
from embedforest.tables.sampling import spread_sample
from embedforest.tables.sources import SourceFile, naming
from embedforest.training.history_rule import choose_history


def _stored_types(names: Sequence[str], files: Sequence[SourceFile]) -> dict[str, set[pa.DataType | None]]:
    """Each column's types in the files. None stands for a text file's, or a folder name's, which have no types."""
    types: dict[str, set[pa.DataType | None]] = {name: set() for name in names}
    for file in {id(file.schema): file for file in files if file.rows}.values():
        for name, found in match_columns(file.schema.names, names, file.url).items():
            kind = file.schema.field(found).type
            untyped = (file.text or found in partition_values(file.url)) and not columns.is_list(kind)
            types[name].add(None if untyped else kind)
    return types


def choose_inputs(pipeline: Pipeline, training: Sequence[SourceFile], every_file: Sequence[SourceFile]) -> Inputs:
    data, roles = pipeline.data, list(filter(None, (pipeline.data.segment, pipeline.data.group)))
    listed = {kind: pipeline.features.listed(kind.name) for kind in KINDS if kind.has_setting}
    types = _stored_types(list(dict.fromkeys(pipeline.features.columns + roles)), every_file)
    needed = [name for kind, names in listed.items() for name in names if kind.needs_sample(types[name])]
    needed = list(dict.fromkeys(needed + roles))
    sample = spread_sample(training, needed, typed=False) if needed else pa.table({})
    sampled = {name: Listed(name, columns.decoded(sample[name]), types[name], data.time_format) for name in needed}
    rules: dict[str, Any] = {"added": {}}
    with naming(training[0].url if len(training) == 1 else data.train):
        for kind, names in listed.items():
            chosen = {name: kind.rule(sampled[name]) if kind.needs_sample(types[name]) else None for name in names}
            own = kind.rules_of(chosen)
            if added := {key: value for key, value in own.pop("added", {}).items() if value}:
                rules["added"] |= added
                if issubclass(kind, FieldKind):
                    if twice := set(names) & set(rules[kind.stored_as]):
                        raise InputError(f"{min(twice)!r} can't be both {kind.name} and {kind.stored_as}. Choose one.")
                    rules[kind.stored_as] += names
            rules |= own
        if sequences := pipeline.features.sequence:
            rules = with_sequences(rules, sequences, {name: sampled[name].column for name in sequences})
        rules["id_types"] |= {name: found for name in roles if (found := id_type(sampled[name]))}
    monotone = pipeline.features.monotone
    rules["monotone"] = {name: 1 if direction == "increasing" else -1 for name, direction in monotone.items()}
    rules["precise"] = [name for name in rules["precise"] if name not in monotone]  # a remainder is a sawtooth
    rules["counts_effects"] = bool(pipeline.features.training_only)
    rules["history"] = choose_history(pipeline, rules["lists"], training, every_file)
    if cased := [name for name in pipeline.features.category if name not in rules["caseless"]]:
        say(f"IDs that differ only in letter case are kept apart in {', '.join(cased)}.")
    header = data.header or next((file.text.schema.names for file in training if file.text and file.headerless), [])
    headers = [header, [name for name in header if name != data.label]] if header else []
    return Inputs(**rules, time_format=data.time_format, headers=headers)
