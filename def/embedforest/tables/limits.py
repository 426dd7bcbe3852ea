"""The largest values that are read. `docs/reference/input.md` lists them with the other limits."""

MAX_VALUE_BYTES = 1 << 20  # a text, an ID, or a list's items together
MAX_LIST_ITEMS = 100_000
MAX_VECTOR_LENGTH = 4_096
MAX_VECTOR_VALUE = 1e15  # sums of its squares still fit float32
MAX_ROW_BYTES = 1 << 24  # a row of a text file, unused columns included
