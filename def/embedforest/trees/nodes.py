"""The one tree format: flat arrays that every trainer's output becomes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from embedforest.errors import InputError

# The bits of a split's missing rule.
MISSING_RIGHT = 1  # missing values go to the right child, not the left
ZERO_IS_MISSING = 2  # so do values within ZERO of 0
N_RULES = 4
ZERO = float(np.float32(1e-35))  # what LightGBM counts as zero
MISSING_BIN = 255
MAX_COLUMNS = 2**28

PER_NODE = {
    "feature": np.int32,
    "threshold": np.float64,
    "missing": np.uint8,
    "left": np.int32,
    "cover": np.float32,
    "gain": np.float32,
    "value": np.float64,
}
DTYPES = PER_NODE | {"start": np.int64, "output": np.int32, "base": np.float64}


@dataclass(frozen=True, eq=False)
class Nodes:
    """Binary trees, one after another. Each is stored breadth first, so its k-th split has children 2k+1 and 2k+2.

    An output's raw score is its base plus the value of the leaf that the row reaches in each of that output's trees.
    Instances are checked when they are made, because the kernels don't check bounds.
    """

    feature: np.ndarray  # the column a split reads; -1 in a leaf
    threshold: np.ndarray  # values up to and including it go left
    missing: np.ndarray  # the missing rule
    left: np.ndarray  # the left child, counted from the root; the right child follows it; -1 in a leaf
    cover: np.ndarray  # training weight at the node, as the trainer's TreeSHAP counts it
    gain: np.ndarray  # the loss a split removed
    value: np.ndarray  # a leaf's score; 0 in a split
    start: np.ndarray  # each tree's root, then the number of nodes
    output: np.ndarray  # the output each tree adds to
    base: np.ndarray  # each output's score before any tree
    n_columns: int

    def __post_init__(self) -> None:
        for name, dtype in DTYPES.items():
            array = getattr(self, name)
            found = f"{array.ndim}-D {array.dtype}" if isinstance(array, np.ndarray) else type(array).__name__
            expected = f"1-D {np.dtype(dtype)}"
            _require(found == expected, name, f"should be {expected}, but is {found}")
        self._check_sizes()
        self._check_links()
        self._check_numbers()

    def _check_sizes(self) -> None:
        _require(0 < self.n_columns <= MAX_COLUMNS, "n_columns", f"should be 1 to {MAX_COLUMNS}, not {self.n_columns}")
        _require(len(self.base) > 0, "base", "is empty")
        _require(len(self.start) == len(self.output) + 1, "start", "should have one more entry than `output`")
        _require(self.start[0] == 0 and np.all(self.start[1:] > self.start[:-1]), "start", "should rise from 0")
        for name in PER_NODE:
            size = len(getattr(self, name))
            _require(size == self.start[-1], name, f"has {size} entries for {self.start[-1]} nodes")

    def _check_links(self) -> None:
        is_split = self.feature >= 0
        splits_before = np.concatenate([[0], np.cumsum(is_split)])
        _require(
            np.array_equal(np.diff(self.start), 2 * np.diff(splits_before[self.start]) + 1),
            "feature",
            "should give each tree one more leaf than it has splits",
        )
        splits, tree = self.splits()
        left, root = self.left[splits], self.start[tree]
        in_order = np.array_equal(left, 2 * (np.arange(len(splits)) - splits_before[root]) + 1)
        _require(
            in_order and np.all(root + left > splits) and np.all(self.left[~is_split] == -1),
            "left",
            "should link each tree breadth first, without cycles",
        )

    def _check_numbers(self) -> None:
        for name, low, high in (
            ("feature", -1, self.n_columns - 1),
            ("output", 0, len(self.base) - 1),
            ("missing", 0, N_RULES - 1),
        ):
            array = getattr(self, name)
            _require(np.all((array >= low) & (array <= high)), name, f"should lie between {low} and {high}")
        for name in ("threshold", "cover", "gain"):
            _require(not np.isnan(getattr(self, name)).any(), name, "holds NaN")
        for name in ("value", "base"):
            _require(np.all(np.abs(getattr(self, name)) < 1e290), name, "should be finite and under 1e290")

    def splits(self) -> tuple[np.ndarray, np.ndarray]:
        """The index of every split, in order, and its tree."""
        return np.flatnonzero(self.feature >= 0), np.repeat(np.arange(len(self.output)), np.diff(self.start) // 2)

    def levels(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each depth from the roots down, the index of every split there and of its left child."""
        level = root = self.start[:-1]
        while (is_split := self.left[level] >= 0).any():
            level, root = level[is_split], root[is_split]
            left = root + self.left[level]
            yield level, left
            level, root = np.column_stack([left, left + 1]).ravel(), np.repeat(root, 2)

    def mean_steps(self) -> float:
        """How many splits a training row passes, over all trees. A tree without usable cover counts as balanced."""
        splits, tree = self.splits()
        with np.errstate(all="ignore"):
            steps = np.bincount(tree, self.cover[splits], len(self.output)) / self.cover[self.start[:-1]]
        n_splits = np.diff(self.start) // 2
        return float(np.where((steps >= 1) & (steps <= n_splits), steps, np.log2(n_splits + 1)).sum())

    @classmethod
    def from_links(
        cls,
        fields: Mapping[str, np.ndarray],
        roots: np.ndarray,
        output: np.ndarray,
        base: np.ndarray,
        n_columns: int,
    ) -> "Nodes":
        """Put nodes that come in any order into the format, dropping those no root leads to.

        `fields` holds every per-node array, and `right`. There `left` and `right` index the whole arrays, as `roots`
        does, and `left` is negative in a leaf.
        """
        left, right = fields["left"], fields["right"]
        links = np.concatenate([roots, left[left >= 0], right[left >= 0]])
        _require(((links >= 0) & (links < len(left))).all(), "left", "should link to nodes of the forest")
        levels, trees = [np.asarray(roots, np.int64)], [np.arange(len(roots))]
        reached = 0
        while (is_split := left[levels[-1]] >= 0).any():
            parents = levels[-1][is_split]
            levels.append(np.column_stack([left[parents], right[parents]]).ravel())
            trees.append(np.repeat(trees[-1][is_split], 2))
            reached += len(levels[-1])
            _require(reached < len(left), "left", "should link each node once")
        tree = np.concatenate(trees)
        order = np.concatenate(levels)[np.argsort(tree, kind="stable")]
        sizes = np.bincount(tree, minlength=len(roots))
        start = np.concatenate([[0], np.cumsum(sizes)])
        position = np.zeros(len(left), np.int64)
        position[order] = np.arange(len(order)) - np.repeat(start[:-1], sizes)

        is_leaf = left[order] < 0
        arrays = {name: fields[name][order] for name in PER_NODE}
        arrays["left"] = position[np.maximum(arrays["left"], 0)]
        for name, blank in {"feature": -1, "left": -1, "threshold": 0, "missing": 0, "gain": 0}.items():
            arrays[name] = np.where(is_leaf, blank, arrays[name])
        arrays["value"] = np.where(is_leaf, arrays["value"], 0)
        arrays |= {"start": start, "output": output, "base": base}
        return cls(**{name: np.asarray(arrays[name], dtype) for name, dtype in DTYPES.items()}, n_columns=n_columns)

    def head(self, n_trees: int) -> "Nodes":
        """The first trees, or all if there are fewer."""
        start = self.start[: n_trees + 1]
        per_node = {name: getattr(self, name)[: start[-1]] for name in PER_NODE}
        return replace(self, **per_node, start=start, output=self.output[:n_trees])

    def take(self, trees: np.ndarray) -> "Nodes":
        """These trees, in this order."""
        sizes = np.diff(self.start)[trees]
        start = np.concatenate([[0], sizes.cumsum()])
        picked = np.arange(start[-1]) + np.repeat(self.start[trees] - start[:-1], sizes)
        per_node = {name: getattr(self, name)[picked] for name in PER_NODE}
        return replace(self, **per_node, start=start, output=self.output[trees])

    @classmethod
    def combine(cls, parts: Sequence[tuple["Nodes", float, int]], n_columns: int, bias: np.ndarray) -> "Nodes":
        """The sum of `bias` and each part times its weight, reading columns from its first column on."""
        pieces = {name: [np.empty(0, dtype)] for name, dtype in (PER_NODE | {"output": np.int32}).items()}
        sizes, base = [np.zeros(1, np.int64)], bias
        for nodes, weight, first_column in parts:
            changed = {
                "feature": np.where(nodes.feature < 0, nodes.feature, nodes.feature + int(first_column)),
                "value": nodes.value * float(weight),
            }
            for name, arrays in pieces.items():
                arrays.append(changed.get(name, getattr(nodes, name)))
            sizes.append(np.diff(nodes.start))
            base = base + nodes.base * float(weight)
        joined = {name: np.concatenate(arrays) for name, arrays in pieces.items()}
        return cls(**joined, start=np.concatenate(sizes).cumsum(), base=base, n_columns=int(n_columns))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name).copy() for name in DTYPES} | {
            "n_columns": np.array([self.n_columns], np.int64)
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Nodes":
        for name in (*DTYPES, "n_columns"):
            _require(name in arrays, name, "is absent")
        n_columns = np.asarray(arrays["n_columns"])
        _require(n_columns.shape == (1,) and n_columns.dtype == np.int64, "n_columns", "should hold one int64")
        # Copies, so that what was checked can't change under the kernels, as a mapped file might.
        return cls(**{name: np.array(arrays[name]) for name in DTYPES}, n_columns=int(n_columns[0]))


def _require(condition: bool | np.bool_, name: str, problem: str) -> None:
    if not condition:
        raise InputError(
            f"The forest is damaged: `{name}` {problem}. Restore the model from a copy, or train it again."
        )
