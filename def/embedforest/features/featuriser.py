"""Raw rows to the plain columns: the part of the stacking vector that needs no embedding."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from embedforest.features import overlap
from embedforest.features.counting import find_entries, make_keys, read_counts
from embedforest.features.linear import Terms, linear_score, make_terms
from embedforest.features.quantising import level_counts, quantise
from embedforest.features.rows import Inputs, Rows
from embedforest.features.text import Tokens, tokenise


class Parts(NamedTuple):
    """What can be made of rows without any label."""

    tokens: Tokens
    keys: np.ndarray  # uint64 (rows, families)
    entries: np.ndarray  # int32 (rows, families)
    ids: np.ndarray  # int32 (rows, categories): each ID's slot in its vocabulary
    values: np.ndarray  # float32 (rows, label-free columns)


class Encoded(NamedTuple):
    tokens: Tokens
    ids: np.ndarray
    codes: np.ndarray  # uint8 (rows, plain columns or more)
    linear: np.ndarray  # float32 (rows, outputs): the linear score, or the base score when there are no terms


@dataclass(frozen=True)
class Featuriser:
    """The plain columns are: numbers, small one-hots and text overlap; then counting features and the linear score.

    The last two are made from labels, so their tables hold one version a view (see `slots.py`).
    """

    inputs: Inputs
    gram_weights: np.ndarray  # float32 (gram dimensions)
    pairs: np.ndarray  # int64 (pairs, 2): the texts that are compared
    with_overlap: np.ndarray  # bool ()
    families: np.ndarray  # int64 (families, 3); the first are the fields, each by itself
    index: np.ndarray  # uint64 (cells, 2)
    vocabulary: np.ndarray  # int32 (entries)
    one_hots: np.ndarray  # int64 (columns, 2): a category and a slot of its vocabulary
    free_cuts: np.ndarray  # float32 (label-free columns, 255)
    counts: np.ndarray  # float32 (entries, views, features a family)
    term_kinds: np.ndarray  # bool: the kinds of term that the linear score uses
    linear_weights: np.ndarray  # float32 (buckets, views, outputs)
    linear_base: np.ndarray  # float32 (views, outputs)
    label_cuts: np.ndarray  # float32 (columns made from labels, 255)

    @cached_property
    def n_free(self) -> int:
        overlaps = len(overlap.LENGTHS) * self.inputs.n_bags + len(overlap.MEASURES) * len(self.pairs)
        return len(self.inputs.number_names) + len(self.one_hots) + overlaps * bool(self.with_overlap)

    @cached_property
    def n_counting(self) -> int:
        return len(self.families) * self.counts.shape[2]

    @cached_property
    def n_linear(self) -> int:
        return self.linear_base.shape[1] * bool(self.term_kinds.any())

    @cached_property
    def n_columns(self) -> int:
        return self.n_free + self.n_counting + self.n_linear

    @cached_property
    def levels(self) -> np.ndarray:
        return level_counts(np.concatenate([self.free_cuts, self.label_cuts]))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    def for_serving(self) -> "Featuriser":
        """With only the view of all training rows."""
        return replace(
            self,
            counts=self.counts[:, -1:].copy(),
            linear_weights=self.linear_weights[:, -1:].copy(),
            linear_base=self.linear_base[-1:].copy(),
        )

    def tokenise(self, rows: Rows) -> Tokens:
        return tokenise(rows.data, rows.spans, len(self.inputs.text), self.inputs.n_bags, len(self.gram_weights))

    def parts(self, rows: Rows) -> Parts:
        tokens = self.tokenise(rows)
        keys = make_keys(tokens.whole, rows.numbers, self.families)
        entries = find_entries(keys, self.index)
        ids = self.vocabulary.take(entries[:, self.inputs.n_bags : len(self.inputs.fields)])
        values = np.empty((rows.size, self.n_free), np.float32)
        n_numbers = rows.numbers.shape[1]
        values[:, :n_numbers] = rows.numbers
        if len(self.one_hots):
            values[:, n_numbers : n_numbers + len(self.one_hots)] = ids[:, self.one_hots[:, 0]] == self.one_hots[:, 1]
        if self.with_overlap:
            overlap.overlap(tokens, self.pairs, self.gram_weights, values, n_numbers + len(self.one_hots))
        return Parts(tokens, keys, entries, ids, values)

    def terms(self, parts: Parts, codes: np.ndarray) -> Terms:
        """Write the label-free columns into `codes`, and return the terms of the linear score."""
        quantise(parts.values, self.free_cuts, codes, 0)
        return make_terms(parts.tokens, parts.keys, codes, self.levels[: self.n_free], self.pairs, self.term_kinds)

    def label_columns(self, parts: Parts, terms: Terms, views: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values of the columns made from labels, and the linear score."""
        linear = linear_score(terms, views, self.linear_weights, self.linear_base)
        values = np.empty((len(views), self.n_columns - self.n_free), np.float32)
        read_counts(parts.entries, views, self.counts, values, 0)
        values[:, self.n_counting :] = linear[:, : self.n_linear]
        return values, linear

    def encode(self, rows: Rows, views: np.ndarray | None = None, spare_columns: int = 0) -> Encoded:
        """The rows' codes, with room after them for embeddings. Rows without `views` see every training row."""
        if views is None:
            views = np.full(rows.size, len(self.linear_base) - 1)
        parts = self.parts(rows)
        codes = np.empty((rows.size, self.n_columns + spare_columns), np.uint8)
        values, linear = self.label_columns(parts, self.terms(parts, codes), views)
        quantise(values, self.label_cuts, codes, self.n_free)
        return Encoded(parts.tokens, parts.ids, codes, linear)
