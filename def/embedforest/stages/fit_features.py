"""Stage 2: fit the featuriser on the training rows.

Choices (feature crosses, deviations, priors, bin edges) are made on the first rows. Counts come from every shard.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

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
from embedforest.features import counting, deviations, linear, overlap
from embedforest.features.cross_codes import names_in
from embedforest.features.crosses import faded_copies, select_crosses
from embedforest.features.featuriser import Featuriser
from embedforest.features.folds import Folds, folds_like_validation, is_among, time_buckets
from embedforest.features.quantising import MAX_BINS, quantile_edges, quantise
from embedforest.features.rows import Inputs
from embedforest.features.text import tokenise
from embedforest.fitting.derived import fit_derived, with_weighed_scores
from embedforest.fitting.encoder import encoder_version
from embedforest.fitting.linear_models import TrainingRows, choose_prior_stds
from embedforest.runtime.progress import say
from embedforest.runtime.run import Run
from embedforest.runtime.stage import RowCount, Stage, Workspace
from embedforest.tasks.target import Target

SEARCH_ROWS = 60_000
SAMPLE_VECTOR_VALUES = 1 << 26  # a log with long vectors has a smaller sample
MAX_LINEAR_ROWS = 20_000_000  # the linear score is one process's pass, so it reads at most so many rows in all
DEVIATION_SEARCH_ROWS, MAX_DEVIATION_ROWS = 200_000, 2_000_000  # to choose deviations, and to find usual values


class Choices(NamedTuple):
    """Those of an earlier featuriser, for one that must make the same columns."""

    crosses: list[list[int]]
    deviations: list[deviations.Source]


def _choose_folds(data: spec.Data, inputs: Inputs, train: pa.Table, valid: pa.Table) -> Folds:
    if data.time is not None:
        return time_buckets(train["time"].to_numpy(), data.label_delay.total_seconds())
    known, new = (shard_of(inputs, Folds(), table) for table in (train, valid))
    if data.group is not None and is_among(new.labelled.groups, known.labelled.groups).mean() < 0.5:
        return Folds(by_group=True)
    return Folds(field=folds_like_validation(known.value_hashes, new.value_hashes))


def _label_free(settings: spec.Features, counter: Counter, sample: Shard) -> Featuriser:
    """A featuriser with its text statistics, and every other table empty.

    Numbers alone get no linear score: trees model them better than its bins do.
    """
    inputs, n_outputs = counter.inputs, counter.target.n_outputs
    tokens = tokenise(sample.rows.data, sample.rows.spans, len(inputs.text), inputs.n_bags, settings.grams, True)
    no_edges = np.empty((0, MAX_BINS), np.float32)
    return Featuriser(
        inputs,
        gram_weights=overlap.gram_weights(tokens, len(inputs.text), settings.grams),
        pairs=overlap.text_pairs(tokens, len(inputs.text)),
        with_overlap=np.array(settings.overlap),
        deviation_sources=deviations.NONE.sources,
        usual_values=deviations.NONE.usual,
        crosses=counting.crosses_of((field,) for field in range(len(inputs.fields))),
        cross_edges=counter.cross_edges,
        index=counting.build_index(np.empty(0, np.uint64)),
        vocabulary=np.zeros(1, np.int32),
        one_hots=np.empty((0, 2), np.int64),
        label_free_edges=no_edges,
        counts=np.empty((1, 1, 0), np.float32),
        term_kinds=np.full(len(linear.START_PRIOR_STDS), settings.linear_score and bool(inputs.fields)),
        unbinned_numbers=np.empty(0, np.int64),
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
        binnable=featuriser.inputs.numbers_of("", "hour"),
        limit=settings.combinations,
        uncrossed=featuriser.inputs.monotone_numbers,
    )
    if counter.folds.edges:
        crosses += faded_copies(crosses, len(featuriser.inputs.fields))
    return counting.crosses_of(crosses)


def _ranked_blocks(
    counter: Counter, featuriser: Featuriser, parts: list[Part], rows: int
) -> Iterator[tuple[np.ndarray, Shard]]:
    """The first rows in blocks, each with its IDs' ranks."""
    for part in first_parts(parts, rows):
        for block in read_shard(counter.inputs, counter.folds, part).blocks():
            yield featuriser.parts(block.rows).ids, block


