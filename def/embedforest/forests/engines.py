"""The one place that tells the boosting libraries from the random engine."""

from typing import Any

import numpy as np

from embedforest import spec
from embedforest.forests.boosting import Footprint, ForestJob, default_shape, engine_module, fit_forest
from embedforest.forests.random.engine import fit_random_forest, random_footprint
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.trees import Forest

TABULAR, EMBEDDED = "plain", "stack"


def check_settings(settings: spec.Forest) -> None:
    """Those in the libraries' own words, which the pipeline's types can't check."""
    for engine in ("lightgbm", "xgboost"):
        if params := getattr(settings, engine):
            engine_module(engine).check_params(params)


def listens_everywhere(engine: str) -> bool:
    """Whether the engine's workers open ports on every interface, whatever address they are given."""
    return engine == "xgboost"


def tree_sets(settings: spec.Forest, engine: str, tabular_columns: int) -> list[str]:
    """In the paper's recipe the tabular trees are only the ablation, which one engine gives."""
    if not tabular_columns:
        return [EMBEDDED]
    if engine == "random" and not settings.random.embeddings:
        return [TABULAR]
    return [TABULAR, EMBEDDED] if settings.rows == "held_out" or engine == settings.engine[0] else [EMBEDDED]


def footprint(settings: spec.Forest, engine: str, rows: int, bin_counts: np.ndarray, n_outputs: int) -> Footprint:
    if engine == "random":
        return random_footprint(settings.random, rows, len(bin_counts), n_outputs)
    return engine_module(engine).footprint(
        getattr(settings, engine), default_shape(rows, len(bin_counts), True), bin_counts
    )


def grow_forest(settings: spec.Forest, job: ForestJob, worker_group: WorkerGroup) -> tuple[Forest, dict[str, Any]]:
    """The trees, and what the stage's manifest keeps about them."""
    if job.engine == "random":
        forest, curve, offset_weight = fit_random_forest(job, settings.random, worker_group)
        return forest, {"curves": curve, "offset_weights": offset_weight}
    forest, curve = fit_forest(job, worker_group)
    return forest, {"curves": curve}
