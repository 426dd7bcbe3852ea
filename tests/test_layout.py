"""The package's layout: one import order, no cycles, small folders, and each heavy library in its home."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import embedforest
from embedforest import spec

ROOT = Path(embedforest.__file__).parent
MAX_MODULES = 15
# Each folder or module imports only from itself and from those before it.
ORDER = [
    *("errors", "redaction", "fingerprints", "jit", "storage", "tables", "outputs"),
    *("features", "spec", "tasks", "history", "factors", "trees", "inspection", "model", "reporting"),
    *("runtime", "tracking", "serving", "forests", "network", "datasets", "fitting", "selection", "sizing"),
    *("stages", "training", "retraining", "jobs", "commands", "cli", "__init__", "__main__"),
]
HOMES = {
    "ray": ("runtime.ray_", "jobs.submit"),
    "torch": ("network.", "runtime.ray_worker_group", "training.checks", "fitting.encoder"),
    "sentence_transformers": ("fitting.encoder",),
    "mlflow": ("tracking.",),
    "lightgbm": ("forests.lightgbm_",),
    "xgboost": ("forests.xgboost_",),
    "redis": ("history.journals",),
    "unittest": (),
}
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
# The modules that import by name, and what they import. One that isn't listed here fails a test below.
BY_NAME = {
    "__init__": [f"embedforest.{home}" for home in embedforest._HOMES.values()],
    "forests.engines": [trainer.partition(":")[0] for trainer in spec.ENGINES.values()],
}


def imports_of(module):
    """Dotted names, from anywhere in the file. The last part of one may be a name within a module."""
    yield from BY_NAME.get(module, ())
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports_of(module):
    """The package's own `__init__` is left out, since it imports nothing of ours until a public name is used."""
    found = set()
    for name in imports_of(module):
        if name.startswith("embedforest."):
            name = name.removeprefix("embedforest.")
            parent = name.rpartition(".")[0]
            choices = (name, f"{name}.__init__", parent, f"{parent}.__init__")
            if not parent and name in embedforest._HOMES:
                choices = (embedforest._HOMES[name], f"{embedforest._HOMES[name]}.__init__")
            found.add(next((choice for choice in choices if choice in MODULES), module))
    return found - {module}


def test_imports_follow_one_order():
    def place(module):
        return ORDER.index(module.partition(".")[0])

    assert [(a, b) for a in MODULES for b in own_imports_of(a) if place(b) > place(a)] == []
    assert {module.partition(".")[0] for module in MODULES} == set(ORDER)


def test_modules_have_no_cycle():
    graph = {module: own_imports_of(module) for module in MODULES}
    assert "runtime.ray_executor" in graph["runtime.run"]  # which it imports inside a function
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_only_the_listed_modules_import_by_name():
    by_name = re.compile(r"import_module|resolve_name|__import__")
    assert {module for module, path in MODULES.items() if by_name.search(path.read_text())} == set(BY_NAME)


def test_no_folder_is_crowded():
    sizes = Counter(path.parent for path in MODULES.values() if path.name != "__init__.py")
    assert {folder.name: size for folder, size in sizes.items() if size > MAX_MODULES} == {}


@pytest.mark.parametrize("library", HOMES)
def test_a_library_stays_in_its_home(library):
    users = {module for module in MODULES for name in imports_of(module) if name.partition(".")[0] == library}
    assert [module for module in users if not module.startswith(HOMES[library])] == []


def test_only_tracking_is_handed_mlflow():
    getters = ("quiet_mlflow", "asking_mlflow", "mlflow_run")
    users = {module for module in MODULES for name in imports_of(module) if name.endswith(getters)}
    assert [module for module in users if not module.startswith("tracking.")] == []
