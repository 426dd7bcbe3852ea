"""How every kernel is compiled, and the one intrinsic that several folders use."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba.extending
from llvmlite import ir
from numba.core import cgutils

F = TypeVar("F", bound=Callable[..., Any])
LINE_BYTES = 64  # of the processor's cache
intrinsic: Any = numba.extending.intrinsic  # its own annotations count the typing context as an argument


@cache
def folder_digest(folder: Path) -> str:
    above = folder_digest(folder.parent) if Path(__file__).parent in folder.parent.parents else ""
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    return hashlib.sha256(above.encode() + sources).hexdigest()[:8]


def kernel(function: F) -> F:
    """Compile on first use, cache on disk and release the GIL.

    There is no fast-math, so a sum has the same bits for one row as for a batch, and no bounds checks, so arrays
    from a file must be validated first. Numba's cache notices changes only in a kernel's own file, so the cached
    name carries a digest of its folder, and of the one above if that is a subfolder. A kernel may therefore call only
    kernels of those folders.
    """
    return _compiled(function)


def inner_loop(function: F) -> F:
    """A kernel that allocates nothing, and so can skip the atomic reference count of each slice and call."""
    return _compiled(function, _nrt=False)


def inlined(function: F) -> F:
    """An inner loop that is compiled into its callers, for one whose arguments cost more to pass than its work."""
    return _compiled(function, _nrt=False, forceinline=True)


def _compiled(function: F, **options: Any) -> F:
    function.__qualname__ += f"_{folder_digest(Path(inspect.getfile(function)).parent)}"
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # no folder is writable, so every process compiles for itself
        compiled.enable_caching()
    return cast(F, compiled)


class Bound:
    """A kernel with its first arguments fixed, for calls whose last argument always has the type of `like`.

    It skips Numba's choice of a signature, which for tuples of many arrays takes microseconds.
    """

    def __init__(self, function: Any, *arguments: Any, like: Any) -> None:
        self._rebuild = partial(Bound, function, *arguments, like=like)
        self.call = partial(function.compile(tuple(map(numba.typeof, (*arguments, like)))), *arguments)

    def __reduce__(self) -> tuple[Callable[[], "Bound"], tuple[()]]:
        return self._rebuild, ()


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    address, number = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [address, number, number, number])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(pointer, address), number(0), number(3), number(1)])


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading the element at a flat offset. It may lie outside the array.

    It is only a hint, so a stale copy in a kernel's cache changes no result.
    """

    def emit(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        emit_prefetch(builder, builder.gep(data, [context.cast(builder, arguments[1], offset, numba.int64)]))

    return numba.void(array, offset), emit
