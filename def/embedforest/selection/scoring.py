"""Scoring featurised rows with several models at once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from embedforest.datasets.featurised import encoded_of
from embedforest.datasets.parts import first_parts, parts_of
from embedforest.datasets.stage_outputs import Featurised
from embedforest.features.featuriser import Encoded
from embedforest.model.baseline import Baseline
from embedforest.model.model import Model
from embedforest.tables.columns import Column

BLOCK_ROWS = 8_192
AnyModel = Model | Baseline


def first_rows(featurised: Featurised, split: str, rows: int) -> pa.Table:
    """A random sample of whole groups, since every part is one."""
    return pa.concat_tables(part.read() for part in first_parts(parts_of(featurised, split), max(rows, 1)))


def other_columns(model: AnyModel, table: pa.Table) -> dict[str, Column]:
    """Of stored rows, which keep one input column that isn't a feature: the segment."""
    return dict.fromkeys(model.other_columns, table["segment"]) if model.other_columns else {}


def _blocks(model: AnyModel, table: pa.Table) -> Iterator[tuple[int, pa.Table, Encoded]]:
    for at in range(0, table.num_rows, BLOCK_ROWS):
        block = table.slice(at, BLOCK_ROWS)
        yield at, block, encoded_of(model.featuriser, block)


def stack_bin_indices(model: Model, table: pa.Table) -> np.ndarray:
    return np.concatenate([model.encoded_batch(encoded, {}).bin_indices for *_, encoded in _blocks(model, table)])


def raw_scores(models: Sequence[AnyModel], table: pa.Table) -> list[np.ndarray]:
    """Each model's float32 (rows, outputs). Rows are tokenised once, and embedded once for each distinct embedding."""
    scores = [np.empty((table.num_rows, model.target.n_outputs), np.float32) for model in models]
    for at, block, encoded in _blocks(models[0], table):
        batches = {}
        for model, out in zip(models, scores, strict=True):
            if isinstance(model, Baseline):
                out[at : at + BLOCK_ROWS] = model.score_encoded(encoded)
                continue
            if id(model.embedding) not in batches:
                batches[id(model.embedding)] = model.encoded_batch(encoded, {})
            batch = replace(batches[id(model.embedding)], other=other_columns(model, block))
            out[at : at + BLOCK_ROWS] = model.score(batch)
    return scores
