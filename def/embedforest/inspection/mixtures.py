"""The linear score, the head and the numbers' embedding mix many input columns. This takes them apart, row by row.

Arrays are (rows, outputs, columns).
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from embedforest.features import linear
from embedforest.features.embedding import START_BIAS, Embedding, dense_inputs, embed_encoded
from embedforest.features.rows import Rows
from embedforest.features.text import GRAM_BEGIN, GRAM_END, WORD_BEGIN, WORD_END
from embedforest.inspection.columns import StackColumns
from embedforest.serving.model import Model
from embedforest.tables.columns import as_table

BLOCK_VALUES = 1 << 22  # rows x outputs x stack columns at a time
AVERAGED_ROWS = 1_024


def block_rows(model: Model) -> int:
    return int(np.clip(BLOCK_VALUES // (model.target.n_outputs * model.forest.n_columns), 1, 256))


def _shares(parts: np.ndarray) -> np.ndarray:
    """How a sum's parts divide the credit for what it leads to: those that push its way share by their size."""
    pushing = np.maximum(parts * np.sign(parts.sum(axis=-1, keepdims=True)), 0) + 1e-100
    return pushing / pushing.sum(axis=-1, keepdims=True)


class Mixtures:
    """Of one block of rows. The linear score is a constant plus the sum of `linear`, and the head likewise."""

    def __init__(self, stack: StackColumns, rows: Rows) -> None:
        self.stack, self.model, self.rows = stack, stack.model, rows
        self.encoded, self.layer = self.model.featuriser.encode(rows), self.model.embedding
        self._shape = (rows.size, self.model.target.n_outputs)

    @cached_property
    def linear(self) -> np.ndarray:
        """Each term goes to the columns that it was hashed from."""
        featuriser, atoms = self.model.featuriser, self.stack.atoms
        parts, weights = featuriser.parts(self.rows), featuriser.linear_weights
        tokens, lanes, no_base = parts.tokens, np.zeros(self.rows.size, np.int64), 0 * featuriser.linear_base

        def terms(*kinds: int, spans: np.ndarray = tokens.spans, n_pairs: int = 0) -> linear.Terms:
            used = featuriser.term_kinds & np.isin(np.arange(len(featuriser.term_kinds)), kinds)
            levels, pairs = featuriser.tables.free_levels, featuriser.pairs[:n_pairs].copy()
            return linear.make_terms(tokens._replace(spans=spans), parts.keys, self.encoded.codes, levels, pairs, used)

        def one_by_one(kind: int) -> np.ndarray:
            """For the kinds of which every row has the same terms, each of value 1."""
            hashes = terms(kind).hashes.reshape(self.rows.size, -1)
            return weights[hashes & (len(weights) - 1), 0].transpose(0, 2, 1)

        def add(score: np.ndarray, of_atoms: Any) -> None:
            sources = list({atoms[atom].sources[0] for atom in of_atoms if atom >= 0})
            sums[..., sources] += score[..., None] / len(sources)

        sums = self.stack.to_inputs(one_by_one(linear.BIN))
        for family, score in zip(featuriser.families, one_by_one(linear.KEY).transpose(2, 0, 1), strict=False):
            add(score, family)
        for bag in range(featuriser.inputs.n_bags):
            alone = tokens.spans.copy()
            alone[:, :, [GRAM_END, WORD_END]] = alone[:, :, [GRAM_BEGIN, WORD_BEGIN]]
            alone[:, bag] = tokens.spans[:, bag]
            own = terms(linear.WORD, linear.BIGRAM, linear.GRAM, spans=alone)
            add(linear.linear_score(own, lanes, weights, no_base), [bag])
        before = np.zeros(self._shape, np.float32)
        for number, pair in enumerate(featuriser.pairs[: linear.MAX_CROSSED_PAIRS]):
            crosses = terms(linear.MATCH, linear.WORD_CROSS, linear.TEXT_CROSS, n_pairs=number + 1)
            so_far = linear.linear_score(crosses, lanes, weights, no_base)
            add(so_far - before, pair)
            before = so_far
        return sums - self.model.averages.get("linear", 0.0)

    def _dense(self, layer: Embedding) -> np.ndarray:
        return dense_inputs(self.encoded.codes, layer.dense_columns, layer.dense_values).astype(np.float64)

    def _dense_to_inputs(self, layer: Embedding, values: np.ndarray) -> np.ndarray:
        plain = np.zeros((*values.shape[:2], self.model.featuriser.n_columns))
        columns, firsts = np.unique(layer.dense_columns[: values.shape[2]], return_index=True)
        plain[..., columns] = np.add.reduceat(values, firsts, -1)
        return self._plain_to_inputs(plain)

    def _plain_to_inputs(self, values: np.ndarray) -> np.ndarray:
        featuriser, sums = self.model.featuriser, self.stack.to_inputs(values)
        if featuriser.n_linear:
            sums += values[..., featuriser.n_columns - featuriser.n_linear : featuriser.n_columns] @ _shares(
                self.linear
            )
        return sums

    @cached_property
    def head(self) -> np.ndarray:
        """A dot product's change is parted by its two factors' Shapley values, and a ReLU's by its input's terms."""
        layer = self.layer
        assert layer is not None
        n_units, n_dots, rest = layer.bias.size, len(layer.dot_pairs), np.maximum(layer.bias, 0)
        moved = embed_encoded(layer, self.encoded)[:, :n_units].reshape(-1, *rest.shape).astype(np.float64) - rest
        midway, weights = rest + moved / 2 - START_BIAS, layer.head_weights.astype(np.float64)
        slopes = np.tile(weights[:, :n_units].reshape(-1, *rest.shape), (self.rows.size, 1, 1, 1))
        for dot, pair in enumerate(layer.dot_pairs):
            slopes[:, :, pair] += weights[:, n_units + dot, None, None] * midway[:, None, pair[::-1]]
        dense = self._dense(layer)
        of_dense = weights[:, n_units + n_dots :] * dense[:, None]
        if n_numbers := len(layer.number_weights):
            summed = dense[:, :n_numbers] @ layer.number_weights
            passed = np.divide(moved[:, -1], summed, out=np.zeros_like(summed), where=summed != 0).clip(0, 1)
            of_dense[..., :n_numbers] += (
                (slopes[:, :, -1] * passed[:, None]) @ layer.number_weights.T * dense[:, None, :n_numbers]
            )
        sums, of_embeddings = self._dense_to_inputs(layer, of_dense), (slopes * moved[:, None]).sum(axis=3)
        for number, field in enumerate(self.stack.embeddings(layer)[: len(layer.first_rows)]):
            sums[..., field.sources[0]] += of_embeddings[..., number]
        return sums - self.model.averages.get("head", 0.0)

    def numbers_to_inputs(self, values: np.ndarray) -> np.ndarray:
        """Values of the units of the numbers' embedding, parted as `_shares` would part each unit's input."""
        layer = self.layer
        assert layer is not None
        weights, dense = layer.number_weights, self._dense(layer)[:, : len(layer.number_weights)]
        ways, sizes = np.sign(dense @ weights)[:, None], np.abs(dense) + 1e-100
        # A term that pushes the unit's way is (its size + its value x that way) / 2.
        shares = values / ((sizes @ (np.abs(weights) + 1e-30) + np.abs(dense @ weights))[:, None])
        parted = shares @ (np.abs(weights.T) + 1e-30) * sizes[:, None] + (shares * ways) @ weights.T * dense[:, None]
        return self._dense_to_inputs(layer, parted)

    def to_inputs(self, values: np.ndarray) -> np.ndarray:
        """Values of the stack columns as values of the input columns, with the same sum."""
        sums, layer = self._plain_to_inputs(values), self.layer
        if layer is None:
            return sums
        if len(layer.head_bias):
            sums += values[..., -len(layer.head_bias) :] @ _shares(self.head)
        if len(layer.number_weights):
            end, width = self.model.featuriser.n_columns + layer.bias.size, layer.bias.shape[1]
            dots = end + np.flatnonzero((layer.dot_pairs == len(layer.bias) - 1).any(axis=1))
            of_dots = values[..., dots].sum(axis=2, keepdims=True) / 2
            sums += self.numbers_to_inputs(values[..., end - width : end] + of_dots / width)
        return sums


