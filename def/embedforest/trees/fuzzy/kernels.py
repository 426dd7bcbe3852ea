"""Equations 6, 8 and 9 and their gradients, in O(nodes) a row.

Layout. Only splits are stored, each tree's depth first, so a subtree is one run. A split has four `links` and a row of
`table`. Rows go through the forest a vector at a time, from a tile that holds one vector a column. A tree's scratch
has a slot for each split, from 1; slot 0 stands for any leaf.

Why it is fast. A split costs one polynomial, one division and no branch that depends on a single row. The product of
equation 8 is shared along each path, and the backward pass sums each subtree once, where the paper's appendix has a
product over the path for every leaf and node.

Pruning. A subtree's score is a weighted mean of its leaves, so putting the middle of their range in its place errs by
at most the row's probability of reaching it times half that range. Where that is within the subtree's share of the
tolerance (its share of the output's splits), the row stops there. Pruned subtrees don't overlap, so a score is within
the tolerance of the full sum. A subtree where every row of the vector stops is skipped.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from embedforest.jit import kernel
from embedforest.trees.fuzzy.lanes import add_totals, any_above, load, multiply_add, power_of_two, store, where_above
from embedforest.trees.native import part
from embedforest.trees.nodes import MISSING_BIN

COLUMN, LEFT, RIGHT, SIZE = range(4)  # of `links`: the children's slots, and the splits in the subtree
THRESHOLD, INVERSE_WIDTH, LEFT_VALUE, RIGHT_VALUE = range(4)  # the parameters; a value is 0 unless the child is a leaf
SLOPE, MISSING_POWER, FLOOR, MIDDLE = range(4, 8)  # what `pack` adds to them
_ABSENT = -1e30  # a missing value, in the tile
_SURE = 1e3  # a power of two that sends a row wholly one way


class Structure(NamedTuple):
    """What the third step leaves unchanged: the paper's Ψ, and the branch that missing values take."""

    links: np.ndarray  # uint32 (splits, 4)
    missing_right: np.ndarray  # bool (splits)
    first: np.ndarray  # int64: each tree's first split, then the number of splits
    output: np.ndarray  # int64: each tree's output
    n_slots: int
    n_outputs: int


@kernel
def pack(structure: Structure, parameters: np.ndarray, tolerance: float) -> np.ndarray:
    """The table: each split's parameters, and the probability up to which a row stops there."""
    links, first = structure.links, structure.first
    table, splits = np.empty((len(links), 8), parameters.dtype), np.zeros(structure.n_outputs)
    low, high = np.zeros(structure.n_slots), np.zeros(structure.n_slots)
    for tree in range(len(structure.output)):
        splits[structure.output[tree]] += first[tree + 1] - first[tree]
    for tree in range(len(structure.output)):
        for k in range(first[tree + 1] - 1, first[tree] - 1, -1):
            left, right, slot = links[k, LEFT], links[k, RIGHT], k - first[tree] + 1
            low[slot] = min(low[left] + parameters[k, LEFT_VALUE], low[right] + parameters[k, RIGHT_VALUE])
            high[slot] = max(high[left] + parameters[k, LEFT_VALUE], high[right] + parameters[k, RIGHT_VALUE])
            for column in range(4):
                table[k, column] = parameters[k, column]
            table[k, SLOPE] = -parameters[k, INVERSE_WIDTH] / math.log(2)
            table[k, MISSING_POWER] = -_SURE if structure.missing_right[k] else _SURE
            allowed = tolerance * links[k, SIZE] / splits[structure.output[tree]]
            table[k, FLOOR] = allowed / max((high[slot] - low[slot]) / 2, 1e-30)
            table[k, MIDDLE] = (high[slot] + low[slot]) / 2
    return table


@part
def _fill(tile: np.ndarray, reach: np.ndarray, rows: np.ndarray, start: int) -> int:
    """Take the next rows into the tile, and mark their lanes with 1 in `reach`."""
    size = min(tile.shape[1], len(rows) - start)
    for lane in range(tile.shape[1]):
        reach[0, lane] = lane < size
    for lane in range(size):
        for column in range(rows.shape[1]):
            value = rows[uint64(start + lane), column]
            tile[column, lane] = _ABSENT if value == MISSING_BIN else value
    return size


@part
def _odds(table: np.ndarray, k: Any, value: Any) -> Any:
    """Of left to right, so equation 6's right share is 1 / (odds + 1). As in the trainers, large values go right."""
    power = (value - table[k, THRESHOLD]) * table[k, SLOPE]
    return power_of_two(where_above(value, _ABSENT, power, table[k, MISSING_POWER]))


