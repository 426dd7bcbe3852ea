"""A library's parameter does what the library says, or is refused; and imported forests match columns by name."""

import pickle
from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost

from embedforest import ExactTree, Forest, InputError, RunError, spec
from embedforest.forests.engines import check_settings, fit_forest
from embedforest.forests.trainer import Fitted, Trainer
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.trees import Nodes
from embedforest.trees.nodes import MISSING_RIGHT
from tests.runtime.test_distributed import forest_job, sample


@pytest.mark.parametrize(
    ("engine", "params", "message"),
    [
        ("xgboost", {"monotone_constraints": "(1)"}, r"features\.monotone"),
        ("lightgbm", {"mc": [1]}, r"features\.monotone"),
        ("xgboost", {"interaction_constraints": "[[0, 1]]"}, "column number"),
        ("lightgbm", {"cegb_penalty_feature_lazy": [1, 1]}, "column number"),
        ("lightgbm", {"forced_splits": "splits.json"}, "column number"),
        ("xgboost", {"scale_pos_weight": 10}, "skew"),
        ("lightgbm", {"unbalance": True}, "skew"),
        ("lightgbm", {"neg_subsample": 0.1}, "skew"),
        ("xgboost", {"eta": 0.1, "learning_rate": 0.2}, "2 of its names"),
        ("lightgbm", {"eta": 0.1, "learning_rate": 0.2}, "2 of its names"),
        ("xgboost", {"max_cat_to_onehot": 4}, "no effect"),
        ("lightgbm", {"drop_rate": 0.5}, "no effect"),
        ("lightgbm", {"top_rate": 0.5}, "no effect"),
        ("lightgbm", {"boosting": "goss", "subsample": 0.5}, "no effect"),
    ],
)
def test_a_parameter_that_would_mislead_is_refused(engine, params, message):
    with pytest.raises(InputError, match=message):
        check_settings(spec.Forest(**{engine: params}))


class Stump(Trainer):
    """One split, at a column's mean bin index, with the mean residual on each side."""

    def check(self, params):
        if set(params) != {"column"}:
            raise InputError("forest.stump takes one setting, column.")

    def fit(self, job, worker_group):
        column = np.concatenate([part.read() for part in job.train.parts])[:, job.params["column"]]
        residuals, right = job.train.labelled.labels - job.train.offset[:, 0], column > column.mean()
        links = {
            "feature": [job.params["column"], -1, -1],
            "threshold": [column.mean(), 0, 0],
            "missing": [MISSING_RIGHT, -1, -1],
            "left": [1, -1, -1],
            "right": [2, -1, -1],
            "value": [0, residuals[~right].mean(), residuals[right].mean()],
            "cover": [len(right), (~right).sum(), right.sum()],
            "gain": [1.0, 0, 0],
        }
        fields, first = {name: np.array(each) for name, each in links.items()}, np.zeros(1, int)
        return Fitted(Forest(Nodes.from_links(fields, first, first, np.zeros(1), len(job.bin_counts))), [])


def test_a_new_engine_is_one_class_and_one_line(fit, monkeypatch):
    monkeypatch.setitem(spec.ENGINES, "stump", f"{__name__}:Stump")
    x = np.random.default_rng(0).choice([-1.0, 1.0], 2_000)
    table, settings = {"x": x, "y": 3.0 * (x > 0)}, ["forest.engine=stump"]
    with pytest.raises(InputError, match="takes one setting"):
        fit(table, {"numeric": "x"}, "regression", [*settings, "forest.stump.depth=2"])
    settings += ["forest.stump.column=0", "serving.model=forest_without_embeddings"]
    report, model = fit(table, {"numeric": "x"}, "regression", settings)
    assert report["models"]["two_step_stump"]["loss"] < 0.5
    assert model.n_trees == 1
    assert model.predict({"x": [-1.0, 1.0]}) == pytest.approx([0, 3], abs=0.01)


def test_rounds_are_refused_for_an_engine_that_has_none():
    with pytest.raises(InputError, match="names random"):
        check_settings(spec.Forest(rounds={"random": 5}))


def binary_job(engine, params):
    job = forest_job(engine, "binary", sample("binary", 2_000, 0), sample("binary", 500, 1), params)
    return replace(job, rounds=8)


@pytest.mark.parametrize(
    ("engine", "params"),
    [
        ("lightgbm", {"subsample": 0.5, "scale_pos_weight": 1}),
        ("lightgbm", {"data_sample_strategy": "goss", "top_rate": 0.3, "eta": 0.5}),
        ("xgboost", {"subsample": 0.5, "alpha": 2, "scale_pos_weight": 1}),
    ],
)
def test_an_accepted_parameter_changes_the_trees(engine, params):
    check_settings(spec.Forest(**{engine: params}))
    with_it, without = (fit_forest(binary_job(engine, each), WorkerGroup())[1] for each in (params, {}))
    assert with_it != without


def test_xgboost_does_not_fall_back_from_a_gpu_in_silence():
    with pytest.raises(InputError, match="finds none"):
        fit_forest(binary_job("xgboost", {"device": "cuda"}), WorkerGroup())


def test_parallel_trees_are_all_kept_after_a_resume(tmp_path, monkeypatch):
    def die(_, step, __):
        if step == 8:
            raise RunError

    monkeypatch.setattr("embedforest.runtime.checkpoint.CHECKPOINT_SECONDS", 0)
    job = replace(binary_job("xgboost", {"num_parallel_tree": 3}), checkpoint=str(tmp_path / "forest.npz"))
    with pytest.raises(RunError):
        fit_forest(job, WorkerGroup(point=die))
    assert fit_forest(job, WorkerGroup())[0].n_trees == 8 * 3


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "exact"])
def test_an_imported_forest_matches_a_tables_columns_by_name(library):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=["unit price", "b", "c"])
    frame = frame.astype(np.float32)
    labels = 3 * frame["unit price"] - frame.b
    if library == "lightgbm":
        model = lightgbm.LGBMRegressor(n_estimators=5, verbosity=-1, n_jobs=1).fit(frame, labels)
        forest = Forest.from_lightgbm(model)
    elif library == "xgboost":
        forest = Forest.from_xgboost(model := xgboost.XGBRegressor(n_estimators=5, n_jobs=1).fit(frame, labels))
    else:
        forest = (model := ExactTree(criterion="variance", max_depth=3).fit(frame, labels)).to_forest()
    expected, swapped = pytest.approx(model.predict(frame), abs=1e-5), frame.assign(note="x").iloc[:, ::-1]
    copies = Forest.from_arrays(forest.to_arrays()), pickle.loads(pickle.dumps(forest)), forest.head(5)
    for copy in (forest, *copies, Forest.combine([(forest, 1.0, 0)], 3, 0.0)):
        for table in (swapped, pa.table(swapped), pl.from_pandas(swapped), frame.values, pd.DataFrame(frame.values)):
            assert copy.predict(table) == expected
    with pytest.raises(InputError, match="no column 'b'"):
        forest.predict(frame.rename(columns={"b": "d"}))
