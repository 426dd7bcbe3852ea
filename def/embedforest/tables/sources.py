"""Describing users' files from their metadata, dividing them into jobs, and streaming their rows."""

import errno
import lzma
import math
import os
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from embedforest import storage
from embedforest.errors import InputError
from embedforest.tables.delimited import Delimited
from embedforest.tables.listing import list_files, partition_values
from embedforest.tables.names import match_columns
from embedforest.tables.text_files import BLOCK_BYTES, TextLayout, describe_text, inflated, is_compressed, read_text

CLOCK_TICK = 0.02  # seconds; a file's times may not tell apart two writes that are closer
MAX_FETCHED_BYTES = 1 << 28
_LASTING_ERRORS = (errno.ENOENT, errno.EACCES, errno.EBUSY)
_CHANGED = "It changed while it was being read. Run the command again once it is complete."


class SourceFile(NamedTuple):
    url: str
    version: str  # changes whenever the file does
    schema: pa.Schema  # partition columns included; files with equal schemas share one object
    group_rows: tuple[int, ...]  # rows in each row group; for a text file, one estimate
    size: int  # bytes
    text: TextLayout | None  # None for Parquet
    written: float  # when it was last changed, in seconds since 1970

    @property
    def rows(self) -> int:
        """Exact for Parquet, and an estimate for a text file."""
        return sum(self.group_rows)

    @property
    def headerless(self) -> bool:
        return isinstance(self.text, Delimited) and self.text.headerless


class Piece(NamedTuple):
    """A stretch of one file: rows of a Parquet file, or bytes of a text file."""

    file: SourceFile
    start: int
    stop: int
    rows: int  # an estimate for a text file

    @property
    def url(self) -> str:
        return self.file.url


@contextmanager
def naming(url: str) -> Iterator[None]:
    """Add the file's name to any error about its contents. Failures of a disk or network pass through."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{url}: {error}") from None
    except (pa.ArrowException, OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        code = getattr(error, "errno", None)
        if isinstance(error, ConnectionError | TimeoutError) or code not in (None, *_LASTING_ERRORS):
            raise
        # s3fs reports an object that was replaced between two reads as busy.
        raise InputError(f"{url}: {_CHANGED}" if code == errno.EBUSY else f"Can't read {url}: {error}") from None


def _stamp(url: str, file: Any) -> tuple[int, str, float]:
    """An open file's size, version and date. A local file's change time, unlike its mtime, can't be set back."""
    if storage.is_local(url):
        status = os.fstat(file.fileno())
        if abs(time.time() - status.st_ctime) < CLOCK_TICK:
            time.sleep(CLOCK_TICK)
        return status.st_size, f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}", status.st_mtime
    fs, path = storage.locate(url)
    info = getattr(file, "details", None) or fs.info(path)
    written = info["LastModified"].timestamp() if "LastModified" in info else time.time()
    return info["size"], f"{info['size']}:{info.get('ETag') or fs.ukey(path)}", written


def _parquet(file: IO[bytes], at_once: bool = False) -> pq.ParquetFile:
    # Spark's 96-bit times overflow pyarrow's default of nanoseconds, which turns the year 9999 into 1816.
    return pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=at_once, coerce_int96_timestamp_unit="us")


def find_files(
    source: str,
    keep: Callable[[list[str]], list[str]] | None = None,
    *,
    expected: Sequence[str] = (),
    headers: Sequence[Sequence[str]] = (),
) -> list[SourceFile]:
    """The files of a file, folder or glob. `keep` chooses among them before any is opened.

    `expected` names columns by which a text file's header is known, and `headers` stand in where it has none.
    """
    urls = list_files(source)
    shared: dict[Any, Any] = {}

    def describe(url: str) -> SourceFile:
        partition, text = partition_values(url), None
        with naming(url), storage.reading(url) as file:
            size, version, written = _stamp(url, file)
            magic = file.read(4)
            file.seek(0)
            if not size:
                schema, rows = pa.schema([]), []
            elif magic == b"PAR1" or url.lower().endswith((".parquet", ".parq", ".pq")):
                parquet = _parquet(file)
                schema = parquet.schema_arrow.remove_metadata()
                rows = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
            else:
                own = [name for name in expected if name not in partition]
                text, count = describe_text(file, url, size, own, headers)
                schema, rows = text.schema if text else pa.schema([]), [count]
        schema = pa.schema([*schema, *((name, pa.large_string()) for name in partition if name not in schema.names)])
        return SourceFile(
            url, version, shared.setdefault(schema, schema), tuple(rows), size, shared.setdefault(text, text), written
        )

    with ThreadPoolExecutor(1 if storage.is_local(source) else 32) as pool:
        return list(pool.map(describe, keep(urls) if keep else urls))


def check_columns(files: Sequence[SourceFile], columns: Sequence[str]) -> None:
    checked = set()
    for file in files:
        if not (file.rows or file.text) or id(file.schema) in checked:
            continue
        checked.add(id(file.schema))
        advice = (
            " If it has no header row, name its columns in data.header." if isinstance(file.text, Delimited) else ""
        )
        match_columns(file.schema.names, columns, file.url, advice)


