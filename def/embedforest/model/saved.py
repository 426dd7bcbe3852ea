"""A model on disk: `model.json`, and NumPy arrays named after their checksums.

`docs/reference/model-format.md` has the layout.

The kernels don't check bounds, so loading verifies every checksum, type, shape and index.
"""

import dataclasses
import hashlib
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from embedforest import storage
from embedforest.errors import InputError
from embedforest.features import deviations
from embedforest.features.cross_codes import FINE_BINS
from embedforest.features.embedding import Embedding
from embedforest.features.featuriser import Featuriser
from embedforest.features.rows import Inputs
from embedforest.history.live import History
from embedforest.history.state import Limits
from embedforest.model.model import Model
from embedforest.model.terms import TERMS
from embedforest.model.validation import check_model
from embedforest.storage import Arrays
from embedforest.tasks.registry import target_from_json

FORMAT_VERSION = 2
_FORMAT_1_NAMES = {"families": "crosses", "free_cuts": "label_free_edges", "label_cuts": "label_edges"}
_ARRAY_FILE = re.compile(r"\w+\.\w+\.(?P<checksum>[0-9a-f]{32})\.npy")


def _checksum(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _settings_checksum(settings: dict[str, Any]) -> str:
    return _checksum(json.dumps(settings, sort_keys=True).encode())


def save_model(model: Model, folder: str) -> None:
    """Replace the model in `folder`. The new arrays land beside the old ones, and `model.json` then switches over."""
    parts, terms = model.tables() | {"averages": model.averages}, []
    for number, term in enumerate(model.terms):
        own, parts[f"{term.kind}_{number}"] = term.to_saved()
        terms.append({"kind": term.kind, **own})
    history = model.live_history if model.featuriser.inputs.history else None
    if history:
        parts["history"] = history.to_arrays()
    files = []
    for part, arrays in parts.items():
        for name, array in arrays.items():
            content = io.BytesIO()
            np.save(content, np.asarray(array, order="C"), allow_pickle=False)
            files.append(f"{part}.{name}.{_checksum(content.getbuffer())}.npy")
            with storage.writing(f"{folder}/{files[-1]}") as file:
                file.write(content.getbuffer())
    settings = {
        "format_version": FORMAT_VERSION,
        "target": model.target.to_json(),
        "inputs": dataclasses.asdict(model.featuriser.inputs),
        "terms": terms,
        "history": history and history.limits.to_json(),
        "arrays": files,
    }
    storage.write_json(f"{folder}/model.json", settings | {"checksum": _settings_checksum(settings)})
    fs, path = storage.locate(folder)
    for name in {os.path.basename(found) for found in fs.ls(path, detail=False)} - set(files):
        if _ARRAY_FILE.fullmatch(name):
            storage.remove(f"{folder}/{name}")


@contextmanager
def _checking(folder: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, EOFError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"The model at {folder} is damaged ({cause}). Copy it again, or retrain.") from None


def read_settings(folder: str) -> dict[str, Any]:
    """A model's `model.json`, if it is of a format that this version reads."""
    if not storage.exists(f"{folder}/model.json"):
        hint = f" Did you mean {folder}/model?" if storage.exists(f"{folder}/model/model.json") else ""
        raise InputError(f"There is no model at {folder}: it has no model.json.{hint}")
    with _checking(folder):
        settings = storage.read_json(f"{folder}/model.json")
        version = settings["format_version"]
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"The model at {folder} has format version {version}, but this embedforest reads up to version "
            f"{FORMAT_VERSION}. Upgrade embedforest."
        )
    return settings


def load_model(folder: str) -> Model:
    settings = read_settings(folder)
    with _checking(folder):
        return _assemble(folder, settings)


def _assemble(folder: str, settings: dict[str, Any]) -> Model:
    if settings.pop("checksum") != _settings_checksum(settings):
        raise InputError("model.json doesn't match its checksum")
    parts: dict[str, Arrays] = defaultdict(dict)
    for name in settings["arrays"]:
        part, key = name.split(".")[:2]
        parts[part][key] = _read_array(folder, name)
    if settings["format_version"] == 1:
        _upgrade_format_1(settings, parts)
    scale = parts["embedding"].pop("scale", np.empty((2, 0), np.float32))
    kinds, terms = {term.kind: term for term in TERMS}, []
    for number, own in enumerate(settings["terms"]):
        kind = own.pop("kind")
        terms.append(kinds[kind].from_saved(own, parts[f"{kind}_{number}"]))
    model = Model(
        target_from_json(settings["target"]),
        Featuriser.from_arrays(Inputs(**settings["inputs"]), parts["featuriser"]),
        Embedding(**parts["embedding"]) if parts["embedding"] else None,
        scale,
        tuple(terms),
        averages=parts["averages"],
    )
    check_model(model)
    if (inputs := model.featuriser.inputs).history:
        history = History(inputs, model.target, Limits(**settings["history"]), parts["history"])
        return dataclasses.replace(model, history=history)
    return model


def _upgrade_format_1(settings: dict[str, Any], parts: dict[str, Arrays]) -> None:
    """Rewrite a model of format 1, whose terms were fixed, as format 2."""
    settings["inputs"]["sorts_lists"] = False
    parts["featuriser"] = {_FORMAT_1_NAMES.get(key, key): array for key, array in parts["featuriser"].items()}
    parts["featuriser"] |= {
        "deviation_sources": deviations.NONE.sources,
        "usual_values": deviations.NONE.usual,
        "cross_edges": np.empty((0, FINE_BINS - 1), np.float32),
        "unbinned_numbers": np.empty(0, np.int64),
    }
    weights = {"linear": settings["linear_weight"], "head": settings["head_weight"]}
    terms = settings["terms"] = [{"kind": kind, "weight": weight} for kind, weight in weights.items() if weight]
    parts[f"forest_{len(terms)}"] = parts["forest"]
    terms.append({"kind": "forest"})
    if segments := settings["segments"]:
        for number in range(len(segments["names"])):
            own = {f"{number}_{name}": array for name, array in parts[f"segment{number}"].items()}
            parts[f"segments_{len(terms)}"] |= own
        terms.append({"kind": "segments", **segments})


def _read_array(folder: str, name: str) -> np.ndarray:
    """A copy in memory. A mapped file would kill the process if someone wrote over it."""
    if not (match := _ARRAY_FILE.fullmatch(name)):
        raise InputError(f"{name!r} is not an array's name")
    with storage.reading(f"{folder}/{name}") as file:
        content = file.read()
    if _checksum(content) != match["checksum"]:
        raise InputError(f"{name} doesn't match its checksum")
    return np.load(io.BytesIO(content))
