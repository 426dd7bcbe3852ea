"""Deep Crossing (figure 2): embedding layers, the stacking layer, residual units and a scoring layer."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from embedforest.features.embedding import Embedding
from embedforest.serving.baseline import DeepLayers


class ResidualUnit(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, stack: Tensor) -> Tensor:
        return stack + self.up(self.down(stack).relu())


class DeepCrossing(nn.Module):
    """Scores are added to an offset, the linear score, so the embeddings learn what that leaves unexplained.

    The table of sparse weights is a buffer, not a parameter: the loop sums its rows and updates them by index. It
    starts at zero, so a gram or ID that training never meets adds nothing.
    """

    table: Tensor
    dot_pairs: Tensor

    def __init__(self, layout: Embedding, units: list[int], n_outputs: int, dropout: float, skipped: int) -> None:
        """The first `skipped` dense inputs reach the stack only through their embedding."""
        super().__init__()
        self.layout, self.dropout, self.skipped = layout, dropout, skipped
        self.register_buffer("table", torch.zeros(layout.table.shape))
        self.register_buffer("dot_pairs", torch.as_tensor(layout.dot_pairs @ [len(layout.bias), 1]), persistent=False)
        self.bias = nn.Parameter(torch.full(layout.bias.shape, 0.1))
        n_numbers = len(layout.number_weights)
        self.number_weights = nn.Parameter(torch.randn(layout.number_weights.shape) * 0.3 / max(n_numbers, 1) ** 0.5)
        width = layout.head_weights.shape[1] - skipped
        self.units = nn.Sequential(*(ResidualUnit(width, inner) for inner in units))
        self.scoring = nn.Linear(width, n_outputs)
        self.head = nn.Linear(width, n_outputs) if len(layout.head_bias) else None
        with torch.no_grad():
            for layer in filter(None, (self.scoring, self.head)):
                layer.weight.mul_(0.1)
                layer.bias.zero_()

    def stacking_vector(self, sums: Tensor, dense: Tensor) -> Tensor:
        """Equations 1 and 2, from each sparse field's sum of table rows, (rows, fields, width)."""
        if len(self.number_weights):
            sums = torch.cat([sums, (dense[:, : len(self.number_weights)] @ self.number_weights)[:, None]], dim=1)
        embeddings = (sums + self.bias).relu()
        if self.training and self.dropout:
            embeddings = embeddings * ((torch.rand_like(embeddings) >= self.dropout) / (1 - self.dropout))
        parts = [embeddings.flatten(1), dense[:, self.skipped :]]
        if len(self.dot_pairs):
            parts.insert(1, (embeddings @ embeddings.mT).flatten(1).index_select(1, self.dot_pairs))
        return torch.cat(parts, dim=1)

    def forward(self, sums: Tensor, dense: Tensor, offset: Tensor) -> list[Tensor]:
        """The deep score, then the head's if there is one."""
        stack = self.stacking_vector(sums, dense)
        scores = [offset + self.scoring(self.units(stack))]
        return scores if self.head is None else [*scores, offset + self.head(stack)]

    def export(self) -> tuple[Embedding, DeepLayers]:
        def array(tensor: Tensor) -> np.ndarray:
            return tensor.detach().cpu().contiguous().numpy().copy()

        layer = self.layout._replace(
            table=array(self.table), bias=array(self.bias), number_weights=array(self.number_weights)
        )
        if self.head is not None:
            unread = [layer.bias.size + len(layer.dot_pairs)] * self.skipped
            head_weights = np.ascontiguousarray(np.insert(array(self.head.weight), unread, 0, axis=1))
            layer = layer._replace(head_weights=head_weights, head_bias=array(self.head.bias))
        linears = [module for module in self.units.modules() if isinstance(module, nn.Linear)] + [self.scoring]
        return layer, DeepLayers([array(each.weight.T) for each in linears], [array(each.bias) for each in linears])


def row_losses(task: str, scores: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
    """The differentiable twin of `Target.row_losses`."""
    if task == "multiclass":
        return functional.cross_entropy(scores, labels.long(), reduction="none")
    if task == "binary":
        return functional.binary_cross_entropy_with_logits(scores[:, 0], labels, reduction="none")
    errors = scores[:, 0] - labels
    if task == "ranking":
        sizes = torch.zeros_like(errors).index_add(0, groups, torch.ones_like(errors))
        errors = errors - torch.zeros_like(errors).index_add(0, groups, errors)[groups] / sizes[groups]
    return errors.square()
