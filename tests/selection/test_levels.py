"""In a log split by time, a passing swing of the label rate is not chased, and a trend is followed."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

from embedforest.selection.blending import Judge, clear_gain
from embedforest.tasks.binary import Binary
from embedforest.tasks.levels import StoppingLoss, forecast_level, level_of
from embedforest.tasks.target import WeightedLabels

ROWS = 40_000


def served_level(fit, level_by_period):
    """Of 20 periods, the first 16 train and the next two validate. The rows have no feature that tells the time."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROWS)
    y = rng.random(ROWS) < expit(x + np.repeat(level_by_period, ROWS // 20))
    _, model = fit(pd.DataFrame({"t": np.arange(ROWS), "x": x, "y": y}), {"numeric": ["x"]}, time="t")
    return logit(model.predict({"x": np.linspace(-1, 1, 101)})).mean()


def test_a_swing_like_earlier_ones_that_passed_is_not_chased(fit):
    swings = np.repeat([0.5, -0.5, 0, 0.5, -0.5, 0.5, -0.5, 0, -0.6, 0], 2)
    assert served_level(fit, swings - 1) == pytest.approx(-1, abs=0.15)


@pytest.mark.parametrize(
    "levels", [np.linspace(-2, -0.1, 20), np.repeat([-1.5, -0.35], [16, 4])], ids=["trend", "step"]
)
def test_a_lasting_change_is_followed(fit, levels):
    assert served_level(fit, levels) == pytest.approx(-0.35, abs=0.17)


def test_the_forecast_trusts_a_move_as_far_as_moves_have_lasted():
    rng, found = np.random.default_rng(0), {}
    for name, made in {"noise": lambda steps: steps, "walk": np.cumsum}.items():
        series = [made(rng.normal(size=17)) for _ in range(300)]
        moves = np.array([(each[-1], forecast_level(each[:-1], each[-1], 1)) - each[:-1].mean() for each in series])
        found[name] = moves[:, 0] @ moves[:, 1] / (moves[:, 0] @ moves[:, 0])
    assert found["noise"] < 0.25
    assert found["walk"] > 0.7


def labelled(rates):
    labels = np.random.default_rng(0).random(len(rates)) < rates
    return WeightedLabels(labels.astype(np.float32), np.ones(len(rates), np.float32), np.arange(len(rates)))


def test_early_stopping_by_time_ignores_a_constant():
    rows, zero = labelled(np.full(2_000, 0.2)), np.zeros((2_000, 1))
    assert level_of(Binary(), zero, rows) == pytest.approx(logit(rows.labels.mean()), abs=1e-4)
    free, plain = (StoppingLoss(Binary(), rows, lambda *own: np.array(own), by_time) for by_time in (True, False))
    assert free(zero) == pytest.approx(free(zero - 2), abs=1e-7)
    assert free(zero) < plain(zero - 2) < plain(zero)


def test_a_gain_in_one_period_is_no_clear_gain():
    storm = np.arange(20_000) < 1_000
    rows, raw = labelled(np.where(storm, 0.8, 0.2)), np.full((20_000, 1), logit(0.2))
    for times, clear in ((None, True), (np.arange(20_000.0), False)):
        judge = Judge(Binary(), rows, times)
        assert clear_gain(judge.losses(raw) - judge.losses(raw + 2.5 * storm[:, None]), 2) == clear
