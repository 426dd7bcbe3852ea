"""A forest whose splits are sigmoids, and its conversion between the one tree format and the kernels' layout."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from embedforest.errors import InputError
from embedforest.trees.forest import Forest
from embedforest.trees.fuzzy import kernels
from embedforest.trees.fuzzy.kernels import INVERSE_WIDTH, LEFT_VALUE, THRESHOLD, Structure
from embedforest.trees.nodes import MISSING_RIGHT, Nodes

TOLERANCE = 9e-5  # of a raw score, for pruning; it leaves float32's rounding room within 1e-4
LANES = 16
MAX_PARAMETER = 1e12  # so that products stay finite in float32
_ONE_ROW, BLOCK = (np.float32(0),), (np.float32(0),) * LANES
_FEW_ROWS = 2  # up to so many go one at a time, which prunes more and wastes no lanes


class FuzzySplits:
    """A forest's splits in the kernels' order. Trees that never split are part of `base`."""

    def __init__(self, nodes: Nodes) -> None:
        levels, roots, n_splits = list(nodes.levels()), nodes.start[:-1], np.diff(nodes.start) // 2
        size, slot = np.zeros((2, len(nodes.left)), np.int64)
        for parent, left in reversed(levels):
            size[parent] = 1 + size[left] + size[left + 1]
        slot[roots] = 1
        for parent, left in levels:
            slot[left], slot[left + 1] = slot[parent] + 1, slot[parent] + 1 + size[left]
        slot[size == 0] = 0
        splits, tree = nodes.splits()
        order = np.lexsort((slot[splits], tree))
        self.nodes, self.node = nodes, splits[order]
        self.children = (roots[tree] + nodes.left[self.node])[:, None] + np.arange(2)
        self.base = nodes.base + np.bincount(nodes.output, nodes.value[roots], len(nodes.base))
        self.structure = Structure(
            links=np.column_stack([nodes.feature[self.node], slot[self.children], size[self.node]]).astype(np.uint32),
            missing_right=nodes.missing[self.node] == MISSING_RIGHT,
            first=np.concatenate([[0], n_splits[n_splits > 0].cumsum()]),
            output=nodes.output[n_splits > 0].astype(np.int64),
            n_slots=int(n_splits.max(initial=1)) + 1,
            n_outputs=len(nodes.base),
        )

    def parameters(self, inverse_width: np.ndarray) -> np.ndarray:
        """Float64 (splits, 4): the split value, the inverse width, and each child's value if it is a leaf."""
        values = self.nodes.value[self.children] * (self.nodes.left[self.children] < 0)
        return np.column_stack([self.nodes.threshold[self.node], inverse_width[self.node], values])

    def forest(self, parameters: np.ndarray) -> "FuzzyForest":
        """The inverse of `parameters`."""
        threshold, value = self.nodes.threshold.copy(), self.nodes.value.copy()
        inverse_width = np.zeros(len(value), np.float32)
        threshold[self.node], inverse_width[self.node] = parameters[:, THRESHOLD], parameters[:, INVERSE_WIDTH]
        value[self.children] = parameters[:, LEFT_VALUE:]
        return FuzzyForest(replace(self.nodes, threshold=threshold, value=value), inverse_width)


class FuzzyForest:
    """Trees over bin indices in which a split sends sigmoid(inverse width * (bin - threshold)) of a row right.

    A missing value takes its own branch wholly. Scores are within 1e-4 of the sum over every leaf, and have the same
    bits for one row as in any batch. It never changes, so threads may share it.
    """

    def __init__(self, nodes: Nodes, inverse_width: np.ndarray) -> None:
        if inverse_width.dtype != np.float32 or inverse_width.shape != nodes.left.shape:
            raise InputError("A fuzzy forest needs one float32 inverse width for each node.")
        splits = FuzzySplits(nodes)
        parameters = splits.parameters(inverse_width)
        in_range = (np.abs(parameters) <= MAX_PARAMETER).all() and (parameters[:, INVERSE_WIDTH] > 0).all()
        if not in_range or (nodes.missing > MISSING_RIGHT).any():
            raise InputError("A fuzzy forest needs finite numbers, positive inverse widths, and no zero as missing.")
        self.nodes, self.inverse_width = nodes, inverse_width
        self.n_trees, self.n_columns, self.n_outputs = len(nodes.output), nodes.n_columns, len(nodes.base)
        self._structure, self._base = splits.structure, splits.base
        self._table = kernels.pack(splits.structure, parameters.astype(np.float32), TOLERANCE)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "FuzzyForest":
        return cls(Nodes.from_arrays(arrays), np.array(arrays["inverse_width"]))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return self.nodes.to_arrays() | {"inverse_width": self.inverse_width.copy()}

    def hardened(self) -> Forest:
        """The limit as every inverse width grows."""
        return Forest(self.nodes)

    def predict_binned(self, bin_indices: np.ndarray) -> np.ndarray:
        """Raw scores, shape (rows, outputs), of a uint8 matrix in which 255 is missing and the rest are values."""
        if bin_indices.dtype != np.uint8 or bin_indices.shape[1:] != (self.n_columns,):
            raise InputError(
                f"bin_indices should be uint8 (rows, {self.n_columns}), but is {bin_indices.dtype} {bin_indices.shape}."
            )
        like = _ONE_ROW if len(bin_indices) <= _FEW_ROWS else BLOCK
        return kernels.forward(self._structure, self._table, like, np.ascontiguousarray(bin_indices)) + self._base

    def __reduce__(self) -> tuple[type, tuple[Nodes, np.ndarray]]:
        return FuzzyForest, (self.nodes, self.inverse_width)

    def __repr__(self) -> str:
        return f"FuzzyForest({self.n_trees} trees, {self.n_columns} columns, {self.n_outputs} outputs)"


def forest_from_arrays(arrays: Mapping[str, np.ndarray]) -> Forest | FuzzyForest:
    return (FuzzyForest if "inverse_width" in arrays else Forest).from_arrays(arrays)
