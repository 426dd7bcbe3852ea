"""A sample of a log, with the columns of text files given the types that Parquet would have had."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.tables.columns import as_strings, decoded, is_list, is_string
from embedforest.tables.listing import partition_values
from embedforest.tables.sources import Piece, SourceFile, partition_pieces, read_piece
from embedforest.tables.spellings import parse_numbers

SAMPLE_JOBS, SAMPLE_ROWS, SAMPLE_VALUES = 8, 48_000, 1 << 24
SCANNED_VALUES = 1 << 23  # the most that are read from one job


def _batches(job: list[Piece], columns: Sequence[str] | None, rows: int) -> Iterator[pa.Table]:
    for piece in job:
        for table in read_piece(piece, columns, min(rows, 65_536)):
            yield table
            if (rows := rows - table.num_rows) <= 0:
                return


def spread_sample(files: Sequence[SourceFile], columns: Sequence[str] | None = None, typed: bool = True) -> pa.Table:
    """Rows from several places in the log, in its order. Only columns that all of them have are kept.

    Unless `typed`, the numbers in text files stay text.
    """
    width = max(len(columns or file.schema) for file in files) or 1
    wanted, scanned = min(SAMPLE_ROWS, SAMPLE_VALUES // width), max(SCANNED_VALUES // max(width, 16), 1)
    jobs, rng = partition_pieces(files, max(wanted // SAMPLE_JOBS, 1), workers=1), np.random.default_rng(0)
    if len(jobs) > SAMPLE_JOBS and sum(file.rows for file in files) > wanted:
        jobs = [jobs[number] for number in np.linspace(0, len(jobs) - 1, SAMPLE_JOBS).astype(int)]
    kept = wanted / max(sum(min(sum(piece.rows for piece in job), scanned) for job in jobs), 1)
    tables = [
        pa.table([decoded(column) for column in table.columns], table.column_names).filter(
            rng.random(len(table)) < kept
        )
        for job in jobs
        for table in _batches(job, columns, scanned)
    ]
    if not tables:
        raise InputError(f"{files[0].url} has no rows.")
    sampled = [piece.file for job in jobs for piece in job]
    untyped = {key for file in sampled for key in partition_values(file.url)}
    any_text, everywhere = any(file.text for file in sampled), set.intersection(*(set(t.column_names) for t in tables))
    return pa.table(
        {
            name: _joined([table.select([name]) for table in tables], any_text or name in untyped, typed)
            for name in tables[0].column_names
            if name in everywhere
        }
    )


def _joined(parts: list[pa.Table], untyped: bool, typed: bool) -> pa.Array:
    name = parts[0].column_names[0]
    try:
        column = decoded(pa.concat_tables(parts, promote_options="permissive")[0])
    except pa.ArrowException:  # the type drifts between files, and text holds every type
        lists = any(is_list(part[0].type) for part in parts)
        try:
            column = pa.concat_arrays([as_strings(part[0], name, lists=lists) for part in parts])
        except InputError:
            return pa.nulls(sum(map(len, parts)), pa.struct([]))
        untyped = True
    return _typed(column, name) if typed and untyped and is_string(column.type) else column


def _typed(strings: pa.Array, name: str) -> pa.Array:
    """Numbers, unless that would lose something: leading zeros, digits past 2^53, or the words true and false."""
    if pc.any(pc.match_substring_regex(strings, r"(?i)^\s*(-?0\d+|\d{16,}|true|false)\s*$")).as_py():
        return strings
    with suppress(InputError):
        numbers = parse_numbers(strings, name)
        if not pc.any(pc.match_substring_regex(strings, r"(?i)\.|\de|inf")).as_py():
            return pc.if_else(pc.is_nan(numbers), None, numbers).cast(pa.int64())
        return numbers
    return strings
