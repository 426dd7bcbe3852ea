"""Raw rows to the tabular columns: the part of the stacking vector that needs no embedding."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from embedforest.features import overlap
from embedforest.features.counting import find_entries, make_keys, read_counts
from embedforest.features.derived.base import Plan
from embedforest.features.derived.derived import Derived
from embedforest.features.deviations import FIRST_ROW, Deviations, write_deviations
from embedforest.features.layout import Layout
from embedforest.features.linear import Terms, linear_score, make_terms
from embedforest.features.quantising import count_bins, quantise
from embedforest.features.rows import Inputs, Rows
from embedforest.features.text import Tokens, tokenise
from embedforest.jit import kernel

_ONE_TERM = 1 << 20  # with so many bins, all of a column's bin indices make the same term of the linear score
_DERIVED = "derived_"  # starts the names of the derivers' arrays


class Parts(NamedTuple):
    """What can be made of rows without any label."""

    tokens: Tokens
    keys: np.ndarray  # uint64 (rows, feature crosses)
    entries: np.ndarray  # int32 (rows, feature crosses)
    ids: np.ndarray  # int32 (rows, categories): each ID's rank in its vocabulary
    values: np.ndarray  # float32 (rows, label-free columns)


class Encoded(NamedTuple):
    tokens: Tokens
    ids: np.ndarray
    bin_indices: np.ndarray  # uint8 (rows, tabular columns or more)
    linear: np.ndarray  # float32 (rows, outputs): the linear score, or the base score when there are no terms


class Tables(NamedTuple):
    """A `Featuriser` as the kernels take it."""

    n_texts: int
    n_bags: int
    sorts_lists: bool
    n_label_free: int
    n_columns: int
    n_derived: int  # that are label-free
    n_linear: int
    label_free_bin_counts: np.ndarray
    gram_weights: np.ndarray
    pairs: np.ndarray
    deviation_sources: np.ndarray
    usual_values: np.ndarray
    crosses: np.ndarray
    cross_edges: np.ndarray
    index: np.ndarray  # type: ignore[assignment]  # it hides tuple.index
    vocabulary: np.ndarray
    one_hots: np.ndarray
    label_free_edges: np.ndarray
    counts: np.ndarray
    term_kinds: np.ndarray
    linear_weights: np.ndarray
    linear_base: np.ndarray
    label_edges: np.ndarray


@dataclass(frozen=True)
class Featuriser:
    """Makes the columns of `layout`.

    Counting features and the linear score are made from labels, so their arrays have an axis of out-of-fold tables
    (see `folds.py`).
    """

    inputs: Inputs
    gram_weights: np.ndarray  # float32 (gram dimensions)
    pairs: np.ndarray  # int64 (pairs, 2): the texts that are compared
    with_overlap: np.ndarray  # bool ()
    deviation_sources: np.ndarray  # int64 (deviations, 4): see `Deviations`
    usual_values: np.ndarray  # float32 (rows, 2)
    crosses: np.ndarray  # int64 (feature crosses, 3); the first are the fields, each by itself
    cross_edges: np.ndarray  # float32 (numbers or 0, 15): the bins in which crosses take numbers
    index: np.ndarray  # uint64 (cells, 2)
    vocabulary: np.ndarray  # int32 (entries)
    one_hots: np.ndarray  # int64 (columns, 2): a category and a rank in its vocabulary
    label_free_edges: np.ndarray  # float32 (label-free columns, 255)
    counts: np.ndarray  # float32 (entries, out-of-fold tables, features of a cross)
    term_kinds: np.ndarray  # bool: the kinds of term that the linear score uses
    unbinned_numbers: np.ndarray  # int64: the numbers whose bins the linear score doesn't tell apart
    linear_weights: np.ndarray  # float32 (buckets, out-of-fold tables, outputs)
    linear_base: np.ndarray  # float32 (out-of-fold tables, outputs)
    label_edges: np.ndarray  # float32 (columns made from labels, 255)
    derived: Derived | None = None

    @classmethod
    def from_arrays(cls, inputs: Inputs, arrays: Mapping[str, np.ndarray]) -> "Featuriser":
        derived = {name.removeprefix(_DERIVED): each for name, each in arrays.items() if name.startswith(_DERIVED)}
        own = {name: each for name, each in arrays.items() if not name.startswith(_DERIVED)}
        return cls(inputs, **own, derived=Derived.from_arrays(inputs, derived) if derived else None)

    @cached_property
    def layout(self) -> Layout:
        return Layout(
            self.inputs,
            n_grams=len(self.gram_weights),
            n_outputs=self.linear_base.shape[1],
            one_hots=self.one_hots.tolist(),
            pairs=self.pairs.tolist(),
            with_overlap=bool(self.with_overlap),
            deviations=self.deviation_sources[:, :FIRST_ROW].tolist(),
            crosses=self.crosses.tolist(),
            features_a_cross=self.counts.shape[2],
            n_linear=self.n_linear,
            derived=self.derived.plan if self.derived else Plan(),
        )

    @cached_property
    def n_label_free(self) -> int:
        return len([*self.layout.label_free()])

    @property
    def n_counting(self) -> int:
        return len(self.crosses) * self.counts.shape[2]

    @cached_property
    def n_linear(self) -> int:
        has_offset = self.derived and self.derived.score_weights.any()
        return self.linear_base.shape[1] if self.term_kinds.any() or has_offset else 0

    @cached_property
    def n_columns(self) -> int:
        return len(self.layout.columns)

    @cached_property
    def bin_counts(self) -> np.ndarray:
        return count_bins(np.concatenate([self.label_free_edges, self.label_edges]))

    def to_arrays(self) -> dict[str, np.ndarray]:
        derived = {_DERIVED + name: each for name, each in self.derived.to_arrays().items()} if self.derived else {}
        return {field.name: getattr(self, field.name) for field in fields(self) if field.type is np.ndarray} | derived

    def for_serving(self) -> "Featuriser":
        """With only the out-of-fold table of all training rows."""
        return replace(
            self,
            counts=self.counts[:, -1:].copy(),
            linear_weights=self.linear_weights[:, -1:].copy(),
            linear_base=self.linear_base[-1:].copy(),
            derived=self.derived and self.derived.for_serving(),
        )

    def schema(self) -> "Featuriser":
        """Without the large tables: it knows the columns and can tokenise, but can't encode."""
        large = ("index", "vocabulary", "usual_values", "counts", "linear_weights")
        derived = self.derived and self.derived.schema()
        return replace(self, **{name: getattr(self, name)[:1] for name in large}, derived=derived)

    @property
    def one_hot_groups(self) -> list[np.ndarray]:
        """Each small category's columns, of which at most one is set in a row."""
        categories, first = self.one_hots[:, 0], len(self.inputs.number_names) + len(self.layout.derived.label_free)
        return [first + np.flatnonzero(categories == category) for category in np.unique(categories)]

    @cached_property
    def tables(self) -> Tables:
        arrays = {name: array for name, array in self.to_arrays().items() if name in Tables._fields}
        n_texts, n_bags, sorts = len(self.inputs.text), self.inputs.n_bags, self.inputs.sorts_lists
        bin_counts = count_bins(self.label_free_edges)
        bin_counts[self.unbinned_numbers] = _ONE_TERM
        bin_counts[[k for k in range(len(bin_counts)) if self.layout.columns[k].role == "fitted"]] = _ONE_TERM
        n_derived = len(self.layout.derived.label_free)
        return Tables(
            n_texts, n_bags, sorts, self.n_label_free, self.n_columns, n_derived, self.n_linear, bin_counts, **arrays
        )

    def with_derived(self, rows: Rows, fold_tables: np.ndarray | None = None) -> Rows:
        """Rows as the kernels take them. Without `fold_tables` they see every training row."""
        if self.derived is None:
            return rows
        if fold_tables is None:
            fold_tables = np.full(rows.size, len(self.linear_base) - 1)
        return Rows(rows.data, rows.spans, rows.numbers, derived=self.derived.values(rows, fold_tables))

    def tokenise(self, rows: Rows) -> Tokens:
        inputs, n_grams = self.inputs, len(self.gram_weights)
        return tokenise(rows.data, rows.spans, len(inputs.text), inputs.n_bags, n_grams, inputs.sorts_lists)

    def parts(self, rows: Rows) -> Parts:
        return _parts(self.tables, self.with_derived(rows))

    def terms(self, rows: Rows) -> Terms:
        return self._terms_of(self.parts(rows))

    def _terms_of(self, parts: Parts) -> Terms:
        return _terms(self.tables, parts, np.empty(parts.values.shape, np.uint8))

    def label_values(self, rows: Rows, fold_tables: np.ndarray) -> np.ndarray:
        """The columns made from labels, before they are quantised."""
        rows = self.with_derived(rows, fold_tables)
        parts = _parts(self.tables, rows)
        return _label_columns(self.tables, parts, self._terms_of(parts), rows.derived, fold_tables)[0]

    def encode(self, rows: Rows, fold_tables: np.ndarray | None = None) -> Encoded:
        """Rows without `fold_tables` see every training row."""
        if fold_tables is None:
            fold_tables = np.full(rows.size, len(self.linear_base) - 1)
        return encode(self.tables, self.with_derived(rows, fold_tables), fold_tables, 0)


