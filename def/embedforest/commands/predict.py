"""Scoring files of any size into one Parquet file, in input order."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, starmap
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from embedforest import storage
from embedforest.commands.predict_history import log_files, replaying
from embedforest.datasets.history.replay import FromReplay, JobHistory
from embedforest.errors import InputError
from embedforest.history import staleness
from embedforest.model.model import Model
from embedforest.outputs import require_replaceable
from embedforest.runtime.limits import local_cores
from embedforest.runtime.progress import showing_progress
from embedforest.runtime.run import open_executor
from embedforest.tables.columns import Column
from embedforest.tables.listing import would_list
from embedforest.tables.names import match_columns
from embedforest.tables.sources import (
    Piece,
    SourceFile,
    check_columns,
    find_files,
    naming,
    partition_pieces,
    read_piece,
)
from embedforest.tracking.registry import MLFLOW_SCHEMES, load

JOB_ROWS, BATCH_ROWS, EXPLAINED_ROWS = 500_000, 65_536, 4_096
MARK = "embedforest.predictions"  # a key in the Parquet footer
Job = tuple[Sequence[Piece], JobHistory | None]


def _outputs(model: Model, explain: bool, table: Any, threads: int = 1) -> dict[str, Column]:
    outputs: dict[str, Column] = {**model.predict_columns(table, threads=threads)}
    if explain:
        explained = model.explain(table, threads=threads).to_arrow()
        outputs |= zip(explained.column_names, explained.columns, strict=True)
    return outputs


def _scored(model: Model, explain: bool, kept: pa.Schema, threads: int, job: Job) -> Iterator[pa.Table]:
    pieces, with_history = job[0], job[1].appender() if job[1] else None
    for piece in pieces:
        for table in read_piece(piece, model.columns + kept.names, EXPLAINED_ROWS if explain else BATCH_ROWS):
            with naming(piece.url):
                carried = {field.name: table[field.name].cast(field.type) for field in kept}
                yield pa.table(
                    carried | _outputs(model, explain, with_history(table) if with_history else table, threads)
                )


def _score_job(model: Model, explain: bool, kept: pa.Schema, job: Job) -> tuple[list[pa.Table], set[str]]:
    """A worker's warnings wouldn't reach the user, so they are returned."""
    with staleness.collecting() as stale:
        return list(_scored(model, explain, kept, 1, job)), stale


def _warning_here(tables: list[pa.Table], stale: set[str]) -> list[pa.Table]:
    for message in stale:
        staleness.warn(message)
    return tables


def files_for(model: Model, source: str, keep: Sequence[str] = (), header: Sequence[str] = ()) -> list[SourceFile]:
    """The files of `source`, checked for the model's columns. Headerless ones are read as the training files were."""
    columns = [*model.columns, *keep]
    files = find_files(source, expected=columns, headers=[header] if header else model.featuriser.inputs.headers)
    if not any(file.size for file in files):
        raise InputError(f"{source} is empty: it has 0 bytes.")
    check_columns(files, columns)
    return files


def _kept_schema(files: Sequence[SourceFile], keep: Sequence[str]) -> pa.Schema:
    schemas = []
    for file in {id(file.schema): file for file in files if file.rows}.values():
        matches = match_columns(file.schema.names, keep, file.url)
        schemas.append(pa.schema([(name, file.schema.field(found).type) for name, found in matches.items()]))
    try:
        return pa.unify_schemas(
            schemas or [pa.schema([(name, pa.null()) for name in keep])], promote_options="permissive"
        )
    except pa.ArrowException as error:
        raise InputError(f"The input files disagree on the type of a --keep column: {error}") from None


def _mark(schema: pa.Schema, rows: int) -> str:
    """It no longer fits once a user has added columns or rows to the file."""
    return json.dumps({"columns": schema.names, "rows": rows})


def _holds_predictions(schema: pa.Schema, url: str) -> bool:
    """Release 0.1.0 left no mark, so its files are known by having just the columns that would be written now."""
    with storage.reading(url) as file:
        try:
            parquet = pq.ParquetFile(file)
        except pa.ArrowInvalid:
            return False
        found, footer = parquet.schema_arrow, parquet.metadata
    if mark := (footer.metadata or {}).get(MARK.encode()):
        return mark.decode() == _mark(found, footer.num_rows)
    return found.names == schema.names and not found.metadata


def _check_out(out: str, location: str, source: str, files: Sequence[SourceFile], schema: pa.Schema) -> None:
    hard_linked = os.path.exists(out) and storage.is_local(source) and any(os.path.samefile(out, f.url) for f in files)
    if hard_linked or would_list(source, out):
        raise InputError(
            f"--out {out} is one of the input files, or would be read as one the next time. "
            f"Choose a place outside {source}."
        )
    folder = None if location.startswith(MLFLOW_SCHEMES) else storage.canonical(storage.absolute(location))
    if folder and storage.canonical(out).startswith(f"{folder}/"):
        raise InputError(f"--out {out} lies in the model's folder, so rows would be shipped with it. Choose another.")
    require_replaceable(out, partial(_holds_predictions, schema))


def predict_files(
    location: str,
    source: str,
    out: str,
    keep: Sequence[str] = (),
    workers: int = 1,
    header: Sequence[str] = (),
    explain: bool = False,
    history: str | None = None,
) -> int:
    """Write the `keep` columns and the predictions to `out`, which appears only when whole. Returns the rows."""
    if re.search(r"\.([ct]sv|jsonl?|txt|xlsx)(\.\w+)?$", out.lower()):
        raise InputError(f"--out {out} would hold Parquet, whatever its name says. End the name in .parquet.")
    model, keep = load(location), list(dict.fromkeys(keep))
    files = files_for(model, source, keep, header)
    empty = pa.table(_outputs(model, explain, {name: [] for name in model.columns}))
    if clash := set(keep) & set(empty.column_names):
        raise InputError(f"--keep {clash.pop()} would clash with the output's own column. Rename it in the input.")
    kept, pieces = _kept_schema(files, keep), partition_pieces(files, BATCH_ROWS if explain else JOB_ROWS, workers)
    schema, total, done = pa.schema([*kept, *empty.schema]), sum(file.rows for file in files), 0
    _check_out(out, location, source, files, schema)
    log = log_files(model, history, out, header) if history else None
    with (
        open_executor(workers) as executor,
        showing_progress("predict") as progress,
        replaying(model, log, pieces, out, executor, progress) as histories,
        storage.writing(out) as file,
    ):
        model, jobs = (
            model if log is None else replace(model, history=FromReplay()),
            list(zip(pieces, histories, strict=True)),
        )
        results: Iterable[Iterable[pa.Table]] = (_scored(model, explain, kept, local_cores(), job) for job in jobs)
        if workers > 1:
            results = starmap(_warning_here, executor.map(partial(_score_job, model, explain, kept), jobs))
        with pq.ParquetWriter(file, schema, use_dictionary=[*keep, "predicted_class"]) as writer:
            for table in chain.from_iterable(results):
                writer.write_table(table)
                done += table.num_rows
                progress("predict", done, max(done, total))
            writer.add_key_value_metadata({MARK: _mark(schema, done)})
    return done
