"""Reading vectors in every spelling, and the projection's kernel against NumPy."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from benchmarks.accuracy.kind_logs import list_column

from embedforest import InputError
from embedforest.features.derived.projection import CENTROIDS, COMPONENTS, Projection, projection_shapes
from embedforest.features.inference.kinds import choose_kinds
from embedforest.features.rows import Inputs
from embedforest.tables.columns import as_table

INPUTS = Inputs([], [], [], [], [], added={"vector": {"v": 40}})
VECTORS = (np.random.default_rng(0).integers(-999, 999, size=(3, 40)) / 8).astype(np.float32)
SPELLINGS = {
    "list": np.ndarray.tolist,
    "tuple": lambda v: tuple(v.tolist()),
    "float32": lambda v: v,
    "float64": lambda v: v.astype(np.float64),
    "float16": lambda v: v.astype(np.float16),
    "strings": lambda v: [*map(str, v)],
    "json": lambda v: json.dumps(v.tolist()),
    "numpy": str,
    "repr": repr,
    "scalars": lambda v: str(list(v)),
    "postgres": lambda v: "{" + ",".join(map(str, v)) + "}",
    "parentheses": lambda v: str(tuple(v.tolist())),
    **{f"joined by {mark!r}": lambda v, mark=mark: mark.join(map(str, v)) for mark in (" ", ",", ";", "|", ", ")},
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_the_same_vector(spell):
    values, expected = [*map(spell, VECTORS), None], np.vstack([VECTORS, np.full(40, np.nan)])
    np.testing.assert_array_equal(INPUTS.pack(as_table(pd.DataFrame({"v": values}), ["v"])).vectors, expected)
    np.testing.assert_array_equal(np.vstack([INPUTS.pack_one({"v": value}).vectors for value in values]), expected)


def test_a_matrix_is_a_column_of_vectors():
    for table in ({"v": VECTORS}, pl.DataFrame({"v": VECTORS}), pa.table({"v": list_column(VECTORS)})):
        np.testing.assert_array_equal(INPUTS.pack(as_table(table, ["v"])).vectors, VECTORS)


@pytest.mark.parametrize("missing", [None, [], "", "[]", "NaN", np.nan, [np.nan] * 40, [None] * 40])
def test_a_vector_may_be_missing(missing):
    assert np.isnan(INPUTS.pack_one({"v": missing}).vectors).all()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([0.5] * 39, "vectors of 40 numbers, but has one of 39"),
        (np.ones(41, np.float32), "but has one of 41"),
        ([0.5] * 5_000, "the limit is 4,096"),
        ([np.nan] + [0.5] * 39, "missing, infinite or beyond"),
        ([np.inf] + [0.5] * 39, "missing, infinite or beyond"),
        ([1e300] + [0.5] * 39, "missing, infinite or beyond"),
        (["secret"] * 40, "should hold numbers"),
        ([[0.5] * 40], "a flat list"),
        (0.5, "a flat list"),
        (str(np.ones(2_000)), "shortened"),
        (";".join(["0,5"] * 20), "decimal commas"),
    ],
)
def test_a_bad_vector_is_refused_by_name(value, cause):
    for pack in (lambda: INPUTS.pack_one({"v": value}), lambda: INPUTS.pack(as_table({"v": [value]}, ["v"]))):
        with pytest.raises(InputError, match=f"Column 'v'.*{cause}") as caught:
            pack()
        assert "secret" not in str(caught.value)


def test_vectors_are_told_from_lists_of_ids():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(300, 6))
    vector_columns = {"listed": vectors.tolist(), "fixed": list_column(vectors), "written": [*map(str, vectors)]}
    others = {
        "ids": rng.integers(99, size=(300, 6)).tolist(),
        "ids_as_floats": rng.integers(99, size=(300, 6)).astype(float).tolist(),
        "prices": [row[: rng.integers(1, 6)].round(1).tolist() for row in vectors],
    }
    choices = choose_kinds(pa.table(vector_columns | others | {"y": rng.integers(2, size=300)}), "y", [])
    expected = dict.fromkeys(vector_columns, ("vector",)) | dict.fromkeys(others, ("category",))
    assert {name: choice.kinds for name, choice in choices.items()} == expected


def test_the_projection_matches_numpy():
    rng, lengths = np.random.default_rng(0), [40, 40, 5]
    arrays = {
        name: rng.normal(0, 0.1, shape).astype(kind) for name, (kind, *shape) in projection_shapes(lengths, 2).items()
    }
    projection = Projection(**arrays | {"lengths": np.array(lengths), "used": np.ones(6, bool)})
    row, out = rng.normal(size=85).astype(np.float32), np.empty((1, 76 + 6 * 2), np.float32)
    projection.project(row[None], np.zeros(1, np.int64), out, 0, 76)

    vectors, centred = np.split(row, [40, 80]), np.split(row - projection.centres, [40, 80])
    components = [each @ axes for each, axes in zip(centred, np.split(projection.axes, [40, 80]), strict=True)]
    centroids = projection.centroids.reshape(3, COMPONENTS, CENTROIDS)
    nearness = [components[v] @ centroids[v] + projection.centroid_biases[v] for v in range(3)]
    powers = [(1 + (each - each.max()) / 8).clip(0) ** 8 for each in nearness]
    memberships = [each / each.sum() for each in powers]
    cosine, centred_cosine = (a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b, _ in (vectors, centred))
    own = [[np.linalg.norm(vectors[v]), *(components[v] if v < 2 else vectors[v])] for v in range(3)]
    similarities = [cosine, centred_cosine, vectors[0] @ vectors[1], np.linalg.norm(vectors[0] - vectors[1])]
    np.testing.assert_allclose(out[0, :76], np.concatenate([*own, similarities]), rtol=1e-3, atol=1e-5)

    bases = [np.append(centred[v], memberships[v]) for v in range(3)]
    bases += [np.outer(components[a], components[b]).ravel() for a, b in ((0, 1), (0, 2), (1, 2))]
    bases[3] = np.concatenate([bases[3], centred[0] * centred[1], [centred_cosine]])
    weights = np.split(projection.weights[0], np.cumsum([*map(len, bases)])[:-1], axis=1)
    scores = np.array([each @ basis for each, basis in zip(weights, bases, strict=True)]) + projection.biases[0].T
    np.testing.assert_allclose(out[0, 76:], scores.ravel(), atol=1e-4)
