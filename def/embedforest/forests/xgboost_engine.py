"""XGBoost over bin indices, data parallel across a worker group.

The missing bin is given as the highest value. One value declared missing would make XGBoost index the whole matrix
sparsely, at five bytes a value instead of two.
"""

import json
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import xgboost
from xgboost.tracker import RabitTracker

from embedforest.errors import InputError
from embedforest.features.quantising import MAX_BINS
from embedforest.forests.boosting import BoostingTrainer, Shape, default_shape
from embedforest.forests.parameters import by_main_name, refuse_harmful, refuse_ignored
from embedforest.forests.trainer import BinnedPart, BinnedRows, Footprint, ForestJob
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.trees import Forest
from embedforest.trees.nodes import MISSING_RIGHT

RESERVED = (
    *("objective", "num_class", "eval_metric", "base_score", "booster", "tree_method", "max_bin", "multi_strategy"),
    *("n_estimators", "num_boost_round", "early_stopping_rounds", "updater", "process_type"),
)
EFFECTIVE = (
    *("learning_rate", "max_depth", "max_leaves", "grow_policy", "num_parallel_tree"),
    *("gamma", "min_child_weight", "max_delta_step", "reg_lambda", "reg_alpha"),
    *("subsample", "sampling_method", "colsample_bytree", "colsample_bylevel", "colsample_bynode"),
    *("seed", "seed_per_iteration", "nthread", "device", "max_cached_hist_node", "verbosity"),
)
ALIASES = {
    "eta": "learning_rate",
    "lambda": "reg_lambda",
    "alpha": "reg_alpha",
    "min_split_loss": "gamma",
    "random_state": "seed",
    "n_jobs": "nthread",
}


class _Parts(xgboost.DataIter):
    """A worker without rows must still yield one batch, of zero rows."""

    def __init__(self, rows: BinnedRows, n_columns: int, cache: str | None) -> None:
        super().__init__(cache_prefix=cache, on_host=False)
        empty = BinnedPart(0, lambda: np.empty((0, n_columns), np.uint8))
        self.parts = [part for part in rows.parts if part.rows] or [empty]
        self.reset()

    def reset(self) -> None:
        self.remaining = iter(self.parts)

    def next(self, input_data: Callable[..., None]) -> bool:
        part = next(self.remaining, None)
        if part is not None:
            input_data(data=part.read())
        return part is not None


def _matrix(job: ForestJob, rows: BinnedRows, threads: int, cache: str, reference: Any = None) -> xgboost.DMatrix:
    parts = _Parts(rows, len(job.bin_counts), cache if job.external else None)
    kind = xgboost.ExtMemQuantileDMatrix if job.external else xgboost.QuantileDMatrix
    matrix = kind(parts, max_bin=MAX_BINS + 1, ref=reference, nthread=threads)
    matrix.set_info(label=rows.labelled.labels, weight=rows.labelled.weights, base_margin=rows.offset)
    return matrix


