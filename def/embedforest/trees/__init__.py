"""The one tree format, its importers and its scoring kernels."""

from embedforest.trees.forest import Forest
from embedforest.trees.nodes import Nodes

__all__ = ["Forest", "Nodes"]
