"""Before any work, trying one node of each kind: its libraries, the storage and its GPUs."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata

from embedforest import storage
from embedforest.errors import InputError
from embedforest.network.devices import gpu_problems
from embedforest.runtime.executor import Executor, NodeKind

# Workers unpickle the driver's objects and must compute the same bits, so these need the same minor version.
LIBRARIES = ("numpy", "numba", "pyarrow", "pydantic", "torch", "lightgbm", "xgboost")


def library_versions() -> dict[str, str]:
    versions = {}
    for name in LIBRARIES:
        try:
            versions[name] = ".".join(metadata.version(name).split(".")[:2])
        except metadata.PackageNotFoundError:
            continue
    return versions


@dataclass(frozen=True)
class Probe:
    """It runs on a node, and returns what would stop the training there."""

    versions: Mapping[str, str]  # the driver's
    marker: str  # a file that the driver wrote in the run's folder
    gpus: int  # that the pipeline uses

    def _storage_problems(self) -> list[str]:
        try:
            if storage.exists(self.marker):
                storage.write_json(own := f"{self.marker}.{uuid.uuid4().hex}", {})
                storage.remove(own)
                return []
        except Exception as error:
            if not (isinstance(error, OSError) or storage.is_failure(error)):
                raise
            return [f"it can't use --out ({error}). Check its credentials and permissions."]
        return ["it doesn't see the files in --out. Use an s3:// URL, or a folder that every node mounts."]

    def __call__(self, kind: NodeKind) -> list[str]:
        own = library_versions()
        problems = [
            f"it has {name} {own[name]}, and the driver {version}. Give both one image."
            for name, version in self.versions.items()
            if own.get(name, version) != version
        ]
        return problems + self._storage_problems() + (gpu_problems(self.gpus > 1) if self.gpus and kind.gpus else [])


def check_nodes(executor: Executor, out: str, gpus: int) -> None:
    if not executor.on_cluster:
        return
    storage.write_json(marker := f"{out}/.probe.{uuid.uuid4().hex}", {})  # named like a draft, which is known as ours
    try:
        found = executor.on_each_kind_of_node(Probe(library_versions(), marker, gpus), with_gpu=gpus > 0)
    finally:
        storage.remove(marker)
    lines = [
        f"A node with {kind.cpus:g} CPUs and {kind.gpus:g} GPUs can't train: {problem}"
        for kind, problems in found.items()
        for problem in problems
    ]
    if lines:
        raise InputError("\n".join(lines))