@kernel
def _parts(tables: Tables, rows: Rows) -> Parts:
    tokens = tokenise(
        rows.data, rows.spans, tables.n_texts, tables.n_bags, len(tables.gram_weights), tables.sorts_lists
    )
    keys = make_keys(tokens.value_hashes, rows.numbers, tables.crosses, tables.cross_edges)
    entries = find_entries(keys, tables.index)
    (n_rows, n_numbers), one_hots = rows.numbers.shape, tables.one_hots
    first_one_hot = n_numbers + tables.n_derived
    ids = np.empty((n_rows, rows.spans.shape[1] - tables.n_bags), np.int32)
    values = np.empty((n_rows, tables.n_label_free), np.float32)
    for i in range(n_rows):
        for c in range(ids.shape[1]):
            ids[i, c] = tables.vocabulary[entries[i, tables.n_bags + c]]
        for j in range(n_numbers):
            values[i, j] = rows.numbers[i, j]
        for j in range(tables.n_derived):
            values[i, n_numbers + j] = rows.derived[i, j]
        for j in range(len(one_hots)):
            values[i, first_one_hot + j] = ids[i, one_hots[j, 0]] == one_hots[j, 1]
    first_deviation = tables.n_label_free - len(tables.deviation_sources)
    if first_deviation > first_one_hot + len(one_hots):
        overlap.overlap(tokens, tables.pairs, tables.gram_weights, values, first_one_hot + len(one_hots))
    deviations = Deviations(tables.deviation_sources, tables.usual_values)
    write_deviations(deviations, ids, rows.numbers, values, first_deviation)
    return Parts(tokens, keys, entries, ids, values)


