"""Stage 5: stream the whole stacking vector to storage as bin indices (equation 3), for the rows the forest reads."""

from functools import partial

import numpy as np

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
from embedforest.features.embedding import EMBEDDING_BINS, embed_encoded, stack_encoded
from embedforest.features.quantising import affine_scale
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


def _embed(
    features: Stage, network: Stage, folder: str, scale: np.ndarray, hidden: int, job: tuple[str, int, Part]
) -> int:
    kind, number, part = job
    table, layer, schema = part.read(), network_of(network, EMBEDDINGS)[0], schema_of(features)
    bin_indices = np.empty((part.rows, schema.n_columns + layer.n_columns), np.uint8)
    offset = matrix_of(table, "linear", np.float32)
    for at in range(0, part.rows, BLOCK_ROWS):
        encoded = encoded_of(schema, table.slice(at, BLOCK_ROWS))
        bin_indices[at : at + BLOCK_ROWS], head = stack_encoded(layer, scale, encoded)
        if len(layer.head_bias):
            offset[at : at + BLOCK_ROWS] = head
    bin_indices[:, :hidden] = 0  # so that they take no room
    columns = {name: table[name] for name in LABEL_COLUMNS}
    return write_part(folder, kind, number, table_of(columns | {"bin_indices": bin_indices, "offset": offset}))


def embed(run: Run, features: Stage, featurised: Stage, network: Stage) -> Stage:
    def work(folder: str, progress: Progress) -> Manifest:
        train = parts_of(featurised, "held_out" if run.pipeline.forest.rows == "held_out" else "fit")
        parts = {"train": train, "valid": stopping_parts(featurised)}
        sample = encoded_of(schema_of(features), train[0].read().slice(0, BLOCK_ROWS))
        scale = affine_scale(embed_encoded(network_of(network, EMBEDDINGS)[0], sample), EMBEDDING_BINS)
        storage.write_arrays(f"{folder}/scale.npz", {"scale": scale})
        jobs = [(kind, number, part) for kind in parts for number, part in enumerate(parts[kind])]
        write = partial(_embed, features, network, folder, scale, hidden_columns(run.pipeline, inputs_of(features)))
        written = iter(run.resumable_map("embed", write, jobs, [part.rows for *_, part in jobs], progress, folder))
        return {"parts": {kind: [next(written) for _ in parts[kind]] for kind in parts}}

    return run.stage("embed", [network], work)


def scale_of(embedded: Stage) -> np.ndarray:
    return embedded.arrays("scale")["scale"]
