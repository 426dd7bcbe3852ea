"""Telling whether two runs were tested on the same rows, whatever files, order or features they came with."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from embedforest.features.rows import Inputs, rows_of
from embedforest.features.text import mix, tokenise
from embedforest.stages.parts import packed_rows
from embedforest.tables.columns import decoded

TRUTH = "truth"


def _bits(numbers: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(numbers), np.nan, numbers + 0.0).astype(np.float32).view(np.uint32).astype(np.uint64)


def row_digests(inputs: Inputs, rows: pa.Table) -> dict[str, int]:
    """For canonical rows: the sum of a hash of each one's label and weight, and of that with each column's value."""
    labels = decoded(rows["label"])
    if pa.types.is_floating(labels.type):
        truth = _bits(labels.to_numpy())
    else:
        words = rows_of([labels], np.empty((len(labels), 0), np.float32))
        truth = tokenise(words.data, words.spans, 0, 0, 1).whole.ravel()
    truth = mix(truth, _bits(rows["weight"].to_numpy() * rows["impressions"].to_numpy()))
    packed = packed_rows(rows, len(inputs.fields))
    hashes = tokenise(packed.data, packed.spans, len(inputs.text), inputs.n_bags, 1).whole
    names = [f"text {name}" for name in inputs.text] + [f"id {name}" for name in inputs.lists + inputs.category]
    columns = dict(zip(names, hashes.T, strict=True))
    columns |= {f"number {name}": _bits(x) for name, x in zip(inputs.number_names, packed.numbers.T, strict=True)}
    digests = {name: int(mix(np.ascontiguousarray(column), truth).sum()) for name, column in columns.items()}
    return {TRUTH: int(truth.sum())} | digests


def joined_digests(shards: Iterable[Mapping[str, int]]) -> dict[str, str]:
    totals: dict[str, int] = {}
    for digests in shards:
        totals = {name: (totals.get(name, 0) + digest) % 2**64 for name, digest in digests.items()}
    return {name: f"{total:016x}" for name, total in totals.items()}


def difference(first: Mapping[str, str], second: Mapping[str, str]) -> str | None:
    """Why two sets of digests can't be taken for the same rows, if they can't."""
    if first[TRUTH] != second[TRUTH]:
        return "their labels or weights differ"
    shared = [name for name in first if name in second and name != TRUTH]
    if differing := [name for name in shared if first[name] != second[name]]:
        return f"they differ in column {differing[0].partition(' ')[2]!r}"
    return None if shared else "they have no feature in common to tell by"
