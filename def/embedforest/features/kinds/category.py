"""IDs, one a row or a list a row. `features.category` lists both, and a sample tells them apart."""

from collections.abc import Callable
from datetime import date
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from embedforest.features.kinds.base import FieldKind, Guess, Listed, Sampled, matching_share
from embedforest.features.text import fold_id, one_form
from embedforest.tables import columns
from embedforest.tables.ids import id_type_of
from embedforest.tables.limits import MAX_LIST_ITEMS

LEARNABLE_ROWS = 5  # of one spelling of an ID
TYPED_IDS = 1_000  # a column's ID type is that of its first so many different values


class Category(FieldKind):
    name = stored_as = "category"

    @classmethod
    def guess(cls, sampled: Sampled) -> Guess | None:
        """It takes any column that no other kind has claimed."""
        is_list = columns.is_list(sampled.column.type)
        if sampled.n_distinct == len(sampled.column) > 100 and not is_list:
            return Guess((), "a different ID in every row")
        return Guess(("category",), f"{sampled.n_distinct:,} values in the sample", not is_list)

    @classmethod
    def rule(cls, listed: Listed) -> tuple[bool, bool, str | None]:
        """Whether it holds lists, whether letter case tells its IDs apart, and their type."""
        name, column, types, _ = listed
        lists = holds_lists(column) or any(kind and columns.is_list(kind) for kind in types)
        return lists, not pa.types.is_primitive(column.type) and tells_case_apart(column, name), id_type(listed)

    @classmethod
    def rules_of(cls, chosen: dict[str, Any]) -> dict[str, Any]:
        return {
            "lists": [name for name, (lists, _, _) in chosen.items() if lists],
            "category": [name for name, (lists, _, _) in chosen.items() if not lists],
            "caseless": [name for name, (_, cased, _) in chosen.items() if not cased],
            "id_types": {name: found for name, (_, _, found) in chosen.items() if found},
        }

    def fold(self, name: str) -> Callable[[str], str]:
        return fold_id if name in self.rules.caseless else one_form

    def strings(self, column: pa.Array, name: str) -> pa.Array:
        strings = columns.as_ids(column, name, self.rules.id_types.get(name), lists=name in self.rules.lists)
        if pa.types.is_integer(column.type):
            return strings
        return self._folded(pc.ascii_lower(strings) if name in self.rules.caseless else strings, name)

    def takes_plain_values(self, name: str) -> bool:
        return name not in self.rules.id_types

    def _unspelled(self, value: Any, name: str) -> str | None:
        if type(value) is str:
            return value if value.isprintable() else None
        if name in self.rules.id_types and isinstance(value, int | float | date) and value == value:  # not NaN or NaT
            return None if isinstance(value, float) and abs(value) > columns.LARGEST_EXACT_FLOAT else str(value)
        return None

    def plain_text(self, value: Any, name: str) -> str | None:
        text, found = self._unspelled(value, name), self.rules.id_types.get(name)
        if text is None or not found:
            return text
        columns.require_short(len(text.encode()), name)
        return columns.spell_ids(text, found)


class IdList(Category):
    name = stored_as = "lists"
    drift_name, has_setting, expects = "list", False, "a list"

    @classmethod
    def guess(cls, sampled: Sampled) -> Guess | None:
        return Guess(("category",), "lists of IDs") if holds_lists(sampled.column) else None

    def tokens(self, strings: pa.Array) -> pa.Array:
        return pc.split_pattern(strings, columns.ITEM_SEPARATOR).flatten()

    def takes_plain_values(self, name: str) -> bool:
        return False

    def _unspelled(self, value: Any, name: str) -> str | None:
        """A list of ASCII strings or integers, joined as `as_strings` would."""
        if type(value) is not list or len(value) > MAX_LIST_ITEMS or not set(map(type, value)) <= {str, int}:
            return None
        joined = columns.ITEM_SEPARATOR.join(map(str, value))
        return joined if joined.isascii() else None


def holds_lists(column: pa.Array) -> bool:
    """Whether a column of text has a list written in each cell, as in a CSV file."""
    return (
        columns.is_string(column.type)
        and matching_share(column.filter(pc.not_equal(column, "")), r"(?s)^\s*\[.*\]\s*$") == 1
    )


def tells_case_apart(column: pa.Array, name: str) -> bool:
    """Whether letter case distinguishes a column's IDs, as in aB3x, or is only how somebody typed them."""
    items = pc.split_pattern(columns.as_strings(column, name, lists=True), columns.ITEM_SEPARATOR)
    counts = pc.value_counts(pc.list_flatten(items))
    ids = pc.utf8_trim_whitespace(columns.utf8(counts.field("values"), name))
    if matching_share(ids, r"^\S*[a-z]\d*[A-Z]\S*$") > 0.2 and len(ids) > 100:
        return True
    common = ids.filter(pc.greater_equal(counts.field("counts"), LEARNABLE_ROWS)).unique()
    common = common.filter(pc.invert(pc.match_substring_regex(common, "(?i)^(true|false)$")))
    return len(pc.utf8_lower(common).unique()) < len(common)


def _is_text(kind: pa.DataType | None) -> bool:
    while kind is not None and (pa.types.is_dictionary(kind) or columns.is_list(kind)):
        kind = kind.value_type
    return kind is not None and columns.is_string(kind)


def id_type(listed: Listed) -> str | None:
    name, column, types, _ = listed
    items = pc.split_pattern(columns.as_strings(column, name, lists=True), columns.ITEM_SEPARATOR).flatten()
    return id_type_of(columns.utf8(items.unique()[:TYPED_IDS], name).to_pylist(), all(map(_is_text, types)))
