"""Users' labels, in whatever spelling, to a `Target` and its encoded labels."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.errors import InputError
from embedforest.tasks.target import Target, Task

MAX_CLASSES = 256
_SPELLINGS = {"true": "1", "t": "1", "yes": "1", "y": "1", "false": "0", "f": "0", "no": "0", "n": "0"}


def _meaning(label: str) -> str:
    """One spelling for a binary label's forms, such as 1, 1.0, True and "yes"."""
    word = label.strip().casefold()
    return _SPELLINGS.get(word, word.removesuffix(".0"))


def _in_order(labels: list[str]) -> list[str]:
    try:
        return sorted(labels, key=float)
    except ValueError:
        return sorted(labels)


def class_target(task: Task, counts: Counter[str], positive: str | None, column: str) -> Target:
    """The classes of a label column. Of two numbers the larger is positive, and of two words the rarer."""
    if len(counts) > MAX_CLASSES:
        raise InputError(
            f"Label column {column!r} has more than {MAX_CLASSES} different values, the limit for classes. "
            "For a number, set task: regression."
        )
    spelling: dict[str, str] = {}
    rows: Counter[str] = Counter()
    for label in sorted(counts):
        meaning = _meaning(label) if task == "binary" else label
        rows[spelling.setdefault(meaning, label)] += counts[label]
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
            positive = min(spelling, key=lambda meaning: rows[spelling[meaning]])
    if _meaning(positive) not in spelling:
        raise InputError(f"data.positive is {positive!r}, which is not a value of label column {column!r}.")
    return Target(task, sorted(rows, key=lambda label: _meaning(label) == _meaning(positive)))


def encode_labels(target: Target, labels: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_floating(labels.type):
        return ((labels.to_numpy() - target.centre) / target.scale).astype(np.float32)
    if target.task == "multiclass":
        return pc.index_in(labels, pa.array(target.classes, labels.type)).to_numpy().astype(np.float32)
    positives = [label for label in labels.unique().to_pylist() if _meaning(label) == _meaning(target.classes[1])]
    return pc.is_in(labels, pa.array(positives, labels.type)).to_numpy().astype(np.float32)
