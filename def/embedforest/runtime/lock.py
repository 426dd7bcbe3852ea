"""One writer for a folder, local or in an object store."""

import _thread
import errno
import os
import random
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import filelock

from embedforest import storage
from embedforest.errors import InputError, RunError
from embedforest.outputs import require_replaceable
from embedforest.runtime.progress import say

BEAT_SECONDS = 3.0
STALE_SECONDS = 30.0  # a lease that isn't renewed for so long may be taken over
OUTAGE_SECONDS = 75.0  # a holder that can't renew for so long gives up
CLAIMS = 3


class Busy(InputError):
    def __init__(self, folder: str) -> None:
        super().__init__(f"Another run is using {folder}. Wait for it to end, or choose another folder.")


class Lock:
    """The kernel's lock, which ends with its process and can't be lost before."""

    def confirm(self) -> None:
        """Call before each commit. Waits out a short outage, and raises RunError if the lock is lost."""


def _is_conflict(error: OSError) -> bool:
    status = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
    return isinstance(error, FileExistsError) or error.errno == errno.EBUSY or status in (409, 412)


class Lease(Lock):
    """Numbered objects, each made by a conditional write. The highest number holds the lease, and keeps rewriting it.

    A contender watches that object instead of reading its date, so no two clocks have to agree.
    """

    def __init__(self, folder: str) -> None:
        self.folder, self.token = folder, uuid.uuid4().hex.encode()
        self.fs, self.root = storage.locate(f"{folder}/.lock")
        self.renewed, self.taken_over = time.monotonic(), False

    def _leases(self) -> list[str]:
        return [name for name in storage.sizes(f"{self.folder}/.lock") if name.isdecimal()]

    def _holder(self) -> tuple[int, bytes]:
        try:
            number = max(map(int, self._leases()), default=0)
            return number, self.fs.cat_file(f"{self.root}/{number}") if number else b""
        except FileNotFoundError:
            return 0, b""

    def acquire(self) -> None:
        if self.fs.isfile(self.root) and not self.fs.size(self.root):
            self.fs.rm_file(self.root)  # a local run's lock, copied here with its folder
        seen, since = self._holder(), time.monotonic()
        if seen[0]:
            say(f"{self.folder} is locked. Waiting up to {STALE_SECONDS:.0f} s to see if that run is still alive.")
        while seen[0] and time.monotonic() - since < STALE_SECONDS:
            time.sleep(BEAT_SECONDS / 3)
            before, seen = seen, self._holder()
            if seen[0] and seen != before:
                raise Busy(self.folder)
        self.path = f"{self.root}/{seen[0] + 1}"
        self._claim()
        self.renewed = time.monotonic()

    def _claim(self) -> None:
        """S3 answers 409 while another write to the name is under way, and that write may yet fail."""
        for _ in range(CLAIMS):
            try:
                self.fs.pipe_file(self.path, self.token, mode="create")
                return
            except OSError as error:
                if not _is_conflict(error):
                    raise
            with suppress(FileNotFoundError):
                if self.fs.cat_file(self.path) == self.token:  # our own write, which the client sent twice
                    return
                break
            time.sleep(BEAT_SECONDS * random.random() / 3)
        raise Busy(self.folder)

    def keep(self, ended: threading.Event) -> None:
        while not self.taken_over and not ended.wait(BEAT_SECONDS):
            with suppress(Exception):  # an outage: `loss` decides when it has lasted too long
                started = time.monotonic()
                self.taken_over = not self._holder()[1].startswith(self.token)
                if not self.taken_over:
                    self.fs.pipe_file(self.path, self.token + uuid.uuid4().bytes)
                    self.renewed = started

    def loss(self) -> RunError | None:
        if self.taken_over:
            return RunError(f"Another run took {self.folder} over while this one was stalled.")
        if time.monotonic() - self.renewed > OUTAGE_SECONDS:
            return RunError(f"{self.folder} could not be written for {OUTAGE_SECONDS:.0f} s: it is down or full.")
        return None

    def confirm(self) -> None:
        while not (loss := self.loss()):
            if time.monotonic() - self.renewed < min(3 * BEAT_SECONDS, STALE_SECONDS / 2):
                return
            time.sleep(BEAT_SECONDS / 10)
        raise loss

    def release(self) -> None:
        if time.monotonic() - self.renewed < STALE_SECONDS and not self.taken_over:
            with suppress(Exception):  # left behind, it only delays the next run
                storage.remove_files([f"{self.folder}/.lock/{name}" for name in self._leases()])


def _make_room_for_lock(path: str) -> None:
    """Taking a lock empties its file. A folder of numbered files is a lease, copied here from an object store."""
    if os.path.isdir(path) and all(name.isdecimal() for name in os.listdir(path)):
        storage.remove(path)
    require_replaceable(path, lambda _: False)


@contextmanager
def locked(folder: str) -> Iterator[Lock]:
    """Hold `folder`, or raise `Busy`."""
    if not storage.is_local(folder):
        with _leased(folder) as lease:
            yield lease
        return
    os.makedirs(folder, exist_ok=True)
    _make_room_for_lock(f"{folder}/.lock")
    try:
        held = filelock.FileLock(f"{folder}/.lock", blocking=False).acquire()
    except filelock.Timeout:
        raise Busy(folder) from None
    with held:
        yield Lock()


@contextmanager
def _watched(lease: Lease) -> Iterator[None]:
    """Interrupts the main thread when the lease is lost, since storage that hangs would keep it waiting.

    The signal is not SIGINT, which a job started in the background ignores.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(BEAT_SECONDS):
            if lease.loss():
                return _thread.interrupt_main(signal.SIGUSR2)

    handler = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except KeyboardInterrupt as interrupt:
        raise lease.loss() or interrupt from None
    finally:
        ended.set()
        signal.signal(signal.SIGUSR2, handler or signal.SIG_DFL)


@contextmanager
def _leased(folder: str) -> Iterator[Lease]:
    lease, ended = Lease(folder), threading.Event()
    lease.acquire()
    keeper = threading.Thread(target=lease.keep, args=[ended], daemon=True)
    keeper.start()
    try:
        with _watched(lease):
            yield lease
    finally:
        ended.set()
        keeper.join(BEAT_SECONDS)
        if not keeper.is_alive():
            lease.release()
