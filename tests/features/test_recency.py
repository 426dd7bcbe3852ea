"""Features of a log with `data.time`: faded counts, and the linear score."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import logit

from embedforest.features import linear
from embedforest.features.folds import Folds
from embedforest.inspection.columns import StackColumns
from embedforest.stages.fit_features import fit_features
from tests.conftest import prepared_run

START, DAY = 1.7e9, 86_400


def test_a_fold_fades_from_the_newest_that_the_table_may_read():
    faded = Folds(edges=(1.0, 2.0, 3.0), delay=0.5).visible(half_life=0.5)
    assert faded.tolist() == [[0] * 4, [0] * 4, [1, 0, 0, 0], [1 / 4, 1, 0, 0], [1 / 64, 1 / 16, 1 / 4, 1]]


def test_a_rate_that_changes_is_followed(fit):
    """Each shop is risky or safe for long spells, and both as often in the end."""
    rng, times = np.random.default_rng(0), np.linspace(0, 1, 20_000)
    shop = rng.integers(60, size=len(times))
    risky = np.sin(2 * np.pi * (2 * times + rng.random(60)[shop])) > 0
    table = {"shop": shop, "t": START + 30 * DAY * times, "y": rng.random(len(times)) < np.where(risky, 0.9, 0.1)}
    data = {"time": "t", "valid_share": 0.02, "test_share": 0.02}
    report, model = fit(table, {"category": ["shop"]}, **data)
    unfaded, _ = fit(table, {"category": ["shop"], "combinations": 0}, out="unfaded", **data)
    assert report["features"]["counted"] == [["shop"], ["latest(shop)"], ["recent(shop)"]]
    assert report["models"][report["served"]]["loss"] < unfaded["models"][unfaded["served"]]["loss"] - 0.05
    assert "latest_rate(shop)" in [column.name for column in StackColumns(model).columns]
    shops = pa.table({"shop": np.arange(61)})
    scores, explained = model.predict(shops), model.explain(shops)
    assert [model.predict_one(row) for row in shops.to_pylist()] == pytest.approx(scores, rel=1e-12)
    assert explained.base + explained.contributions.sum(axis=1) == pytest.approx(logit(scores), abs=1e-3)


def trending_featuriser(folder, **data):
    rng, times = np.random.default_rng(0), np.linspace(0, 1, 6_000)
    table = {"shop": rng.integers(5, size=6_000), "x": rng.random(6_000), "t": START + 60 * DAY * times}
    features = {"category": ["shop"], "numeric": ["x"], "timestamp": ["t"], "counting": False}
    run, prepared = prepared_run(folder, table | {"y": rng.random(6_000) < times * table["x"]}, features, **data)
    return fit_features(run, prepared).featuriser(), prepared


@pytest.mark.parametrize(("data", "moves"), [({}, True), ({"time": "t"}, False)])
def test_the_day_moves_the_linear_score_only_without_an_order_in_time(tmp_path, data, moves):
    featuriser, prepared = trending_featuriser(tmp_path, **data)
    six_weeks_apart = prepared.inputs.pack(pa.table({"shop": [0, 0], "x": [0.5, 0.5], "t": [START, START + 42 * DAY]}))
    first, last = featuriser.encode(six_weeks_apart).linear[:, 0]
    assert featuriser.term_kinds[linear.BIN]
    assert last > first + 0.5 if moves else last == first


def test_the_first_period_starts_from_the_rounded_base_score(tmp_path):
    base = trending_featuriser(tmp_path, time="t")[0].linear_base[:, 0]
    assert base[-1] < -1
    assert base[0] == pytest.approx(round(float(base[-1]), 1))
