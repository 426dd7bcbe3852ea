"""How large a job is, guessed from metadata or known from its first stages, and whether its forests can fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embedforest import spec
from embedforest.features import overlap
from embedforest.features.combinations import MAX_ATOMS
from embedforest.features.embedding import Embedding
from embedforest.features.featuriser import Featuriser
from embedforest.features.quantising import LEVELS
from embedforest.features.rows import Inputs
from embedforest.forests.engines import PLAIN, STACK, tree_sets
from embedforest.network.layout import plan_embedding
from embedforest.stages.budget import ForestSize
from embedforest.stages.count_keys import MAX_RATES
from embedforest.stages.embed import hidden_columns, stack_levels
from embedforest.stages.fit_features import outline_of
from embedforest.stages.prepare import shard_rows_of
from embedforest.stages.run import Run, Stage
from embedforest.stages.splitting import MAX_SPLIT_ROWS
from embedforest.tables.sources import SourceFile

GUESSED_CLASSES = 10


@dataclass(frozen=True)
class Extent:
    pipeline: spec.Pipeline
    rows: dict[str, int]  # by split
    outline: Featuriser
    vocabulary_sizes: list[int]

    @property
    def n_outputs(self) -> int:
        return self.outline.linear_base.shape[1]

    @property
    def shard_rows(self) -> int:
        return min(shard_rows_of(self.pipeline.data, len(self.outline.inputs.columns)), sum(self.rows.values()))

    def part_rows(self, rows: int) -> int:
        """How many of these rows are in each shard."""
        return self.shard_rows * rows // sum(self.rows.values())

    @property
    def stack_rows(self) -> int:
        forest = self.pipeline.forest
        return int(self.rows["train"] * (forest.held_out_share if forest.rows == "held_out" else 1))

    @property
    def layout(self) -> Embedding:
        codes = np.zeros((1, self.outline.n_columns), np.uint8)
        return plan_embedding(self.pipeline.network, self.outline, self.vocabulary_sizes, codes)

    @property
    def stack_levels(self) -> np.ndarray:
        hidden = hidden_columns(self.pipeline, self.outline.inputs)
        return stack_levels(self.outline.levels[hidden:], self.layout.n_columns)

    def forests(self, engine: str) -> Iterator[ForestSize]:
        settings, plain = self.pipeline.forest, self.outline.levels
        both = {PLAIN: (self.rows["train"], plain), STACK: (self.stack_rows, self.stack_levels)}
        for rows, levels in (both[name] for name in tree_sets(settings, engine, len(plain))):
            yield ForestSize(settings, engine, rows, self.rows["valid"], self.part_rows(rows), levels, self.n_outputs)


def known_extent(pipeline: spec.Pipeline, prepared: Stage, features: Stage) -> Extent:
    rows = {split: sum(sizes) for split, sizes in prepared.manifest["parts"].items()}
    return Extent(pipeline, rows, outline_of(features), features.manifest["vocabulary_sizes"])


def guessed_extent(pipeline: spec.Pipeline, inputs: Inputs, files: dict[str, list[SourceFile]], most: bool) -> Extent:
    """Metadata has no counts of distinct values or of combinations that pay, so assume the most or the least."""
    data, settings = pipeline.data, pipeline.features
    rows = {split: sum(file.rows for file in found) for split, found in files.items()}
    shares = {"valid": data.valid_share, "test": data.test_share}
    moved = {split: min(int(rows["train"] * shares[split]), MAX_SPLIT_ROWS) for split in shares if split not in rows}
    rows |= moved | {"train": max(int((rows["train"] - sum(moved.values())) * (most or data.negative_rate)), 1)}
    n_outputs = (GUESSED_CLASSES if most else 2) if pipeline.task == "multiclass" else 1
    atoms = min(len(inputs.fields) + len(inputs.number_names), MAX_ATOMS)
    combined = min(settings.combinations * settings.counting * most, math.comb(atoms, 2) + math.comb(atoms, 3))
    nothing = np.empty((0, 2), np.int64)
    arrays = dict.fromkeys(("index", "vocabulary", "one_hots", "linear_weights"), nothing) | {
        "gram_weights": np.empty(settings.grams),
        "pairs": np.empty((min(math.comb(len(inputs.text), 2), overlap.MAX_PAIRS), 2)),
        "with_overlap": np.array(settings.overlap),
        "families": np.empty((len(inputs.fields) + combined, 3)),
        "counts": np.empty((1, 1, (1 + min(n_outputs, MAX_RATES)) * settings.counting)),
        "term_kinds": np.array([settings.linear_score and bool(inputs.fields)]),
        "linear_base": np.empty((1, n_outputs)),
    }
    if not most:
        arrays["one_hots"] = np.repeat(np.arange(len(inputs.category))[:, None], 2, axis=1)
    arrays["free_cuts"] = arrays["label_cuts"] = np.empty((0, LEVELS))
    arrays["free_cuts"] = np.full((Featuriser(inputs, **arrays).n_columns, LEVELS - 1), 0.0 if most else np.inf)
    arrays["label_cuts"] = arrays["free_cuts"][:0]
    return Extent(pipeline, rows, Featuriser(inputs, **arrays), [settings.top_ids] * len(inputs.category))


def require_room(run: Run, extent: Extent) -> None:
    """Refuse a forest that can't fit now, not after the network has trained."""
    settings = run.pipeline.forest
    for size in (size for engine in settings.engine for size in extent.forests(engine)):
        size.fit(run.executor.memory_each(settings.workers))
