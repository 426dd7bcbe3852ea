"""A forest that scores rows."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from embedforest.errors import InputError
from embedforest.tables.names import match_columns
from embedforest.trees.lightgbm_text import lightgbm_names, read_lightgbm
from embedforest.trees.native import Kernel
from embedforest.trees.nodes import Nodes
from embedforest.trees.sweep import pack_sweep, rows_worth_sweeping
from embedforest.trees.walk import pack_walk
from embedforest.trees.xgboost_json import read_xgboost, xgboost_names

_BINNED, _SINGLE, _DOUBLE = np.dtype(np.uint8), np.dtype(np.float32), np.dtype(np.float64)
_MIN_THREAD_ROWS = 256
_NAMES = "column_names"  # among the arrays, as the bytes of a JSON list


class Forest:
    """Trees in the one format, and the kernels that score them. It never changes, so threads may share it.

    Small batches and big trees are walked and the rest are swept, with the same bits either way. Each kernel's packed
    form is made when it is first needed.
    """

    def __init__(self, nodes: Nodes, column_names: Sequence[str] = ()) -> None:
        if column_names and len(column_names) != nodes.n_columns:
            raise InputError(f"A forest of {nodes.n_columns} columns can't have {len(column_names)} column names.")
        self.nodes = nodes
        self.column_names = list(column_names)  # empty if it was trained without names
        self.n_trees = len(nodes.output)
        self.n_columns = nodes.n_columns
        self.n_outputs = len(nodes.base)
        self._sweep_from = rows_worth_sweeping(nodes)
        self._walks: dict[np.dtype, Kernel] = {}
        self._sweeps: dict[np.dtype, Kernel] = {}

    @classmethod
    def from_lightgbm(cls, booster: Any) -> "Forest":
        """Import a Booster or scikit-learn estimator, up to its best iteration.

        Scores equal its `predict(X, raw_score=True)`. In rf mode that is the trees' sum, not their mean.
        """
        return cls(read_lightgbm(booster), lightgbm_names(booster))

    @classmethod
    def from_xgboost(cls, booster: Any) -> "Forest":
        """Import a Booster or scikit-learn estimator, up to its best iteration. Scores equal its margins."""
        return cls(read_xgboost(booster), xgboost_names(booster))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Forest":
        """Check and load what `to_arrays` gave."""
        try:
            names = list(map(str, json.loads(arrays[_NAMES].tobytes()))) if _NAMES in arrays else []
        except (TypeError, ValueError):
            raise InputError(f"The forest is damaged: `{_NAMES}` is not a list. Restore it from a copy.") from None
        return cls(Nodes.from_arrays(arrays), names)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The whole forest as plain one-dimensional arrays."""
        names = {_NAMES: np.frombuffer(json.dumps(self.column_names).encode(), np.uint8)} if self.column_names else {}
        return self.nodes.to_arrays() | names

    def head(self, n_trees: int) -> "Forest":
        """The first trees and the base score. A boosting round holds one tree for each output."""
        if n_trees < 0:
            raise InputError(f"n_trees should be 0 or more, but is {n_trees}.")
        return Forest(self.nodes.head(n_trees), self.column_names)

    @classmethod
    def combine(cls, parts: Sequence[tuple["Forest", float, int]], n_columns: int, bias: ArrayLike) -> "Forest":
        """The sum of `bias` and each `(forest, weight, first_column)`, as one forest over `n_columns` columns."""
        base = np.array(bias, np.float64, ndmin=1)
        for forest, _, first_column in parts:
            if base.shape != (forest.n_outputs,):
                raise InputError(f"A forest of {forest.n_outputs} outputs can't take a bias of shape {base.shape}.")
            if not 0 <= first_column <= n_columns - forest.n_columns:
                raise InputError(
                    f"A forest of {forest.n_columns} columns from column {first_column} doesn't fit in {n_columns}."
                )
        nodes = Nodes.combine([(forest.nodes, weight, first) for forest, weight, first in parts], n_columns, base)
        named = {(first + at, name) for forest, _, first in parts for at, name in enumerate(forest.column_names)}
        names = dict(sorted(named))
        if len(names) < len(named):
            raise InputError("The forests have different names for one column. Train them on columns in one order.")
        return cls(nodes, list(names.values()) if len(names) == len(set(names.values())) == n_columns else ())

    def predict(self, X: ArrayLike, threads: int = 1) -> np.ndarray:
        """Raw scores of a matrix of numbers, NaN for missing: shape (rows,) for one output, else (rows, outputs).

        A pandas, Polars or Arrow table is matched by name, if the forest was trained with names.
        """
        if self.column_names and not isinstance(X, np.ndarray):
            X = _in_order(X, self.column_names)
        try:
            rows = np.asarray(X, order="C")
            if rows.dtype != _SINGLE:
                rows = rows.astype(_DOUBLE, copy=False)
        except (TypeError, ValueError):
            raise InputError("X should be a matrix of numbers, with NaN for missing values.") from None
        scores = self._score(rows, threads)
        return scores.ravel() if self.n_outputs == 1 else scores

    def predict_binned(self, bin_indices: np.ndarray) -> np.ndarray:
        """Raw scores, shape (rows, outputs), of a uint8 matrix in which 255 is missing and the rest are values."""
        if bin_indices.dtype != _BINNED:
            raise InputError(f"bin_indices should be uint8, but is {bin_indices.dtype}. Use predict for other numbers.")
        return self._score(np.ascontiguousarray(bin_indices), 1)

    def _score(self, rows: np.ndarray, threads: int) -> np.ndarray:
        shape = rows.shape
        if len(shape) != 2 or shape[1] != self.n_columns:
            raise InputError(f"The forest scores a matrix of shape (rows, {self.n_columns}), but got shape {shape}.")
        kernels, pack = (self._walks, pack_walk) if shape[0] < self._sweep_from else (self._sweeps, pack_sweep)
        score = kernels.get(rows.dtype)
        if score is None:  # two threads may both pack it, which is harmless
            score = kernels[rows.dtype] = pack(self.nodes, rows.dtype)
        scores = np.empty((shape[0], self.n_outputs))
        if threads == 1:
            score(rows, scores)
        else:
            _share(score, rows, scores, threads)
        return scores

    def __reduce__(self) -> tuple[type, tuple[Nodes, list[str]]]:
        return Forest, (self.nodes, self.column_names)  # without the compiled kernels

    def __repr__(self) -> str:
        return f"Forest({self.n_trees} trees, {self.n_columns} columns, {self.n_outputs} outputs)"


