"""How every kernel is compiled."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


@cache
def folder_digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()[:8]


def kernel(function: F) -> F:
    """Compile on first use, cache on disk and release the GIL.

    There is no fast-math, so a sum has the same bits for one row as for a batch, and no bounds checks, so arrays
    from a file must be validated first. Numba's cache notices changes only in a kernel's own file, so the cached
    name carries a digest of its folder. A kernel may therefore call only kernels of its own folder.
    """
    return _compiled(function)


def inner_loop(function: F) -> F:
    """A kernel that allocates nothing, and so can skip the atomic reference count of each slice and call."""
    return _compiled(function, _nrt=False)


def _compiled(function: F, **options: Any) -> F:
    function.__qualname__ += f"_{folder_digest(Path(inspect.getfile(function)).parent)}"
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # no folder is writable, so every process compiles for itself
        compiled.enable_caching()
    return cast(F, compiled)