@kernel
def forward(structure: Structure, table: np.ndarray, like: Any, rows: np.ndarray) -> np.ndarray:
    """Equations 8 and 9: (rows, outputs) sums of every leaf's value times the probability of reaching it."""
    links, first, n_lanes = structure.links, structure.first, len(like)
    scores = np.zeros((len(rows), structure.n_outputs))
    tile, reach = np.zeros((rows.shape[1], n_lanes), table.dtype), np.empty((structure.n_slots, n_lanes), table.dtype)
    for start in range(0, len(rows), n_lanes):
        size = _fill(tile, reach, rows, start)
        present = load(reach, 0, like)
        for tree in range(len(structure.output)):
            root, end, score = uint64(first[tree]), uint64(first[tree + 1]), present * 0
            store(reach, 1, present)
            k = root
            while k < end:
                arriving = load(reach, k - root + uint64(1), like)
                passing = where_above(arriving, table[k, FLOOR], arriving, 0)
                score = multiply_add(arriving - passing, table[k, MIDDLE], score)
                if not any_above(arriving, table[k, FLOOR]):
                    k += uint64(links[k, SIZE])
                    continue
                odds = _odds(table, k, load(tile, links[k, COLUMN], like))
                right = passing / (odds + 1)
                left = right * odds
                store(reach, links[k, LEFT], left)
                store(reach, links[k, RIGHT], right)
                score = multiply_add(left, table[k, LEFT_VALUE], multiply_add(right, table[k, RIGHT_VALUE], score))
                k += uint64(1)
            store(reach, 0, score)
            for lane in range(size):
                scores[uint64(start + lane), uint64(structure.output[tree])] += reach[0, lane]
    return scores


@kernel
def backward(
    structure: Structure, table: np.ndarray, like: Any, rows: np.ndarray, deltas: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of the parameters and of the rows, given those of the scores (equation 10).

    With p the probability of reaching a split, and V the score of a subtree for a row that reaches it, the score's
    derivative by the sigmoid's argument is p * left share * right share * (V right - V left). Equations 12, 14 and 16
    are that times (value - threshold), -inverse width and inverse width.
    """
    links, first, n_lanes = structure.links, structure.first, len(like)
    of_parameters, of_rows = np.zeros((len(links), 4), table.dtype), np.empty(rows.shape, table.dtype)
    tile, of_tile = np.zeros((2, rows.shape[1], n_lanes), table.dtype)
    reach, rights, below = np.zeros((3, structure.n_slots, n_lanes), table.dtype)
    delta_tile, visited = np.zeros((structure.n_outputs, n_lanes), table.dtype), np.empty(structure.n_slots, np.uint64)
    for start in range(0, len(rows), n_lanes):
        size = _fill(tile, reach, rows, start)
        present = load(reach, 0, like)
        for lane in range(size):
            for output in range(structure.n_outputs):
                delta_tile[output, lane] = deltas[start + lane, output]
        for tree in range(len(structure.output)):
            root, end, n_visited = uint64(first[tree]), uint64(first[tree + 1]), 0
            store(reach, 1, present)
            k = root
            while k < end:
                slot = k - root + uint64(1)
                arriving = load(reach, slot, like)
                if not any_above(arriving, table[k, FLOOR]):
                    store(below, slot, present * table[k, MIDDLE])
                    k += uint64(links[k, SIZE])
                    continue
                passing = where_above(arriving, table[k, FLOOR], arriving, 0)
                right = 1 / (_odds(table, k, load(tile, links[k, COLUMN], like)) + 1)
                store(rights, slot, right)
                store(reach, slot, passing)
                store(reach, links[k, LEFT], passing - right * passing)
                store(reach, links[k, RIGHT], right * passing)
                visited[uint64(n_visited)] = k
                n_visited += 1
                k += uint64(1)

            delta = load(delta_tile, structure.output[tree], like)
            for visit in range(n_visited - 1, -1, -1):
                k = visited[uint64(visit)]
                slot, column = k - root + uint64(1), links[k, COLUMN]
                passing, right, value = load(reach, slot, like), load(rights, slot, like), load(tile, column, like)
                on_left = load(below, links[k, LEFT], like) + table[k, LEFT_VALUE]
                lift = right * (load(below, links[k, RIGHT], like) + table[k, RIGHT_VALUE] - on_left)
                store(below, slot, where_above(passing, 0, on_left + lift, table[k, MIDDLE]))
                weight = passing * delta
                to_right = weight * right
                pull = where_above(value, _ABSENT, (weight - to_right) * lift, 0)
                store(of_tile, column, multiply_add(pull, table[k, INVERSE_WIDTH], load(of_tile, column, like)))
                add_totals(of_parameters, k, (pull, pull * (value - table[k, THRESHOLD]), weight - to_right, to_right))
        for lane in range(size):
            for column in range(rows.shape[1]):
                of_rows[uint64(start + lane), column], of_tile[column, lane] = of_tile[column, lane], 0
    for k in range(len(links)):
        of_parameters[k, THRESHOLD] *= -table[k, INVERSE_WIDTH]
        of_parameters[k, LEFT_VALUE] *= links[k, LEFT] == 0
        of_parameters[k, RIGHT_VALUE] *= links[k, RIGHT] == 0
    return of_parameters, of_rows
