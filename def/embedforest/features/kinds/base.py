"""What a kind of column provides. It gives each row either a field, which is one string, or some numbers."""

import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.features.text import one_form
from embedforest.tables.columns import as_array, as_ids, is_string, require_short, utf8
from embedforest.tables.spellings import tidied

_ID_NAME = re.compile(r"(^|[_\W])(?i:u?id|code|key|zip|sku)$|[a-z](Id|ID)$")


@dataclass(frozen=True)
class ReadingRules:
    """A model's columns by kind, and how each is read. They are chosen once, from a sample, and saved as JSON."""

    text: list[str]
    lists: list[str]
    category: list[str]
    numeric: list[str]
    timestamp: list[str]
    caseless: list[str] = dataclasses.field(default_factory=list)  # the columns of IDs whose letter case is ignored
    time_format: str | None = None
    headers: list[list[str]] = dataclasses.field(default_factory=list)  # for files without a header row
    id_types: dict[str, str] = dataclasses.field(default_factory=dict)  # by column: see `tables/ids.py`
    epoch_units: dict[str, str] = dataclasses.field(default_factory=dict)  # by column: see `epoch_seconds`
    precise: list[str] = dataclasses.field(default_factory=list)  # numeric columns that also give their `remainder`
    sorts_lists: bool = True  # models of format 1 learned from lists in the order given
    monotone: dict[str, int] = dataclasses.field(
        default_factory=dict
    )  # by column: 1 if the score rises, -1 if it falls
    counts_effects: bool = False  # each key's counting features end with its usual effect: see `stages/set_aside.py`
    history: dict[str, Any] | None = None  # a `HistoryRule`
    # For every other kind, by its name: its columns, each with the rule that `Kind.rule` chose.
    added: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)


@dataclass
class Sampled:
    """A sample of one column that has not been given a kind."""

    name: str
    column: pa.Array
    n_distinct: int
    numbers: np.ndarray | None  # if it holds numbers or times
    exact_values_matter: Callable[[], bool]  # whether its numbers tell more about the label than their order does

    @cached_property
    def spellings(self) -> pa.Array:
        """The distinct strings, if it holds strings. Go by most of them: training reports the few stray ones."""
        return tidied(self.column.unique()).drop_null() if is_string(self.column.type) else pa.array([], pa.string())

    @property
    def named_like_id(self) -> bool:
        return bool(_ID_NAME.search(self.name.strip())) or self.name.startswith(("__index", "Unnamed: "))


class Guess(NamedTuple):
    kinds: tuple[str, ...]  # the settings to list the column under; none leaves it out
    reason: str
    may_be_id: bool = False


class Listed(NamedTuple):
    """A sample of one column that the pipeline lists under a kind."""

    name: str
    column: pa.Array
    stored_types: set[pa.DataType | None]  # in the files; None stands for untyped text
    time_format: str | None


class Kind(ABC):
    """Reads all of one model's columns of this kind."""

    name: ClassVar[str]
    has_setting: ClassVar[bool] = True  # whether `features.NAME` lists its columns
    expects: str  # what a caller must send, such as "a number"

    def __init__(self, rules: ReadingRules) -> None:
        self.rules = rules
        self.columns: list[str] = list(getattr(rules, self.name, rules.added.get(self.name, ())))

    def expected(self, name: str) -> str:
        """`expects`, for one column."""
        return self.expects

    @classmethod
    def guess(cls, sampled: Sampled) -> Guess | None:
        """Claim a column, when the pipeline lists no features."""
        return None

    @classmethod
    def needs_sample(cls, stored_types: set[pa.DataType | None]) -> bool:
        """Whether `rule` must be asked about a column of these types."""
        return True

    @classmethod
    def rule(cls, listed: Listed) -> Any:
        """Check a column, and return any JSON value that reading it needs."""
        return None

    @classmethod
    def rules_of(cls, chosen: dict[str, Any]) -> dict[str, Any]:
        """What each column's `rule` adds to the fields of `ReadingRules`."""
        return {"added": {cls.name: chosen}}


class FieldKind(Kind):
    """Its strings are tokenised as `stored_as` says: as a text, a list of IDs or one ID."""

    stored_as: ClassVar[str]
    drift_name: ClassVar[str | None] = None  # in the drift table, if not `name`
    expects = "a text or ID"

    def fold(self, name: str) -> Callable[[str], str]:
        """What gives the column's non-ASCII strings their one form."""
        return one_form

    def tokens(self, strings: pa.Array) -> pa.Array:
        """The words or IDs whose frequencies show drift."""
        return strings

    def strings(self, column: pa.Array, name: str) -> pa.Array:
        """Canonical large strings, with "" for missing."""
        return self._folded(as_ids(column, name, None), name)

    def _folded(self, strings: pa.Array, name: str) -> pa.Array:
        """Only values with non-ASCII letters leave Arrow; the kernel tidies the rest."""
        if not len(strings) or string_buffers(strings)[1].max(initial=0) < 128:
            return strings
        foreign = pc.invert(pc.string_is_ascii(strings))
        distinct = strings.filter(foreign).dictionary_encode()
        folded = pa.array(list(map(self.fold(name), utf8(distinct.dictionary, name).to_pylist())), pa.large_string())
        return pc.replace_with_mask(strings, foreign, folded.take(distinct.indices))

    def takes_plain_values(self, name: str) -> bool:
        """Whether an ASCII string or an integer is already canonical, apart from letter case."""
        return False

    def plain_text(self, value: Any, name: str) -> str | None:
        """One value as a string that only needs folding, if that can be had without Arrow."""
        return None

    def one_string(self, value: Any, name: str) -> Any:
        """`strings` for one value, as bytes."""
        if (text := self.plain_text(value, name)) is None:
            return self.strings(as_array([value], name), name)[0].as_buffer()
        require_short(len(text.encode()), name)
        return (text if text.isascii() else self.fold(name)(text)).encode()


class NumberKind(Kind):
    """Each number becomes a tabular column of the stacking vector."""

    drift_part: ClassVar[int | None] = 0  # which of a column's numbers shows drift, if any
    keeps_scale: ClassVar[bool] = True  # whether a large change in the size of `values` means that the column broke

    @abstractmethod
    def parts(self, name: str) -> Iterable[str]:
        """A name for each number that the column gives, or "" for the column itself."""

    @abstractmethod
    def numbers(self, columns: Any, n_rows: int) -> Iterable[np.ndarray]:
        """An array for each part of each column, with NaN for missing. `columns` is a table or a mapping, in which a
        column of one value stands for every row.
        """

    def one_row(self, row: Mapping[str, Any]) -> Iterable[float]:
        """`numbers` for one row. Override it to skip Arrow."""
        return [part[0] for part in self.numbers({name: as_array([row[name]], name) for name in self.columns}, 1)]

    def values(self, table: pa.Table, name: str) -> np.ndarray:
        """One number a row, for the profile that retraining keeps of the column."""
        first = sum(len([*self.parts(each)]) for each in self.columns[: self.columns.index(name)])
        return [*self.numbers(table, len(table))][first]

    def can_show_drift(self, parts: np.ndarray) -> bool:
        """From a sample of one column's numbers, as (rows, parts)."""
        return True


def string_buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of an array of large strings, and the bytes between the first and the last."""
    _, offset_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1, strings.offset * 8)
    return offsets, np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]


def matching_share(values: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(values, pattern)).as_py() or 0.0
