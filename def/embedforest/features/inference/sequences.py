"""Recognising a list that holds the same things as a category, such as recent items beside the item on offer."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.features.inference.kinds import Choice
from embedforest.features.kinds.category import holds_lists
from embedforest.tables import columns

MIN_IDS = 13  # fewer could be any small numbers
MIN_SHARED = 0.5  # of each column's values, the share whose ID the other column has
ROWS = 20_000


def _share_among(values: pa.Array, others: pa.Array) -> float:
    return pc.mean(pc.is_in(values, others)).as_py() or 0.0


def _likeness(items: pa.Array, rows: np.ndarray, candidates: pa.Array) -> float:
    """0 unless the two share most IDs. Numbered users and items do too, so it then grows with the evidence that they
    are the same things: the same IDs are common, and a row's candidate is in its own list more often than in another's.
    """
    given = candidates.filter(pc.not_equal(candidates, ""))
    if (
        pc.count_distinct(given).as_py() < MIN_IDS
        or min(_share_among(items, given), _share_among(given, items)) < MIN_SHARED
    ):
        return 0.0
    own, other = (
        pc.equal(items, candidates.take(each)).true_count
        for each in (rows, (rows + len(candidates) // 2) % len(candidates))
    )
    ids = pa.concat_arrays([items, given]).dictionary_encode()
    codes = np.split(ids.indices.to_numpy(), [len(items)])
    frequencies = [np.bincount(each, minlength=len(ids.dictionary)) / len(each) for each in codes]
    return float(np.minimum(*frequencies).sum() + max(own - other, 0) / (own + other + 100))


def find_sequences(sample: pa.Table, choices: Mapping[str, Choice]) -> dict[str, str]:
    """For each list of IDs that has one, the category of the same things."""
    categories = {name: columns.decoded(sample[name][:ROWS]) for name, c in choices.items() if "category" in c.kinds}
    lists = [name for name, column in categories.items() if columns.is_list(column.type) or holds_lists(column)]
    singles = {name: columns.as_strings(each, name) for name, each in categories.items() if lists and name not in lists}
    found = {}
    for name in lists:
        split = pc.split_pattern(columns.as_strings(categories[name], name, lists=True), columns.ITEM_SEPARATOR)
        filled = pc.not_equal(split.flatten(), "")
        items, rows = split.flatten().filter(filled), pc.list_parent_indices(split).filter(filled).to_numpy()
        likeness = {candidate: _likeness(items, rows, values) for candidate, values in singles.items()}
        if any(likeness.values()):
            found[name] = max(likeness, key=likeness.__getitem__)
    return found
