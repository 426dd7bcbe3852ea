"""What the derivers' kernels assume about a saved model's arrays."""

import numpy as np

from embedforest.features.featuriser import Featuriser
from embedforest.model.array_checks import check_array, require
from embedforest.tables.limits import MAX_VECTOR_LENGTH


def check_derived(featuriser: Featuriser, n_outputs: int) -> None:
    inputs, derived = featuriser.inputs, featuriser.derived
    require(
        all(type(each) is int and 0 < each <= MAX_VECTOR_LENGTH for each in inputs.vector_kind.lengths.values()),
        "vector",
    )
    if derived is None:
        return
    require(derived.derivers, "derived")
    for deriver in derived.derivers:
        for name, (dtype, *shape) in deriver.shapes(inputs, n_outputs).items():
            require(np.isfinite(check_array(deriver, name, dtype, *shape)).all(), name)
        require(deriver.is_safe(inputs), deriver.name)
    check_array(derived, "score_weights", "f4", len(derived.plan.scores))
    check_array(derived, "score_bias", "f4", n_outputs)
