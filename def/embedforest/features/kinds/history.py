"""The numbers that `features.history` adds to a row. The package `history/` computes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from embedforest.errors import InputError

SINCE_EVENT = "seconds_since_event"
_UNITS = {"d": 86_400, "h": 3_600, "min": 60, "s": 1}


def duration_name(seconds: float) -> str:
    unit = next((unit for unit, length in _UNITS.items() if seconds % length == 0), "s")
    return f"{seconds / _UNITS[unit]:.15g}{unit}"


@dataclass(frozen=True)
class HistoryRule:
    """Which columns make an event, and which numbers earlier events give. `ReadingRules.history` holds it as JSON."""

    keys: list[str]  # each is also a category
    values: list[str]  # each is also numeric
    id: str | None
    time: str
    epoch_unit: str | None  # of times that are plain numbers; without one, they are seconds from any start
    label: str
    impressions: str | None
    label_kind: Literal["binary", "number", "class"]
    classes: list[str]  # those of a multiclass task that have rates
    label_delay: float  # seconds, like the half-lives
    half_lives: list[float]  # ascending
    n_counts: int  # only the first so many half-lives give a count

    def __post_init__(self) -> None:
        """The kernels size their output by these."""
        if not (self.keys and 1 <= self.n_counts <= len(self.half_lives) and min(self.half_lives) > 0):
            raise InputError("the history's rule doesn't fit the rest of the model")

    @property
    def n_rates(self) -> int:
        return len(self.classes) if self.label_kind == "class" else 1

    @cached_property
    def scoring_columns(self) -> list[str]:
        return list(dict.fromkeys([self.time, *self.keys, *self.values]))

    @cached_property
    def event_columns(self) -> list[str]:
        return list(dict.fromkeys([*self.scoring_columns, *filter(None, [self.id])]))

    @cached_property
    def label_columns(self) -> list[str]:
        return [self.label, *filter(None, [self.impressions])]

    @cached_property
    def number_sources(self) -> list[tuple[str, str]]:
        """As in `Inputs`, and in the order in which `history/sums.py` writes them."""
        return [source for key in self.keys for source in self._sources_of(key)]

    def _sources_of(self, key: str) -> Iterator[tuple[str, str]]:
        scales = [duration_name(half_life) for half_life in self.half_lives]
        by_key = f"by_{key}" if key.isidentifier() else f"by_key_{self.keys.index(key)}"
        yield from ((f"events_{scale}", key) for scale in scales[: self.n_counts])
        yield SINCE_EVENT, key
        for value in self.values:
            yield from ((f"ratio_to_mean_{scale}_{by_key}", value) for scale in scales)
            yield from ((f"mean_{scale}_to_mean_{scales[-1]}_{by_key}", value) for scale in scales[:-1])
            yield f"z_score_{scales[-1]}_{by_key}", value
        for rate in range(self.n_rates):
            name = f"class_{rate}_rate" if self.label_kind == "class" else "label_rate"
            yield from ((f"{name}_{scale}", key) for scale in scales)
        if self.label_kind == "binary":
            yield from (("seconds_since_positive", key), ("seconds_since_negative", key))
