"""Leaf values as the kernels add them: 64-bit fixed point.

Integer addition is associative, so a score has the same bits whichever kernel, batch or thread gives it, and the
kernels are free to finish trees in any order. A leaf is rounded by at most 2**-62 of its output's largest score.
"""

from typing import NamedTuple

import numpy as np

from embedforest.trees.nodes import Nodes


class Leaves(NamedTuple):
    value: np.ndarray  # int64 for each node, in units
    scale: np.ndarray  # for each output: its unit, then its base, which takes in the trees that never split


def fixed_point(nodes: Nodes) -> Leaves:
    roots, sizes, n_outputs = nodes.start[:-1], np.diff(nodes.start), len(nodes.base)
    constant = np.bincount(nodes.output, np.where(sizes == 1, nodes.value[roots], 0), n_outputs)
    largest = np.bincount(nodes.output, np.maximum.reduceat(np.abs(nodes.value), roots), n_outputs)
    unit = np.ldexp(1.0, np.maximum(np.frexp(largest)[1], -900) - 62)
    value = np.rint(nodes.value / np.repeat(unit[nodes.output], sizes)).astype(np.int64)
    return Leaves(value, np.column_stack([unit, nodes.base + constant]))
