"""What can be refused before any work starts."""

import os
from collections.abc import Sequence

from embedforest.errors import InputError
from embedforest.features.column_kinds import choose_kinds, spread_sample
from embedforest.features.rows import Inputs
from embedforest.forests.boosting import engine_module
from embedforest.spec import Pipeline, load_pipeline
from embedforest.stages.init import announce_kinds
from embedforest.tables.columns import is_list
from embedforest.tables.sources import SourceFile, check_columns, find_files


def check_pipeline(pipeline: Pipeline) -> tuple[Pipeline, dict[str, list[SourceFile]], Inputs]:
    """Everything that can be refused from settings and file footers alone, before any work starts."""
    data = pipeline.data
    files = {split: find_files(source) for split, source in data.sources.items()}
    every_file = [file for found in files.values() for file in found]
    for split in ("valid", "test"):
        if shared := {file.url for file in files["train"]} & {file.url for file in files.get(split, ())}:
            raise InputError(f"{min(shared)} is in both data.train and data.{split}. Held-out rows must not train.")
    check_columns(every_file, data.columns)
    if not pipeline.features.columns:
        roles = [name for name in data.columns if name not in (data.time, data.segment)]
        kinds = announce_kinds(choose_kinds(spread_sample(files["train"]), data.label, roles))
        settings = pipeline.model_dump()
        pipeline = load_pipeline(settings | {"features": settings["features"] | kinds})
    features = pipeline.features
    check_columns(every_file, features.columns)
    for engine in pipeline.forest.engine:
        if engine != "random" and (params := getattr(pipeline.forest, engine)):
            engine_module(engine).check_params(params)
    if pipeline.network.gpu and pipeline.network.workers == 1 and "RAY_ADDRESS" not in os.environ:
        import torch

        if not torch.cuda.is_available():
            raise InputError("network.gpu is set, but torch finds no CUDA device here. Remove the setting.")
    lists = _list_columns(every_file, features.category)
    singles = [name for name in features.category if name not in lists]
    return pipeline, files, Inputs(features.text, lists, singles, features.numeric, features.timestamp)


def _list_columns(files: Sequence[SourceFile], names: list[str]) -> list[str]:
    filled = [file.schema for file in files if sum(file.group_rows)]
    return [name for name in names if any(is_list(schema.field(name).type) for schema in filled)]