def _choose_deviations(
    settings: spec.Features, counter: Counter, featuriser: Featuriser, parts: list[Part]
) -> list[deviations.Source]:
    inputs = featuriser.inputs
    if not settings.combinations or not inputs.category or not inputs.numeric:
        return []
    blocks = _ranked_blocks(counter, featuriser, parts, DEVIATION_SEARCH_ROWS)
    columns = [(ranks, block.rows.numbers, block.labelled.labels, block.labelled.weights) for ranks, block in blocks]
    ranks, numbers, labels, weights = map(np.concatenate, zip(*columns, strict=True))
    numbers[:, list(inputs.monotone_numbers)] = np.nan  # so that none is chosen
    targets = counter.target.outcomes(labels)[:, counter.rate_columns[0]]
    return deviations.choose_deviations(ranks, numbers, len(inputs.numeric), targets, weights)


def _with_deviations(
    counter: Counter, featuriser: Featuriser, parts: list[Part], sources: list[deviations.Source], sizes: list[int]
) -> Featuriser:
    blocks = _ranked_blocks(counter, featuriser, parts, MAX_DEVIATION_ROWS)
    found = deviations.fit_deviations(sources, ((ranks, block.rows.numbers) for ranks, block in blocks), sizes)
    return replace(featuriser, deviation_sources=found.sources, usual_values=found.usual)


def _base_scores(target: Target, folds: Folds, totals: np.ndarray) -> np.ndarray:
    """Each out-of-fold table's. One that reads no rows takes all rows' score, rounded so as to hide their labels."""
    seen = folds.visible() @ totals[:, : 1 + target.n_outputs]
    base = target.base_score(seen).astype(np.float32)
    base[seen[:, 0] == 0] = base[-1].round(1)
    return base


