"""What would break for the callers of one model if another took its place."""

from collections.abc import Iterable

from embedforest.features.kinds import IdList, Remainder
from embedforest.features.kinds.base import FieldKind
from embedforest.features.rows import Inputs
from embedforest.model.model import Model
from embedforest.tables.names import plain_name

LABEL = "label"  # stands for the label column, whose name a model doesn't hold
HISTORY = "history"  # stands for the events that `features.history` needs
ACCEPTED_TAG = "accepted_columns"  # of a registered version: a JSON list of the changes that the user has accepted
Changes = dict[str, str]  # for each column, what has changed about it


def _readings(inputs: Inputs, columns: Iterable[str]) -> dict[str, str]:
    """How each column is read. If it has two kinds, the stricter one counts."""
    readings = dict.fromkeys(columns, FieldKind.expects)
    for kind in sorted(inputs.kinds, key=lambda each: not isinstance(each, IdList)):
        if not isinstance(kind, Remainder):
            readings |= {name: kind.expected(name) for name in kind.columns}
    return readings


def columns_read_alike(old: Inputs, new: Inputs) -> list[str]:
    readings = _readings(new, new.columns)
    return [name for name, reading in _readings(old, old.columns).items() if readings.get(name) == reading]


def changed_inputs(old: Model, new: Model) -> Changes:
    """The columns for which `new` may refuse a request that `old` answers."""
    before = {plain_name(name): kind for name, kind in _readings(old.featuriser.inputs, old.columns).items()}
    changes = {}
    for name, reading in _readings(new.featuriser.inputs, new.columns).items():
        was = before.get(plain_name(name))
        takes_more = reading == IdList.expects or (reading == FieldKind.expects and was != IdList.expects)
        if was is None:
            changes[name] = f"{name!r} is a new column, which callers must send"
        elif reading != was and not takes_more:
            changes[name] = f"{name!r} must now be {reading}, where it was {was}"
    if new.history and not (old.history and old.live_history.signature == new.live_history.signature):
        changes[HISTORY] = "features.history is new or has changed, so its events must be sent, or sent again"
    return changes


def breaking_changes(old: Model, new: Model) -> Changes:
    changes = changed_inputs(old, new)
    if not old.target.same_meaning(new.target):
        changes[LABEL] = "the label has another task, other classes or another positive class"
    return changes


def unaccepted(changes: Changes, accepted: Iterable[str]) -> Changes:
    names = set(map(plain_name, accepted))
    return {name: change for name, change in changes.items() if plain_name(name) not in names}
