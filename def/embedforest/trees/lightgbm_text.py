"""Read a LightGBM model into the tree format, through its text form."""

import re
from typing import Any

import numpy as np

from embedforest.errors import InputError
from embedforest.trees.nodes import MISSING_RIGHT, ZERO, ZERO_IS_MISSING, Nodes

# LightGBM's `decision_type`: two flags, then the missing type.
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_MISSING_NONE, _MISSING_ZERO = 0, 1


def read_lightgbm(model: Any) -> Nodes:
    booster = getattr(model, "booster_", model)
    if not hasattr(booster, "model_to_string"):
        raise InputError(f"Expected a LightGBM Booster or fitted estimator, but got {type(model).__name__}.")
    text = booster.model_to_string().partition("\nend of trees")[0]  # it stops at the best iteration

    def numbers(key: str, dtype: type) -> np.ndarray:
        """One field of every tree, end to end."""
        return np.fromstring(" ".join(re.findall(f"\n{key}=(.+)", text)), dtype, sep=" ")

    decision = numbers("decision_type", np.int64)
    if np.any(decision & _CATEGORICAL):
        raise InputError("The LightGBM model has categorical splits. Encode the categories as numbers and train again.")
    if "\nis_linear=1" in text:
        raise InputError("The LightGBM model has linear trees. Train it with linear_tree=False.")

    # All the splits come first here, then all the leaves.
    n_leaves = numbers("num_leaves", np.int64)
    n_splits = n_leaves - 1
    first_split = np.cumsum(n_splits) - n_splits
    first_leaf = np.cumsum(n_leaves) - n_leaves + len(decision)
    tree = np.repeat(np.arange(len(n_leaves)), n_splits)

    def children(key: str) -> np.ndarray:
        child = numbers(key, np.int64)
        return np.where(child >= 0, first_split[tree] + child, first_leaf[tree] + ~child)

    threshold = numbers("threshold", np.float64)
    of_splits = {
        "feature": numbers("split_feature", np.int64),
        "threshold": _clear_of_zero(threshold),
        "missing": _missing_rule(decision, threshold),
        "left": children("left_child"),
        "right": children("right_child"),
        "gain": numbers("split_gain", np.float64),
    }
    fields = {name: np.concatenate([array, np.full(n_leaves.sum(), -1)]) for name, array in of_splits.items()}
    fields["value"] = np.concatenate([np.zeros(len(decision)), numbers("leaf_value", np.float64)])
    fields["cover"] = np.concatenate([numbers("internal_count", np.int64), numbers("leaf_count", np.int64)])
    n_outputs = booster.num_model_per_iteration()
    return Nodes.from_links(
        fields,
        roots=np.where(n_splits > 0, first_split, first_leaf),
        output=np.arange(len(n_leaves)) % n_outputs,
        base=np.zeros(n_outputs),  # LightGBM keeps it in the first trees' leaves
        n_columns=booster.num_feature(),
    )


def lightgbm_names(model: Any) -> list[str]:
    """The columns' names, in which LightGBM has put _ for each space; none if it made them up."""
    names = getattr(model, "booster_", model).feature_name()
    return [] if names == [f"Column_{number}" for number in range(len(names))] else names


def _clear_of_zero(threshold: np.ndarray) -> np.ndarray:
    """LightGBM reads every value within ZERO of 0 as 0, so a threshold in that band acts as one at its edge."""
    edge = np.where(threshold < 0, np.nextafter(-ZERO, -1), ZERO)
    return np.where(np.abs(threshold) <= ZERO, edge, threshold)


def _missing_rule(decision: np.ndarray, threshold: np.ndarray) -> np.ndarray:
    kind = decision >> 2 & 3
    # A column that had no missing values in training reads NaN as 0.
    goes_right = np.where(kind == _MISSING_NONE, threshold < 0, decision & _DEFAULT_LEFT == 0)
    return goes_right * MISSING_RIGHT + (kind == _MISSING_ZERO) * ZERO_IS_MISSING
