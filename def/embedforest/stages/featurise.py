"""Stage 3: write every row's tabular columns as bin indices, and give each training row its role.

A `fit` row trains the embeddings. A `held_out` row doesn't, so the forest can judge the embeddings on it.
"""

from functools import partial

import numpy as np
import pyarrow as pa

from embedforest.datasets.parts import (
    BLOCK_ROWS,
    LABEL_COLUMNS,
    Part,
    field_name,
    matrix_of,
    packed_rows,
    parts_of,
    table_of,
    write_part,
)
from embedforest.datasets.row_keys import input_hashes
from embedforest.datasets.shards import shard_of
from embedforest.datasets.splitting import SPLITS
from embedforest.features.featuriser import Encoded, Featuriser
from embedforest.features.folds import Folds, uniform
from embedforest.features.rows import Rows
from embedforest.runtime.progress import Progress
from embedforest.runtime.run import Manifest, Run, Stage
from embedforest.stages.fit_features import featuriser_of

KINDS = ("fit", "held_out", "valid", "test")
RANKED_GROUPS = 20_000


def _held_out_bar(parts: list[Part], share: float) -> float:
    """The draw up to which a group is held out, from enough groups to give even a log of few groups its share."""
    draws = np.empty(0)
    for part in parts:
        draws = np.union1d(draws, uniform(part.read(["group"])["group"].to_numpy(), 2))
        if len(draws) >= RANKED_GROUPS:
            break
    return float(np.quantile(draws, share, method="lower"))


def featurised_table(
    featuriser: Featuriser, table: pa.Table, rows: Rows, fold_tables: np.ndarray | None = None
) -> pa.Table:
    """Prepared rows, given both as they are stored and packed. `encoded_of` reads the result."""
    blocks = (slice(at, at + BLOCK_ROWS) for at in range(0, rows.size, BLOCK_ROWS))
    encoded = [
        featuriser.encode(rows.take(block), None if fold_tables is None else fold_tables[block])[1:] for block in blocks
    ]
    ids, bin_indices, linear = map(np.concatenate, zip(*encoded, strict=True))
    kept = [*map(field_name, range(featuriser.inputs.n_bags)), *LABEL_COLUMNS, "segment"]
    columns = {name: table[name] for name in kept if name in table.column_names}
    return table_of(columns | {"ids": ids, "bin_indices": bin_indices, "linear": linear})


def _featurise(
    features: Stage, folder: str, bar: float, by_group: bool, lasting: bool, job: tuple[str, int, Part]
) -> dict[str, int]:
    split, number, part = job
    featuriser, folds, table = featuriser_of(features), Folds(**features.manifest["folds"]), part.read()
    shard = shard_of(featuriser.inputs, folds, table)
    units = shard.labelled.groups if by_group else shard.units
    if lasting and split == "train":
        units = np.where(units == table["row"].to_numpy(), input_hashes(shard), units)
    table = featurised_table(featuriser, table, shard.rows, shard.folds if split == "train" else None)
    if split != "train":
        return {split: write_part(folder, split, number, table)}
    held = uniform(units, 2) <= bar
    roles = {"fit": ~held, "held_out": held}
    return {role: write_part(folder, role, number, table.filter(rows)) for role, rows in roles.items()}


def featurise(run: Run, prepared: Stage, features: Stage, lasting_roles: bool = False) -> Stage:
    """With `lasting_roles` a row has the same role in every run, as a network that is reused needs."""
    forest = run.pipeline.forest
    share = forest.held_out_share if forest.rows == "held_out" else 0.0

    def work(folder: str, progress: Progress) -> Manifest:
        jobs = [(split, n, part) for split in SPLITS for n, part in enumerate(parts_of(prepared, split))]
        sizes = {kind: [0] * len(prepared.manifest["parts"]["train"]) for kind in KINDS}
        # Without data.group, a row's group is itself.
        by_group = run.pipeline.data.group is not None or features.manifest["folds"]["field"] is None
        bar = _held_out_bar(parts_of(prepared, "train"), share) if by_group and share and not lasting_roles else share
        write = partial(_featurise, features, folder, bar, by_group, lasting_roles)
        written = run.resumable_map("featurise", write, jobs, [part.rows for *_, part in jobs], progress, folder)
        for (_, number, _), rows in zip(jobs, written, strict=True):
            for kind, count in rows.items():
                sizes[kind][number] = count
        return {"parts": sizes}

    return run.stage("featurise", [features, share, lasting_roles], work)


def encoded_of(featuriser: Featuriser, table: pa.Table) -> Encoded:
    """A featurised part as it was encoded. Grams are cheaper to make again than to store."""
    return Encoded(
        featuriser.tokenise(packed_rows(table, featuriser.inputs.n_bags)),
        matrix_of(table, "ids", np.int32),
        matrix_of(table, "bin_indices", np.uint8),
        matrix_of(table, "linear", np.float32),
    )
