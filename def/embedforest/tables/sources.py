"""Finding users' Parquet files and streaming their rows."""

import glob
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from embedforest import storage
from embedforest.errors import InputError
from embedforest.tables.columns import require_columns


class SourceFile(NamedTuple):
    url: str
    version: str  # changes whenever the file does
    schema: pa.Schema
    group_rows: list[int]  # rows in each row group
    size: int  # bytes

    @property
    def rows(self) -> int:
        return sum(self.group_rows)


class Piece(NamedTuple):
    """Consecutive row groups of one file."""

    url: str
    row_groups: list[int]
    rows: int


@contextmanager
def naming(url: str) -> Iterator[None]:
    """Add the file's name to any error about its contents."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{url}: {error}") from None
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Can't read {url} as Parquet: {error}") from None


def find_files(source: str) -> list[SourceFile]:
    """The files of a file, folder or glob, in name order. Names starting with _ or . are markers, not data."""
    fs, path = storage.locate(source)
    if fs.exists(path):
        found, root = fs.find(path, detail=True), path
    else:
        found, root = {}, path[: next((at for at, c in enumerate(path) if glob.has_magic(c)), 0)].rpartition("/")[0]
        for match, info in fs.glob(path, detail=True).items():
            found |= fs.find(match, detail=True) if info["type"] == "directory" else {match: info}
    names = sorted(
        name
        for name in found
        if not name.endswith("/") and not any(part.startswith(("_", ".")) for part in name[len(root) :].split("/"))
    )
    if not names:
        raise InputError(f"No files found at {source}. Give a Parquet file, a folder of them or a glob.")

    def describe(name: str) -> SourceFile:
        url = name if storage.is_local(source) else fs.unstrip_protocol(name)
        with naming(url), storage.reading(url) as file:
            parquet = pq.ParquetFile(file)
            rows = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        info = fs.info(name) if found[name].get("islink") else found[name]
        version = f"{info['size']}:{info.get('ETag') or info.get('mtime')}"
        return SourceFile(url, version, parquet.schema_arrow, rows, info["size"])

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(describe, names))


def check_columns(files: Sequence[SourceFile], columns: Sequence[str]) -> None:
    for file in files:
        if sum(file.group_rows):
            require_columns(file.schema.names, columns, file.url)


def deal_pieces(files: Sequence[SourceFile], rows: int) -> list[list[Piece]]:
    """All row groups, in order, as jobs of about `rows` rows: a large file is cut up and small ones are joined."""
    jobs: list[list[Piece]] = []
    filled = rows
    for file in files:
        for group, size in enumerate(file.group_rows):
            if not size:
                continue
            if filled >= rows:
                jobs.append([])
                filled = 0
            job = jobs[-1]
            last = job.pop() if job and job[-1].url == file.url else Piece(file.url, [], 0)
            job.append(Piece(file.url, [*last.row_groups, group], last.rows + size))
            filled += size
    return jobs


def read_piece(piece: Piece, columns: Sequence[str] | None, batch_rows: int) -> Iterator[pa.Table]:
    wanted = None if columns is None else list(dict.fromkeys(columns))
    with naming(piece.url), storage.reading(piece.url) as file:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for batch in parquet.iter_batches(batch_rows, piece.row_groups, wanted):
            yield pa.Table.from_batches([batch])


def first_rows(files: Sequence[SourceFile], columns: Sequence[str] | None, rows: int) -> pa.Table:
    """Up to `rows` rows from the start of the first file that has any."""
    for job in deal_pieces(files, rows):
        return next(read_piece(job[0], columns, rows))
    raise InputError(f"{files[0].url} has no rows.")
