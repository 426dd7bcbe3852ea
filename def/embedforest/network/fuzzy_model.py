"""The model of the third step (section 5.3): the embedding layers under a fuzzy forest, all trainable."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from embedforest.features.embedding import EMBEDDING_BINS, Embedding
from embedforest.features.quantising import MAX_BINS, MISSING
from embedforest.features.vectors import LANES
from embedforest.model.model import Model
from embedforest.model.terms import ForestTerm, HeadTerm
from embedforest.network.batches import Examples
from embedforest.network.deep_crossing import DeepCrossing
from embedforest.network.fuzzy_layer import CompiledPasses, Passes, TensorPasses, forest_scores
from embedforest.trees.fuzzy.forest import FuzzySplits

FAR = 1e4  # the split value of a split that only sets missing values apart
NEAR_SHARE = 0.5  # see `split_scales`
# Adam moves every parameter at one pace, so each is stored in the unit that suits it.
SHIFT_UNIT = 15.0  # of the split's scale
WIDTH_UNIT = 50.0  # of the inverse width's logarithm
LEAF_UNIT = 5.0  # of the score, shared among an output's trees


def bin_frequencies(bin_indices: np.ndarray) -> np.ndarray:
    """(columns, bins): how often each column takes each bin, missing aside."""
    return np.array([np.bincount(column, minlength=MISSING + 1)[:MISSING] for column in bin_indices.T])


def split_scales(counts: np.ndarray, column: np.ndarray, below: np.ndarray) -> np.ndarray:
    """The scale of each split's column about its split value, which lies above the bin index `below`.

    It is the distance within which lie half as many rows as the column has on the split's smaller side. A standard
    deviation would blur a value that most rows share, such as a count of zero, into its neighbours.
    """
    pairs, inverse = np.unique(np.column_stack([column, below.clip(0, MAX_BINS - 1)]), axis=0, return_inverse=True)
    (column, below), under = pairs.T, np.pad(counts.cumsum(axis=1), ((0, 0), (1, 0)))
    wanted = np.minimum(under[column, below + 1], under[column, -1] - under[column, below + 1]) * NEAR_SHARE
    scales = np.full(len(pairs), 0.5)
    for reach in range(1, MAX_BINS // 2):
        near = under[column, np.minimum(below + 1 + reach, MAX_BINS)] - under[column, np.maximum(below + 1 - reach, 0)]
        scales += near < wanted
    return scales[inverse.ravel()]


def _no_embedding() -> Embedding:
    floats, whole = np.zeros((0, LANES), np.float32), np.zeros(0, np.int64)
    return Embedding(
        floats, whole, whole, floats, floats, whole, np.zeros((0, MAX_BINS + 1), np.float32), whole.reshape(0, 2),
        np.zeros((0, 0), np.float32), np.zeros(0, np.float32),
    )  # fmt: skip


def with_fixed_score(start: Model, read: Callable[[], Examples]) -> Examples:
    """Examples whose `linear` is the sum of the terms that the third step doesn't train: all but the head and forest.

    Those terms are given the tabular columns only, since the embeddings change.
    """
    encoded, labelled = read()
    batch = replace(start, embedding=None).encoded_batch(encoded, {})
    fixed = np.zeros_like(encoded.linear)
    for term in start.terms:
        if not isinstance(term, HeadTerm | ForestTerm):
            fixed += term.score(batch)
    return Examples(encoded._replace(linear=fixed), labelled)


class FuzzyModel(DeepCrossing):
    """It starts as a two-step model whose splits are softened, and keeps Deep Crossing's layers up to the stack.

    The forest reads the same bin indices as when it is served. Gradients pass through the rounding as if it weren't
    there. Batches are made from `with_fixed_score` examples and with `reading`, whose dense inputs end with the tabular
    columns' bin indices.
    """

    head_weights: nn.Parameter
    head_bias: nn.Parameter
    scale: Tensor
    start: Tensor  # (splits, 4), with inverse widths of one over each split's scale
    units: Tensor  # type: ignore[assignment]
    sharpness: Tensor  # multiplies every inverse width

    def __init__(self, start: Model, counts: np.ndarray, threads: int, on_gpu: bool) -> None:
        layer, nodes, n_tabular = start.embedding or _no_embedding(), start.forest.nodes, start.featuriser.n_columns
        nn.Module.__init__(self)
        self.two_step, self.layout, self.unstacked = start, layer, 0
        self.head_term_weight = sum(term.weight for term in start.terms if isinstance(term, HeadTerm))
        identity = np.tile(np.arange(MAX_BINS + 1, dtype=np.float32), (n_tabular, 1))
        self.reading = layer._replace(
            dense_columns=np.append(layer.dense_columns, np.arange(n_tabular)),
            dense_values=np.concatenate([layer.dense_values, identity]),
        )
        self.register_buffer("table", torch.tensor(layer.table))
        for name in ("bias", "number_weights", "head_weights", "head_bias"):
            self.register_parameter(name, nn.Parameter(torch.tensor(getattr(layer, name))))

        # A split value lies midway between the two bin indices that it separates.
        top = np.append(start.featuriser.bin_counts, np.full(layer.n_columns, EMBEDDING_BINS))[nodes.feature] - 1
        middle = np.where(nodes.threshold < 0, -FAR, np.floor(nodes.threshold) + 0.5)
        middle = np.where(nodes.threshold >= top, FAR, middle) * (nodes.feature >= 0)
        self.splits = FuzzySplits(replace(nodes, threshold=middle))
        parameters = self.splits.parameters(1 / split_scales(counts, nodes.feature, middle.astype(np.int64)))
        leaf_unit = LEAF_UNIT * start.forest.n_outputs / max(start.forest.n_trees, 1)
        units = np.tile([SHIFT_UNIT, WIDTH_UNIT, leaf_unit, leaf_unit], (len(parameters), 1))
        units[:, 0] /= parameters[:, 1]
        self.register_buffer("dot_pairs", torch.as_tensor(layer.dot_pairs @ [len(layer.bias), 1]), persistent=False)
        fixed = {"scale": start.embedding_scale, "start": parameters, "units": units, "base": self.splits.base}
        for name, array in fixed.items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32), persistent=False)
        self.register_buffer("sharpness", torch.ones(()))
        self.moves = nn.Parameter(torch.zeros(parameters.shape))
        self.passes: Passes = (
            TensorPasses(self.splits.structure) if on_gpu else CompiledPasses(self.splits.structure, threads)
        )

    def forest_parameters(self) -> Tensor:
        moves = self.moves * self.units
        inverse_width = self.start[:, 1:2] * moves[:, 1:2].clamp(-10, 10).exp() * self.sharpness
        return torch.cat([self.start[:, :1] + moves[:, :1], inverse_width, self.start[:, 2:] + moves[:, 2:]], 1)

    def forward(self, sums: Tensor, dense: Tensor, linear: Tensor) -> list[Tensor]:
        with torch.autocast(dense.device.type, enabled=False):  # bfloat16 would move values across bin edges
            n_dense = len(self.layout.dense_columns)
            bin_indices, score = dense[:, n_dense:], self.base + linear
            if self.two_step.embedding is not None:
                stack = self.stacking_vector(sums, dense[:, :n_dense])
                head = functional.linear(stack, self.head_weights, self.head_bias)
                values = torch.cat([stack[:, : stack.shape[1] - n_dense], head], dim=1)
                positions = ((values - self.scale[0]) * self.scale[1]).clamp(0, EMBEDDING_BINS - 1)
                bin_indices = torch.cat(
                    [bin_indices, positions.detach().ceil() + (positions - positions.detach())], dim=1
                )
                if self.head_term_weight:
                    score = score + self.head_term_weight * head
            else:
                score = score + sums.sum()  # there are none, but the optimiser asks for their gradient
            return [score + forest_scores(self.passes, bin_indices, self.forest_parameters())]

    def served(self) -> Model:
        def array(tensor: Tensor) -> np.ndarray:
            return tensor.detach().cpu().numpy().copy()

        learned = ("table", "bias", "number_weights", "head_weights", "head_bias")
        layer = self.two_step.embedding and self.layout._replace(
            **{name: array(getattr(self, name)) for name in learned}
        )
        return replace(self.two_step, embedding=layer).with_forest(self.splits.forest(array(self.forest_parameters())))
