"""Scoring files of any size into one Parquet file, in input order."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import pyarrow as pa
import pyarrow.parquet as pq

from embedforest import storage
from embedforest.errors import InputError
from embedforest.reporting.progress import progress
from embedforest.serving.model import Model
from embedforest.serving.saved import load
from embedforest.stages.executor import local_cores, open_executor
from embedforest.tables.sources import Piece, check_columns, deal_pieces, find_files, naming, read_piece

JOB_ROWS, BATCH_ROWS = 500_000, 65_536


def _scored(model: Model, kept: pa.Schema, threads: int, pieces: Sequence[Piece]) -> Iterator[pa.Table]:
    for piece in pieces:
        for table in read_piece(piece, model.columns + kept.names, BATCH_ROWS):
            with naming(piece.url):
                carried = {field.name: table[field.name].cast(field.type) for field in kept}
                yield pa.table(carried | model.predict_columns(table, threads=threads))


@lru_cache(maxsize=1)
def _worker_model(location: str, job_id: int) -> Model:
    return load(location)


def _score_job(location: str, job_id: int, kept: pa.Schema, pieces: Sequence[Piece]) -> list[pa.Table]:
    return list(_scored(_worker_model(location, job_id), kept, 1, pieces))


def predict_files(location: str, source: str, out: str, keep: Sequence[str] = (), workers: int = 1) -> int:
    """Write the `keep` columns and the predictions to `out`, which appears only when whole. Returns the rows."""
    model, files = load(location), find_files(source)
    check_columns(files, [*model.columns, *keep])
    if out in (file.url for file in files):
        raise InputError(f"--out {out} is one of the input files. Choose another name.")
    empty = pa.table(model.predict_columns({name: [] for name in model.columns}))
    if clash := set(keep) & set(empty.column_names):
        raise InputError(f"--keep {clash.pop()} would clash with the output's own column. Rename it in the input.")
    filled = [file for file in files if sum(file.group_rows)] or [f for f in files if set(keep) <= set(f.schema.names)]
    try:
        schemas = [
            pa.schema([file.schema.field(name).with_nullable(True) for name in dict.fromkeys(keep)]) for file in filled
        ]
        kept = pa.unify_schemas(schemas or [pa.schema([])], promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"The input files disagree on the type of a --keep column: {error}") from None
    jobs, total, done = deal_pieces(files, JOB_ROWS), sum(sum(file.group_rows) for file in files), 0
    with open_executor(workers) as executor, progress("predict") as report, storage.writing(out) as file:
        if workers == 1:
            results = (_scored(model, kept, local_cores(), job) for job in jobs)
        else:
            results = executor.map(partial(_score_job, location, id(model), kept), jobs)  # type: ignore[assignment]
        with pq.ParquetWriter(
            file, pa.schema([*kept, *empty.schema]), use_dictionary=[*keep, "predicted_class"]
        ) as writer:
            for table in (table for result in results for table in result):
                writer.write_table(table)
                done += table.num_rows
                report("predict", done, total)
    return done
