"""The largest segments' own trees: boosted from the global model's scores, on the tabular columns of their own rows.

They stop early on a fifth of those rows, which leaves the validation rows to weigh and judge the mix.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest import storage
from embedforest.datasets.parts import (
    LABEL_COLUMNS,
    Part,
    first_parts,
    matrix_of,
    parts_of,
    table_of,
    total_rows,
    weighted_labels_of,
)
from embedforest.datasets.stage_outputs import (
    Segments,
)
from embedforest.features.folds import uniform
from embedforest.forests.engines import boosting_engine, fit_forest
from embedforest.forests.trainer import BinnedPart, BinnedRows, ForestJob
from embedforest.model.model import Model
from embedforest.runtime.run import Run
from embedforest.runtime.stage import RowCount, Stage, Workspace, scratch
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.selection.candidates import Candidate, Candidates, two_step_name
from embedforest.selection.scoring import raw_scores
from embedforest.selection.trained import Trained
from embedforest.tables.columns import decoded
from embedforest.tasks.target import Target
from embedforest.trees import Forest

MIN_ROWS = 200  # a smaller segment gets the global model
MAX_ROWS = 200_000  # a larger one trains on a sample of about so many
COUNTED_ROWS, READ_ROWS = 1_000_000, 20_000_000  # of the training rows: to size the segments, and to find their rows
STOPPING_SHARE, ROUNDS, PATIENCE = 0.2, 500, 20


def _largest(parts: list[Part], count: int) -> dict[str, int]:
    """Training rows by segment, estimated from a sample. Rows without a segment count towards none."""
    sample, sizes = first_parts(parts, COUNTED_ROWS), Counter[str]()
    for part in sample:
        found = decoded(part.read(["segment"])["segment"]).value_counts()
        sizes.update(dict(zip(found.field(0).to_pylist(), found.field(1).to_pylist(), strict=True)))
    del sizes[""]
    scale = total_rows(parts) / total_rows(sample)
    return {name: round(rows * scale) for name, rows in sizes.most_common(count) if rows >= MIN_ROWS}


def _pick_rows(model: Model, shares: dict[str, float], folder: str, job: tuple[int, Part]) -> str | None:
    """Write a share of each segment's rows in a part, with the global model's scores."""
    number, part = job
    table = part.read()
    segment = pc.index_in(decoded(table["segment"]), pa.array(list(shares), pa.large_string())).fill_null(-1).to_numpy()
    kept = uniform(table["group"].to_numpy(), 4) < np.array([*shares.values(), 0])[segment]
    if not kept.any():
        return None
    table = table.filter(kept)
    columns = {name: table[name] for name in (*LABEL_COLUMNS, "bin_indices")} | {"number": segment[kept]}
    url = scratch(folder, f"rows-{number:05}.parquet")
    storage.write_table(url, table_of(columns | {"offset": raw_scores([model], table)[0]}))
    return url


def _binned_rows(table: pa.Table) -> BinnedRows:
    bin_indices = BinnedPart(table.num_rows, partial(matrix_of, table, "bin_indices", np.uint8))
    return BinnedRows([bin_indices], weighted_labels_of(table), matrix_of(table, "offset", np.float32))


def _boost(settings: dict[str, Any], target: Target, urls: list[str], folder: str, number: int) -> str | None:
    """The file of a segment's trees, unless none helped."""
    table = pa.concat_tables(storage.read_table(url).filter(pc.field("number") == number) for url in urls)
    stopping = uniform(table["group"].to_numpy(), 5) < STOPPING_SHARE
    if stopping.all() or not stopping.any():
        return None
    train, valid = _binned_rows(table.filter(~stopping)), _binned_rows(table.filter(stopping))
    forest, *_ = fit_forest(
        ForestJob(name="segment", target=target, train=train, valid=valid, **settings), WorkerGroup()
    )
    if not forest.n_trees:
        return None
    storage.write_arrays(f"{folder}/own-{number:03}.npz", forest.to_arrays())
    return f"own-{number:03}.npz"


@dataclass(frozen=True)
class BoostSegments(Stage[Segments]):
    """The global model is the two-step or hardened three-step one that is best on validation rows."""

    count: int
    engine: str
    forest_rows: str
    seed: int
    trained: Trained

    def work(self, workspace: Workspace) -> Segments:
        trained, folder = self.trained, workspace.folder
        candidates, models = Candidates(trained, self.forest_rows, servable=False), dict[str, Candidate[Model]]()
        for engine in trained.forests:
            (start,) = candidates.two_step(engine)
            models |= {two_step_name(engine): start} | candidates.three_step(engine, start)
        hard = [name for name, each in models.items() if isinstance(each.scorer.forest, Forest)]
        best = min(hard, key=lambda name: models[name].valid_loss)
        model, everything = models[best].scorer, parts_of(trained.featurised, "fit", "held_out")
        sizes, parts = _largest(everything, self.count), first_parts(everything, READ_ROWS)
        if not sizes or not model.featuriser.n_columns:
            return Segments(rows_used={}, global_model=best, own={})
        read = total_rows(parts) / total_rows(everything)
        pick = partial(_pick_rows, model, {name: MAX_ROWS / (rows * read) for name, rows in sizes.items()}, folder)
        urls = workspace.map("pick segments' rows", pick, list(enumerate(parts)), [part.rows for part in parts])
        settings = {
            "engine": self.engine,
            "bin_counts": model.featuriser.bin_counts,
            "params": {},
            "rounds": ROUNDS,
            "patience": PATIENCE,
            "seed": self.seed,
            "has_fields": bool(model.featuriser.inputs.fields),
            "monotone": model.featuriser.inputs.monotone_numbers,
        }
        boost = partial(_boost, settings, model.target, list(filter(None, urls)), folder)
        files = workspace.map("boost segments", boost, range(len(sizes)), list(sizes.values()))
        own = {name: (sizes[name], file) for name, file in zip(sizes, files, strict=True) if file}
        searched = RowCount(total_rows(parts), total_rows(everything))
        return Segments(rows_used={"searched": searched}, global_model=best, own=own)


def train_segments(run: Run, trained: Trained) -> Segments | None:
    pipeline, forest, count = run.pipeline, run.pipeline.forest, run.pipeline.blends.segments
    if not (pipeline.data.segment and pipeline.blends.enabled and count):
        return None
    stage = BoostSegments(count, boosting_engine(forest), forest.rows, pipeline.seed, replace(trained, terms={}))
    return stage.run(run, "segments")
