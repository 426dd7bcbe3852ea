"""Filling the report's template."""

import base64
import hashlib
import io
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa

from embedforest.inspection.columns import StackColumns
from embedforest.inspection.importance import Importance
from embedforest.model.describing import summary
from embedforest.model.model import Model
from embedforest.reporting import plots, tables
from embedforest.trees.nodes import MISSING_RIGHT

TOP = 25  # columns and pairs
EXPLORED_NODES = 250_000  # about 7 MB of the page
EXPLORED_TREES = 1_000
# Explaining costs nodes x rows, so large forests get fewer rows, or none.
EXPLAINED_ROWS, FEWEST_EXPLAINED_ROWS, EXPLAINED_NODE_ROWS = 256, 32, 10_000_000


def _base64(content: Any) -> str:
    return base64.b64encode(content).decode()


def _svg(figure: Any) -> str:
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}), io.BytesIO() as content:
        figure.savefig(content, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return _base64(content.getvalue())


def _explored(stack: StackColumns) -> list[dict[str, Any]]:
    """The trees that the page has room for: the largest, then the first of each forest in turn."""
    forests, classes = stack.model.forests, stack.model.target.classes
    every = [
        (tree, size, segment)
        for segment, forest in forests.items()
        for tree, size in enumerate(np.diff(forest.nodes.start).tolist())
        if size <= EXPLORED_NODES
    ]
    every.sort(key=lambda each: each[0])
    every = list(dict.fromkeys([max(every, key=lambda each: each[1]), *every]))[:EXPLORED_TREES] if every else []
    fitting = every[: np.searchsorted(np.cumsum([size for _, size, _ in every]), EXPLORED_NODES, "right")]
    explored = []
    for tree, size, segment in sorted(fitting, key=lambda each: (each[2] is not None, each[2], each[0])):
        nodes = forests[segment].nodes
        own = slice(*nodes.start[tree : tree + 2])
        column, left = nodes.feature[own], nodes.left[own]
        number = np.where(left < 0, nodes.value[own], stack.edge_values(column, nodes.threshold[own]))
        fields = [left, 2 * column + (nodes.missing[own] & MISSING_RIGHT), number, nodes.cover[own], nodes.gain[own]]
        title = [f"tree {tree}", f"leaves: {(size + 1) // 2:,}"]
        title += [f"class {classes[nodes.output[tree]]}"] if len(nodes.base) > 1 else []
        title += [] if segment is None else [f"segment {segment}"]
        explored.append({"title": ", ".join(title), "nodes": _base64(np.column_stack(fields).astype("<f4").tobytes())})
    return explored


def _contributions(model: Model, sample: pa.Table) -> tuple[int, list[tuple[str, float]]]:
    """How many rows were explained, and each column's mean absolute contribution."""
    if absent := set(model.columns) - set(sample.column_names):  # a segment column that isn't a feature
        sample = sample.append_column(absent.pop(), pa.nulls(sample.num_rows, pa.string()))
    n_rows = min(EXPLAINED_ROWS, EXPLAINED_NODE_ROWS // max(len(model.forest.nodes.left), 1), sample.num_rows)
    if n_rows < FEWEST_EXPLAINED_ROWS:
        return 0, []
    sizes = np.abs(model.for_timing().explain(sample.slice(0, n_rows)).contributions).reshape(
        n_rows, len(model.columns), -1
    )
    return n_rows, sorted(zip(model.columns, sizes.mean(axis=(0, 2)).tolist(), strict=True), key=lambda each: -each[1])


def render_page(report: Mapping[str, Any], model: Model, sample: pa.Table) -> str:
    """`sample` holds raw rows. None of its values reach the page."""
    assets, stack = files(__package__), StackColumns(model)
    importance, script = Importance(stack), assets.joinpath("explorer.js").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    explained_rows, contributions = _contributions(model, sample)
    segments = report["models"][report["served"]].get("segments", {})
    return environment.from_string(assets.joinpath("report.html.jinja").read_text("utf-8")).render(
        report=report,
        cell=tables.cell,
        summary=summary(model),
        models=tables.model_rows(report),
        forest_rows=tables.forest_rows(report),
        effects=tables.effect_rows(report),
        latency=tables.latency_rows(report),
        segments=[{"segment": name} | figures for name, figures in segments.items()],
        figures={name: _svg(figure) for name, figure in plots.figures(report).items()},
        of_inputs=[(each.name, 100 * each.share) for each in importance.of_inputs()[:TOP] if each.gain],
        of_stack=[(each.name, 100 * each.share) for each in importance.of_stack()[:TOP]],
        pairs=[(f"{first}  &  {second}", times) for first, second, times in importance.pairs(TOP)],
        explained_rows=explained_rows,
        contributions=contributions[:TOP],
        n_trees=model.n_trees,
        explorer={
            "columns": [column.name for column in stack.columns],
            "tabular": model.featuriser.n_columns,
            "trees": _explored(stack),
        },
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )
