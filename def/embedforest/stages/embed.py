"""Stage 5: stream the whole stacking vector to storage as byte codes (equation 3), for the rows the forest reads."""

from functools import partial

import numpy as np
import pyarrow as pa

from embedforest import spec, storage
from embedforest.features.embedding import EMBEDDING_LEVELS, embed_encoded
from embedforest.features.quantising import affine_scale, quantise_affine
from embedforest.features.rows import Inputs
from embedforest.reporting.progress import Report
from embedforest.stages.featurise import encoded_of
from embedforest.stages.fit_features import outline_of
from embedforest.stages.network import EMBEDDINGS, network_of
from embedforest.stages.parts import BLOCK_ROWS, TRUTH, Part, matrix_of, parts_of, stopping_parts, table_of, write_part
from embedforest.stages.prepare import inputs_of
from embedforest.stages.run import Manifest, Run, Stage


def hidden_columns(pipeline: spec.Pipeline, inputs: Inputs) -> int:
    """How many plain columns, from the first, the stack trees see only through their embedding."""
    return len(inputs.number_names) * (pipeline.network.numbers == "embedded")


def stack_levels(plain_levels: np.ndarray, n_embedded: int) -> np.ndarray:
    return np.append(plain_levels, np.full(n_embedded, EMBEDDING_LEVELS))


def _embedded(features: Stage, network: Stage, table: pa.Table) -> np.ndarray:
    return embed_encoded(network_of(network, EMBEDDINGS)[0], encoded_of(outline_of(features), table))


def _embed(
    features: Stage, network: Stage, folder: str, scale: np.ndarray, hidden: int, job: tuple[str, int, Part]
) -> int:
    kind, number, part = job
    table, n_head = part.read(), len(network_of(network, EMBEDDINGS)[0].head_bias)
    plain, offset = matrix_of(table, "codes", np.uint8), matrix_of(table, "linear", np.float32)
    codes = np.pad(plain, ((0, 0), (0, scale.shape[1])))
    codes[:, :hidden] = 0  # so that they take no room
    for at in range(0, part.rows, BLOCK_ROWS):
        values = _embedded(features, network, table.slice(at, BLOCK_ROWS))
        quantise_affine(values, scale, EMBEDDING_LEVELS, codes[at : at + BLOCK_ROWS], plain.shape[1])
        if n_head:
            offset[at : at + BLOCK_ROWS] = values[:, -n_head:]
    columns = {name: table[name] for name in TRUTH}
    return write_part(folder, kind, number, table_of(columns | {"codes": codes, "offset": offset}))


def embed(run: Run, features: Stage, featurised: Stage, network: Stage) -> Stage:
    def work(folder: str, report: Report) -> Manifest:
        train = parts_of(featurised, "held_out" if run.pipeline.forest.rows == "held_out" else "fit")
        parts = {"train": train, "valid": stopping_parts(featurised)}
        scale = affine_scale(_embedded(features, network, train[0].read().slice(0, BLOCK_ROWS)), EMBEDDING_LEVELS)
        storage.write_arrays(f"{folder}/scale.npz", {"scale": scale})
        jobs = [(kind, number, part) for kind in parts for number, part in enumerate(parts[kind])]
        write = partial(_embed, features, network, folder, scale, hidden_columns(run.pipeline, inputs_of(features)))
        written = iter(run.resumable_map("embed", write, jobs, [part.rows for *_, part in jobs], report, folder))
        return {"parts": {kind: [next(written) for _ in parts[kind]] for kind in parts}}

    return run.stage("embed", [network], work)


def scale_of(embedded: Stage) -> np.ndarray:
    return embedded.arrays("scale")["scale"]
