"""Users' labels, in whatever spelling, to a `Target` and its encoded labels."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.tables.spellings import plain_id
from embedforest.tasks.target import Target, Task

MAX_CLASSES = 256
_SPELLINGS = {"true": "1", "t": "1", "yes": "1", "y": "1", "false": "0", "f": "0", "no": "0", "n": "0"}
_DENIAL = re.compile(r"(no|not|non|never|\w+n['\u2019]?t)[\W_]|.*[\W_]not[\W_]")
_DENYING_PREFIXES = ("no", "not", "non", "un", "in", "im", "ir", "il", "dis", "mis")
_NEGATIVE_WORDS = re.compile(r"neg(ative)?|none|absent|off|irrelevant|legit(imate)?|genuine|benign|ham")


def _meaning(label: str, task: Task = "binary") -> str:
    """One spelling for a label's forms, such as 1 and 1.0, or "Fraud" and "fraud."; if binary, also True and "yes"."""
    word = plain_id(label).removesuffix(".")
    if task == "binary":
        return _SPELLINGS.get(word.casefold(), word.casefold())
    return word.casefold() if len(word) > 1 else word  # the letters a and A may be two classes


def _denies(word: str, other: str) -> bool:
    """Whether a label says that nothing happened, as "no click" does, or "irrelevant" does beside "relevant"."""
    stem = re.sub(r"^is[\W_]", "", other)[:4]
    prefixed = any(re.match(rf"{prefix}[\W_]?{re.escape(stem)}", word) for prefix in _DENYING_PREFIXES)
    return prefixed or bool(_NEGATIVE_WORDS.fullmatch(word) or _DENIAL.match(word))


def _in_order(labels: list[str]) -> list[str]:
    try:
        return sorted(labels, key=float)
    except ValueError:
        return sorted(labels)


def class_target(task: Task, counts: Counter[str], positive: str | None, column: str) -> Target:
    """The classes of a label column.

    Of two numbers, the larger is positive. Of two words, one that denies the other is negative, or else the commoner.
    """
    if len(counts) > MAX_CLASSES:
        raise InputError(
            f"Label column {column!r} has more than {MAX_CLASSES} different values, the limit for classes. "
            "For a number, set task: regression."
        )
    spelling: dict[str, str] = {}
    rows: Counter[str] = Counter()
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        rows[spelling.setdefault(_meaning(label, task), label)] += counts[label]
    if len(rows) < 2:
        raise InputError(f"Label column {column!r} has only one class, so there is nothing to learn.")
    if task == "multiclass":
        return Target(task, _in_order(list(rows)))
    if len(rows) > 2:
        raise InputError(
            f"Label column {column!r} has {len(rows)} different values, but task is binary. Set task: multiclass or "
            "regression, or data.impressions if it counts clicks."
        )
    if positive is None:
        try:
            positive = max(spelling, key=float)
        except ValueError:
            others = dict(zip(spelling, reversed(spelling), strict=True))
            positive = min(spelling, key=lambda word: (_denies(word, others[word]), rows[spelling[word]], word))
    if _meaning(positive) not in spelling:
        raise InputError(f"data.positive is {positive!r}, which is not a value of label column {column!r}.")
    return Target(task, sorted(rows, key=lambda label: _meaning(label) == _meaning(positive)))


def encode_labels(target: Target, labels: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_floating(labels.type):
        return ((labels.to_numpy() - target.centre) / target.scale).astype(np.float32)
    numbers = {_meaning(label, target.task): number for number, label in enumerate(target.classes)}
    distinct = labels.unique()
    encoded = np.array([numbers[_meaning(label, target.task)] for label in distinct.to_pylist()], np.float32)
    return encoded[pc.index_in(labels, distinct).to_numpy()]


def regression_bounds(labels: Sequence[float]) -> tuple[float | None, float | None]:
    """The lowest and highest predictions. Labels that never cross 0, or that are shares, are taken to be unable to."""
    low, high = min(labels, default=-1.0), max(labels, default=1.0)
    if low >= 0:
        return 0.0, 1.0 if 0.5 < high <= 1 else None
    return None, 0.0 if high <= 0 else None
