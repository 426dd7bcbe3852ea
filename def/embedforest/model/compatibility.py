"""What would break for the callers of one model if another took its place."""

from collections.abc import Iterable

from embedforest.features.rows import Inputs
from embedforest.model.model import Model
from embedforest.tables.names import plain_name

LABEL = "label"  # stands for the label column, whose name a model doesn't hold
ACCEPTED_TAG = "accepted_columns"  # of a registered version: a JSON list of the changes that the user has accepted
Changes = dict[str, str]  # for each column, what has changed about it


def _readings(inputs: Inputs, columns: Iterable[str]) -> dict[str, str]:
    """How each column is read. Of a column's two kinds, the one that takes fewer values counts."""
    readings = dict.fromkeys(columns, "a text or ID") | dict.fromkeys(inputs.lists, "a list")
    readings |= dict.fromkeys(inputs.text + inputs.category, "a text or ID") | dict.fromkeys(inputs.numeric, "a number")
    time = f"a time in the format {inputs.time_format}" if inputs.time_format else "a time"
    return readings | dict.fromkeys(inputs.timestamp, time)


def columns_read_alike(old: Inputs, new: Inputs) -> list[str]:
    readings = _readings(new, new.columns)
    return [name for name, reading in _readings(old, old.columns).items() if readings.get(name) == reading]


def changed_inputs(old: Model, new: Model) -> Changes:
    """The columns for which `new` may refuse a request that `old` answers."""
    before = {plain_name(name): kind for name, kind in _readings(old.featuriser.inputs, old.columns).items()}
    changes = {}
    for name, reading in _readings(new.featuriser.inputs, new.columns).items():
        was = before.get(plain_name(name))
        takes_more = reading == "a list" or (reading == "a text or ID" and was != "a list")
        if was is None:
            changes[name] = f"{name!r} is a new column, which callers must send"
        elif reading != was and not takes_more:
            changes[name] = f"{name!r} must now be {reading}, where it was {was}"
    return changes


def breaking_changes(old: Model, new: Model) -> Changes:
    changes = changed_inputs(old, new)
    if not old.target.same_meaning(new.target):
        changes[LABEL] = "the label has another task, other classes or another positive class"
    return changes


def unaccepted(changes: Changes, accepted: Iterable[str]) -> Changes:
    names = set(map(plain_name, accepted))
    return {name: change for name, change in changes.items() if plain_name(name) not in names}
