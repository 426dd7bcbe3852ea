"""Rows as the network reads them, cut into shuffled batches."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from embedforest.features.embedding import Embedding, dense_inputs
from embedforest.features.featuriser import Encoded
from embedforest.features.text import GRAM_BEGIN, GRAM_END
from embedforest.jit import kernel
from embedforest.tasks.target import WeightedLabels, group_numbers


class Examples(NamedTuple):
    encoded: Encoded
    labelled: WeightedLabels


class Bags(NamedTuple):
    """A sparse matrix by rows, as `torch.nn.functional.embedding_bag` takes it."""

    columns: np.ndarray
    starts: np.ndarray
    values: np.ndarray


class Batch(NamedTuple):
    sparse: Bags  # a bag for each row and field
    dense: np.ndarray
    linear: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    groups: np.ndarray


@kernel
def _gather(grams: np.ndarray, spans: np.ndarray, ids: np.ndarray, first_rows: np.ndarray) -> Bags:
    n_rows, n_bags, n_fields = len(spans), spans.shape[1], len(first_rows)
    size = ids.size
    for i in range(n_rows):
        for f in range(n_bags):
            size += spans[i, f, GRAM_END] - spans[i, f, GRAM_BEGIN]
    columns, starts, values = (
        np.empty(size, np.int32),
        np.empty(n_rows * n_fields, np.int32),
        np.empty(size, np.float32),
    )
    at = 0
    for i in range(n_rows):
        for f in range(n_fields):
            starts[i * n_fields + f] = at
            if f < n_bags:
                rows = grams[spans[i, f, GRAM_BEGIN] : spans[i, f, GRAM_END]]
            else:
                rows = ids[i, f - n_bags : f - n_bags + 1]
            value = 1 / np.sqrt(len(rows))
            for row in rows:
                columns[at], values[at] = first_rows[f] + row, value
                at += 1
    return Bags(columns, starts, values)


@kernel
def transpose(bags: Bags, touched: np.ndarray, tally: np.ndarray) -> Bags:
    """A bag for each column in `touched`, by a counting sort. `tally` has a zero for every column, before and after."""
    size = len(bags.columns)
    for column in bags.columns:
        tally[column] += 1
    out = Bags(np.empty(size, np.int32), np.empty(len(touched), np.int32), np.empty(size, np.float32))
    end = 0
    for k in range(len(touched)):
        out.starts[k] = end
        end += tally[touched[k]]
        tally[touched[k]] = out.starts[k]
    for bag in range(len(bags.starts)):
        for at in range(bags.starts[bag], bags.starts[bag + 1] if bag + 1 < len(bags.starts) else size):
            place = tally[bags.columns[at]]
            out.columns[place], out.values[place] = bag, bags.values[at]
            tally[bags.columns[at]] += 1
    for column in touched:
        tally[column] = 0
    return out


class Batcher:
    def __init__(self, layout: Embedding, whole_groups: bool) -> None:
        self._layout, self._id_rows, self._whole_groups = layout, layout.id_rows, whole_groups

    def batch(self, examples: Examples, rows: np.ndarray) -> Batch:
        layout, (tokens, ids, bin_indices, linear) = self._layout, examples.encoded
        ids = ids[rows].take(layout.id_columns, axis=1)
        ids[ids >= self._id_rows] = 0
        sparse = _gather(tokens.grams, tokens.spans[rows], ids, layout.first_rows)
        dense = dense_inputs(bin_indices[rows], layout.dense_columns, layout.dense_values)
        labels, weights, groups = examples.labelled.take(rows)
        return Batch(sparse, dense, linear[rows], labels, weights, group_numbers(groups))

    def once(self, examples: Examples, size: int, rng: np.random.Generator | None = None) -> Iterator[Batch]:
        """Every row in one batch of about `size` rows; shuffled if there is an `rng`."""
        n_rows = len(examples.labelled.labels)
        units = group_numbers(examples.labelled.groups) if self._whole_groups else np.arange(n_rows)
        if rng is not None:
            units = rng.permutation(n_rows)[units]
        order = np.argsort(units, kind="stable")
        ends = np.linspace(0, n_rows, max(round(n_rows / size), 1), endpoint=False).astype(int)[1:]
        units = units[order]
        for rows in np.split(order, np.unique(np.searchsorted(units, units[ends]))):
            if len(rows) or not n_rows:
                yield self.batch(examples, rows)

    def endless(self, parts: Sequence[Callable[[], Examples]], size: int, seed: list[int]) -> Iterator[Batch]:
        """Epoch after epoch, so that workers with unequal rows can still take equal numbers of steps."""
        for epoch in count():
            rng = np.random.default_rng([*seed, epoch])
            for part in rng.permutation(len(parts)):
                yield from self.once(parts[part](), size, rng)
