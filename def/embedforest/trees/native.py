"""Calling a kernel without Numba's dispatcher."""

from collections.abc import Callable
from typing import Any

import numba.extending
import numpy as np

Scorer = Callable[[np.ndarray, np.ndarray], None]  # fills its second argument with the scores of its first
intrinsic: Any = numba.extending.intrinsic  # its own annotations count the typing context as an argument


def bind(kernel: Any, dtype: np.dtype, *packed: Any) -> Scorer:
    """Compile `kernel(rows, scores, *packed)` for rows of one type, or load it from the disk cache.

    The result checks no types: rows must be a C-contiguous matrix of `dtype`. In return one compiled copy serves
    read-only and writable rows alike, and a call skips the dispatcher, which would cost more than a small forest.
    """
    rows = numba.types.Array(numba.from_dtype(dtype), 2, "C", readonly=True)
    compiled = kernel.compile((rows, numba.float64[:, ::1], *map(numba.typeof, packed)))
    return lambda rows, scores: compiled(rows, scores, *packed)
