"""Stage 2: fit the featuriser on the training rows.

Choices (combinations, priors, cuts) are made on a sample, the first rows. Counts come from every shard.
"""

import dataclasses
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from embedforest import spec, storage
from embedforest.features import counting, linear, overlap
from embedforest.features.combinations import select_families
from embedforest.features.featuriser import Featuriser
from embedforest.features.quantising import LEVELS, quantile_cuts, quantise
from embedforest.features.rows import Inputs
from embedforest.features.slots import Slots, folds_like_validation, is_among, time_buckets
from embedforest.features.text import tokenise
from embedforest.reporting.progress import Report, say
from embedforest.stages.count_keys import Counter, count_keys, counter_of
from embedforest.stages.parts import BLOCK_ROWS, Part, parts_of, share, total_rows
from embedforest.stages.prepare import inputs_of, target_of
from embedforest.stages.run import Manifest, Run, Stage
from embedforest.stages.shards import Shard, read_sample, read_shard, shard_of

SAMPLE_ROWS, SEARCH_ROWS = 100_000, 60_000
MAX_LINEAR_ROWS = 20_000_000  # the linear score is one process's pass, so it reads at most so many rows in all


def _choose_slots(data: spec.Data, inputs: Inputs, train: pa.Table, valid: pa.Table) -> Slots:
    if data.time is not None:
        return time_buckets(train["time"].to_numpy(), data.label_delay.total_seconds())
    known, new = (shard_of(inputs, Slots(), table) for table in (train, valid))
    if data.group is not None and is_among(new.truth.groups, known.truth.groups).mean() < 0.5:
        return Slots(by_group=True)
    return Slots(field=folds_like_validation(known.whole, new.whole))


def _label_free(settings: spec.Features, inputs: Inputs, n_outputs: int, sample: Shard) -> Featuriser:
    """A featuriser with its text statistics, and every other table empty.

    Numbers alone get no linear score: trees model them better than its bins do.
    """
    tokens = tokenise(sample.rows.data, sample.rows.spans, len(inputs.text), inputs.n_bags, settings.grams, True)
    no_cuts = np.empty((0, LEVELS), np.float32)
    return Featuriser(
        inputs,
        gram_weights=overlap.gram_weights(tokens, len(inputs.text), settings.grams),
        pairs=overlap.text_pairs(tokens, len(inputs.text)),
        with_overlap=np.array(settings.overlap),
        families=counting.families_of((field,) for field in range(len(inputs.fields))),
        index=counting.build_index(np.empty(0, np.uint64)),
        vocabulary=np.zeros(1, np.int32),
        one_hots=np.empty((0, 2), np.int64),
        free_cuts=no_cuts,
        counts=np.empty((1, 1, 0), np.float32),
        term_kinds=np.full(len(linear.START_SPREADS), settings.linear_score and bool(inputs.fields)),
        linear_weights=np.zeros((1, 1, n_outputs), np.float32),
        linear_base=np.zeros((1, n_outputs), np.float32),
        label_cuts=no_cuts,
    )


def _free_values(featuriser: Featuriser, sample: Shard) -> np.ndarray:
    return np.concatenate([featuriser.parts(block.rows).values for block in sample.blocks()])


def _choose_families(settings: spec.Features, counter: Counter, featuriser: Featuriser, sample: Shard) -> np.ndarray:
    if not settings.counting or not settings.combinations:
        return featuriser.families
    values = _free_values(featuriser, sample)
    codes = np.empty(values.shape, np.uint8)
    quantise(values, quantile_cuts(values), codes, 0)
    families = select_families(
        partial(counter.sample_features, sample),
        codes,
        counter.target.outcomes(sample.truth.labels)[:, counter.rate_columns[0]],
        sample.truth.weights,
        n_fields=len(featuriser.inputs.fields),
        numbers=sample.rows.numbers,
        limit=settings.combinations,
    )
    return counting.families_of(families)


def _choose_spreads(counter: Counter, featuriser: Featuriser, sample: Shard, base: np.ndarray) -> np.ndarray:
    """The last slots of the sample, which are the newest when slots are times, judge the priors."""
    held = sample.slots >= np.quantile(sample.slots, 0.75)
    if not sample.truth.weights[held].any() or not sample.truth.weights[~held].any():
        return linear.START_SPREADS
    sample, first = sample.take(np.argsort(held, kind="stable")), int((~held).sum())
    labels, weights, groups = sample.truth

    def held_out_loss(scores: np.ndarray) -> float:
        return float(counter.target.row_losses(scores[first:], labels[first:], groups[first:]) @ weights[first:])

    terms = featuriser.terms(sample.rows)
    learning = weights * (np.arange(len(labels)) < first)
    return linear.search_spreads(terms, labels, learning, counter.target.link, base, held_out_loss)


