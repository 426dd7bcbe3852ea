"""Showing what a model learned: when a run saves it, and in the `inspect` command."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from embedforest import storage
from embedforest.datasets.parts import first_parts, packed_rows, parts_of
from embedforest.datasets.stage_outputs import Prepared
from embedforest.inspection.columns import StackColumns, quoted
from embedforest.inspection.importance import Importance, Ranked
from embedforest.model.averages import with_averages
from embedforest.model.describing import dump_lines, summary
from embedforest.model.model import Model
from embedforest.model.saved import save_model
from embedforest.reporting.page.render import render_page
from embedforest.reporting.tables import Row, print_table
from embedforest.selection.scoring import other_columns
from embedforest.tracking.registry import load

AVERAGED_ROWS = 4_096


def _validation_sample(prepared: Prepared) -> pa.Table:
    """In random order: a part keeps each group's rows together, so its first rows may be of very few groups."""
    rows = pa.concat_tables(part.read() for part in first_parts(parts_of(prepared, "valid"), 16 * AVERAGED_ROWS))
    return rows.take(np.random.default_rng(0).permutation(len(rows))[:AVERAGED_ROWS])


def save_inspected(out: str, model: Model, prepared: Prepared, report: Mapping[str, Any], sample: pa.Table) -> Model:
    """Write `out/model`, with the averages that inspection needs, and `out/report.html`."""
    valid = _validation_sample(prepared)
    model = with_averages(model, packed_rows(valid, len(model.featuriser.inputs.fields)), other_columns(model, valid))
    save_model(model, f"{out}/model")
    page = render_page(report, model, sample)
    with storage.writing(f"{out}/report.html") as file:
        file.write(page.encode())
    return model


def _rows(title: str, ranked: list[Ranked]) -> list[Row]:
    return [
        {title: each.name, "total gain": each.gain, "share": f"{each.share:6.1%}", "splits": round(each.splits)}
        for each in ranked
    ]


def inspect_model(location: str, top: int, dump: bool) -> None:
    model = load(location)
    if dump:
        sys.stdout.writelines(f"{line}\n" for line in dump_lines(model))
        return
    for name, text in summary(model).items():
        print(f"{name + ':':16}{text}")
    importance = Importance(StackColumns(model))
    if not (of_stack := importance.of_stack()):
        print("\nThe model has no splits to rank. `predict --explain` shows what its score comes from.")
        return
    of_inputs = [each._replace(name=quoted(each.name)) for each in importance.of_inputs()]
    print_table(_rows("input column", of_inputs[:top]), f"{len(of_inputs[:top])} of {len(of_inputs)} columns.")
    print_table(_rows("stack column", of_stack[:top]))
    if pairs := importance.pairs(top):
        print_table(
            [{"column": quoted(first), "with": quoted(second), "times": round(times)} for first, second, times in pairs]
        )
    print("Add --dump for every node as a line of text.")
