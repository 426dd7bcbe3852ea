"""A model on disk: `model.json`, and NumPy arrays named after their checksums. `docs/model-format.md` has the layout.

The kernels don't check bounds, so loading verifies every checksum, type, shape and index.
"""

import dataclasses
import hashlib
import io
import json
import math
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from embedforest import storage
from embedforest.errors import InputError
from embedforest.features.embedding import Embedding
from embedforest.features.featuriser import Featuriser
from embedforest.features.rows import Inputs
from embedforest.model.model import Model
from embedforest.model.segments import SegmentMix
from embedforest.model.validation import check_model
from embedforest.storage import Arrays
from embedforest.tasks.target import Target
from embedforest.trees import Forest
from embedforest.trees.fuzzy import forest_from_arrays

FORMAT_VERSION = 2
_FORMAT_1_NAMES = {"families": "crosses", "free_cuts": "label_free_edges", "label_cuts": "label_edges"}
MLFLOW_SCHEMES = ("models:/", "runs:/")
_ARRAY_FILE = re.compile(r"\w+\.\w+\.(?P<checksum>[0-9a-f]{32})\.npy")


def _checksum(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _settings_checksum(settings: dict[str, Any]) -> str:
    return _checksum(json.dumps(settings, sort_keys=True).encode())


def save_model(model: Model, folder: str) -> None:
    """Replace the model in `folder`. The new arrays land beside the old ones, and `model.json` then switches over."""
    parts = {
        "featuriser": model.featuriser.to_arrays(),
        "embedding": {**model.embedding._asdict(), "scale": model.embedding_scale} if model.embedding else {},
        "forest": model.forest.to_arrays(),
        "averages": model.averages,
    }
    segments = None
    if isinstance(model, SegmentMix):
        segments = {"column": model.segment_column, "names": list(model.own)}
        parts |= {f"segment{number}": forest.to_arrays() for number, forest in enumerate(model.own.values())}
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
        "target": dataclasses.asdict(model.target),
        "inputs": dataclasses.asdict(model.featuriser.inputs),
        "linear_weight": model.linear_weight,
        "head_weight": model.head_weight,
        "segments": segments,
        "arrays": files,
    }
    storage.write_json(f"{folder}/model.json", settings | {"checksum": _settings_checksum(settings)})
    fs, path = storage.locate(folder)
    for name in {os.path.basename(found) for found in fs.ls(path, detail=False)} - set(files):
        if _ARRAY_FILE.fullmatch(name):
            storage.remove(f"{folder}/{name}")


def load(location: str | os.PathLike[str]) -> Model:
    """The model at a path, an `s3://` URL or an MLflow URI such as `models:/name@alias`."""
    if os.fspath(location).startswith(MLFLOW_SCHEMES):
        from embedforest.tracking.registry import download

        with tempfile.TemporaryDirectory() as scratch:
            return _load(download(os.fspath(location), scratch))
    return _load(storage.absolute(location))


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


def _load(folder: str) -> Model:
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
        settings["inputs"]["sorts_lists"] = False
        parts["featuriser"] = {_FORMAT_1_NAMES.get(key, key): array for key, array in parts["featuriser"].items()}
    scale = parts["embedding"].pop("scale", np.empty((2, 0), np.float32))
    weights = float(settings["linear_weight"]), float(settings["head_weight"])
    if not all(map(math.isfinite, weights)):
        raise InputError("a weight is not finite")
    model = Model(
        Target(**settings["target"]),
        Featuriser(Inputs(**settings["inputs"]), **parts["featuriser"]),
        Embedding(**parts["embedding"]) if parts["embedding"] else None,
        scale,
        forest_from_arrays(parts["forest"]),
        *weights,
        averages=parts["averages"],
    )
    if segments := settings["segments"]:
        own = {name: Forest.from_arrays(parts[f"segment{number}"]) for number, name in enumerate(segments["names"])}
        model = SegmentMix.of(model, segments["column"], own)
    check_model(model)
    return model


def _read_array(folder: str, name: str) -> np.ndarray:
    """A copy in memory. A mapped file would kill the process if someone wrote over it."""
    if not (match := _ARRAY_FILE.fullmatch(name)):
        raise InputError(f"{name!r} is not an array's name")
    with storage.reading(f"{folder}/{name}") as file:
        content = file.read()
    if _checksum(content) != match["checksum"]:
        raise InputError(f"{name} doesn't match its checksum")
    return np.load(io.BytesIO(content))
