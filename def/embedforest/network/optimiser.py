"""One data-parallel training step: Adam for the dense layers, row-wise Adagrad for the table."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional

from embedforest import spec
from embedforest.network.batches import Bags, Batch
from embedforest.network.deep_crossing import DeepCrossing, row_losses

START_SQUARES = 1e-3  # Adagrad's starting sum, in units of one row's squared gradient


class Stepper:
    """Gradients are sums over rows, so adding them over workers gives one worker's gradient for the joint batch."""

    def __init__(self, model: DeepCrossing, settings: spec.Network, task: str, workers: int, mean_weight: float):
        self.model, self.settings, self.task, self.workers = model, settings, task, workers
        self.mean_weight, self.device = mean_weight, model.table.device
        self.parameters = [parameter for parameter in model.parameters() if parameter.numel()]
        self.adam = torch.optim.Adam(self.parameters, settings.learning_rate, fused=True)
        self.squares = torch.full((len(model.table),), START_SQUARES, device=self.device)
        self.rate = 1.0  # the share of both learning rates that plateaus have left
        self._summed = torch.zeros_like(model.table) if workers > 1 else None

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "adam": self.adam.state_dict(), "squares": self.squares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.adam.load_state_dict(state["adam"])
        self.squares.copy_(state["squares"])

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def _product(self, bags: Bags, matrix: Tensor) -> Tensor:
        if not len(bags.columns):
            return matrix.new_zeros(len(bags.starts), matrix.shape[1])
        columns, starts, values = map(self._tensor, bags)
        return functional.embedding_bag(columns, matrix, starts, mode="sum", per_sample_weights=values)

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The batch's weighted loss for each of the model's scores, and the table sums that they depend on."""
        sums = self._product(batch.sparse, self.model.table).requires_grad_(torch.is_grad_enabled())
        fields = sums.view(len(batch.labels), len(self.model.layout.first_rows), sums.shape[1])
        dense, linear, labels, weights, groups = map(self._tensor, batch[3:])
        scores = self.model(fields, dense, linear)
        return torch.stack([row_losses(self.task, each, labels, groups) @ weights for each in scores]), sums

    def step(self, batch: Batch) -> None:
        losses, sums = self.losses(batch)
        self.adam.zero_grad()
        (losses.sum() / self.mean_weight).backward()
        assert sums.grad is not None
        rows, gradients = self._tensor(batch.touched), self._product(batch.transposed, sums.grad)
        if self.workers > 1:
            rows, gradients = self._exchange(rows, gradients)
        self.adam.param_groups[0]["lr"] = self.settings.learning_rate * self.rate
        self.adam.step()
        squares = self.squares.index_select(0, rows) + gradients.square().mean(dim=1)
        self.squares.index_copy_(0, rows, squares)
        gradients *= (squares.rsqrt() * (self.settings.embedding_rate * self.rate))[:, None]
        self.model.table.index_copy_(0, rows, self.model.table.index_select(0, rows).sub_(gradients))

    def _exchange(self, rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """Sum all workers' gradients, using only dense tensors: NCCL can't reduce sparse ones.

        A table row that several workers touched comes back several times, each with the whole sum.
        """
        dense = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        counts = gradients.new_zeros(self.workers)
        counts[distributed.get_rank()] = len(rows)
        flat = torch.cat([*(grad.ravel() for grad in dense), counts])
        distributed.all_reduce(flat)
        *summed, counts = flat.split([*(grad.numel() for grad in dense), self.workers])
        for grad, total in zip(dense, summed, strict=True):
            grad.copy_(total.view_as(grad))
        sizes = counts.long().tolist()
        if not max(sizes):
            return rows, gradients
        # Row numbers ride along as one more float column, bit for bit.
        message = gradients.new_zeros(max(sizes), gradients.shape[1] + 1)
        message[: len(rows), 1:], message[: len(rows), 0] = gradients, rows.int().view(torch.float32)
        messages = [torch.empty_like(message) for _ in sizes]
        distributed.all_gather(messages, message)
        assert self._summed is not None
        everyone = []
        for received, size in zip(messages, sizes, strict=True):
            everyone.append(received[:size, 0].contiguous().view(torch.int32).long())
            self._summed.index_add_(0, everyone[-1], received[:size, 1:].contiguous())
        rows = torch.cat(everyone)
        gradients = self._summed.index_select(0, rows)
        self._summed.index_fill_(0, rows, 0)
        return rows, gradients
