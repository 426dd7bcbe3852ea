"""Saving the served model and the report's page."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from embedforest import storage
from embedforest.datasets.parts import first_parts, packed_rows, parts_of
from embedforest.datasets.stage_outputs import Prepared
from embedforest.model.averages import with_averages
from embedforest.model.model import Model
from embedforest.model.saved import save_model
from embedforest.reporting.page.render import render_page
from embedforest.selection.scoring import other_columns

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
