"""Fitting the derivers that a pipeline asks for, and weighing their scores against the linear score."""

from dataclasses import replace
from operator import attrgetter

import numpy as np
from scipy.optimize import minimize

from embedforest.datasets.parts import first_parts, total_rows
from embedforest.features.derived.base import Deriver
from embedforest.features.derived.derived import Derived, joined
from embedforest.features.featuriser import Featuriser
from embedforest.fitting.encoder import Encoder
from embedforest.fitting.linear_models import TrainingRows
from embedforest.fitting.projection import fit_projection
from embedforest.fitting.sequences import fit_sequences
from embedforest.fitting.words import fit_words

WEIGHED_VALUES = 1 << 21  # rows x outputs
MAX_WEIGHT = 2.0


def fit_derived(
    training: TrainingRows, base: np.ndarray, pretrained: str | None = None
) -> tuple[Derived | None, dict[str, int]]:
    """Also returns the rows that each deriver was fitted on. The scores have no weight yet."""
    inputs, fitted = training.inputs, list[tuple[Deriver, int]]()
    if inputs.vector_kind.columns:
        fitted.append(fit_projection(training, [*inputs.vector_kind.lengths.values()], attrgetter("vectors"), base))
    if inputs.sequence_kind.columns:
        fitted.append(fit_sequences(training, base))
    if pretrained:
        fitted.append(fit_words(training, Encoder(pretrained), base))
    if not fitted:
        return None, {}
    derivers = tuple(deriver for deriver, _ in fitted)
    n_scores = len(joined(each.plan(inputs) for each in derivers).scores)
    derived = Derived(inputs, derivers, np.zeros(n_scores, np.float32), np.zeros(base.shape[1], np.float32))
    return derived, {deriver.name: total_rows(first_parts(training.parts, limit)) for deriver, limit in fitted}


def with_weighed_scores(training: TrainingRows, featuriser: Featuriser, derived: Derived) -> Featuriser:
    """Weights for the sparse terms' sum and each derived score, and a bias, that together fit the sample best.

    Each score was fitted alone, so their plain sum would count twice what they have in common.
    """
    target = training.target
    sample = training.sample.take(slice(WEIGHED_VALUES // target.n_outputs))
    base, (labels, weights, groups) = featuriser.linear_base[sample.folds], sample.labelled
    sparse = np.concatenate([featuriser.encode(each.rows, each.folds).linear for each in sample.blocks()]) - base
    own = np.concatenate([derived.scores(each.rows, each.folds) for each in sample.blocks()])
    scores = np.stack([np.ones_like(sparse), sparse, *own.transpose(1, 0, 2)], dtype=np.float64)
    weights = weights / max(weights.sum(), 1e-30)

    def loss(mix: np.ndarray) -> float:
        return float(target.row_losses(base + np.tensordot(mix, scores, 1), labels, groups) @ weights)

    start = np.array([0, *[0.5] * (len(scores) - 1)])
    bounds = [(None, None) if target.has_level else (0, 0), *[(0, MAX_WEIGHT)] * (len(scores) - 1)]
    # Rounded, they tell nothing of one row's label.
    bias, sparse_weight, *score_weights = minimize(loss, start, bounds=bounds, tol=1e-7).x.round(2).tolist()
    derived = replace(
        derived, score_weights=np.array(score_weights, np.float32), score_bias=np.full_like(derived.score_bias, bias)
    )
    return replace(featuriser, linear_weights=featuriser.linear_weights * sparse_weight, derived=derived)
