"""Read an XGBoost model into the tree format, through its JSON form."""

import json
from itertools import chain
from typing import Any

import numpy as np

from embedforest.errors import InputError
from embedforest.trees.nodes import MISSING_RIGHT, Nodes

# How each objective stores its base score.
_AS_PROBABILITY = {"binary:logistic", "reg:logistic"}
_AS_EXPONENTIAL = {"count:poisson", "reg:gamma", "reg:tweedie", "survival:aft", "survival:cox"}
_AS_RAW_SCORE = {
    *("binary:hinge", "binary:logitraw", "multi:softmax", "multi:softprob", "rank:map", "rank:ndcg", "rank:pairwise"),
    *("reg:absoluteerror", "reg:pseudohubererror", "reg:quantileerror", "reg:squarederror", "reg:squaredlogerror"),
}


def read_xgboost(model: Any) -> Nodes:
    learner = json.loads(_booster(model).save_raw("json"))["learner"]
    base = _base_score(learner)
    trees, output, weight = _scalar_trees(learner)

    def numbers(key: str, dtype: type) -> np.ndarray:
        """One field of every tree, end to end."""
        return np.fromiter(chain.from_iterable(tree[key] for tree in trees), dtype)

    if numbers("split_type", np.int64).any():
        raise InputError("The XGBoost model has categorical splits. Encode the categories as numbers and train again.")
    sizes = np.array([len(tree["left_children"]) for tree in trees], np.int64)
    roots = np.cumsum(sizes) - sizes
    root, left = np.repeat(roots, sizes), numbers("left_children", np.int64)
    condition = numbers("split_conditions", np.float32)  # a split's threshold or a leaf's value
    # No threshold sends even minus infinity right, so such a split sends everything left, and its children swap.
    swapped, right = condition == -np.inf, numbers("right_children", np.int64)
    fields = {
        "feature": numbers("split_indices", np.int64),
        "threshold": np.where(swapped, np.inf, _last_below(condition)),
        "missing": np.where(numbers("default_left", np.int64) != swapped, 0, MISSING_RIGHT),
        "left": np.where(left < 0, -1, root + np.where(swapped, right, left)),
        "right": root + np.where(swapped, left, right),
        "cover": numbers("sum_hessian", np.float32),
        "gain": numbers("loss_changes", np.float32),
        "value": np.where(left < 0, condition, 0) * np.repeat(weight, sizes),
    }
    return Nodes.from_links(fields, roots, output, base, int(learner["learner_model_param"]["num_feature"]))


def xgboost_names(model: Any) -> list[str]:
    """The columns' names, if it was trained with any."""
    return list(_booster(model).feature_names or ())


def _booster(model: Any) -> Any:
    if hasattr(model, "get_booster") and model.__sklearn_is_fitted__():
        if model.missing is not None and not np.isnan(model.missing):
            raise InputError(
                f"The XGBoost estimator has missing={model.missing}, but a forest reads only NaN as missing. "
                "Import its get_booster() and give NaN in place of that value."
            )
        return model.get_booster()
    if not hasattr(model, "save_raw"):
        raise InputError(f"Expected an XGBoost Booster or fitted estimator, but got {type(model).__name__}.")
    return model


def _base_score(learner: dict[str, Any]) -> np.ndarray:
    settings, objective = learner["learner_model_param"], learner["objective"]["name"]
    n_outputs = max(int(settings["num_class"]), int(settings["num_target"]), 1)
    stored = np.full(n_outputs, np.array(json.loads(settings["base_score"]), np.float32))
    if objective in _AS_PROBABILITY:
        # In float32 and clipped, as XGBoost does it: near 1, float64 gives a visibly different score.
        return -np.log(1 / np.clip(stored, 1e-6, 1 - 1e-6) - 1)
    if objective in _AS_EXPONENTIAL:
        return np.log(stored)
    if objective in _AS_RAW_SCORE:
        return stored
    raise InputError(f"The XGBoost objective {objective} is not supported: how it stores its base score is unknown.")


def _scalar_trees(learner: dict[str, Any]) -> tuple[list[dict[str, Any]], np.ndarray, np.ndarray]:
    """The trees up to the best iteration, with each one's output and weight. Vector leaves give a tree an output."""
    booster = learner["gradient_booster"]
    if booster["name"] not in ("gbtree", "dart"):
        raise InputError(f"The XGBoost model is {booster['name']}, which has no trees. Train it with booster='gbtree'.")
    model = booster.get("gbtree", booster)["model"]
    n_trees = len(model["trees"])
    weights = booster.get("weight_drop") or model.get("weight_drop") or [1.0] * n_trees
    if "best_iteration" in learner["attributes"]:
        n_trees = model["iteration_indptr"][: int(learner["attributes"]["best_iteration"]) + 2][-1]

    trees: list[dict[str, Any]] = []
    output: list[int] = []
    weight: list[float] = []
    for index, tree in enumerate(model["trees"][:n_trees]):
        scalar = _one_tree_an_output(tree)
        trees += scalar
        output += range(model["tree_info"][index], model["tree_info"][index] + len(scalar))
        weight += [weights[index]] * len(scalar)
    return trees, np.array(output), np.array(weight, np.float32).astype(np.float64)


def _one_tree_an_output(tree: dict[str, Any]) -> list[dict[str, Any]]:
    width = int(tree["tree_param"]["size_leaf_vector"])
    if width <= 1:
        return [tree]
    if "leaf_weights" not in tree:
        raise InputError("The XGBoost model has vector leaves (multi_output_tree), which need XGBoost 3.2 or later.")
    is_leaf = np.array(tree["left_children"]) < 0
    conditions = np.repeat(np.array(tree["split_conditions"])[:, None], width, axis=1)
    # A leaf's right link is its row among the leaf vectors.
    conditions[is_leaf] = np.reshape(tree["leaf_weights"], (-1, width))[np.array(tree["right_children"])[is_leaf]]
    return [tree | {"split_conditions": column} for column in conditions.T]


def _last_below(condition: np.ndarray) -> np.ndarray:
    """The largest float64 that XGBoost sends left: it rounds a value to float32, then asks if that is below."""
    with np.errstate(over="ignore"):
        below = np.nextafter(condition, np.float32(-np.inf))
        # Rounding treats infinity as the next float32 after the largest.
        middle = np.clip([below, condition], -(2.0**128), 2.0**128, dtype=np.float64).mean(axis=0)
        return np.where(middle.astype(np.float32) < condition, middle, np.nextafter(middle, -np.inf))
