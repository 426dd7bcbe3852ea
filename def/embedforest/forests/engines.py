"""From an engine's name to its trainer. A library is imported only when its engine is asked for."""

from pkgutil import resolve_name

from embedforest import spec
from embedforest.errors import InputError
from embedforest.forests.trainer import Fitted, ForestJob, Trainer
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.trees.monotone import made_monotone

TABULAR, EMBEDDED = "plain", "stack"  # the two sets of trees, as reports name them


def trainer_of(engine: str) -> Trainer:
    return resolve_name(spec.ENGINES[engine])()


def fit_forest(job: ForestJob, worker_group: WorkerGroup) -> Fitted:
    fitted = trainer_of(job.engine).fit(job, worker_group)
    return fitted._replace(forest=made_monotone(fitted.forest, job.monotone))


def check_settings(settings: spec.Forest) -> None:
    """The engines' own settings, which the pipeline's types can't check."""
    for engine in spec.ENGINES:
        if params := settings.params_of(engine):
            trainer_of(engine).check(params)
        if isinstance(settings.rounds, dict) and engine in settings.rounds and not trainer_of(engine).boosts:
            raise InputError(f"forest.rounds names {engine}, which doesn't grow its trees in rounds. Remove it there.")


def needs_gpu(settings: spec.Forest, engine: str) -> bool:
    return trainer_of(engine).needs_gpu(settings.params_of(engine))


def boosting_engine(settings: spec.Forest) -> str:
    """The first of the pipeline's engines that boosts, or else the first such engine that is registered."""
    return next(engine for engine in (*settings.engine, *spec.ENGINES) if trainer_of(engine).boosts)


def tree_sets(settings: spec.Forest, engine: str, tabular_columns: int) -> list[str]:
    """With `forest.rows: all` the tabular trees are only there for comparison, so only the first engine grows them."""
    if not tabular_columns:
        return [EMBEDDED]
    if not trainer_of(engine).reads_embeddings(settings.params_of(engine)):
        return [TABULAR]
    return [TABULAR, EMBEDDED] if settings.rows == "held_out" or engine == settings.engine[0] else [EMBEDDED]
