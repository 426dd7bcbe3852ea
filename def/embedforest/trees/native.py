"""Compiling and calling kernels with less overhead than Numba's defaults."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np

Kernel = Callable[[np.ndarray, np.ndarray], None]  # fills its second argument with the scores of its first

# For a kernel's parts, which allocate nothing and which Python never calls: no reference counting and no wrappers.
part: Any = numba.njit(  # type: ignore[call-overload]
    _nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy"
)


def bind(kernel: Any, dtype: np.dtype, *packed: Any) -> Kernel:
    """Compile `kernel(*packed, rows, scores)` for rows of one type, or load it from the disk cache.

    The result checks no types: rows must be a C-contiguous matrix of `dtype`. In return one compiled copy serves
    read-only and writable rows alike, and a call skips the dispatcher, which would cost more than a small forest.
    """
    rows = numba.types.Array(numba.from_dtype(dtype), 2, "C", readonly=True)
    return partial(kernel.compile((*map(numba.typeof, packed), rows, numba.float64[:, ::1])), *packed)
