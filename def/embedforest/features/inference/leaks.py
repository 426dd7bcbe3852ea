"""Spotting, in a sample, the columns that are known only once the label is."""

import numpy as np

GIVES_AWAY = 0.98  # the share of the label's variance that one column must explain
FEW_VALUES = 5  # a column with more may hold IDs, and one merchant with nothing but fraud is no leak
MIN_ROWS, MIN_SHARE, PURITY = 20, 0.01, 0.995  # of the rows that fix the label: how many, what part of its rows
CHANCE = 1e-9


def explained(cells: np.ndarray, outcomes: np.ndarray, strength: float) -> float:
    """The share of variance explained by the mean of the other rows in each row's cell. `outcomes` are centred."""
    others = np.bincount(cells)[cells] - 1 + strength
    errors = sum(((y - (np.bincount(cells, y)[cells] - y) / others) ** 2).sum() for y in outcomes.T)
    return float(1 - errors / total) if (total := (outcomes**2).sum()) else 0.0


def rows_that_imply(values: np.ndarray, event: np.ndarray) -> int:
    """How many rows have a value that comes only with the `event`, as a conversion comes only after a click.

    `values` number a column's distinct values. All but the commonest also count as one, as any amount but 0 does.
    """
    sizes, events = np.bincount(values), np.bincount(values, event)
    rest = np.arange(len(sizes)) != sizes.argmax()
    cells = [(sizes[rest].sum(), events[rest].sum())]
    if len(sizes) <= FEW_VALUES:
        cells += zip(sizes, events, strict=True)
    enough = max(MIN_ROWS, MIN_SHARE * event.sum())
    implying = (rows for rows, hits in cells if hits >= max(PURITY * rows, enough) and event.mean() ** hits < CHANCE)
    return int(max(implying, default=0))
