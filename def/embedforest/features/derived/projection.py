"""Columns from vectors: principal components, similarities, and scores that are linear in a wide *basis*.

A vector's basis is the vector itself and its *memberships*, which say how near it lies to each of many centroids. A
pair's basis is the products of their components, and for vectors of one length their elementwise product and cosine.

Layout. A row's vectors lie end to end, and `bounds` says where each starts. Its bases lie end to end too, in scratch
memory that stays in the first-level cache, and a score is one dot product with a stretch of that.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import ClassVar, NamedTuple, Self

import numpy as np

from embedforest.features.derived.base import MAX_SCORE, DerivedColumn, Deriver, Firsts, Plan, Shape
from embedforest.features.rows import Inputs, Rows
from embedforest.features.vectors import dot, sum_rows
from embedforest.jit import inner_loop, kernel

COMPONENTS, CENTROIDS = 32, 256
MAX_COMPARED, MAX_CROSSED = 10, 3  # the pairs that get similarities, and those that get a score
SIMILARITIES = ("cosine", "centred_cosine", "dot", "distance")
FAR = np.float32(1 << 20)  # the largest size of a scaled, squared distance, and that of a centroid which isn't used


class Arrangement(NamedTuple):
    """What follows from the vectors' lengths alone."""

    bounds: np.ndarray  # int64 (vectors + 1)
    compared: np.ndarray  # int64 (pairs, 2)
    crossed: np.ndarray  # int64 (pairs, 2)
    basis_bounds: np.ndarray  # int64 (scores + 1): each vector's basis, then each crossed pair's


def arrangement_of(lengths: list[int]) -> Arrangement:
    pairs = sorted(combinations(range(len(lengths)), 2), key=max)
    alike = [(a, b) for a, b in pairs if lengths[a] == lengths[b]]
    crossed = [*dict.fromkeys(alike + pairs)][:MAX_CROSSED]
    sizes = [length + CENTROIDS for length in lengths]
    sizes += [COMPONENTS**2 + (lengths[a] + 1 if lengths[a] == lengths[b] else 0) for a, b in crossed]
    return Arrangement(
        np.cumsum([0, *lengths]),
        np.array(alike[:MAX_COMPARED], np.int64).reshape(-1, 2),
        np.array(crossed, np.int64).reshape(-1, 2),
        np.cumsum([0, *sizes]),
    )


class Shown(NamedTuple):
    """How many of each become tabular columns."""

    norms: int  # 1 or 0
    components: int  # a vector of no more numbers than this shows those instead
    similarities: int


def projection_plan(lengths: list[int], raw_columns: list[int], shown: Shown) -> Plan:
    arrangement, label_free = arrangement_of(lengths), list[DerivedColumn]()
    for length, raw_column in zip(lengths, raw_columns, strict=True):
        is_short = length <= shown.components
        names = (f"{'number' if is_short else 'component'}_{k}" for k in range(min(length, shown.components)))
        label_free += [DerivedColumn("norm", [raw_column])] * shown.norms
        label_free += [DerivedColumn(name, [raw_column], lasting=is_short) for name in names]
    for pair in arrangement.compared:
        own = [raw_columns[each] for each in pair]
        label_free += [DerivedColumn(name, own) for name in SIMILARITIES[: shown.similarities]]
    scored = [*([each] for each in range(len(lengths))), *arrangement.crossed]
    return Plan(label_free, [], [DerivedColumn("vector_score", [raw_columns[each] for each in own]) for own in scored])


