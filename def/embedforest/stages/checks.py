"""What can be refused before any work starts."""

import os
from collections.abc import Callable, Sequence

import pyarrow as pa

from embedforest.errors import InputError
from embedforest.features.column_kinds import choose_kinds, holds_lists, tells_case_apart
from embedforest.features.rows import Inputs
from embedforest.forests.engines import check_settings
from embedforest.reporting.progress import say
from embedforest.spec import Pipeline, load_pipeline
from embedforest.stages.init import announce_kinds
from embedforest.tables.columns import is_list
from embedforest.tables.names import match_columns
from embedforest.tables.sampling import spread_sample
from embedforest.tables.sources import SourceFile, check_columns, find_files, naming

Files = dict[str, list[SourceFile]]


def files_of(pipeline: Pipeline, source: str, keep: Callable[[list[str]], list[str]] | None = None) -> list[SourceFile]:
    """`find_files`, told which columns the pipeline expects."""
    data = pipeline.data
    headers = [data.header] if data.header else []
    return find_files(source, keep, expected=data.columns + pipeline.features.columns, headers=headers)


def check_pipeline(pipeline: Pipeline, files: Files | None = None) -> tuple[Pipeline, Files, Inputs]:
    """Everything that can be refused from settings, file footers and a sample. `files` replaces the listing."""
    data = pipeline.data
    files = files or {split: files_of(pipeline, source) for split, source in data.sources.items()}
    every_file = [file for found in files.values() for file in found]
    for split in ("valid", "test"):
        if shared := {file.url for file in files["train"]} & {file.url for file in files.get(split, ())}:
            raise InputError(f"{min(shared)} is in both data.train and data.{split}. Held-out rows must not train.")
    check_columns(every_file, data.columns + pipeline.features.columns)
    if not any(file.rows for file in files["train"]):
        raise InputError(f"{data.train} has no rows.")
    if not pipeline.features.columns:
        roles = [name for name in data.columns if name not in (data.time, data.segment)]
        sample = spread_sample(files["train"])
        names = {found: name for name, found in match_columns(sample.column_names, data.columns, data.train).items()}
        choices = choose_kinds(sample.rename_columns(names), data.label, roles, data.time if data.time_format else None)
        settings = pipeline.model_dump()
        pipeline = load_pipeline(settings | {"features": settings["features"] | announce_kinds(choices)})
        check_columns(every_file, pipeline.features.columns)
    check_settings(pipeline.forest)
    if pipeline.network.gpu and pipeline.network.workers == 1 and "RAY_ADDRESS" not in os.environ:
        import torch

        if not torch.cuda.is_available():
            raise InputError("network.gpu is set, but torch finds no CUDA device here. Remove the setting.")
    return pipeline, files, _inputs(pipeline, files["train"], every_file)


def _inputs(pipeline: Pipeline, training: Sequence[SourceFile], every_file: Sequence[SourceFile]) -> Inputs:
    data, features = pipeline.data, pipeline.features
    types: dict[str, set[pa.DataType]] = {name: set() for name in features.category}
    for file in {id(file.schema): file for file in every_file if file.rows}.values():
        for name, found in match_columns(file.schema.names, features.category, file.url).items():
            types[name].add(file.schema.field(found).type)
    lists, cased = {name for name in types if any(map(is_list, types[name]))}, []
    if lettered := [name for name in types if not all(map(pa.types.is_primitive, types[name]))]:
        sample = spread_sample(training, lettered)
        with naming(training[0].url if len(training) == 1 else data.train):
            lists |= {name for name in lettered if holds_lists(sample[name])}
            cased = [name for name in lettered if tells_case_apart(sample[name], name)]
    if cased:
        say(f"IDs that differ only in letter case are kept apart in {', '.join(cased)}.")
    header = data.header or next((file.text.schema.names for file in training if file.text and file.headerless), [])
    return Inputs(
        features.text,
        [name for name in features.category if name in lists],
        [name for name in features.category if name not in lists],
        features.numeric,
        features.timestamp,
        [name for name in features.category if name not in cased],
        data.time_format,
        [header, [name for name in header if name != data.label]] if header else [],
    )
