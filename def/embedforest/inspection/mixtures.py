"""The linear score, the head and the numbers' embedding mix many input columns. This takes them apart, row by row.

Arrays are (rows, outputs, columns).
"""

from functools import cached_property

import numpy as np

from embedforest.features import linear
from embedforest.features.embedding import START_BIAS, Embedding, dense_inputs, embed_encoded
from embedforest.features.rows import Rows
from embedforest.features.text import GRAM_BEGIN, GRAM_END, WORD_BEGIN, WORD_END
from embedforest.inspection.columns import ModelView, StackColumns

BLOCK_VALUES = 1 << 22  # rows x outputs x stack columns at a time


def block_rows(model: ModelView) -> int:
    return int(np.clip(BLOCK_VALUES // (model.target.n_outputs * model.n_stack_columns), 1, 256))


def proportions(sizes: np.ndarray) -> np.ndarray:
    """Along the last axis; even where all are 0."""
    sizes = sizes + ~sizes.any(axis=-1, keepdims=True)
    return sizes / sizes.sum(axis=-1, keepdims=True)


def _shares(parts: np.ndarray) -> np.ndarray:
    """Each part's share of the credit for a sum: the parts with the sum's sign share it in proportion to their size."""
    return proportions(np.maximum(parts * np.sign(parts.sum(axis=-1, keepdims=True)), 0))


class Mixtures:
    """For one block of rows. The linear score is a constant plus the sum of `linear`, and the head likewise."""

    def __init__(self, stack: StackColumns, rows: Rows) -> None:
        self.stack, self.model, self.rows = stack, stack.model, rows
        self.encoded, self.layer = self.model.featuriser.encode(rows), self.model.embedding

    @cached_property
    def terms(self) -> np.ndarray:
        """The linear score's terms, summed in groups that were hashed from the same input columns."""
        featuriser = self.model.featuriser
        parts, weights, no_base = featuriser.parts(self.rows), featuriser.linear_weights, 0 * featuriser.linear_base
        tokens, lanes = parts.tokens, np.zeros(self.rows.size, np.int64)

        def made(*kinds: int, spans: np.ndarray = tokens.spans, n_pairs: int = 0) -> linear.Terms:
            used = featuriser.term_kinds & np.isin(np.arange(len(featuriser.term_kinds)), kinds)
            bin_counts, pairs = featuriser.tables.label_free_bin_counts, featuriser.pairs[:n_pairs].copy()
            return linear.make_terms(
                tokens._replace(spans=spans), parts.keys, self.encoded.bin_indices, bin_counts, pairs, used
            )

        # Every row has one term, of value 1, for each binned column and each feature cross of keys.
        hashes = np.hstack([made(kind).hashes.reshape(self.rows.size, -1) for kind in (linear.BIN, linear.KEY)])
        groups = [weights[hashes & (len(weights) - 1), 0].transpose(0, 2, 1)]
        for bag in range(featuriser.inputs.n_bags):
            alone = tokens.spans.copy()
            alone[:, :, [GRAM_END, WORD_END]] = alone[:, :, [GRAM_BEGIN, WORD_BEGIN]]
            alone[:, bag] = tokens.spans[:, bag]
            own = made(linear.WORD, linear.BIGRAM, linear.GRAM, spans=alone)
            groups.append(linear.linear_score(own, lanes, weights, no_base))
        pair_kinds, n_pairs = (linear.MATCH, linear.WORD_CROSS, linear.TEXT_CROSS), len(featuriser.pairs)
        firsts = (made(*pair_kinds, n_pairs=n) for n in range(min(n_pairs, linear.MAX_CROSSED_PAIRS) + 1))
        groups += list(np.diff([linear.linear_score(terms, lanes, weights, no_base) for terms in firsts], axis=0))
        if derived := featuriser.derived:
            groups.append(derived.scores(self.rows, lanes).transpose(0, 2, 1) * derived.score_weights)
        return np.dstack(groups).astype(np.float64)

    @cached_property
    def linear(self) -> np.ndarray:
        return self.stack.term_links.to_inputs(self.terms) - self.model.averages.get("linear", 0.0)

    def _dense(self, layer: Embedding) -> np.ndarray:
        return dense_inputs(self.encoded.bin_indices, layer.dense_columns, layer.dense_values).astype(np.float64)

    def _dense_to_inputs(self, layer: Embedding, values: np.ndarray) -> np.ndarray:
        tabular = np.zeros((*values.shape[:2], self.model.featuriser.n_columns))
        columns, firsts = np.unique(layer.dense_columns[: values.shape[2]], return_index=True)
        tabular[..., columns] = np.add.reduceat(values, firsts, -1)
        return self._tabular_to_inputs(tabular)

    def _tabular_to_inputs(self, values: np.ndarray) -> np.ndarray:
        featuriser, sums = self.model.featuriser, self.stack.links.to_inputs(values)
        if featuriser.n_linear:
            sums += values[..., featuriser.n_columns - featuriser.n_linear : featuriser.n_columns] @ _shares(
                self.linear
            )
        return sums

    @cached_property
    def units(self) -> np.ndarray:
        """The embeddings (rows, embeddings, width)."""
        assert self.layer is not None
        values = embed_encoded(self.layer, self.encoded)[:, : self.layer.bias.size]
        return values.reshape(-1, *self.layer.bias.shape).astype(np.float64)

    def _moves(self, layer: Embedding) -> tuple[np.ndarray, np.ndarray]:
        """The embeddings less an average row's, and the points midway as dot products read them.

        A factor's Shapley value in a dot product is its own move times the other's midway point.
        """
        rest = np.maximum(layer.bias, 0).astype(np.float64)  # for the numbers, whose inputs are centred already
        rest[: len(layer.first_rows)] = self.model.averages.get("embeddings", rest)[: len(layer.first_rows)]
        return self.units - rest, (self.units + rest) / 2 - START_BIAS

    @cached_property
    def head(self) -> np.ndarray:
        """The head is linear in the moves of the embeddings. A ReLU passes the same share of each number's term."""
        layer = self.layer
        assert layer is not None
        (moved, midway), weights, n_units = self._moves(layer), layer.head_weights.astype(np.float64), layer.bias.size
        slopes = np.tile(weights[:, :n_units].reshape(-1, *layer.bias.shape), (self.rows.size, 1, 1, 1))
        for dot, pair in enumerate(layer.dot_pairs):
            slopes[:, :, pair] += weights[:, n_units + dot, None, None] * midway[:, None, pair[::-1]]
        dense = self._dense(layer)
        of_dense = weights[:, n_units + len(layer.dot_pairs) :] * dense[:, None]
        if n_numbers := len(layer.number_weights):
            summed = dense[:, :n_numbers] @ layer.number_weights
            passed = np.divide(moved[:, -1], summed, out=np.zeros_like(summed), where=summed != 0).clip(0, 1)
            of_numbers = (slopes[:, :, -1] * passed[:, None]) @ layer.number_weights.T
            of_dense[..., :n_numbers] += of_numbers * dense[:, None, :n_numbers]
        sums, of_embeddings = self._dense_to_inputs(layer, of_dense), (slopes * moved[:, None]).sum(axis=3)
        for number, field in enumerate(self.stack.embeddings(layer)[: len(layer.first_rows)]):
            sums[..., field.sources[0]] += of_embeddings[..., number]
        return sums - self.model.averages.get("head", 0.0)

    def numbers_to_inputs(self, values: np.ndarray) -> np.ndarray:
        """Values of the units of the numbers' embedding, divided as `_shares` would divide each unit's input."""
        layer = self.layer
        assert layer is not None
        weights, dense = layer.number_weights, self._dense(layer)[:, : len(layer.number_weights)]
        summed, sizes, strengths = dense @ weights, np.abs(dense), np.abs(weights) + 1e-30
        sizes += ~sizes.any(axis=1, keepdims=True)
        # A term's push in the unit's direction is (its size + its value x that direction) / 2.
        scaled = values / (sizes @ strengths + np.abs(summed))[:, None]
        of_values = (scaled * np.sign(summed)[:, None]) @ weights.T * dense[:, None]
        return self._dense_to_inputs(layer, scaled @ strengths.T * sizes[:, None] + of_values)

    def to_inputs(self, values: np.ndarray) -> np.ndarray:
        """Values of the stack columns as values of the input columns, with the same sum."""
        if (layer := self.layer) is None:
            return self._tabular_to_inputs(values)
        n_tabular, (moved, midway), width = self.model.featuriser.n_columns, self._moves(layer), layer.bias.shape[1]
        tabular, units, dots, head = np.split(
            values, np.cumsum([n_tabular, layer.bias.size, len(layer.dot_pairs)]), axis=2
        )
        units = units.reshape(*values.shape[:2], -1, width).copy()
        for dot, pair in enumerate(layer.dot_pairs):
            shares = _shares((moved[:, pair] * midway[:, pair[::-1]]).sum(axis=2))
            units[:, :, pair] += (dots[..., dot, None] * shares[:, None] / width)[..., None]
        sums = self._tabular_to_inputs(np.concatenate([tabular, units.reshape(*values.shape[:2], -1)], axis=2))
        if len(layer.number_weights):
            sums += self.numbers_to_inputs(units[:, :, -1])
        return sums + head @ _shares(self.head) if len(layer.head_bias) else sums
