"""Everything the kernels assume about a model's arrays."""

import math
from typing import get_args

import numpy as np

from embedforest.errors import InputError
from embedforest.features.counting import CROSS_SHIFT
from embedforest.features.linear import START_PRIOR_STDS
from embedforest.features.quantising import MAX_BINS
from embedforest.features.vectors import LANES
from embedforest.model.model import Model
from embedforest.model.segments import SegmentMix
from embedforest.tables.ids import ID_TYPES
from embedforest.tables.times import TICKS_A_SECOND
from embedforest.tasks.target import Task


def _require(condition: object, name: str) -> None:
    if not condition:
        raise InputError(f"{name} doesn't fit the rest of the model")


def _check(owner: object, name: str, dtype: str, *shape: int | None, within: range | None = None) -> np.ndarray:
    """None in `shape` allows any length."""
    array = getattr(owner, name)
    _require(array.dtype == np.dtype(dtype) and array.ndim == len(shape) and array.flags.c_contiguous, name)
    _require(all(wanted in (None, found) for wanted, found in zip(shape, array.shape, strict=True)), name)
    if within is not None and array.size:
        _require(within.start <= array.min() and array.max() < within.stop, name)
    return array


def check_model(model: Model) -> None:
    _require(model.target.task in get_args(Task) and model.target.n_outputs == model.forest.n_outputs, "target")
    _check_settings(model)
    _check_featuriser(model)
    if model.embedding is not None:
        _check_embedding(model)
    n_embedded = 0 if model.embedding is None else model.embedding.n_columns
    _check(model, "embedding_scale", "f4", 2, n_embedded)
    _require(model.forest.n_columns == model.featuriser.n_columns + n_embedded, "forest")
    for name, array in model.averages.items():  # no kernel reads them
        _require(np.isfinite(array).all(), f"averages.{name}")
    for own in model.own.values() if isinstance(model, SegmentMix) else ():
        _require((own.n_columns, own.n_outputs) == (model.forest.n_columns, model.forest.n_outputs), "segment")


def _check_settings(model: Model) -> None:
    target, inputs = model.target, model.featuriser.inputs
    kinds = [inputs.text, inputs.lists, inputs.category, inputs.numeric, inputs.timestamp]
    for names in (target.classes, *kinds, inputs.caseless, inputs.precise, *inputs.headers):
        _require(isinstance(names, list) and all(isinstance(name, str) for name in names), "a list of names")
    _require(isinstance(inputs.time_format, str | None), "time_format")
    _require(set(inputs.precise) <= set(inputs.numeric) and isinstance(inputs.sorts_lists, bool), "inputs")
    _require(set(inputs.id_types.values()) <= set(ID_TYPES), "id_types")
    _require(set(inputs.epoch_units.values()) <= set(TICKS_A_SECOND), "epoch_units")
    _require(all(map(math.isfinite, (target.centre, target.scale, target.lowest or 0, target.highest or 0))), "target")


def _check_featuriser(model: Model) -> None:
    featuriser, inputs, n_outputs = model.featuriser, model.featuriser.inputs, model.target.n_outputs
    n_raw_columns = len(inputs.fields) + len(inputs.number_names)
    _require(len(_check(featuriser, "gram_weights", "f4", None)), "gram_weights")
    _check(featuriser, "pairs", "i8", None, 2, within=range(len(inputs.text)))
    _check(featuriser, "with_overlap", "?")
    crosses = _check(featuriser, "crosses", "i8", None, 3, within=range(-1, n_raw_columns))
    _require(len(inputs.fields) <= len(crosses) < 1 << (64 - int(CROSS_SHIFT)), "crosses")
    n_entries = len(_check(featuriser, "vocabulary", "i4", None, within=range(1 << 31)))
    index = _check(featuriser, "index", "u8", None, 2)
    _require(len(index).bit_count() == 1 and not index[:, 0].all() and index[:, 1].max() < n_entries, "index")
    one_hots = _check(featuriser, "one_hots", "i8", None, 2)
    _require(np.isin(one_hots[:, 0], range(len(inputs.category))).all(), "one_hots")
    _check(featuriser, "counts", "f4", n_entries, 1, None)
    _check(featuriser, "term_kinds", "?", len(START_PRIOR_STDS))
    _require(len(_check(featuriser, "linear_weights", "f4", None, 1, n_outputs)).bit_count() == 1, "linear_weights")
    _check(featuriser, "linear_base", "f4", 1, n_outputs)
    _check(featuriser, "label_free_edges", "f4", featuriser.n_label_free, MAX_BINS)
    _check(featuriser, "label_edges", "f4", featuriser.n_columns - featuriser.n_label_free, MAX_BINS)


def _check_embedding(model: Model) -> None:
    layer, featuriser, inputs = model.embedding, model.featuriser, model.featuriser.inputs
    assert layer is not None
    n_rows, width = _check(layer, "table", "f4", None, None).shape
    _require(width and width % LANES == 0, "table")
    id_columns = _check(layer, "id_columns", "i8", None, within=range(len(inputs.category)))
    first_rows = _check(layer, "first_rows", "i8", inputs.n_bags + len(id_columns), within=range(n_rows))
    _require((first_rows[: inputs.n_bags] + len(featuriser.gram_weights) <= n_rows).all(), "first_rows")
    keys, entries = featuriser.index[featuriser.index[:, 1] > 0].T
    largest = np.zeros(1 << (64 - int(CROSS_SHIFT)), np.int32)
    np.maximum.at(largest, keys >> CROSS_SHIFT, featuriser.vocabulary[entries])
    largest = np.maximum(largest, max(largest[0], featuriser.vocabulary[0]))  # any feature cross can find an empty cell
    _require((first_rows[inputs.n_bags :] + largest[1 + inputs.n_bags + id_columns] < n_rows).all(), "vocabulary")
    n_dense = len(_check(layer, "dense_columns", "i8", None, within=range(featuriser.n_columns)))
    _check(layer, "dense_values", "f4", n_dense, MAX_BINS + 1)
    n_numbers = len(_check(layer, "number_weights", "f4", None, width))
    _require(n_numbers <= n_dense, "number_weights")
    bias = _check(layer, "bias", "f4", len(first_rows) + bool(n_numbers), width)
    n_dots = len(_check(layer, "dot_pairs", "i8", None, 2, within=range(len(bias))))
    n_head = len(_check(layer, "head_bias", "f4", None))
    _require(n_head == model.target.n_outputs or not (n_head or model.head_weight), "head_bias")
    _check(layer, "head_weights", "f4", n_head, bias.size + n_dots + n_dense)
