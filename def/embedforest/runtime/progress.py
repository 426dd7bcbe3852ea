"""Progress on standard error: bars on a terminal, plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bars

Progress = Callable[[str, float, float], None]  # a step's name, its rows done and its rows in all
LINE_SECONDS = 10.0
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    console.print(message)


class _Steps:
    def __init__(self, bars: Bars, name: str) -> None:
        self.bars, self.task = bars, bars.add_task(name, total=None, pace="")
        self.name, self.done = name, 0.0
        self.started = self.reported = self.printed = time.monotonic()

    def progress(self, name: str, done: float, total: float) -> None:
        now = time.monotonic()
        if name != self.name:
            if self.done:
                self.finish(self.reported)
            self.name, self.started = name, self.reported
        self.done, self.reported = done, now
        rate = done / max(now - self.started, 1e-6)
        pace = f"{rate:,.0f} rows/s, {(total - done) / max(rate, 1e-6):,.0f} s left"
        self.bars.update(self.task, description=name, completed=done, total=total, pace=pace)
        if done and not console.is_terminal and now - self.printed >= LINE_SECONDS:
            say(f"{name}: {done / max(total, 1):.0%}, {pace}")
            self.printed = now

    def finish(self, now: float) -> None:
        seconds = max(now - self.started, 1e-6)
        say(f"{self.name}: done in {seconds:.1f} s" + (f", {self.done / seconds:,.0f} rows/s" if self.done else ""))


@contextmanager
def showing_progress(name: str) -> Iterator[Progress]:
    """Progress under a new name ends the step before it."""
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[pace]}")
    with Bars(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        steps = _Steps(bars, name)
        yield steps.progress
    steps.finish(time.monotonic())