def _in_order(table: Any, names: list[str]) -> Any:
    """The table's columns of these names. Rows without names stay as they are."""
    is_arrow = hasattr(table, "column_names")
    labels = list(table.column_names if is_arrow else getattr(table, "columns", ()))
    present = list(map(str, labels))
    is_numbered = labels == list(range(len(labels))) and set(present) != set(names)  # by pandas, for lack of names
    if is_numbered or present == names:
        return table
    label_of = dict(zip(present, labels, strict=True))
    advice = " To go by position instead, give a NumPy array."
    chosen = [label_of[found] for found in match_columns(present, names, "X", advice).values()]
    return table.select(chosen) if is_arrow else table[chosen]


def _share(score: Kernel, rows: np.ndarray, scores: np.ndarray, threads: int) -> None:
    """Give each thread, this one included, an equal share of the rows."""
    if threads < 1:
        raise InputError(f"threads should be 1 or more, but is {threads}.")
    threads = max(1, min(threads, len(rows) // _MIN_THREAD_ROWS))
    own, *others = zip(np.array_split(rows, threads), np.array_split(scores, threads), strict=True)
    with ThreadPoolExecutor(threads) as pool:
        pending = [pool.submit(score, *share) for share in others]
        score(*own)
        for future in pending:
            future.result()
