"""How every kernel is compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile on first use, cache on disk and release the GIL.

    There is no fast-math, so a sum has the same bits for one row as for a batch, and no bounds checks, so arrays
    from a file must be validated first. Numba's cache watches only the kernel's own file: after editing something
    that a kernel in another file calls, delete the `__pycache__` folders.
    """
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy")(function))
