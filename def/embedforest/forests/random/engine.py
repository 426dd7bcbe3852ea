"""`forest.engine: random`, from a worker's rows to a calibrated forest."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from embedforest import spec, storage
from embedforest.features.text import mix
from embedforest.forests.random.calibration import calibrate
from embedforest.forests.random.candidates import find_candidates
from embedforest.forests.random.growth import HISTOGRAM_BYTES, Grower, leaf_size_of
from embedforest.forests.random.leaves import as_nodes
from embedforest.forests.trainer import BinnedRows, Fitted, Footprint, ForestJob, Trainer
from embedforest.runtime.checkpoint import Checkpoint
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.tasks.target import Target, WeightedLabels
from embedforest.trees import Forest, Nodes
from embedforest.trees.nodes import PER_NODE

TREES, MOST_TREES, FEWEST_TREES = 200, 800, 20  # by default: for each output, over all outputs, and for each output
ROWS_AT_ONCE = 1 << 22  # small shards grow several trees together, so that the workers synchronise less often
SCORED_VALUES = 1 << 25  # validation rows x trees that calibration and the curve read


def _trees_each(settings: spec.RandomForest, n_outputs: int) -> int:
    return settings.trees or int(np.clip(MOST_TREES // n_outputs, FEWEST_TREES, TREES))


def _first_bin_indices(rows: BinnedRows, n_columns: int, limit: int) -> np.ndarray:
    bin_indices, at = np.empty((min(len(rows), limit), n_columns), np.uint8), 0
    for part in rows.parts:
        if at < len(bin_indices) and part.rows:
            bin_indices[at : at + part.rows] = part.read()[: len(bin_indices) - at]
        at += part.rows
    return bin_indices


def _outcomes(target: Target, labelled: WeightedLabels, output: int) -> np.ndarray:
    """Each row's weight and weighted outcome."""
    outcome = target.outcome(labelled, output)
    return np.column_stack([labelled.weights, labelled.weights * outcome]).astype(np.float32)


def _read_nodes(url: str) -> Nodes:
    return Nodes.from_arrays(storage.read_arrays(url))


def _write_nodes(url: str, nodes: Nodes) -> None:
    storage.write_arrays(url, nodes.to_arrays())


def grow_trees(
    job: ForestJob, settings: spec.RandomForest, n_trees: int, worker_group: WorkerGroup
) -> Iterator[tuple[int, Nodes]]:
    """An output and the next few of its `n_trees` trees, uncalibrated and each with an output of its own.

    They are kept beside the job's checkpoint, where a later attempt finds them.
    """
    sizes, threads = zip(*worker_group.gather((len(job.train), worker_group.threads)), strict=True)
    first, n_rows, n_outputs = sum(sizes[: worker_group.rank]), sum(sizes), job.target.n_outputs
    bin_indices = _first_bin_indices(job.train, len(job.bin_counts), len(job.train))
    row_keys = mix(np.arange(first, first + len(bin_indices), dtype=np.uint64), np.uint64(job.seed))
    tree_keys = mix(np.arange(n_trees * n_outputs, dtype=np.uint64), ~np.uint64(job.seed)).reshape(n_trees, -1)
    candidates = find_candidates(bin_indices, row_keys, n_rows, settings, worker_group)
    together = ROWS_AT_ONCE // max(sizes)
    with ThreadPoolExecutor(worker_group.threads) as pool:
        grower = Grower(bin_indices, row_keys, n_rows, candidates, settings, job.target.classifies, worker_group, pool)

        def grow(outcomes: np.ndarray, keys: np.ndarray) -> Nodes:
            weight, total = worker_group.sum(*outcomes.sum(axis=0, dtype=np.float64))
            return as_nodes(grower, *grower.grow(outcomes, keys.copy()), total / (weight or 1))

        for output in range(n_outputs):
            outcomes, done = _outcomes(job.target, job.train.labelled, output), 0
            while len(keys := tree_keys[done : done + max(together, min(threads)), output]):
                url = job.checkpoint and f"{job.checkpoint}-{output}-{done}"
                nodes = Checkpoint(url, worker_group, _read_nodes, _write_nodes).once(partial(grow, outcomes, keys))
                done += len(nodes.output)
                worker_group.progress(job.name, (output * n_trees + done) * n_rows, tree_keys.size * n_rows)
                yield output, nodes


def fit_random_forest(job: ForestJob, settings: spec.RandomForest, worker_group: WorkerGroup) -> Fitted:
    """The same forest on every worker. Like boosted trees, its trees come in rounds of one for each output."""
    target, n_outputs = job.target, job.target.n_outputs
    n_trees = _trees_each(settings, n_outputs)
    valid = _first_bin_indices(
        job.valid, len(job.bin_counts), max(SCORED_VALUES // (n_trees * n_outputs), 1_000) // worker_group.size
    )
    labelled, offset = job.valid.labelled.take(slice(len(valid))), job.valid.offset[: len(valid)]
    grown: list[Nodes] = []
    means, at = np.empty((n_trees, len(valid), n_outputs), np.float32), 0
    for output, nodes in grow_trees(job, settings, n_trees, worker_group):
        means[at : at + len(nodes.output), :, output] = Forest(nodes).predict_binned(valid).T
        at = (at + len(nodes.output)) % n_trees
        grown.append(replace(nodes, output=np.full_like(nodes.output, output), base=np.zeros(n_outputs)))
    np.cumsum(means, axis=0, out=means)
    means /= np.arange(1, n_trees + 1, dtype=np.float32)[:, None, None]

    last, offsets, *columns = map(
        np.concatenate, zip(*worker_group.gather((means[-1], offset, *labelled)), strict=True)
    )
    # One worker's fit serves all, since machines may round differently.
    calibration = worker_group.gather(
        None if worker_group.rank else calibrate(target, last, offsets, WeightedLabels(*columns))
    )[0]
    scores = (offset if step == 0 else calibration.of(means[step - 1], offset) for step in range(n_trees + 1))
    own = [[part.sum() for part in target.training_losses(raw, labelled)] for raw in scores]
    losses, weights = np.sum(worker_group.gather(own), axis=0).T

    parts = [(nodes, calibration.slope / n_trees, 0) for nodes in grown]
    in_rounds = np.arange(n_outputs * n_trees).reshape(n_outputs, n_trees).T.ravel()
    forest = Forest(Nodes.combine(parts, len(job.bin_counts), calibration.bias).take(in_rounds))
    return Fitted(forest, (losses / np.maximum(weights, 1e-300)).tolist(), calibration.offset_weight)


class RandomForest(Trainer):
    def fit(self, job: ForestJob, worker_group: WorkerGroup) -> Fitted:
        return fit_random_forest(job, job.params, worker_group)

    def reads_embeddings(self, params: spec.RandomForest) -> bool:
        return params.embeddings

    def footprint(self, params: spec.RandomForest, rows: int, bin_counts: np.ndarray, n_outputs: int) -> Footprint:
        """A worker's bytes for each row's bin indices, and for histograms and about four copies of the forest."""
        leaves = rows / max(leaf_size_of(params, rows) / 1.5, params.min_leaf)
        leaves = min(leaves, 3.0 ** min(params.max_depth or 30, 30))
        # A row is positive for one class only, and trees grow only around positives.
        nodes = 2 * leaves * _trees_each(params, n_outputs) * min(n_outputs, 3)
        node_bytes = sum(np.dtype(kind).itemsize for kind in PER_NODE.values())
        return Footprint(len(bin_counts), 3 * HISTOGRAM_BYTES + 4 * nodes * node_bytes)
