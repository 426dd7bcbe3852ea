"""The sweep: apply every split to a vector of rows. Its cost follows the node count, so it suits small trees.

Layout. In each tree a row carries a one-byte label, 0 at the root. A left child keeps its parent's label, and the
right child of the tree's k-th split takes the label k + 1, so a tree has at most 256 leaves. Trees of one output and
similar size form groups of GROUP, padded with splits that move no row. Step k of a group holds each tree's k-th split
in 8 bytes: its slot's offset in the tile, its cut, its label and k + 1. Leaf values lie tree by tree, by label.

Why it is fast. A split is two comparisons, an `and` and a select over a register of rows, with no branch and no
gather: `label = where((label == own) & (byte > cut), k + 1, label)`. Labels stay in registers, the tile stays in
cache, and the splits stream past in order, once for each block of rows.
"""

import numpy as np

from embedforest.jit import LINE_BYTES, kernel
from embedforest.trees.leaves import fixed_point
from embedforest.trees.native import Kernel, bind
from embedforest.trees.nodes import Nodes
from embedforest.trees.tiles import STRIP_BYTES, fill_tile, plan_tile
from embedforest.trees.vectors import BIAS, GROUP, LANES, STRIDE, add_leaves, sweep_block, sweep_lanes

MAX_LEAVES = 256
_SPLIT = np.dtype({"names": ["offset", "cut", "label", "right"], "formats": ["u4", "u1", "u1", "u1"], "itemsize": 8})


def rows_worth_sweeping(nodes: Nodes) -> float:
    """The batch size from which the sweep beats the walk. The weights are nanoseconds, measured with AVX2."""
    n_splits = np.diff(nodes.start) // 2
    if not 0 < n_splits.max(initial=0) < MAX_LEAVES or n_splits.sum() * STRIDE >= 2**32:  # offsets are 32 bits
        return np.inf
    return max(2, float(0.7 * n_splits.sum() + 10 * nodes.n_columns) / (1.7 * nodes.mean_steps()))


def pack_sweep(nodes: Nodes, dtype: np.dtype) -> Kernel:
    leaves, tiling = fixed_point(nodes), plan_tile(nodes, dtype)
    member, first_step, first_group = _group_trees(nodes)
    splits, tree = nodes.splits()
    rank = nodes.left[splits] // 2
    label = np.zeros(len(nodes.left), np.int64)
    swap = np.zeros(len(label), bool)
    swap[splits] = tiling.swapped
    for parent, left in nodes.levels():
        label[left + swap[parent]], label[left + ~swap[parent]] = label[parent], nodes.left[parent] // 2 + 1

    packed = np.zeros(first_step[-1] * GROUP, _SPLIT)
    packed["cut"] = 255 ^ BIAS
    group, place = np.divmod(member[tree], GROUP)
    entry = (first_step[group] + rank) * GROUP + place
    first_value = first_step[group] * GROUP + place * np.diff(first_step)[group]
    packed["offset"][entry] = tiling.slot * STRIDE
    packed["cut"][entry] = tiling.cut ^ BIAS
    packed["label"][entry] = label[splits]
    packed["right"][entry] = rank + 1

    values = np.zeros(len(packed), np.int64)
    for side in (0, 1):
        child = nodes.start[tree] + nodes.left[splits] + side
        is_leaf = nodes.left[child] < 0
        values[(first_value + label[child])[is_leaf]] = leaves.value[child[is_leaf]]
    arrays = packed.view(np.uint64), values, first_step, first_group, leaves.scale
    return bind(_sweep, dtype, tiling.slots, tiling.cuts, *arrays)


def _group_trees(nodes: Nodes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each tree's place when the groups are laid end to end, each group's first step, and each output's first group."""
    n_leaves = np.diff(nodes.start) // 2 + 1
    order = np.lexsort([-n_leaves, nodes.output])
    order = order[n_leaves[order] > 1]
    output = nodes.output[order]
    place = (np.arange(len(order)) - np.searchsorted(output, output)) % GROUP
    leads = place == 0
    first_step = np.concatenate([[0], np.cumsum(n_leaves[order[leads]])])
    member = np.zeros(len(n_leaves), np.int64)
    member[order] = (np.cumsum(leads) - 1) * GROUP + place
    return member, first_step, np.searchsorted(output[leads], np.arange(len(nodes.base) + 1))


@kernel
def _sweep(
    slots: np.ndarray,
    cuts: np.ndarray | None,
    splits: np.ndarray,
    values: np.ndarray,
    first_step: np.ndarray,
    first_group: np.ndarray,
    scale: np.ndarray,
    rows: np.ndarray,
    scores: np.ndarray,
) -> None:
    space = np.empty((len(slots) + 1 + GROUP) * STRIDE, np.uint8)
    aligned = space[-np.int64(space.ctypes.data) % LINE_BYTES :]
    reached, tile = aligned[: GROUP * STRIDE], aligned[GROUP * STRIDE :]
    strip = np.empty(STRIP_BYTES // rows.itemsize * STRIDE, rows.dtype)
    sums = np.empty(STRIDE, np.int64)

    for first in range(0, len(rows), STRIDE):
        size = min(STRIDE, len(rows) - first)
        fill_tile(rows, first, size, slots, cuts, strip, tile)
        for output in range(len(scale)):
            for row in range(size):
                sums[row] = 0
            for group in range(first_group[output], first_group[output + 1]):
                start, end = first_step[group], first_step[group + 1] - 1
                if size > STRIDE - LANES:
                    sweep_block(tile, 0, splits, values, start, end, reached)
                else:
                    for row in range(0, size, LANES):
                        sweep_lanes(tile, row, splits, values, start, end, reached)
                add_leaves(reached, values, start, end + 1, sums, size)
            for row in range(size):
                scores[first + row, output] = sums[row] * scale[output, 0] + scale[output, 1]
