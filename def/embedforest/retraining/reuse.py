"""Starting a retraining run's network from the champion's, or keeping it as it is.

Embeddings remember the rows that trained them, so two things must hold for the forest and the gate to stay honest: a
row that is held out now was held out in every earlier retraining run, and the validation and test rows are newer than
any that the old network trained on.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from embedforest import spec, storage
from embedforest.datasets.key_counts import counter_of
from embedforest.datasets.stage_outputs import (
    EMBEDDINGS,
    Featurised,
    FittedFeatures,
    Networks,
    Prepared,
    write_network,
)
from embedforest.features import counting, overlap
from embedforest.features.deviations import Source
from embedforest.features.embedding import Embedding
from embedforest.features.featuriser import Featuriser
from embedforest.features.folds import Folds
from embedforest.features.layout import TabularColumn
from embedforest.fingerprints import digest
from embedforest.model.baseline import DeepLayers
from embedforest.retraining.catch_up import keys_of
from embedforest.retraining.champion import NETWORK, Champion, History
from embedforest.runtime.progress import say
from embedforest.runtime.run import Run
from embedforest.runtime.stage import RowCount, Stage, Workspace
from embedforest.selection.trained import Trained
from embedforest.sizing.size_estimate import known_size_estimate, require_room
from embedforest.stages.featurise import featurise
from embedforest.stages.fit_features import Choices, fit_features
from embedforest.stages.network import layout_of, train_network
from embedforest.training.pipeline import FirstStages

REST = np.uint64(1 << 51)  # plus its column, names the table row that rare IDs share; below every ID's key
SHAPING = {"width", "residual_units", "dot_products", "head", "numbers"}
FIRST_KINDS = {"text", "category", "numeric", "timestamp"}  # in the recipes of release 0.1.0, even if empty


class Names(NamedTuple):
    """What each table row and dense input stands for, since every retraining run numbers them anew."""

    rows: np.ndarray  # uint64: a gram's row number, an ID's key, or `REST`
    fallbacks: np.ndarray  # the row that stands in for each, in a network that lacks it
    dense: np.ndarray  # strings


def _id_keys(featuriser: Featuriser, column: int) -> np.ndarray:
    """A category's keys by rank."""
    keys, ranks = keys_of(featuriser), featuriser.vocabulary[1:]
    own = (counting.cross_of(keys) == featuriser.inputs.n_bags + column) & (ranks > 0)
    return np.append(REST + np.uint64(column), keys[own][np.argsort(ranks[own])])


def names_of(prepared: Prepared, featuriser: Featuriser, layout: Embedding) -> Names:
    inputs, counter = featuriser.inputs, counter_of(prepared, Folds(), featuriser.cross_edges)
    terms = counter.kept_terms[: featuriser.counts.shape[2]]
    ids = [_id_keys(featuriser, column) for column in range(len(inputs.category))]
    grams = np.arange(inputs.n_bags * len(featuriser.gram_weights), dtype=np.uint64)
    embedded = [ids[column][:rows] for column, rows in zip(layout.id_columns, layout.id_rows, strict=True)]

    def name_of(column: TabularColumn) -> str:
        """Saved networks hold these names, so they must never change."""
        role, function, of, part, cross = column
        match role:
            case "number":
                return f"number {inputs.number_names[of[0] - len(inputs.fields)]}"
            case "one_hot":
                keys = ids[of[0] - inputs.n_bags]
                return f"is {keys[min(part, len(keys) - 1)]}"
            case "length":
                return f"length {of[0] * len(overlap.LENGTHS) + part}"
            case "overlap":
                return f"{overlap.MEASURES[part]} {of}"
            case "deviation":
                return f"deviation {of}"
            case "counting":
                return f"count {cross} {terms[part]}"
            case "derived":
                return f"{function} {of}"
            case "fitted":  # so that no other training's network takes it for its own
                return f"{function} {of} {prepared.id}"
            case "linear":
                return f"linear {part}"

    tabular = [name_of(featuriser.layout.columns[column]) for column in layout.dense_columns]
    flags = np.diff(layout.dense_columns, prepend=-1) == 0  # a column's second input says that it is missing
    return Names(
        np.concatenate([grams, *embedded]),
        np.concatenate([grams, *(np.full_like(keys, keys[0]) for keys in embedded)]),
        np.array([f"{name} missing" if flag else name for name, flag in zip(tabular, flags, strict=True)], str),
    )


