"""What inspection must know of the data, measured once and saved with the model. It holds no row's values.

| name | holds |
|---|---|
| `links`, `term_links` | each source's share of a stack column, and of a group of the linear score's terms |
| `embeddings`, `linear`, `head` | their means, or their mean parts, from which contributions are measured |
| `shares` | (MIXTURES, input columns): how much of each mixture's spread is due to each column |
| `contributions` | (outputs, input columns): each column's mean contribution, which explanations move into `base` |
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from embedforest.features.rows import Rows
from embedforest.inspection.columns import HEAD, LINEAR, MIXTURES, NUMBERS, Links, StackColumns
from embedforest.inspection.mixtures import Mixtures, block_rows, proportions
from embedforest.model.model import Model
from embedforest.tables.columns import Column

AVERAGED_BLOCKS = 4  # bounds the memory for models with many columns and classes
MAX_NODE_VISITS, MIN_EXPLAINED_ROWS = 200_000_000, 128  # rows x nodes bounds the time for large forests


def _shuffled(stack: StackColumns, rows: Rows, source: int) -> Rows:
    """With one input column's values shuffled among the rows."""
    order, n_fields = np.random.default_rng(0).permutation(rows.size), rows.spans.shape[1]
    own = np.array([raw_column.sources == (source,) for raw_column in stack.raw_columns])
    spans = np.where(own[:n_fields, None], rows.spans[order], rows.spans)
    of_numbers, of_vectors = np.split(own[n_fields:], [rows.numbers.shape[1]])
    shuffled = Rows(rows.data, spans, np.where(of_numbers, rows.numbers[order], rows.numbers), rows.vectors)
    if not of_vectors.any():
        return shuffled
    moved = np.repeat(of_vectors, np.diff(stack.model.featuriser.inputs.vector_kind.bounds))
    return shuffled._replace(vectors=np.where(moved, rows.vectors[order], rows.vectors))


def _measured_shares(stack: StackColumns, links: Links, rows: Rows, read: Callable[[Rows], np.ndarray]) -> np.ndarray:
    """A column made from several inputs is due to each by how far shuffling that input moves it, in mean square."""
    shared = (links.even < 1) & ~np.isin(links.columns, links.columns[links.sources < 0])
    moves, before = np.zeros(len(shared)), read(rows).astype(np.float64)
    for source in np.unique(links.sources[shared]):
        own = shared & (links.sources == source)
        change = (read(_shuffled(stack, rows, source)) - before)[..., links.columns[own]]
        moves[own] = np.square(change).reshape(-1, own.sum()).mean(axis=0)
    totals = np.bincount(links.columns, moves)[links.columns]
    return np.divide(moves, totals, out=links.even.copy(), where=totals > 0)


def _sliced(other: Mapping[str, Column], start: int, rows: Rows) -> dict[str, Column]:
    return {name: column.slice(start, rows.size) for name, column in other.items()}


def _mean_contributions(model: Model, sample: Rows, other: Mapping[str, Column]) -> np.ndarray:
    """TreeSHAP measures from the trees' training rows, weighted as the trainer did. Served rows are unlike those:
    their counting features see every training row, and no negative among them is dropped.
    """
    nodes = sum(len(forest.nodes.left) for forest in model.forests.values())
    rows = sample.take(slice(max(MAX_NODE_VISITS // max(nodes, 1), MIN_EXPLAINED_ROWS)))
    size = block_rows(model)
    total = np.zeros((model.target.n_outputs, len(model.columns)))
    for at in range(0, rows.size, size):
        block = rows.take(slice(at, at + size))
        total += model.explain_block(block, _sliced(other, at, block))[0].sum(axis=0)
    return total / rows.size


def with_averages(model: Model, sample: Rows, other: Mapping[str, Column]) -> Model:
    """The model with its `averages` and its terms' own, from a random sample. `other` has its `other_columns`."""
    model, layer, size = replace(model, averages={}), model.embedding, block_rows(model)
    rows, averages, stack = sample.take(slice(AVERAGED_BLOCKS * size)), model.averages, StackColumns(model)
    averages["links"] = _measured_shares(stack, stack.links, rows, lambda each: model.batch(each, {}).bin_indices)
    averages["term_links"] = _measured_shares(stack, stack.term_links, rows, lambda each: Mixtures(stack, each).terms)
    stack, spreads = StackColumns(model), np.zeros((len(MIXTURES), len(model.columns)))

    def over_rows(read: Callable[[Mixtures], np.ndarray]) -> np.ndarray:
        blocks = (rows.take(slice(at, at + size)) for at in range(0, rows.size, size))
        return np.concatenate([read(Mixtures(stack, block)) for block in blocks])

    def centre(name: str, mixture: int, parts: np.ndarray) -> None:
        averages[name] = parts.mean(axis=0)
        spreads[mixture] = np.abs(parts - averages[name]).mean(axis=(0, 1))

    centre("linear", LINEAR, over_rows(lambda block: block.linear))
    if layer:
        averages["embeddings"] = over_rows(lambda block: block.units).mean(axis=0)
    if layer and len(layer.head_bias):
        centre("head", HEAD, over_rows(lambda block: block.head))
    if layer and len(layer.number_weights):
        even = over_rows(lambda block: block.numbers_to_inputs(np.ones_like(block.units[:, -1:])))
        spreads[NUMBERS] = even.mean(axis=(0, 1))
    averages["shares"] = proportions(spreads)
    batch = model.batch(rows, _sliced(other, 0, rows))
    model = replace(model, terms=tuple(term.with_averages(batch) for term in model.terms))
    averages["contributions"] = _mean_contributions(model, sample, other)
    return model
