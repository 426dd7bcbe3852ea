"""Where acknowledged events are kept: a list of records that every process that shares it reads in the same order."""

import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from embedforest.errors import InputError, RunError
from embedforest.redaction import redacted

REDIS_SCHEMES = ("redis://", "rediss://", "unix://")
RECORDS_A_READ = 8
TIMEOUT_SECONDS = 5.0
_ADVICE = "Repair it, or name another with --state."


class Journal(ABC):
    """A record's *position* is opaque, and later records have later ones. One thread at a time may use a journal."""

    location: str
    start: Any  # the position before any record
    is_remote: bool
    _failures: type[Exception] | tuple[type[Exception], ...]

    @abstractmethod
    def append(self, record: bytes) -> None:
        """The record is stored when this returns."""

    @abstractmethod
    def read(self, after: Any) -> list[tuple[Any, bytes]]:
        """The next few records, with their positions."""

    @abstractmethod
    def trim(self, position: Any) -> None:
        """Delete the records before this one."""

    @contextmanager
    def failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except self._failures as error:
            cause = str(error).rstrip(".")
            raise RunError(
                redacted(f"The history's state at {self.location} can't be used: {cause}. {_ADVICE}")
            ) from None


class FolderJournal(Journal):
    """An SQLite file, which the processes of one machine can share."""

    start, is_remote, _failures = 0, False, (sqlite3.Error, OSError)

    def __init__(self, folder: str, name: str) -> None:
        self.location = folder
        with self.failing_clearly():
            os.makedirs(folder, mode=0o700, exist_ok=True)
            path = os.path.join(folder, f"history-{name}.sqlite")
            self._database = sqlite3.connect(path, TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)
            self._database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
                "CREATE TABLE IF NOT EXISTS records (position INTEGER PRIMARY KEY AUTOINCREMENT, record BLOB NOT NULL)"
            )

    def append(self, record: bytes) -> None:
        self._database.execute("INSERT INTO records (record) VALUES (?)", [record])

    def read(self, after: int) -> list[tuple[int, bytes]]:
        query = "SELECT position, record FROM records WHERE position > ? ORDER BY position LIMIT ?"
        return self._database.execute(query, [after, RECORDS_A_READ]).fetchall()

    def trim(self, position: int) -> None:
        self._database.execute("DELETE FROM records WHERE position < ?", [position])


class RedisJournal(Journal):
    """A stream in Redis or Valkey."""

    start, is_remote = b"0-0", True

    def __init__(self, url: str, name: str) -> None:
        try:
            import redis
        except ImportError:
            raise InputError("A state in Redis or Valkey needs the extra `redis`: pip install '.[redis]'.") from None
        self.location, self._stream, self._failures = url, f"embedforest:history:{name}", redis.RedisError
        try:
            self._client: Any = redis.Redis.from_url(
                url, socket_timeout=TIMEOUT_SECONDS, socket_connect_timeout=TIMEOUT_SECONDS
            )
        except ValueError:  # its message may quote a password
            raise InputError("The state's URL is not valid. Write it as redis://HOST:PORT/DATABASE.") from None

    def append(self, record: bytes) -> None:
        self._client.xadd(self._stream, {b"record": record})

    def read(self, after: bytes) -> list[tuple[bytes, bytes]]:
        found = self._client.xrange(self._stream, b"(" + after, count=RECORDS_A_READ)
        return [(position, fields[b"record"]) for position, fields in found]

    def trim(self, position: bytes) -> None:
        self._client.xtrim(self._stream, minid=position, approximate=False)


def open_journal(location: str, name: str) -> Journal:
    if location.startswith(REDIS_SCHEMES):
        return RedisJournal(location, name)
    if "://" in location:
        raise InputError(redacted(f"The state {location} should be a local folder or a redis:// URL."))
    return FolderJournal(os.path.abspath(os.path.expanduser(location)), name)
