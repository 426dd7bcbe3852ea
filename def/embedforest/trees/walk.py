"""The walk: follow each row down each tree. Its cost follows depth, so it suits few rows and big trees.

Layout. A node is two words of 4 bytes (8 for float64 rows, or when a link needs them), and siblings are adjacent.
A split holds its threshold as a key and a link; from its low bits up the link holds whether the left and the right
child are leaves, the place of the split's key within a row's keys, and the distance to the left child. A leaf holds
its value. A row's keys are its columns, once for each missing rule in the forest.

Why it is fast. A list holds hundreds of cursors, each one row in one tree. A pass moves every cursor down a level
and drops those that reach a leaf, all without a branch. The cursors don't depend on each other, so the processor
overlaps their cache misses, and no time goes on padding shallow leaves to the depth of the deepest.
"""

import numpy as np
from numba import uint64

from embedforest.jit import kernel
from embedforest.trees.keys import key_of, threshold_keys
from embedforest.trees.leaves import fixed_point
from embedforest.trees.native import Scorer, bind
from embedforest.trees.nodes import Nodes

CURSORS = 1024
BLOCK_BYTES = 128 << 10  # of keys: they stay in L2 while the trees stream past
# A cursor, from its low bits up: the node (32), the row within the block (8), the offset of that row's keys (24).
MAX_BLOCK_ROWS = 256


def pack_walk(nodes: Nodes, dtype: np.dtype) -> Scorer:
    leaves = fixed_point(nodes)
    splits, tree = nodes.splits()
    left = nodes.start[tree] + nodes.left[splits]
    missing = nodes.missing[splits]
    rules = np.flatnonzero(np.bincount(missing, minlength=1))
    place = np.searchsorted(rules, missing) * nodes.n_columns + nodes.feature[splits]
    place_bits = int(place.max(initial=0)).bit_length()
    link = ((left - splits) << place_bits | place) << 2 | (nodes.left[left + 1] < 0) << 1 | (nodes.left[left] < 0)
    threshold = threshold_keys(nodes.threshold[splits], dtype)

    word = np.dtype(np.uint64 if link.max(initial=0) >= 2**32 else threshold.dtype)
    table = np.repeat(leaves.value, word.itemsize // 4).view(word).reshape(-1, 2)
    table[splits, 0], table[splits, 1] = threshold, link

    grown = np.flatnonzero(np.diff(nodes.start) > 1)
    grown = grown[np.argsort(nodes.output[grown], kind="stable")]
    first_root = np.searchsorted(nodes.output[grown], np.arange(len(nodes.base) + 1))
    roots = nodes.start[grown].astype(np.uint32)
    return bind(_walk, dtype, table.ravel(), roots, first_root, rules, leaves.scale, place_bits)


@kernel
def _walk(
    rows: np.ndarray,
    scores: np.ndarray,
    table: np.ndarray,
    roots: np.ndarray,
    first_root: np.ndarray,
    rules: np.ndarray,
    scale: np.ndarray,
    place_bits: int,
) -> None:
    n_rows, n_columns = rows.shape
    width = len(rules) * n_columns + 16  # the extra line spreads rows over the cache's sets
    block = max(1, min(n_rows, MAX_BLOCK_ROWS, BLOCK_BYTES // (width * table.itemsize)))
    keys = np.empty(block * width, table.dtype)
    scratch = np.empty(2 * CURSORS + block, np.uint64)
    active, done, sums = scratch[:CURSORS], scratch[CURSORS:], scratch[2 * CURSORS :]
    values = table.view(np.uint64)
    one, low = uint64(1), uint64(0xFFFFFFFF)
    place_mask, link_shift = uint64((1 << place_bits) - 1), uint64(place_bits + 2)

    for first in range(0, n_rows, block):
        size = min(block, n_rows - first)
        for row in range(size):
            for index in range(len(rules)):
                offset, rule = row * width + index * n_columns, rules[index]
                for column in range(n_columns):
                    keys[uint64(offset + column)] = key_of(rows[uint64(first + row), column], rule)

        for output in range(len(scale)):
            for row in range(size):
                sums[row] = 0
            tree, end, n_active = first_root[output], first_root[output + 1], uint64(0)
            while tree < end or n_active:
                while tree < end and n_active + uint64(size) <= CURSORS:
                    for row in range(size):
                        active[n_active] = uint64(row * width << 40 | row << 32) | roots[uint64(tree)]
                        n_active += one
                    tree += 1

                n_done = uint64(0)
                for index in range(n_active):
                    cursor = active[index]
                    node = (cursor & low) << one
                    link = uint64(table[node + one])
                    right = uint64(keys[(cursor >> uint64(40)) + (link >> uint64(2) & place_mask)] > table[node])
                    cursor += (link >> link_shift) + right
                    active[uint64(index) - n_done] = cursor
                    done[n_done] = cursor
                    n_done += link >> right & one
                n_active -= n_done

                for index in range(n_done):
                    cursor = done[index]
                    sums[cursor >> uint64(32) & uint64(255)] += values[(cursor & low) * uint64(table.itemsize // 4)]
            for row in range(size):
                scores[first + row, output] = np.int64(sums[row]) * scale[output, 0] + scale[output, 1]
