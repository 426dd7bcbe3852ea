"""The served part of the network: embedding layers (equation 1), their dot products and a linear head."""

from typing import NamedTuple

import numpy as np

from embedforest.features.featuriser import Encoded, Tables, encode
from embedforest.features.quantising import quantise_affine
from embedforest.features.rows import Rows
from embedforest.features.text import GRAM_BEGIN, GRAM_END, Tokens
from embedforest.features.vectors import dot, sum_rows
from embedforest.jit import inner_loop, kernel

START_BIAS = 0.25  # where every embedding starts, and what dot products are centred on
EMBEDDING_BINS = 64  # finer bin indices only slow the forest down


class Embedding(NamedTuple):
    """Embeddings come in the order bags, ID columns, then the numbers if they are embedded."""

    table: np.ndarray  # float32 (rows, width): every field's weights, end to end
    first_rows: np.ndarray  # int64: where each bag's and each ID column's rows start
    id_columns: np.ndarray  # int64: which categories are embedded
    bias: np.ndarray  # float32 (embeddings, width)
    number_weights: np.ndarray  # float32 (dense inputs made from numbers, or 0; width)
    dense_columns: np.ndarray  # int64, ascending: the tabular column that each dense input reads
    dense_values: np.ndarray  # float32 (dense inputs, 256): its value for each bin
    dot_pairs: np.ndarray  # int64 (dots, 2)
    head_weights: np.ndarray  # float32 (outputs or 0, embeddings x width + dots + dense inputs)
    head_bias: np.ndarray  # float32 (outputs or 0)

    @property
    def id_rows(self) -> np.ndarray:
        """Each ID column's rows of the table. An ID of a later rank takes row 0."""
        return np.diff(self.first_rows, append=len(self.table))[len(self.first_rows) - len(self.id_columns) :]

    @property
    def n_columns(self) -> int:
        return self.bias.size + len(self.dot_pairs) + len(self.head_bias)


@kernel
def dense_inputs(bin_indices: np.ndarray, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The tabular columns as the network reads them: one table look-up a value."""
    dense = np.empty((len(bin_indices), len(columns)), np.float32)
    for i in range(len(bin_indices)):
        for j in range(len(columns)):
            dense[i, j] = values[j, bin_indices[i, np.uint64(columns[j])]]
    return dense


@kernel
def embed(layer: Embedding, tokens: Tokens, ids: np.ndarray, dense: np.ndarray) -> np.ndarray:
    """Rows of [embeddings, dot products, head]; the head is a linear layer over the rest and `dense`.

    A bag's embedding is ReLU(bias + the sum of its grams' rows / sqrt(grams)). Sums run in registers, a vector of
    outputs at a time, in one fixed order. A bag with the same tokens as the row above copies that row's embedding.
    """
    out = np.empty((len(ids), layer.bias.size + len(layer.dot_pairs) + len(layer.head_bias)), np.float32)
    number_rows = np.empty(len(layer.number_weights), np.int32)
    for j in range(len(number_rows)):
        number_rows[j] = j
    _embed_rows(
        layer, tokens, ids, dense, number_rows, np.empty(layer.bias.size * bool(len(layer.dot_pairs)), np.float32), out
    )
    return out


@inner_loop
def _embed_rows(
    layer: Embedding,
    tokens: Tokens,
    ids: np.ndarray,
    dense: np.ndarray,
    number_rows: np.ndarray,
    centred: np.ndarray,
    out: np.ndarray,
) -> None:
    table, bias, spans = layer.table, layer.bias, tokens.spans
    n_embeddings, width = bias.shape
    n_bags, n_dots, n_stacked = spans.shape[1], len(layer.dot_pairs), bias.size + len(layer.dot_pairs)
    for i in range(len(ids)):
        row = out[i]
        for e in range(n_embeddings):
            at, scale = e * width, np.float32(1)
            if e < n_bags:
                begin, end = spans[i, e, GRAM_BEGIN], spans[i, e, GRAM_END]
                if i > 0 and begin == spans[i - 1, e, GRAM_BEGIN] and end == spans[i - 1, e, GRAM_END]:
                    for j in range(at, at + width):
                        row[j] = out[i - 1, j]
                    continue
                sum_rows(table, layer.first_rows[e], tokens.grams[begin:end], None, row[at:])
                scale = np.float32(1 / np.sqrt(max(end - begin, 1)))
            elif e < len(layer.first_rows):
                column = layer.id_columns[e - n_bags]
                first = layer.first_rows[e]
                size = (layer.first_rows[e + 1] if e + 1 < len(layer.first_rows) else len(table)) - first
                own = first + (ids[i, column] if ids[i, column] < size else 0)  # the rarer IDs share a row
                for j in range(width):
                    row[np.uint64(at + j)] = table[np.uint64(own), j]
            else:
                sum_rows(layer.number_weights, 0, number_rows, dense[i], row[at:])
            for j in range(width):
                row[np.uint64(at + j)] = max(row[np.uint64(at + j)] * scale + bias[e, j], np.float32(0))
        for j in range(len(centred)):
            centred[j] = row[j] - np.float32(START_BIAS)
        for d in range(n_dots):
            a, b = layer.dot_pairs[d, 0] * width, layer.dot_pairs[d, 1] * width
            row[bias.size + d] = dot(centred[a : a + width], centred[b : b + width])
        for k in range(len(layer.head_bias)):
            weights = layer.head_weights[k]
            linear = dot(row[:n_stacked], weights) + dot(dense[i], weights[n_stacked:])
            row[n_stacked + k] = layer.head_bias[k] + linear


@kernel
def embed_encoded(layer: Embedding, encoded: Encoded) -> np.ndarray:
    dense = dense_inputs(encoded.bin_indices, layer.dense_columns, layer.dense_values)
    return embed(layer, encoded.tokens, encoded.ids, dense)


@kernel
def _add_embeddings(layer: Embedding, scale: np.ndarray, encoded: Encoded) -> np.ndarray:
    """Write the embeddings into the last columns of the bin indices (equation 3), and return the head's score."""
    values = embed_encoded(layer, encoded)
    first = encoded.bin_indices.shape[1] - values.shape[1]
    quantise_affine(values, scale, np.int64(EMBEDDING_BINS), encoded.bin_indices, first)  # type: ignore[arg-type]
    return values[:, values.shape[1] - len(layer.head_bias) :]


