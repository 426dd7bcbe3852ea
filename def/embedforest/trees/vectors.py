"""The sweep's inner loops, as LLVM vector IR.

Nothing here names an instruction set: LLVM splits each vector to fit the processor's registers, be they AVX-512,
AVX2, SSE or Neon. Arrays are passed with offsets in elements, and nothing is checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from embedforest.jit import emit_prefetch, intrinsic

GROUP = 4  # trees swept together
STRIDE = 128  # rows in a block, and so bytes from one slot of the tile to the next
LANES = 32  # a block is worked in multiples of this many rows
WINDOW = 8  # cuts that one value is compared with at once
BIAS = 0x80  # flips a byte so that signed comparison, the only kind that AVX2 has, orders it as unsigned

_SPLITS_AHEAD = 256
_BYTE, _INT, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class _Vectors:
    """An IR builder with loads, stores and shuffles in the terms used here."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        self.builder = builder
        self.arguments = [
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else context.cast(builder, value, kind, types.int64)
            for kind, value in zip(signature.args, arguments, strict=True)
        ]

    def at(self, pointer: ir.Value, *offsets: ir.Value | int) -> ir.Value:
        for offset in offsets:
            pointer = self.builder.gep(pointer, [_LONG(offset) if isinstance(offset, int) else offset])
        return pointer

    def load(self, pointer: ir.Value, kind: ir.Type) -> ir.Value:
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=1)

    def store(self, value: ir.Value, pointer: ir.Value) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)

    def shuffle(self, first: ir.Value, second: ir.Value, picks: list[int]) -> ir.Value:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_INT, len(picks))(picks))

    def splat(self, value: ir.Value, lanes: int) -> ir.Value:
        single = self.builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT(0))
        return self.shuffle(single, single, [0] * lanes)

    def narrow(self, vector: ir.Value) -> ir.Value:
        """To bytes. Clamping changes no count, but lets LLVM use saturating packs in place of slow shuffles."""
        for comparison, bound in (("<", 127), (">", -128)):
            limit = vector.type([bound] * vector.type.count)
            vector = self.builder.select(self.builder.icmp_signed(comparison, vector, limit), vector, limit)
        return self.builder.trunc(vector, ir.VectorType(_BYTE, vector.type.count))


@intrinsic
def transpose(_: Any, source: Any, source_offset: Any, source_stride: Any, target: Any, target_offset: Any) -> Any:
    """Turn a patch 16 bytes wide and 32 bytes tall on its side. The target's columns are STRIDE elements apart."""
    element = ir.IntType(source.dtype.bitwidth)
    side = 128 // element.width

    def emit(*call: Any) -> None:
        vectors = _Vectors(*call)
        source, source_offset, source_stride, target, target_offset = vectors.arguments
        rows = [
            vectors.load(
                vectors.at(source, source_offset, vectors.builder.mul(source_stride, _LONG(row))),
                ir.VectorType(element, side),
            )
            for row in range(2 * side)
        ]
        # Two squares side by side, because interleaving is cheap only within each 16 bytes of a register.
        lines = [vectors.shuffle(rows[row], rows[side + row], list(range(2 * side))) for row in range(side)]
        half = side // 2
        interleaves = [
            [square + part + index + other for square in (0, side) for index in range(half) for other in (0, 2 * side)]
            for part in (0, half)
        ]
        for _ in range(half.bit_length()):
            lines = [vectors.shuffle(lines[i], lines[half + i], picks) for i in range(half) for picks in interleaves]
        for column, line in enumerate(lines):
            vectors.store(line, vectors.at(target, target_offset, column * STRIDE))

    return types.void(source, source_offset, source_stride, target, target_offset), emit


@intrinsic
def count_cuts(_: Any, strip: Any, source: Any, cuts: Any, first: Any, end: Any, tile: Any, target: Any) -> Any:
    """For LANES floats, write to the tile how many of `cuts[first:end]` each exceeds, less BIAS."""
    counts = ir.VectorType(ir.IntType(strip.dtype.bitwidth), LANES)

    def emit(*call: Any) -> None:
        vectors = _Vectors(*call)
        builder = vectors.builder
        strip, source, cuts, first, end, tile, target = vectors.arguments
        real = strip.type.pointee
        values = vectors.load(vectors.at(strip, source), ir.VectorType(real, LANES))
        count = cgutils.alloca_once_value(builder, counts([-BIAS] * LANES))
        with cgutils.for_range(builder, end, first) as loop:
            cut = vectors.load(vectors.at(cuts, loop.index), real)
            above = builder.fcmp_ordered(">", values, vectors.splat(cut, LANES))
            builder.store(builder.sub(builder.load(count), builder.sext(above, counts)), count)
        vectors.store(vectors.narrow(builder.load(count)), vectors.at(tile, target))

    return types.void(strip, source, cuts, first, end, tile, target), emit


