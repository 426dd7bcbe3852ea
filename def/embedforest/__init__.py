"""Deep Embedding Forest: train on large logs, serve on CPUs.

Names are imported on first use, so scoring never loads the training libraries and `--help` loads none.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from embedforest.errors import InputError, RunError, StaleHistoryWarning

if TYPE_CHECKING:
    from embedforest.commands.compare import compare
    from embedforest.forests.exact.estimator import ExactTree
    from embedforest.model.model import Model
    from embedforest.tracking.registry import load
    from embedforest.training.pipeline import train
    from embedforest.trees import Forest

__version__ = "0.1.0"
__all__ = ["ExactTree", "Forest", "InputError", "Model", "RunError", "StaleHistoryWarning", "compare", "load", "train"]
_HOMES = {
    "ExactTree": "forests.exact.estimator",
    "Forest": "trees",
    "Model": "model.model",
    "compare": "commands.compare",
    "load": "tracking.registry",
    "train": "training.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'embedforest' has no attribute {name!r}")
    return getattr(import_module(f"embedforest.{_HOMES[name]}"), name)
