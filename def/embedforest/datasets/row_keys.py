"""Recognising a row in a later run, whichever file and place it then has."""

import numpy as np

from embedforest.datasets.shards import Shard
from embedforest.features.rows import Inputs, vector_hashes
from embedforest.features.text import mix


def input_hashes(inputs: Inputs, shard: Shard) -> np.ndarray:
    """A hash of each row's inputs. Its label is left out, so that choosing rows by it can't bias their labels."""
    numbers = shard.rows.numbers[:, : inputs.n_own_numbers]  # its history changes as the window moves
    bits = np.where(np.isnan(numbers), np.float32(np.inf), numbers).view(np.uint32)
    hashes = np.zeros(shard.rows.size, np.uint64)
    vectors = [vector_hashes(shard.rows.vectors)] if shard.rows.vectors.size else []
    for column in (*shard.value_hashes.T, *bits.T, *vectors):
        hashes = mix(hashes + column, np.uint64(0))
    return hashes
