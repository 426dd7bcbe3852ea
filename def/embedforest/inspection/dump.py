"""The parts of a model as lines of text, for grep and diff.

Each line stands alone, and names a node by its path from the root, so a change in one subtree moves no other line.
Numbers have the fewest digits that read back exactly.
"""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from embedforest.inspection.columns import AnyForest, StackColumns, quoted
from embedforest.trees.fuzzy import FuzzyForest
from embedforest.trees.nodes import MISSING_RIGHT


def setting_lines(part: str, settings: Mapping[str, Any]) -> Iterator[str]:
    return (f"{part} {name}={value!r}" for name, value in settings.items())


def table_lines(part: str, arrays: Mapping[str, np.ndarray]) -> Iterator[str]:
    for name, array in arrays.items():
        digest = hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:32]
        yield f"table {part}.{name} type={array.dtype} shape={list(array.shape)} sha256={digest}"


def forest_lines(stack: StackColumns, forest: AnyForest) -> Iterator[str]:
    nodes, classes = forest.nodes, stack.model.target.classes
    outputs = [f" class={quoted(name)}" for name in classes] if forest.n_outputs > 1 else [""]
    yield from (f"base{output} value={value!r}" for output, value in zip(outputs, nodes.base.tolist(), strict=True))
    edges = stack.edge_values(nodes.feature, nodes.threshold)
    for tree, root in enumerate(nodes.start[:-1].tolist()):
        waiting = [(root, "")]
        while waiting:
            node, path = waiting.pop()
            head, left = f"tree={tree}{outputs[nodes.output[tree]]} path=/{path}", root + int(nodes.left[node])
            if left < root:
                yield f"{head} leaf value={nodes.value[node]!s} cover={nodes.cover[node]!s}"
                continue
            fuzzy = f" inverse_width={forest.inverse_width[node]!s}" if isinstance(forest, FuzzyForest) else ""
            yield (
                f"{head} split {stack.columns[nodes.feature[node]].name} <= {edges[node]!s} "
                f"missing={'LR'[nodes.missing[node] & MISSING_RIGHT]} code={nodes.threshold[node]!s}{fuzzy} "
                f"gain={nodes.gain[node]!s} cover={nodes.cover[node]!s}"
            )
            waiting += [(left + 1, path + "R"), (left, path + "L")]
