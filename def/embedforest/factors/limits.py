"""How much of a log the factorisation machine reads, since one process holds it."""

MAX_CATEGORIES, MAX_NUMBERS = 40, 24
MAX_ROWS, MAX_VALUES = 20_000_000, 1 << 28  # rows, and rows x columns, which take 4 bytes each
EFFECT_ROWS, EFFECT_VALUES = 2_000_000, 1 << 25  # the same, to measure the effects of training-only columns


def row_limit(n_columns: int) -> int:
    return min(MAX_ROWS, MAX_VALUES // n_columns)
