"""TreeSHAP: each column's Shapley value, when a column that is unknown sends a row down both branches by cover.

Along a path, let a column's splits pass the share `known` of the row, and the share `unknown` of the training rows. A
leaf gives that column its value x (known - unknown) x the integral over t from 0 to 1 of the product, over the path's
other columns, of unknown (1 - t) + known t. That is a polynomial, so Gauss-Legendre quadrature gives it exactly, with
half as many points as the path has columns. `known` may be a fraction, which covers fuzzy splits.

Layout. A tree is walked depth first with a block of rows, and every array of scratch is (depth, point, row).

Why it is fast. The product is shared down each path and the leaves are summed up it, so a node costs O(depth) where
the original algorithm pays O(depth²) a leaf. The innermost loops run over rows, without branches.
"""

from functools import cache

import numpy as np

from embedforest.jit import kernel
from embedforest.trees import Forest, Nodes
from embedforest.trees.fuzzy import FuzzyForest
from embedforest.trees.nodes import MISSING_RIGHT, ZERO, ZERO_IS_MISSING

BLOCK_ROWS = 64
MAX_POINTS = 48  # exact up to twice as many distinct columns on a path, and very close beyond
_NEVER = 1e-60  # stands for a share of 0, so that it can be divided by


@cache
def _quadratures() -> np.ndarray:
    """(points used, 2, MAX_POINTS): the points in (0, 1), and their weights."""
    table = np.zeros((MAX_POINTS + 1, 2, MAX_POINTS))
    for size in range(1, MAX_POINTS + 1):
        points, weights = np.polynomial.legendre.leggauss(size)
        table[size, :, :size] = (points + 1) / 2, weights / 2
    return table


