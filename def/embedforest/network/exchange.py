"""Summing gradients over workers with one dense all-reduce, which gloo and NCCL both have.

NCCL can't reduce sparse tensors. So the workers' hosts first agree on the table rows that any of their batches touches.
Each worker's gradient for those rows is then a dense matrix of the same shape, and no host waits for a device to learn
a size.
"""

import numpy as np
import torch
from torch import Tensor, distributed


class Exchange:
    def __init__(self, workers: int) -> None:
        self._hosts = distributed.new_group(backend="gloo") if workers > 1 else None

    def rows_of_any(self, touched: np.ndarray) -> list[np.ndarray]:
        """For each step of a mask (steps, table rows), the rows that any worker has set, ascending."""
        if self._hosts is not None and touched.size:
            bits = np.packbits(touched, axis=1)
            distributed.all_reduce(torch.from_numpy(bits), distributed.ReduceOp.BOR, self._hosts)
            touched = np.unpackbits(bits, axis=1).view(bool)
        return [np.flatnonzero(step) for step in touched]

    def summed(self, gradients: list[Tensor]) -> list[Tensor]:
        if self._hosts is None:
            return gradients
        flat = torch.cat([gradient.ravel() for gradient in gradients])
        distributed.all_reduce(flat)
        parts = flat.split([gradient.numel() for gradient in gradients])
        return [part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True)]
