"""Fitting `WordVectors`: a vector for each word, such that a text's words sum to what the encoder makes of the text.

Each word starts from its own encoding, weighted by its rarity. Ridge regression then moves the words of some training
texts towards those texts' encodings, so that they take the sense that they have in this log. No label is used.
"""

import re
from collections import Counter
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa
from scipy import sparse
from scipy.sparse.linalg import cg

from embedforest.errors import InputError
from embedforest.features import overlap
from embedforest.features.counting import build_index
from embedforest.features.derived.words import MAX_WORDS, WIDTH, WordVectors, text_vectors, word_keys
from embedforest.features.rows import Rows, hash_values, rows_of
from embedforest.features.text import fold_case, tokenise
from embedforest.fitting.encoder import Encoder
from embedforest.fitting.linear_models import TrainingRows
from embedforest.fitting.projection import fit_projection, principal_axes

MAX_LOG_WORDS, MAX_ENCODER_WORDS = 50_000, 30_000  # the commonest of the sample, and of the encoder's vocabulary
MAX_ENCODED_WORDS = 600_000  # in the texts that are encoded whole
MAX_LETTERS = 40  # in a word that is encoded
RIDGE = 0.2
WORD = re.compile(r"[0-9]+|[a-z\x80-\U0010ffff]+")  # as `text.tokenise` splits a canonical string in lower case


def _distinct_texts(rows: Rows, n_texts: int) -> list[list[str]]:
    """Of each text column, in the rows' order, which is random. Each is cut after the words that are read of it."""
    hashes, columns = hash_values(rows, n_texts, n_texts), []
    for field in range(n_texts):
        spans = rows.spans[np.sort(np.unique(hashes[:, field], return_index=True)[1]), field]
        texts = (rows.data[begin:end].tobytes().decode(errors="replace").lower() for begin, end in spans)
        ends = ((text, [match.end() for match in islice(WORD.finditer(text), MAX_WORDS + 1)]) for text in texts)
        columns.append([text[: own[-2]] if len(own) > MAX_WORDS else text for text, own in ends if own])
    return columns


def _encoded_texts(columns: list[list[str]]) -> list[str]:
    """The columns share `MAX_ENCODED_WORDS` evenly, and what a small one leaves goes to the others."""
    sizes = [np.cumsum([len(WORD.findall(text)) for text in column]) for column in columns]
    room, chosen = MAX_ENCODED_WORDS, []
    for done, number in enumerate(np.argsort([each[-1:].sum() for each in sizes], kind="stable")):
        count = np.searchsorted(sizes[number], room // (len(columns) - done), side="right")
        chosen += columns[number][:count]
        room -= sizes[number][:count][-1:].sum()
    return chosen


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def word_counts(texts: list[str], words: list[str]) -> sparse.csr_array:
    """(texts, words). Each row is divided by the root of its sum, so that long texts' sums are no longer."""
    numbers = {word: number for number, word in enumerate(words)}
    rows = [[numbers[word] for word in WORD.findall(text) if word in numbers] for text in texts]
    sizes, columns = np.array([*map(len, rows)]), np.fromiter(chain(*rows), np.int64)
    values = np.repeat(sizes, sizes) ** -0.5
    return sparse.csr_array((values, columns, np.append(0, sizes.cumsum())), (len(texts), len(words)))


def fit_table(counts: sparse.csr_array, text_encodings: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The word vectors nearest to a multiple of `starts` for which `counts` times them is near `text_encodings`."""
    summed = counts @ starts
    table = starts * max((summed * text_encodings).sum() / (np.square(summed).sum() or 1), 1e-3)
    gram = (counts.T @ counts + RIDGE * sparse.eye_array(len(table))).tocsr()
    solve = partial(cg, gram, rtol=1e-3, maxiter=50, M=sparse.diags_array(1 / gram.diagonal()))
    return table + np.column_stack([solve(column)[0] for column in (counts.T @ (text_encodings - counts @ table)).T])


def _word_table(training: TrainingRows, encoder: Encoder) -> tuple[list[str], np.ndarray]:
    columns = _distinct_texts(training.sample.rows, len(training.inputs.text))
    documents = Counter(word for text in chain(*columns) for word in dict.fromkeys(WORD.findall(text)))
    if not documents:
        raise InputError(
            f"features.pretrained finds no word in the training rows of {', '.join(training.inputs.text)}."
        )
    general = islice(filter(WORD.fullmatch, map(fold_case, encoder.words())), MAX_ENCODER_WORDS)
    words, texts = [*dict.fromkeys(chain(dict(documents.most_common(MAX_LOG_WORDS)), general))], _encoded_texts(columns)
    of_words = encoder.encode([word[:MAX_LETTERS] for word in words], "encode words", training.progress)
    of_texts = encoder.encode(texts, "encode texts", training.progress)
    of_words, of_texts = (_unit(each - each.mean(axis=0)) for each in (of_words, of_texts))
    # A few words keep the axes from being too few, where the log has few different texts.
    axes = principal_axes(np.vstack([of_texts, of_words[:: len(words) // (8 * WIDTH) + 1]]))[1][:, :WIDTH]
    rarities = np.log1p(sum(map(len, columns)) / (1 + np.array([documents[word] for word in words])))
    table = fit_table(word_counts(texts, words), of_texts @ axes, of_words @ axes * np.sqrt(rarities)[:, None])
    return words, np.pad(table, ((1, 0), (0, WIDTH - table.shape[1]))).astype(np.float32)


def fit_words(training: TrainingRows, encoder: Encoder, base: np.ndarray) -> tuple[WordVectors, int]:
    """Also returns the most rows that it reads. `base` is each out-of-fold table's best constant score."""
    (words, table), n_texts, sample = _word_table(training, encoder), len(training.inputs.text), training.sample.rows
    alone = rows_of([pa.array(words, pa.large_string())], np.empty((len(words), 0), np.float32))
    index = build_index(word_keys(alone.data, alone.spans, 1)[0])
    tables = index, _unit(table), np.linalg.norm(table, axis=1)
    pairs = overlap.text_pairs(tokenise(sample.data, sample.spans, n_texts, n_texts, 1, False), n_texts)

    def vectors_of(rows: Rows) -> np.ndarray:
        return text_vectors(*tables, pairs[:0], rows.data, rows.spans, n_texts, np.empty((0, 0), np.float32), 0)

    projection, limit = fit_projection(training, [WIDTH] * n_texts, vectors_of, base)
    return WordVectors(*projection.arrays().values(), pairs, *tables), limit  # type: ignore[call-arg]