@dataclass(frozen=True)
class Projection(Deriver):
    name, by_table = "vector", ("weights", "biases")
    shown: ClassVar = Shown(1, COMPONENTS, len(SIMILARITIES))

    lengths: np.ndarray  # int64 (vectors)
    centres: np.ndarray  # float32 (all lengths): the mean vectors
    axes: np.ndarray  # float32 (all lengths, COMPONENTS), scaled so that a vector's components have a mean square of 1
    centroids: np.ndarray  # float32 (vectors x COMPONENTS, CENTROIDS), times the memberships' sharpness
    centroid_biases: np.ndarray  # float32 (vectors, CENTROIDS): with `centroids`, minus the squared distances
    weights: np.ndarray  # float32 (out-of-fold tables, outputs, all bases)
    biases: np.ndarray  # float32 (out-of-fold tables, outputs, scores)
    used: np.ndarray  # bool (scores): the others are 0, and their bases aren't made

    @classmethod
    def plan(cls, inputs: Inputs) -> Plan:
        lengths, first = inputs.vector_kind.lengths, len(inputs.fields) + len(inputs.number_sources)
        return projection_plan([*lengths.values()], [*range(first, first + len(lengths))], cls.shown)

    @cached_property
    def arrangement(self) -> Arrangement:
        return arrangement_of(self.lengths.tolist())

    @cached_property
    def _tables(self) -> tuple[np.ndarray, ...]:
        counting = np.arange(max(self.lengths.max(), COMPONENTS), dtype=np.int32)
        tables = self.centres, self.axes, self.centroids, self.centroid_biases, self.weights, self.biases
        return *self.arrangement, *tables, self.used, counting, np.array(self.shown)

    def write(self, rows: Rows, fold_tables: np.ndarray, out: np.ndarray, firsts: Firsts) -> None:
        self.project(rows.vectors, fold_tables, out, firsts.label_free, firsts.scores)

    def project(self, vectors: np.ndarray, fold_tables: np.ndarray, out: np.ndarray, column: int, score: int) -> None:
        """Into `out`, from the places of the first column and the first score."""
        scratch = np.empty((1, self.weights.shape[2]), np.float32)
        _project(self._tables, vectors, fold_tables, scratch, out, column, score)

    def bases(self, vectors: np.ndarray) -> np.ndarray:
        """(rows, all bases). A basis that needs a missing vector starts with NaN."""
        plan = projection_plan(self.lengths.tolist(), [0] * len(self.lengths), self.shown)
        bases = np.empty((len(vectors), self.weights.shape[2]), np.float32)
        out = np.empty((len(vectors), len(plan.label_free) + self.biases[0].size), np.float32)
        _project(self._tables, vectors, np.zeros(len(vectors), np.int64), bases, out, 0, len(plan.label_free))
        return bases

    def with_scores(self, used: np.ndarray) -> Self:
        return replace(self, used=used)

    def shapes(self, inputs: Inputs, n_outputs: int) -> dict[str, Shape]:
        return projection_shapes([*inputs.vector_kind.lengths.values()], n_outputs)

    def is_safe(self, inputs: Inputs) -> bool:
        return self.lengths.tolist() == [*inputs.vector_kind.lengths.values()] != []


def projection_shapes(lengths: list[int], n_outputs: int) -> dict[str, Shape]:
    basis_bounds = arrangement_of(lengths).basis_bounds
    return {
        "lengths": ("i8", len(lengths)),
        "centres": ("f4", sum(lengths)),
        "axes": ("f4", sum(lengths), COMPONENTS),
        "centroids": ("f4", len(lengths) * COMPONENTS, CENTROIDS),
        "centroid_biases": ("f4", len(lengths), CENTROIDS),
        "weights": ("f4", 1, n_outputs, int(basis_bounds[-1])),
        "biases": ("f4", 1, n_outputs, len(basis_bounds) - 1),
        "used": ("?", len(basis_bounds) - 1),
    }


@inner_loop
def _memberships(nearness: np.ndarray, biases: np.ndarray) -> None:
    """In place, the softmax of `nearness` plus `biases`, with (1 + x / 8) ** 8 for the exponential.

    That, and taking the largest in fixed point, lets every loop run in vector registers.
    """
    top = np.int32(-FAR * 64)
    for k in range(CENTROIDS):
        value = nearness[k] + biases[k]
        nearness[k] = min(value, FAR) if value > -FAR else -FAR
        top = max(top, np.int32(nearness[k] * np.float32(64)))
    for k in range(CENTROIDS):
        root = max(np.float32(1) + (nearness[k] - np.float32(top) / np.float32(64)) / np.float32(8), np.float32(0))
        nearness[k] = (root * root) * (root * root)
    scale = np.float32(1) / dot(nearness[:CENTROIDS], nearness)
    for k in range(CENTROIDS):
        nearness[k] *= nearness[k] * scale


@inner_loop
def _rounded(norm: float) -> float:
    """To a 512th of an octave, so that unit vectors have one norm and not a spread of rounding errors."""
    return np.exp2(np.rint(np.log2(norm) * 512) / 512)


@inner_loop
def cosine(a: np.ndarray, b: np.ndarray) -> np.float32:
    return dot(a, b) / (np.sqrt(dot(a, a)) * np.sqrt(dot(b, b)))


