"""Stage 5: stream the whole stacking vector to storage as bin indices (equation 3), for the rows the forest reads."""

from functools import partial

import numpy as np
import pyarrow as pa

from embedforest import spec, storage
from embedforest.datasets.parts import (
    BLOCK_ROWS,
    LABEL_COLUMNS,
    Part,
    matrix_of,
    parts_of,
    stopping_parts,
    table_of,
    write_part,
)
from embedforest.features.embedding import EMBEDDING_BINS, embed_encoded
from embedforest.features.quantising import affine_scale, quantise_affine
from embedforest.features.rows import Inputs
from embedforest.runtime.progress import Progress
from embedforest.runtime.run import Manifest, Run, Stage
from embedforest.stages.featurise import encoded_of
from embedforest.stages.fit_features import schema_of
from embedforest.stages.network import EMBEDDINGS, network_of
from embedforest.stages.prepare import inputs_of


def hidden_columns(pipeline: spec.Pipeline, inputs: Inputs) -> int:
    """How many tabular columns, from the first, the embedding trees see only through their embedding."""
    return len(inputs.number_names) * (pipeline.network.numbers == "embedded")


def stack_bin_counts(tabular_bin_counts: np.ndarray, n_embedded: int) -> np.ndarray:
    return np.append(tabular_bin_counts, np.full(n_embedded, EMBEDDING_BINS))


def _embedded(features: Stage, network: Stage, table: pa.Table) -> np.ndarray:
    return embed_encoded(network_of(network, EMBEDDINGS)[0], encoded_of(schema_of(features), table))


def _embed(
    features: Stage, network: Stage, folder: str, scale: np.ndarray, hidden: int, job: tuple[str, int, Part]
) -> int:
    kind, number, part = job
    table, n_head = part.read(), len(network_of(network, EMBEDDINGS)[0].head_bias)
    tabular, offset = matrix_of(table, "bin_indices", np.uint8), matrix_of(table, "linear", np.float32)
    bin_indices = np.pad(tabular, ((0, 0), (0, scale.shape[1])))
    bin_indices[:, :hidden] = 0  # so that they take no room
    for at in range(0, part.rows, BLOCK_ROWS):
        values = _embedded(features, network, table.slice(at, BLOCK_ROWS))
        quantise_affine(values, scale, EMBEDDING_BINS, bin_indices[at : at + BLOCK_ROWS], tabular.shape[1])
        if n_head:
            offset[at : at + BLOCK_ROWS] = values[:, -n_head:]
    columns = {name: table[name] for name in LABEL_COLUMNS}
    return write_part(folder, kind, number, table_of(columns | {"bin_indices": bin_indices, "offset": offset}))


def embed(run: Run, features: Stage, featurised: Stage, network: Stage) -> Stage:
    def work(folder: str, progress: Progress) -> Manifest:
        train = parts_of(featurised, "held_out" if run.pipeline.forest.rows == "held_out" else "fit")
        parts = {"train": train, "valid": stopping_parts(featurised)}
        scale = affine_scale(_embedded(features, network, train[0].read().slice(0, BLOCK_ROWS)), EMBEDDING_BINS)
        storage.write_arrays(f"{folder}/scale.npz", {"scale": scale})
        jobs = [(kind, number, part) for kind in parts for number, part in enumerate(parts[kind])]
        write = partial(_embed, features, network, folder, scale, hidden_columns(run.pipeline, inputs_of(features)))
        written = iter(run.resumable_map("embed", write, jobs, [part.rows for *_, part in jobs], progress, folder))
        return {"parts": {kind: [next(written) for _ in parts[kind]] for kind in parts}}

    return run.stage("embed", [network], work)


def scale_of(embedded: Stage) -> np.ndarray:
    return embedded.arrays("scale")["scale"]
