"""Local folders and object stores behind one interface: every location is a path or URL that fsspec opens."""

import glob
import json
import os
import posixpath
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedforest.errors import InputError

Arrays = dict[str, np.ndarray]


def locate(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system and path of a location. Listings aren't cached, since other processes write there too."""
    if not is_local(url):
        _require_driver(url.partition("://")[0])
    return fsspec.core.url_to_fs(url, use_listings_cache=False)


def _require_driver(scheme: str) -> None:
    try:
        fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"{scheme}:// locations can't be opened here ({str(error).rstrip('.')}). Use a local path or an s3:// URL; "
            "AWS_ENDPOINT_URL points s3:// at any store that speaks S3."
        ) from None


def is_local(url: str) -> bool:
    return "://" not in url


def absolute(location: str | os.PathLike[str], base: str = ".") -> str:
    """A location that means the same in every process; a relative one is taken from the folder `base`."""
    url = os.fspath(location).removeprefix("file://")
    if re.search("://[^/]*:.*@", url):
        raise InputError(
            "A URL holds a password, which would reach logs and MLflow. "
            "Give credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or through a role."
        )
    if not is_local(url):
        return url.rstrip("/")
    joined = os.path.join(base, os.path.expanduser(url))
    if not is_local(joined):
        return joined.rstrip("/")
    # After a link, .. is the parent of the link's target, which the name alone doesn't tell.
    climbed, up, rest = f"{joined}/".rpartition("/../")
    return os.path.abspath(f"{os.path.realpath(climbed + up)}/./{rest}".replace("//", "/") if up else joined)


def canonical(url: str) -> str:
    """One spelling for all the names of a place, whether it exists or not."""
    if is_local(url):
        return os.path.realpath(url)
    fs, path = locate(url)
    return fs.unstrip_protocol(posixpath.normpath(path))


def is_failure(error: BaseException) -> bool:
    """Whether a disk, a network or an object store raised this."""
    library = type(error).__module__.partition(".")[0]
    return isinstance(error, OSError) or library in ("botocore", "aiobotocore", "aiohttp", "fsspec")


def exists(url: str) -> bool:
    fs, path = locate(url)
    return bool(fs.exists(path))


def remove(url: str) -> None:
    fs, path = locate(url)
    if not is_local(url) and glob.has_magic(path):
        remove_files([fs.unstrip_protocol(name) for name in fs.find(path)])
    elif fs.exists(path):
        fs.rm(path, recursive=True)


def remove_files(urls: Sequence[str]) -> None:
    """Files of one file system. fsspec's `rm` is quicker for many, but would read * ? [ in a name as a glob."""
    if not urls:
        return
    fs, paths = locate(urls[0])[0], [locate(url)[1] for url in urls]
    if any(map(glob.has_magic, paths)):
        for path in paths:
            fs.rm_file(path)
    else:
        fs.rm(paths)


def names_in(folder: str) -> list[str]:
    """The files and folders directly in a folder, which need not exist."""
    fs, path = locate(folder)
    inside = [name.rstrip("/") for name in fs.ls(path, detail=False)] if fs.isdir(path) else []
    return sorted(os.path.basename(name) for name in inside if name != path)


def sizes(folder: str) -> dict[str, int]:
    """The bytes of each file under a folder, by its path from there."""
    fs, path = locate(folder)
    return {name.removeprefix(f"{path}/"): info["size"] for name, info in fs.find(path, detail=True).items()}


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
            yield upload
            upload.close()
        except BaseException:
            upload.closed = True  # closing would send the rest
            with suppress(Exception):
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
        np.savez(file, **arrays)


def read_table(url: str, columns: list[str] | None = None) -> pa.Table:
    """One request a column, made from this thread, so that a hung server can be interrupted."""
    with reading(url) as file:
        return pq.ParquetFile(file, pre_buffer=False).read(columns, use_threads=False)


def read_range(url: str, start: int, end: int) -> bytes:
    fs, path = locate(url)
    return fs.cat_file(path, start=start, end=end)


def write_table(url: str, table: pa.Table) -> None:
    with writing(url) as file:
        pq.write_table(table, file, compression="zstd", use_dictionary=False, write_statistics=False)