def _places(names: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Each name's place among the others, or -1."""
    if not len(among):
        return np.full(len(names), -1)
    order = np.argsort(among, kind="stable")
    places = order[np.searchsorted(among[order], names).clip(max=len(among) - 1)]
    return np.where(among[places] == names, places, -1)


def _take(array: np.ndarray, places: np.ndarray, axis: int = 0) -> np.ndarray:
    """Zeros for the place -1. Dense inputs are centred, so a new one starts with no effect."""
    return np.insert(array, array.shape[axis], 0, axis=axis).take(places, axis=axis)


def transplant(
    layer: Embedding, deep: DeepLayers, old: Names, layout: Embedding, new: Names, numbers_stacked: bool
) -> tuple[Embedding, DeepLayers]:
    """An exported network's weights, in the places that `layout` has for them."""
    rows = _places(new.rows, old.rows)
    rows = np.where(rows < 0, _places(new.fallbacks, old.rows), rows)
    n_learned, n_old, n_new = (
        layout.bias.size + len(layout.dot_pairs),
        len(layer.number_weights),
        len(layout.number_weights),
    )

    def stack(old_dense: np.ndarray, new_dense: np.ndarray) -> np.ndarray:
        places = _places(new_dense, old_dense)
        return np.append(np.arange(n_learned), np.where(places < 0, -1, n_learned + places))

    moved = layout._replace(
        table=_take(layer.table, rows),
        bias=layer.bias,
        number_weights=_take(layer.number_weights, _places(new.dense[:n_new], old.dense[:n_old])),
        head_weights=_take(layer.head_weights, stack(old.dense, new.dense), axis=1),
        head_bias=layer.head_bias,
    )
    places = stack(old.dense, new.dense) if numbers_stacked else stack(old.dense[n_old:], new.dense[n_new:])
    # Layers alternate between reading the stack and adding to it, and the last one reads.
    weights = [_take(each, places, axis=number % 2) for number, each in enumerate(deep.weights)]
    biases = [_take(each, places) if number % 2 else each for number, each in enumerate(deep.biases)]
    return moved, DeepLayers(weights, biases, deep.gate)


@dataclass(frozen=True, kw_only=True)
class SavedNetworks(Networks):
    """A version's networks, as a later retraining run finds them. Those of release 0.1.0 have no `deviations`."""

    families: list[list[int]]  # the feature crosses, under their released name
    deviations: list[Source] = field(default_factory=list)
    unit: tuple[int | None, bool]  # see `_unit_of`
    rows_used: dict[str, RowCount] = field(default_factory=dict)


@dataclass(frozen=True)
class Transplant(Stage[Networks]):
    settings: spec.Network
    old: SavedNetworks
    prepared: Prepared
    features: FittedFeatures
    featurised: Featurised

    def work(self, workspace: Workspace) -> Networks:
        layout, before = layout_of(self.settings, self.features, self.featurised), Names(**self.old.arrays("names"))
        after = names_of(self.prepared, self.features.featuriser(), layout)
        for name in self.old.curves:
            moved = transplant(*self.old.layers(name), before, layout, after, self.settings.numbers != "embedded")
            write_network(workspace.folder, name, *moved)
        return Networks(rows_used={}, curves=self.old.curves)


def _unit_of(run: Run, features: FittedFeatures) -> tuple[int | None, bool]:
    """What is held out whole: a field's value, a group, or else a row."""
    return (None, True) if run.pipeline.data.group else (features.folds.field, False)


@dataclass
class Reuse:
    """The stages up to the network, for `retrain.network: warm` or `keep`."""

    run: Run
    prepared: Prepared
    history: History  # the challenger's
    champion: Champion | None
    used: bool = False

    @cached_property
    def recipe(self) -> str:
        pipeline, inputs = self.run.pipeline, self.prepared.inputs
        columns = (inputs.text, inputs.lists, inputs.category, inputs.number_names, inputs.caseless)
        roles = (pipeline.forest.rows, pipeline.forest.held_out_share, pipeline.seed, pipeline.data.group)
        # A setting that is left empty doesn't count, so that adding one to the pipeline file outdates no network.
        features = pipeline.features.model_dump()
        features = {key: value for key, value in features.items() if value not in ([], {}, None) or key in FIRST_KINDS}
        shape = (features, pipeline.network.model_dump(include=SHAPING))
        return digest([columns, roles, shape, pipeline.task, pipeline.data.label, self.prepared.target.classes])

    def _obstacle(self) -> str | None:
        old = self.champion.history if self.champion else None
        if self.history.order is None:
            return "the validation and test rows aren't the newest: that needs data.time or date partitions"
        if not old or not old.network_recipe:
            return "no champion has saved a network"
        if (old.network_recipe, old.order) != (self.recipe, self.history.order):
            return "the columns, classes or settings have changed"
        if self.history.newer_from < old.trained_before:
            return "the champion's network may have trained on some of the validation or test rows"
        if self.history.trained_before - old.network_from >= self.run.pipeline.retrain.max_network_age.total_seconds():
            return "the champion's network has reached retrain.max_network_age"
        return None

    def _start(self, old: SavedNetworks, features: FittedFeatures, featurised: Featurised) -> Networks | None:
        settings, layer = self.run.pipeline.network, old.layers(EMBEDDINGS)[0]
        layout = layout_of(settings, features, featurised)
        same_shape = layer.bias.shape == layout.bias.shape and np.array_equal(layer.id_columns, layout.id_columns)
        if not same_shape or old.unit != _unit_of(self.run, features):
            return None
        return Transplant(settings, old, self.prepared, features, featurised).run(self.run, "transplant")

    def __call__(self, run: Run, prepared: Prepared) -> FirstStages:
        obstacle, old = self._obstacle(), None
        if self.champion and not obstacle:
            old = SavedNetworks.read(self.champion.fetch(NETWORK))
        features = fit_features(run, prepared, Choices(old.families, old.deviations) if old else None)
        require_room(run, known_size_estimate(run.pipeline, prepared, features))
        featurised = featurise(run, prepared, features, lasting_roles=True)
        start = self._start(old, features, featurised) if old else None
        self.used = start is not None
        if not self.used:
            say(f"The network trains from scratch: {obstacle or 'its inputs are embedded or held out in another way'}.")
        return features, featurised, train_network(run, prepared, features, featurised, start)

    def save(self, trained: Trained, folder: str) -> History:
        """Write the network for a later retraining run, and return the history that says so."""
        featuriser, network = trained.features.featuriser(), trained.network.layers
        for name in trained.network.curves:
            write_network(folder, name, *network(name))
        storage.write_arrays(
            f"{folder}/names.npz", names_of(self.prepared, featuriser, network(EMBEDDINGS)[0])._asdict()
        )
        SavedNetworks(
            id=trained.network.id,
            curves=trained.network.curves,
            families=featuriser.crosses.tolist(),
            deviations=[(category, number, divisor) for category, number, divisor in featuriser.layout.deviations],
            unit=_unit_of(self.run, trained.features),
        ).write(folder)
        old = self.champion.history if self.champion and self.used else None
        born = old.network_from if old else self.history.trained_before
        return replace(self.history, network_recipe=self.recipe, network_from=born)
