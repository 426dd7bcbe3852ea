"""LightGBM over bin indices, data parallel across a worker group."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import lightgbm
import numpy as np

from embedforest.errors import InputError
from embedforest.features.quantising import MAX_BINS, MISSING
from embedforest.forests.boosting import BoostingTrainer, Shape, default_shape
from embedforest.forests.lightgbm_network import networked
from embedforest.forests.parameters import by_main_name, refuse_harmful, refuse_ignored
from embedforest.forests.trainer import BinnedPart, BinnedRows, Footprint, ForestJob
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.trees import Forest

# One of LightGBM's bins for each of ours, whatever rows a worker holds.
BINNING = {"max_bin": MAX_BINS + 2, "min_data_in_bin": 1, "feature_pre_filter": False}
RESERVED = (
    *BINNING,
    *("objective", "num_class", "metric", "num_iterations", "early_stopping_round", "sigmoid", "reg_sqrt"),
    *("tree_learner", "machines", "num_machines", "machine_list_filename", "local_listen_port", "time_out"),
    *("pre_partition", "linear_tree", "zero_as_missing", "use_missing", "bin_construct_sample_cnt"),
)
EFFECTIVE = (
    *("boosting", "data_sample_strategy", "learning_rate", "num_leaves", "max_depth", "extra_trees", "path_smooth"),
    *("min_data_in_leaf", "min_sum_hessian_in_leaf", "min_gain_to_split", "max_delta_step", "lambda_l1", "lambda_l2"),
    *("bagging_fraction", "bagging_freq", "feature_fraction", "feature_fraction_bynode"),
    *("cegb_tradeoff", "cegb_penalty_split", "use_quantized_grad"),
    *("seed", "bagging_seed", "feature_fraction_seed", "extra_seed", "deterministic"),
    *("num_threads", "force_col_wise", "force_row_wise", "histogram_pool_size", "enable_bundle", "is_enable_sparse"),
    *("verbosity", "device_type", "gpu_platform_id", "gpu_device_id", "gpu_device_id_list", "gpu_use_dp", "num_gpu"),
)
WITH_GOSS = ("top_rate", "other_rate")
WITH_QUANTISED_GRADIENTS = ("num_grad_quant_bins", "quant_train_renew_leaf", "stochastic_rounding")
REFERENCE_ROWS = 16 * (MAX_BINS + 1)
_AS_FLOAT = np.append(np.arange(MISSING), np.nan).astype(np.float32)


def _by_main_name(params: Mapping[str, Any]) -> dict[str, Any]:
    """LightGBM lets a main name beat an alias, and ignores unknown names, so neither may reach it."""
    aliases = lightgbm.basic._ConfigAliases._get_all_param_aliases()
    main_names = {alias: name for name, spellings in aliases.items() for alias in spellings}
    if unknown := sorted(set(params) - set(main_names)):
        raise InputError(f"forest.lightgbm sets {', '.join(unknown)}, which LightGBM doesn't know. Check the spelling.")
    named = by_main_name("lightgbm", params, main_names)
    if "bagging_fraction" in named and not _uses_goss(named):
        named.setdefault("bagging_freq", 1)  # without which LightGBM ignores the fraction
    return named


def _uses_goss(named: Mapping[str, Any]) -> bool:
    return "goss" in (named.get("boosting"), named.get("data_sample_strategy"))


def _reference_rows(job: ForestJob) -> np.ndarray:
    """Every bin index of every column, from which all workers take the same bins and the same bundles.

    LightGBM bundles columns that are never set together in these rows. Here that is true of just the columns that
    exclude each other by construction, so bundling loses nothing.
    """
    rng = np.random.default_rng(0)
    bin_indices = np.arange(REFERENCE_ROWS)[:, None] % job.bin_counts
    bin_indices[: REFERENCE_ROWS // 2] = MISSING
    for group in job.one_hots:
        is_set = rng.integers(len(group) + 1, size=REFERENCE_ROWS)[:, None] == np.arange(len(group))
        bin_indices[:, group] = is_set % job.bin_counts[group]
    return _AS_FLOAT[bin_indices]


class _Floats(lightgbm.Sequence):
    """A part's bin indices, turned into the floats that LightGBM wants a few rows at a time."""

    def __init__(self, part: BinnedPart, read: Callable[[BinnedPart], np.ndarray]) -> None:
        self.part, self.read = part, read

    def __len__(self) -> int:
        return self.part.rows

    def __getitem__(self, rows: Any) -> np.ndarray:
        return _AS_FLOAT.take(self.read(self.part)[rows])


def _dataset(rows: BinnedRows, reference: lightgbm.Dataset, params: dict[str, Any]) -> lightgbm.Dataset:
    read = lru_cache(maxsize=1)(lambda part: part.read())
    dataset = lightgbm.Dataset(
        [_Floats(part, read) for part in rows.parts if part.rows],
        rows.labelled.labels,
        reference=reference,
        weight=rows.labelled.weights,
        init_score=rows.offset.astype(np.float64).ravel("F"),
        params=params,
    ).construct()
    read.cache_clear()
    return dataset


