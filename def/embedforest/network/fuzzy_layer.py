"""The fuzzy forest as a differentiable torch function: compiled kernels on a CPU, tensor operations elsewhere."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from embedforest.trees.fuzzy import kernels
from embedforest.trees.fuzzy.forest import LANES, TOLERANCE
from embedforest.trees.fuzzy.kernels import COLUMN, LEFT, RIGHT, Structure
from embedforest.trees.nodes import MISSING_BIN

ROWS_A_THREAD = 64
CHUNK_VALUES = 1 << 26  # rows x splits that the tensor path holds at once


class Passes(Protocol):
    """`rows` is (rows, columns), with 255 for missing, and `parameters` is (splits, 4), as in `FuzzySplits`."""

    def scores(self, rows: Tensor, parameters: Tensor) -> Tensor: ...

    def gradients(self, rows: Tensor, parameters: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the rows and of the parameters."""


class CompiledPasses:
    def __init__(self, structure: Structure, threads: int = 1, tolerance: float = TOLERANCE) -> None:
        self.structure, self.threads, self.tolerance = structure, threads, tolerance

    def _shared(self, kernel: Any, parameters: Tensor, *by_row: Tensor) -> list[Any]:
        """The kernel's result for each thread's rows."""
        table = kernels.pack(self.structure, parameters.detach().contiguous().numpy(), self.tolerance)
        like, threads = (table.dtype.type(0),) * LANES, max(min(self.threads, len(by_row[0]) // ROWS_A_THREAD), 1)
        shares = zip(*(np.array_split(each.detach().contiguous().numpy(), threads) for each in by_row), strict=True)
        if threads == 1:
            return [kernel(self.structure, table, like, *next(shares))]
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(lambda arrays: kernel(self.structure, table, like, *arrays), shares))

    def scores(self, rows: Tensor, parameters: Tensor) -> Tensor:
        return torch.from_numpy(np.concatenate(self._shared(kernels.forward, parameters, rows))).to(rows.dtype)

    def gradients(self, rows: Tensor, parameters: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor]:
        of_parameters, of_rows = zip(*self._shared(kernels.backward, parameters, rows, deltas), strict=True)
        return torch.from_numpy(np.concatenate(of_rows)), torch.from_numpy(np.sum(of_parameters, axis=0))


class TensorPasses(nn.Module):
    """Each depth of all trees at once, as (splits, rows) matrices, for any device.

    Nothing is pruned: finding the live rows would make the host wait for the device. The steps and their shapes depend
    only on the forest and the number of rows.
    """

    order: Tensor  # the splits, by depth
    column: Tensor
    output: Tensor
    missing_right: Tensor
    branches: Tensor  # (splits, 2): each child's place in `order`; a leaf's is one past the end

    def __init__(self, structure: Structure) -> None:
        super().__init__()
        links, n_splits = structure.links.astype(np.int64), len(structure.links)
        tree = np.repeat(np.arange(len(structure.output)), np.diff(structure.first))
        slots = links[:, [LEFT, RIGHT]]
        children, levels = np.where(slots, structure.first[tree, None] + slots - 1, n_splits), [structure.first[:-1]]
        while len(below := children[levels[-1]][slots[levels[-1]] > 0]):
            levels.append(below)
        order, ends = np.concatenate(levels), np.cumsum([len(level) for level in levels]).tolist()
        self.levels, self.n_outputs = list(map(slice, [0, *ends], ends)), structure.n_outputs
        for name, array in {
            "order": order,
            "column": links[order, COLUMN],
            "output": structure.output,
            "missing_right": structure.missing_right[order, None],
            "branches": np.append(np.argsort(order), n_splits)[children[order]],
        }.items():
            self.register_buffer(name, torch.as_tensor(array), persistent=False)

    def _chunks(self, by_row: Tensor) -> tuple[Tensor, ...]:
        return by_row.split(max(CHUNK_VALUES // max(len(self.order), 1), 1))

    def _upward(self, rows: Tensor, ordered: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each split's distance from its split value, its right share, its subtree's score, and right less left."""
        threshold, inverse_width, left_value, right_value = ordered.T[..., None]
        values = rows.T.contiguous()[self.column]
        distance = values - threshold
        right = torch.where(values == MISSING_BIN, self.missing_right, (distance * inverse_width).sigmoid_())
        below, gap = rows.new_zeros(len(self.order) + 1, len(rows)), torch.empty_like(right)
        for level in reversed(self.levels):
            on_left = below[self.branches[level, 0]].add_(left_value[level])
            gap[level] = below[self.branches[level, 1]].add_(right_value[level]).sub_(on_left)
            below[level] = on_left.addcmul_(right[level], gap[level])
        return distance, right, below, gap

    def scores(self, rows: Tensor, parameters: Tensor) -> Tensor:
        ordered, scores = parameters[self.order], []
        for chunk in self._chunks(rows):
            by_tree = self._upward(chunk, ordered)[2][self.levels[0]]
            scores.append(rows.new_zeros(self.n_outputs, len(chunk)).index_add_(0, self.output, by_tree).T)
        return torch.cat(scores)

    def gradients(self, rows: Tensor, parameters: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor]:
        ordered, sums, of_rows = parameters[self.order], torch.zeros_like(parameters), []
        for chunk, chunk_deltas in zip(self._chunks(rows), self._chunks(deltas), strict=True):
            distance, right, weight, gap = self._upward(chunk, ordered)  # the subtrees' scores are written over
            weight[self.levels[0]] = chunk_deltas.T[self.output]
            for level in self.levels:
                to_right = weight[level] * right[level]
                weight[self.branches[level, 0]] = weight[level] - to_right
                weight[self.branches[level, 1]] = to_right
            to_right = weight[:-1] * right
            to_left = weight[:-1] - to_right
            pull = gap.mul_(to_left).mul_(right)
            sums += torch.stack([each.sum(dim=1) for each in (pull, distance.mul_(pull), to_left, to_right)], dim=1)
            of_rows.append(torch.zeros_like(chunk.T).index_add_(0, self.column, pull.mul_(ordered[:, 1:2])).T)
        sums[:, 0] *= -ordered[:, 1]
        sums[:, 2:] *= self.branches == len(self.order)
        return torch.cat(of_rows), torch.empty_like(sums).index_copy_(0, self.order, sums)


class _ForestLayer(torch.autograd.Function):
    """Only the inputs are kept for the backward pass, so memory doesn't grow with rows x nodes."""

    @staticmethod
    def forward(context: Any, passes: Passes, rows: Tensor, parameters: Tensor) -> Tensor:
        context.passes = passes
        context.save_for_backward(rows, parameters)
        return passes.scores(rows, parameters)

    @staticmethod
    def backward(context: Any, deltas: Tensor) -> Any:  # type: ignore[override]
        return None, *context.passes.gradients(*context.saved_tensors, deltas)


def forest_scores(passes: Passes, rows: Tensor, parameters: Tensor) -> Tensor:
    """Equation 9, without the forest's base."""
    return _ForestLayer.apply(passes, rows, parameters)
