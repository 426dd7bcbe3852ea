"""How large a job is, guessed from metadata or known from its first stages, and whether its forests can fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embedforest import spec
from embedforest.datasets.key_counts import MAX_RATES
from embedforest.datasets.shuffle import shard_rows_of
from embedforest.datasets.splitting import MAX_SPLIT_ROWS
from embedforest.datasets.stage_outputs import FittedFeatures, Prepared
from embedforest.features import overlap
from embedforest.features.crosses import MAX_CROSSED_COLUMNS
from embedforest.features.embedding import Embedding
from embedforest.features.featuriser import Featuriser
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
    schema: Featuriser
    vocabulary_sizes: list[int]

    @property
    def n_outputs(self) -> int:
        return self.schema.linear_base.shape[1]

    @property
    def shard_rows(self) -> int:
        return min(shard_rows_of(self.pipeline.data, len(self.schema.inputs.columns)), sum(self.rows.values()))

    def part_rows(self, rows: int) -> int:
        """How many of these rows are in each shard."""
        return self.shard_rows * rows // sum(self.rows.values())

    @property
    def embedded_rows(self) -> int:
        forest = self.pipeline.forest
        return int(self.rows["train"] * (forest.held_out_share if forest.rows == "held_out" else 1))

    @property
    def layout(self) -> Embedding:
        bin_indices = np.zeros((1, self.schema.n_columns), np.uint8)
        return plan_embedding(self.pipeline.network, self.schema, self.vocabulary_sizes, bin_indices)

    @property
    def stack_bin_counts(self) -> np.ndarray:
        hidden = hidden_columns(self.pipeline.network, self.schema.inputs)
        return stack_bin_counts(self.schema.bin_counts[hidden:], self.layout.n_columns)

    def forests(self, engine: str) -> Iterator[ForestSize]:
        settings, tabular = self.pipeline.forest, self.schema.bin_counts
        both = {TABULAR: (self.rows["train"], tabular), EMBEDDED: (self.embedded_rows, self.stack_bin_counts)}
        for rows, bin_counts in (both[name] for name in tree_sets(settings, engine, len(tabular))):
            yield ForestSize(
                settings, engine, rows, self.rows["valid"], self.part_rows(rows), bin_counts, self.n_outputs
            )


def known_size_estimate(pipeline: spec.Pipeline, prepared: Prepared, features: FittedFeatures) -> SizeEstimate:
    rows = {split: sum(sizes) for split, sizes in prepared.part_rows.items()}
    return SizeEstimate(pipeline, rows, features.schema(), features.vocabulary_sizes)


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
    raw_columns = min(len(inputs.fields) + len(inputs.number_names), MAX_CROSSED_COLUMNS)
    combined = min(
        settings.combinations * settings.counting * most, math.comb(raw_columns, 2) + math.comb(raw_columns, 3)
    )
    nothing = np.empty((0, 2), np.int64)
    arrays = dict.fromkeys(("index", "vocabulary", "one_hots", "linear_weights"), nothing) | {
        "gram_weights": np.empty(settings.grams),
        "pairs": np.empty((min(math.comb(len(inputs.text), 2), overlap.MAX_PAIRS), 2)),
        "with_overlap": np.array(settings.overlap),
        "crosses": np.empty((len(inputs.fields) + combined, 3)),
        "counts": np.empty((1, 1, (1 + min(n_outputs, MAX_RATES)) * settings.counting)),
        "term_kinds": np.array([settings.linear_score and bool(inputs.fields)]),
        "linear_base": np.empty((1, n_outputs)),
    }
    if not most:
        arrays["one_hots"] = np.repeat(np.arange(len(inputs.category))[:, None], 2, axis=1)
    arrays["label_free_edges"] = arrays["label_edges"] = np.empty((0, MAX_BINS))
    arrays["label_free_edges"] = np.full(
        (Featuriser(inputs, **arrays).n_columns, MAX_BINS - 1), 0.0 if most else np.inf
    )
    arrays["label_edges"] = arrays["label_free_edges"][:0]
    return SizeEstimate(pipeline, rows, Featuriser(inputs, **arrays), [settings.top_ids] * len(inputs.category))


def require_room(run: Run, size_estimate: SizeEstimate) -> None:
    """Refuse a forest that can't fit now, not after the network has trained."""
    settings = run.pipeline.forest
    for size in (size for engine in settings.engine for size in size_estimate.forests(engine)):
        size.fit(run.executor.memory_each(settings.workers))
