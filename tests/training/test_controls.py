"""`features.monotone` and `features.training_only`: what the served score may and may not depend on."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from scipy.stats import spearmanr

import embedforest
from embedforest import spec
from embedforest.commands.init import write_pipeline
from embedforest.errors import InputError
from embedforest.model.terms import FactorTerm
from embedforest.tasks.binary import Binary
from embedforest.tasks.target import WeightedLabels
from embedforest.trees import Forest
from embedforest.trees.monotone import made_monotone
from tests.conftest import QUICK, command

BIDS = np.concatenate([[-np.inf, -1e30], np.linspace(-0.5, 5.5, 120), [1e30, np.inf]])


def auction_log(rows, seed=0):
    """The truth wiggles with the bid and the floor, and differently for each ad, so every term is tempted to follow."""
    rng, ads = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(4, 40))
    ad, user, market = rng.integers(40, size=rows), rng.integers(40, size=rows), rng.integers(2, size=rows)
    bid, floor = (2 + 0.6 * ads[0, ad] + rng.normal(0, 0.8, rows)).round(1), rng.random(rows)
    score = 0.6 * bid + np.sin(3 * bid) + 0.8 * ads[1, ad] * (bid - 2) + ads[2, ad] * ads[3, user] - 1
    score += -floor + 0.5 * np.sin(12 * floor) + market * np.cos(2 * bid)
    log = pd.DataFrame({"ad": ad, "user": user, "market": market, "bid": bid, "floor": floor})
    return log.assign(y=rng.random(rows) < expit(score), bid=log.bid.mask(rng.random(rows) < 0.02))


def sweep(model, rows, column, values):
    """Predictions as (rows, values)."""
    table = rows.loc[rows.index.repeat(len(values))].assign(**{column: np.tile(values, len(rows))})
    return model.predict(table).reshape(len(rows), -1)


AUCTION = {"category": ["ad", "user"], "numeric": ["bid", "floor"]}
MONOTONE = {"monotone": {"bid": "increasing", "floor": "decreasing"}}
EVERY_ENGINE = ["forest.engine=[lightgbm,xgboost,random]", "forest.random.trees=20", "network.numbers=both"]


def test_every_model_of_a_run_is_monotone(fit, monkeypatch):
    from embedforest.stages import evaluate

    choices, choose = [], evaluate.choose
    monkeypatch.setattr(evaluate, "choose", lambda *given: choices.append(choose(*given)) or choices[-1])
    log, rows = auction_log(12_000), auction_log(60, 1)
    _, served = fit(log, AUCTION | MONOTONE, overrides=EVERY_ENGINE, segment="market")
    models = {name: candidate.scorer for name, candidate in choices[0].models.items()} | {"saved": served}
    assert {"blend", "segment_mix", "two_step_random", "two_step_xgboost", "factorisation_machine"} <= set(models)
    assert any(isinstance(term, FactorTerm) for term in served.terms)
    for name, model in models.items():
        assert (np.diff(sweep(model, rows, "bid", BIDS)) >= 0).all(), name
        assert (np.diff(sweep(model, rows, "floor", BIDS / 5)) <= 0).all(), name
    rising = sweep(served, rows, "bid", BIDS)
    assert (logit(rising[:, -1]) - logit(rising[:, 0])).mean() > 1
    _, free = fit(log, AUCTION, out="free")
    assert (np.diff(sweep(free, rows, "bid", BIDS)) < 0).any(axis=1).all()


@pytest.mark.parametrize("task", ["regression", "ranking"])
def test_a_column_that_float32_rounds_stays_monotone_when_it_is_not_listed_under_numeric(fit, task):
    rng = np.random.default_rng(0)
    steps = rng.integers(2_000, size=4_000)
    log = pd.DataFrame({"bid": 4e9 + steps, "x": rng.random(4_000), "query": np.arange(4_000) // 8})
    log["y"] = steps // 500 + steps % 256 // 128
    features = {"numeric": ["x"], "monotone": {"bid": "increasing"}}
    _, model = fit(log, features, task, group="query")
    scores = sweep(model, log[:5], "bid", 4e9 + np.arange(2_000))
    assert (np.diff(scores) >= 0).all()
    assert (scores[:, -1] > scores[:, 0] + 1).all()


def test_clipping_orders_a_free_forest_and_leaves_a_constrained_one_alone():
    import lightgbm

    rng = np.random.default_rng(0)
    x = rng.integers(50, size=(3_000, 3)).astype(float)
    y = x[:, 0] / 20 - x[:, 1] / 20 + np.sin(x).sum(axis=1)
    grid = np.stack(np.meshgrid(*[np.arange(50.0)] * 2, np.arange(0, 50.0, 7), indexing="ij"), axis=-1)
    for constraints in ([0, 0, 0], [1, -1, 0]):
        settings = {"verbosity": -1, "num_threads": 1, "monotone_constraints": constraints}
        forest = Forest.from_lightgbm(lightgbm.train(settings, lightgbm.Dataset(x, y), 20))
        clipped = made_monotone(forest, {0: 1, 1: -1})
        scores = clipped.predict(grid.reshape(-1, 3)).reshape(grid.shape[:-1])
        assert (np.diff(scores, axis=0) >= 0).all()
        assert (np.diff(scores, axis=1) <= 0).all()
        assert scores[-1, 0].mean() > scores[0, -1].mean() + 2
        assert np.array_equal(clipped.nodes.value, forest.nodes.value) == any(constraints)


RISING = {"bid": "increasing"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": {"monotone": RISING}, "task": "multiclass"}, "features.monotone needs one score"),
        ({"features": {"monotone": RISING}, "refine": {"enabled": True}}, "refine.enabled"),
        ({"features": {"monotone": RISING}, "network": {"numbers": "embedded"}}, "network.numbers"),
        ({"features": {"monotone": RISING, "category": ["bid"]}}, "'bid'.*features.category"),
        ({"features": {"monotone": RISING, "training_only": ["bid"]}}, "'bid'.*features.training_only"),
        ({"features": {"monotone": RISING}, "data": {"segment": "bid"}}, "'bid'.*data.segment"),
        ({"features": {"monotone": {"bid": "up"}}}, "features.monotone.bid.*'increasing' or 'decreasing'"),
        ({"features": {"monotone": {"y": "increasing"}}}, "'y'.*data.label"),
        ({"features": {"training_only": ["y"]}}, "'y'.*data.label"),
        ({"features": {"training_only": ["slot"]}, "data": {"segment": "slot"}}, "'slot'.*data.segment"),
        ({"features": {"training_only": ["slot"]}, "task": "multiclass"}, "features.training_only needs one score"),
    ],
)
def test_a_combination_that_cannot_keep_the_promise_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        spec.load_pipeline(settings | {"data": {"train": "log.csv", "label": "y"} | settings.get("data", {})})


def shown_log(rows, seed=0):
    """Good ads are shown higher, and so are those of rich advertisers. `truth` is the score without the position."""
    rng, (quality, wealth) = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(2, 150))
    ad, match = rng.integers(150, size=rows), rng.normal(size=rows)
    truth = 0.5 * quality[ad] + 0.4 * match - 1
    ranked = (truth + 0.6 * wealth[ad] + rng.normal(0, 0.6, rows)).reshape(-1, 6)
    position = 1 + np.argsort(np.argsort(-ranked)).ravel()
    y = rng.random(rows) < expit(truth - 0.5 * (position - 3.5))
    return pd.DataFrame({"ad": ad, "match": match, "position": position, "y": y, "query": np.arange(rows) // 6}), truth


SHOWN = {"category": ["ad"], "numeric": ["match"]}


@pytest.mark.parametrize("task", ["binary", "ranking"])
def test_setting_the_position_aside_ranks_closer_to_the_truth_than_leaving_it_out(fit, task):
    (log, _), (new, truth) = shown_log(36_000), shown_log(6_000, 1)
    log["y"], data = log.y.astype(int), {"group": "query"} if task == "ranking" else {}
    _, left_out = fit(log, SHOWN, task, out="left-out", **data)
    report, model = fit(log, SHOWN | {"training_only": ["position"]}, task, test=new.astype({"y": int}), **data)
    assert model.columns == ["ad", "match"]
    gaps = [1 - spearmanr(each.predict(new.drop(columns="position")), truth)[0] for each in (model, left_out)]
    assert gaps[0] < 0.7 * gaps[1]
    if task == "binary":
        effects, predicted = report["features"]["training_only"]["position"], model.predict(new)
        assert effects["1"] - effects["6"] == pytest.approx(2.5, abs=0.3)
        assert predicted.mean() == pytest.approx(new.y.mean(), abs=0.015)
        plain_loss = -np.log(np.where(new.y, predicted, 1 - predicted)).mean()
        assert report["models"][report["served"]]["loss"] == pytest.approx(plain_loss, rel=1e-5)


def test_a_training_only_column_may_hold_names_and_also_be_listed_as_a_feature(fit):
    rng = np.random.default_rng(0)
    slot, x = rng.choice(["top", "side", None], 3_000), rng.normal(size=3_000)
    log = pd.DataFrame({"slot": slot, "x": x + (slot == "top"), "y": 10 * x + 30 * (slot == "top")})
    report, model = fit(log, {"category": ["slot"], "numeric": ["x"], "training_only": ["slot"]}, "regression")
    effects = report["features"]["training_only"]["slot"]
    assert effects["top"] - effects["side"] == pytest.approx(20, abs=1)
    assert model.predict_one({"x": 1.0}) - model.predict_one({"x": 0.0}) == pytest.approx(10, abs=1)


def test_reweighting_moves_the_best_score_by_exactly_the_effect():
    rates, effects = np.array([0.01, 0.3, 0.9], np.float32), np.array([1.5, -2, 0.3], np.float32)
    moved = Binary().without_effect(WeightedLabels(rates, np.ones(3), np.arange(3)), effects, -1.0)
    assert logit(moved.labels) == pytest.approx(logit(rates) - effects, abs=1e-5)


def test_init_suggests_setting_a_position_aside_and_untyped_columns_keep_both_promises(fit, tmp_path):
    log = shown_log(3_000)[0].drop(columns="query").assign(bid=np.arange(3_000) % 7)
    log.to_parquet(tmp_path / "log.parquet")
    write_pipeline(str(tmp_path / "log.parquet"), "y", str(tmp_path / "pipeline.yaml"))
    assert '#   training_only: ["position"]' in (tmp_path / "pipeline.yaml").read_text()
    _, model = fit(log, {"training_only": ["POSITION"], "monotone": RISING})
    assert sorted(model.columns) == ["ad", "bid", "match"]
    assert (np.diff(sweep(model, log[:20], "bid", np.arange(-1, 9))) >= 0).all()
    assert model.explain(log[:20]).contributions.shape[:2] == (20, 3)


@pytest.mark.soak
def test_both_promises_hold_on_two_ray_workers(tmp_path):
    (log, _), (new, truth) = shown_log(36_000), shown_log(6_000, 1)
    log.assign(bid=auction_log(36_000).bid).to_parquet(tmp_path / "log.parquet")
    features = SHOWN | {"training_only": ["position"], "monotone": RISING | {"match": "increasing"}}
    data = {"train": "log.parquet", "label": "y", "shard_rows": 10_000}
    (tmp_path / "pipeline.yaml").write_text(json.dumps({"data": data, "features": features}))
    settings = [f"--set={each}" for each in (*QUICK, "forest.workers=2", "serving.model=two_step_lightgbm")]
    done = command("train", tmp_path / "pipeline.yaml", "--out", tmp_path / "out", *settings)
    assert done.returncode == 0, done.stderr
    model, new = embedforest.load(tmp_path / "out/model"), new.assign(bid=1.0)
    assert spearmanr(model.predict(new), truth)[0] > 0.94
    for column in ("bid", "match"):
        assert (np.diff(sweep(model, new[:50], column, BIDS - 2)) >= 0).all()
