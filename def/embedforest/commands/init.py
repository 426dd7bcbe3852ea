"""Writing a first pipeline file for a log."""

import json
import os
import re
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import yaml

from embedforest import storage
from embedforest.errors import InputError
from embedforest.features.inference.kinds import Choice, guess_task
from embedforest.spec import Data
from embedforest.tables.columns import decoded
from embedforest.tables.listing import partition_values
from embedforest.tables.names import match_columns
from embedforest.tables.sampling import spread_sample
from embedforest.tables.sources import check_columns, find_files
from embedforest.training.column_typing import announce_kinds, type_columns

MANY_IDS, SUGGESTED_COLUMNS = 50, 3
_POSITION = re.compile(r"(?i)(.*[_ ])?(position|pos|slot|rank)")


def _history_note(sample: pa.Table, choices: Mapping[str, Choice]) -> list[str]:
    """It is only suggested, since a model with a history must be sent events while it serves."""
    ids = [name for name, choice in choices.items() if choice.may_be_id and "category" in choice.kinds]
    sizes = {name: pc.count_distinct(decoded(sample[name])).as_py() for name in ids}
    keys = sorted((name for name in ids if MANY_IDS <= sizes[name] <= len(sample) / 2), key=lambda name: -sizes[name])
    values = [name for name, choice in choices.items() if choice.kinds == ("numeric",) and not choice.may_be_id]
    setting = f"history: {{keys: {json.dumps(keys[:SUGGESTED_COLUMNS])}, values: {json.dumps(values[:1])}}}"
    advice = "To learn from what each ID did lately, set data.label_delay and add this under features:"
    return [f"# {advice}\n#   {setting}\n"] if keys else []


def _position_note(choices: Mapping[str, Choice]) -> list[str]:
    """It is only suggested, since only the user knows whether the column is there when a row is scored."""
    names = [name for name, choice in choices.items() if choice.kinds and _POSITION.fullmatch(name)]
    advice = "If this says where a row was shown, and so is unknown when it is scored, add under features:"
    return [f"# {advice}\n#   training_only: {json.dumps(names)}\n"] if names else []


def write_pipeline(source: str, label: str, out: str, header: Sequence[str] = ()) -> None:
    source, url = storage.absolute(source), storage.absolute(out)
    if storage.exists(url):
        raise InputError(f"{out} already exists. Remove it, or choose another name with --out.")
    files = find_files(source, expected=[label], headers=[header] if header else [])
    check_columns(files, [label])
    sample = spread_sample(files)
    label = match_columns(sample.column_names, [label], source)[label]
    choices, roles = type_columns(sample, Data(train=source, label=label), partition_values(files[0].url), True)
    local = storage.is_local(source) and storage.is_local(url)
    train = os.path.relpath(source, os.path.dirname(url)) if local else source
    settings = {
        "name": os.path.basename(source).split(".")[0].strip("*") or "embedforest",
        "task": guess_task(sample[label], label),
        "data": {"train": train, "label": label} | roles | ({"header": list(header)} if header else {}),
        "features": announce_kinds(sample, choices),
    }
    notes = [
        f"# {'Check' if choice.kinds else 'Left out'} {name!r}: {' '.join(choice.reason.split())}\n"
        for name, choice in choices.items()
        if choice.gives_label_away or not choice.kinds
    ]
    notes += _history_note(sample, choices) if "time" in roles else []
    notes += _position_note(choices)
    with storage.writing(url) as file:
        text = yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, allow_unicode=True)
        file.write("".join([text, *notes]).encode())
