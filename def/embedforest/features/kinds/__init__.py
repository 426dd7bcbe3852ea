"""The kinds of input column. A new one is a subclass of `NumberKind` or `FieldKind`, listed in `KINDS`."""

from embedforest.features.kinds.base import Kind
from embedforest.features.kinds.category import Category, IdList
from embedforest.features.kinds.numeric import Numeric, Remainder
from embedforest.features.kinds.sequence import IdSequence
from embedforest.features.kinds.text import Text
from embedforest.features.kinds.timestamp import Timestamp
from embedforest.features.kinds.vector import Vector

# In the order of their numbers in the stacking vector, which saved models rely on. Add new kinds at the end.
KINDS: list[type[Kind]] = [
    Text,
    IdList,
    Category,
    Numeric,
    Timestamp,
    Remainder,
    Vector,
    IdSequence,
]


def kind_settings() -> list[str]:
    """The settings under `features` in a pipeline file that list columns."""
    return [kind.name for kind in KINDS if kind.has_setting]
