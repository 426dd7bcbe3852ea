"""A Numba value that holds one float for each of several rows, as portable LLVM vector IR.

A kernel takes a tuple, `like`, whose type says how many lanes there are and of which float. So one source serves a
block of rows, a single row, and the float64 gradient check. No operation mixes lanes but `add_totals` and
`any_above`, so a row's score has the same bits in any company.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model
from numpy.polynomial import Chebyshev, Polynomial

from embedforest.jit import intrinsic

# 2^x is clamped to 2^±MAX_POWER, which is past the precision of a share and keeps products of shares normal.
MAX_POWER = {32: 36.0, 64: 120.0}
# The powers of x in 2^x, within 2e-7 from -0.5 to 0.5.
_SERIES: list[Any] = Chebyshev.interpolate(np.exp2, 5, [-0.5, 0.5]).convert(kind=Polynomial).coef.tolist()
_ROUNDER = 1.5 * 2**23  # adding it leaves a float32's nearest whole number in its low bits
_INT = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.count))


def _pick(builder: Any, vector: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, len(lanes))(list(lanes)))


def _spread(context: Any, builder: Any, kind: Lanes, given: Any, value: Any) -> Any:
    """A number in every lane; lanes stay as they are."""
    if isinstance(given, Lanes):
        return value
    empty = context.get_value_type(kind)(None)
    first = builder.insert_element(empty, context.cast(builder, value, given, kind.dtype), _INT(0))
    return _pick(builder, first, [0] * kind.count)


def _typed(emit: Any, operands: tuple[Any, ...], result: Any = None) -> Any:
    """The signature and code of `emit(builder, *operands)`, where any operand but one may be a plain number."""
    kind = next(each for each in operands if isinstance(each, Lanes))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *(_spread(context, builder, kind, *pair) for pair in zip(operands, values, strict=True)))

    return (result or kind)(*operands), generate


def _call(builder: Any, name: str, *vectors: Any) -> Any:
    kind = vectors[0].type
    name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * len(vectors)), name)
    return builder.call(function, vectors)


def _arithmetic(symbol: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _typed(getattr(ir.IRBuilder, instruction), (a, b))

    def on_lanes(a: Any, b: Any) -> Any:
        return apply(a, b)

    @overload(symbol)
    def _(a: Any, b: Any) -> Any:
        return on_lanes if isinstance(a, Lanes) or isinstance(b, Lanes) else None


for _pair in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul"), (operator.truediv, "fdiv")):
    _arithmetic(*_pair)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _typed(lambda builder, *vectors: _call(builder, "fmuladd", *vectors), (a, b, c))


@intrinsic
def where_above(_: Any, a: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """NaN is above nothing."""

    def emit(builder: Any, a: Any, limit: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", a, limit), then, otherwise)

    return _typed(emit, (a, limit, then, otherwise))


@intrinsic
def any_above(_: Any, a: Any, limit: Any) -> Any:
    def emit(builder: Any, a: Any, limit: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", a, limit), ir.IntType(a.type.count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return _typed(emit, (a, limit), types.boolean)


@intrinsic
def power_of_two(_: Any, power: Any) -> Any:
    bits = power.dtype.bitwidth

    def emit(builder: Any, power: Any) -> Any:
        def every(value: float, kind: Any = power.type) -> Any:
            return kind([value] * kind.count)

        for side, limit in (("<", every(MAX_POWER[bits])), (">", every(-MAX_POWER[bits]))):
            power = builder.select(builder.fcmp_ordered(side, power, limit), power, limit)
        if bits == 64:
            return _call(builder, "exp2", power)
        rounded, whole = builder.fadd(power, every(_ROUNDER)), ir.VectorType(_INT, power.type.count)
        fraction, series = builder.fsub(power, builder.fsub(rounded, every(_ROUNDER))), every(_SERIES[-1])
        for term in reversed(_SERIES[:-1]):
            series = _call(builder, "fmuladd", series, fraction, every(term))
        exponent = builder.shl(builder.bitcast(rounded, whole), every(23, whole))
        return builder.bitcast(builder.add(builder.bitcast(series, whole), exponent), power.type)

    return _typed(emit, (power,))


def _address(context: Any, builder: Any, signature: Any, values: Any, kind: Lanes) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    slot = context.cast(builder, values[1], signature.args[1], types.int64)
    return builder.bitcast(
        builder.gep(data, [builder.mul(slot, slot.type(kind.count))]), context.get_value_type(kind).as_pointer()
    )


@intrinsic
def load(_: Any, array: Any, slot: Any, like: Any) -> Any:
    """Row `slot` of a C-contiguous (slots, lanes) array. Nothing is checked."""
    kind = Lanes(like.dtype, like.count)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, kind), align=4)

    return kind(array, slot, like), generate


@intrinsic
def store(_: Any, array: Any, slot: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values, lanes), align=4)

    return types.void(array, slot, lanes), generate


@intrinsic
def add_totals(_: Any, array: Any, row: Any, four: Any) -> Any:
    """Add the sum of each of four vectors' lanes to a row of a (rows, 4) array. Each needs 8 lanes or more."""
    lanes = four.dtype

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def halved(a: Any, b: Any, run: int) -> Any:
            """Alternate runs of `a` and `b`, in which each lane is the sum of two."""
            starts = [side + at for at in range(0, 8, 2 * run) for side in (0, 8)]
            low, high = ([start + shift + k for start in starts for k in range(run)] for shift in (0, run))
            return builder.fadd(*(builder.shuffle_vector(a, b, ir.VectorType(_INT, 8)(each)) for each in (low, high)))

        def folded(vector: Any, count: int) -> Any:
            while (half := vector.type.count // 2) >= count:
                vector = builder.fadd(
                    _pick(builder, vector, range(half)), _pick(builder, vector, range(half, 2 * half))
                )
            return vector

        a, b, c, d = (folded(builder.extract_value(values[2], k), 8) for k in range(4))
        sums = folded(halved(halved(a, b, 1), halved(c, d, 1), 2), 4)
        address = _address(context, builder, signature, values, Lanes(lanes.dtype, 4))
        builder.store(builder.fadd(builder.load(address, align=4), sums), address, align=4)

    return types.void(array, row, four), generate
