"""Which of LightGBM's and XGBoost's own parameters a pipeline may set: those that do here what their library says."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from embedforest.errors import InputError

_MONOTONE = ("monotone_constraints", "monotone_constraints_method", "monotone_penalty")
_NUMBERING_COLUMNS = (
    *("interaction_constraints", "feature_contri", "feature_weights", "max_bin_by_feature", "categorical_feature"),
    *("cegb_penalty_feature_lazy", "cegb_penalty_feature_coupled", "forcedsplits_filename", "forcedbins_filename"),
    *("label_column", "weight_column", "group_column", "ignore_column"),
)
# Each with the value at which it does nothing.
_REWEIGHTING = {"scale_pos_weight": 1, "is_unbalance": False, "pos_bagging_fraction": 1, "neg_bagging_fraction": 1}


def by_main_name(engine: str, params: Mapping[str, Any], main_names: Mapping[str, str]) -> dict[str, Any]:
    """Both libraries let one spelling of a parameter beat another without a warning."""
    for name, times in Counter(main_names.get(name, name) for name in params).items():
        if times > 1:
            raise InputError(f"forest.{engine} sets {name} under {times} of its names. Keep one.")
    return {main_names.get(name, name): value for name, value in params.items()}


def refuse_harmful(engine: str, params: Mapping[str, Any], managed: Collection[str]) -> None:
    for name, value in params.items():
        sets = f"forest.{engine} sets {name}"
        if name in _MONOTONE:
            raise InputError(
                f"{sets}, which can't make the model monotone: the trees read derived columns, and their score is "
                "added to others. Remove it, and name the columns under features.monotone."
            )
        if name in _NUMBERING_COLUMNS:
            raise InputError(
                f"{sets}, which goes by column number, but the trees read columns that embedforest derives from "
                "yours. Remove it, and choose columns under features."
            )
        if value != _REWEIGHTING.get(name, value):
            raise InputError(
                f"{sets}, which would skew the predicted probabilities. Remove it. To train on fewer negatives set "
                "data.negative_rate, which corrects for them; to weigh rows, set data.weight."
            )
        if name in managed:
            raise InputError(
                f"{sets}, which embedforest manages. Remove it; the number of rounds is forest.rounds and early "
                "stopping is forest.patience."
            )


def refuse_ignored(engine: str, params: Mapping[str, Any], effective: Collection[str]) -> None:
    if ignored := sorted(set(params) - {*effective, *_REWEIGHTING}):
        raise InputError(
            f"forest.{engine} sets {', '.join(ignored)}, which would have no effect with these settings. Remove it."
        )
