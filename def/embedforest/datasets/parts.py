"""The Parquet parts that stages hand on, and how their rows are sharded among workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embedforest import storage
from embedforest.features.rows import Rows, rows_of
from embedforest.runtime.stage import Output
from embedforest.tables.columns import column_matrix, decoded, matrix_column
from embedforest.tasks.target import WeightedLabels

LABEL_COLUMNS = ["label", "weight", "group"]
BLOCK_ROWS = 16_384  # taken through the kernels at a time
MAX_STOPPING_ROWS = 500_000  # early stopping reads the first so many validation rows, which are a random sample


class Part(NamedTuple):
    """Rows `begin` to `end` of a file."""

    url: str
    begin: int
    end: int

    @property
    def rows(self) -> int:
        return self.end - self.begin

    def read(self, columns: list[str] | None = None) -> pa.Table:
        return storage.read_table(self.url, columns).slice(self.begin, self.rows)


@dataclass(frozen=True, kw_only=True)
class Sharded(Output):
    part_rows: dict[str, list[int]]  # for each kind of row, how many each shard has; an empty part has no file


def part_name(kind: str, number: int) -> str:
    return f"{kind}-{number:05}.parquet"


def parts_of(stage: Sharded, *kinds: str) -> list[Part]:
    sizes = stage.part_rows
    shards = range(len(sizes[kinds[0]]))
    return [Part(stage.url(part_name(k, n)), 0, sizes[k][n]) for n in shards for k in kinds if sizes[k][n]]


def write_part(folder: str, kind: str, number: int, table: pa.Table) -> int:
    if table.num_rows:
        storage.write_table(f"{folder}/{part_name(kind, number)}", table)
    return table.num_rows


def total_rows(parts: Sequence[Part]) -> int:
    return sum(part.rows for part in parts)


def rank_shard(parts: Sequence[Part], rank: int, size: int, limit: int | None = None) -> list[Part]:
    """One of `size` equal shards of the first `limit` rows. A shard ends where a group does, so groups stay whole."""
    total = min(total_rows(parts), limit or total_rows(parts))
    taken, start = [], 0
    for part in parts:
        cuts = np.clip([total * rank // size - start, total * (rank + 1) // size - start], 0, part.rows)
        if cuts[0] < cuts[1] and cuts.tolist() != [0, part.rows]:
            groups = part.read(["group"])["group"].to_numpy()
            starts = np.flatnonzero(np.concatenate([[True], groups[1:] != groups[:-1], [True]]))
            cuts = starts[np.searchsorted(starts, cuts)]
        if cuts[0] < cuts[1]:
            taken.append(Part(part.url, part.begin + int(cuts[0]), part.begin + int(cuts[1])))
        start += part.rows
    return taken


def first_parts(parts: Sequence[Part], rows: int) -> list[Part]:
    """About the first so many rows, in whole groups. They are a random sample, since every part is one."""
    return rank_shard(parts, 0, 1, rows)


def stopping_parts(stage: Sharded) -> list[Part]:
    return first_parts(parts_of(stage, "valid"), MAX_STOPPING_ROWS)


def table_of(columns: Mapping[str, Any]) -> pa.Table:
    """Matrices become one binary column each; Parquet can't hold one without columns, so those are left out."""
    return pa.table(
        {
            name: matrix_column(column) if getattr(column, "ndim", 1) == 2 else column
            for name, column in columns.items()
            if getattr(column, "shape", ())[1:] != (0,)
        }
    )


def matrix_of(table: pa.Table, name: str, dtype: type[np.generic]) -> np.ndarray:
    return column_matrix(table[name], dtype) if name in table.column_names else np.empty((table.num_rows, 0), dtype)


def field_name(field: int) -> str:
    return f"field_{field}"


def packed_rows(table: pa.Table, n_fields: int) -> Rows:
    """The first `n_fields` fields, which are stored as canonical strings, the numbers and the vectors."""
    strings = [decoded(table[field_name(field)]) for field in range(n_fields)]
    return rows_of(strings, matrix_of(table, "numbers", np.float32), matrix_of(table, "vectors", np.float32))


def weighted_labels_of(*tables: pa.Table) -> WeightedLabels:
    kinds = (np.float32, np.float32, np.uint64)
    return WeightedLabels(
        *(
            np.concatenate([np.empty(0, kind), *(table[name].to_numpy() for table in tables)])
            for name, kind in zip(LABEL_COLUMNS, kinds, strict=True)
        )
    )
