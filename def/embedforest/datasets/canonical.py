"""A batch of the user's rows as the canonical columns that every later stage reads."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedforest.datasets.history.replay import with_replayed
from embedforest.datasets.parts import field_name, table_of
from embedforest.features.rows import Inputs, string_hashes
from embedforest.features.text import mix
from embedforest.spec import Log
from embedforest.tables.columns import as_ids, as_names, as_seconds
from embedforest.tasks.labels import amounts, read_labels
from embedforest.tasks.registry import TASKS
from embedforest.tasks.target import refuse_rows

LOGGED = {"label": "logged_label", "weight": "logged_weight"}


def labels_of(log: Log, table: pa.Table) -> tuple[Any, np.ndarray]:
    return read_labels(TASKS[log.task], table, log.data.label, log.data.impressions)


def training_only_name(number: int) -> str:
    return f"training_only_{number}"


def as_logged(table: pa.Table) -> pa.Table:
    """Prepared test rows with their own labels and weights, in place of those without the training-only effects."""
    for name, logged in LOGGED.items():
        if logged in table.column_names:
            table = table.drop_columns(name).rename_columns({logged: name})
    return table


def canonical_rows(
    log: Log, table: pa.Table, row_hashes: np.ndarray, epoch_unit: str | None, inputs: Inputs
) -> pa.Table:
    """The labelled rows. `row` is a random hash; `group` is a hash of the group, or `row` for a row without one."""
    data = log.data
    labels, known = labels_of(log, table)
    if not known.all():
        table, labels, row_hashes = table.filter(known), pa.array(labels).filter(known), row_hashes[known]
    groups = row_hashes
    if data.group is not None:
        names = as_ids(table[data.group], data.group, inputs.id_types.get(data.group))
        hashes = mix(string_hashes(names), np.uint64(log.seed))
        groups = np.where(pc.equal(names, "").to_numpy(zero_copy_only=False), row_hashes, hashes)
    times = np.zeros(table.num_rows)
    if data.time is not None:
        times = as_seconds(table[data.time], data.time, data.time_format, epoch=bool(epoch_unit), unit=epoch_unit)
        refuse_rows(~np.isfinite(times), data.time, "orders the rows, but is missing in some")
    named = {training_only_name(k): as_ids(table[name], name, None) for k, name in enumerate(log.training_only)}
    if data.segment is not None:
        named["segment"] = as_names(table[data.segment], data.segment, inputs.id_types.get(data.segment))
    return table_of(
        {
            **{field_name(field): inputs.strings(table[name], field) for field, name in enumerate(inputs.fields)},
            "numbers": with_replayed(inputs.numbers(table, table.num_rows), table),
            "vectors": inputs.vector_kind.vectors(table, table.num_rows),
            "label": labels,
            "weight": amounts(table, data.weight),
            "impressions": amounts(table, data.impressions),
            "row": row_hashes,
            "group": groups,
            "time": times,
            **named,
        }
    )
