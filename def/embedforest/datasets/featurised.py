"""Writing and reading rows that have been through the featuriser."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import pyarrow as pa

from embedforest.datasets.parts import (
    BLOCK_ROWS,
    LABEL_COLUMNS,
    Part,
    field_name,
    matrix_of,
    packed_rows,
    rank_shard,
    table_of,
    total_rows,
    weighted_labels_of,
)
from embedforest.errors import InputError
from embedforest.features.featuriser import Encoded, Featuriser
from embedforest.features.rows import Rows
from embedforest.network.batches import Examples
from embedforest.runtime.worker_group import WorkerGroup

CACHED_ROWS = 250_000  # a worker with no more rows than this keeps them in memory between epochs


def featurised_table(
    featuriser: Featuriser, table: pa.Table, rows: Rows, fold_tables: np.ndarray | None = None
) -> pa.Table:
    """Prepared rows, given both as they are stored and packed. `encoded_of` reads the result."""
    blocks = (slice(at, at + BLOCK_ROWS) for at in range(0, rows.size, BLOCK_ROWS))
    encoded = [
        featuriser.encode(rows.take(block), None if fold_tables is None else fold_tables[block])[1:] for block in blocks
    ]
    ids, bin_indices, linear = map(np.concatenate, zip(*encoded, strict=True))
    kept = [*map(field_name, range(featuriser.inputs.n_bags)), *LABEL_COLUMNS, "segment", "time", "effects"]
    columns = {name: table[name] for name in kept if name in table.column_names}
    return table_of(columns | {"ids": ids, "bin_indices": bin_indices, "linear": linear})


def encoded_of(featuriser: Featuriser, table: pa.Table) -> Encoded:
    """A featurised part as it was encoded. Grams are cheaper to make again than to store."""
    return Encoded(
        featuriser.tokenise(packed_rows(table, featuriser.inputs.n_bags)),
        matrix_of(table, "ids", np.int32),
        matrix_of(table, "bin_indices", np.uint8),
        matrix_of(table, "linear", np.float32),
    )


def example_readers(featuriser: Featuriser, parts: Sequence[Part]) -> list[Callable[[], Examples]]:
    def read(part: Part) -> Examples:
        table = part.read()
        return Examples(encoded_of(featuriser, table), weighted_labels_of(table))

    readers = [partial(read, part) for part in parts]
    return [cache(reader) if total_rows(parts) <= CACHED_ROWS else reader for reader in readers]


def own_parts(parts: Sequence[Part], worker_group: WorkerGroup, step: str) -> list[Part]:
    """This worker's shard of the rows that a network trains on. Every worker must call it, and must get some."""
    own = rank_shard(parts, worker_group.rank, worker_group.size)
    if not all(worker_group.gather(bool(own))):
        raise InputError(
            f"{step} has {total_rows(parts)} rows, too few (or too few groups) for {worker_group.size} worker(s). "
            "Lower network.workers, or train on more rows."
        )
    return own
