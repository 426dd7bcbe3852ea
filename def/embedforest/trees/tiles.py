"""Turn a block of rows into the tile of bytes that the sweep reads.

Layout. The tile is column-major: each slot is STRIDE bytes, one for each row. A slot is one column under one missing
rule, with missing values at the lowest byte or the highest, so the sweep needs no test for them. A bin index goes in
as its key. A float goes in as the number of the slot's cuts that it exceeds, and a column with more than 255 cuts
takes several slots. Every byte is flipped by BIAS.

Why it is fast. Rows are transposed in registers into a strip of a few columns that stays in L1, so each slot's cuts
are fetched once a block, while the next block is on its way from memory. There is no binary search: a vector of rows
is compared with each of a few pivots, and then each row with the one vector of cuts that lies between its pivots.
"""

from typing import NamedTuple

import numpy as np
from numba import uint8, uint64

from embedforest.jit import LINE_BYTES, prefetch
from embedforest.trees.keys import key_of, round_down, threshold_keys
from embedforest.trees.native import part
from embedforest.trees.nodes import MISSING_RIGHT, ZERO, ZERO_IS_MISSING, Nodes
from embedforest.trees.vectors import (
    BIAS,
    LANES,
    STRIDE,
    WINDOW,
    count_cuts,
    count_window,
    transpose,
)

STRIP_BYTES = 128  # of each row
MAX_CUTS = 255
MAX_COUNTED = 48  # up to this many cuts, all are pivots


class Tiling(NamedTuple):
    slots: np.ndarray  # in column order: column, missing rule and, for floats, where its pivots, windows and end are
    cuts: np.ndarray | None  # None for bin indices
    slot: np.ndarray  # for each split: the slot it reads
    cut: np.ndarray  # and the highest byte that goes left
    swapped: np.ndarray  # and whether its children change places


def plan_tile(nodes: Nodes, dtype: np.dtype) -> Tiling:
    splits, _ = nodes.splits()
    threshold, rule = nodes.threshold[splits], nodes.missing[splits]
    source = nodes.feature[splits].astype(np.int64) << 2 | rule
    if dtype != np.uint8:
        return _plan_floats(source, round_down(threshold, dtype))
    sources, slot = np.unique(source, return_inverse=True)
    return Tiling(np.column_stack([sources >> 2, sources & 3]), None, slot, *threshold_keys(threshold, rule, dtype))


def _plan_floats(source: np.ndarray, threshold: np.ndarray) -> Tiling:
    values, rank = np.unique(threshold, return_inverse=True)
    pairs, pair = np.unique(source * len(values) + rank, return_inverse=True)
    sources, values = pairs // len(values), values[pairs % len(values)]
    cut = (np.arange(len(pairs)) - np.searchsorted(sources, sources)) % MAX_CUTS
    opens = np.flatnonzero(cut == 0)
    pieces = [piece for cuts in np.split(values, opens[1:]) for piece in _pivots_and_windows(cuts)]
    bounds = np.cumsum([0, *map(len, pieces)])
    slots = np.column_stack([sources[opens] >> 2, sources[opens] & 3, bounds[:-1:2], bounds[1::2], bounds[2::2]])
    return Tiling(slots, np.concatenate(pieces), (np.cumsum(cut == 0) - 1)[pair], cut[pair], np.zeros(len(pair), bool))


def _pivots_and_windows(cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split many cuts into windows. The pivots, one between each two, say which window a value falls in."""
    if len(cuts) <= MAX_COUNTED:
        return cuts, cuts[:0]
    windows = np.full((len(cuts) // WINDOW + 1) * WINDOW, np.inf, cuts.dtype)
    windows[: len(cuts)] = cuts
    return cuts[WINDOW - 1 :: WINDOW], windows


@part
def fill_tile(
    rows: np.ndarray,
    first: int,
    size: int,
    slots: np.ndarray,
    cuts: np.ndarray | None,
    strip: np.ndarray,
    tile: np.ndarray,
) -> None:
    """Fill the tile from `size` rows. `strip` is scratch space."""
    n_columns, line = rows.shape[1], LINE_BYTES // rows.itemsize
    strip_columns = min(STRIP_BYTES // rows.itemsize, n_columns)
    strip_start = -strip_columns
    ahead = (first + size) * n_columns
    if first == 0:  # memory delivers rows much faster in order than a strip at a time
        for offset in range(0, ahead, line):
            prefetch(rows, offset)
    lines_a_slot = min(STRIDE, len(rows) - first - size) * n_columns // (len(slots) * line)
    for slot in range(len(slots)):
        column, rule = slots[slot, 0], slots[slot, 1]
        if column >= strip_start + strip_columns:
            strip_start = min(column, n_columns - strip_columns)
            _fill_strip(rows, first, size, strip_start, strip_columns, strip)
        for _ in range(lines_a_slot):
            prefetch(rows, ahead)
            ahead += line

        source, target = (column - strip_start) * STRIDE, slot * STRIDE
        if cuts is None:
            for row in range(STRIDE):
                tile[uint64(target + row)] = key_of(strip[uint64(source + row)], rule) ^ BIAS
        else:
            _quantise(strip, source, size, slots, slot, cuts, tile)


@part
def _fill_strip(rows: np.ndarray, first: int, size: int, first_column: int, n_columns: int, strip: np.ndarray) -> None:
    wide, tall = 16 // rows.itemsize, 32 // rows.itemsize
    if size < tall or n_columns < wide:
        for row in range(size):
            for column in range(n_columns):
                strip[uint64(column * STRIDE + row)] = rows[uint64(first + row), uint64(first_column + column)]
        return
    # At the edges a patch steps back to overlap its neighbour, so nothing outside the rows is read.
    for down in range((size + tall - 1) // tall):
        row = min(down * tall, size - tall)
        for across in range((n_columns + wide - 1) // wide):
            column = min(across * wide, n_columns - wide)
            corner = (first + row) * rows.shape[1] + first_column + column
            transpose(rows, corner, rows.shape[1], strip, column * STRIDE + row)


@part
def _quantise(
    strip: np.ndarray, source: int, size: int, slots: np.ndarray, slot: int, cuts: np.ndarray, tile: np.ndarray
) -> None:
    rule, pivots, windows, end, target = slots[slot, 1], slots[slot, 2], slots[slot, 3], slots[slot, 4], slot * STRIDE
    for row in range(0, size, LANES):
        count_cuts(strip, source + row, cuts, pivots, windows, tile, target + row)
    if end > windows:
        for offset in range(end, 2 * end - pivots, LINE_BYTES // cuts.itemsize):  # the next slot's
            prefetch(cuts, offset)
        for row in range(size):
            below = (tile[uint64(target + row)] ^ BIAS) * WINDOW
            tile[uint64(target + row)] = BIAS + below + count_window(strip, source + row, cuts, windows + below)
    if rule:  # otherwise only NaN is missing and it goes left, as it has: it exceeds no cut
        band = strip.dtype.type(ZERO if rule & ZERO_IS_MISSING else -1.0)
        fill = uint8(255 ^ BIAS if rule & MISSING_RIGHT else BIAS)
        for row in range(STRIDE):
            byte = tile[uint64(target + row)]
            tile[uint64(target + row)] = byte if abs(strip[uint64(source + row)]) > band else fill
