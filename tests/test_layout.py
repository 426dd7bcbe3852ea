"""Each part of the package imports only from the parts above it, and heavy libraries stay in theirs."""

import ast
from pathlib import Path

import embedforest

ORDER = [
    "errors",
    "redaction",
    "jit",
    "storage",
    "gang",
    "spec",
    "tables",
    "features",
    "tasks",
    "trees",
    "serving",
    "inspection",
    "forests",
    "network",
    "reporting",
    "stages",
    "operations",
    "cli",
]
HOMES = {
    "ray": ("stages/ray_", "operations/submit.py"),
    "torch": ("network/", "stages/checks.py", "stages/ray_gang.py"),
}


def test_imports_follow_the_layout():
    root = Path(embedforest.__file__).parent
    for path in set(root.rglob("*.py")) - set(root.glob("__*.py")):
        name = path.relative_to(root).as_posix()
        allowed = ORDER[: ORDER.index(name.split("/")[0].removesuffix(".py")) + 1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for top, part, *_ in (f"{prefix}{alias.name}.".split(".") for alias in node.names):
                    assert name.startswith(HOMES.get(top, "")), (name, top)
                    assert top != "embedforest" or part not in ORDER or part in allowed, (name, part)
