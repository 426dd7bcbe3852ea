"""Which inputs the network embeds and how wide, as an `Embedding` whose weights are still zero."""

from itertools import combinations

import numpy as np
from scipy.special import ndtri

from embedforest import spec
from embedforest.features.embedding import EMBEDDING_BINS, Embedding
from embedforest.features.layout import Layout
from embedforest.features.quantising import MISSING
from embedforest.features.rows import Inputs
from embedforest.features.vectors import LANES

EMBEDDED_COLUMNS = 512  # default widths keep all embeddings within this, down to a width of 8
MAX_DOTTED = 8  # dot products are taken among the first so many embeddings


def plan_embedding(
    settings: spec.Network, tabular: Layout, vocabulary_sizes: list[int], sample_bin_indices: np.ndarray
) -> Embedding:
    inputs = tabular.inputs
    id_columns = np.setdiff1d(np.arange(len(inputs.category)), [category for category, _ in tabular.one_hots])
    sizes = [tabular.n_grams] * inputs.n_bags + [vocabulary_sizes[column] + 1 for column in id_columns]
    dense_columns, dense_values = _dense_tables(sample_bin_indices)
    n_number_columns = len(inputs.number_names) + len(tabular.derived.label_free)
    n_numbers = int(np.searchsorted(dense_columns, n_number_columns))
    if not sizes:
        n_numbers = n_numbers or len(dense_columns)
    elif settings.numbers == "stacked" or (settings.numbers is None and n_number_columns < 16):
        n_numbers = 0
    n_embeddings = len(sizes) + bool(n_numbers)
    width = settings.width or int(np.clip(EMBEDDED_COLUMNS // n_embeddings // LANES * LANES, LANES, 32))
    pairs = list(combinations(range(min(n_embeddings, MAX_DOTTED) * settings.dot_products), 2))
    n_head, n_stacked = tabular.n_outputs * settings.head, n_embeddings * width + len(pairs)
    return Embedding(
        table=np.zeros((sum(sizes), width), np.float32),
        first_rows=np.cumsum([0, *sizes])[:-1],
        id_columns=id_columns,
        bias=np.zeros((n_embeddings, width), np.float32),
        number_weights=np.zeros((n_numbers, width), np.float32),
        dense_columns=dense_columns,
        dense_values=dense_values,
        dot_pairs=np.array(pairs, np.int64).reshape(-1, 2),
        head_weights=np.zeros((n_head, n_stacked + len(dense_columns)), np.float32),
        head_bias=np.zeros(n_head, np.float32),
    )


def _dense_tables(bin_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's bin indices as normal scores of their ranks; a second input flags any missing values."""
    columns, tables = [], []
    for column in range(bin_indices.shape[1]):
        counts = np.bincount(bin_indices[:, column], minlength=MISSING + 1)
        known = counts[:MISSING]
        scores = ndtri((np.cumsum(known) - known / 2 + 0.5) / (known.sum() + 1)).clip(-3, 3)
        columns.append(column)
        tables.append(np.append(scores, 0))
        if counts[MISSING]:
            columns.append(column)
            tables.append((np.arange(MISSING + 1) == MISSING) - counts[MISSING] / len(bin_indices))
    return np.array(columns, np.int64), np.array(tables, np.float32).reshape(-1, MISSING + 1)


def hidden_columns(settings: spec.Network, inputs: Inputs) -> int:
    """How many tabular columns, from the first, the embedding trees see only through their embedding."""
    return len(inputs.number_names) if settings.numbers == "embedded" else 0


def stack_bin_counts(tabular_bin_counts: np.ndarray, n_embedded: int) -> np.ndarray:
    return np.append(tabular_bin_counts, np.full(n_embedded, EMBEDDING_BINS))
