"""Scoring featurised rows with several models at once."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from embedforest.datasets.parts import first_parts, parts_of
from embedforest.features.embedding import EMBEDDING_BINS, embed_encoded
from embedforest.features.featuriser import Encoded
from embedforest.features.quantising import quantise_affine
from embedforest.model.baseline import Baseline
from embedforest.model.model import Model
from embedforest.model.segments import SegmentMix
from embedforest.runtime.run import Stage
from embedforest.stages.featurise import encoded_of

BLOCK_ROWS = 8_192
Scorer = Model | Baseline


def first_rows(featurised: Stage, split: str, rows: int) -> pa.Table:
    """A random sample of whole groups, since every part is one."""
    return pa.concat_tables(part.read() for part in first_parts(parts_of(featurised, split), max(rows, 1)))


def _blocks(scorer: Scorer, table: pa.Table) -> Iterator[tuple[slice, Encoded]]:
    for at in range(0, table.num_rows, BLOCK_ROWS):
        yield slice(at, at + BLOCK_ROWS), encoded_of(scorer.featuriser, table.slice(at, BLOCK_ROWS))


def _stack(model: Model, encoded: Encoded) -> tuple[np.ndarray, np.ndarray | float]:
    """The stacking vector's bin indices, and the head's score."""
    if model.embedding is None:
        return encoded.bin_indices, 0.0
    values, n_head = embed_encoded(model.embedding, encoded), len(model.embedding.head_bias)
    bin_indices = np.pad(encoded.bin_indices, ((0, 0), (0, values.shape[1])))
    quantise_affine(values, model.embedding_scale, EMBEDDING_BINS, bin_indices, encoded.bin_indices.shape[1])
    return bin_indices, values[:, -n_head:] if n_head else 0.0


def stack_bin_indices(model: Model, table: pa.Table) -> np.ndarray:
    return np.concatenate([_stack(model, encoded)[0] for _, encoded in _blocks(model, table)])


def raw_scores(scorers: Sequence[Scorer], table: pa.Table) -> list[np.ndarray]:
    """Each scorer's float32 (rows, outputs). Rows are tokenised once, and embedded once for each distinct embedding."""
    scores = [np.empty((table.num_rows, scorer.target.n_outputs), np.float32) for scorer in scorers]
    for rows, encoded in _blocks(scorers[0], table):
        stacks = {}
        for scorer, out in zip(scorers, scores, strict=True):
            if isinstance(scorer, Baseline):
                out[rows] = scorer.score_encoded(encoded)
                continue
            if id(scorer.embedding) not in stacks:
                stacks[id(scorer.embedding)] = _stack(scorer, encoded)
            bin_indices, head = stacks[id(scorer.embedding)]
            raw = (
                scorer.forest.predict_binned(bin_indices)
                + scorer.linear_weight * encoded.linear
                + scorer.head_weight * head
            )
            if isinstance(scorer, SegmentMix):
                for name, own_rows in scorer.rows_by_name(table["segment"][rows]):
                    raw[own_rows] += scorer.own[name].predict_binned(bin_indices[own_rows])
            out[rows] = raw
    return scores