class _Booster:
    def __init__(self, job: ForestJob, shape: Shape, worker_group: WorkerGroup, folder: str) -> None:
        self.n_outputs = job.target.n_outputs
        self.objective = job.target.own_objective(job.train.labelled)
        by_depth = "max_depth" in job.params
        params = {
            **({} if by_depth else {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": shape.leaves}),
            "learning_rate": shape.learning_rate,
            "colsample_bytree": shape.column_share,
            "reg_lambda": shape.l2,
            "seed": job.seed,
            "nthread": worker_group.threads,
            "verbosity": 0,
            **by_main_name("xgboost", job.params, ALIASES),
            **({"num_class": self.n_outputs} if self.n_outputs > 1 else {}),
            **job.monotone_constraints(),
            "objective": job.target.objectives["xgboost"],
            "base_score": 0.5,
            "tree_method": "hist",
            "max_bin": MAX_BINS + 1,
        }
        self.train = _matrix(job, job.train, worker_group.threads, f"{folder}/train")
        self.valid = _matrix(job, job.valid, worker_group.threads, f"{folder}/valid", self.train)
        self.booster = xgboost.Booster(params, [self.train, self.valid])
        self.parallel_trees = int(params.get("num_parallel_tree", 1))
        device = json.loads(self.booster.save_config())["learner"]["generic_param"]["device"]
        if device == "cpu" != params.get("device", "cpu"):
            raise InputError("forest.xgboost.device asks for a GPU, but XGBoost finds none. Remove the setting.")

    def add_round(self) -> np.ndarray:
        self.booster.update(self.train, self.booster.num_boosted_rounds(), self.objective)
        return self.booster.predict(self.valid, output_margin=True).reshape(-1, self.n_outputs)

    def n_rounds(self) -> int:
        return self.booster.num_boosted_rounds() * self.parallel_trees

    def forest(self, rounds: int) -> Forest:
        """The offset took the place of XGBoost's base score, so that is taken out again."""
        nodes = Forest.from_xgboost(self.booster[: rounds // self.parallel_trees]).nodes
        forest = Forest(replace(nodes, missing=np.full_like(nodes.missing, MISSING_RIGHT)))
        base = forest.head(0).predict_binned(np.zeros((1, forest.n_columns), np.uint8))[0]
        return Forest.combine([(forest, 1.0, 0)], forest.n_columns, -base)


@contextmanager
def _communicating(worker_group: WorkerGroup) -> Iterator[None]:
    if worker_group.size == 1:
        yield
        return
    tracker = RabitTracker(worker_group.size, worker_group.host, sortby="task") if worker_group.rank == 0 else None
    if tracker:
        tracker.start()
    address = worker_group.gather(tracker and tracker.worker_args())[0]
    xgboost.collective.init(**address, dmlc_task_id=f"{worker_group.rank:06}")
    yield  # after an error, `finalize` would wait for workers that are waiting for this one
    xgboost.collective.finalize()
    if tracker:
        tracker.wait_for()


class XGBoost(BoostingTrainer):
    streams = listens_everywhere = True

    def needs_gpu(self, params: Mapping[str, Any]) -> bool:
        return params.get("device", "cpu") != "cpu"

    def check(self, params: Mapping[str, Any]) -> None:
        """XGBoost only warns about a name it doesn't know, once it trains, so train on two rows."""
        params = by_main_name("xgboost", params, ALIASES)
        refuse_harmful("xgboost", params, RESERVED)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                xgboost.train(
                    {**params, "verbosity": 1, "device": "cpu", "nthread": 1}, xgboost.DMatrix(np.eye(2), [0, 1]), 0
                )
            except xgboost.core.XGBoostError as error:
                raise InputError(f"forest.xgboost is not valid: {str(error).splitlines()[0]}") from None
        for warning in caught:
            if "are not used" in (message := str(warning.message)):
                names = message.partition("{")[2].partition("}")[0].strip()
                raise InputError(f"forest.xgboost sets {names}, which XGBoost doesn't know. Check the spelling.")
        refuse_ignored("xgboost", params, EFFECTIVE)

    def footprint(self, params: Mapping[str, Any], rows: int, bin_counts: np.ndarray, n_outputs: int) -> Footprint:
        """The bin indices are kept by row and by column. Each node keeps a histogram of two doubles a bin."""
        shape = default_shape(rows, len(bin_counts), True)
        leaves = params.get("max_leaves") or (2 ** params["max_depth"] if params.get("max_depth") else shape.leaves)
        return Footprint(2.0 * len(bin_counts), float(2 * leaves * (bin_counts + 1).sum() * 16))

    @contextmanager
    def booster(self, job: ForestJob, shape: Shape, worker_group: WorkerGroup) -> Iterator[_Booster]:
        with tempfile.TemporaryDirectory(prefix="embedforest-") as folder, _communicating(worker_group):
            running = _Booster(job, shape, worker_group, folder)
            yield running
            del running.booster, running.train, running.valid  # they remove their own cache files
