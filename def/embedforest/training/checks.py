"""What can be refused before any work starts."""

import os
from collections.abc import Callable

from embedforest.errors import InputError
from embedforest.features.rows import Inputs
from embedforest.fitting.encoder import Encoder
from embedforest.forests.engines import check_settings
from embedforest.spec import Pipeline, load_pipeline
from embedforest.tables.listing import partition_values
from embedforest.tables.names import match_columns
from embedforest.tables.sampling import spread_sample
from embedforest.tables.sources import SourceFile, check_columns, find_files
from embedforest.training.column_typing import announce_kinds, type_columns
from embedforest.training.history_rule import with_history_columns
from embedforest.training.input_rules import choose_inputs

Files = dict[str, list[SourceFile]]


def files_of(pipeline: Pipeline, source: str, keep: Callable[[list[str]], list[str]] | None = None) -> list[SourceFile]:
    """`find_files`, told which columns the pipeline expects."""
    data = pipeline.data
    headers = [data.header] if data.header else []
    return find_files(source, keep, expected=pipeline.columns, headers=headers)


def check_pipeline(pipeline: Pipeline, files: Files | None = None) -> tuple[Pipeline, Files, Inputs]:
    """Everything that can be refused from settings, file footers and a sample. `files` replaces the listing."""
    data, given = pipeline.data, bool(files)
    files = files or {split: files_of(pipeline, source) for split, source in data.sources.items()}
    every_file = [file for found in files.values() for file in found]
    for split in ("valid", "test"):
        if shared := {file.url for file in files["train"]} & {file.url for file in files.get(split, ())}:
            raise InputError(f"{min(shared)} is in both data.train and data.{split}. Held-out rows must not train.")
    check_columns(every_file, pipeline.columns)
    if not any(file.rows for file in files["train"]):
        raise InputError(f"{data.train} has no rows.")
    if not pipeline.features.columns:
        sample = spread_sample(files["train"])
        names = {
            found: name for name, found in match_columns(sample.column_names, pipeline.columns, data.train).items()
        }
        sample = sample.rename_columns(names).drop_columns(sorted({*pipeline.features.training_only} - {*data.columns}))
        partitions, splits_itself = partition_values(files["train"][0].url), len(data.sources) == 1 and not given
        choices, roles = type_columns(sample, data, partitions, splits_itself)
        settings, kinds = pipeline.model_dump(), announce_kinds(sample, choices, pipeline.features.sequence)
        changes = {"data": settings["data"] | roles, "features": settings["features"] | kinds}
        pipeline = load_pipeline(settings | changes)
        check_columns(every_file, pipeline.columns)
    if history := pipeline.features.history:
        check_columns(every_file, history.columns)
        pipeline = with_history_columns(pipeline)
    check_settings(pipeline.forest)
    if pipeline.features.pretrained:
        if not pipeline.features.text:
            raise InputError("features.pretrained is for texts, but features.text lists none. List one, or remove it.")
        Encoder(pipeline.features.pretrained)
    if pipeline.network.gpu and pipeline.network.workers == 1 and "RAY_ADDRESS" not in os.environ:
        import torch

        if not torch.cuda.is_available():
            raise InputError("network.gpu is set, but torch finds no CUDA device here. Remove the setting.")
    return pipeline, files, choose_inputs(pipeline, files["train"], every_file)
