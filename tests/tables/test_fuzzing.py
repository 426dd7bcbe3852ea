"""Seeded fuzzing of the parsers that this package wrote: each input is read rightly or refused with an InputError."""

import io
import json
import random
import re
import shutil
from contextlib import suppress
from decimal import Decimal
from types import SimpleNamespace

import lightgbm
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st

import embedforest
from embedforest import Forest, InputError
from embedforest.features import text
from embedforest.features.rows import Inputs, rows_of
from embedforest.model import saved
from embedforest.tables import json_lines

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
ROUNDS = 120
HOSTILE = st.lists(st.sampled_from([bytes([b]) for b in b'a1 .0eE+-"\\N\n\x1f\0\x80\xbf\xc3\xe4\xf0\xff']), max_size=12)


def tokens_of(values, n_texts, n_bags):
    column = pa.array(values, pa.large_binary())
    rows = rows_of([column] * 3, np.empty((len(values), 0), np.float32))
    return text.tokenise(rows.data, rows.spans, n_texts, n_bags, 1_000, True)


@seeded
@given(st.lists(HOSTILE.map(b"".join), min_size=1, max_size=3))
def test_the_kernels_stay_within_their_arrays_on_any_bytes(values):
    """As plain Python, the same code has NumPy's bounds checks."""
    compiled = tokens_of(values, 1, 2)
    line = np.frombuffer(values[0] + b"\n", np.uint8)
    with pytest.MonkeyPatch.context() as patch, np.errstate(over="ignore"):
        for name, function in vars(text).items():
            if hasattr(function, "py_func"):
                patch.setattr(text, name, function.py_func)
        plain = tokens_of(values, 1, 2)
    used = plain.spans[..., text.GRAM_END].max()
    assert np.array_equal(compiled.value_hashes, plain.value_hashes)
    assert np.array_equal(compiled.grams[:used], plain.grams[:used])
    assert ((compiled.grams[:used] >= 0) & (compiled.grams[:used] < 1_000)).all()
    assert np.array_equal(json_lines.quote_scalars(line), json_lines.quote_scalars.py_func(line))


def plain_id(value):
    value = value.strip()
    number = re.fullmatch(r"(-?\d+)(?:\.(\d+)(?:[eE]\+?(\d\d?))?|[eE]\+(\d\d?))", value)
    if not number or Decimal(value) != int(Decimal(value)):
        return value
    power = int(number[3] or number[4] or 0)
    return number[1] + (number[2] or "").ljust(power, "0")[:power]


@seeded
@given(
    st.text("0017..eE+- a", max_size=8) | st.from_regex(r" ?-?[017]{1,2}(\.[005]{1,3})?([eE]\+?[012])?", fullmatch=True)
)
def test_an_id_is_hashed_as_its_plain_spelling(value):
    first, plain, other = tokens_of([value, plain_id(value), "x" + value], 0, 0).value_hashes[:, 0]
    assert first == plain != other


def test_ids_that_only_look_alike_stay_apart():
    values = ["7", "007", "7.5", "7.50", ".7", "70", "7e1", "7.01", "-7", "7 7", "77", "7.0.0", ""]
    assert len(set(tokens_of(values, 0, 0).value_hashes[:, 0])) == len(values)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("aB1 .[]',\0é\ud800\uff21") | st.dates(),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@seeded
@given(st.sampled_from(["text", "lists", "category", "numeric", "timestamp"]), VALUES)
def test_one_row_and_a_batch_read_any_value_alike(kind, value):
    inputs = Inputs(
        **{"text": [], "lists": [], "category": [], "numeric": [], "timestamp": [], kind: ["x"]}, caseless=["x"]
    )

    def outcome(pack):
        try:
            rows = pack()
        except InputError as error:
            return "'x'" in str(error) or error
        value_hashes = text.tokenise(rows.data, rows.spans, len(inputs.text), inputs.n_bags, 64, True).value_hashes
        return value_hashes.tolist(), str(rows.numbers)

    assert outcome(lambda: inputs.pack_one({"x": value})) == outcome(
        lambda: inputs.pack(pa.table({"": [0]}), {"x": value})
    )


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("text", "a" * (2**20 + 1), "1,048,577 bytes; the limit is 1,048,576"),
        ("text", "é" * 2**20, "the limit is 1,048,576"),
        ("category", "a" * 2**21, "the limit is 1,048,576"),
        ("lists", [1] * 100_001, "100,001 IDs; the limit is 100,000"),
    ],
    ids=["text", "accents", "id", "list"],
)
def test_a_value_past_its_limit_is_refused(kind, value, message):
    inputs = Inputs(**{"text": [], "lists": [], "category": [], "numeric": [], "timestamp": [], kind: ["x"]})
    for pack in (lambda v: inputs.pack_one({"x": v}), lambda v: inputs.pack(pa.table({"x": [v]}))):
        with pytest.raises(InputError, match=f"'x'.*{message}"):
            pack(value)
        assert pack(value[:100_000]).size == 1


