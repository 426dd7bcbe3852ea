"""Stage 3: write every row's tabular columns as bin indices, and give each training row its role.

A `fit` row trains the embeddings. A `held_out` row doesn't, so the forest can judge the embeddings on it.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from embedforest.datasets.canonical import as_logged
from embedforest.datasets.featurised import featurised_table
from embedforest.datasets.parts import (
    Part,
    parts_of,
    total_rows,
    write_part,
)
from embedforest.datasets.row_keys import input_hashes
from embedforest.datasets.shards import shard_of
from embedforest.datasets.splitting import SPLITS
from embedforest.datasets.stage_outputs import (
    Featurised,
    FittedFeatures,
    Prepared,
)
from embedforest.features.folds import uniform
from embedforest.runtime.run import Run
from embedforest.runtime.stage import RowCount, Stage, Workspace

KINDS = ("fit", "held_out", "valid", "test")
RANKED_GROUPS = 20_000


def _held_out_bar(parts: list[Part], share: float) -> float:
    """A group is held out if its random draw is at most this quantile, so even a log of few groups gets its share."""
    draws = np.empty(0)
    for part in parts:
        draws = np.union1d(draws, uniform(part.read(["group"])["group"].to_numpy(), 2))
        if len(draws) >= RANKED_GROUPS:
            break
    return float(np.quantile(draws, share, method="lower"))


@dataclass(frozen=True)
class Featurise(Stage[Featurised]):
    prepared: Prepared
    features: FittedFeatures
    held_out_share: float
    by_group: bool  # whether groups are held out whole, or else the rows that share a fold's field
    lasting_roles: bool  # a row has the same role in every run, as a network that is reused needs

    def _write(self, folder: str, bar: float, job: tuple[str, int, Part]) -> dict[str, int]:
        split, number, part = job
        featuriser, table = self.features.featuriser(), as_logged(part.read())
        shard = shard_of(featuriser.inputs, self.features.folds, table)
        units = shard.labelled.groups if self.by_group else shard.units
        if self.lasting_roles and split == "train":
            units = np.where(units == table["row"].to_numpy(), input_hashes(featuriser.inputs, shard), units)
        table = featurised_table(featuriser, table, shard.rows, shard.folds if split == "train" else None)
        if split != "train":
            return {split: write_part(folder, split, number, table)}
        held = uniform(units, 2) <= bar
        roles = {"fit": ~held, "held_out": held}
        return {role: write_part(folder, role, number, table.filter(rows)) for role, rows in roles.items()}

    def work(self, workspace: Workspace) -> Featurised:
        train, share = parts_of(self.prepared, "train"), self.held_out_share
        jobs = [(split, n, part) for split in SPLITS for n, part in enumerate(parts_of(self.prepared, split))]
        sizes = {kind: [0] * len(self.prepared.part_rows["train"]) for kind in KINDS}
        bar = _held_out_bar(train, share) if self.by_group and share and not self.lasting_roles else share
        write = partial(self._write, workspace.folder, bar)
        written = workspace.resumable_map("featurise", write, jobs, [part.rows for *_, part in jobs])
        for (_, number, _), rows in zip(jobs, written, strict=True):
            for kind, count in rows.items():
                sizes[kind][number] = count
        used = RowCount(sum(sizes["fit"]) + sum(sizes["held_out"]), total_rows(train))
        return Featurised(rows_used={"train": used}, part_rows=sizes)


def featurise(run: Run, prepared: Prepared, features: FittedFeatures, lasting_roles: bool = False) -> Featurised:
    share = run.pipeline.forest.held_out_share if run.pipeline.forest.rows == "held_out" else 0.0
    by_group = run.pipeline.data.group is not None or features.folds.field is None  # a row alone is a group too
    return Featurise(prepared, features, share, by_group, lasting_roles).run(run, "featurise")
