"""Input columns ranked by the gain of their splits, and the pairs of them that splits use together."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from embedforest.inspection.columns import MIXTURES, StackColumns


class Ranked(NamedTuple):
    name: str
    gain: float
    share: float  # of all gain
    splits: float


class Pair(NamedTuple):
    first: str
    second: str
    times: float


def _ranked(names: list[str], gains: np.ndarray, splits: np.ndarray) -> list[Ranked]:
    shares = gains / (gains.sum() or 1.0)
    ranked = map(Ranked, names, gains.tolist(), shares.tolist(), splits.tolist())
    return sorted(ranked, key=lambda each: -each.gain)


class Importance:
    """A stack column's gain and splits go to its sources in the shares that the model's `averages` hold."""

    def __init__(self, stack: StackColumns) -> None:
        self.stack, size = stack, len(stack.columns)
        self._gains, self._splits = np.zeros((2, size))
        self._follows = sparse.csr_array((size, size))  # how often a split on one column has a child on another
        for forest in stack.model.forests.values():
            nodes = forest.nodes
            splits, tree = nodes.splits()
            self._gains += np.bincount(nodes.feature[splits], nodes.gain[splits], size)
            self._splits += np.bincount(nodes.feature[splits], minlength=size)
            left = nodes.start[tree] + nodes.left[splits]
            above, below = np.tile(nodes.feature[splits], 2), nodes.feature[np.concatenate([left, left + 1])]
            kept = (below >= 0) & (below != above)
            self._follows += sparse.csr_array((np.ones(kept.sum()), (above[kept], below[kept])), (size, size))

    @cached_property
    def _shares(self) -> sparse.csr_array:
        """(stack columns, input columns)."""
        stack, n_inputs = self.stack, len(self.stack.inputs)
        mixed = stack.model.averages.get("shares", np.full((len(MIXTURES), n_inputs), 1 / n_inputs))
        sources = sparse.vstack([sparse.eye_array(n_inputs), sparse.csr_array(mixed)])
        links = stack.links.shares, (stack.links.columns, stack.links.sources % sources.shape[0])
        return sparse.csr_array(links, (len(stack.columns), sources.shape[0])) @ sources

    def of_inputs(self) -> list[Ranked]:
        return _ranked(self.stack.inputs, self._gains @ self._shares, self._splits @ self._shares)

    def of_stack(self) -> list[Ranked]:
        ranked = _ranked([column.name for column in self.stack.columns], self._gains, self._splits)
        return [each for each in ranked if each.splits]

    def pairs(self, most: int) -> list[Pair]:
        """A pair counts once where a split on one is the child of a split on the other, or a split reads both."""
        n_sources = np.array([len(column.sources) for column in self.stack.columns])
        # With even shares, these weights make the pairs within one column's sources sum to 1 a split.
        within = np.where(n_sources > 1, self._splits * n_sources / np.maximum(n_sources - 1, 1), 0)
        ordered = self._shares.T @ (self._follows + sparse.diags_array(within)) @ self._shares
        counts, names = sparse.triu(ordered + ordered.T, 1).tocoo(), self.stack.inputs
        order = np.lexsort((counts.col, counts.row, -counts.data))[:most]
        return [
            Pair(names[counts.row[k]], names[counts.col[k]], float(counts.data[k]))
            for k in order
            if counts.data[k] >= 0.5
        ]
