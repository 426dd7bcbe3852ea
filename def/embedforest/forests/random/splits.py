"""The kernels of one level: count each node's rows into bins, choose its split, and partition its rows.

Layout. `bin_indices` is row-major, so all the columns that a node drew come with one fetch of the row. `order` lists
the rows of a few trees; a node owns the range `spans[node]` of it, in ascending order. A node's histogram is (drawn
columns, bins, STATS), and a tally of rows is their COUNT, their WEIGHT and their weighted outcomes' SUM.

Why it is fast. Nothing is sorted. A node's histogram stays in L1 while its rows stream past, prefetched.
"""

import numpy as np
from numba import uint64

from embedforest.forests.random.candidates import CUTS, GRIDS, MISSING_BIN
from embedforest.jit import LINE_BYTES, inner_loop, kernel, prefetch

COUNT, WEIGHT, SUM = range(STATS := 3)
LEFT, RIGHT, ABSENT = range(BRANCHES := 3)
BINS = MISSING_BIN + 1
MIN_GAIN = 1e-12  # of a node's weight; less is rounding
_AHEAD = 12  # rows between a prefetch and its use


@kernel
def count_rows(
    bin_indices: np.ndarray,
    outcomes: np.ndarray,
    order: np.ndarray,
    bins: np.ndarray,
    spans: np.ndarray,
    grids: np.ndarray,
    histograms: np.ndarray,
) -> None:
    """`outcomes` is (rows, 2): a weight and a weighted outcome. Sums are taken in float64 and stored as float32."""
    (n_nodes, n_drawn), n_columns = grids.shape, bin_indices.shape[1]
    sums, columns, flat_bins = np.empty(n_drawn * BINS * STATS), np.empty(n_drawn, np.uint64), bins.ravel()
    tables, stored = np.empty(n_drawn, np.uint64), histograms.reshape(n_nodes, len(sums))
    for node in range(n_nodes):
        for cell in range(len(sums)):
            sums[cell] = 0
        for j in range(n_drawn):
            columns[j], tables[j] = grids[node, j] // GRIDS, grids[node, j] * 256
        for at in range(spans[node, 0], spans[node, 1]):
            row, later = order[at], np.int64(order[min(at + _AHEAD, len(order) - 1)])
            prefetch(outcomes, 2 * later)
            if n_columns < n_drawn * LINE_BYTES:
                for offset in range(0, n_columns + LINE_BYTES, LINE_BYTES):
                    prefetch(bin_indices, later * n_columns + min(offset, n_columns - 1))
            else:
                for j in range(n_drawn):
                    prefetch(bin_indices, later * n_columns + np.int64(columns[j]))
            weight, outcome = np.float64(outcomes[row, 0]), np.float64(outcomes[row, 1])
            for j in range(n_drawn):
                first = (j * BINS + flat_bins[tables[j] + bin_indices[row, columns[j]]]) * STATS
                sums[uint64(first + COUNT)] += 1
                sums[uint64(first + WEIGHT)] += weight
                sums[uint64(first + SUM)] += outcome
        for cell in range(len(sums)):
            stored[node, cell] = sums[cell]


@inner_loop
def _purity(weight: float, total: float) -> float:
    """Over a split's children this sums to a constant less their Gini impurity (halved), or their variance."""
    return total * total / weight if weight > 0 else 0.0


@inner_loop
def choose_splits(histograms: np.ndarray, min_leaf: int, chosen: np.ndarray, children: np.ndarray) -> None:
    """Write each node's best drawn column and last bin on the left, or -1, and the tallies of its three children."""
    for node in range(len(histograms)):
        best, chosen[node, 0] = -1.0, -1
        for j in range(histograms.shape[1]):
            cells = histograms[node, j]
            count = weight = total = 0.0
            for k in range(MISSING_BIN):
                count, weight, total = count + cells[k, COUNT], weight + cells[k, WEIGHT], total + cells[k, SUM]
            absent = cells[MISSING_BIN]
            if best < 0:
                best = _purity(weight + absent[WEIGHT], total + absent[SUM]) + MIN_GAIN * (weight + absent[WEIGHT])
            of_absent = _purity(np.float64(absent[WEIGHT]), np.float64(absent[SUM]))
            left_count = left_weight = left_total = 0.0
            for k in range(CUTS + 1):
                left_count += cells[k, COUNT]
                left_weight += cells[k, WEIGHT]
                left_total += cells[k, SUM]
                # With nothing on the right, the split only sets the missing values apart.
                others = count - left_count if left_count < count else absent[COUNT]
                if cells[k, COUNT] == 0 or min(left_count, others) < min_leaf:
                    continue
                purity = _purity(left_weight, left_total) + _purity(weight - left_weight, total - left_total)
                if purity + of_absent > best:
                    best, chosen[node, 0], chosen[node, 1] = purity + of_absent, j, k
        if chosen[node, 0] >= 0:
            for k in range(BINS):
                branch = _branch(k, chosen[node, 1])
                for stat in range(STATS):
                    children[node, branch, stat] += histograms[node, chosen[node, 0], k, stat]


@inner_loop
def _branch(own_bin: int, last_left: int) -> int:
    return (own_bin > last_left) + (own_bin == MISSING_BIN)


@kernel
def part_rows(
    bin_indices: np.ndarray,
    order: np.ndarray,
    bins: np.ndarray,
    spans: np.ndarray,
    grids: np.ndarray,
    last_left: np.ndarray,
    parted: np.ndarray,
) -> None:
    """Sort each node's range by branch, stably, and write its children's spans (nodes, BRANCHES, 2)."""
    longest = 0
    for node in range(len(spans)):
        longest = max(longest, spans[node, 1] - spans[node, 0])
    spare = np.empty((2, longest), np.uint32)
    for node in range(len(spans)):
        begin, end, grid = spans[node, 0], spans[node, 1], grids[node]
        column, left, n_right, n_absent = grid // GRIDS, begin, 0, 0
        for at in range(begin, end):
            prefetch(bin_indices, np.int64(order[min(at + 3 * _AHEAD, end - 1)]) * bin_indices.shape[1] + column)
            row = order[at]
            branch = _branch(bins[grid, bin_indices[row, column]], last_left[node])
            order[left] = spare[0, n_right] = spare[1, n_absent] = row
            left, n_right, n_absent = (
                left + (branch == LEFT),
                n_right + (branch == RIGHT),
                n_absent + (branch == ABSENT),
            )
        for at in range(n_right):
            order[left + at] = spare[0, at]
        for at in range(n_absent):
            order[left + n_right + at] = spare[1, at]
        parted[node, LEFT, 0] = begin
        parted[node, LEFT, 1] = parted[node, RIGHT, 0] = left
        parted[node, RIGHT, 1] = parted[node, ABSENT, 0] = left + n_right
        parted[node, ABSENT, 1] = end
