"""Local folders and object stores behind one interface: every location is a path or URL that fsspec opens."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

Arrays = dict[str, np.ndarray]


def locate(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system and path of a location. Listings aren't cached, since other processes write there too."""
    return fsspec.core.url_to_fs(url, use_listings_cache=False)


def is_local(url: str) -> bool:
    return "://" not in url


def absolute(location: str | os.PathLike[str], base: str = ".") -> str:
    """A location that means the same in every process; a relative one is taken from the folder `base`."""
    url = os.fspath(location).removeprefix("file://")
    if not is_local(url):
        return url.rstrip("/")
    joined = os.path.join(base, os.path.expanduser(url))
    return os.path.abspath(joined) if is_local(joined) else joined.rstrip("/")


def exists(url: str) -> bool:
    fs, path = locate(url)
    return bool(fs.exists(path))


def remove(url: str) -> None:
    fs, path = locate(url)
    if fs.exists(path):
        fs.rm(path, recursive=True)


def reading(url: str) -> IO[bytes]:
    fs, path = locate(url)
    return fs.open(path, "rb", cache_type="none")


@contextmanager
def writing(url: str) -> Iterator[IO[bytes]]:
    """A file that appears whole when the block ends, or not at all."""
    fs, path = locate(url)
    if is_local(url):
        folder, name = os.path.split(path)
        os.makedirs(folder, exist_ok=True)
        draft = os.path.join(folder, f".{name}.{uuid.uuid4().hex}")
        try:
            with open(draft, "wb") as file:
                yield file
            os.replace(draft, path)
        finally:
            remove(draft)
    else:
        upload = fs.open(path, "wb", autocommit=False)
        try:
            with upload:
                yield upload
        except BaseException:
            upload.discard()
            raise
        upload.commit()


def read_json(url: str) -> Any:
    with reading(url) as file:
        return json.load(file)


def write_json(url: str, value: Any) -> None:
    with writing(url) as file:
        file.write(json.dumps(value, indent=1, allow_nan=False).encode())


def read_arrays(url: str) -> Arrays:
    fs, path = locate(url)
    with fs.open(path, "rb") as file, np.load(file) as arrays:
        return dict(arrays)


def write_arrays(url: str, arrays: Mapping[str, Any]) -> None:
    with writing(url) as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_table(url: str, columns: list[str] | None = None) -> pa.Table:
    with reading(url) as file:
        return pq.ParquetFile(file, pre_buffer=True).read(columns)


def write_table(url: str, table: pa.Table) -> None:
    with writing(url) as file:
        pq.write_table(table, file, compression="zstd", use_dictionary=False, write_statistics=False)
