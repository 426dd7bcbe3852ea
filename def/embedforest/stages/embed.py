"""Stage 5: stream the whole stacking vector to storage as bin indices (equation 3), for the rows the forest reads."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from embedforest import storage
from embedforest.datasets.featurised import encoded_of
from embedforest.datasets.parts import (
    BLOCK_ROWS,
    LABEL_COLUMNS,
    Part,
    matrix_of,
    parts_of,
    stopping_parts,
    table_of,
    total_rows,
    write_part,
)
from embedforest.datasets.stage_outputs import (
    EMBEDDINGS,
    Embedded,
    Featurised,
    FittedFeatures,
    Networks,
)
from embedforest.features.embedding import EMBEDDING_BINS, embed_encoded, stack_encoded
from embedforest.features.quantising import affine_scale
from embedforest.network.layout import hidden_columns
from embedforest.runtime.run import Run
from embedforest.runtime.stage import RowCount, Stage, Workspace


@dataclass(frozen=True)
class Embed(Stage[Embedded]):
    features: FittedFeatures
    featurised: Featurised
    network: Networks
    role: str  # of the training rows to embed
    hidden: int  # see `hidden_columns`

    def _write(self, folder: str, scale: np.ndarray, job: tuple[str, int, Part]) -> int:
        kind, number, part = job
        table, layer, schema = part.read(), self.network.layers(EMBEDDINGS)[0], self.features.schema()
        bin_indices = np.empty((part.rows, schema.n_columns + layer.n_columns), np.uint8)
        offset = matrix_of(table, "linear", np.float32)
        for at in range(0, part.rows, BLOCK_ROWS):
            encoded = encoded_of(schema, table.slice(at, BLOCK_ROWS))
            bin_indices[at : at + BLOCK_ROWS], head = stack_encoded(layer, scale, encoded)
            if len(layer.head_bias):
                offset[at : at + BLOCK_ROWS] = head
        bin_indices[:, : self.hidden] = 0  # so that they take no room
        columns = {name: table[name] for name in LABEL_COLUMNS}
        return write_part(folder, kind, number, table_of(columns | {"bin_indices": bin_indices, "offset": offset}))

    def work(self, workspace: Workspace) -> Embedded:
        train = parts_of(self.featurised, self.role)
        parts = {"train": train, "valid": stopping_parts(self.featurised)}
        sample = encoded_of(self.features.schema(), train[0].read().slice(0, BLOCK_ROWS))
        scale = affine_scale(embed_encoded(self.network.layers(EMBEDDINGS)[0], sample), EMBEDDING_BINS)
        storage.write_arrays(f"{workspace.folder}/scale.npz", {"scale": scale})
        jobs = [(kind, number, part) for kind in parts for number, part in enumerate(parts[kind])]
        write = partial(self._write, workspace.folder, scale)
        written = iter(workspace.resumable_map("embed", write, jobs, [part.rows for *_, part in jobs]))
        used = RowCount(total_rows(train), self.featurised.rows_used["train"].used)
        return Embedded(rows_used={"train": used}, part_rows={k: [next(written) for _ in parts[k]] for k in parts})


def embed(run: Run, features: FittedFeatures, featurised: Featurised, network: Networks) -> Embedded:
    role = "held_out" if run.pipeline.forest.rows == "held_out" else "fit"
    hidden = hidden_columns(run.pipeline.network, features.inputs)
    return Embed(features, featurised, network, role, hidden).run(run, "embed")