def _stretches(file: SourceFile, rows: int, longest: float) -> Iterator[Piece]:
    """A file in the smallest pieces that are worth reading apart."""
    if file.text is not None:
        count = 1 if is_compressed(file.url) else -(-file.rows // rows)
        for a, b in pairwise(range(count + 1)):
            share = file.rows * b // count - file.rows * a // count
            yield Piece(file, file.size * a // count, file.size * b // count, share)
        return
    for end, size in zip(accumulate(file.group_rows), file.group_rows, strict=True):
        count = math.ceil(size / longest)
        for a, b in pairwise(end - size + size * k // count for k in range(count + 1) if size):
            yield Piece(file, a, b, b - a)


def partition_pieces(files: Sequence[SourceFile], rows: int, workers: int = 8) -> list[list[Piece]]:
    """All rows, in order, as jobs of about `rows` rows: a large file is cut up and small ones are joined.

    Reading from the middle of a Parquet row group means decoding it from its start. So a group is cut only as finely
    as it takes to give each of `workers` two jobs, which keeps the time linear in the rows.
    """
    longest = max(rows, sum(file.rows for file in files) / (2 * workers if workers > 1 else 1))
    jobs: list[list[Piece]] = []
    filled = 0
    for piece in (piece for file in files if file.rows for piece in _stretches(file, rows, longest)):
        if not jobs or filled + piece.rows / 2 >= rows:
            jobs.append([])
            filled = 0
        job, filled = jobs[-1], filled + piece.rows
        if job and job[-1].file is piece.file:
            piece = Piece(piece.file, job[-1].start, piece.stop, job.pop().rows + piece.rows)
        job.append(piece)
    return jobs


def _read_parquet(parquet: pq.ParquetFile, piece: Piece, names: list[str], batch_rows: int) -> Iterator[pa.Table]:
    ends = [0, *accumulate(piece.file.group_rows)]
    groups = [group for group, (a, b) in enumerate(pairwise(ends)) if a < b and a < piece.stop and b > piece.start]
    at = ends[groups[0]]
    for batch in parquet.iter_batches(batch_rows, groups, names):
        start = max(piece.start - at, 0)
        if start < batch.num_rows:
            yield pa.Table.from_batches([batch.slice(start, min(piece.stop - at, batch.num_rows) - start)])
        if (at := at + batch.num_rows) >= piece.stop:
            return


def read_piece(piece: Piece, columns: Sequence[str] | None, batch_rows: int) -> Iterator[pa.Table]:
    """A piece's rows, at most `batch_rows` at a time, under the names in `columns`. None reads each unique name."""
    source, present = piece.file, piece.file.schema.names
    unique = (name for name in present if source.schema.get_field_index(name) >= 0)
    matches = match_columns(present, unique if columns is None else columns, source.url)
    with naming(source.url), storage.reading(source.url) as file:

        def check_unchanged() -> None:
            if _stamp(source.url, file)[1] != source.version:
                raise InputError(_CHANGED)

        check_unchanged()
        partition = partition_values(source.url)
        # Each column is a request of its own unless they are fetched together, which holds them all in memory.
        groups_bytes = source.size * (piece.rows + 2 * max(source.group_rows)) / max(source.rows, 1)
        at_once = not storage.is_local(source.url) and min(groups_bytes, source.size) <= MAX_FETCHED_BYTES
        parquet: Any = None if source.text else _parquet(file, at_once)
        stored = (source.text.schema if source.text else parquet.schema_arrow).names
        names = [name for name in matches.values() if name not in partition or name in stored] or stored[:1]
        if source.text:
            stream = inflated(file, source.url, BLOCK_BYTES)
            tables = read_text(file, stream, source.size, source.text, piece.start, piece.stop, names)
        else:
            tables = _read_parquet(parquet, piece, names, batch_rows)
        for table in _checked(tables, check_unchanged):
            for key in partition.keys() & set(matches.values()) - set(names):
                table = table.append_column(key, pa.repeat(pa.scalar(partition[key], pa.large_string()), len(table)))
            table = table.select(list(matches.values())).rename_columns(list(matches))
            yield from (table.slice(start, batch_rows) for start in range(0, len(table), batch_rows))


def _checked(tables: Iterator[pa.Table], check: Callable[[], None]) -> Iterator[pa.Table]:
    """Check after every read. A rewritten file may also fail to parse, and then the change is the cause to name."""
    while True:
        try:
            table = next(tables, None)
        finally:
            check()
        if table is None:
            return
        yield table


def first_rows(files: Sequence[SourceFile], columns: Sequence[str] | None, rows: int) -> pa.Table:
    """Up to `rows` rows from the start of the first file that has any."""
    for file in (file for file in files if file.rows):
        tables = []
        for table in read_piece(Piece(file, 0, file.size if file.text else file.rows, file.rows), columns, rows):
            tables.append(table)
            if sum(map(len, tables)) >= rows:
                break
        if tables:
            return pa.concat_tables(tables).slice(0, rows)
    raise InputError(f"{files[0].url} has no rows.")