def _fit_linear(training: TrainingRows, featuriser: Featuriser, base: np.ndarray) -> Featuriser:
    target, sample = training.target, training.sample.take(slice(SEARCH_ROWS))
    prior_stds = choose_prior_stds(target, sample, featuriser.terms, base[-1], linear.START_PRIOR_STDS)
    featuriser = replace(featuriser, term_kinds=prior_stds > 0)
    first, rows = sample.rows.take(slice(BLOCK_ROWS)), min(total_rows(training.parts) * linear.PASSES, MAX_LINEAR_ROWS)
    n_terms = len(featuriser.terms(first).hashes) * rows // first.size
    models = linear.LinearModels(target.link, base, np.tile(prior_stds, (len(base), 1)), n_terms // 2)
    for block in training.blocks("linear score", MAX_LINEAR_ROWS, linear.PASSES):
        models.learn(featuriser.terms(block.rows), block.labelled.labels, training.table_weights(block))
    return replace(featuriser, linear_weights=models.weights)


def _sample_base_scores(counter: Counter, sample: Shard) -> np.ndarray:
    """`_base_scores` before all rows have been counted."""
    totals = counter.zeros(0)[1]
    np.add.at(totals, sample.folds, counter.terms(sample))
    return _base_scores(counter.target, counter.folds, totals)


@dataclass(frozen=True)
class FitFeatures(Stage[FittedFeatures]):
    settings: spec.Features
    data: spec.Data
    prepared: Prepared
    choices: Choices | None
    encoder_version: str | None = None

    def work(self, workspace: Workspace) -> FittedFeatures:
        prepared, choices, folder, progress = self.prepared, self.choices, workspace.folder, workspace.progress
        inputs, target, parts = prepared.inputs, prepared.target, parts_of(prepared, "train")
        sample_rows = min(SAMPLE_ROWS, SAMPLE_VECTOR_VALUES // max(int(inputs.vector_kind.bounds[-1]), 1))
        first = read_sample(parts, max(parts[0].rows, sample_rows))
        valid = read_sample(parts_of(prepared, "valid"), min(SEARCH_ROWS, sample_rows))
        folds, settings = _choose_folds(self.data, inputs, first, valid), self.settings
        sample = shard_of(inputs, folds, first.slice(0, sample_rows))
        counter = counter_of(prepared, folds, counting.cross_edges(sample.rows.numbers))
        del first, valid
        if not folds.visible()[:-1].any():
            say("The training rows span less than data.label_delay, so no feature is made from other rows' labels.")
            settings = settings.model_copy(update={"counting": False, "linear_score": False})
        training = TrainingRows(inputs, folds, target, parts, sample, progress)
        derived, derived_rows = fit_derived(training, _sample_base_scores(counter, sample), settings.pretrained)
        featuriser = replace(_label_free(settings, counter, sample), derived=derived)
        chosen = (
            counting.crosses_of(choices.crosses) if choices else _choose_crosses(settings, counter, featuriser, sample)
        )
        featuriser = replace(featuriser, crosses=chosen)
        progress("choose combinations", sample.rows.size, sample.rows.size)
        featuriser, totals, vocabulary_sizes = count_keys(workspace, settings, counter, featuriser, parts)
        sources = choices.deviations if choices else _choose_deviations(settings, counter, featuriser, parts)
        featuriser = _with_deviations(counter, featuriser, parts, sources, vocabulary_sizes)
        base = _base_scores(target, folds, totals)
        if not featuriser.term_kinds.any():
            base[:] = base[-1]
        # A row's day is new to the earlier rows that it learns from, while served rows fall in the last day's bin.
        days = inputs.numbers_of("day") if self.data.time else []
        featuriser = replace(
            featuriser,
            label_free_edges=quantile_edges(_label_free_values(featuriser, sample)),
            unbinned_numbers=np.array([*days, *inputs.monotone_numbers], np.int64),
            linear_weights=np.zeros((1, *base.shape), np.float32),
            linear_base=base,
        )
        if featuriser.term_kinds.any():
            featuriser = _fit_linear(training, featuriser, base)
        if derived and settings.linear_score:
            featuriser = with_weighed_scores(training, featuriser, derived)
        values = [featuriser.label_values(block.rows, block.folds) for block in sample.blocks()]
        featuriser = replace(featuriser, label_edges=quantile_edges(np.concatenate(values)))
        storage.write_arrays(f"{folder}/featuriser.npz", featuriser.to_arrays())
        storage.write_arrays(f"{folder}/schema.npz", featuriser.schema().to_arrays())
        rows = total_rows(parts)
        used = {"choices": sample.rows.size, "counts": rows, **derived_rows}
        if sources:
            used["usual_values"] = total_rows(first_parts(parts, MAX_DEVIATION_ROWS))
        if featuriser.term_kinds.any():
            used["linear_score"] = total_rows(first_parts(parts, MAX_LINEAR_ROWS))
        return FittedFeatures(
            rows_used={part: RowCount(count, rows) for part, count in used.items()},
            inputs=inputs,
            folds=folds,
            fold_totals=totals.tolist(),
            vocabulary_sizes=[min(size, settings.top_ids) for size in vocabulary_sizes],
            counted=[names_in(cross, inputs.fields, inputs.number_names) for cross in featuriser.crosses.tolist()],
        )


def fit_features(run: Run, prepared: Prepared, choices: Choices | None = None) -> FittedFeatures:
    settings = run.pipeline.features
    return FitFeatures(settings, run.pipeline.data, prepared, choices, encoder_version(settings.pretrained)).run(
        run, "features"
    )
