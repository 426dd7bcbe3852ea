"""Request bodies that hold events and their labels, for `features.history`."""

import json
import os
from collections.abc import Callable
from typing import Any

from embedforest import storage
from embedforest.fingerprints import digest
from embedforest.history.events import EventReader
from embedforest.model.model import Model
from embedforest.serving.bodies import ARROW, JSON, Answer, arrow_table, from_json, named_rows, request_rows
from embedforest.tracking.registry import MLFLOW_SCHEMES


def default_state(location: str) -> str:
    """A folder for each model location, where the XDG Base Directory Specification keeps a user's state."""
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    name = location if location.startswith(MLFLOW_SCHEMES) else storage.absolute(location)
    return os.path.join(home, "embedforest", digest(name))


def _columns(reader: EventReader, rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Some rows may have a label while others have none."""
    unlabelled = dict.fromkeys(reader.rule.label_columns)
    labelled = {names: reader.has_labels(names) for names in set(map(tuple, rows))}
    columns = reader.columns_among(unlabelled)
    rows = named_rows([row if labelled[tuple(row)] else unlabelled | row for row in rows], columns)
    return {name: [row[name] for row in rows] for name in columns}


def _answer(counts: dict[str, int]) -> Answer:
    return Answer(json.dumps(counts).encode(), JSON, counts["events"])


def _observe(model: Model, request: Any) -> dict[str, int]:
    reader = model.live_history.reader
    rows, shared = request_rows(model, request, reader.columns_among([reader.rule.label]))
    return model.observe(_columns(reader, [row | shared for row in rows]))


def observe_json(model: Model, body: bytes) -> Answer:
    return _answer(from_json(_observe, model, body))


def observe_arrow(model: Model, body: bytes) -> Answer:
    return _answer(model.observe(arrow_table(model, body, model.live_history.reader.columns_among)))


OBSERVERS: dict[str, Callable[[Model, bytes], Answer]] = {JSON: observe_json, ARROW: observe_arrow}
