"""How a feature cross is written down: three codes, padded with -1.

From 0 up, the codes stand for each field, each number's exact value, each number in 4 quantile bins, and each number in
16. A last code below -1 marks a faded copy of a cross, whose older rows count for less.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

EXACT, COARSE_BINS, FINE_BINS = RESOLUTIONS = 0, 4, 16


class Fading(NamedTuple):
    name: str
    half_life: float  # in time buckets


FADINGS = {-2: Fading("latest", 0.5), -3: Fading("recent", 2.0)}
NO_FADING = Fading("", np.inf)


class CrossCodes(NamedTuple):
    n_fields: int
    n_numbers: int

    def of_number(self, number: int, bins: int = EXACT) -> int:
        return self.n_fields + RESOLUTIONS.index(bins) * self.n_numbers + number

    def decode(self, cross: Iterable[int]) -> list[tuple[int, int]]:
        """Each raw column, numbering fields and then numbers, and its bin count or `EXACT`."""
        columns = []
        for code in cross:
            if code >= self.n_fields:
                resolution, number = divmod(code - self.n_fields, self.n_numbers)
                columns.append((self.n_fields + number, RESOLUTIONS[resolution]))
            elif code >= 0:
                columns.append((code, EXACT))
        return columns

    def raw_columns(self, cross: Iterable[int]) -> list[int]:
        return [raw_column for raw_column, _ in self.decode(cross)]


def fading_of(cross: Iterable[int]) -> Fading:
    return FADINGS.get(min(cross), NO_FADING)


def half_lives_of(crosses: np.ndarray) -> np.ndarray:
    return np.array([fading_of(cross).half_life for cross in crosses.tolist()])


def binned_name(name: str, bins: int) -> str:
    return name if bins == EXACT else f"bins_{bins}({name})"


def names_in(cross: Sequence[int], fields: list[str], numbers: list[str]) -> list[str]:
    """A cross's columns as the report lists them."""
    columns, fading = CrossCodes(len(fields), len(numbers)).decode(cross), fading_of(cross).name
    names = [binned_name((fields + numbers)[raw_column], bins) for raw_column, bins in columns]
    return [f"{fading}({name})" for name in names] if fading else names