class _Booster:
    def __init__(self, job: ForestJob, shape: Shape, worker_group: WorkerGroup, opened: ExitStack) -> None:
        self.target, self.n_outputs = job.target, job.target.n_outputs
        self.objective = job.target.own_objective(job.train.labelled)
        params = {
            "num_leaves": shape.leaves,
            "learning_rate": shape.learning_rate,
            "feature_fraction": shape.column_share,
            "lambda_l2": shape.l2,
            "min_sum_hessian_in_leaf": 1.0,
            "extra_trees": shape.random_thresholds,
            "seed": job.seed,
            "deterministic": True,
            "num_threads": worker_group.threads,
            "verbosity": -1,
            "enable_bundle": bool(job.one_hots),
            "is_enable_sparse": False,
            **({} if "force_row_wise" in job.params else {"force_col_wise": True}),
            **_by_main_name(job.params),
            **BINNING,
            **job.monotone_constraints(),
            "objective": job.target.objectives["lightgbm"],
            "num_class": self.n_outputs,
            "metric": "None",
            "pre_partition": True,
        }
        if worker_group.size > 1 and params.get("use_quantized_grad"):
            raise InputError("forest.lightgbm.use_quantized_grad gives wrong trees with several workers. Remove it.")
        # The binary objective reads only a label's sign, and doesn't train on a shard of one class.
        labels = job.train.labelled.labels
        if params["objective"] == "binary" and any(worker_group.gather(set(np.unique(labels)) != {0, 1})):
            params["objective"] = "cross_entropy"
        reference = lightgbm.Dataset(_reference_rows(job), params=params).construct()
        train = _dataset(job.train, reference, params)
        valid = _dataset(job.valid, reference, params) if len(job.valid) else None
        if worker_group.size > 1:
            params |= {"tree_learner": "data", "num_machines": worker_group.size}
        self.network = opened.enter_context(networked(worker_group))
        with self.network.checked():
            self.booster = lightgbm.Booster(params, train)
        if valid is not None:
            valid.reference = train
            self.booster.add_valid(valid, "valid")

    def add_round(self) -> np.ndarray:
        with self.network.checked():
            self.booster.update(fobj=self.objective)
        linked = [np.empty(0)]

        def keep(predictions: np.ndarray, _: lightgbm.Dataset) -> tuple[str, float, bool]:
            linked[0] = predictions
            return "", 0.0, False

        self.booster.eval_valid(keep)
        return self.target.unlinked(linked[0].reshape(-1, self.n_outputs))

    def n_rounds(self) -> int:
        return self.booster.current_iteration()

    def forest(self, rounds: int) -> Forest:
        return Forest.from_lightgbm(self.booster).head(rounds * self.n_outputs)


class LightGBM(BoostingTrainer):
    max_rows = 2**31 - 1

    def check(self, params: Mapping[str, Any]) -> None:
        named = _by_main_name(params)
        refuse_harmful("lightgbm", named, RESERVED)
        effective = {*EFFECTIVE, *(WITH_QUANTISED_GRADIENTS if named.get("use_quantized_grad") else ())}
        if _uses_goss(named):
            effective = (effective - {"bagging_fraction", "bagging_freq"}) | set(WITH_GOSS)
        refuse_ignored("lightgbm", named, effective)
        if named.get("boosting", "gbdt") not in ("gbdt", "goss"):
            raise InputError("forest.lightgbm.boosting must be gbdt or goss: the others can't stop early on an offset.")
        try:
            quiet = {"verbosity": -1, "num_threads": 1}
            lightgbm.Booster(named | quiet, lightgbm.Dataset(np.eye(2), [0, 1], params=quiet))
        except lightgbm.basic.LightGBMError as error:
            raise InputError(f"forest.lightgbm is not valid: {str(error).strip()}") from None

    def footprint(self, params: Mapping[str, Any], rows: int, bin_counts: np.ndarray, n_outputs: int) -> Footprint:
        """Half a byte for a column of up to 16 bins, else one. Each leaf keeps a histogram of two doubles a bin."""
        shape = default_shape(rows, len(bin_counts), True)
        named = _by_main_name(params)
        copies = 1 + bool(named.get("force_row_wise"))
        if _uses_goss(named):
            copies += named.get("top_rate", 0.2) + named.get("other_rate", 0.1)
        row = np.where(bin_counts < 16, 0.5, 1).sum() * copies
        return Footprint(float(row), float(named.get("num_leaves", shape.leaves) * (bin_counts + 1).sum() * 16))

    @contextmanager
    def booster(self, job: ForestJob, shape: Shape, worker_group: WorkerGroup) -> Iterator[_Booster]:
        with ExitStack() as opened:
            yield _Booster(job, shape, worker_group, opened)
