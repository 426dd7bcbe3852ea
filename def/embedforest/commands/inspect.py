"""Showing what a model learned."""

import sys

from embedforest.inspection.columns import StackColumns, quoted
from embedforest.inspection.importance import Importance, Ranked
from embedforest.model.describing import dump_lines, summary
from embedforest.reporting.tables import Row, print_table
from embedforest.tracking.registry import load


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