@intrinsic
def count_window(_: Any, strip: Any, source: Any, cuts: Any, first: Any) -> Any:
    """How many of the WINDOW cuts from `first` on one float exceeds."""

    def emit(*call: Any) -> ir.Value:
        vectors = _Vectors(*call)
        builder = vectors.builder
        strip, source, cuts, first = vectors.arguments
        real = strip.type.pointee
        value = vectors.splat(vectors.load(vectors.at(strip, source), real), WINDOW)
        above = builder.fcmp_ordered(">", value, vectors.load(vectors.at(cuts, first), value.type))
        return builder.zext(builder.ctpop(builder.bitcast(above, ir.IntType(WINDOW))), _LONG)

    return types.int64(strip, source, cuts, first), emit


def _sweeper(lanes: int, together: int) -> Any:
    """An intrinsic that takes `lanes` rows through a group's splits, with `together` trees in registers at once."""
    labels = ir.VectorType(_BYTE, lanes)

    def sweep(_: Any, tile: Any, row: Any, splits: Any, values: Any, first: Any, end: Any, reached: Any) -> Any:
        def emit(*call: Any) -> None:
            vectors = _Vectors(*call)
            builder = vectors.builder
            tile, row, splits, values, first, end, reached = vectors.arguments
            for lead in range(0, GROUP, together):
                held = {tree: cgutils.alloca_once_value(builder, labels(None)) for tree in range(lead, lead + together)}
                with cgutils.for_range(builder, end, first) as loop:
                    step = builder.mul(loop.index, _LONG(GROUP))
                    if lead == 0:
                        emit_prefetch(vectors.builder, vectors.at(values, step))
                        emit_prefetch(vectors.builder, vectors.at(splits, step, _SPLITS_AHEAD))
                    for tree, label in held.items():
                        split = builder.bitcast(vectors.at(splits, step, tree), _BYTE.as_pointer())
                        slot = builder.zext(vectors.load(split, _INT), _LONG)
                        cut, own = (vectors.splat(vectors.load(vectors.at(split, i), _BYTE), lanes) for i in (4, 5))
                        if tree == lead:  # the largest tree, so it has a k + 1 wherever the others do
                            fresh = vectors.splat(vectors.load(vectors.at(split, 6), _BYTE), lanes)
                        right = builder.icmp_signed(">", vectors.load(vectors.at(tile, row, slot), labels), cut)
                        moves = builder.and_(right, builder.icmp_signed("==", builder.load(label), own))
                        builder.store(builder.select(moves, fresh, builder.load(label)), label)
                for tree, label in held.items():
                    vectors.store(builder.load(label), vectors.at(reached, row, tree * STRIDE))

        return types.void(tile, row, splits, values, first, end, reached), emit

    return intrinsic(sweep)


@intrinsic
def add_leaves(_: Any, reached: Any, values: Any, first: Any, end: Any, sums: Any, n_rows: Any) -> Any:
    """Add to each row's sum the values of the leaves it reached in a group's trees."""

    def emit(*call: Any) -> None:
        vectors = _Vectors(*call)
        builder = vectors.builder
        reached, values, first, end, sums, n_rows = vectors.arguments
        tables = [vectors.at(values, builder.mul(first, _LONG(GROUP)))]
        for _ in range(GROUP - 1):
            tables.append(vectors.at(tables[-1], builder.sub(end, first)))
        with cgutils.for_range(builder, n_rows) as loop:
            total = builder.load(vectors.at(sums, loop.index))
            for tree, table in enumerate(tables):
                label = builder.zext(builder.load(vectors.at(reached, loop.index, tree * STRIDE)), _LONG)
                total = builder.add(total, builder.load(vectors.at(table, label)))
            builder.store(total, vectors.at(sums, loop.index))

    return types.void(reached, values, first, end, sums, n_rows), emit


sweep_block = _sweeper(STRIDE, 2)
sweep_lanes = _sweeper(LANES, GROUP)
