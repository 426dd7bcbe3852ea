"""A whole model as lines of text, for grep and diff.

Each line stands alone, and names a node by its path from the root, so a change in one subtree moves no other line.
Numbers have the fewest digits that read back exactly.
"""

import dataclasses
import hashlib
from collections.abc import Iterator

import numpy as np

from embedforest.inspection.columns import StackColumns, quoted
from embedforest.inspection.importance import forests_by_segment
from embedforest.model.model import Model
from embedforest.model.segments import SegmentMix
from embedforest.trees import Forest
from embedforest.trees.fuzzy import FuzzyForest
from embedforest.trees.nodes import MISSING_RIGHT


def dump_lines(model: Model) -> Iterator[str]:
    stack = StackColumns(model)
    for section, settings in (("target", model.target), ("inputs", model.featuriser.inputs)):
        yield from (f"{section} {name}={value!r}" for name, value in dataclasses.asdict(settings).items())
    yield f"weights linear_score={float(model.linear_weight)!r} head={float(model.head_weight)!r}"
    if isinstance(model, SegmentMix):
        yield f"segments column={quoted(model.segment_column)}"
    embedding = {**model.embedding._asdict(), "scale": model.embedding_scale} if model.embedding else {}
    for part, arrays in (("featuriser", model.featuriser.to_arrays()), ("embedding", embedding)):
        for name, array in arrays.items():
            digest = hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:32]
            yield f"table {part}.{name} type={array.dtype} shape={list(array.shape)} sha256={digest}"
    yield from (f"column {number} {column.name}" for number, column in enumerate(stack.columns))
    for segment, forest in forests_by_segment(model).items():
        prefix = "" if segment is None else f"segment={quoted(segment)} "
        yield from (prefix + line for line in _forest_lines(stack, forest))


def _forest_lines(stack: StackColumns, forest: Forest | FuzzyForest) -> Iterator[str]:
    nodes, classes = forest.nodes, stack.model.classes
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
