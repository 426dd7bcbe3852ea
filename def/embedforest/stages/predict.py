"""Scoring files of any size into one Parquet file, in input order."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from embedforest import storage
from embedforest.errors import InputError
from embedforest.reporting.progress import progress
from embedforest.serving.model import Model
from embedforest.serving.saved import load
from embedforest.stages.executor import local_cores, open_executor
from embedforest.tables.sources import Piece, SourceFile, check_columns, deal_pieces, find_files, naming, read_piece

JOB_ROWS, BATCH_ROWS = 500_000, 65_536


def _scored(model: Model, kept: pa.Schema, threads: int, pieces: Sequence[Piece]) -> Iterator[pa.Table]:
    for piece in pieces:
        for table in read_piece(piece, model.columns + kept.names, BATCH_ROWS):
            with naming(piece.url):
                carried = {field.name: table[field.name].cast(field.type) for field in kept}
                yield pa.table(carried | model.predict_columns(table, threads=threads))


def _score_job(model: Model, kept: pa.Schema, pieces: Sequence[Piece]) -> list[pa.Table]:
    return list(_scored(model, kept, 1, pieces))


def _kept_schema(files: Sequence[SourceFile], keep: Sequence[str]) -> pa.Schema:
    names = dict.fromkeys(keep)
    holders = [file.schema for file in files if set(names) <= set(file.schema.names)]
    schemas = [pa.schema([schema.field(name).with_nullable(True) for name in names]) for schema in holders]
    try:
        return pa.unify_schemas(schemas or [pa.schema([])], promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"The input files disagree on the type of a --keep column: {error}") from None


def predict_files(location: str, source: str, out: str, keep: Sequence[str] = (), workers: int = 1) -> int:
    """Write the `keep` columns and the predictions to `out`, which appears only when whole. Returns the rows."""
    model, files = load(location), find_files(source)
    check_columns(files, [*model.columns, *keep])
    if out in (file.url for file in files):
        raise InputError(f"--out {out} is one of the input files. Choose another name.")
    empty = pa.table(model.predict_columns({name: [] for name in model.columns}))
    if clash := set(keep) & set(empty.column_names):
        raise InputError(f"--keep {clash.pop()} would clash with the output's own column. Rename it in the input.")
    kept, jobs = _kept_schema(files, keep), deal_pieces(files, JOB_ROWS)
    schema, total, done = pa.schema([*kept, *empty.schema]), sum(sum(file.group_rows) for file in files), 0
    with open_executor(workers) as executor, progress("predict") as report, storage.writing(out) as file:
        results: Iterable[Iterable[pa.Table]] = (_scored(model, kept, local_cores(), job) for job in jobs)
        if workers > 1:
            results = executor.map(partial(_score_job, model, kept), jobs)
        with pq.ParquetWriter(file, schema, use_dictionary=[*keep, "predicted_class"]) as writer:
            for table in chain.from_iterable(results):
                writer.write_table(table)
                done += table.num_rows
                report("predict", done, total)
    return done
