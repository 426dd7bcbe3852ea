"""One row gets one score, whatever its columns' types, the interface and the rows beside it."""

import json
import shutil
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import embedforest
from embedforest import InputError
from embedforest.commands.predict import predict_files
from embedforest.features.rows import Inputs
from embedforest.serving import bodies
from embedforest.tables.columns import as_seconds
from embedforest.tables.ids import id_type_of
from embedforest.tables.times import parse_time
from tests.conftest import QUICK

START, EAST = datetime(2024, 1, 1), timezone(timedelta(hours=3))
NUMBERS = [f"x{k}" for k in range(5)]
FEATURES = {
    "text": ["query"],
    "category": ["user", "discount", "cohort", "is_new", "tags", "version"],
    "numeric": ["account", *NUMBERS],
    "timestamp": ["shown"],
}


def epoch(time, ticks=1):
    return int(time.replace(tzinfo=UTC).timestamp()) * ticks


# The forms in which a caller may hold each column's values.
TIMES = [lambda t: t, str, datetime.isoformat, epoch, lambda t: epoch(t, 1_000), lambda t: epoch(t, 10**9)]
TIMES += [lambda t: t.replace(tzinfo=UTC).astimezone(EAST), pd.Timestamp, lambda t: f"{t:%d.%m.%Y %H:%M}"]
TIMES += [lambda t: t if t.hour else t.date(), lambda t: np.datetime64(t, "ns")]
FORMS = {
    "query": [str, str.upper],
    "user": [int, float, str, np.int32, "{}.0".format],
    "discount": [float, np.float32, lambda x: float(np.float32(x)), str, "{:.2f}".format, lambda x: Decimal(str(x))],
    "cohort": TIMES,
    "is_new": [bool, int, float, str, np.bool_, lambda x: str(x).upper()],
    "tags": [list, lambda tags: tags[::-1], lambda tags: [str(tag) for tag in sorted(tags)], tuple],
    "version": [str],
    "account": [int, float, str],
    **{name: [float, str, np.float32] for name in NUMBERS},
    "shown": TIMES,
}


def rows_of(n, seed):
    rng = np.random.default_rng(seed)
    return [
        {
            "query": f"red w{rng.integers(9)}",
            "user": int(rng.integers(30)),
            "discount": int(rng.integers(1, 5)) / 10,
            "cohort": START + timedelta(days=int(rng.integers(6))),
            "is_new": bool(rng.random() < 0.5),
            "tags": rng.choice(9, rng.integers(1, 5), replace=False).tolist(),
            "version": str(rng.choice(["1.1", "1.10"])),
            "account": 4_000_000_000 + int(rng.integers(8)),
            **{name: round(rng.normal(), 2) for name in NUMBERS},
            "shown": START + timedelta(hours=int(rng.integers(200))),
        }
        for _ in range(n)
    ]


def logit_of(row):
    signs = [row["user"] % 2, row["discount"] == 0.3, row["cohort"].day % 2, row["is_new"], 3 in row["tags"]]
    signs += [row["version"] == "1.1", row["account"] % 2, row["x0"] > 0, row["shown"].hour > 11, "w1" in row["query"]]
    return 1.5 * (sum(signs) - 4.2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("one_score"), rows_of(6_000, 0)
    log = pd.DataFrame(rows).astype({"discount": "float32"})
    log["y"] = np.random.default_rng(1).logistic(size=len(rows)) < list(map(logit_of, rows))
    log.to_parquet(folder / "log.parquet")
    pipeline = {"data": {"train": folder / "log.parquet", "label": "y"}, "features": FEATURES}
    embedforest.train(pipeline, folder, [*QUICK, "forest.rows=all"])  # which serves the embeddings
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return embedforest.load(folder / "model")


def test_every_column_moves_the_score(model):
    """Without this, the other tests here could pass by ignoring a column."""
    rows, others = pd.DataFrame(rows_of(300, 2)), pd.DataFrame(rows_of(300, 3))
    for name in set(FORMS) - set(NUMBERS[1:]):
        assert np.abs(model.predict(rows.assign(**{name: others[name]})) - model.predict(rows)).max() > 0.1, name


def through_json(model, rows):
    body = json.dumps(
        {"rows": rows}, default=lambda value: value.item() if isinstance(value, np.number) else str(value)
    )
    return json.loads(bodies.ANSWERS[bodies.JSON](model, body.encode()).content)["predictions"]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(0, 10**6), st.sampled_from([1, 3, 12]), st.booleans(), st.randoms(use_true_random=False))
