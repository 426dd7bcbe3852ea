"""A trained model: raw rows in, predictions out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa

from embedforest.errors import InputError
from embedforest.features.embedding import Embedding, stacking_vector
from embedforest.features.featuriser import Featuriser
from embedforest.features.rows import Rows
from embedforest.tables.columns import as_table
from embedforest.tables.names import match_keys, names_among
from embedforest.tasks.target import Target
from embedforest.trees import Forest
from embedforest.trees.fuzzy import FuzzyForest

CHUNK_ROWS = 8_192  # converted from Arrow at a time, and the unit that threads share out
BLOCK_ROWS = 1_024  # taken through the kernels at a time, so that intermediate arrays stay in cache


@dataclass(frozen=True, repr=False)
class Scorer(ABC):
    """Anything that scores raw rows. Safe to call from several threads."""

    target: Target
    featuriser: Featuriser

    @abstractmethod
    def raw_scores(self, rows: Rows) -> np.ndarray: ...

    @property
    def _other_columns(self) -> list[str]:
        """Those that scoring reads apart from the features."""
        return []

    @cached_property
    def columns(self) -> list[str]:
        """The input columns that scoring needs."""
        return list(dict.fromkeys(self.featuriser.inputs.columns + self._other_columns))

    @cached_property
    def _only_numeric(self) -> list[str]:
        """The numeric columns, unless one of them is also read in another way."""
        inputs = self.featuriser.inputs
        return (
            inputs.numeric
            if set(inputs.numeric).isdisjoint(inputs.fields + inputs.timestamp + self._other_columns)
            else []
        )

    @property
    def classes(self) -> list[str]:
        """The classes in the order of `predict`'s columns; for a binary task, the negative and then the positive."""
        return self.target.classes

    def predict(self, table: Any, *, shared: Mapping[str, Any] | None = None, threads: int = 1) -> np.ndarray:
        """Predictions for an Arrow, pandas or Polars table: (rows, classes) for multiclass, else one a row.

        `shared` gives the columns that have one value for all rows, such as the query of an auction. Their texts are
        split and embedded once a block, not once a row.
        """
        if threads < 1:
            raise InputError(f"threads must be at least 1, not {threads}.")
        if shared:
            shared = match_keys(shared, names_among(shared, self.columns), "shared")
            table = as_table(table, [name for name in self.columns if name not in shared])
        else:
            table = as_table(table, self.columns, self._only_numeric)
        raw = np.empty((table.num_rows, self.target.n_outputs))
        size = min(CHUNK_ROWS, max(-(-len(raw) // threads), BLOCK_ROWS))

        def score(start: int) -> None:
            self._score_chunk(table.slice(start, size), shared, raw[start : start + size])

        starts = range(0, len(raw), size)
        if threads == 1 or len(starts) == 1:
            for start in starts:
                score(start)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(score, starts))
        return self.target.predictions(raw)

    def _score_chunk(self, table: pa.Table, shared: Mapping[str, Any] | None, raw: np.ndarray) -> None:
        rows = self.featuriser.inputs.pack(table, shared)
        for at in range(0, rows.size, BLOCK_ROWS):
            raw[at : at + BLOCK_ROWS] = self.raw_scores(rows.take(slice(at, at + BLOCK_ROWS)))

    def predict_columns(self, table: Any, *, threads: int = 1) -> dict[str, pa.Array]:
        """`predict` as the Arrow column `prediction`, with `predicted_class` for multiclass."""
        predictions = self.predict(table, threads=threads)
        if predictions.ndim == 1:
            return {"prediction": pa.array(predictions)}
        return {
            "prediction": pa.FixedSizeListArray.from_arrays(predictions.ravel(), predictions.shape[1]),
            "predicted_class": pa.array(self.classes).take(predictions.argmax(axis=1)),
        }

    def predict_one(self, row: Mapping[str, Any]) -> Any:
        """The prediction for one row: a float, or an array of class probabilities. None is a missing value."""
        return self.target.prediction(self.raw_scores(self.featuriser.inputs.pack_one(row)))


@dataclass(frozen=True, repr=False)
class Model(Scorer):
    """The raw score is the forest's, plus those that its trees were boosted from: the linear score and the head."""

    embedding: Embedding | None
    embedding_scale: np.ndarray  # float32 (2, embedded columns): see `affine_scale`
    forest: Forest | FuzzyForest
    linear_weight: float
    head_weight: float
    averages: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True)  # see `with_averages` in inspection

    @property
    def n_trees(self) -> int:
        return self.forest.n_trees

    def stacking_vector(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The rows' bin indices, tabular columns first, and the score that the forest adds to. This is the
        paper's T1.
        """
        tables, scale = self.featuriser.tables, self.embedding_scale
        return stacking_vector(tables, self.embedding, scale, self.linear_weight, self.head_weight, rows)

    def raw_scores(self, rows: Rows) -> np.ndarray:
        bin_indices, offset = self.stacking_vector(rows)
        return self.forest.predict_binned(bin_indices) + offset

    def explain(self, table: Any, *, threads: int = 1) -> Any:
        """An `Explanation`: each input column's `contributions` to the rows' `scores`, which they and `base` sum to."""
        return self._explainer.explain(table, threads)

    @cached_property
    def _explainer(self) -> Any:
        return import_module("embedforest.inspection.explanation").Explainer(self)  # it imports this module

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.target.task}, {len(self.columns)} input columns, {self.n_trees} trees)"
