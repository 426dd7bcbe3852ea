"""Which columns count as broken since the champion's data, and which merely vary."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedforest.features.rows import Inputs
from embedforest.retraining.column_changes import changed_columns, changed_within
from embedforest.retraining.profiles import profile_of
from embedforest.retraining.window import take_window
from embedforest.spec import load_pipeline

START, ROWS = datetime(2023, 12, 14, tzinfo=UTC), 400
CATEGORIES = ["country", "user", "offer", "weekday_name", "month_name", "coupon"]
BREAKS = {
    "zero": ("amount", lambda values: 0 * values),
    "null": ("amount", lambda values: np.nan * values),
    "mostly null": ("amount", lambda values: np.where(np.arange(len(values)) % 5, np.nan, values)),
    "cents": ("amount", lambda values: 100 * values),
    "tenths": ("centred", lambda values: values / 10),
    "default": ("flag", lambda values: 0 * values - 1),
    "milliseconds": ("epoch", lambda values: 1_000 * values),
    "one ID": ("user", lambda values: 0 * values),
    "recoded": ("country", lambda values: np.char.add(values, "A")),
    "empty text": ("query", lambda values: [""] * len(values)),
    "no time": ("t2", lambda values: np.nan * values),
}


def healthy_day(day):
    rng, date = np.random.default_rng(day), START + timedelta(day)
    seconds, weekend = date.timestamp() + np.sort(rng.integers(86_400, size=ROWS)), date.weekday() >= 5
    calendar = {"weekday": date.weekday(), "weekend": int(weekend), "month": date.month, "day_of_month": date.day}
    calendar |= {"day_of_year": date.timetuple().tm_yday, "holiday": int(date.day == 25)}
    calendar |= {"weekday_name": f"{date:%a}", "month_name": f"{date:%b}"}
    return {name: np.full(ROWS, value) for name, value in calendar.items()} | {
        "t": seconds,
        "t2": seconds,
        "epoch": seconds,
        "hour": seconds // 3_600 % 24,
        "amount": rng.lognormal(3 + 0.4 * weekend + 0.01 * day, 1, ROWS),
        "centred": rng.normal(size=ROWS),
        "flag": rng.integers(2, size=ROWS),
        "row_number": day * ROWS + np.arange(ROWS),
        "total_clicks": rng.poisson(rng.lognormal(1, 1, ROWS) * (day + 1)),
        "refund": np.where(rng.random(ROWS) < 0.004, rng.lognormal(3, 2, ROWS), 0),
        "rating": np.where(rng.random(ROWS) < 0.01, rng.integers(1, 6, ROWS), np.nan),
        "market_move": np.nan * seconds if weekend else rng.normal(size=ROWS),
        "country": rng.choice(["US", "FR", "DE"], ROWS),
        "user": rng.integers(10**9, size=ROWS),
        "offer": 5 * day + rng.integers(20, size=ROWS),
        "coupon": np.where(rng.random(ROWS) < 0.01, f"SAVE{day}", ""),
        "query": rng.choice(["red shoes", "hat", "warm coat"], ROWS),
        "y": rng.integers(2, size=ROWS),
    }


NUMBERS = [name for name in healthy_day(0) if name not in [*CATEGORIES, "query", "t", "t2", "y"]]
INPUTS = Inputs(["query"], [], CATEGORIES, NUMBERS, ["t2"])


@pytest.fixture(params=["partitions", "one file"])
def profile(request, tmp_path_factory):
    def profile(first, days=7, changes=(), since=0):
        folder, tables = tmp_path_factory.mktemp("log"), {}
        for day in range(first, first + days):
            columns = healthy_day(day)
            changed = {name: change(columns[name]) for name, change in changes if day >= since}
            tables[f"date={START + timedelta(day):%Y-%m-%d}"] = pa.table(columns | changed)
        if request.param == "one file":
            tables = {"all": pa.concat_tables(tables.values(), promote_options="permissive")}
        for name, table in tables.items():
            (folder / name).mkdir()
            pq.write_table(table, folder / name / "0.parquet")
        pipeline = load_pipeline({"data": {"train": folder, "label": "y", "time": "t"}})
        return profile_of(pipeline.data, take_window(pipeline, None), INPUTS)

    return profile


def test_columns_that_vary_by_nature_raise_no_alarm(profile):
    windows = [profile(first) for first in (0, 1, 2, 3, 7, 11, 12, 13, 18, 25, 45)]
    for number, old in enumerate(windows):
        for new in windows[number:]:
            assert changed_columns(old, new) == {}
    assert changed_within(profile(0, days=28)) == {}


@pytest.mark.parametrize("kind", BREAKS)
def test_a_broken_column_is_found_until_a_champion_has_learned_from_it(profile, kind):
    old, name = profile(0), BREAKS[kind][0]
    whole, newest, later = (profile(first, 7, [BREAKS[kind]], since) for first, since in ((7, 7), (1, 7), (5, 7)))
    assert list(changed_columns(old, whole)) == list(changed_columns(old, newest)) == [name]
    assert changed_columns(newest, later) == changed_columns(later, whole) == {}
