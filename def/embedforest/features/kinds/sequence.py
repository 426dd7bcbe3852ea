"""Sequences: lists of IDs, oldest first, of the same things as a category, whose value is the row's *candidate*."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.features.kinds.base import Guess, ReadingRules, Sampled
from embedforest.features.kinds.category import IdList
from embedforest.tables import columns
from embedforest.tables.spellings import tidied

_ONE_CELL = r"(?s)^\[.*\]$"
_SHORTENED = r"\s\.\.\.\s"


class IdSequence(IdList):
    """It is stored as a list, so it has a list's features too."""

    name = drift_name = "sequence"

    def __init__(self, rules: ReadingRules) -> None:
        super().__init__(rules)
        self.candidates: dict[str, str] = rules.added.get(self.name, {})

    @classmethod
    def guess(cls, sampled: Sampled) -> Guess | None:
        """One column can't show it: see `inference/sequences.py`."""
        return None

    def strings(self, column: pa.Array, name: str) -> pa.Array:
        return super().strings(_written_lists(columns.decoded(column), name), name)


def _written_lists(column: pa.Array, name: str) -> pa.Array:
    """Any other list would take "7|3|9" for one unknown ID, and so lose the sequence without a word."""
    if columns.is_list(column.type) or column.null_count == len(column):
        return column
    texts = tidied(columns.utf8(columns.as_strings(column, name), name))
    if pc.any(pc.invert(pc.match_substring_regex(texts, _ONE_CELL))).as_py():
        raise InputError(
            f"Column {name!r} is a sequence, so it should hold lists of IDs, but some of its values are not lists. "
            'In a text file, write each as ["a", "b"].'
        )
    if pc.any(pc.match_substring_regex(texts, _SHORTENED)).as_py():
        raise InputError(
            f"Column {name!r} has lists that NumPy shortened with '...'. Convert them with tolist() first."
        )
    return texts


def with_sequences(
    rules: dict[str, Any], sequences: Mapping[str, str], samples: Mapping[str, pa.Array]
) -> dict[str, Any]:
    """The fields of `ReadingRules`, with each sequence's items read just as its candidate is."""
    for name, candidate in sequences.items():
        if candidate in rules["lists"]:
            raise InputError(f"features.sequence pairs {name!r} with {candidate!r}, which holds lists. Name one ID.")
        _written_lists(samples[name], name)
    id_types = {name: found for name, found in rules["id_types"].items() if name not in sequences}
    id_types |= {name: id_types[candidate] for name, candidate in sequences.items() if candidate in id_types}
    caseless = [name for name in rules["caseless"] if name not in sequences]
    return rules | {
        "lists": [*dict.fromkeys([*rules["lists"], *sequences])],
        "category": [name for name in rules["category"] if name not in sequences],
        "caseless": caseless + [name for name, candidate in sequences.items() if candidate in caseless],
        "id_types": id_types,
        "added": rules["added"] | {IdSequence.name: dict(sequences)},
    }
