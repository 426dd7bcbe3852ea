"""Columns from a table of word vectors, which training has made with a pretrained text encoder.

A text's vector is the sum of its words' vectors, scaled to a length of 1, and is then projected as any vector is. Two
texts are also matched word by word. A word's *weight* is its vector's length, which is small for words such as "the".
"""

from dataclasses import dataclass

import numpy as np

from embedforest.features.counting import find_entries
from embedforest.features.derived.base import DerivedColumn, Firsts, Plan, Shape, is_index
from embedforest.features.derived.projection import (
    Projection,
    Shown,
    arrangement_of,
    projection_plan,
    projection_shapes,
)
from embedforest.features.rows import Inputs, Rows
from embedforest.features.text import WORD_BEGIN, WORD_END, mix, tokenise
from embedforest.features.vectors import dot, sum_rows
from embedforest.jit import inner_loop, kernel

WIDTH = 128
MAX_WORDS, MAX_SHORT_WORDS, MAX_LONG_WORDS = 128, 16, 64  # read from a text's start: for its vector, and for matching
# A word's *match* is its highest cosine with any word of the other text. The words are the shorter text's unless named.
MATCHES = (
    "mean_match",
    "least_match",
    "first_match",
    "last_match",
    "unmatched_weight",
    "mean_match_of_second",
    "last_match_of_second",
    "last_word_cosine",
    "least_word_cosine",
)
_N_MATCHES = len(MATCHES)


@dataclass(frozen=True)
class WordVectors(Projection):
    name, shown = "words", Shown(norms=0, components=8, similarities=1)

    pairs: np.ndarray  # int64 (pairs, 2): the texts that are matched, the usually shorter one first
    index: np.ndarray  # uint64 (cells, 2), as `counting.build_index` makes it. Entry 0 is any unknown word.
    directions: np.ndarray  # float32 (entries, WIDTH): unit vectors
    word_weights: np.ndarray  # float32 (entries)

    @classmethod
    def plan(cls, inputs: Inputs) -> Plan:
        lengths = [WIDTH] * len(inputs.text)
        projected = projection_plan(lengths, [*range(len(lengths))], cls.shown)
        pairs = arrangement_of(lengths).compared.tolist()
        matches = [DerivedColumn(name, pair) for pair in pairs for name in MATCHES]
        columns = [each._replace(function=f"words_{each.function}") for each in [*matches, *projected.label_free]]
        return Plan(columns, [], [each._replace(function="words_score") for each in projected.scores])

    def write(self, rows: Rows, fold_tables: np.ndarray, out: np.ndarray, firsts: Firsts) -> None:
        tables = self.index, self.directions, self.word_weights, self.pairs
        vectors = text_vectors(*tables, rows.data, rows.spans, len(self.lengths), out, firsts.label_free)
        self.project(vectors, fold_tables, out, firsts.label_free + len(self.pairs) * _N_MATCHES, firsts.scores)

    def shapes(self, inputs: Inputs, n_outputs: int) -> dict[str, Shape]:
        return projection_shapes([WIDTH] * len(inputs.text), n_outputs) | {
            "pairs": ("i8", len(arrangement_of([WIDTH] * len(inputs.text)).compared), 2),
            "index": ("u8", None, 2),
            "directions": ("f4", None, WIDTH),
            "word_weights": ("f4", len(self.directions)),
        }

    def is_safe(self, inputs: Inputs) -> bool:
        has_texts = self.lengths.tolist() == [WIDTH] * len(inputs.text) != []
        matched = np.array_equal(np.sort(self.pairs), self.arrangement.compared)
        return has_texts and matched and is_index(self.index, len(self.directions))


@kernel
def word_keys(data: np.ndarray, spans: np.ndarray, n_texts: int) -> tuple[np.ndarray, np.ndarray]:
    """The texts' words as keys, none of which is 0, and `Tokens.spans`."""
    texts = np.ascontiguousarray(spans[:, :n_texts])
    tokens = tokenise(data, texts, n_texts, n_texts, np.int64(1), np.bool_(False))  # type: ignore[arg-type]
    keys = tokens.words[: tokens.spans[:, :, WORD_END].max() if len(spans) else 0]
    for k in range(len(keys)):
        keys[k] = mix(keys[k], np.uint64(0)) | np.uint64(1 << 63)
    return keys, tokens.spans


