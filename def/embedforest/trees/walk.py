"""The walk: follow each row down each tree. Its cost follows depth, so it suits few rows and big trees.

Layout. A node holds its threshold as a key, the jump to its left child and the place of its key among a row's keys: 4
bytes for bin indices and 8 for float32, more where a jump or a place needs it. Siblings are adjacent, and the likelier
one's children come next, so a common path crosses few cache lines. A leaf jumps to itself. A row's keys are its
columns, once for each missing rule in the forest.

Why it is fast. A list holds many cursors, each one row in one tree, and a pass moves them all down a level
without a branch. They don't depend on each other, so the processor overlaps their cache misses. Every few passes the
finished cursors are dropped, so shallow leaves don't wait for the deepest. That has a loop of its own: a store whose
address waits on a cache miss holds up the loads behind it.
"""

import numpy as np
from numba import uint64

from embedforest.jit import LINE_BYTES, kernel, prefetch
from embedforest.trees.keys import key_of, threshold_keys
from embedforest.trees.leaves import fixed_point
from embedforest.trees.native import Kernel, bind
from embedforest.trees.nodes import N_RULES, Nodes

CURSORS = 128  # few enough that the nodes they prefetch stay in L1
LATER_STEPS = 3  # between looks for finished cursors
BLOCK_BYTES = 64 << 10  # of keys: they stay in cache while the trees stream past


def pack_walk(nodes: Nodes, dtype: np.dtype) -> Kernel:
    leaves = fixed_point(nodes)
    splits, tree = nodes.splits()
    missing = nodes.missing[splits]
    threshold, swapped = threshold_keys(nodes.threshold[splits], missing, dtype)
    position = _hot_paths_first(nodes, splits[swapped])
    left = nodes.start[tree] + nodes.left[splits] + swapped
    rules = np.flatnonzero(np.bincount(missing, minlength=1))
    place = np.searchsorted(rules, missing) * nodes.n_columns + nodes.feature[splits]
    jump = position[left] - position[splits]

    small_jump = np.uint8 if dtype == np.uint8 else np.uint16
    is_small = place.max(initial=0) < 2**16 and jump.max(initial=0) <= np.iinfo(small_jump).max
    links = [("jump", small_jump), ("place", np.uint16)] if is_small else [("jump", np.uint32), ("place", np.uint32)]
    table = np.zeros(len(position), np.dtype([("threshold", threshold.dtype), *links], align=True))
    table["threshold"] = np.iinfo(threshold.dtype).max
    for name, array in {"threshold": threshold, "jump": jump, "place": place}.items():
        table[name][position[splits]] = array
    values = np.empty_like(leaves.value)
    values[position] = leaves.value

    grown = np.flatnonzero(np.diff(nodes.start) > 1)
    grown = grown[np.argsort(nodes.output[grown], kind="stable")]
    first_root = np.searchsorted(nodes.output[grown], np.arange(len(nodes.base) + 1))
    first_steps = round(nodes.mean_steps() / max(1, len(grown)))
    roots = nodes.start[grown].astype(np.uint32)
    # A bit for each rule. It takes the jump's type because Numba names compiled code after its argument types, and a
    # record type's name differs between processes: two layouts, cached by two processes, could otherwise share a name.
    rule_bits = table.dtype["jump"].type((1 << rules).sum())
    return bind(_walk, dtype, table, values, roots, first_root, leaves.scale, rule_bits, first_steps)


def _hot_paths_first(nodes: Nodes, swapped: np.ndarray) -> np.ndarray:
    """Each node's place in the table: depth first by pairs of siblings, the one with more cover descended first."""
    levels = list(nodes.levels())
    below = np.zeros(len(nodes.left), np.int64)
    for parent, left in reversed(levels):
        below[parent] = 2 + below[left] + below[left + 1]
    position = np.arange(len(below))
    children, swap = position + 1, np.zeros(len(below), bool)
    swap[swapped] = True
    for parent, left in levels:
        pair, right_is_hot = children[parent], nodes.cover[left + 1] > nodes.cover[left]
        position[left + swap[parent]], position[left + ~swap[parent]] = pair, pair + 1
        hot, cold = left + right_is_hot, left + ~right_is_hot
        children[hot], children[cold] = pair + 2, pair + 2 + below[hot]
    return position


@kernel
def _walk(
    table: np.ndarray,
    values: np.ndarray,
    roots: np.ndarray,
    first_root: np.ndarray,
    scale: np.ndarray,
    rule_bits: int,
    first_steps: int,
    rows: np.ndarray,
    scores: np.ndarray,
) -> None:
    n_rows, n_columns = rows.shape
    width = LINE_BYTES // rows.itemsize  # a spare line spreads rows over the cache's sets
    for rule in range(N_RULES):
        width += (rule_bits >> rule & 1) * n_columns
    block = max(1, min(n_rows, CURSORS, BLOCK_BYTES // (width * rows.itemsize)))
    keys = np.empty(block * width, type(table[0].threshold))
    scratch = np.empty(2 * CURSORS + 1 + block, np.uint64)
    active, done, sums = scratch[:CURSORS], scratch[CURSORS:], scratch[2 * CURSORS + 1 :]
    # A cursor, from its low bits up: the node (32), the row within the block (8), the offset of that row's keys (24).
    low = uint64(0xFFFFFFFF)

    for first in range(0, n_rows, block):
        size = min(block, n_rows - first)
        for row in range(size):
            offset = row * width
            for rule in range(N_RULES):
                if rule_bits >> rule & 1:
                    for column in range(n_columns):
                        keys[uint64(offset + column)] = key_of(rows[uint64(first + row), column], rule)
                    offset += n_columns

        for output in range(len(scale)):
            for row in range(size):
                sums[row] = 0
            for tree in range(first_root[output], first_root[output + 1], CURSORS // size):
                n_trees = min(CURSORS // size, first_root[output + 1] - tree)
                for row in range(size):
                    of_row = uint64(row * width << 40 | row << 32)
                    for index in range(n_trees):
                        active[uint64(row * n_trees + index)] = of_row | roots[uint64(tree + index)]

                n_active, n_done, steps = size * n_trees, 0, first_steps
                while n_active:
                    for _ in range(steps):
                        for index in range(n_active):
                            cursor = active[index]
                            node = table[cursor & low]
                            key = keys[(cursor >> uint64(40)) + node.place]
                            cursor += uint64(node.jump) + uint64(key > node.threshold)
                            active[index] = cursor
                            prefetch(table, cursor & low)
                    kept, steps = 0, LATER_STEPS
                    for index in range(n_active):
                        cursor = active[index]
                        is_split = table[cursor & low].jump != 0
                        active[uint64(kept)] = done[uint64(n_done + index - kept)] = cursor
                        kept += is_split
                    n_active, n_done = kept, n_done + n_active - kept

                for index in range(n_done):
                    cursor = done[index]
                    sums[cursor >> uint64(32) & uint64(255)] += uint64(values[cursor & low])
            for row in range(size):
                scores[first + row, output] = np.int64(sums[row]) * scale[output, 0] + scale[output, 1]
