"""Values as unsigned integers in the same order, with room at both ends for missing values.

A split then asks one integer question, `key > threshold`, whatever the input type and the missing rule. A key is as
wide as its value. A bin index has room at one end only, so where missing goes left it is stored one higher, which
wraps 255 round to 0.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from embedforest.jit import intrinsic
from embedforest.trees.nodes import MISSING_BIN, MISSING_RIGHT, ZERO, ZERO_IS_MISSING


def round_down(threshold: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The largest float of that type that doesn't exceed each threshold, which splits such floats the same way."""
    with np.errstate(over="ignore"):
        nearest = threshold.astype(dtype)
        return np.where(nearest > threshold, np.nextafter(nearest, dtype.type(-np.inf)), nearest)


def threshold_keys(threshold: np.ndarray, rule: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Each split's threshold as a key, and whether its children must swap places.

    No byte is below every key, so a split that sends every bin right becomes one that sends them all left.
    """
    if dtype == np.uint8:
        key = np.floor(np.clip(threshold, -1, MISSING_BIN - 1)).astype(np.int16) + (rule & MISSING_RIGHT == 0)
        return key.astype(np.uint8), key < 0
    bits = np.abs(round_down(threshold, dtype)).view(f"u{dtype.itemsize}")
    middle = bits.dtype.type(1 << 8 * dtype.itemsize - 1)
    return np.where(threshold < 0, middle - bits, middle + bits), np.zeros(len(bits), bool)


@intrinsic
def key_of(_: Any, value: Any, rule: Any) -> Any:
    """A value's key under a missing rule: a missing value gets the lowest key or the highest."""
    word = ir.IntType(value.bitwidth)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        number, rule = arguments
        right, zero_is_missing = (
            builder.icmp_unsigned("!=", builder.and_(rule, rule.type(flag)), rule.type(0))
            for flag in (MISSING_RIGHT, ZERO_IS_MISSING)
        )
        if value == types.uint8:
            missing = builder.and_(zero_is_missing, builder.icmp_unsigned("==", number, word(0)))
            bin_index = builder.select(missing, word(MISSING_BIN), number)
            return builder.add(bin_index, builder.zext(builder.not_(right), word))

        infinity, zero = map(word, np.array([np.inf, ZERO], value.name).view(f"u{word.width // 8}").tolist())
        bits, middle = builder.bitcast(number, word), word(1 << word.width - 1)
        size = builder.and_(bits, builder.not_(middle))
        negative = builder.icmp_signed("<", bits, word(0))
        key = builder.select(negative, builder.sub(middle, size), builder.add(middle, size))
        missing = builder.or_(
            builder.icmp_signed(">", size, infinity),
            builder.icmp_signed("<=", size, builder.select(zero_is_missing, zero, word(-1))),
        )
        return builder.select(missing, builder.sext(right, word), key)

    return getattr(types, f"uint{word.width}")(value, rule), emit
