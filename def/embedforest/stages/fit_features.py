"""Stage 2: fit the featuriser on the training rows.

Choices (combinations, priors, cuts) are made on a sample, the first shard. Counts come from two passes over every
shard, each job keeping a table of bounded size: one pass finds the most frequent keys, the next counts them exactly.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from embedforest import spec, storage
from embedforest.features import counting, linear, overlap
from embedforest.features.combinations import Family, select_families
from embedforest.features.featuriser import Featuriser
from embedforest.features.quantising import LEVELS, quantile_cuts, quantise
from embedforest.features.rows import Inputs, Rows
from embedforest.features.slots import Slots, folds_like_validation, time_buckets
from embedforest.features.text import tokenise
from embedforest.reporting.progress import Report
from embedforest.stages.parts import Part, packed_rows, parts_of, share, total_rows, truth_of
from embedforest.stages.prepare import inputs_of, target_of
from embedforest.stages.run import Manifest, Run, Stage
from embedforest.tasks.metrics import Truth
from embedforest.tasks.target import Target

SAMPLE_ROWS, SEARCH_ROWS = 100_000, 60_000
MAX_LINEAR_ROWS = 20_000_000  # the linear score is one process's pass, so it reads at most so many rows in all
MAX_TABLE_CELLS = 1 << 27  # keys x views x features a key
MAX_RATES = 8  # with many classes, counting features keep rates for the commonest
MAX_ONE_HOT = 12  # a category with at most so many IDs is stacked as one-hot columns, not embedded
BLOCK_ROWS = 16_384


class Shard(NamedTuple):
    rows: Rows
    truth: Truth
    whole: np.ndarray  # each field's hash
    units: np.ndarray
    slots: np.ndarray

    def take(self, which: slice | np.ndarray) -> "Shard":
        return Shard(self.rows.take(which), self.truth.take(which), *(column[which] for column in self[2:]))

    def blocks(self) -> list["Shard"]:
        return [self.take(slice(at, at + BLOCK_ROWS)) for at in range(0, self.rows.size, BLOCK_ROWS)]


def read_shard(inputs: Inputs, slots: Slots, part: Part) -> Shard:
    return shard_of(inputs, slots, part.read())


def shard_of(inputs: Inputs, slots: Slots, table: pa.Table) -> Shard:
    rows, truth = packed_rows(table, len(inputs.fields)), truth_of(table)
    blocks = (rows.spans[at : at + BLOCK_ROWS] for at in range(0, rows.size, BLOCK_ROWS))
    whole = np.concatenate([tokenise(rows.data, spans, len(inputs.text), inputs.n_bags, 1).whole for spans in blocks])
    units = slots.units(whole, table["row"].to_numpy(), truth.groups)
    return Shard(rows, truth, whole, units, slots.of(units, table["time"].to_numpy()))


@dataclass(frozen=True)
class Counter:
    """Counts keys and their labels, slot by slot."""

    inputs: Inputs
    slots: Slots
    target: Target
    rate_columns: np.ndarray  # which outcomes get a rate
    strength: float

    def terms(self, truth: Truth) -> np.ndarray:
        weights = truth.weights.astype(np.float64)[:, None]
        return np.hstack([weights, weights * self.target.outcomes(truth.labels)])

    def frequent_keys(self, families: np.ndarray, limit: int, parts: Sequence[Part]) -> tuple[np.ndarray, np.ndarray]:
        summary = (np.empty(0, np.uint64), np.empty(0))
        for part in parts:
            shard = read_shard(self.inputs, self.slots, part)
            found = np.unique(counting.make_keys(shard.whole, shard.rows.numbers, families), return_counts=True)
            summary = counting.merge_frequent([summary, found], limit)
        return summary

    def add(self, shard: Shard, entries: np.ndarray, sums: np.ndarray, totals: np.ndarray) -> None:
        terms = self.terms(shard.truth)
        counting.accumulate(entries, shard.slots, terms.take(self.kept_terms, axis=1), sums)
        counting.accumulate(np.zeros((len(terms), 1), np.int32), shard.slots, terms, totals[None])

    @property
    def kept_terms(self) -> np.ndarray:
        return np.append(0, 1 + self.rate_columns)

    def zeros(self, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
        """Sums (entries, slots, kept terms) and totals (slots, terms)."""
        count = self.slots.count
        return np.zeros((n_keys + 1, count, len(self.kept_terms))), np.zeros((count, 1 + self.target.n_outputs))

    def exact_sums(
        self, families: np.ndarray, keys: np.ndarray, parts: Sequence[Part]
    ) -> tuple[np.ndarray, np.ndarray]:
        index, (sums, totals) = counting.build_index(keys), self.zeros(len(keys))
        for part in parts:
            shard = read_shard(self.inputs, self.slots, part)
            entries = counting.find_entries(counting.make_keys(shard.whole, shard.rows.numbers, families), index)
            self.add(shard, entries, sums, totals)
        return sums, totals

    def features(self, sums: np.ndarray, totals: np.ndarray, entries: np.ndarray, views: np.ndarray) -> np.ndarray:
        """For entries and views that broadcast together, with the features along a new last axis."""
        entries, views = (np.array(each, np.int32) for each in np.broadcast_arrays(entries, views))
        totals, visible = totals.take(self.kept_terms, axis=1), self.slots.visible()
        features = counting.counting_features(sums, totals, visible, self.strength, entries.ravel(), views.ravel())
        return features.reshape(*entries.shape, totals.shape[1])

    def sample_features(self, sample: Shard, families: list[Family]) -> np.ndarray:
        keys = counting.make_keys(sample.whole, sample.rows.numbers, counting.families_of(families))
        distinct = np.unique(keys, return_counts=True)[0]  # with counts NumPy sorts, which beats its hashing
        entries = counting.find_entries(keys, counting.build_index(distinct))
        sums, totals = self.zeros(len(distinct))
        self.add(sample, entries, sums, totals)
        return self.features(sums, totals, entries, sample.slots[:, None])


def _choose_slots(data: spec.Data, inputs: Inputs, train: Part, valid: Part) -> Slots:
    if data.time is not None:
        return time_buckets(train.read(["time"])["time"].to_numpy(), data.label_delay.total_seconds())
    known, new = (read_shard(inputs, Slots(), part) for part in (train, valid))
    if data.group is not None and np.isin(new.truth.groups, known.truth.groups).mean() < 0.5:
        return Slots(by_group=True)
    return Slots(field=folds_like_validation(known.whole, new.whole))


def _counter(prepared: Stage, slots: Slots) -> Counter:
    target, totals = target_of(prepared), np.array(prepared.manifest["totals"])
    rate = totals[1] / totals[0]
    # The prior counts as about one row of the rarer class; rounded, so that single labels don't move it.
    strength = 2.0 ** -round(np.log2(min(rate, 1 - rate))) if target.task == "binary" else 2.0
    return Counter(inputs_of(prepared), slots, target, np.argsort(-totals[1:], kind="stable")[:MAX_RATES], strength)


def _label_free(settings: spec.Features, inputs: Inputs, n_outputs: int, sample: Shard) -> Featuriser:
    """A featuriser with its text statistics, and every other table empty.

    Numbers alone get no linear score: trees model them better than its bins do.
    """
    tokens = tokenise(sample.rows.data, sample.rows.spans, len(inputs.text), inputs.n_bags, settings.grams)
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


def _choose_families(settings: spec.Features, counter: Counter, featuriser: Featuriser, sample: Shard) -> np.ndarray:
    values = featuriser.parts(sample.rows).values
    codes = np.empty(values.shape, np.uint8)
    quantise(values, quantile_cuts(values), codes, 0)
    families = select_families(
        partial(counter.sample_features, sample),
        codes,
        counter.target.outcomes(sample.truth.labels)[:, counter.rate_columns[0]],
        sample.truth.weights,
        n_fields=len(featuriser.inputs.fields),
        numbers=sample.rows.numbers,
        limit=settings.combinations * settings.counting,
    )
    return counting.families_of(families)


def _count(
    run: Run, counter: Counter, featuriser: Featuriser, parts: list[Part], report: Report
) -> tuple[Featuriser, np.ndarray, list[int]]:
    """The featuriser with its counts and vocabularies, each slot's totals, and each vocabulary's size."""
    settings, inputs, families = run.pipeline.features, featuriser.inputs, featuriser.families
    limit = min(settings.max_keys, MAX_TABLE_CELLS // (counter.slots.count + 1) // len(counter.kept_terms))
    jobs = [parts[first :: run.executor.slots] for first in range(min(run.executor.slots, len(parts)))]
    rows = [total_rows(job) for job in jobs]
    keys, frequencies = np.empty(0, np.uint64), np.empty(0)
    for found in run.map("find keys", partial(counter.frequent_keys, families, limit), jobs, rows, report):
        keys, frequencies = counting.merge_frequent([(keys, frequencies), found], limit)
    sums, totals = counter.zeros(len(keys))
    for more_sums, more_totals in run.map("count", partial(counter.exact_sums, families, keys), jobs, rows, report):
        sums += more_sums
        totals += more_totals
    categories = range(inputs.n_bags, len(inputs.fields))
    vocabulary, family = (
        counting.vocabulary_of(keys, frequencies, categories, settings.top_ids),
        counting.family_of(keys),
    )
    sizes = [int(vocabulary[1:][family == field].max(initial=0)) for field in categories]
    one_hots = [(c, slot + 1) for c, size in enumerate(sizes) if size <= MAX_ONE_HOT for slot in range(max(size, 1))]
    counts = counter.features(sums, totals, np.arange(len(sums))[:, None], np.arange(counter.slots.count + 1))
    featuriser = replace(
        featuriser,
        index=counting.build_index(keys),
        vocabulary=vocabulary,
        one_hots=np.array(one_hots, np.int64).reshape(-1, 2),
        counts=counts if settings.counting else counts[:, :, :0].copy(),
    )
    return featuriser, totals, sizes


def _terms(featuriser: Featuriser, rows: Rows) -> linear.Terms:
    return featuriser.terms(featuriser.parts(rows))


def _choose_spreads(counter: Counter, featuriser: Featuriser, sample: Shard, base: np.ndarray) -> np.ndarray:
    """The last slots of the sample, which are the newest when slots are times, judge the priors."""
    held = sample.slots >= np.quantile(sample.slots, 0.75)
    if not sample.truth.weights[held].any() or not sample.truth.weights[~held].any():
        return linear.START_SPREADS
    sample, first = sample.take(np.argsort(held, kind="stable")), int((~held).sum())
    labels, weights, groups = sample.truth

    def held_out_loss(scores: np.ndarray) -> float:
        return float(counter.target.row_losses(scores[first:], labels[first:], groups[first:]) @ weights[first:])

    terms = _terms(featuriser, sample.rows)
    learning = weights * (np.arange(len(labels)) < first)
    return linear.search_spreads(terms, labels, learning, counter.target.link, base, held_out_loss)


def _fit_linear(
    counter: Counter, featuriser: Featuriser, sample: Shard, parts: list[Part], base: np.ndarray, report: Report
) -> Featuriser:
    spreads = _choose_spreads(counter, featuriser, sample.take(slice(SEARCH_ROWS)), base[-1])
    featuriser = replace(featuriser, term_kinds=spreads > 0)
    parts = share(parts * linear.PASSES, 0, 1, MAX_LINEAR_ROWS)
    first = sample.blocks()[0].rows
    n_terms = len(_terms(featuriser, first).hashes) * total_rows(parts) // first.size
    models = linear.LinearModels(counter.target.link, base, np.tile(spreads, (len(base), 1)), n_terms // 2)
    visible, done = counter.slots.visible().T.copy(), 0
    for part in parts:
        for block in read_shard(counter.inputs, counter.slots, part).blocks():
            labels, weights, _ = block.truth
            models.learn(_terms(featuriser, block.rows), labels, visible[block.slots] * weights[:, None])
            done += len(labels)
            report("linear score", done, total_rows(parts))
    return replace(featuriser, linear_weights=models.weights)


def fit_features(run: Run, prepared: Stage) -> Stage:
    settings, data = run.pipeline.features, run.pipeline.data

    def work(folder: str, report: Report) -> Manifest:
        inputs, target, parts = inputs_of(prepared), target_of(prepared), parts_of(prepared, "train")
        slots = _choose_slots(data, inputs, parts[0], parts_of(prepared, "valid")[0])
        counter, sample = _counter(prepared, slots), read_shard(inputs, slots, parts[0]).take(slice(SAMPLE_ROWS))
        featuriser = _label_free(settings, inputs, target.n_outputs, sample)
        featuriser = replace(featuriser, families=_choose_families(settings, counter, featuriser, sample))
        report("choose combinations", sample.rows.size, sample.rows.size)
        featuriser, totals, vocabulary_sizes = _count(run, counter, featuriser, parts, report)
        base = target.base_score(slots.visible() @ totals).astype(np.float32)
        if not featuriser.term_kinds.any():
            base[:] = base[-1]
        featuriser = replace(
            featuriser,
            free_cuts=quantile_cuts(featuriser.parts(sample.rows).values),
            linear_weights=np.zeros((1, *base.shape), np.float32),
            linear_base=base,
        )
        if featuriser.term_kinds.any():
            featuriser = _fit_linear(counter, featuriser, sample, parts, base, report)
        values = [featuriser.label_values(block.rows, block.slots) for block in sample.blocks()]
        featuriser = replace(featuriser, label_cuts=quantile_cuts(np.concatenate(values)))
        storage.write_arrays(f"{folder}/featuriser.npz", featuriser.to_arrays())
        atoms = inputs.fields + inputs.number_names
        return {
            "inputs": prepared.manifest["inputs"],
            "slots": dataclasses.asdict(slots),
            "vocabulary_sizes": vocabulary_sizes,
            "counted": [[atoms[atom] for atom in family if atom >= 0] for family in featuriser.families],
        }

    return run.stage("features", [prepared, settings.model_dump(), data.label_delay], work)


def featuriser_of(features: Stage) -> Featuriser:
    return Featuriser(inputs_of(features), **features.arrays("featuriser"))
