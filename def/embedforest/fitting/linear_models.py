"""Fitting a linear model for each out-of-fold table, over any terms that can be made from rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from embedforest.datasets.parts import Part, first_parts, total_rows
from embedforest.datasets.shards import Shard, read_shard
from embedforest.features import linear
from embedforest.features.folds import Folds
from embedforest.features.rows import Inputs, Rows
from embedforest.runtime.progress import Progress
from embedforest.tasks.target import Target


@dataclass(frozen=True)
class TrainingRows:
    inputs: Inputs
    folds: Folds
    target: Target
    parts: list[Part]
    sample: Shard  # the first rows, on which choices are made
    progress: Progress

    def blocks(self, step: str, limit: int, passes: int = 1) -> Iterator[Shard]:
        """At most about `limit` rows in all."""
        parts, done = first_parts(self.parts * passes, limit), 0
        for part in parts:
            for block in read_shard(self.inputs, self.folds, part).blocks():
                yield block
                done += block.rows.size
                self.progress(step, done, total_rows(parts))

    def table_weights(self, block: Shard) -> np.ndarray:
        """(rows, out-of-fold tables): each row's weight where the table may read it, and 0 elsewhere."""
        return self.folds.visible().T.copy()[block.folds] * block.labelled.weights[:, None]


def choose_prior_stds(
    target: Target, sample: Shard, terms_of: Callable[[Rows], linear.Terms], base: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """The last folds of the sample, which are the newest when folds are times, judge the priors."""
    held = sample.folds >= np.quantile(sample.folds, 0.75)
    if not sample.labelled.weights[held].any() or not sample.labelled.weights[~held].any():
        return start
    sample, first = sample.take(np.argsort(held, kind="stable")), int((~held).sum())
    labels, weights, groups = sample.labelled

    def held_out_loss(scores: np.ndarray) -> float:
        return float(target.row_losses(scores[first:], labels[first:], groups[first:]) @ weights[first:])

    learning = weights * (np.arange(len(labels)) < first)
    return linear.search_prior_stds(terms_of(sample.rows), labels, learning, target.link, base, held_out_loss, start)
