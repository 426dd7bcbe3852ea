"""How large a job is, guessed from metadata or known from its first stages, and whether its forests can fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from embedforest import spec
from embedforest.datasets.key_counts import MAX_RATES
from embedforest.datasets.shuffle import shard_rows_of
from embedforest.datasets.splitting import MAX_SPLIT_ROWS
from embedforest.datasets.stage_outputs import FittedFeatures, Prepared
from embedforest.features import deviations, overlap
from embedforest.features.cross_codes import FADINGS, CrossCodes
from embedforest.features.crosses import MAX_CROSSED_COLUMNS, MAX_FADED, binned_candidates
from embedforest.features.derived.derived import DERIVERS, joined
from embedforest.features.derived.words import WordVectors
from embedforest.features.embedding import Embedding
from embedforest.features.layout import Layout
from embedforest.features.quantising import MAX_BINS
from embedforest.features.rows import Inputs
from embedforest.forests.engines import EMBEDDED, TABULAR, tree_sets
from embedforest.network.layout import hidden_columns, plan_embedding, stack_bin_counts
from embedforest.runtime.run import Run
from embedforest.sizing.budget import ForestSize
from embedforest.tables.sources import SourceFile
from embedforest.tasks.registry import TASKS

GUESSED_CLASSES = 10


@dataclass(frozen=True)
class SizeEstimate:
    pipeline: spec.Pipeline
    rows: dict[str, int]  # by split
    tabular: Layout
    bin_counts: np.ndarray  # of the tabular columns
    vocabulary_sizes: list[int]

    @property
    def shard_rows(self) -> int:
        return min(shard_rows_of(self.pipeline.data, self.tabular.inputs.n_values), sum(self.rows.values()))

    def part_rows(self, rows: int) -> int:
        """How many of these rows are in each shard."""
        return self.shard_rows * rows // sum(self.rows.values())

    @property
    def embedded_rows(self) -> int:
        forest = self.pipeline.forest
        return int(self.rows["train"] * (forest.held_out_share if forest.rows == "held_out" else 1))

    @property
    def layout(self) -> Embedding:
        bin_indices = np.zeros((1, len(self.bin_counts)), np.uint8)
        return plan_embedding(self.pipeline.network, self.tabular, self.vocabulary_sizes, bin_indices)

    @property
    def stack_bin_counts(self) -> np.ndarray:
        hidden = hidden_columns(self.pipeline.network, self.tabular.inputs)
        return stack_bin_counts(self.bin_counts[hidden:], self.layout.n_columns)

    def forests(self, engine: str) -> Iterator[ForestSize]:
        settings, tabular = self.pipeline.forest, self.bin_counts
        both = {TABULAR: (self.rows["train"], tabular), EMBEDDED: (self.embedded_rows, self.stack_bin_counts)}
        for rows, bin_counts in (both[name] for name in tree_sets(settings, engine, len(tabular))):
            yield ForestSize(
                settings, engine, rows, self.rows["valid"], self.part_rows(rows), bin_counts, self.tabular.n_outputs
            )


def known_size_estimate(pipeline: spec.Pipeline, prepared: Prepared, features: FittedFeatures) -> SizeEstimate:
    rows = {split: sum(sizes) for split, sizes in prepared.part_rows.items()}
    schema = features.schema()
    return SizeEstimate(pipeline, rows, schema.layout, schema.bin_counts, features.vocabulary_sizes)


def _most_crosses(pipeline: spec.Pipeline, inputs: Inputs) -> int:
    settings, n_fields, n_numbers = pipeline.features, len(inputs.fields), len(inputs.number_names)
    if not settings.counting or not settings.combinations:
        return n_fields
    crossed = min(n_fields + n_numbers, MAX_CROSSED_COLUMNS)
    binned = binned_candidates(CrossCodes(n_fields, n_numbers), range(n_fields), range(n_numbers))
    combined = min(settings.combinations, math.comb(crossed, 2) + math.comb(crossed, 3) + len(binned))
    faded = len(FADINGS) * min(n_fields + math.comb(n_fields, 2), MAX_FADED) if pipeline.data.time else 0
    return n_fields + combined + faded


def guessed_size_estimate(
    pipeline: spec.Pipeline, inputs: Inputs, files: dict[str, list[SourceFile]], most: bool
) -> SizeEstimate:
    """Metadata has no counts of distinct values or of combinations that pay, so assume the most or the least."""
    data, settings = pipeline.data, pipeline.features
    rows = {split: sum(file.rows for file in found) for split, found in files.items()}
    shares = {"valid": data.valid_share, "test": data.test_share}
    moved = {split: min(int(rows["train"] * shares[split]), MAX_SPLIT_ROWS) for split in shares if split not in rows}
    rows |= moved | {"train": max(int((rows["train"] - sum(moved.values())) * (most or data.negative_rate)), 1)}
    n_outputs = (GUESSED_CLASSES if most else 2) if TASKS[pipeline.task].output_per_class else 1
    may_deviate = most and settings.combinations and inputs.category and inputs.numeric
    derived = joined(each.plan(inputs) for each in DERIVERS if settings.pretrained or each is not WordVectors)
    tabular = Layout(
        inputs,
        settings.grams,
        n_outputs,
        one_hots=[] if most else [(category, 0) for category in range(len(inputs.category))],
        pairs=list(combinations(range(len(inputs.text)), 2))[: overlap.MAX_PAIRS],
        with_overlap=settings.overlap,
        deviations=[(0, 0, -1)] * deviations.MAX_CHOSEN if may_deviate else [],
        crosses=[(0,)] * (_most_crosses(pipeline, inputs) if most else len(inputs.fields)),
        features_a_cross=1 + min(n_outputs, MAX_RATES) + inputs.counts_effects if settings.counting else 0,
        n_linear=n_outputs if settings.linear_score and (inputs.fields or derived.scores) else 0,
        derived=derived,
    )
    bin_counts = np.full(len(tabular.columns), MAX_BINS if most else 1)
    return SizeEstimate(pipeline, rows, tabular, bin_counts, [settings.top_ids] * len(inputs.category))


def require_room(run: Run, size_estimate: SizeEstimate) -> None:
    """Refuse a forest that can't fit now, not after the network has trained."""
    settings = run.pipeline.forest
    for size in (size for engine in settings.engine for size in size_estimate.forests(engine)):
        size.fit(run.executor.memory_each(settings.workers))