def stack_encoded(layer: Embedding | None, scale: np.ndarray, encoded: Encoded) -> tuple[np.ndarray, np.ndarray]:
    """The stacking vector's bin indices and the head's score, for rows that were encoded earlier."""
    if layer is None:
        return encoded.bin_indices, encoded.linear[:, :0]
    widened = encoded._replace(bin_indices=np.pad(encoded.bin_indices, ((0, 0), (0, layer.n_columns))))
    return widened.bin_indices, _add_embeddings(layer, scale, widened)


@kernel
def stack_rows(
    tables: Tables, layer: Embedding | None, scale: np.ndarray, rows: Rows
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Raw rows to their ID ranks, the stacking vector's bin indices, and the linear and head's scores in float64.

    It is one call because each call from Python costs more than a stage does for one row.
    """
    encoded = encode(tables, rows, np.zeros(len(rows.numbers), np.int64), scale.shape[1])
    head = np.empty((len(rows.numbers), 0))
    if layer is not None:
        head = _add_embeddings(layer, scale, encoded).astype(np.float64)
    return encoded.ids, encoded.bin_indices, encoded.linear.astype(np.float64), head


@kernel
def network_stack(layer: Embedding, encoded: Encoded, width: int) -> np.ndarray:
    """The residual units' input: embeddings and dot products, then as many of the last dense inputs as fill `width`."""
    dense = dense_inputs(encoded.bin_indices, layer.dense_columns, layer.dense_values)
    values = embed(layer, encoded.tokens, encoded.ids, dense)
    n_learned = layer.bias.size + len(layer.dot_pairs)
    if width == n_learned == values.shape[1]:
        return values
    stack = np.empty((len(values), width), np.float32)
    for i in range(len(values)):
        for j in range(n_learned):
            stack[i, j] = values[i, j]
        for j in range(n_learned, width):
            stack[i, j] = dense[i, j - width]
    return stack


@kernel
def network_inputs(tables: Tables, layer: Embedding, width: int, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Raw rows to `network_stack` and the linear score: the baseline's twin of `stack_rows`."""
    encoded = encode(tables, rows, np.zeros(len(rows.numbers), np.int64), np.int64(0))  # type: ignore[arg-type]
    return network_stack(layer, encoded, width), encoded.linear
