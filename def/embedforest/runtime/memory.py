"""How much memory a process holds while it works."""

import threading
from collections.abc import Callable
from typing import TypeVar

import psutil

Result = TypeVar("Result")
SAMPLE_SECONDS = 0.02


def with_peak(work: Callable[[], Result]) -> tuple[Result, int]:
    """The result, and the most resident bytes that this process was seen to hold meanwhile."""
    process, ended, peak = psutil.Process(), threading.Event(), 0

    def sample() -> None:
        nonlocal peak
        while not ended.wait(SAMPLE_SECONDS):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    try:
        return work(), max(peak, process.memory_info().rss)
    finally:
        ended.set()