ODD_NUMBERS = [0, 1, -1, -2, 7, 255, 65_536, 2**31 - 1, -(2**31), 2**40]


def damaged_array(array, rng):
    kind = rng.randrange(6)
    if kind == 0 and array.ndim:
        axis = rng.randrange(array.ndim)
        return array.take(np.arange(rng.choice([0, array.shape[axis] // 2, max(array.shape[axis] - 1, 0)])), axis)
    if kind == 1:
        return rng.choice([array.ravel(), array[None], array.astype(np.float16), array.astype(np.int8), array.T])
    array = array.copy()
    values = ODD_NUMBERS + [np.nan, np.inf] * (array.dtype.kind == "f")
    for _ in range(rng.choice([1, 30]) if array.size else 0):
        array.flat[rng.randrange(array.size)] = np.array(rng.choice(values)).astype(array.dtype)
    return array


def damaged_settings(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        key, value = rng.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
        if rng.random() < 0.2:
            del value[key]
        else:
            value[key] = damaged_settings(value[key], rng)
        return value
    return rng.choice([None, 0, -1, 1e308, 10**400, "", "query", [], {}, [[]], [7], True])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_damaged_model_is_refused_or_scores_safely(clicks, tmp_path):
    """The checksums are made to fit, so that the damage reaches the checks behind them."""
    folder, rng = shutil.copytree(clicks[0] / "out/model", tmp_path / "model"), random.Random(0)
    rows = pq.read_table(clicks[0] / "test.parquet")[:200]
    original, refused = json.loads((folder / "model.json").read_text()), 0
    del original["checksum"]
    for _ in range(ROUNDS):
        if rng.random() < 0.3:
            key = rng.choice(list(original))
            content = original | {key: damaged_settings(original[key], rng)}
        else:
            name, stream = rng.choice(original["arrays"]), io.BytesIO()
            np.save(stream, damaged_array(np.load(folder / name), rng))
            data = stream.getvalue()[: None if rng.random() < 0.9 else rng.randrange(200)]
            changed = f"{name.rsplit('.', 2)[0]}.{saved._checksum(data)}.npy"
            (folder / changed).write_bytes(data)
            content = original | {"arrays": [changed if each == name else each for each in original["arrays"]]}
        (folder / "model.json").write_text(json.dumps(content | {"checksum": saved._settings_checksum(content)}))
        try:
            model = embedforest.load(folder)
            assert len(model.predict(rows)) == 200
            model.predict_one(rows[:1].to_pylist()[0])
        except InputError:
            refused += 1
        for path in set(folder.glob("*.npy")) - {folder / name for name in original["arrays"]}:
            path.unlink()
    assert ROUNDS // 4 < refused < ROUNDS


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_a_forest_with_edited_numbers_is_refused_or_scores_safely(library):
    """Both libraries load a model file without checking its links, so an edited one can reach the importers."""
    rng, rows = random.Random(0), np.random.default_rng(0).normal(size=(300, 4))
    if library == "lightgbm":
        booster = lightgbm.train({"num_leaves": 5, "verbose": -1}, lightgbm.Dataset(rows, rows.sum(axis=1)), 3)
        model, fields = (
            booster.model_to_string(),
            r"\n(?:split_feature|threshold|decision_type|\w+_child|leaf_value)=.+",
        )
    else:
        booster = xgboost.train({"max_depth": 2}, xgboost.DMatrix(rows, rows.sum(axis=1)), 3)
        model, fields = booster.save_raw("json").decode(), r'"(?:\w+_children|split_[ic]\w+|tree_info)":\[[^]]+'
    lists = re.finditer(fields, model)
    places = [each.span() for found in lists for each in re.compile(r"-?\d[-+\d.eE]*").finditer(model, *found.span())]
    imported = 0
    for _ in range(ROUNDS):
        start, end = rng.choice(places)
        edited = f"{model[:start]}{rng.choice(ODD_NUMBERS[:-1])}{model[end:]}"
        stand_in = SimpleNamespace(
            model_to_string=edited.__str__,
            save_raw=lambda _, edited=edited: edited,
            num_model_per_iteration=lambda: 1,
            num_feature=lambda: 4,
            feature_name=list,
            feature_names=None,
        )
        with suppress(InputError):
            forest = getattr(Forest, f"from_{library}")(stand_in)
            assert forest.predict(rows)[:1] == pytest.approx(forest.predict(rows[:1]), rel=1e-5, abs=1e-5)
            imported += 1
    assert 0 < imported < ROUNDS
