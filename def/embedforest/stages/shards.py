"""A part of the prepared rows, with the hashes and slots that features made from labels need."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from embedforest.features.rows import Inputs, Rows, value_hashes
from embedforest.features.slots import Slots
from embedforest.stages.parts import BLOCK_ROWS, TRUTH, Part, field_name, packed_rows, share, truth_of
from embedforest.tasks.metrics import Truth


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


def read_sample(parts: list[Part], rows: int) -> pa.Table:
    """The first rows, which are a random sample. With few and large groups, one part would hold too few of them."""
    return pa.concat_tables(part.read() for part in share(parts, 0, 1, rows)).slice(0, rows)


def read_shard(inputs: Inputs, slots: Slots, part: Part, numbers: bool = True) -> Shard:
    fields = [*map(field_name, range(len(inputs.fields))), *TRUTH, "row", "time"]
    return shard_of(inputs, slots, part.read(None if numbers else fields))


def shard_of(inputs: Inputs, slots: Slots, table: pa.Table) -> Shard:
    rows, truth = packed_rows(table, len(inputs.fields)), truth_of(table)
    whole = value_hashes(rows, len(inputs.text), inputs.n_bags)
    units = slots.units(whole, table["row"].to_numpy(), truth.groups)
    return Shard(rows, truth, whole, units, slots.of(units, table["time"].to_numpy()))
