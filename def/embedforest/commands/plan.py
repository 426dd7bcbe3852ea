"""Estimating a training's storage, memory and workers before it runs."""

from collections.abc import Sequence

from embedforest.errors import InputError
from embedforest.features.rows import Inputs
from embedforest.reporting.tables import print_table
from embedforest.runtime.limits import local_memory
from embedforest.sizing.budget import GB
from embedforest.sizing.plan import StagePlan, stage_plans, text_bytes
from embedforest.sizing.size_estimate import guessed_size_estimate
from embedforest.spec import Pipeline
from embedforest.tables.sources import check_columns
from embedforest.training.checks import check_pipeline, files_of


def plan_pipeline(pipeline: Pipeline, memory_gb: float | None = None) -> list[StagePlan]:
    """For workers with `memory_gb` each, by default this machine's. It samples rows only if it must."""
    features = pipeline.features
    if features.columns and not features.history and not features.vector and not features.sequence:
        files = {split: files_of(pipeline, source) for split, source in pipeline.data.sources.items()}
        check_columns([file for found in files.values() for file in found], pipeline.data.columns + features.columns)
        inputs = Inputs(features.text, [], features.category, features.numeric, features.timestamp)
    else:
        pipeline, files, inputs = check_pipeline(pipeline)
    if not any(file.rows for file in files["train"]):
        raise InputError(f"{pipeline.data.train} has no rows.")
    available = memory_gb * GB if memory_gb else local_memory()
    return list(
        stage_plans(guessed_size_estimate(pipeline, inputs, files, True), text_bytes(files["train"], inputs), available)
    )


def print_plan(stages: Sequence[StagePlan]) -> None:
    rows = [
        {
            "stage": stage.name,
            "storage, GB": f"{stage.stored / GB:,.2f}",
            "memory a worker, GB": f"{stage.worker / GB:,.2f}",
            "driver, GB": f"{stage.driver / GB:,.2f}",
            "workers needed": stage.workers,
            "": stage.note,
        }
        for stage in stages
    ]
    total = sum(stage.stored for stage in stages) / GB
    print_table(
        rows, f"An estimate, on the high side where IDs and combinations are few. Storage in all: {total:,.2f} GB."
    )
