"""Writing a first pipeline file for a log."""

import os
from collections.abc import Mapping, Sequence

import yaml

from embedforest import storage
from embedforest.errors import InputError
from embedforest.features.column_kinds import Choice, choose_kinds, guess_task
from embedforest.reporting.progress import say
from embedforest.spec import KINDS
from embedforest.tables.names import match_columns
from embedforest.tables.sampling import spread_sample
from embedforest.tables.sources import check_columns, find_files


def announce_kinds(choices: Mapping[str, Choice]) -> dict[str, list[str]]:
    """Print how each column was typed, and return the `features` lists."""
    say("Columns, typed from a sample (list them under features to choose otherwise):")
    for name, choice in choices.items():
        say(f"  {name}: {' and '.join(choice.kinds) or 'left out'} ({choice.reason})")
    kinds = {kind: [name for name, choice in choices.items() if kind in choice.kinds] for kind in KINDS}
    if not any(kinds.values()):
        raise InputError("No column can serve as a feature. List some under features to use them anyway.")
    return {kind: names for kind, names in kinds.items() if names}


def write_pipeline(source: str, label: str, out: str, header: Sequence[str] = ()) -> None:
    source, url = storage.absolute(source), storage.absolute(out)
    if storage.exists(url):
        raise InputError(f"{out} already exists. Remove it, or choose another name with --out.")
    files = find_files(source, expected=[label], headers=[header] if header else [])
    check_columns(files, [label])
    sample = spread_sample(files)
    label = match_columns(sample.column_names, [label], source)[label]
    choices = choose_kinds(sample, label, ())
    local = storage.is_local(source) and storage.is_local(url)
    train = os.path.relpath(source, os.path.dirname(url)) if local else source
    settings = {
        "name": os.path.basename(source).split(".")[0].strip("*") or "embedforest",
        "task": guess_task(sample[label]),
        "data": {"train": train, "label": label} | ({"header": list(header)} if header else {}),
        "features": announce_kinds(choices),
    }
    notes = [
        f"# {'Check' if choice.kinds else 'Left out'} {name!r}: {' '.join(choice.reason.split())}\n"
        for name, choice in choices.items()
        if choice.gives_label_away or not choice.kinds
    ]
    with storage.writing(url) as file:
        text = yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, allow_unicode=True)
        file.write("".join([text, *notes]).encode())
