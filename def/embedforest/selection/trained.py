"""The finished stages of a run, and the models that can be put together from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from embedforest import storage
from embedforest.datasets.stage_outputs import (
    BASELINE,
    EMBEDDINGS,
    Embedded,
    Factors,
    Featurised,
    FittedFeatures,
    Forests,
    Networks,
    Prepared,
    Refined,
    Segments,
)
from embedforest.features.embedding import Embedding
from embedforest.forests.engines import EMBEDDED, TABULAR
from embedforest.model.baseline import Baseline
from embedforest.model.model import Model
from embedforest.model.terms import ForestTerm, HeadTerm, LinearTerm, Term
from embedforest.trees import Forest
from embedforest.trees.fuzzy import forest_from_arrays

LINEAR = "linear"


@dataclass(frozen=True)
class Trained:
    prepared: Prepared
    features: FittedFeatures
    featurised: Featurised
    network: Networks
    embedded: Embedded
    forests: dict[str, Forests]  # by engine
    refined: dict[str, Refined] = field(default_factory=dict)  # by engine
    segments: Segments | None = None
    factors: Factors | None = None
    placement: Factors | None = None  # see `fit_placement`
    terms: dict[str, Term] = field(default_factory=dict)  # by name: terms that are each a whole model of the label


class Source(NamedTuple):
    """One score that models are summed from: the linear score, one of `Trained.terms`, or a set of trees.

    Trees come with the offset that they were boosted from, and `share` keeps only the first of them.
    """

    name: str
    engine: str = ""
    share: float = 1.0


class Assembler:
    """Reads each stage once. Its models share one featuriser, and one embedding unless the third step changed it."""

    def __init__(self, trained: Trained, servable: bool = True) -> None:
        """Models that aren't `servable` score only featurised rows, and spare the memory of the counting tables."""
        self.trained, self.target = trained, trained.prepared.target
        self.featuriser = trained.features.featuriser().for_serving() if servable else trained.features.schema()
        self.embedding, self.scale = trained.network.layers(EMBEDDINGS)[0], trained.embedded.scale()
        self.forests = {engine: stage.forests() for engine, stage in trained.forests.items()}

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline(self.target, self.featuriser, *self.trained.network.layers(BASELINE))

    def _trees(self, source: Source) -> tuple[Forest, float]:
        """The source's first trees, and the weight of the offset that they add to.

        For boosted trees that weight is 1. A random forest fits it, and its first trees are scaled up to stand for all.
        """
        forest = self.forests[source.engine][source.name]
        first = forest.head(round(source.share * forest.n_trees / forest.n_outputs) * forest.n_outputs)
        offset_weight = self.trained.forests[source.engine].sets[source.name].offset_weight
        if offset_weight is None:
            return first, 1.0
        value = first.nodes.value * (forest.n_trees / max(first.n_trees, 1))
        return Forest(replace(first.nodes, value=value)), offset_weight

    def model(self, weights: Mapping[Source, float], bias: float = 0.0) -> Model:
        """The weighted sum of sources, with all trees in one forest. Without embedding trees it has no embeddings."""
        weights = {source: float(weight) for source, weight in weights.items() if weight}
        parts, others, offsets = [], [], dict.fromkeys((LINEAR, TABULAR, EMBEDDED), 0.0)
        for source, weight in weights.items():
            if source.engine:
                forest, offset_weight = self._trees(source)
                parts.append((forest, weight, 0))
                offsets[source.name] += weight * offset_weight
            elif source.name == LINEAR:
                offsets[LINEAR] += weight
            else:
                others.append(self.trained.terms[source.name].scaled(weight))
        # Embedding trees were boosted from the head if there is one, and all other trees from the linear score.
        head_weight = offsets[EMBEDDED] if len(self.embedding.head_bias) else 0.0
        offset_terms = LinearTerm(sum(offsets.values()) - head_weight), HeadTerm(head_weight)
        embeds = any(source.name == EMBEDDED for source in weights) or not self.featuriser.n_columns
        embedding = self.embedding if embeds else None  # a forest needs a column, even if it has no trees
        scale = self.scale if embedding else self.scale[:, :0].copy()
        forest = Forest.combine(parts, self.featuriser.n_columns + scale.shape[1], np.full(self.target.n_outputs, bias))
        terms = (*(term for term in offset_terms if term.weight), ForestTerm(forest), *others)
        return Model(self.target, self.featuriser, embedding, scale, terms)

    def refined(self, start: Model, engine: str, kind: str) -> Model:
        """What the third step made of a two-step model. `write_refined` is the other half."""
        arrays = storage.read_arrays(self.trained.refined[engine].url(f"{kind}.npz"))
        embedding = start.embedding and Embedding(*(arrays[f"embedding_{name}"] for name in Embedding._fields))
        return replace(start, embedding=embedding).with_forest(forest_from_arrays(arrays))


def write_refined(folder: str, kind: str, model: Model) -> None:
    layer = model.embedding._asdict() if model.embedding else {}
    arrays = model.forest.to_arrays() | {f"embedding_{name}": array for name, array in layer.items()}
    storage.write_arrays(f"{folder}/{kind}.npz", arrays)
