"""`forest.engine: random`, from a worker's rows to a calibrated forest."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from embedforest import spec, storage
from embedforest.features.text import mix
from embedforest.forests.boosting import CodeRows, Footprint, ForestJob
from embedforest.forests.random.calibration import calibrate
from embedforest.forests.random.candidates import find_candidates
from embedforest.forests.random.growth import HISTOGRAM_BYTES, Grower, leaf_size_of
from embedforest.forests.random.leaves import as_nodes
from embedforest.gang import Gang
from embedforest.tasks.metrics import Truth, training_losses
from embedforest.tasks.target import Target, group_numbers, within_groups
from embedforest.trees import Forest, Nodes
from embedforest.trees.nodes import PER_NODE

TREES, MOST_TREES, FEWEST_TREES = 200, 800, 20  # by default: for each output, over all outputs, and for each output
ROWS_AT_ONCE = 1 << 22  # small shards grow several trees together, so that the gang meets less often
SCORED_VALUES = 1 << 25  # validation rows x trees that calibration and the curve read


class Fitted(NamedTuple):
    forest: Forest
    curve: list[float]  # the validation loss with none of the trees, with one for each output, and so on
    offset_weight: float  # the raw score is the forest's plus this much of the offset


def _trees_each(settings: spec.RandomForest, n_outputs: int) -> int:
    return settings.trees or int(np.clip(MOST_TREES // n_outputs, FEWEST_TREES, TREES))


def random_footprint(settings: spec.RandomForest, n_rows: int, n_columns: int, n_outputs: int) -> Footprint:
    """A worker's bytes for each row's codes, and for histograms and about four copies of the forest."""
    leaves = n_rows / max(leaf_size_of(settings, n_rows) / 1.5, settings.min_leaf)
    leaves = min(leaves, 3.0 ** min(settings.max_depth or 30, 30))
    # A row is positive for one class only, and trees grow only around positives.
    nodes = 2 * leaves * _trees_each(settings, n_outputs) * min(n_outputs, 3)
    node_bytes = sum(np.dtype(kind).itemsize for kind in PER_NODE.values())
    return Footprint(n_columns, 3 * HISTOGRAM_BYTES + 4 * nodes * node_bytes)


def _whole(rows: CodeRows, n_columns: int, limit: int) -> np.ndarray:
    codes, at = np.empty((min(len(rows), limit), n_columns), np.uint8), 0
    for part in rows.parts:
        if at < len(codes) and part.rows:
            codes[at : at + part.rows] = part.read()[: len(codes) - at]
        at += part.rows
    return codes


def _outcomes(target: Target, truth: Truth, output: int) -> np.ndarray:
    """Each row's weight and weighted outcome. A class is learned against the rest, and a grade against its group's."""
    outcome = truth.labels == output if target.task == "multiclass" else truth.labels
    if target.task == "ranking" and len(outcome):
        outcome = within_groups(outcome, group_numbers(truth.groups))
    return np.column_stack([truth.weights, truth.weights * outcome]).astype(np.float32)


def _saved_or(url: str, gang: Gang, grow: Callable[[], Nodes]) -> Nodes:
    if url and gang.gather(not gang.rank and storage.exists(url))[0]:
        return Nodes.from_arrays(storage.read_arrays(url))
    nodes = grow()
    if url and not gang.rank:
        storage.write_arrays(url, nodes.to_arrays())
    return nodes


def grow_trees(job: ForestJob, settings: spec.RandomForest, n_trees: int, gang: Gang) -> Iterator[tuple[int, Nodes]]:
    """An output and the next few of its `n_trees` trees, uncalibrated and each with an output of its own.

    They are kept beside the job's checkpoint, where a later attempt finds them.
    """
    sizes, threads = zip(*gang.gather((len(job.train), gang.threads)), strict=True)
    first, n_rows, n_outputs = sum(sizes[: gang.rank]), sum(sizes), job.target.n_outputs
    codes = _whole(job.train, len(job.levels), len(job.train))
    row_keys = mix(np.arange(first, first + len(codes), dtype=np.uint64), np.uint64(job.seed))
    tree_keys = mix(np.arange(n_trees * n_outputs, dtype=np.uint64), ~np.uint64(job.seed)).reshape(n_trees, -1)
    candidates, together = find_candidates(codes, row_keys, n_rows, settings, gang), ROWS_AT_ONCE // max(sizes)
    gini = job.target.task in ("binary", "multiclass")
    with ThreadPoolExecutor(gang.threads) as pool:
        grower = Grower(codes, row_keys, n_rows, candidates, settings, gini, gang, pool)

        def grow(outcomes: np.ndarray, keys: np.ndarray) -> Nodes:
            weight, total = gang.sum(*outcomes.sum(axis=0, dtype=np.float64))
            return as_nodes(grower, *grower.grow(outcomes, keys.copy()), total / (weight or 1))

        for output in range(n_outputs):
            outcomes, done = _outcomes(job.target, job.train.truth, output), 0
            while len(keys := tree_keys[done : done + max(together, min(threads)), output]):
                url = job.checkpoint and f"{job.checkpoint}-{output}-{done}"
                nodes = _saved_or(url, gang, partial(grow, outcomes, keys))
                done += len(nodes.output)
                gang.report(job.name, (output * n_trees + done) * n_rows, tree_keys.size * n_rows)
                yield output, nodes


def fit_random_forest(job: ForestJob, settings: spec.RandomForest, gang: Gang) -> Fitted:
    """The same forest on every worker. Like boosted trees, its trees come in rounds of one for each output."""
    target, n_outputs = job.target, job.target.n_outputs
    n_trees = _trees_each(settings, n_outputs)
    valid = _whole(job.valid, len(job.levels), max(SCORED_VALUES // (n_trees * n_outputs), 1_000) // gang.size)
    truth, offset = job.valid.truth.take(slice(len(valid))), job.valid.offset[: len(valid)]
    grown: list[Nodes] = []
    means, at = np.empty((n_trees, len(valid), n_outputs), np.float32), 0
    for output, nodes in grow_trees(job, settings, n_trees, gang):
        means[at : at + len(nodes.output), :, output] = Forest(nodes).predict_codes(valid).T
        at = (at + len(nodes.output)) % n_trees
        grown.append(replace(nodes, output=np.full_like(nodes.output, output), base=np.zeros(n_outputs)))
    np.cumsum(means, axis=0, out=means)
    means /= np.arange(1, n_trees + 1, dtype=np.float32)[:, None, None]

    last, offsets, *columns = map(np.concatenate, zip(*gang.gather((means[-1], offset, *truth)), strict=True))
    # One worker's fit serves all, since machines may round differently.
    calibration = gang.gather(None if gang.rank else calibrate(target, last, offsets, Truth(*columns)))[0]
    scores = (offset if step == 0 else calibration.of(means[step - 1], offset) for step in range(n_trees + 1))
    own = [[part.sum() for part in training_losses(target, raw, truth)] for raw in scores]
    losses, weights = np.sum(gang.gather(own), axis=0).T

    parts = [(nodes, calibration.slope / n_trees, 0) for nodes in grown]
    in_rounds = np.arange(n_outputs * n_trees).reshape(n_outputs, n_trees).T.ravel()
    forest = Forest(Nodes.combine(parts, len(job.levels), calibration.bias).take(in_rounds))
    return Fitted(forest, (losses / np.maximum(weights, 1e-300)).tolist(), calibration.offset_weight)
