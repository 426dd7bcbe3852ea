"""What each stage leaves for those after it: its manifest's fields, and readers for its files."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from embedforest import storage
from embedforest.datasets.parts import Sharded
from embedforest.features.embedding import Embedding
from embedforest.features.featuriser import Featuriser
from embedforest.features.folds import Folds
from embedforest.features.rows import Inputs
from embedforest.history.live import History
from embedforest.history.state import Limits
from embedforest.model.baseline import DeepLayers
from embedforest.model.terms import FactorTerm
from embedforest.runtime.stage import Output
from embedforest.tasks.registry import target_from_json
from embedforest.tasks.target import Target
from embedforest.trees import Forest

EMBEDDINGS, BASELINE = "embeddings", "deep_crossing"  # the two networks
FACTORS = "factorisation_machine"
LAYER_PARTS = ("weights", "biases")


@dataclass(frozen=True, kw_only=True)
class Prepared(Sharded):
    """Canonical rows of the kinds train, valid and test."""

    inputs: Inputs
    target: Annotated[Target, PlainValidator(target_from_json), PlainSerializer(Target.to_json)]
    rows: dict[str, int]  # by split, before negatives are down-sampled
    rows_without_label: int
    repeated_rows: int
    tied: bool  # whether copies of a row were made one group
    by_time: bool  # whether the rows have times
    test_digests: dict[str, str]
    totals: list[float]  # over the training rows: the sum of the weights, then of each weighted outcome
    history: dict[str, Any] | None = None  # as in report.json

    def shipped_history(self) -> History | None:
        """With the events at the log's end."""
        if self.history is None:
            return None
        arrays = storage.read_arrays(self.url("history.npz"))
        return History(self.inputs, self.target, Limits(**self.history["limits"]), arrays)

    set_aside: dict[str, dict[str, float]] = field(default_factory=dict)  # each training-only column's values' effects

    @property
    def mean_weight(self) -> float:
        return self.totals[0] / sum(self.part_rows["train"])


@dataclass(frozen=True, kw_only=True)
class FittedFeatures(Output):
    inputs: Inputs
    folds: Folds
    fold_totals: list[list[float]]  # `Prepared.totals` for each fold
    vocabulary_sizes: list[int]  # of each category's IDs that the network embeds
    counted: list[list[str]]  # the columns of each feature cross

    def featuriser(self) -> Featuriser:
        return Featuriser.from_arrays(self.inputs, self.arrays("featuriser"))

    def schema(self) -> Featuriser:
        """For stages that read rows already encoded: see `Featuriser.schema`."""
        return Featuriser.from_arrays(self.inputs, self.arrays("schema"))


class Featurised(Sharded):
    """Encoded rows of the kinds fit, held_out, valid and test."""


@dataclass(frozen=True, kw_only=True)
class Networks(Output):
    curves: dict[str, list[float]]  # by network

    def layers(self, name: str) -> tuple[Embedding, DeepLayers]:
        """When the embeddings trained on every row and without a head, their network is the baseline too."""
        arrays = self.arrays(name if name in self.curves else EMBEDDINGS)
        layers = range((len(arrays) - len(Embedding._fields)) // 2)
        weights, biases = ([arrays[f"{kind}_{n}"] for n in layers] for kind in LAYER_PARTS)
        return Embedding(*(arrays[field] for field in Embedding._fields)), DeepLayers(weights, biases, arrays["gate"])


def write_network(folder: str, name: str, layer: Embedding, deep: DeepLayers) -> None:
    numbered = {f"{kind}_{n}": array for kind in LAYER_PARTS for n, array in enumerate(getattr(deep, kind))}
    storage.write_arrays(f"{folder}/{name}.npz", layer._asdict() | numbered | {"gate": deep.gate})


@dataclass(frozen=True, kw_only=True)
class Factors(Output):
    """The factorisation machine."""

    settings: dict[str, float]  # of its term
    pairs: list[tuple[str, str, int]]  # the columns that have vectors, and their dimensions
    curve: list[float]

    def term(self) -> FactorTerm:
        return FactorTerm.from_saved(self.settings, self.arrays("term"))


class Embedded(Sharded):
    """Stacking vectors of the kinds train and valid."""

    def scale(self) -> np.ndarray:
        return self.arrays("scale")["scale"]


@dataclass(frozen=True)
class GrownTrees:
    curve: list[float]
    offset_weight: float | None  # see `Fitted`
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Forests(Output):
    sets: dict[str, GrownTrees]  # the tabular trees, the embedding trees, or both

    def forests(self) -> dict[str, Forest]:
        return {name: Forest.from_arrays(storage.read_arrays(self.url(f"{name}.npz"))) for name in self.sets}


@dataclass(frozen=True, kw_only=True)
class Refined(Output):
    improved: dict[str, bool]  # whether the fuzzy model, and the hardened one, beat their start and so were written
    curve: list[float]


@dataclass(frozen=True, kw_only=True)
class Segments(Output):
    global_model: str
    own: dict[str, tuple[int, str]]  # for each segment that has trees of its own, its training rows and their file

    def forests(self) -> dict[str, tuple[int, Forest]]:
        return {
            name: (rows, Forest.from_arrays(storage.read_arrays(self.url(file))))
            for name, (rows, file) in self.own.items()
        }
