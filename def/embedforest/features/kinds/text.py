"""Free text, which is split into words and letter trigrams."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from embedforest.features.kinds.base import FieldKind, Guess, Sampled, matching_share
from embedforest.features.text import fold_case


class Text(FieldKind):
    name = stored_as = "text"

    @classmethod
    def guess(cls, sampled: Sampled) -> Guess | None:
        phrases = matching_share(sampled.spellings, r"\S\s+\S|\p{Han}{4}|\p{Thai}{4}")
        return Guess(("text",), "many different phrases") if phrases > 0.4 and sampled.n_distinct > 100 else None

    @classmethod
    def needs_sample(cls, stored_types: set[pa.DataType | None]) -> bool:
        return False

    @classmethod
    def rules_of(cls, chosen: dict[str, Any]) -> dict[str, Any]:
        return {"text": list(chosen)}

    def fold(self, name: str) -> Callable[[str], str]:
        return fold_case

    def tokens(self, strings: pa.Array) -> pa.Array:
        return pc.utf8_split_whitespace(pc.utf8_lower(strings)).flatten()

    def takes_plain_values(self, name: str) -> bool:
        return True

    def plain_text(self, value: Any, name: str) -> str | None:
        return value if type(value) is str and value.isprintable() else None
