"""Short digests of values, and of this package's source."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from embedforest import __version__

PACKAGE = Path(__file__).parent


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


@cache
def code_version() -> str:
    """The digest covers every source file, so it also tells uncommitted edits apart."""
    sources = {path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
    return f"{__version__}+{digest(sources)[:8]}"
