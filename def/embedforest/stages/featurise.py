"""Stage 3: write every row's plain columns as byte codes, and give each training row its role.

A `fit` row trains the embeddings. A `held_out` row doesn't, so the forest can judge the embeddings on it.
"""

from functools import partial

import numpy as np
import pyarrow as pa

from embedforest.features.featuriser import Encoded, Featuriser
from embedforest.features.rows import Rows
from embedforest.features.slots import Slots, uniform
from embedforest.reporting.progress import Report
from embedforest.stages.fit_features import featuriser_of
from embedforest.stages.parts import (
    BLOCK_ROWS,
    TRUTH,
    Part,
    field_name,
    matrix_of,
    packed_rows,
    parts_of,
    table_of,
    write_part,
)
from embedforest.stages.prepare import SPLITS
from embedforest.stages.row_keys import input_hashes
from embedforest.stages.run import Manifest, Run, Stage
from embedforest.stages.shards import shard_of

KINDS = ("fit", "held_out", "valid", "test")


def _held_out(units: np.ndarray, share: float, local_units: bool) -> np.ndarray:
    """Units that lie within one shard are ranked there, so that even a tiny log has rows of both roles."""
    draws = uniform(units, 2)
    return draws <= (np.quantile(draws, share, method="lower") if local_units and share else share)


def featurised_table(featuriser: Featuriser, table: pa.Table, rows: Rows, views: np.ndarray | None = None) -> pa.Table:
    """Prepared rows, given both as they are stored and packed. `encoded_of` reads the result."""
    blocks = (slice(at, at + BLOCK_ROWS) for at in range(0, rows.size, BLOCK_ROWS))
    encoded = [featuriser.encode(rows.take(block), None if views is None else views[block])[1:] for block in blocks]
    ids, codes, linear = map(np.concatenate, zip(*encoded, strict=True))
    kept = [*map(field_name, range(featuriser.inputs.n_bags)), *TRUTH, "segment"]
    columns = {name: table[name] for name in kept if name in table.column_names}
    return table_of(columns | {"ids": ids, "codes": codes, "linear": linear})


def _featurise(
    features: Stage, folder: str, share: float, ranking: bool, lasting: bool, job: tuple[str, int, Part]
) -> dict[str, int]:
    split, number, part = job
    featuriser, slots, table = featuriser_of(features), Slots(**features.manifest["slots"]), part.read()
    shard = shard_of(featuriser.inputs, slots, table)
    units = shard.truth.groups if ranking else shard.units
    if lasting and not ranking and split == "train":
        units = np.where(units == table["row"].to_numpy(), input_hashes(shard), units)
    table = featurised_table(featuriser, table, shard.rows, shard.slots if split == "train" else None)
    if split != "train":
        return {split: write_part(folder, split, number, table)}
    held = _held_out(units, share, not lasting and (ranking or slots.field is None))
    roles = {"fit": ~held, "held_out": held}
    return {role: write_part(folder, role, number, table.filter(rows)) for role, rows in roles.items()}


def featurise(run: Run, prepared: Stage, features: Stage, lasting_roles: bool = False) -> Stage:
    """With `lasting_roles` a row has the same role in every run, as a network that is reused needs."""
    forest = run.pipeline.forest
    share = forest.held_out_share if forest.rows == "held_out" else 0.0

    def work(folder: str, report: Report) -> Manifest:
        jobs = [(split, n, part) for split in SPLITS for n, part in enumerate(parts_of(prepared, split))]
        sizes = {kind: [0] * len(prepared.manifest["parts"]["train"]) for kind in KINDS}
        write = partial(_featurise, features, folder, share, run.pipeline.task == "ranking", lasting_roles)
        written = run.resumable_map("featurise", write, jobs, [part.rows for *_, part in jobs], report, folder)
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
        matrix_of(table, "codes", np.uint8),
        matrix_of(table, "linear", np.float32),
    )