def _fit_linear(
    counter: Counter, featuriser: Featuriser, sample: Shard, parts: list[Part], base: np.ndarray, report: Report
) -> Featuriser:
    spreads = _choose_spreads(counter, featuriser, sample.take(slice(SEARCH_ROWS)), base[-1])
    featuriser = replace(featuriser, term_kinds=spreads > 0)
    parts = share(parts * linear.PASSES, 0, 1, MAX_LINEAR_ROWS)
    first = sample.rows.take(slice(BLOCK_ROWS))
    n_terms = len(featuriser.terms(first).hashes) * total_rows(parts) // first.size
    models = linear.LinearModels(counter.target.link, base, np.tile(spreads, (len(base), 1)), n_terms // 2)
    visible, done = counter.slots.visible().T.copy(), 0
    for part in parts:
        for block in read_shard(counter.inputs, counter.slots, part).blocks():
            labels, weights, _ = block.truth
            models.learn(featuriser.terms(block.rows), labels, visible[block.slots] * weights[:, None])
            done += len(labels)
            report("linear score", done, total_rows(parts))
    return replace(featuriser, linear_weights=models.weights)


def fit_features(run: Run, prepared: Stage, families: list[list[int]] | None = None) -> Stage:
    """`families` are the combinations to count, if they are not to be chosen."""
    data = run.pipeline.data

    def work(folder: str, report: Report) -> Manifest:
        inputs, target, parts = inputs_of(prepared), target_of(prepared), parts_of(prepared, "train")
        first, valid = (
            read_sample(parts, max(parts[0].rows, SAMPLE_ROWS)),
            read_sample(parts_of(prepared, "valid"), SEARCH_ROWS),
        )
        slots, settings = _choose_slots(data, inputs, first, valid), run.pipeline.features
        counter, sample = counter_of(prepared, slots), shard_of(inputs, slots, first.slice(0, SAMPLE_ROWS))
        del first, valid
        if not slots.visible()[:-1].any():
            say("The training rows span less than data.label_delay, so no feature is made from other rows' labels.")
            settings = settings.model_copy(update={"counting": False, "linear_score": False})
        featuriser = _label_free(settings, inputs, target.n_outputs, sample)
        chosen = counting.families_of(families) if families else _choose_families(settings, counter, featuriser, sample)
        featuriser = replace(featuriser, families=chosen)
        report("choose combinations", sample.rows.size, sample.rows.size)
        featuriser, totals, vocabulary_sizes = count_keys(run, settings, counter, featuriser, parts, report)
        base = target.base_score(slots.visible() @ totals).astype(np.float32)
        if not featuriser.term_kinds.any():
            base[:] = base[-1]
        featuriser = replace(
            featuriser,
            free_cuts=quantile_cuts(_free_values(featuriser, sample)),
            linear_weights=np.zeros((1, *base.shape), np.float32),
            linear_base=base,
        )
        if featuriser.term_kinds.any():
            featuriser = _fit_linear(counter, featuriser, sample, parts, base, report)
        values = [featuriser.label_values(block.rows, block.slots) for block in sample.blocks()]
        featuriser = replace(featuriser, label_cuts=quantile_cuts(np.concatenate(values)))
        storage.write_arrays(f"{folder}/featuriser.npz", featuriser.to_arrays())
        storage.write_arrays(f"{folder}/outline.npz", featuriser.outline().to_arrays())
        atoms = inputs.fields + inputs.number_names
        return {
            "inputs": prepared.manifest["inputs"],
            "slots": dataclasses.asdict(slots),
            "vocabulary_sizes": vocabulary_sizes,
            "counted": [[atoms[atom] for atom in family if atom >= 0] for family in featuriser.families],
        }

    return run.stage("features", [prepared, run.pipeline.features.model_dump(), families], work)


def featuriser_of(features: Stage) -> Featuriser:
    return Featuriser(inputs_of(features), **features.arrays("featuriser"))


def outline_of(features: Stage) -> Featuriser:
    """For stages that read rows already encoded: see `Featuriser.outline`."""
    return Featuriser(inputs_of(features), **features.arrays("outline"))
