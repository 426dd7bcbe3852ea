"""Making a forest's score never fall, or never rise, along some of its columns."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from embedforest.trees.forest import Forest


def made_monotone(forest: Forest, directions: Mapping[int, int]) -> Forest:
    """With no leaf on the low side of a constrained split above a leaf on its high side.

    `directions` is 1 for a column along which the score rises, and -1 for one along which it falls. Where two sides
    overlap, their leaves are clipped at the split's mean. Trees that a library grew under its own constraints don't
    overlap, and so stay as they are.
    """
    if not directions:
        return forest
    nodes, levels = forest.nodes, list(forest.nodes.levels())
    signs = np.zeros(nodes.n_columns, np.int64)
    signs[list(directions)] = list(directions.values())
    least, most, mean = (nodes.value.copy() for _ in range(3))
    for splits, left in reversed(levels):
        least[splits], most[splits] = np.minimum(least[left], least[left + 1]), np.maximum(most[left], most[left + 1])
        covers = nodes.cover[[left, left + 1]] + np.float64(1e-30)
        mean[splits] = np.average(mean[[left, left + 1]], axis=0, weights=covers)
    floor, ceiling = np.full(len(mean), -np.inf), np.full(len(mean), np.inf)
    for splits, left in levels:
        floor[[left, left + 1]], ceiling[[left, left + 1]] = floor[splits], ceiling[splits]
        sign = signs[nodes.feature[splits]]
        splits, low, high = (each[sign != 0] for each in (splits, left + (sign < 0), left + (sign > 0)))
        between = np.clip(mean[splits], *np.sort([most[low], least[high]], axis=0))
        ceiling[low] = floor[high] = np.clip(between, floor[splits], ceiling[splits])
    return Forest(replace(nodes, value=np.where(nodes.feature < 0, np.clip(nodes.value, floor, ceiling), 0)))
