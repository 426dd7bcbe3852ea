"""Reading a user's table as events."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from embedforest.features.kinds import Timestamp
from embedforest.features.kinds.base import ReadingRules
from embedforest.features.kinds.history import HistoryRule
from embedforest.features.rows import Inputs
from embedforest.fingerprints import digest
from embedforest.history.lookups import make_events
from embedforest.history.sums import FIRST_VALUE, LABEL, TIME
from embedforest.history.timelines import NO_KEY
from embedforest.tables.columns import as_seconds, as_table
from embedforest.tables.names import names_among
from embedforest.tasks.classification import Classification
from embedforest.tasks.labels import read_labels
from embedforest.tasks.multiclass import Multiclass
from embedforest.tasks.registry import TASKS
from embedforest.tasks.target import Target, refuse_rows

MAX_SECONDS = 1e12  # either side of 1970


class Events(NamedTuple):
    keys: np.ndarray  # int64 (events, key columns)
    entries: np.ndarray  # float64 (events, 3 + values): see `sums.py`

    def by_key(self) -> tuple[np.ndarray, np.ndarray]:
        """An entry for each key that each event has."""
        rows, columns = np.nonzero(self.keys != NO_KEY)
        return self.keys[rows, columns], self.entries[rows]

    def to_bytes(self) -> bytes:
        return np.hstack([self.keys, self.entries.view(np.int64)]).astype("<i8").tobytes()

    @classmethod
    def from_bytes(cls, content: bytes, rule: HistoryRule) -> Self:
        n_keys = len(rule.keys)
        matrix = np.frombuffer(content, "<i8").reshape(-1, n_keys + FIRST_VALUE + len(rule.values))
        return cls(matrix[:, :n_keys], matrix[:, n_keys:].astype(np.int64).view(np.float64))


class EventTime(Timestamp):
    """`data.time`. Unlike a feature's times, its plain numbers may count seconds from any start."""

    def __init__(self, rule: HistoryRule, time_format: str | None) -> None:
        super().__init__(ReadingRules([], [], [], [], [rule.time], time_format=time_format))
        self.unit = rule.epoch_unit
        self.counts_seconds = self.unit is None and time_format in (None, "%s")

    def values(self, table: Any, name: str) -> np.ndarray:
        return as_seconds(table[name], name, self.rules.time_format, epoch=bool(self.unit), unit=self.unit)

    def one_time(self, value: Any, name: str) -> float:
        if self.counts_seconds and type(value) in (int, float) and abs(value) < MAX_SECONDS:
            return float(value)
        return self._one_time(value, name)


class EventReader:
    def __init__(self, inputs: Inputs, task: str) -> None:
        assert inputs.history_rule is not None
        self.inputs, self.task, self.rule = inputs, task, inputs.history_rule
        self.time = EventTime(self.rule, inputs.time_format)

    @cached_property
    def _own_inputs(self) -> Inputs:
        """They pack only an event's keys, ID and values, as the model reads these."""
        keys, inputs = self.rule.keys, self.inputs
        return replace(
            Inputs([], [], [*keys, *filter(None, [self.rule.id])], self.rule.values, []),
            caseless=[name for name in keys if name in inputs.caseless],
            id_types={name: inputs.id_types[name] for name in keys if name in inputs.id_types},
        )

    def signature(self) -> str:
        """Equal for models that can share a state."""
        own, rule = self._own_inputs, self.rule
        columns = [rule.time, own.category, own.numeric, own.caseless, own.id_types, rule.label_columns]
        return digest([columns, len(rule.keys), rule.label_kind, rule.classes, rule.half_lives])

    def unlabelled(self, table: pa.Table, identified: bool = True) -> Events:
        """Rows that only want their features aren't `identified`, and need no ID column."""
        times = self.time.values(table, self.rule.time)
        refuse_rows(~(np.abs(times) < MAX_SECONDS), self.rule.time, "gives events their times, but is missing in some")
        rows = self._own_inputs.pack(table, {self.rule.id: None} if self.rule.id and not identified else None)
        return Events(*make_events(rows, np.require(times, requirements="W"), len(self.rule.keys)))

    @property
    def label_type(self) -> pa.DataType:
        return pa.large_string() if TASKS[self.task].classifies and not self.rule.impressions else pa.float64()

    def labels(self, table: pa.Table) -> pa.Array:
        """Class names or numbers, with null for a row without a label."""
        labels, known = read_labels(TASKS[self.task], table, self.rule.label, self.rule.impressions)
        return pa.array(labels, self.label_type).take(pa.array(np.arange(len(known)), mask=~known))

    def encoded(self, labels: pa.Array, target: Target) -> np.ndarray:
        """`labels` as entries hold them: a number, 1 for the positive class, or a place among the rule's classes."""
        if pa.types.is_floating(labels.type):
            return labels.to_numpy(zero_copy_only=False)
        distinct = labels.dictionary_encode()
        numbers = [self._class_number(name, target) for name in distinct.dictionary.to_pylist()]
        encoded = np.array([*numbers, math.nan])[distinct.indices.fill_null(-1).to_numpy()]
        refuse_rows(encoded == -math.inf, self.rule.label, "has labels that are neither of the model's classes")
        return encoded

    def _class_number(self, name: str, target: Target) -> float:
        if self.rule.label_kind == "class":
            meaning = Multiclass.meaning(name)
            return self.rule.classes.index(meaning) if meaning in self.rule.classes else -1
        assert isinstance(target, Classification)
        number = target.class_number(name)
        return -math.inf if number is None else number

    def has_labels(self, present: Any) -> bool:
        return bool(names_among(present, [self.rule.label]))

    def columns_among(self, present: Any) -> list[str]:
        """The columns to read from a table that has these."""
        labels = self.rule.label_columns if self.has_labels(present) else []
        return list(dict.fromkeys(self.rule.event_columns + labels))

    def read(self, frame: Any, target: Target) -> Events:
        """From any table that `predict` takes. The label column is optional."""
        present = getattr(frame, "column_names", frame if hasattr(frame, "keys") else getattr(frame, "columns", ()))
        table = as_table(frame, self.columns_among(present))
        events = self.unlabelled(table)
        if self.has_labels(present) and len(table):
            events.entries[:, LABEL] = self.encoded(self.labels(table), target)
        return events


def labelled_times(entries: np.ndarray) -> np.ndarray:
    return entries[~np.isnan(entries[:, LABEL]), TIME]
