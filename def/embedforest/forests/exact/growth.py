"""Exact greedy induction with each column sorted once, as with the pre-sorted deques in Sift Science's article.

Layout. A node owns one range of positions in every array. `entries[column]` holds an int64 for each row of the range,
in ascending order with missing values last: the value as an ordered key in the high half, the row's position in the low
half. The article's deques are these ranges, and a stable partition splits each in two. `rows` holds the label and the
weight at each position.

Why it is fast. Rows are renumbered as they are partitioned, so a node reads only its own range of `rows`, and a subtree
soon fits in cache. The new number also tells the side, so partitioning needs one look-up and no branch. A scan compares
gains by cross-multiplying, and looks at values and leaf sizes only where the gain would be the best so far. Near the
root the look-ups miss the cache, so they are prefetched.
"""

import heapq
from typing import NamedTuple

import numpy as np
from numba import uint64

from embedforest.jit import inner_loop, kernel, prefetch

# These two are scikit-learn's, so that the trees are too.
SAME_VALUE = np.float32(1e-7)  # no threshold falls between values this close
PURE = float(np.finfo(np.float64).eps)  # a node with no more impurity is a leaf
TIE = 1e-13  # gains within this share of a node's impurity tie, and the first wins

MAX_ROWS = 2**30
_LOW, _MISSING_KEY = 0xFFFFFFFF, 0x7FFFFFFF
_LABEL, _WEIGHT = 0, 1
_AHEAD = 48  # entries between a prefetch and its use
NODE = np.dtype(
    [(name, np.int32) for name in ("begin", "end", "depth", "left", "feature", "n_known_left", "missing_left")]
    + [(name, np.float64) for name in ("threshold", "gain", "cover")],
    align=True,
)


class Limits(NamedTuple):
    max_depth: int
    min_leaf: int
    max_leaves: int


class _Totals(NamedTuple):
    weight: float
    mean: float  # of the labels, for variance
    squares: float  # of the classes' weights, for Gini
    impurity: float  # times the weight


def presort(X: np.ndarray) -> np.ndarray:
    """The root's entries, for a float32 matrix."""
    entries = np.empty(X.shape[::-1], np.int64)
    _fill_entries(np.require(X, requirements=["C", "W"]), entries)
    entries.sort()
    return entries


