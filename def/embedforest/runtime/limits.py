"""The CPUs and memory that this process may use: the machine's, or less where a container or a cgroup limits them."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, whose limits bind it too, in the layouts of versions 1 and 2.

    A container often sees its own group at the root, so the deeper folders need not exist.
    """
    yield from (CGROUPS, CGROUPS / controller)
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own, root = Path(name.lstrip("/")), CGROUPS / controller if controllers else CGROUPS
            yield from (root / group for group in (own, *own.parents))


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each group that sets a limit. No limit is written as max or -1."""
    for group in _groups(controller):
        with suppress(OSError, ValueError):
            numbers = [int(word) for file in files for word in (group / file).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def local_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def local_memory() -> int:
    """In bytes."""
    limits = [*_limits("memory", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])
