"""Everything the kernels assume about a model's arrays."""

import math

import numpy as np

from embedforest.features.counting import CROSS_SHIFT
from embedforest.features.cross_codes import FADINGS, FINE_BINS
from embedforest.features.derived.base import is_index
from embedforest.features.deviations import CATEGORY, FIRST_ROW
from embedforest.features.featuriser import Featuriser
from embedforest.features.kinds import KINDS
from embedforest.features.linear import START_PRIOR_STDS
from embedforest.features.quantising import MAX_BINS
from embedforest.features.vectors import LANES
from embedforest.model.array_checks import check_array, require
from embedforest.model.derived_checks import check_derived
from embedforest.model.model import Model
from embedforest.tables.ids import ID_TYPES
from embedforest.tables.times import TICKS_A_SECOND


def check_model(model: Model) -> None:
    _check_settings(model)
    check_derived(model.featuriser, model.target.n_outputs)
    _check_featuriser(model)
    if model.embedding is not None:
        _check_embedding(model)
    check_array(model, "embedding_scale", "f4", 2, model.embedding.n_columns if model.embedding else 0)
    for name, array in model.averages.items():  # no kernel reads them
        require(np.isfinite(array).all(), f"averages.{name}")
    require(None in model.forests, "terms")
    for term in model.terms:
        term.check(model)


def _check_settings(model: Model) -> None:
    target, inputs = model.target, model.featuriser.inputs
    kinds = [inputs.text, inputs.lists, inputs.category, inputs.numeric, inputs.timestamp]
    for names in (target.classes, *kinds, inputs.caseless, inputs.precise, *inputs.headers):
        require(isinstance(names, list) and all(isinstance(name, str) for name in names), "a list of names")
    require(set(inputs.added) <= {kind.name for kind in KINDS}, "a kind of column")
    require(isinstance(inputs.time_format, str | None), "time_format")
    require(set(inputs.precise) <= set(inputs.numeric) and isinstance(inputs.sorts_lists, bool), "inputs")
    require(set(inputs.id_types.values()) <= set(ID_TYPES), "id_types")
    require(set(inputs.epoch_units.values()) <= set(TICKS_A_SECOND), "epoch_units")
    require(all(map(math.isfinite, (target.centre, target.scale, target.lowest or 0, target.highest or 0))), "target")


def _check_featuriser(model: Model) -> None:
    featuriser, inputs, n_outputs = model.featuriser, model.featuriser.inputs, model.target.n_outputs
    n_numbers = len(inputs.number_names)
    require(len(check_array(featuriser, "gram_weights", "f4", None)), "gram_weights")
    check_array(featuriser, "pairs", "i8", None, 2, within=range(len(inputs.text)))
    check_array(featuriser, "with_overlap", "?")
    n_binned = len(check_array(featuriser, "cross_edges", "f4", None, FINE_BINS - 1))
    require(n_binned in (0, n_numbers), "cross_edges")
    codes = range(min(FADINGS), len(inputs.fields) + n_numbers + 2 * n_binned)
    crosses = check_array(featuriser, "crosses", "i8", None, 3, within=codes)
    require(len(inputs.fields) <= len(crosses) < 1 << (64 - int(CROSS_SHIFT)), "crosses")
    n_entries = len(check_array(featuriser, "vocabulary", "i4", None, within=range(1 << 31)))
    index = check_array(featuriser, "index", "u8", None, 2)
    require(is_index(index, n_entries), "index")
    one_hots = check_array(featuriser, "one_hots", "i8", None, 2)
    require(np.isin(one_hots[:, 0], range(len(inputs.category))).all(), "one_hots")
    _check_deviations(featuriser)
    check_array(featuriser, "unbinned_numbers", "i8", None, within=range(n_numbers))
    require(n_outputs > 1 or check_array(featuriser, "counts", "f4", None, None, None).shape[2] <= 3, "counts")
    check_array(featuriser, "counts", "f4", n_entries, 1, None)
    check_array(featuriser, "term_kinds", "?", len(START_PRIOR_STDS))
    require(len(check_array(featuriser, "linear_weights", "f4", None, 1, n_outputs)).bit_count() == 1, "linear_weights")
    check_array(featuriser, "linear_base", "f4", 1, n_outputs)
    check_array(featuriser, "label_free_edges", "f4", featuriser.n_label_free, MAX_BINS)
    check_array(featuriser, "label_edges", "f4", featuriser.n_columns - featuriser.n_label_free, MAX_BINS)


def _largest_ranks(featuriser: Featuriser) -> np.ndarray:
    """The largest rank that each category's IDs can be given."""
    keys, entries = featuriser.index[featuriser.index[:, 1] > 0].T
    largest = np.zeros(1 << (64 - int(CROSS_SHIFT)), np.int32)
    np.maximum.at(largest, keys >> CROSS_SHIFT, featuriser.vocabulary[entries])
    largest = np.maximum(largest, max(largest[0], featuriser.vocabulary[0]))  # any feature cross can find an empty cell
    return largest[1 + featuriser.inputs.n_bags :]


def _check_deviations(featuriser: Featuriser) -> None:
    inputs, n_rows = featuriser.inputs, len(check_array(featuriser, "usual_values", "f4", None, 2))
    sources = check_array(featuriser, "deviation_sources", "i8", None, 4)
    if len(sources):
        n_numbers = len(inputs.number_names)
        ends = [len(inputs.category), n_numbers, n_numbers, n_rows]
        require(((sources >= [0, 0, -1, 0]) & (sources < ends)).all(), "deviation_sources")
        last_rows = sources[:, FIRST_ROW] + _largest_ranks(featuriser)[sources[:, CATEGORY]]
        require((last_rows < n_rows).all(), "usual_values")


def _check_embedding(model: Model) -> None:
    layer, featuriser, inputs = model.embedding, model.featuriser, model.featuriser.inputs
    assert layer is not None
    n_rows, width = check_array(layer, "table", "f4", None, None).shape
    require(width and width % LANES == 0, "table")
    id_columns = check_array(layer, "id_columns", "i8", None, within=range(len(inputs.category)))
    first_rows = check_array(layer, "first_rows", "i8", inputs.n_bags + len(id_columns), within=range(n_rows))
    require((first_rows[: inputs.n_bags] + len(featuriser.gram_weights) <= n_rows).all(), "first_rows")
    n_dense = len(check_array(layer, "dense_columns", "i8", None, within=range(featuriser.n_columns)))
    check_array(layer, "dense_values", "f4", n_dense, MAX_BINS + 1)
    n_numbers = len(check_array(layer, "number_weights", "f4", None, width))
    require(n_numbers <= n_dense, "number_weights")
    bias = check_array(layer, "bias", "f4", len(first_rows) + bool(n_numbers), width)
    n_dots = len(check_array(layer, "dot_pairs", "i8", None, 2, within=range(len(bias))))
    n_head = len(check_array(layer, "head_bias", "f4", None))
    require(n_head in (0, model.target.n_outputs), "head_bias")
    check_array(layer, "head_weights", "f4", n_head, bias.size + n_dots + n_dense)
