"""The fuzzy forest's kernels and tensor path, against autograd on a plain version of equations 6, 8 and 9."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from embedforest import InputError
from embedforest.network import fuzzy_layer
from embedforest.network.fuzzy_layer import CompiledPasses, TensorPasses, forest_scores
from embedforest.network.fuzzy_model import bin_frequencies, split_scales
from embedforest.trees import Forest
from embedforest.trees.fuzzy import FuzzyForest, forest_from_arrays
from embedforest.trees.fuzzy.forest import FuzzySplits
from tests.trees import test_trees_kernels

COLUMNS = 5


def random_nodes(rng, leaves, n_outputs=2):
    """With thresholds between codes, and small leaves."""
    nodes = test_trees_kernels.random_nodes(rng, leaves, COLUMNS, n_outputs)
    splits = nodes.left >= 0
    threshold = (rng.integers(254, size=len(splits)) + 0.5) * splits
    missing = (rng.integers(2, size=len(splits)) * splits).astype(nodes.missing.dtype)
    return replace(nodes, threshold=threshold, missing=missing, value=nodes.value / 5)


def random_bin_indices(rng, rows):
    return np.where(rng.random((rows, COLUMNS)) < 0.1, 255, rng.integers(255, size=(rows, COLUMNS))).astype(np.uint8)


def plain_scores(nodes, rows, threshold, inverse_width, value):
    scores = [torch.full((len(rows),), base, dtype=torch.float64) for base in nodes.base]
    for root, output in zip(nodes.start, nodes.output, strict=False):
        paths = [(root, 1.0)]
        for node, probability in paths:
            if nodes.left[node] < 0:
                scores[output] = scores[output] + value[node] * probability
                continue
            column = rows[:, nodes.feature[node]]
            right = torch.sigmoid(inverse_width[node] * (column - threshold[node]))
            right = torch.where(column == 255, float(nodes.missing[node]), right)
            left = root + nodes.left[node]
            paths += [(left, probability * (1 - right)), (left + 1, probability * right)]
    return torch.stack(scores, dim=1)


def full_scores(forest, bin_indices):
    arrays = (bin_indices, forest.nodes.threshold, forest.inverse_width, forest.nodes.value)
    return plain_scores(forest.nodes, *(torch.tensor(each, dtype=torch.float64) for each in arrays)).numpy()


PASSES = {
    "compiled": lambda structure: CompiledPasses(structure, tolerance=0.0),
    "threads": lambda structure: CompiledPasses(structure, threads=2, tolerance=0.0),
    "tensors": TensorPasses,
}


@pytest.mark.parametrize("passes", PASSES)
@pytest.mark.parametrize("seed", range(3))
def test_scores_and_gradients_equal_autograd_in_float64(passes, seed, monkeypatch):
    monkeypatch.setattr(fuzzy_layer, "CHUNK_VALUES", 3_000)
    rng = np.random.default_rng(seed)
    nodes = random_nodes(rng, [1, 2, 30, 1, 7, 20])
    splits, inverse_width = FuzzySplits(nodes), rng.lognormal(-3, 1, len(nodes.left))
    bin_indices, deltas = random_bin_indices(rng, 131).astype(float), torch.tensor(rng.normal(size=(131, 2)))
    plain = [
        torch.tensor(each, requires_grad=True) for each in (bin_indices, nodes.threshold, inverse_width, nodes.value)
    ]
    ours = [torch.tensor(each, requires_grad=True) for each in (bin_indices, splits.parameters(inverse_width))]
    expected = plain_scores(nodes, *plain)
    found = forest_scores(PASSES[passes](splits.structure), *ours) + torch.tensor(splits.base)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)

    of_rows, of_threshold, of_width, of_value = torch.autograd.grad(expected, plain, deltas)
    by_split = torch.column_stack([of_threshold[splits.node], of_width[splits.node], of_value[splits.children]])
    gradients = torch.autograd.grad(found, ours, deltas)
    torch.testing.assert_close(gradients, (of_rows, by_split), rtol=1e-9, atol=1e-12)
    assert not gradients[0][bin_indices == 255].any()


@pytest.mark.parametrize("passes", ["compiled", "tensors"])
@pytest.mark.parametrize(("leaves", "rows"), [([1, 1], 3), ([4], 0)])
def test_a_forest_without_splits_or_a_batch_without_rows_has_no_gradient(passes, leaves, rows):
    nodes = random_nodes(np.random.default_rng(0), leaves)
    splits, bin_indices = FuzzySplits(nodes), torch.zeros(rows, COLUMNS, dtype=torch.float64, requires_grad=True)
    parameters = torch.tensor(splits.parameters(np.ones(len(nodes.left))), requires_grad=True)
    scores = forest_scores(PASSES[passes](splits.structure), bin_indices, parameters)
    scores.sum().backward()
    assert scores.shape == (rows, 2)
    assert not bin_indices.grad.any()
    assert not parameters.grad.any()


def test_very_large_inverse_widths_give_the_hard_forest():
    rng = np.random.default_rng(0)
    nodes, bin_indices = random_nodes(rng, [1, 40, 9, 300]), random_bin_indices(rng, 500)
    fuzzy = FuzzyForest(nodes, np.full(len(nodes.left), 1e6, np.float32))
    assert fuzzy.predict_binned(bin_indices) == pytest.approx(Forest(nodes).predict_binned(bin_indices), abs=1e-6)


@pytest.mark.parametrize("width", [1, 5, 30])
def test_pruning_keeps_its_bound_and_a_row_scores_alike_in_any_batch(width):
    rng = np.random.default_rng(width)
    nodes, bin_indices = random_nodes(rng, [60] * 20), random_bin_indices(rng, 101)
    fuzzy = FuzzyForest(nodes, (rng.lognormal(0, 0.5, len(nodes.left)) / width).astype(np.float32))
    scores, full = fuzzy.predict_binned(bin_indices), full_scores(fuzzy, bin_indices)
    assert np.abs(scores - full).max() < 1e-4
    assert np.array_equal(np.concatenate([fuzzy.predict_binned(row[None]) for row in bin_indices]), scores)
    for copy in (forest_from_arrays(fuzzy.to_arrays()), pickle.loads(pickle.dumps(fuzzy))):
        assert np.array_equal(copy.predict_binned(bin_indices[::-1]), scores[::-1])

    splits = FuzzySplits(nodes)
    inputs = torch.tensor(bin_indices.astype(float)), torch.tensor(splits.parameters(fuzzy.inverse_width))
    coarse = CompiledPasses(splits.structure, tolerance=0.5).scores(*inputs).numpy() + splits.base
    assert 1e-4 < np.abs(coarse - full).max() < 0.5


def test_a_fuzzy_forest_refuses_what_would_mislead_its_kernels():
    nodes = random_nodes(np.random.default_rng(0), [5])
    ones = np.ones(len(nodes.left), np.float32)
    for wrong in (ones[1:], ones.astype(float), -ones, ones * np.nan):
        with pytest.raises(InputError):
            FuzzyForest(nodes, wrong)
    with pytest.raises(InputError):
        FuzzyForest(replace(nodes, missing=nodes.missing + 2), ones)
    with pytest.raises(InputError):
        FuzzyForest(nodes, ones).predict_binned(np.zeros((1, COLUMNS - 1), np.uint8))


def test_starting_widths_follow_each_columns_scale():
    spread = np.arange(2_000) % 200
    bin_indices = np.column_stack([spread, 80 + spread // 5, np.where(spread < 150, 0, spread), np.full(2_000, 255)])
    scales = split_scales(bin_frequencies(bin_indices), np.arange(4), np.array([99, 99, 0, 7]))
    assert scales.tolist() == [24.5, 4.5, 0.5, 0.5]
