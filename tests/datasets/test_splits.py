"""Held-out rows must be as new to the model as the rows that it will score."""

import os
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from sklearn.metrics import roc_auc_score

import embedforest
from embedforest import InputError
from embedforest.commands.init import write_pipeline
from embedforest.features.inference.kinds import choose_kinds, guess_task
from embedforest.retraining.champion import History
from embedforest.spec import load_pipeline
from embedforest.training.checks import check_pipeline
from tests.datasets.test_input import ids, prepared  # noqa: F401

DAY = 86_400
CARDS = {"numeric": ["x"], "category": ["card", "shop"]}


def cards(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    log = pd.DataFrame({"x": x, "card": rng.integers(3_000, size=rows), "shop": rng.integers(300, size=rows)})
    return log.assign(y=rng.logistic(size=rows) < x - 2.5)


def by_role(out, column):
    """The values of a column of the featurised rows, by their role."""
    paths = {role: list(out.glob(f"work/featurise*/{role}*")) for role in ("fit", "held_out", "valid", "test")}
    return {role: pq.read_table(found)[column].to_pylist() for role, found in paths.items()}


def assert_one_role(values):
    assert sum(len(set(each)) for each in values.values()) == len(set().union(*values.values()))


@pytest.mark.parametrize("copied", ["positives", "a third"])
def test_copies_never_cross_a_split_or_a_role(fit, tmp_path, copied):
    once = cards(4_000, 0).assign(name=np.arange(4_000))
    copies = [once[once.y]] * 4 if copied == "positives" else [once[:1_300]]
    report, model = fit(pd.concat([once, *copies], ignore_index=True), CARDS, segment="name", shard_rows=1_500)
    assert report["repeated_rows"] == sum(map(len, copies))
    assert_one_role(by_role(tmp_path / "out", "segment"))
    fresh = cards(20_000, 1)
    auc = roc_auc_score(fresh.y, model.predict(fresh))
    assert auc > 0.65
    assert report["models"][report["served"]]["auc"] == pytest.approx(auc, abs=0.12)


def test_a_test_row_that_copies_a_training_row_is_left_out(fit):
    log = cards(3_000, 0)
    report, _ = fit(log[:2_200], CARDS, valid=log[2_200:2_600], test=pd.concat([log[2_600:], log[:300]]))
    assert report["rows"] == {"train": 2_200, "valid": 400, "test": 400}
    with pytest.raises(InputError, match="different rows"):
        fit(log, CARDS, out="same", test=log)


@pytest.mark.parametrize("kind", ["one ID", "an ID and its name", "few values"])
def test_rows_that_are_alike_by_nature_are_spread(fit, kind):
    rng = np.random.default_rng(0)
    ad = rng.integers(30 if kind == "few values" else 1_000, size=6_000)
    log = pd.DataFrame({"ad": ad, "name": ad * 7, "y": (ad % 2 == 1) ^ (rng.random(6_000) < 0.2 * ("name" in kind))})
    report, _ = fit(log, {"category": ["ad"] if kind == "one ID" else ["ad", "name"]})
    assert report["repeated_rows"] == 0
    assert report["models"][report["served"]]["auc"] > (0.72 if "name" in kind else 0.98)


def test_copies_do_not_make_a_useful_column_look_like_a_leak():
    log = cards(3_000, 0)
    choices = choose_kinds(pa.table(pd.concat([log] * 2, ignore_index=True).reset_index()), "y", ())
    assert choices["x"].kinds == ("numeric",)


@pytest.mark.parametrize("roles", [{}, {"time": "session"}])
def test_few_groups_over_many_shards_get_their_shares(prepared, roles):  # noqa: F811
    rows = np.arange(4_000)
    _, splits = prepared({"id": rows, "y": rows % 2, "session": rows // 20}, group="session", shard_rows=50, **roles)
    assert [len(ids(shards)) for shards in splits.values()] == [3_200, 400, 400]


def test_a_group_has_one_role_in_a_log_split_by_time(fit, tmp_path):
    log = cards(4_000, 0).assign(session=np.arange(4_000) // 20, t=np.arange(4_000))
    fit(log, CARDS, group="session", time="t", shard_rows=200)
    groups = by_role(tmp_path / "out", "group")
    assert_one_role(groups)
    assert [len(set(each)) for each in groups.values()] == [128, 32, 20, 20]


def timed(rows, days, end):
    rng = np.random.default_rng(0)
    seconds, shop = np.sort(rng.integers(end - days * DAY, end, rows)), rng.integers(40, size=rows)
    return pd.DataFrame({"t": seconds, "shop": shop, "y": rng.random(rows) < np.where(shop % 2, 0.25, 0.05)})


def test_a_delay_is_the_same_in_any_unit_of_time(fit):
    log, losses = timed(3_000, 120, 1_710_000_000), set()
    for number, times in enumerate([pd.to_datetime(log.t, unit="s"), log.t * 1_000, (log.t * 10**9).astype(str)]):
        report, _ = fit(log.assign(t=times), {"category": ["shop"]}, out=f"{number}", time="t", label_delay="P30D")
        losses.add(report["models"]["linear"]["loss"] + report["curves"]["lightgbm_plain"][-1])
    assert len(losses) == 1
    digits = pd.to_datetime(log.t, unit="s").dt.strftime("%Y%m%d%H%M%S").astype(int)
    with pytest.raises(InputError, match="time_format: '%Y%m%d%H%M%S'"):
        fit(log.assign(t=digits), {"category": ["shop"]}, time="t", label_delay="P30D")


def test_labels_that_have_not_arrived_are_not_used(prepared, tmp_path):  # noqa: F811
    now, roles = int(time.time()), {"time": "t", "label_delay": "P30D"}
    with pytest.raises(InputError, match=r"No label .* is final yet: data.label_delay is 30 days"):
        prepared(timed(3_000, 14, now).assign(id=range(3_000)), **roles)
    log = timed(3_000, 90, now).assign(id=range(3_000))
    stage, splits = prepared(log, **roles)
    assert ids(splits["test"]).max() == pytest.approx(2_000, abs=80)
    assert stage.rows_without_label == 2_999 - ids(splits["test"]).max()


def test_a_rate_that_falls_every_night_is_not_taken_for_late_labels(prepared):  # noqa: F811
    log = timed(40_000, 10, end := 1_710_000_000).assign(id=range(40_000))
    night = (end - log.t) % DAY < DAY / 4
    _, splits = prepared(log.assign(y=log.y & (~night | (log.id % 10 == 0))), time="t", label_delay="P1D")
    assert ids(splits["test"]).max() == 39_999


def test_a_log_exported_too_soon_is_known_by_its_date_or_its_labels(fit, tmp_path):
    log, roles = timed(20_000, 14, end := 1_710_000_000), {"time": "t", "label_delay": "P30D"}
    arrived = log.t + np.random.default_rng(1).integers(30 * DAY, size=len(log)) < end
    with pytest.raises(InputError, match=r"newest labels .* have not all arrived"):
        fit(log.assign(y=log.y & arrived), {"category": ["shop"]}, **roles)
    _, model = fit(log, {"category": ["shop"]}, **roles)
    assert model.predict({"shop": np.arange(40)}) == pytest.approx([0.05, 0.25] * 20, abs=0.07)
    os.utime(path := tmp_path / "out-train.parquet", (end + DAY, end + DAY))
    with pytest.raises(InputError, match="is final yet"):
        embedforest.train({"data": {"train": path, "label": "y", **roles}}, tmp_path / "dated")


def test_init_finds_the_time_the_request_and_what_follows_the_click(tmp_path):
    rng = np.random.default_rng(0)
    for day in range(1, 8):
        request, click = np.arange(1_000) // 5 + 1_000 * day, rng.random(1_000) < 0.2
        log = {"rid": request, "ad": rng.choice(["a", "b", "c"], 1_000), "user_id": rng.integers(400, size=1_000)}
        log["logged"] = pd.Timestamp(2024, 1, day) + pd.to_timedelta(request % 1_000 * 400, "s")
        log["signed_up"] = pd.Timestamp(2020, 1, 1) + pd.to_timedelta(log["user_id"], "D")
        log["conversion"] = (bought := click & (rng.random(1_000) < 0.3)) * 1
        log |= {"basket": bought * rng.random(1_000), "blocked": ~click & (rng.random(1_000) < 0.3), "click": click * 1}
        (tmp_path / f"log/date=2024-01-0{day}").mkdir(parents=True)
        pd.DataFrame(log).sample(frac=1, random_state=0).to_parquet(
            tmp_path / f"log/date=2024-01-0{day}/0.pq", index=False
        )
    write_pipeline(str(tmp_path / "log"), "click", str(path := tmp_path / "p.yaml"))
    assert yaml.safe_load(path.read_text())["data"] == {
        "train": "log",
        "label": "click",
        "time": "logged",
        "group": "rid",
    }
    written = load_pipeline(path)
    assert set(written.features.columns) == {"ad", "user_id", "blocked", "logged", "signed_up"}
    assert "Left out 'conversion': it gives the label away in" in path.read_text()
    typed = check_pipeline(load_pipeline({"data": {"train": tmp_path / "log", "label": "click"}}))[0]
    assert (typed.data, typed.features) == (written.data, written.features)


def test_a_date_that_is_not_the_events_is_no_time(tmp_path):
    log = cards(2_000, 0)
    log.assign(born=pd.Timestamp(1980, 1, 1) + pd.to_timedelta(log.card, "D")).to_parquet(tmp_path / "log.parquet")
    assert check_pipeline(load_pipeline({"data": {"train": tmp_path / "log.parquet", "label": "y"}}))[
        0
    ].data.columns == ["y"]


@pytest.mark.parametrize(
    ("name", "draw", "task"),
    [
        ("y", lambda rng: rng.poisson(0.6, 2_000), "regression"),
        ("y", lambda rng: rng.poisson(4, 2_000), "regression"),
        ("y", lambda rng: rng.choice([0, 0, 0, 0, 10, 25, 99], 2_000), "regression"),
        ("n_orders", lambda rng: rng.integers(3, size=2_000), "regression"),
        ("y", lambda rng: rng.integers(10, size=2_000), "multiclass"),
        ("y", lambda rng: rng.choice(5, 2_000, p=[0.4, 0.05, 0.3, 0.05, 0.2]), "multiclass"),
        ("cover_type", lambda rng: rng.poisson(0.6, 2_000), "multiclass"),
    ],
)
def test_a_count_is_not_a_class(name, draw, task):
    assert guess_task(pa.chunked_array([draw(np.random.default_rng(0))]), name) == task


def test_predictions_stay_above_a_floor_of_zero(fit):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"x": rng.normal(size=4_000), "shop": rng.integers(300, size=4_000)})
    log["y"] = (rng.logistic(size=4_000) < 2 * log.x - 3) * rng.lognormal(3, 1, 4_000)
    report, model = fit(log[:3_000], {"numeric": ["x"], "category": ["shop"]}, "regression", test=log[3_000:])
    assert model.explain(log).scores.min() < 0 == model.predict(log).min()
    assert min(model.predict_one(row) for row in log[:500].to_dict("records")) == 0
    errors = model.predict(log[3_000:]) - log.y[3_000:]
    assert report["models"][report["served"]]["loss"] == pytest.approx((errors**2).mean(), rel=1e-5)
    assert fit(log.assign(y=log.y - 5), {"numeric": ["x"]}, "regression", out="signed")[1].predict(log).min() < 0


def test_a_released_champions_milliseconds_become_seconds():
    tag = '{"order": "time", "trained_until": 1710000000000.0, "network_from": 0.0, "caught_up": true}'
    history = History.of_tag(tag, None)
    assert (
        history
        == History("time", trained_until=1.71e9, caught_up=True)
        == History.of_tag(*history.tag().values(), None)
    )
    assert History.of_tag(tag, "%s").trained_until == 1.71e12