def with_averages(model: Model, sample: Any) -> Model:
    """The model with what inspection needs of a sample of training rows.

    `linear` and `head` are the mixtures' mean parts, from which contributions are measured. `shares` is (MIXTURES,
    input columns): how much of each mixture's spread is due to each column.
    """
    model = replace(model, averages={})
    stack, layer, size = StackColumns(model), model.embedding, block_rows(model)
    inputs = model.featuriser.inputs
    rows = inputs.pack(as_table(sample, inputs.columns).slice(0, min(AVERAGED_ROWS, 4 * size)))
    averages, spreads = model.averages, np.ones((3, len(stack.inputs)))

    def blocks() -> list[Mixtures]:
        return [Mixtures(stack, rows.take(slice(at, at + size))) for at in range(0, rows.size, size)]

    # The head reads the linear score, whose parts are therefore centred first.
    for mixture, name in enumerate(("linear", "head")[: 1 + bool(layer and len(layer.head_bias))]):
        parts = np.concatenate([getattr(block, name) for block in blocks()])
        averages[name] = parts.mean(axis=0)
        spreads[mixture] = np.abs(parts - averages[name]).mean(axis=(0, 1))
    if layer and len(layer.number_weights):
        block = blocks()[0]
        spreads[2] = block.numbers_to_inputs(np.ones((block.rows.size, 1, layer.bias.shape[1]))).mean(axis=(0, 1))
    averages["shares"] = (spreads + 1e-100) / (spreads + 1e-100).sum(axis=1, keepdims=True)
    return model
