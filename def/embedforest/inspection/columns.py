"""What each column of the stacking vector is, and which input columns it came from."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from embedforest.features import linear
from embedforest.features.cross_codes import binned_name
from embedforest.features.embedding import EMBEDDING_BINS, Embedding
from embedforest.features.featuriser import Featuriser
from embedforest.features.layout import Layout
from embedforest.features.quantising import MAX_BINS
from embedforest.tasks.target import Target
from embedforest.trees import Forest
from embedforest.trees.fuzzy import FuzzyForest

# Sources that mix many input columns, in shares that differ by row. Negative numbers set them apart from inputs.
MIXTURES = LINEAR, HEAD, NUMBERS = range(-3, 0)
AnyForest = Forest | FuzzyForest


class ModelView(Protocol):
    """What inspection reads of a `Model`, which it can't import because models use it to explain themselves."""

    @property
    def target(self) -> Target: ...
    @property
    def featuriser(self) -> Featuriser: ...
    @property
    def embedding(self) -> Embedding | None: ...
    @property
    def embedding_scale(self) -> np.ndarray: ...
    @property
    def columns(self) -> list[str]: ...
    @property
    def n_stack_columns(self) -> int: ...
    @property
    def forests(self) -> dict[str | None, AnyForest]: ...
    @property
    def averages(self) -> dict[str, np.ndarray]: ...


class StackColumn(NamedTuple):
    name: str
    sources: tuple[int, ...]  # places in the model's `columns`, or MIXTURES


def quoted(name: str) -> str:
    """A name as it can stand in one line of a terminal or of the dump: bare if it is a plain word."""
    return name if name.isidentifier() and name.isprintable() else repr(name)


class Links:
    """From columns to their sources, ordered by source. Each column's shares sum to 1, and are even unless given."""

    def __init__(self, sources: list[tuple[int, ...]], n_inputs: int, shares: np.ndarray | None) -> None:
        links = sorted((source, column) for column, own in enumerate(sources) for source in own)
        self.sources, self.columns = np.array(links, np.int64).reshape(-1, 2).T
        self.n_inputs, self.even = n_inputs, 1 / np.bincount(self.columns)[self.columns]
        self.shares = self.even if shares is None else shares

    def to_inputs(self, values: np.ndarray) -> np.ndarray:
        """Sum (..., leading columns) to (..., input columns), leaving out what is due to MIXTURES."""
        used = (self.sources >= 0) & (self.columns < values.shape[-1])
        sources, firsts = np.unique(self.sources[used], return_index=True)
        sums = np.zeros((*values.shape[:-1], self.n_inputs))
        sums[..., sources] = np.add.reduceat(values[..., self.columns[used]] * self.shares[used], firsts, -1)
        return sums


class StackColumns:
    def __init__(self, model: ModelView) -> None:
        self.model, inputs = model, model.featuriser.inputs
        self.inputs = model.columns
        place = {name: number for number, name in enumerate(self.inputs)}
        numbers = [name for _, name in inputs.number_sources]
        parts = [f"{part}({quoted(name)})" if part else quoted(name) for part, name in inputs.number_sources]
        names = [*map(quoted, inputs.fields), *parts, *map(quoted, inputs.vector_kind.columns)]
        owners = inputs.fields + numbers + inputs.vector_kind.columns
        # Fields, numbers and vectors, as the layout numbers them.
        self.raw_columns = [StackColumn(name, (place[of],)) for name, of in zip(names, owners, strict=True)]
        self.columns = list(self._tabular(model.featuriser.layout))
        if model.embedding is not None:
            self.columns += self._embedded(model.embedding)
        self.links = Links([each.sources for each in self.columns], len(self.inputs), model.averages.get("links"))
        self.term_links = Links(
            self._term_sources(model.featuriser), len(self.inputs), model.averages.get("term_links")
        )

    def _term_sources(self, featuriser: Featuriser) -> list[tuple[int, ...]]:
        """For the linear score's groups of terms, in the order of `Mixtures.terms`."""
        crosses = featuriser.layout.crosses if featuriser.term_kinds[linear.KEY] else []
        keys = [featuriser.layout.cross_codes.raw_columns(cross) for cross in crosses]
        bins = self.columns[: featuriser.n_label_free] if featuriser.term_kinds[linear.BIN] else []
        texts = [[bag] for bag in range(featuriser.inputs.n_bags)] + [*featuriser.pairs[: linear.MAX_CROSSED_PAIRS]]
        groups = keys + texts + [score.raw_columns for score in featuriser.layout.derived.scores]
        hashed = [self._made("", *(self.raw_columns[raw_column] for raw_column in group)) for group in groups]
        return [each.sources for each in bins + hashed]

    def _made(self, function: str, *of: StackColumn) -> StackColumn:
        sources = dict.fromkeys(source for each in of for source in each.sources)
        return StackColumn(f"{function}({', '.join(each.name for each in of)})", tuple(sources))

    def _binned(self, raw_column: int, bins: int) -> StackColumn:
        name, sources = self.raw_columns[raw_column]
        return StackColumn(binned_name(name, bins), sources)

    def _tabular(self, layout: Layout) -> Iterator[StackColumn]:
        for role, function, raw_columns, _, cross in layout.columns:
            of = [self.raw_columns[raw_column] for raw_column in raw_columns]
            if cross:
                of = [self._binned(*each) for each in layout.cross_codes.decode(cross)]
            if role != "linear":
                yield self._made(function, *of) if function else of[0]
        yield from self._scores("linear_score", LINEAR, layout.n_linear)

    def _scores(self, name: str, mixture: int, size: int) -> list[StackColumn]:
        suffixes = [f"[{quoted(each)}]" for each in self.model.target.classes] if size > 1 else [""] * size
        return [StackColumn(f"{name}(){suffix}", (mixture,)) for suffix in suffixes]

    def embeddings(self, layer: Embedding) -> list[StackColumn]:
        n_bags = self.model.featuriser.inputs.n_bags
        fields = self.raw_columns[:n_bags] + [self.raw_columns[n_bags + column] for column in layer.id_columns]
        return fields + [StackColumn("numbers()", (NUMBERS,))] * (len(layer.bias) - len(fields))

    def _embedded(self, layer: Embedding) -> Iterator[StackColumn]:
        embeddings = self.embeddings(layer)
        for each in embeddings:
            yield from (self._made(f"embedding_{unit}", each) for unit in range(layer.bias.shape[1]))
        yield from (self._made("dot", embeddings[first], embeddings[second]) for first, second in layer.dot_pairs)
        yield from self._scores("head", HEAD, len(layer.head_bias))

    def edge_values(self, columns: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Thresholds on bin indices as the largest value that goes left, in each column's own units."""
        featuriser, (origin, steps) = self.model.featuriser, self.model.embedding_scale
        bin_indices = np.arange(MAX_BINS, dtype=np.float32)
        embedded = np.where(bin_indices < EMBEDDING_BINS - 1, origin[:, None] + bin_indices / steps[:, None], np.inf)
        edges = np.concatenate([featuriser.label_free_edges, featuriser.label_edges, embedded], dtype=np.float32)
        return np.where(thresholds < 0, -np.inf, edges[columns, thresholds.clip(0, MAX_BINS - 1).astype(np.intp)])
