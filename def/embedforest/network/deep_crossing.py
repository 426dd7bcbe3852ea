"""Deep Crossing (figure 2): embedding layers, the stacking layer, residual units and a scoring layer."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from embedforest import spec
from embedforest.features import linear
from embedforest.features.embedding import START_BIAS, Embedding
from embedforest.features.featuriser import Featuriser
from embedforest.model.baseline import DeepLayers
from embedforest.tasks.target import Target

DOT_WEIGHT = 0.5


class ResidualUnit(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, stack: Tensor) -> Tensor:
        return stack + self.up(self.down(stack).relu())


class DeepCrossing(nn.Module):
    """The deep score adds the scoring layer to a learned share of the linear score.

    The head, a linear layer on the stack, is trained beside it and doesn't see the linear score. Otherwise that score
    explains the commonest word pairs away, and the embeddings never find the structure that they have in common.

    The table of sparse weights is a buffer, not a parameter: the loop sums its rows and updates them by index. It
    starts at zero, so a gram or ID that training never meets adds nothing.
    """

    table: Tensor
    dot_pairs: Tensor
    base: Tensor

    def __init__(self, settings: spec.Network, layout: Embedding, featuriser: Featuriser) -> None:
        super().__init__()
        n_numbers, n_outputs = len(layout.number_weights), featuriser.linear_base.shape[1]
        self.layout, self.n_linear = layout, featuriser.n_linear
        self.unstacked = n_numbers * (settings.numbers == "embedded")
        self.register_buffer("table", torch.zeros(layout.table.shape))
        self.register_buffer("dot_pairs", torch.as_tensor(layout.dot_pairs @ [len(layout.bias), 1]), persistent=False)
        self.register_buffer("base", torch.tensor(featuriser.linear_base[-1]), persistent=False)
        self.bias = nn.Parameter(torch.full(layout.bias.shape, START_BIAS))
        self.number_weights = nn.Parameter(torch.randn(layout.number_weights.shape) * 0.3 / max(n_numbers, 1) ** 0.5)
        self.gate = nn.Parameter(torch.ones(()))
        width = layout.head_weights.shape[1] - self.unstacked
        self.units = nn.Sequential(*(ResidualUnit(width, inner) for inner in settings.residual_units))
        self.scoring = nn.Linear(width, n_outputs)
        self.head = nn.Linear(width - self.n_linear, n_outputs) if settings.head else None
        with torch.no_grad():
            self.scoring.weight.mul_(0.1)
            self.scoring.bias.zero_()
            if self.head is not None:
                self.head.bias.zero_()
                # Dot products count from the first step. From a small weight, matching would start on a saddle.
                dots = self.head.weight[:, layout.bias.size : layout.bias.size + len(layout.dot_pairs)]
                dots.copy_((dots.sign() if n_outputs > 1 else dots.new_ones(())) * DOT_WEIGHT)

    def stacking_vector(self, sums: Tensor, dense: Tensor) -> Tensor:
        """Equations 1 and 2, from each sparse field's sum of table rows, (rows, fields, width)."""
        if len(self.number_weights):
            sums = torch.cat([sums, (dense[:, : len(self.number_weights)] @ self.number_weights)[:, None]], dim=1)
        embeddings = (sums + self.bias).relu()
        parts = [embeddings.flatten(1), dense[:, self.unstacked :]]
        if len(self.dot_pairs):
            centred = embeddings - START_BIAS
            parts.insert(1, (centred @ centred.mT).flatten(1).index_select(1, self.dot_pairs))
        return torch.cat(parts, dim=1)

    def forward(self, sums: Tensor, dense: Tensor, linear: Tensor) -> list[Tensor]:
        """The deep score, then the head's if there is one."""
        stack = self.stacking_vector(sums, dense)
        deep = self.base + self.gate * (linear - self.base) + self.scoring(self.units(stack))
        return [deep] if self.head is None else [deep, self.base + self.head(stack[:, : self.head.in_features])]

    def export(self) -> tuple[Embedding, DeepLayers]:
        def array(tensor: Tensor) -> np.ndarray:
            return tensor.detach().cpu().contiguous().numpy().copy()

        layer = self.layout._replace(
            table=array(self.table), bias=array(self.bias), number_weights=array(self.number_weights)
        )
        if self.head is not None:
            unread = [layer.bias.size + len(layer.dot_pairs)] * self.unstacked + [self.head.in_features] * self.n_linear
            head_weights = np.ascontiguousarray(np.insert(array(self.head.weight), unread, 0, axis=1))
            layer = layer._replace(head_weights=head_weights, head_bias=array(self.base + self.head.bias))
        linears = [module for module in self.units.modules() if isinstance(module, nn.Linear)] + [self.scoring]
        biases = [array(each.bias) for each in linears]
        biases[-1] += array(self.base * (1 - self.gate))
        return layer, DeepLayers([array(each.weight.T) for each in linears], biases, array(self.gate))


def row_losses(target: Target, scores: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
    """The differentiable twin of `Target.row_losses`."""
    if target.link == linear.SOFTMAX:
        return functional.cross_entropy(scores, labels.long(), reduction="none")
    if target.link == linear.LOGISTIC:
        return functional.binary_cross_entropy_with_logits(scores[:, 0], labels, reduction="none")
    errors = scores[:, 0] - labels
    if target.by_group:
        sizes = torch.zeros_like(errors).index_add(0, groups, torch.ones_like(errors))
        errors = errors - torch.zeros_like(errors).index_add(0, groups, errors)[groups] / sizes[groups]
    return errors.square()
