"""Each task's metrics on held-out rows, and the paired bootstrap between two models."""

from typing import Any, NamedTuple

import numpy as np

from embedforest.tasks.target import Target, group_numbers

LOSS_NAMES = {"binary": "log loss", "multiclass": "log loss", "regression": "squared error", "ranking": "1 - NDCG@10"}
NDCG_DEPTH = 10
FALSE_POSITIVE_RATE = 0.01
CALIBRATION_BINS = 10
RESAMPLES, MAX_BLOCKS = 1_000, 2_000


class WeightedLabels(NamedTuple):
    """Encoded labels, with each group's rows next to each other. Without a group column each row is a group."""

    labels: np.ndarray
    weights: np.ndarray
    groups: np.ndarray

    def take(self, which: np.ndarray | slice) -> "WeightedLabels":
        return WeightedLabels(*(column[which] for column in self))


def entropy(rate: Any) -> Any:
    """The log loss of predicting a rate, when it is the true one."""
    return -rate * np.log(rate) - (1 - rate) * np.log1p(-rate)


def ndcg(target: Target, raw: np.ndarray, labelled: WeightedLabels, depth: int) -> np.ndarray:
    """Each group's NDCG with gain 2^grade - 1; 1 for a group with nothing relevant. Tied scores share their gain."""
    group, gains, scores = (
        group_numbers(labelled.groups),
        np.exp2(np.rint(labelled.labels * target.scale + target.centre)) - 1,
        raw[:, 0],
    )
    position = np.arange(len(group)) - np.searchsorted(group, group)
    discounts = (position < depth) / np.log2(position + 2)
    order = np.lexsort((-scores, group))
    tie = group_numbers(group) + group_numbers(scores[order])
    found = (np.bincount(tie, gains[order]) / np.maximum(np.bincount(tie), 1))[tie]
    ideal = np.bincount(group, gains[np.lexsort((-gains, group))] * discounts)
    return np.divide(np.bincount(group, found * discounts), ideal, out=np.ones_like(ideal), where=ideal > 0)


def training_losses(target: Target, raw: np.ndarray, labelled: WeightedLabels) -> tuple[np.ndarray, np.ndarray]:
    """Each group's weighted training loss and its weight. Early stopping and blending minimise this."""
    group = group_numbers(labelled.groups)
    losses = target.row_losses(raw, labelled.labels, labelled.groups) * target.scale**2
    return np.bincount(group, losses * labelled.weights), np.bincount(group, labelled.weights)


def group_losses(target: Target, raw: np.ndarray, labelled: WeightedLabels) -> tuple[np.ndarray, np.ndarray]:
    """The same for the reported loss, which is that of the served predictions. For ranking it is 1 - NDCG."""
    if target.task != "ranking":
        return training_losses(target, target.bounded(raw), labelled)
    group = group_numbers(labelled.groups)
    weights = np.bincount(group, labelled.weights) / np.bincount(group)
    return (1 - ndcg(target, raw, labelled, NDCG_DEPTH)) * weights, weights


def loss(target: Target, raw: np.ndarray, labelled: WeightedLabels) -> float:
    losses, weights = group_losses(target, raw, labelled)
    return float(losses.sum() / max(weights.sum(), 1e-300))


def block_sums(losses: np.ndarray) -> np.ndarray:
    """`group_losses` partitioned into at most `MAX_BLOCKS` sums, which is all that `relative_loss` needs of them."""
    return np.bincount(np.arange(len(losses)) % MAX_BLOCKS, losses)


def relative_loss(losses: np.ndarray, baseline: np.ndarray) -> tuple[float, list[float]]:
    """Equation 7 from two models' `group_losses`, and its 95% interval when the same groups are resampled for both."""
    sums = np.stack([block_sums(losses), block_sums(baseline)]) + 1e-12
    draws = sums[:, np.random.default_rng(0).integers(sums.shape[1], size=(RESAMPLES, sums.shape[1]))].sum(axis=2)
    interval = np.quantile(100 * (draws[0] / draws[1]), [0.025, 0.975])
    return float(100 * (sums[0].sum() / sums[1].sum())), interval.tolist()


def task_metrics(target: Target, raw: np.ndarray, labelled: WeightedLabels) -> dict[str, float]:
    """The task's usual metrics. Those that the rows leave undefined, such as AUC with one class, are left out."""
    from sklearn import metrics  # it takes a second to import, and no worker needs it

    predictions, weights = target.predictions(raw), labelled.weights.astype(np.float64)
    if not weights.any():
        return {}
    if target.task == "binary":
        return _binary_metrics(predictions, labelled.labels, weights, loss(target, raw, labelled))
    if target.task == "multiclass":
        classes, chosen = labelled.labels.astype(int), predictions.argmax(axis=1)
        f1 = metrics.f1_score(classes, chosen, average="macro", sample_weight=weights, zero_division=0)
        return {"accuracy": float(np.average(classes == chosen, weights=weights)), "macro_f1": float(f1)}
    if target.task == "ranking":
        group_weights = group_losses(target, raw, labelled)[1]
        depths = (1, 5, NDCG_DEPTH)
        return {
            f"ndcg_at_{k}": float(np.average(ndcg(target, raw, labelled, k), weights=group_weights)) for k in depths
        }
    raw = target.bounded(raw)
    errors = (raw[:, 0] - labelled.labels) * target.scale
    found = {"rmse": loss(target, raw, labelled) ** 0.5, "mae": float(np.average(np.abs(errors), weights=weights))}
    if len(raw) > 1:
        found["r2"] = float(metrics.r2_score(labelled.labels, raw[:, 0], sample_weight=weights))
    return found


def _binary_metrics(predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray, loss: float) -> dict[str, float]:
    from sklearn import metrics

    rate = float(np.average(labels, weights=weights))
    order = np.argsort(predicted, kind="stable")
    bins = np.empty(len(order), np.intp)
    bins[order] = CALIBRATION_BINS * (np.cumsum(weights[order]) - weights[order]) / weights.sum()
    found = {
        "label_rate": rate,
        "mean_prediction": float(np.average(predicted, weights=weights)),
        "calibration_error": float(np.abs(np.bincount(bins, (predicted - labels) * weights)).sum() / weights.sum()),
    }
    if not 0 < rate < 1:
        return found
    # A row of clicks among impressions counts as one positive and one negative row.
    outcome, scores = np.repeat([1, 0], len(labels)), np.tile(predicted, 2)
    mass = np.concatenate([labels * weights, (1 - labels) * weights])
    outcome, scores, mass = outcome[mass > 0], scores[mass > 0], mass[mass > 0]
    false_rate, recall, _ = metrics.roc_curve(outcome, scores, sample_weight=mass, drop_intermediate=False)
    return found | {
        "auc": float(metrics.auc(false_rate, recall)),
        "average_precision": float(metrics.average_precision_score(outcome, scores, sample_weight=mass)),
        "recall_at_1pct_fpr": float(recall[false_rate <= FALSE_POSITIVE_RATE].max()),
        "normalised_entropy": loss / float(entropy(rate)),
    }
