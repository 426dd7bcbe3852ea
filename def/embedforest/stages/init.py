"""Writing a first pipeline file for a log."""

import os
from collections.abc import Mapping

import yaml

from embedforest import storage
from embedforest.errors import InputError
from embedforest.features.column_kinds import Choice, choose_kinds, guess_task, spread_sample
from embedforest.reporting.progress import say
from embedforest.spec import KINDS
from embedforest.tables.sources import find_files


def announce_kinds(choices: Mapping[str, Choice]) -> dict[str, list[str]]:
    """Print how each column was typed, and return the `features` lists."""
    say("Columns, typed from a sample (list them under features to choose otherwise):")
    for name, choice in choices.items():
        say(f"  {name}: {' and '.join(choice.kinds) or 'left out'} ({choice.reason})")
    kinds = {kind: [name for name, choice in choices.items() if kind in choice.kinds] for kind in KINDS}
    if not any(kinds.values()):
        raise InputError("No column can serve as a feature.")
    return {kind: names for kind, names in kinds.items() if names}


def write_pipeline(source: str, label: str, out: str) -> None:
    source, url = storage.absolute(source), storage.absolute(out)
    if storage.exists(url):
        raise InputError(f"{out} already exists. Remove it, or choose another name with --out.")
    sample = spread_sample(find_files(source))
    choices = choose_kinds(sample, label, ())
    local = storage.is_local(source) and storage.is_local(url)
    settings = {
        "name": os.path.splitext(os.path.basename(source))[0].strip("*") or "embedforest",
        "task": guess_task(sample[label]),
        "data": {"train": os.path.relpath(source, os.path.dirname(url)) if local else source, "label": label},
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
