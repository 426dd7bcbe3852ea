"""Seeded fuzzing of the parsers that this package wrote: each input is read rightly or refused with an InputError."""

import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedforest import InputError
from embedforest.features import text
from embedforest.features.rows import Inputs, rows_of
from embedforest.tables import json_lines

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
HOSTILE = st.lists(st.sampled_from([bytes([b]) for b in b'a1 .0eE+-"\\N\n\x1f\0\x80\xbf\xc3\xe4\xf0\xff']), max_size=12)


def tokens_of(values, n_texts, n_bags):
    column = pa.array(values, pa.large_binary())
    rows = rows_of([column] * 3, np.empty((len(values), 0), np.float32))
    return text.tokenise(rows.data, rows.spans, n_texts, n_bags, 1_000)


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
    assert np.array_equal(compiled.whole, plain.whole)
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
    first, plain, other = tokens_of([value, plain_id(value), "x" + value], 0, 0).whole[:, 0]
    assert first == plain != other


def test_ids_that_only_look_alike_stay_apart():
    values = ["7", "007", "7.5", "7.50", "7.", "70", "7e1", "7.01", "-7", "7 7", "77", "7.0.0", ""]
    assert len(set(tokens_of(values, 0, 0).whole[:, 0])) == len(values)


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
        whole = text.tokenise(rows.data, rows.spans, len(inputs.text), inputs.n_bags, 64).whole
        return whole.tolist(), str(rows.numbers)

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
