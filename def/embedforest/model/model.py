"""A trained model: raw rows in, predictions out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from embedforest.errors import InputError
from embedforest.features.embedding import Embedding, stack_encoded, stack_rows
from embedforest.features.featuriser import Encoded, Featuriser
from embedforest.features.kinds import Numeric, Remainder
from embedforest.features.rows import Rows
from embedforest.history.live import Describer, History, Unchecked
from embedforest.inspection.columns import AnyForest, StackColumns
from embedforest.inspection.explanation import Explanation, explain_in_blocks
from embedforest.inspection.mixtures import Mixtures
from embedforest.jit import Bound
from embedforest.model.terms.base import Batch, OtherColumns, Term
from embedforest.model.terms.forest import ForestTerm
from embedforest.storage import Arrays
from embedforest.tables.columns import as_table
from embedforest.tables.names import match_keys, names_among
from embedforest.tasks.target import Target

CHUNK_ROWS = 8_192  # converted from Arrow at a time, and the unit that threads share out
BLOCK_ROWS = 1_024  # taken through the kernels at a time, so that intermediate arrays stay in cache


@dataclass(frozen=True, repr=False)
class Scorer(ABC):
    """Anything that scores raw rows. Safe to call from several threads."""

    target: Target
    featuriser: Featuriser
    history: Describer | None = field(default=None, kw_only=True)

    @abstractmethod
    def raw_scores(self, rows: Rows, other: OtherColumns) -> np.ndarray: ...

    @cached_property
    def other_columns(self) -> list[str]:
        """The input columns that scoring reads apart from the features."""
        return []

    @cached_property
    def columns(self) -> list[str]:
        """The input columns that scoring needs."""
        return list(dict.fromkeys(self.featuriser.inputs.columns + self.other_columns))

    @cached_property
    def _only_numeric(self) -> list[str]:
        """The numeric columns, unless one of them is also read in another way."""
        inputs = self.featuriser.inputs
        others = [name for kind in inputs.kinds if not isinstance(kind, Numeric | Remainder) for name in kind.columns]
        others += [inputs.history_rule.time] if inputs.history_rule else []
        return inputs.numeric if set(inputs.numeric).isdisjoint(others + self.other_columns) else []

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

    def pack(self, table: pa.Table, shared: Mapping[str, Any] | None = None) -> Rows:
        rows = self.featuriser.inputs.pack(table, shared)
        if self.history:
            self.history.describe(rows, table, shared)
        return rows

    def for_timing(self) -> Self:
        """It does the same work, but doesn't mind rows for which its history is stale, or has no time."""
        return replace(self, history=Unchecked(self.history)) if isinstance(self.history, History) else self

    def _score_chunk(self, table: pa.Table, shared: Mapping[str, Any] | None, raw: np.ndarray) -> None:
        rows = self.pack(table, shared)
        if self.other_columns:  # converting them has a cost for each call, so the chunk goes whole
            other = {n: [shared[n]] if shared and n in shared else table[n] for n in self.other_columns}
            raw[:] = self.raw_scores(rows, other)
            return
        for at in range(0, rows.size, BLOCK_ROWS):
            raw[at : at + BLOCK_ROWS] = self.raw_scores(rows.take(slice(at, at + BLOCK_ROWS)), {})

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
        rows, other = self.featuriser.inputs.pack_one(row), {}
        if self.history and (rule := self.featuriser.inputs.history_rule):
            time = row[rule.time] if rule.time in row else match_keys(row, self.columns, "The row")[rule.time]
            self.history.describe_one(rows, time)
        for name in self.other_columns:
            other[name] = [row[name] if name in row else match_keys(row, self.columns, "The row")[name]]
        return self.target.prediction(self._one_raw_score(rows, other))

    def _one_raw_score(self, row: Rows, other: OtherColumns) -> np.ndarray:
        return self.raw_scores(row, other)