@kernel
def _terms(tables: Tables, parts: Parts, bin_indices: np.ndarray) -> Terms:
    """Write the label-free columns into `bin_indices`, and return the terms of the linear score."""
    quantise(parts.values, tables.label_free_edges, bin_indices, np.int64(0))  # type: ignore[arg-type]
    return make_terms(
        parts.tokens, parts.keys, bin_indices, tables.label_free_bin_counts, tables.pairs, tables.term_kinds
    )


@kernel
def _label_columns(
    tables: Tables, parts: Parts, terms: Terms, derived: np.ndarray, fold_tables: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    linear = linear_score(terms, fold_tables, tables.linear_weights, tables.linear_base)
    values = np.empty((len(fold_tables), tables.n_columns - tables.n_label_free), np.float32)
    read_counts(parts.entries, fold_tables, tables.counts, values)
    n_counting, n_linear = parts.entries.shape[1] * tables.counts.shape[2], tables.n_linear
    first, first_offset = values.shape[1] - n_linear, derived.shape[1] - linear.shape[1]
    for i in range(len(derived)):
        for j in range(first - n_counting):
            values[i, n_counting + j] = derived[i, tables.n_derived + j]
        for k in range(linear.shape[1]):
            linear[i, k] += derived[i, first_offset + k]
    for i in range(len(fold_tables)):
        common = np.float32(0)  # what all classes' scores share means nothing, and is mostly noise
        for k in range(n_linear * (n_linear > 1)):
            common += linear[i, k] / np.float32(n_linear)
        for k in range(n_linear):
            values[i, first + k] = linear[i, k] - common
    return values, linear


@kernel
def encode(tables: Tables, rows: Rows, fold_tables: np.ndarray, spare_columns: int) -> Encoded:
    """The rows' bin indices, with room after them for embeddings."""
    parts = _parts(tables, rows)
    bin_indices = np.empty((len(fold_tables), tables.n_columns + spare_columns), np.uint8)
    values, linear = _label_columns(tables, parts, _terms(tables, parts, bin_indices), rows.derived, fold_tables)
    quantise(values, tables.label_edges, bin_indices, tables.n_label_free)
    return Encoded(parts.tokens, parts.ids, bin_indices, linear)
