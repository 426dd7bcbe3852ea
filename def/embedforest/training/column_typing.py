"""Choosing the columns' kinds and roles from a sample, for a pipeline that lists none."""

from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa

from embedforest.errors import InputError
from embedforest.features.inference.kinds import Choice, choose_kinds
from embedforest.features.inference.roles import find_group, find_time
from embedforest.features.inference.sequences import find_sequences
from embedforest.features.kinds import kind_settings
from embedforest.runtime.progress import say
from embedforest.spec import Data


def type_columns(
    sample: pa.Table, data: Data, partitions: Collection[str], find_roles: bool
) -> tuple[dict[str, Choice], dict[str, str]]:
    """Each column's kinds; and with `find_roles`, the `time` and `group` that the sample shows and `data` lacks."""
    skipped = [name for name in data.columns if name not in (data.time, data.segment)]
    choices, roles = choose_kinds(sample, data.label, skipped, data.time if data.time_format else None), {}
    if find_roles and data.time is None and (time := find_time(sample, choices, partitions)):
        roles["time"] = time
        say(f"data.time is {time}: the newest rows are held out, as the rows to be scored will be newer still.")
        for name in partitions:
            if name != time and name in choices and "timestamp" in choices[name].kinds:
                choices[name] = Choice((), f"a folder's name that repeats {time}")
    if find_roles and data.group is None and (group := find_group(sample, choices, roles.get("time", data.time))):
        roles["group"], choices[group] = group, Choice((), "it is data.group, and will be new in the rows to be scored")
        say(f"data.group is {group}: rows that share it stay in one split.")
    return choices, roles


def announce_kinds(sample: pa.Table, choices: Mapping[str, Choice], given: Collection[str] = ()) -> dict[str, Any]:
    """Print how each column was typed, and return the settings of `features`. Sequences that are `given` stand."""
    say("Columns, typed from a sample (list them under features to choose otherwise):")
    for name, choice in choices.items():
        say(f"  {name}: {' and '.join(choice.kinds) or 'left out'} ({choice.reason})")
    kinds = {kind: [name for name, choice in choices.items() if kind in choice.kinds] for kind in kind_settings()}
    if not any(kinds.values()):
        raise InputError("No column can serve as a feature. List some under features to use them anyway.")
    sequences = {} if given else find_sequences(sample, choices)
    for name, candidate in sequences.items():
        say(f"  {name} is also a sequence, taken to be oldest first: it holds the same things as {candidate}.")
    return {kind: names for kind, names in (kinds | {"sequence": sequences}).items() if names}
