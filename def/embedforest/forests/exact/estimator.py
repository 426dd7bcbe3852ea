"""The exact tree as a scikit-learn estimator."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from embedforest.errors import InputError
from embedforest.forests.exact.growth import MAX_ROWS, Limits, grow, presort
from embedforest.trees import Forest, Nodes
from embedforest.trees.nodes import MISSING_RIGHT

_AS_FLOAT32 = {"dtype": np.float32, "ensure_all_finite": "allow-nan"}


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from None


class ExactTree(BaseEstimator):
    """A decision tree that tries every threshold of every column. It is scikit-learn's tree wherever no gains tie.

    With `criterion="gini"` it is a classifier, and with "variance" a regressor. The root has depth 0. Each leaf holds
    at least `min_leaf` rows. With `max_leaves`, the leaf with the largest gain is split first. NaN is a missing value.

    >>> ExactTree(max_depth=1).fit([[0], [1], [2], [3]], ["no", "no", "yes", "yes"]).predict([[2.5]]).tolist()
    ['yes']
    """

    def __init__(
        self,
        *,
        criterion: Literal["gini", "variance"] = "gini",
        max_depth: int | None = None,
        min_leaf: int = 1,
        max_leaves: int | None = None,
    ) -> None:
        self.criterion = criterion
        self.max_depth = max_depth
        self.min_leaf = min_leaf
        self.max_leaves = max_leaves

    def _classifies(self) -> bool:
        return self.criterion == "gini"

    def _limits(self) -> Limits:
        if self.criterion not in ("gini", "variance"):
            raise InputError(f"criterion should be 'gini' or 'variance', but is {self.criterion!r}.")
        limits = []
        for name, least in zip(Limits._fields, (1, 1, 2), strict=True):
            value = getattr(self, name)
            if value is None and name != "min_leaf":
                value = MAX_ROWS
            if not isinstance(value, Integral) or isinstance(value, bool) or value < least:
                raise InputError(f"{name} should be a whole number from {least} up, but is {value!r}.")
            limits.append(min(int(value), MAX_ROWS))
        return Limits(*limits)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Grow the tree. X is read as float32, and rows of weight 0 are left out."""
        limits, classifies = self._limits(), self._classifies()
        with _as_input_error():
            values, labels = validate_data(self, X, y, y_numeric=not classifies, **_AS_FLOAT32)
            weights = _checked_weights(sample_weight, len(labels))
            labels = self._class_numbers(labels) if classifies else labels.astype(np.float64)
        if len(labels) > MAX_ROWS:
            raise InputError(f"X has {len(labels):,} rows, but the limit is {MAX_ROWS:,}. Use forest.engine: random.")
        if not weights.all():
            values, labels, weights = values[weights > 0], labels[weights > 0], weights[weights > 0]
        n_classes = len(self.classes_) if classifies else 0
        nodes, reached = grow(presort(values), labels, weights, n_classes, limits)

        is_leaf = nodes["left"] < 0
        leaf_number = np.cumsum(is_leaf) - 1
        self.n_leaves_, self.depth_ = int(is_leaf.sum()), int(nodes["depth"].max())
        sums = np.zeros((self.n_leaves_, max(n_classes, 1)))
        slots, amounts = (labels, weights) if classifies else (np.zeros_like(reached), weights * labels)
        np.add.at(sums, (leaf_number[reached], slots), amounts)
        self.leaf_values_ = sums / (sums.sum(axis=1) if classifies else nodes["cover"][is_leaf])[:, None]
        fields = {name: nodes[name] for name in ("feature", "threshold", "left", "cover", "gain")} | {
            "right": nodes["left"] + 1,
            "missing": np.where(nodes["missing_left"], 0, MISSING_RIGHT),
            "value": leaf_number,
        }
        first = np.zeros(1, int)
        self._numbering = Forest(Nodes.from_links(fields, first, first, first, self.n_features_in_))
        gains = np.bincount(nodes["feature"][~is_leaf], nodes["gain"][~is_leaf], self.n_features_in_)
        self.feature_importances_ = gains / (gains.sum() or 1.0)
        return self

    def _class_numbers(self, labels: np.ndarray) -> np.ndarray:
        if (kind := type_of_target(labels, input_name="y", raise_unknown=True)) not in ("binary", "multiclass"):
            raise InputError(f"Unknown label type: {kind}. Gini needs classes; use criterion='variance' for numbers.")
        self.classes_, numbers = np.unique(labels, return_inverse=True)
        return numbers

    def apply(self, X: ArrayLike) -> np.ndarray:
        """The leaf that each row reaches, as a row of `leaf_values_`."""
        check_is_fitted(self, "leaf_values_")
        with _as_input_error():
            values = validate_data(self, X, reset=False, **_AS_FLOAT32)
        return self._numbering.predict(values).astype(np.intp)

    @available_if(_classifies)
    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """(rows, classes): each class's share of the training weight in the row's leaf, in the order of `classes_`."""
        leaves = self.apply(X)
        return self.leaf_values_[leaves]

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The likeliest class, or the mean label."""
        leaves = self.apply(X)
        if self._classifies():
            return self.classes_[self.leaf_values_.argmax(axis=1)[leaves]]
        return self.leaf_values_[leaves, 0]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Accuracy, or R²."""
        metric = accuracy_score if self._classifies() else r2_score
        return float(metric(y, self.predict(X), sample_weight=sample_weight))

    def to_forest(self) -> Forest:
        """The tree in the tree format, with an output for each class. It scores float32 rows without scikit-learn."""
        check_is_fitted(self, "leaf_values_")
        nodes, base = self._numbering.nodes, np.zeros(self.leaf_values_.shape[1])
        values = np.where(nodes.left < 0, self.leaf_values_[nodes.value.astype(np.intp)].T, 0)
        trees = [replace(nodes, value=value, output=nodes.output + k, base=base) for k, value in enumerate(values)]
        names = list(getattr(self, "feature_names_in_", ()))
        return Forest(Nodes.combine([(tree, 1.0, 0) for tree in trees], nodes.n_columns, base), names)

    def __sklearn_tags__(self) -> Tags:
        tags: Any = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.allow_nan = True
        if self._classifies():
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags


def _checked_weights(given: ArrayLike | None, n_rows: int) -> np.ndarray:
    if given is None:
        return np.ones(n_rows)
    weights = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (n_rows,):
        raise InputError(f"sample_weight should have shape ({n_rows},), one a row, but has {weights.shape}.")
    if weights.min() < 0 or not weights.any():
        raise InputError("sample_weight should hold no negative weight, and at least one above zero.")
    return weights
