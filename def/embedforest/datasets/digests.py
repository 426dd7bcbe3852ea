"""Telling whether two runs were tested on the same rows, whatever files, order or features they came with."""

from collections.abc import Iterable, Mapping

import pyarrow as pa

from embedforest.datasets.copies import column_hashes, label_hashes, number_bits
from embedforest.features.rows import Inputs
from embedforest.features.text import mix

LABELS = "truth"


def row_digests(inputs: Inputs, rows: pa.Table) -> dict[str, int]:
    """For canonical rows: the sum of a hash of each one's label and weight, and of that with each column's value."""
    labelled = mix(label_hashes(rows), number_bits(rows["weight"].to_numpy() * rows["impressions"].to_numpy()))
    names = [f"text {name}" for name in inputs.text] + [f"id {name}" for name in inputs.lists + inputs.category]
    names += [f"number {name}" for name in inputs.number_names[: inputs.n_own_numbers]] + [
        f"vector {name}" for name in inputs.vector_kind.columns
    ]
    digests = [int(mix(column, labelled).sum()) for column in column_hashes(inputs, rows)]
    return {LABELS: int(labelled.sum())} | dict(zip(names, digests, strict=True))


def joined_digests(shards: Iterable[Mapping[str, int]]) -> dict[str, str]:
    totals: dict[str, int] = {}
    for digests in shards:
        totals = {name: (totals.get(name, 0) + digest) % 2**64 for name, digest in digests.items()}
    return {name: f"{total:016x}" for name, total in totals.items()}


def difference(first: Mapping[str, str], second: Mapping[str, str]) -> str | None:
    """Why two sets of digests can't be taken for the same rows, if they can't."""
    if first[LABELS] != second[LABELS]:
        return "their labels or weights differ"
    shared = [name for name in first if name in second and name != LABELS]
    if differing := [name for name in shared if first[name] != second[name]]:
        return f"they differ in column {differing[0].partition(' ')[2]!r}"
    return None if shared else "they have no feature in common by which to compare them"
