"""Stage 2: fit the featuriser on the training rows.

Choices (feature crosses, priors, bin edges) are made on a sample, the first rows. Counts come from every shard.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from embedforest import spec, storage
from embedforest.datasets.key_counts import Counter, count_keys, counter_of
from embedforest.datasets.parts import BLOCK_ROWS, Part, first_parts, parts_of, total_rows
from embedforest.datasets.shards import SAMPLE_ROWS, Shard, read_sample, read_shard, shard_of
from embedforest.datasets.stage_outputs import (
    FittedFeatures,
    Prepared,
)
from embedforest.features import counting, linear, overlap
from embedforest.features.crosses import select_crosses
from embedforest.features.featuriser import Featuriser
from embedforest.features.folds import Folds, folds_like_validation, is_among, time_buckets
from embedforest.features.quantising import MAX_BINS, quantile_edges, quantise
from embedforest.features.rows import Inputs
from embedforest.features.text import tokenise
from embedforest.runtime.progress import Progress, say
from embedforest.runtime.run import Run
from embedforest.runtime.stage import RowCount, Stage, Workspace

SEARCH_ROWS = 60_000
MAX_LINEAR_ROWS = 20_000_000  # the linear score is one process's pass, so it reads at most so many rows in all


def _choose_folds(data: spec.Data, inputs: Inputs, train: pa.Table, valid: pa.Table) -> Folds:
    if data.time is not None:
        return time_buckets(train["time"].to_numpy(), data.label_delay.total_seconds())
    known, new = (shard_of(inputs, Folds(), table) for table in (train, valid))
    if data.group is not None and is_among(new.labelled.groups, known.labelled.groups).mean() < 0.5:
        return Folds(by_group=True)
    return Folds(field=folds_like_validation(known.value_hashes, new.value_hashes))


def _label_free(settings: spec.Features, inputs: Inputs, n_outputs: int, sample: Shard) -> Featuriser:
    """A featuriser with its text statistics, and every other table empty.

    Numbers alone get no linear score: trees model them better than its bins do.
    """
    tokens = tokenise(sample.rows.data, sample.rows.spans, len(inputs.text), inputs.n_bags, settings.grams, True)
    no_edges = np.empty((0, MAX_BINS), np.float32)
    return Featuriser(
        inputs,
        gram_weights=overlap.gram_weights(tokens, len(inputs.text), settings.grams),
        pairs=overlap.text_pairs(tokens, len(inputs.text)),
        with_overlap=np.array(settings.overlap),
        crosses=counting.crosses_of((field,) for field in range(len(inputs.fields))),
        index=counting.build_index(np.empty(0, np.uint64)),
        vocabulary=np.zeros(1, np.int32),
        one_hots=np.empty((0, 2), np.int64),
        label_free_edges=no_edges,
        counts=np.empty((1, 1, 0), np.float32),
        term_kinds=np.full(len(linear.START_PRIOR_STDS), settings.linear_score and bool(inputs.fields)),
        linear_weights=np.zeros((1, 1, n_outputs), np.float32),
        linear_base=np.zeros((1, n_outputs), np.float32),
        label_edges=no_edges,
    )


def _label_free_values(featuriser: Featuriser, sample: Shard) -> np.ndarray:
    return np.concatenate([featuriser.parts(block.rows).values for block in sample.blocks()])


def _choose_crosses(settings: spec.Features, counter: Counter, featuriser: Featuriser, sample: Shard) -> np.ndarray:
    if not settings.counting or not settings.combinations:
        return featuriser.crosses
    values = _label_free_values(featuriser, sample)
    bin_indices = np.empty(values.shape, np.uint8)
    quantise(values, quantile_edges(values), bin_indices, 0)
    crosses = select_crosses(
        partial(counter.sample_features, sample),
        bin_indices,
        counter.target.outcomes(sample.labelled.labels)[:, counter.rate_columns[0]],
        sample.labelled.weights,
        n_fields=len(featuriser.inputs.fields),
        numbers=sample.rows.numbers,
        limit=settings.combinations,
    )
    return counting.crosses_of(crosses)


def _choose_prior_stds(counter: Counter, featuriser: Featuriser, sample: Shard, base: np.ndarray) -> np.ndarray:
    """The last folds of the sample, which are the newest when folds are times, judge the priors."""
    held = sample.folds >= np.quantile(sample.folds, 0.75)
    if not sample.labelled.weights[held].any() or not sample.labelled.weights[~held].any():
        return linear.START_PRIOR_STDS
    sample, first = sample.take(np.argsort(held, kind="stable")), int((~held).sum())
    labels, weights, groups = sample.labelled

    def held_out_loss(scores: np.ndarray) -> float:
        return float(counter.target.row_losses(scores[first:], labels[first:], groups[first:]) @ weights[first:])

    terms = featuriser.terms(sample.rows)
    learning = weights * (np.arange(len(labels)) < first)
    return linear.search_prior_stds(terms, labels, learning, counter.target.link, base, held_out_loss)


def _fit_linear(
    counter: Counter, featuriser: Featuriser, sample: Shard, parts: list[Part], base: np.ndarray, progress: Progress
) -> Featuriser:
    prior_stds = _choose_prior_stds(counter, featuriser, sample.take(slice(SEARCH_ROWS)), base[-1])
    featuriser = replace(featuriser, term_kinds=prior_stds > 0)
    parts = first_parts(parts * linear.PASSES, MAX_LINEAR_ROWS)
    first = sample.rows.take(slice(BLOCK_ROWS))
    n_terms = len(featuriser.terms(first).hashes) * total_rows(parts) // first.size
    models = linear.LinearModels(counter.target.link, base, np.tile(prior_stds, (len(base), 1)), n_terms // 2)
    visible, done = counter.folds.visible().T.copy(), 0
    for part in parts:
        for block in read_shard(counter.inputs, counter.folds, part).blocks():
            labels, weights, _ = block.labelled
            models.learn(featuriser.terms(block.rows), labels, visible[block.folds] * weights[:, None])
            done += len(labels)
            progress("linear score", done, total_rows(parts))
    return replace(featuriser, linear_weights=models.weights)


@dataclass(frozen=True)
class FitFeatures(Stage[FittedFeatures]):
    settings: spec.Features
    data: spec.Data
    prepared: Prepared
    crosses: list[list[int]] | None  # the feature crosses to count, if they are not to be chosen

    def work(self, workspace: Workspace) -> FittedFeatures:
        prepared, crosses, folder, progress = self.prepared, self.crosses, workspace.folder, workspace.progress
        inputs, target, parts = prepared.inputs, prepared.target, parts_of(prepared, "train")
        first = read_sample(parts, max(parts[0].rows, SAMPLE_ROWS))
        valid = read_sample(parts_of(prepared, "valid"), SEARCH_ROWS)
        folds, settings = _choose_folds(self.data, inputs, first, valid), self.settings
        counter, sample = counter_of(prepared, folds), shard_of(inputs, folds, first.slice(0, SAMPLE_ROWS))
        del first, valid
        if not folds.visible()[:-1].any():
            say("The training rows span less than data.label_delay, so no feature is made from other rows' labels.")
            settings = settings.model_copy(update={"counting": False, "linear_score": False})
        featuriser = _label_free(settings, inputs, target.n_outputs, sample)
        chosen = counting.crosses_of(crosses) if crosses else _choose_crosses(settings, counter, featuriser, sample)
        featuriser = replace(featuriser, crosses=chosen)
        progress("choose combinations", sample.rows.size, sample.rows.size)
        featuriser, totals, vocabulary_sizes = count_keys(workspace, settings, counter, featuriser, parts)
        base = target.base_score(folds.visible() @ totals).astype(np.float32)
        if not featuriser.term_kinds.any():
            base[:] = base[-1]
        featuriser = replace(
            featuriser,
            label_free_edges=quantile_edges(_label_free_values(featuriser, sample)),
            linear_weights=np.zeros((1, *base.shape), np.float32),
            linear_base=base,
        )
        if featuriser.term_kinds.any():
            featuriser = _fit_linear(counter, featuriser, sample, parts, base, progress)
        values = [featuriser.label_values(block.rows, block.folds) for block in sample.blocks()]
        featuriser = replace(featuriser, label_edges=quantile_edges(np.concatenate(values)))
        storage.write_arrays(f"{folder}/featuriser.npz", featuriser.to_arrays())
        storage.write_arrays(f"{folder}/schema.npz", featuriser.schema().to_arrays())
        names, rows = inputs.fields + inputs.number_names, total_rows(parts)
        used = {"choices": sample.rows.size, "counts": rows}
        if featuriser.term_kinds.any():
            used["linear_score"] = total_rows(first_parts(parts, MAX_LINEAR_ROWS))
        return FittedFeatures(
            rows_used={part: RowCount(count, rows) for part, count in used.items()},
            inputs=inputs,
            folds=folds,
            vocabulary_sizes=vocabulary_sizes,
            counted=[[names[column] for column in cross if column >= 0] for cross in featuriser.crosses],
        )


def fit_features(run: Run, prepared: Prepared, crosses: list[list[int]] | None = None) -> FittedFeatures:
    return FitFeatures(run.pipeline.features, run.pipeline.data, prepared, crosses).run(run, "features")