@dataclass(frozen=True, repr=False)
class Model(Scorer):
    """The raw score is the sum of `terms`. One of them is the forest, though it may hold only a bias."""

    embedding: Embedding | None
    embedding_scale: np.ndarray  # float32 (2, embedded columns): see `affine_scale`
    terms: tuple[Term, ...]
    averages: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True)  # see `averages.py`

    @cached_property
    def other_columns(self) -> list[str]:
        return [name for term in self.terms for name in term.columns]

    @cached_property
    def forests(self) -> dict[str | None, AnyForest]:
        """By segment. The forest that scores every row is under None."""
        return {segment: forest for term in self.terms for segment, forest in term.forests.items()}

    @property
    def forest(self) -> AnyForest:
        return self.forests[None]

    @property
    def n_trees(self) -> int:
        return sum(forest.n_trees for forest in self.forests.values())

    @property
    def n_stack_columns(self) -> int:
        return self.featuriser.n_columns + self.embedding_scale.shape[1]

    def scaled(self, slope: float, bias: float) -> Self:
        """With raw scores of slope * these + bias."""
        terms = (t.scaled(slope, bias) if isinstance(t, ForestTerm) else t.scaled(slope) for t in self.terms)
        return replace(self, terms=tuple(terms))

    def with_forest(self, forest: AnyForest) -> Self:
        return replace(self, terms=tuple(ForestTerm(forest) if isinstance(t, ForestTerm) else t for t in self.terms))

    def tables(self) -> dict[str, Arrays]:
        """The arrays that make the stacking vector, by part."""
        embedding = {**self.embedding._asdict(), "scale": self.embedding_scale} if self.embedding else {}
        return {"featuriser": self.featuriser.to_arrays(), "embedding": embedding}

    def batch(self, rows: Rows, other: OtherColumns) -> Batch:
        """Raw rows as the terms read them. This is the paper's T1."""
        featuriser, rows = self.featuriser, self.featuriser.with_derived(rows)
        return Batch(featuriser, other, *stack_rows(featuriser.tables, self.embedding, self.embedding_scale, rows))

    def encoded_batch(self, encoded: Encoded, other: OtherColumns) -> Batch:
        """`batch` for rows that training has already encoded."""
        bin_indices, head = stack_encoded(self.embedding, self.embedding_scale, encoded)
        return Batch(self.featuriser, other, encoded.ids, bin_indices, encoded.linear, head)

    def score(self, batch: Batch) -> np.ndarray:
        """Float64 (rows, outputs)."""
        raw = np.asarray(self.terms[0].score(batch), np.float64)
        for term in self.terms[1:]:
            raw += term.score(batch)
        return raw

    def raw_scores(self, rows: Rows, other: OtherColumns) -> np.ndarray:
        return self.score(self.batch(rows, other))

    @cached_property
    def _stack_one(self) -> Bound:
        inputs = self.featuriser.inputs
        like = inputs.pack_one(dict.fromkeys(inputs.columns))
        return Bound(stack_rows, self.featuriser.tables, self.embedding, self.embedding_scale, like=like)

    def _one_raw_score(self, row: Rows, other: OtherColumns) -> np.ndarray:
        return self.score(Batch(self.featuriser, other, *self._stack_one.call(self.featuriser.with_derived(row))))

    @cached_property
    def _stack(self) -> StackColumns:
        return StackColumns(self)

    def explain_block(self, rows: Rows, other: OtherColumns) -> tuple[np.ndarray, np.ndarray]:
        """Contributions (rows, outputs, input columns) and raw scores, for up to `block_rows` rows."""
        batch, mixtures = self.batch(rows, other), Mixtures(self._stack, rows)
        contributions = np.sum([term.contributions(batch, mixtures) for term in self.terms], axis=0)
        return contributions - self.averages.get("contributions", 0.0), self.score(batch)

    def explain(self, table: Any, *, threads: int = 1) -> Explanation:
        """Each input column's contribution to each row's score."""

        def block(part: pa.Table) -> tuple[np.ndarray, np.ndarray]:
            other = {name: part[name] for name in self.other_columns}
            return self.explain_block(self.pack(part), other)

        return explain_in_blocks(self, block, as_table(table, self.columns), threads)

    @property
    def live_history(self) -> History:
        if not isinstance(self.history, History):
            raise InputError("This model keeps no history, so it takes no events. Train it with features.history.")
        return self.history

    def observe(self, table: Any) -> dict[str, int]:
        """Add events to `features.history`. To label an earlier event, give its row again with the label column.

        Returns how many `events` were taken, copies included, and how many were ignored as `too_old`.
        """
        return self.live_history.observe(table)

    def __repr__(self) -> str:
        return f"Model({self.target.task}, {len(self.columns)} input columns, {self.n_trees} trees)"