@inner_loop
def _write_similarities(
    a: np.ndarray, b: np.ndarray, centred_a: np.ndarray, centred_b: np.ndarray, out: np.ndarray
) -> None:
    """The first alone, or all of them."""
    product, square_a, square_b = dot(a, b), dot(a, a), dot(b, b)
    out[0] = product / (np.sqrt(square_a) * np.sqrt(square_b))
    if len(out) > 1:
        out[1], out[2] = cosine(centred_a, centred_b), product
        out[3] = np.sqrt(np.abs(square_a + square_b - np.float32(2) * product))


@inner_loop
def _write_pair_basis(
    components_a: np.ndarray, components_b: np.ndarray, a: np.ndarray, b: np.ndarray, basis: np.ndarray
) -> None:
    for j in range(COMPONENTS):
        products, factor = basis[j * COMPONENTS :], components_a[j]
        for k in range(COMPONENTS):
            products[k] = factor * components_b[k]
    if len(a) == len(b):
        products, similarity = basis[COMPONENTS**2 :], cosine(a, b)
        for j in range(len(a)):
            products[j] = a[j] * b[j]
        products[len(a)] = similarity if np.isfinite(similarity) else 0


@kernel
def _project(
    tables: tuple, vectors: np.ndarray, fold_tables: np.ndarray, bases: np.ndarray, out: np.ndarray, at: int, first: int
) -> None:
    """`bases` has a row for each row, or one that they all reuse. Columns start at `at`, and scores at `first`."""
    components = np.empty((len(tables[0]) - 1, COMPONENTS), np.float32)
    _project_rows(tables, vectors, fold_tables, bases, components, out, at, first)


@inner_loop
def _project_rows(
    tables: tuple,
    vectors: np.ndarray,
    fold_tables: np.ndarray,
    bases: np.ndarray,
    components: np.ndarray,
    out: np.ndarray,
    first_column: int,
    first_score: int,
) -> None:
    bounds, compared, crossed, starts, centres, axes, centroids, centroid_biases, weights, biases = tables[:10]
    used, counting, sizes = tables[10:]
    n_norms, n_shown, n_similarities = sizes[0], sizes[1], sizes[2]
    n_vectors, n_outputs = len(components), weights.shape[1]
    for i in range(len(vectors)):
        row, basis, at = vectors[i], bases[min(i, len(bases) - 1)], first_column
        for v in range(n_vectors):
            vector, centre = row[bounds[v] : bounds[v + 1]], centres[bounds[v] :]
            centred, memberships = basis[starts[v] :], basis[starts[v] + len(vector) :]
            for j in range(len(vector)):
                centred[j] = vector[j] - centre[j]
            sum_rows(axes, bounds[v], counting[: len(vector)], centred, components[v])
            if used[v]:
                sum_rows(centroids, v * COMPONENTS, counting[:COMPONENTS], components[v], memberships)
                _memberships(memberships, centroid_biases[v])
            if n_norms:
                out[i, at] = _rounded(np.sqrt(dot(vector, vector)))
            shown, own = vector if len(vector) <= n_shown else components[v, :n_shown], out[i, at + n_norms :]
            for j in range(len(shown)):
                own[j] = shown[j]
            at += n_norms + len(shown)
        for p in range(len(compared)):
            a, b = compared[p, 0], compared[p, 1]
            _write_similarities(
                row[bounds[a] : bounds[a + 1]],
                row[bounds[b] : bounds[b + 1]],
                basis[starts[a] : starts[a + 1] - CENTROIDS],
                basis[starts[b] : starts[b + 1] - CENTROIDS],
                out[i, at + p * n_similarities : at + (p + 1) * n_similarities],
            )
        for p in range(len(crossed)):
            if not used[n_vectors + p]:
                continue
            a, b = crossed[p, 0], crossed[p, 1]
            _write_pair_basis(
                components[a],
                components[b],
                basis[starts[a] : starts[a + 1] - CENTROIDS],
                basis[starts[b] : starts[b + 1] - CENTROIDS],
                basis[starts[n_vectors + p] :],
            )
        for s in range(len(starts) - 1):
            own = basis[starts[s] : starts[s + 1]]
            for k in range(n_outputs):
                table = fold_tables[i]
                score = biases[table, k, s] + dot(own, weights[table, k, starts[s] :]) if used[s] else np.float32(0)
                out[i, first_score + s * n_outputs + k] = np.minimum(np.maximum(score, -MAX_SCORE), MAX_SCORE)
