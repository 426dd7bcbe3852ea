"""A part of the prepared rows, with the hashes and folds that features made from labels need."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from embedforest.datasets.parts import (
    BLOCK_ROWS,
    LABEL_COLUMNS,
    Part,
    field_name,
    first_parts,
    matrix_of,
    packed_rows,
    weighted_labels_of,
)
from embedforest.features.folds import Folds
from embedforest.features.rows import Inputs, Rows, hash_values
from embedforest.tasks.target import WeightedLabels

SAMPLE_ROWS = 100_000  # the first training rows, on which the featuriser's choices are made


class Shard(NamedTuple):
    rows: Rows
    labelled: WeightedLabels
    value_hashes: np.ndarray  # each field's hash
    units: np.ndarray
    folds: np.ndarray
    effects: np.ndarray  # float32 (rows, 1): of the training-only columns. Without those it has no column.

    def take(self, which: slice | np.ndarray) -> "Shard":
        return Shard(self.rows.take(which), self.labelled.take(which), *(column[which] for column in self[2:]))

    def blocks(self) -> list["Shard"]:
        return [self.take(slice(at, at + BLOCK_ROWS)) for at in range(0, self.rows.size, BLOCK_ROWS)]


def read_sample(parts: list[Part], rows: int) -> pa.Table:
    """The first rows, which are a random sample. With few and large groups, one part would hold too few of them."""
    return pa.concat_tables(part.read() for part in first_parts(parts, rows)).slice(0, rows)


def read_shard(inputs: Inputs, folds: Folds, part: Part, numbers: bool = True) -> Shard:
    fields = [*map(field_name, range(len(inputs.fields))), *LABEL_COLUMNS, "row", "time"]
    fields += ["effects"] if inputs.counts_effects else []
    return shard_of(inputs, folds, part.read(None if numbers else fields))


def shard_of(inputs: Inputs, folds: Folds, table: pa.Table) -> Shard:
    rows, labelled = packed_rows(table, len(inputs.fields)), weighted_labels_of(table)
    value_hashes = hash_values(rows, len(inputs.text), inputs.n_bags)
    units = folds.units(value_hashes, table["row"].to_numpy(), labelled.groups)
    effects = matrix_of(table, "effects", np.float32)
    return Shard(rows, labelled, value_hashes, units, folds.of(units, table["time"].to_numpy()), effects)
