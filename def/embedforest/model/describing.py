"""A model in words, for `embedforest inspect`: a short summary, or every part as lines of text."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from embedforest.inspection.columns import StackColumns
from embedforest.inspection.dump import setting_lines, table_lines
from embedforest.model.model import Model
from embedforest.trees.fuzzy import FuzzyForest

SHOWN_CLASSES = 10


def summary(model: Model) -> dict[str, str]:
    nodes = [forest.nodes for forest in model.forests.values()]
    leaves = np.concatenate([(np.diff(each.start) + 1) // 2 for each in nodes])
    depth = max(sum(1 for _ in each.levels()) for each in nodes)
    n_tabular, kind = model.featuriser.n_columns, "fuzzy" if isinstance(model.forest, FuzzyForest) else "hard"
    classes = ", ".join(map(repr, model.classes[:SHOWN_CLASSES]))
    found = {
        "task": model.target.task,
        "classes": f"{classes}, ... ({len(model.classes)})" if len(model.classes) > SHOWN_CLASSES else classes,
        "input columns": f"{len(model.columns):,}",
        "stack columns": f"{n_tabular:,} tabular, {model.n_stack_columns - n_tabular:,} from embeddings",
        "trees": f"{model.n_trees:,}, with {kind} splits" if model.n_trees else "0",
        "leaves": f"{leaves.sum():,}; the largest tree has {leaves.max(initial=0):,}",
        "greatest depth": f"{depth:,}",
        "history": model.live_history.summary() if model.featuriser.inputs.history else "",
        "score": " + ".join(term.describe() for term in model.terms),
    }
    return {name: text for name, text in found.items() if text}


def dump_lines(model: Model) -> Iterator[str]:
    stack = StackColumns(model)
    yield from setting_lines("target", model.target.to_json())
    yield from setting_lines("inputs", dataclasses.asdict(model.featuriser.inputs))
    for part, arrays in model.tables().items():
        yield from table_lines(part, arrays)
    yield from (f"column {number} {column.name}" for number, column in enumerate(stack.columns))
    for term in model.terms:
        yield from term.dump(stack)