def _depth_and_points(nodes: Nodes) -> tuple[int, np.ndarray]:
    """The forest's depth, and how many points each tree needs."""
    runs, above, depth = np.zeros(len(nodes.left), np.int32), np.full(len(nodes.left), -1, np.int32), 0
    for parent, left in nodes.levels():
        runs[left] = runs[left + 1] = runs[parent] + (nodes.feature[parent] != above[parent])
        above[left] = above[left + 1] = nodes.feature[parent]
        depth += 1
    columns = np.minimum(np.maximum.reduceat(runs, nodes.start[:-1]), nodes.n_columns)
    return depth, np.clip((columns + 1) // 2, 1, MAX_POINTS).astype(np.int64)


class TreeShap:
    """A forest's score is `expected` plus the sum of a row's `values` over the columns."""

    def __init__(self, forest: Forest | FuzzyForest) -> None:
        self._nodes = nodes = forest.nodes
        self._inverse_width = forest.inverse_width if isinstance(forest, FuzzyForest) else np.empty(0, np.float32)
        self._depth, self._points = _depth_and_points(nodes)
        self._passed, reach = np.ones((2, len(nodes.left)))  # each node's share of its parent's cover, and its root's
        for parent, left in nodes.levels():
            covers = np.maximum(nodes.cover[[left, left + 1]], _NEVER, dtype=np.float64)
            self._passed[[left, left + 1]] = covers / covers.sum(axis=0)
            reach[[left, left + 1]] = reach[parent] * self._passed[[left, left + 1]]
        outputs = np.repeat(nodes.output, np.diff(nodes.start))
        self.expected = nodes.base + np.bincount(outputs, reach * nodes.value, len(nodes.base))

    def values(self, X: np.ndarray) -> np.ndarray:
        """(rows, outputs, columns), for a matrix with NaN where a value is missing."""
        nodes = self._nodes
        if X.shape[1:] != (nodes.n_columns,):
            raise ValueError(f"The forest has {nodes.n_columns} columns, but X has shape {X.shape}.")
        splits = nodes.feature, nodes.threshold, nodes.missing, self._inverse_width
        trees = nodes.start, nodes.output, self._points, nodes.left, nodes.value, self._passed
        found = np.empty((len(X), len(nodes.base), nodes.n_columns))
        for at in range(0, len(X), BLOCK_ROWS):
            tile = np.array(X[at : at + BLOCK_ROWS].T, np.float64, order="C")
            sums = np.zeros((len(nodes.base), *tile.shape))
            _add_values(splits, trees, self._depth, _quadratures(), tile, sums)
            found[at : at + BLOCK_ROWS] = sums.transpose(2, 0, 1)
        return found


@kernel
def _add_values(
    splits: tuple, trees: tuple, depth: int, quadratures: np.ndarray, tile: np.ndarray, sums: np.ndarray
) -> None:
    """Level d of the scratch describes the edge into the path's node d. Level 0 stands for a column not yet met."""
    feature, threshold, missing, inverse_width = splits
    start, output, n_points, left, value, passed = trees
    n_rows, most_points = tile.shape[1], 1
    for size in n_points:
        most_points = max(most_points, size)
    path, earlier = (
        np.zeros(depth + 1, np.int64),
        np.zeros(depth + 1, np.int64),
    )  # earlier: the same column's last level
    last_level = np.zeros(len(tile), np.int64)
    unknown, known = np.ones(depth + 1), np.ones((depth + 1, n_rows))
    rightward = np.ones((depth + 1, n_rows))  # the share of each row that the path's node sends right
    shape = (depth + 1, most_points, n_rows)
    inverse, product, below = np.ones(shape), np.ones(shape), np.ones(shape)  # below: leaves' values x their products

    for tree in range(len(output)):
        root, level, entering = start[tree], 0, True
        points, weights = quadratures[n_points[tree], 0], quadratures[n_points[tree], 1]
        path[0] = root
        while left[root] >= 0:
            node = path[level]
            if entering and level:
                column, is_right = feature[path[level - 1]], node != root + left[path[level - 1]]
                before = earlier[level] = last_level[column]
                last_level[column], unknown[level] = level, max(unknown[before] * passed[node], _NEVER)
                sign, own_value = 2.0 * is_right - 1, value[node]
                for row in range(n_rows):
                    known[level, row] = known[before, row] * (1 - is_right + sign * rightward[level - 1, row])
                for q in range(n_points[tree]):
                    t, of_unknown = points[q], unknown[level] * (1 - points[q])
                    for row in range(n_rows):
                        inverse[level, q, row] = 1 / (of_unknown + known[level, row] * t)
                    for row in range(n_rows):
                        factor = (of_unknown + known[level, row] * t) * inverse[before, q, row]
                        product[level, q, row] = product[level - 1, q, row] * factor
                    for row in range(n_rows):
                        below[level, q, row] = product[level, q, row] * own_value
            if entering and left[node] >= 0:
                column, cut, if_missing = feature[node], threshold[node], missing[node] & MISSING_RIGHT
                band = ZERO if missing[node] & ZERO_IS_MISSING else -1.0
                for row in range(n_rows):
                    rightward[level, row] = tile[column, row] > cut
                for row in range(n_rows if len(inverse_width) else 0):
                    rightward[level, row] = 1 / (1 + np.exp(min(inverse_width[node] * (cut - tile[column, row]), 40)))
                for row in range(n_rows):
                    rightward[level, row] = rightward[level, row] if abs(tile[column, row]) > band else if_missing
                level += 1
                path[level] = root + left[node]
                continue
            if not level:
                break

            # Leaving a node. An earlier edge of the same column will claim these leaves too, so its part is taken off.
            column, before = feature[path[level - 1]], earlier[level]
            last_level[column], own_sums = before, sums[output[tree], column]
            share, share_before = unknown[level], unknown[before]
            for q in range(n_points[tree]):
                weight = weights[q]
                for row in range(n_rows):
                    own = (known[level, row] - share) * inverse[level, q, row]
                    own -= (known[before, row] - share_before) * inverse[before, q, row]
                    own_sums[row] += weight * own * below[level, q, row]
                for row in range(n_rows):
                    below[level - 1, q, row] += below[level, q, row]
            entering = node == root + left[path[level - 1]]
            path[level] += entering
            level -= not entering
