"""Fitting the derivers that a pipeline asks for, and weighing their scores against the linear score."""

from dataclasses import replace
from operator import attrgetter

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from embedforest.datasets.parts import first_parts, total_rows
from embedforest.features import linear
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
MIN_GAIN = 10.0  # chi-squared: a score that adds less to the others is not served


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
    weights, is_number = weights / (weights.mean() or 1), target.link == linear.IDENTITY

    def loss(mix: np.ndarray) -> float:
        raw = base + np.tensordot(mix, scores, 1)
        return target.row_losses(raw, labels, groups) @ weights / len(weights)

    def best_mix(used: np.ndarray) -> OptimizeResult:
        bounds = [(None, None) if target.has_level else (0, 0), *((0, MAX_WEIGHT * each) for each in [True, *used])]
        return minimize(loss, np.array([0, 0.5, *0.5 * used]), bounds=bounds, tol=1e-8)

    used = np.ones(len(scores) - 2, bool)
    best = best_mix(used)
    least_gain = MIN_GAIN * (best.fun if is_number else 0.5) / len(weights)
    for number in reversed(range(len(used))):  # pairs come last, and take longest to serve
        fewer = used & (np.arange(len(used)) != number)
        if (without := best_mix(fewer)).fun - best.fun < least_gain:
            used, best = fewer, without
    bias, sparse_weight, *score_weights = best.x.round(2).tolist()  # rounded, they tell nothing of one row's label
    derived = derived.weighted(np.array(score_weights), bias)
    return replace(featuriser, linear_weights=featuriser.linear_weights * sparse_weight, derived=derived)