def grow(
    entries: np.ndarray, labels: np.ndarray, weights: np.ndarray, n_classes: int, limits: Limits
) -> tuple[np.ndarray, np.ndarray]:
    """The NODE records, with each right child after its left one, and the leaf of each row. `entries` is used up.

    The impurity is Gini's over `n_classes` numbered classes, or with 0 the labels' variance.
    """
    n_rows = len(labels)
    most_leaves = min(max(n_rows // limits.min_leaf, 1), 2 ** min(limits.max_depth, 31))
    nodes, order = np.zeros(2 * min(most_leaves, limits.max_leaves) - 1, NODE), np.arange(n_rows, dtype=np.int32)
    rows = np.empty((n_rows, 2))
    rows[:, _LABEL], rows[:, _WEIGHT] = labels, weights
    # Gini over two classes is twice the variance of their numbers, which is quicker to scan.
    counts = np.empty((2, n_classes if n_classes > 2 else 0))
    nodes = nodes[: _grow(entries, rows, order, counts, limits, limits.max_leaves < most_leaves, nodes)]
    nodes["gain"] *= 1 + (n_classes == 2)
    leaves = np.flatnonzero(nodes["left"] < 0)
    leaves = leaves[np.argsort(nodes["begin"][leaves])]
    reached = np.empty(n_rows, np.int64)
    reached[order] = np.repeat(leaves, (nodes["end"] - nodes["begin"])[leaves])
    return nodes, reached


@inner_loop
def _flipped(bits: int) -> int:
    """A float32's bits as a signed integer in the same order, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@inner_loop
def _value(entry: int) -> np.float32:
    return np.int32(_flipped(entry >> 32)).view(np.float32)


@inner_loop
def _fill_entries(X: np.ndarray, entries: np.ndarray) -> None:
    for first in range(0, len(X), 256):
        for column in range(X.shape[1]):
            for row in range(first, min(first + 256, len(X))):
                value = X[row, column]
                key = _MISSING_KEY if np.isnan(value) else _flipped(np.float32(value).view(np.int32))  # type: ignore[arg-type]
                entries[column, row] = key << 32 | row


@kernel
def _grow(
    entries: np.ndarray,
    rows: np.ndarray,
    order: np.ndarray,
    counts: np.ndarray,
    limits: Limits,
    best_first: bool,
    nodes: np.ndarray,
) -> int:
    """Split the open leaf with the largest gain or, when order doesn't matter, the newest, which is still in cache."""
    n_rows = len(rows)
    moved, spare = np.empty(n_rows, np.uint32), np.empty(2 * n_rows + 1, np.int64)
    nodes[0].end = n_rows
    open_leaves = [(0.0, 0) for _ in range(0)]
    n_seen, n_nodes = 0, 1
    while True:
        for index in range(n_seen, n_nodes):
            if _find_split(entries, rows, counts, limits, nodes[index]):
                heapq.heappush(open_leaves, (-nodes[index].gain if best_first else -float(index), index))
        if not open_leaves or n_nodes == len(nodes):
            return n_nodes
        node = nodes[heapq.heappop(open_leaves)[1]]
        middle = _move_rows(entries[node.feature], rows, order, node, moved, spare)
        n_seen, n_nodes, node.left = n_nodes, n_nodes + 2, n_nodes
        left, right = nodes[n_seen], nodes[n_seen + 1]
        left.begin, left.end, right.begin, right.end = node.begin, middle, middle, node.end
        left.depth = right.depth = node.depth + 1
        if left.depth < limits.max_depth:
            for column in entries:
                _partition(column, node.begin, middle, node.end, moved, spare)


@inner_loop
def _totals(rows: np.ndarray, begin: int, end: int, classes: np.ndarray) -> _Totals:
    weight = total = squares = impurity = 0.0
    for k in range(len(classes)):
        classes[k] = 0
    for row in range(begin, end):
        weight += rows[row, _WEIGHT]
        total += rows[row, _WEIGHT] * (rows[row, _LABEL] - rows[begin, _LABEL])
        if len(classes):
            classes[int(rows[row, _LABEL])] += rows[row, _WEIGHT]
    mean = rows[begin, _LABEL] + total / weight
    for share in classes:
        squares += share * share
        impurity += share * (weight - share) / weight
    for row in range(begin, begin if len(classes) else end):
        impurity += rows[row, _WEIGHT] * (rows[row, _LABEL] - mean) ** 2
    return _Totals(weight, mean, squares, impurity)


@inner_loop
def _find_split(entries: np.ndarray, rows: np.ndarray, counts: np.ndarray, limits: Limits, node: np.record) -> bool:
    """Write a new leaf's cover and best split into it, and say whether it has one."""
    begin, end = node.begin, node.end
    totals = _totals(rows, begin, end, counts[0])
    node.left, node.cover, node.gain = -1, totals.weight, -totals.impurity
    if node.depth == limits.max_depth or end - begin < 2 * limits.min_leaf or totals.impurity <= PURE * totals.weight:
        return False
    for feature in range(len(entries)):
        column = entries[feature, begin:end]
        n_known = len(column)
        while n_known and column[n_known - 1] >> 32 == _MISSING_KEY:
            n_known -= 1
        for missing_left in range((n_known > 0) + (0 < n_known < len(column))):
            n_lead = (len(column) - n_known) * missing_left
            gain, cut = _scan(column, n_known, n_lead, rows, counts, totals, limits.min_leaf, node.gain)
            if cut:
                node.feature, node.gain, node.n_known_left = feature, gain, cut
                low, high = np.float64(_value(column[cut - 1])), np.float64(_value(column[min(cut, n_known - 1)]))
                node.threshold = low / 2 + high / 2 if cut < n_known else np.inf
                # Missing values that training never met follow the larger child.
                node.missing_left = missing_left if n_known < len(column) else 2 * cut > n_known
    node.gain = max(node.gain, 0.0)
    return node.n_known_left > 0


@inner_loop
def _scan(
    column: np.ndarray,
    n_known: int,
    n_lead: int,
    rows: np.ndarray,
    counts: np.ndarray,
    totals: _Totals,
    min_leaf: int,
    best: float,
) -> tuple[float, int]:
    """The best gain over `best`, and how many known values go left for it, or 0. `n_lead` missing rows go left too."""
    n_rows, is_gini, (weight, mean, right_squares, impurity) = len(column), counts.shape[1] > 0, totals
    unsplit, bar, cut = right_squares / weight, best + TIE * impurity, 0
    left = excess = left_squares = 0.0
    for k in range(counts.shape[1]):
        counts[1, k] = 0
    for at in range(-n_lead, min(n_known, n_rows - n_lead - min_leaf)):  # missing rows are last, so count from the end
        prefetch(rows, 2 * (column[min(at + _AHEAD, n_rows - 1)] & _LOW))
        row = uint64(column[at] & _LOW)
        label, own = rows[row, _LABEL], rows[row, _WEIGHT]
        left += own
        right = weight - left
        if is_gini:
            k = uint64(label)
            left_squares += own * (2 * counts[1, k] + own)
            counts[1, k] += own
            right_squares -= own * (2 * (counts[0, k] - counts[1, k]) + own)
            scaled_gain = left_squares * right + right_squares * left - unsplit * (left * right)
        else:
            excess += own * (label - mean)
            scaled_gain = excess * excess * weight
        if scaled_gain > bar * (left * right) and at >= max(min_leaf - n_lead - 1, 0) and right > 0:  # noqa: SIM102
            if at + 1 == n_known or _value(column[at + 1]) > _value(column[at]) + SAME_VALUE:
                best, cut = scaled_gain / (left * right), at + 1
                bar = best + TIE * impurity
    return best, cut


@inner_loop
def _move_rows(
    column: np.ndarray, rows: np.ndarray, order: np.ndarray, node: np.record, moved: np.ndarray, spare: np.ndarray
) -> int:
    """Put the left child's rows first, write each old position's new one to `moved`, and return where they end."""
    begin, end = node.begin, node.end
    middle = begin
    for at in range(begin, end):
        goes_left = at - begin < node.n_known_left or (node.missing_left != 0 and column[at] >> 32 == _MISSING_KEY)
        moved[column[at] & _LOW] = goes_left
        middle += goes_left
    left, right, copies = begin, middle, spare.view(np.float64)
    for row in range(begin, end):
        goes_left = moved[row]
        moved[row] = left if goes_left else right
        left, right = left + goes_left, right + 1 - goes_left
        copies[2 * moved[row]], copies[2 * moved[row] + 1] = rows[row, _LABEL], rows[row, _WEIGHT]
    for row in range(begin, end):
        rows[row, _LABEL], rows[row, _WEIGHT] = copies[2 * row], copies[2 * row + 1]
    for row in range(begin, end):
        spare[moved[row]] = order[row]
    for row in range(begin, end):
        order[row] = spare[row]
    return middle


@inner_loop
def _partition(column: np.ndarray, begin: int, middle: int, end: int, moved: np.ndarray, spare: np.ndarray) -> None:
    """Each entry is written to both sides, and only its own side's end moves on."""
    left, right = uint64(begin), uint64(0)
    for at in range(uint64(begin), uint64(end)):
        prefetch(moved, column[min(at + uint64(_AHEAD), uint64(end - 1))] & _LOW)
        position = moved[uint64(column[at] & _LOW)]
        column[left] = spare[right] = column[at] & ~_LOW | position
        left += uint64(position < middle)
        right += uint64(position >= middle)
    for at in range(right):
        column[left + at] = spare[at]
