"""The fuzzy forest's kernels against autograd, and their serving latency, on 678 trees of 128 leaves.

    python -m benchmarks.network.third_step WORK [--rows 256] [--device cuda]

WORK caches the forest, which is that of `forest_speed.py`. Everything runs on one thread, in float32.
"""

import argparse
import time
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

import lightgbm
import numpy as np
import torch

from benchmarks.trees.models import model_file, stacking_vectors
from embedforest.features.embedding import EMBEDDING_BINS
from embedforest.network.fuzzy_layer import CompiledPasses, TensorPasses, forest_scores
from embedforest.network.fuzzy_model import bin_frequencies, split_scales
from embedforest.network.refining import START_WIDTHS
from embedforest.reporting.tables import print_table
from embedforest.trees import Forest
from embedforest.trees.fuzzy import FuzzyForest
from embedforest.trees.fuzzy.forest import FuzzySplits


def coded_forest(work, n_rows):
    """The forest and rows on an even grid of bin indices, as embeddings are served."""
    nodes = Forest.from_lightgbm(lightgbm.Booster(model_file=model_file("678x128", work, None))).nodes
    values = stacking_vectors(n_rows, seed=2)[0]
    step = values.max(axis=0) / (EMBEDDING_BINS - 1)
    threshold = np.where(nodes.feature < 0, 0, np.floor(nodes.threshold / step[nodes.feature]) + 0.5)
    return replace(nodes, threshold=threshold), np.ceil(values / step).astype(np.uint8)


def plain_autograd(splits, device):
    """Equations 6, 8 and 9 as they are written: each leaf's product along its path. Leaves of one depth go together."""
    nodes, n_splits, groups = splits.nodes, len(splits.node), []
    place, paths = np.zeros(len(nodes.left), np.int64), {root: [] for root in nodes.start[:-1]}
    place[splits.node] = np.arange(n_splits)
    for parents, lefts in nodes.levels():
        leaves = []
        for parent, left in zip(parents, lefts, strict=True):
            for side in (0, 1):
                paths[left + side] = [*paths[parent], place[parent] + side * n_splits]
                leaves += [paths[left + side]] * int(nodes.left[left + side] < 0)
        groups += [torch.tensor(leaves, device=device)] if leaves else []
    columns = torch.as_tensor(nodes.feature[splits.node], device=device).long()

    def scores(rows, parameters):
        right = torch.sigmoid(parameters[:, 1:2] * (rows.T.contiguous().index_select(0, columns) - parameters[:, :1]))
        shares, values = torch.cat([1 - right, right]), parameters[:, 2:].T.flatten()
        total = 0
        for steps in groups:
            along = shares.index_select(0, steps.T.flatten()).unflatten(0, steps.T.shape).unbind()
            total = total + values[steps[:, -1]] @ reduce(torch.mul, along)
        return total[:, None]

    return scores


def shared_autograd(splits, device):
    """The same a depth of all trees at a time, so that paths share their products: O(nodes) a row, like ours."""
    nodes, place = splits.nodes, np.zeros(len(splits.nodes.left), np.int64)
    place[splits.node] = np.arange(len(splits.node))
    bin_counts = [
        (place[parent], nodes.feature[parent], np.flatnonzero(nodes.left[np.column_stack([left, left + 1])] >= 0))
        for parent, left in nodes.levels()
    ]
    bin_counts = [[torch.as_tensor(each, device=device).long() for each in level] for level in bin_counts]

    def scores(rows, parameters):
        by_column, total, reach = rows.T.contiguous(), 0, 1
        for numbers, columns, inner in bin_counts:
            level = parameters.index_select(0, numbers)
            right = torch.sigmoid(level[:, 1:2] * (by_column.index_select(0, columns) - level[:, :1]))
            children = torch.stack([reach * (1 - right), reach * right], dim=1).flatten(0, 1)
            total, reach = total + level[:, 2:].flatten() @ children, children.index_select(0, inner)
        return total[:, None]

    return scores


def step(scores, rows, parameters, rows_at_a_time):
    """Forward and backward. Returns the parameters' gradient, on the host."""
    parameters.grad = None
    for chunk in rows.split(rows_at_a_time):
        scores(chunk.detach().requires_grad_(), parameters).sigmoid().sum().backward()
    return parameters.grad.cpu()


def best_us(function, n_rows, repeats=3):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return min(times) / n_rows * 1e6


def training_row(forest, bin_indices, device):
    splits = FuzzySplits(forest.nodes)
    rows = torch.tensor(bin_indices, dtype=torch.float32, device=device)
    parameters = torch.tensor(splits.parameters(forest.inverse_width), dtype=torch.float32, device=device)
    parameters.requires_grad_()
    passes = CompiledPasses(splits.structure) if device == "cpu" else TensorPasses(splits.structure).to(device)
    ours = partial(step, partial(forest_scores, passes), rows, parameters, len(rows))
    found, plain = ours(), plain_autograd(splits, device)
    row = {"ours_us": best_us(ours, len(rows))}
    some, sizes = (rows[:128], (16, 64)) if device == "cpu" else (rows, (len(rows),))
    for name, scores in {"plain": plain, "shared": shared_autograd(splits, device)}.items():
        row[f"{name}_us"] = min(best_us(partial(step, scores, some, parameters, n), len(some), 2) for n in sizes)
        row[f"{name} / ours"] = f"{row[f'{name}_us'] / row['ours_us']:.1f}"
    expected = step(plain, rows, parameters, sizes[-1])
    return row | {"gradient error": f"{(found - expected).norm() / expected.norm():.0e}"}


def serving_row(forest, bin_indices, exact=None):
    scores, singles = forest.predict_binned(bin_indices), bin_indices[:100, None]
    forest.predict_binned(singles[0])
    return {
        "batch_us": best_us(lambda: forest.predict_binned(bin_indices), len(bin_indices)),
        "one_row_us": best_us(lambda: [forest.predict_binned(row) for row in singles], len(singles)),
        "largest error": "" if exact is None else f"{np.abs(scores[: len(exact)] - exact).max():.0e}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rows", type=int, default=256, help="a training batch")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # products of small shares would otherwise slow autograd down
    nodes, bin_indices = coded_forest(options.work, max(options.rows, 2_048))
    scales = split_scales(bin_frequencies(bin_indices), nodes.feature, nodes.threshold.astype(np.int64))
    training, serving = [], [{"width": "hard"} | serving_row(Forest(nodes), bin_indices)]
    for width in (START_WIDTHS[-1], START_WIDTHS[0]):
        forest = FuzzyForest(nodes, (1 / (width * scales)).astype(np.float32))
        splits = FuzzySplits(nodes)
        inputs = torch.tensor(bin_indices[:128].astype(float)), torch.tensor(splits.parameters(forest.inverse_width))
        exact = shared_autograd(splits, "cpu")(*inputs).numpy() + splits.base
        serving.append({"width": str(width)} | serving_row(forest, bin_indices, exact))
        training.append({"width": str(width)} | training_row(forest, bin_indices[: options.rows], options.device))
    print_table(training, "µs a row, forward and backward. Autograd has the best of two chunk sizes.")
    print_table(serving, "µs a row, from bin indices. The error is against the sum over every leaf, in float64.")


if __name__ == "__main__":
    main()
