"""Values as unsigned integers in the same order, with room at both ends for missing values.

A split then asks one integer question, `key > threshold`, whatever the input type and the missing rule. Byte codes
are keyed as the float32 of the same value.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from embedforest.trees.native import intrinsic
from embedforest.trees.nodes import MISSING_CODE, MISSING_RIGHT, ZERO, ZERO_IS_MISSING


def threshold_keys(threshold: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The key of the largest value of that input type that doesn't exceed each threshold."""
    if dtype != np.float64:
        with np.errstate(over="ignore"):
            nearest = threshold.astype(np.float32)
            threshold = np.where(nearest > threshold, np.nextafter(nearest, np.float32(-np.inf)), nearest)
    bits = np.abs(threshold).view(f"u{threshold.itemsize}")
    middle = bits.dtype.type(1 << 8 * bits.itemsize - 1)
    return np.where(threshold < 0, middle - bits, middle + bits)


@intrinsic
def key_of(_: Any, value: Any, rule: Any) -> Any:
    """A value's key under a missing rule: a missing value gets the lowest key or the highest."""
    key: Any = types.uint64 if value == types.float64 else types.uint32
    word = ir.IntType(key.bitwidth)
    real = np.float64 if value == types.float64 else np.float32

    def bits_of(number: float) -> ir.Constant:
        return word(int(real(number).view(f"u{word.width // 8}")))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        number, rule = arguments

        def rule_has(flag: int) -> ir.Value:
            return builder.icmp_unsigned("!=", builder.and_(rule, rule.type(flag)), rule.type(0))

        is_code = value == types.uint8
        bits = builder.bitcast(builder.uitofp(number, ir.FloatType()) if is_code else number, word)
        middle = word(1 << word.width - 1)
        size = builder.and_(bits, builder.not_(middle))
        ordered = builder.select(
            builder.icmp_signed("<", bits, word(0)), builder.sub(middle, size), builder.add(middle, size)
        )
        missing = builder.or_(
            builder.icmp_signed(">", size, bits_of(MISSING_CODE - 1 if is_code else np.inf)),
            builder.icmp_signed("<=", size, builder.select(rule_has(ZERO_IS_MISSING), bits_of(ZERO), word(-1))),
        )
        return builder.select(missing, builder.sext(rule_has(MISSING_RIGHT), word), ordered)

    return key(value, rule), emit
