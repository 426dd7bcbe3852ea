"""Float sums in vector registers, as portable LLVM IR.

Without fast-math the compiler won't vectorise a sum, and with it the order of additions could differ between
machines, moving a value across a bin edge. Here the order is spelled out, so every CPU gives the same bits.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from embedforest.jit import inner_loop, intrinsic

LANES = 8  # embedding widths are multiples of this
_WIDE = 4 * LANES


def _vector_at(builder: Any, data: Any, index: Any, lanes: int) -> Any:
    return builder.bitcast(builder.gep(data, [index]), ir.VectorType(ir.FloatType(), lanes).as_pointer())


def _arrays(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    return [
        context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def _column_summer(lanes: int) -> Any:
    @intrinsic
    def sum_columns(_: Any, table: Any, origin: Any, rows: Any, factors: Any, out: Any, at: Any) -> Any:
        """out[at:at + lanes] = the sum over r of factors[r] * table[rows[r]], read from flat place `origin` on."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            table, origin, rows, factors, out, at = _arrays(context, builder, signature, arguments)
            vector = ir.VectorType(ir.FloatType(), lanes)
            total = cgutils.alloca_once_value(builder, vector(None))
            width = builder.extract_value(table.shape, 1)
            with cgutils.for_range(builder, rows.nitems) as loop:
                row = builder.sext(builder.load(builder.gep(rows.data, [loop.index])), width.type)
                place = builder.add(origin, builder.mul(row, width))
                term = builder.load(_vector_at(builder, table.data, place, lanes), align=4)
                if isinstance(signature.args[3], types.Array):
                    factor = builder.load(builder.gep(factors.data, [loop.index]))
                    first = builder.insert_element(vector(None), factor, ir.IntType(32)(0))
                    everywhere = ir.VectorType(ir.IntType(32), lanes)(None)
                    term = builder.fmul(term, builder.shuffle_vector(first, first, everywhere))
                builder.store(builder.fadd(builder.load(total), term), total)
            builder.store(builder.load(total), _vector_at(builder, out.data, at, lanes), align=4)

        return types.none(table, types.int64, rows, factors, out, types.int64), generate

    return sum_columns


_sum_wide, _sum_narrow = _column_summer(_WIDE), _column_summer(LANES)


@inner_loop
def sum_rows(table: np.ndarray, first_row: int, rows: np.ndarray, factors: np.ndarray | None, out: np.ndarray) -> None:
    """Write the sum of table[first_row + rows], each times its factor if there are any, to the start of `out`."""
    width = table.shape[1]
    wide = width - width % _WIDE
    for at in range(0, wide, _WIDE):
        _sum_wide(table, first_row * width + at, rows, factors, out, at)
    for at in range(wide, width, LANES):
        _sum_narrow(table, first_row * width + at, rows, factors, out, at)


@intrinsic
def _dot_vectors(_: Any, a: Any, b: Any, n_vectors: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b, n_vectors = _arrays(context, builder, signature, arguments)
        total = cgutils.alloca_once_value(builder, ir.VectorType(ir.FloatType(), LANES)(None))
        with cgutils.for_range(builder, n_vectors) as loop:
            place = builder.mul(loop.index, loop.index.type(LANES))
            left, right = (builder.load(_vector_at(builder, x.data, place, LANES), align=4) for x in (a, b))
            builder.store(builder.fadd(builder.load(total), builder.fmul(left, right)), total)
        sums = [builder.extract_element(builder.load(total), ir.IntType(32)(lane)) for lane in range(LANES)]
        while len(sums) > 1:
            sums = [builder.fadd(x, y) for x, y in zip(sums[::2], sums[1::2], strict=True)]
        return sums[0]

    return types.float32(a, b, types.int64), generate


@inner_loop
def dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    """The dot product of contiguous float32 `a` with the start of `b`."""
    total = _dot_vectors(a, b, len(a) // LANES)
    for j in range(len(a) - len(a) % LANES, len(a)):
        total += a[j] * b[j]
    return total