def test_one_row_gets_one_score(model, seed, size, mixed, random):
    rows = rows_of(size, seed)
    for row in rows:
        row.update(dict.fromkeys(random.sample(list(FORMS), random.choice([0, 0, 2]))))
    expected = pytest.approx([model.predict_one(row) for row in rows], abs=1e-9)
    own_forms = [{name: random.choice(forms) for name, forms in FORMS.items()} for _ in rows]
    given_rows = [
        {name: None if value is None else own_forms[number * mixed][name](value) for name, value in row.items()}
        for number, row in enumerate(rows)
    ]
    columns = {name: [row[name] for row in given_rows] for name in FORMS}
    assert [model.predict_one(row) for row in given_rows] == expected
    assert model.predict(columns) == expected
    assert model.predict(pd.DataFrame(columns, dtype=object if mixed else None)) == expected
    assert through_json(model, given_rows) == expected
    shouted = {name.upper(): value for name, value in given_rows[0].items()}
    assert model.predict({"": [0]}, shared=shouted)[0] == model.predict_one(shouted) == model.predict_one(rows[0])


def test_tables_and_files_of_any_library_agree(model, folder, tmp_path):
    frame = pd.DataFrame(rows_of(1_500, 4)).astype({"discount": "float32"})
    expected = model.predict(frame)
    assert model.predict(frame[:50]) == pytest.approx(expected[:50], abs=1e-9)
    other_types = frame.astype({"cohort": "datetime64[ns]", "is_new": int, "discount": float, "x1": "Float64"})
    for table in (pa.table(frame), pl.from_pandas(frame), other_types, other_types.astype({"user": "category"})):
        assert model.predict(table) == pytest.approx(expected, abs=1e-9)
        assert model.predict(table[:50]) == pytest.approx(expected[:50], abs=1e-9)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    frame.to_json(tmp_path / "rows.jsonl", orient="records", lines=True, date_format="iso")
    other_types.to_parquet(tmp_path / "rows.parquet")
    for path in list(tmp_path.iterdir()):
        predict_files(str(folder / "model"), str(path), str(out := tmp_path / f"{path.suffix[1:]}-scores.parquet"))
        assert pq.read_table(out)["prediction"].to_numpy() == pytest.approx(expected, abs=1e-9), path.name


def test_a_wide_row_is_converted_in_one_step(model, monkeypatch):
    converted = []
    monkeypatch.setattr("embedforest.tables.columns.as_numbers", lambda _, name: converted.append(name) or np.zeros(1))
    frame = pd.DataFrame(rows_of(1, 0))
    for table in (frame, pa.table(frame)):
        model.predict(table)
    assert set(converted) <= {"shown"}


def test_a_model_keeps_scoring_while_its_files_are_written_over(folder, tmp_path):
    copy, row = shutil.copytree(folder / "model", tmp_path / "live"), rows_of(1, 0)[0]
    model = embedforest.load(copy)
    before = model.predict_one(row)
    assert max(path.stat().st_size for path in copy.iterdir()) > 1 << 20
    for path in copy.iterdir():
        path.write_bytes(b"\x7f" * path.stat().st_size)
    assert model.predict_one(row) == before


def test_half_an_emoji_is_named(model):
    row = rows_of(1, 0)[0] | {"query": "shoes \ud83d"}
    for score in (model.predict_one, lambda row: model.predict({name: [value] * 9 for name, value in row.items()})):
        with pytest.raises(InputError, match="'query' has a broken character"):
            score(row)


@pytest.mark.parametrize(
    ("texts", "stored_as_text", "expected"),
    [
        (["True", "FALSE", "unknown"], True, "boolean"),
        (["0", "1", ""], False, "number"),
        (["0.10", "0.25"], False, "number"),
        (["2024-01-31", "2024-02-01"], True, "time"),
        (["1.1", "1.2"], True, None),
        (["1.1", "1.10", "1.2"], False, None),
        (["7", "8", "007"], False, None),
    ],
)
def test_a_columns_id_type(texts, stored_as_text, expected):
    assert id_type_of(texts, stored_as_text) == expected


