"""Settings that name the label twice, and settings that come from NumPy."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedforest import InputError
from embedforest.spec import load_pipeline
from embedforest.training.checks import check_pipeline


@pytest.mark.parametrize("role", ["segment", "group", "time", "impressions"])
def test_no_other_role_may_name_the_label(role):
    with pytest.raises(InputError, match=f"data.{role} names the label"):
        load_pipeline({"data": {"train": "log", "label": "click", role: "click"}})


@pytest.mark.parametrize("stored", ["click", "Click", "CLICK"])
@pytest.mark.parametrize("overrides", [["data.segment=Click"], ["data.group=Click"], ["features.numeric=[x, Click]"]])
def test_another_spelling_of_the_label_is_refused_too(tmp_path, stored, overrides):
    pq.write_table(pa.table({stored: [0, 1] * 50, "x": range(100)}), tmp_path / "log.parquet")
    with pytest.raises(InputError, match=r"(?i)'click'"):
        check_pipeline(load_pipeline({"data": {"train": tmp_path / "log.parquet", "label": "click"}}, overrides))


def test_numpy_values_are_the_python_ones():
    def settings(integer, number, flag, text, names):
        return {
            "seed": integer(3),
            "data": {"train": "log", "label": text("y"), "positive": flag(True), "valid_share": number(0.1)},
            "features": {"numeric": names(["a", "b"]), "counting": flag(False)},
            "network": {"residual_units": names([16, 8])},
            "forest": {
                "lightgbm": {"num_leaves": integer(8), "learning_rate": number(0.1), "extra_trees": flag(True)},
                "xgboost": {text("interaction_constraints"): names([[0, 1]])},
            },
        }

    ours = load_pipeline(settings(np.int64, np.float32, np.bool_, np.str_, np.array))
    plain = load_pipeline(settings(int, float, bool, str, list))
    assert json.dumps(ours.forest.model_dump()) == json.dumps(plain.forest.model_dump())
    assert ours == plain