@inner_loop
def _write_matches(
    directions: np.ndarray,
    weights: np.ndarray,
    short: np.ndarray,
    long: np.ndarray,
    long_vector: np.ndarray,
    long_matches: np.ndarray,
    out: np.ndarray,
) -> None:
    if not len(short) or not len(long):
        out[:_N_MATCHES] = np.nan
        return
    matched, weight, least, least_cosine = np.float32(0), np.float32(0), np.float32(1), np.float32(1)
    long_matches[: len(long)] = -1
    for k in range(len(short)):
        direction, match = directions[short[k]], np.float32(-1)
        for other in range(len(long)):
            cosine = np.float32(1) if long[other] == short[k] else dot(direction, directions[long[other]])
            match, long_matches[other] = max(match, cosine), max(long_matches[other], cosine)
        matched, weight = matched + match * weights[short[k]], weight + weights[short[k]]
        out[2], out[3], out[7] = out[2] if k else match, match, dot(direction, long_vector)
        least, least_cosine = min(least, match), min(least_cosine, out[7])
    out[0], out[1], out[4], out[8] = matched / weight, least, weight - matched, least_cosine
    matched, weight = np.float32(0), np.float32(0)
    for other in range(len(long)):
        matched, weight = matched + long_matches[other] * weights[long[other]], weight + weights[long[other]]
    out[5], out[6] = matched / weight, long_matches[len(long) - 1]


@kernel
def text_vectors(
    index: np.ndarray,
    directions: np.ndarray,
    weights: np.ndarray,
    pairs: np.ndarray,
    data: np.ndarray,
    spans: np.ndarray,
    n_texts: int,
    out: np.ndarray,
    first_column: int,
) -> np.ndarray:
    """Each row's texts' vectors, with NaN for a text of no known word. Each pair's MATCHES are written to `out`."""
    keys, places = word_keys(data, spans, n_texts)
    entries, vectors = find_entries(keys.reshape(1, -1), index)[0], np.empty((len(spans), n_texts * WIDTH), np.float32)
    known, sizes, factors = np.empty((n_texts, MAX_WORDS), "i4"), np.empty(n_texts, "i8"), np.empty(MAX_WORDS, "f4")
    _read_texts(directions, weights, pairs, entries, places, known, sizes, factors, vectors, out, first_column)
    return vectors


@inner_loop
def _read_texts(
    directions: np.ndarray,
    weights: np.ndarray,
    pairs: np.ndarray,
    entries: np.ndarray,
    places: np.ndarray,
    known: np.ndarray,
    sizes: np.ndarray,
    factors: np.ndarray,
    vectors: np.ndarray,
    out: np.ndarray,
    first_column: int,
) -> None:
    for i in range(len(places)):
        for t in range(len(sizes)):
            begin, size, vector = places[i, t, WORD_BEGIN], 0, vectors[i, t * WIDTH : (t + 1) * WIDTH]
            for entry in entries[begin : min(places[i, t, WORD_END], begin + MAX_WORDS)]:
                if entry:
                    known[t, size], factors[size] = entry, weights[entry]
                    size += 1
            sum_rows(directions, 0, known[t, :size], factors, vector)
            sizes[t], scale = size, np.float32(1) / np.sqrt(dot(vector, vector))
            for j in range(WIDTH):
                vector[j] *= scale
        for p in range(len(pairs)):
            a, b = pairs[p, 0], pairs[p, 1]
            short, long = known[a, : min(sizes[a], MAX_SHORT_WORDS)], known[b, : min(sizes[b], MAX_LONG_WORDS)]
            own = out[i, first_column + p * _N_MATCHES :]
            _write_matches(directions, weights, short, long, vectors[i, b * WIDTH :], factors, own)
