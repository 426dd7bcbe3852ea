"""One data-parallel training step: Adam for the dense layers, row-wise Adagrad for the table."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.adam import adam
from torch.utils._pytree import tree_map_only

from embedforest import spec
from embedforest.network.batches import Bags, Batch, transpose
from embedforest.network.deep_crossing import DeepCrossing, row_losses
from embedforest.network.exchange import Exchange
from embedforest.tasks.target import Target

STEPS_AHEAD = 16  # prepared together, so that the hosts meet once for them all
ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}
START_SQUARES = 1e-3  # Adagrad's starting sum, in units of one row's squared gradient


def prefetched(items: Iterator[Any]) -> Iterator[Any]:
    """Each item is made in another thread while the one before it is used."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def _product(bags: Bags, matrix: Tensor) -> Tensor:
    columns, starts, values = map(torch.as_tensor, bags)
    if not len(columns):
        return matrix.new_zeros(len(starts), matrix.shape[1])
    return functional.embedding_bag(columns, matrix, starts, mode="sum", per_sample_weights=values)


class Stepper:
    """Gradients are sums over rows, so adding them over workers gives one worker's gradient for the joint batch.

    On a GPU the dense layers run in bf16, batches come from pinned memory, and a step never reads from the device.
    """

    def __init__(self, model: DeepCrossing, settings: spec.Network, target: Target, workers: int, mean_weight: float):
        self.model, self.settings, self.target, self.exchange = model, settings, target, Exchange(workers)
        self.mean_weight, self.device = mean_weight, model.table.device
        self.bf16 = self.ahead = self.device.type == "cuda"
        self.parameters = [parameter for parameter in model.parameters() if parameter.numel()]
        # Each parameter's two moments and step count. The class torch.optim.Adam takes seconds to import the compiler.
        self.adam = [[torch.zeros_like(each), torch.zeros_like(each), each.new_zeros(())] for each in self.parameters]
        self.squares = torch.full((len(model.table),), START_SQUARES, device=self.device)
        self.rate = 1.0  # the share of both learning rates that plateaus have left
        self._tally = np.zeros(len(model.table), np.int32)

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "adam": self.adam, "squares": self.squares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.adam = [[tensor.to(self.device, copy=True) for tensor in each] for each in state["adam"]]
        self.squares.copy_(state["squares"])

    def _on_device(self, arrays: Any) -> Any:
        def send(array: np.ndarray) -> Tensor:
            tensor = torch.from_numpy(array)
            if self.device.type == "cpu":
                return tensor
            with torch.cuda.device(self.device):  # a new thread would pin through GPU 0
                return tensor.pin_memory().to(self.device, non_blocking=True)

        return tree_map_only(np.ndarray, send, arrays)

    def _prepare(self, batches: list[Batch]) -> list[tuple[Batch, Bags, Tensor]]:
        """The host's part of some steps. With the transposed bags, the table's gradient is one more `embedding_bag`."""
        touched = np.zeros((len(batches), len(self._tally)), bool)
        for mask, batch in zip(touched, batches, strict=True):
            mask[batch.sparse.columns] = True
        agreed = zip(batches, self.exchange.rows_of_any(touched), strict=True)
        return self._on_device([(batch, transpose(batch.sparse, rows, self._tally), rows) for batch, rows in agreed])

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The batch's weighted loss for each of the model's scores, and the table sums that they depend on."""
        sparse, dense, linear, labels, weights, groups = self._on_device(batch)
        sums = _product(sparse, self.model.table).requires_grad_(torch.is_grad_enabled())
        fields = sums.view(len(labels), len(self.model.layout.first_rows), sums.shape[1])
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            scores = self.model(fields, dense, linear)
        return torch.stack([row_losses(self.target, each.float(), labels, groups) @ weights for each in scores]), sums

    def steps(self, batches: Iterable[Batch]) -> Iterator[None]:
        """Take a step for each batch. Every worker must have equally many."""
        remaining = iter(batches)
        prepared = map(self._prepare, iter(lambda: list(islice(remaining, STEPS_AHEAD)), []))
        for each in chain.from_iterable(prefetched(prepared) if self.ahead else prepared):
            self._update(*each)
            yield

    def _update(self, batch: Batch, transposed: Bags, rows: Tensor) -> None:
        losses, sums = self.losses(batch)
        self.model.zero_grad()
        (losses.sum() / self.mean_weight).backward()
        assert sums.grad is not None
        learning = [
            (p, p.grad, *state) for p, state in zip(self.parameters, self.adam, strict=True) if p.grad is not None
        ]
        parameters, grads, means, mean_squares, counts = ([each[k] for each in learning] for k in range(5))
        gradients, *dense = self.exchange.summed([_product(transposed, sums.grad), *grads])
        with torch.no_grad():
            rate = self.settings.learning_rate * self.rate
            adam(parameters, dense, means, mean_squares, [], counts, fused=True, lr=rate, **ADAM)
        squares = self.squares.index_select(0, rows) + gradients.norm(dim=1).square() / gradients.shape[1]
        self.squares.index_copy_(0, rows, squares)
        steps = squares.rsqrt()[:, None] * (self.settings.embedding_rate * self.rate)
        self.model.table.index_copy_(
            0, rows, self.model.table.index_select(0, rows).addcmul_(gradients, steps, value=-1)
        )