def test_a_segment_is_found_in_any_form(fit):
    rng = np.random.default_rng(0)
    day, x = rng.integers(2, size=8_000), rng.normal(size=8_000)
    log = pd.DataFrame({"x": x, "day": pd.Timestamp(START) + pd.to_timedelta(day, "D")})
    log["y"] = rng.logistic(size=8_000) < 3 * x * (2 * day - 1)
    _, model = fit(log, {"numeric": ["x"]}, overrides=["serving.model=segment_mix"], segment="day")
    forms = [date(2024, 1, 2), "2024-01-02 00:00:00", np.datetime64("2024-01-02", "ns")]
    assert len({model.predict_one({"x": 1, "day": form}) for form in forms}) == 1
    assert model.predict_one({"x": 1, "day": forms[0]}) > 0.7 > 0.3 > model.predict_one({"x": 1, "day": START})


@pytest.mark.parametrize(
    ("text", "time_format"),
    [
        ("2024-02-30", None),
        ("31.02.2024", None),
        ("2023/02/29 10:00", None),
        ("31/04/2024", "%d/%m/%Y"),
        ("45292", None),
    ],
)
def test_a_time_that_is_not_in_the_calendar_is_refused_among_any_neighbours(text, time_format):
    good = datetime(2024, 1, 15).strftime(time_format or "%d.%m.%Y")
    for neighbours in ([], [good] * 5, [str(epoch(START))] * 5 * (not time_format)):
        with pytest.raises(InputError, match="'t'"):
            as_seconds(pa.array([*neighbours, text]), "t", time_format, epoch=True)


@pytest.mark.parametrize("spelling", ["%d/%m/%Y %H:%M", "%y%m%d%H", "%Y-%d-%m", "%d %b %Y", "%m/%d/%y %I:%M %p"])
def test_arrow_reads_a_format_as_python_does(spelling):
    times = [START + timedelta(hours=37 * k) for k in range(-400, 400)]
    texts = [time.strftime(spelling) for time in times] + ["2024-01-31T18:00:00Z", "NA"]
    for order in (texts, texts[::-1]):
        expected = [parse_time(text, spelling) for text in order]
        assert np.array_equal(as_seconds(pa.array(order), "t", spelling), expected, equal_nan=True)


def test_times_near_1970_keep_their_columns_unit(fit):
    born = np.random.default_rng(0).integers(-20 * 365, 35 * 365, 2_000) * 86_400_000
    _, model = fit({"born": born, "y": born > 0}, {"timestamp": ["born"]})
    in_1971 = datetime(1971, 6, 1)
    assert model.predict_one({"born": epoch(in_1971, 1_000)}) == model.predict_one({"born": in_1971})
    packed = model.featuriser.inputs.pack(pa.table({"born": [epoch(in_1971, 1_000), -86_400_000]}))
    assert packed.numbers[:, 0].tolist() == [516, -1]


def test_digits_that_spell_dates_are_not_taken_for_seconds(fit):
    hours = [int(f"{START + timedelta(hours=k):%Y%m%d%H}") for k in range(200)]
    with pytest.raises(InputError, match=r"data\.time_format: '%Y%m%d%H'"):
        fit({"hour": hours, "y": [0, 1] * 100}, {"timestamp": ["hour"]})


@pytest.mark.parametrize("values", [4e9 + np.arange(30), 1e6 + np.arange(30) / 1e3, 10.0 ** np.arange(40, 70)])
def test_numbers_that_float32_would_merge_stay_apart(fit, values):
    rng = np.random.default_rng(0)
    place = rng.integers(31, size=5_000)
    log = {"x": np.append(values, 0)[place], "y": rng.random(5_000) < np.where(place % 2, 0.9, 0.1)}
    _, model = fit(log, {"numeric": ["x"]})
    assert model.predict({"x": values}) == pytest.approx([0.1, 0.9] * 15, abs=0.2)
    assert model.explain({"x": values}).contributions.shape == (30, 1)


def test_ordinary_numbers_need_no_remainder(fit):
    rng = np.random.default_rng(0)
    log = {"x": rng.normal(size=3_000), "sum": rng.choice([0.1 + 0.2, 0.3, 0.7], 3_000), "y": rng.random(3_000) < 0.5}
    assert fit(log, {"numeric": ["x", "sum"]})[1].featuriser.inputs == Inputs([], [], [], ["x", "sum"], [])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_rare_extreme_is_learned(fit, sign):
    rng = np.random.default_rng(0)
    z = rng.normal(size=40_000)
    log = {"amount": sign * np.exp(1.5 * z), "y": rng.random(40_000) < np.where(z > 2.75, 0.9, 0.002)}
    _, model = fit(log, {"numeric": ["amount"]}, overrides=["forest.rounds=300"])
    assert model.predict({"amount": sign * np.exp(1.5 * z[z > 2.75])}).mean() > 0.7
