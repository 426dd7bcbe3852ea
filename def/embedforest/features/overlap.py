"""How long each text is, and how much each pair of texts has in common."""

from itertools import combinations

import numpy as np

from embedforest.features.text import GRAM_BEGIN, GRAM_END, WORD_BEGIN, WORD_END, Tokens
from embedforest.jit import inner_loop, kernel

MAX_PAIRS = 10
MAX_WORDS = 64  # word matching is quadratic, so it reads only a text's first words
LENGTHS = ("words", "letters", "rarity")
MEASURES = (
    "shared grams",
    "cosine",
    "share of first",
    "share of second",
    "missed weight",
    "least word share",
    "first word share",
    "last word share",
    "matched word share",
    "matched word pairs",
    "first match at",
    "last word at",
    "words after last word",
)
_N_LENGTHS, _N_MEASURES = len(LENGTHS), len(MEASURES)
_IN_SHORT, _IN_LONG = 1, 2


def text_pairs(tokens: Tokens, n_texts: int) -> np.ndarray:
    """The pairs of text fields to compare, each with its usually shorter text first."""
    letters = (tokens.spans[:, :, GRAM_END] - tokens.spans[:, :, GRAM_BEGIN]).sum(axis=0)
    pairs = sorted(combinations(range(n_texts), 2), key=max)[:MAX_PAIRS]
    return np.array([sorted(pair, key=letters.__getitem__) for pair in pairs], np.int64).reshape(-1, 2)


def gram_weights(tokens: Tokens, n_texts: int, n_grams: int) -> np.ndarray:
    """Each gram's squared inverse document frequency, over the distinct texts of a sample."""
    documents, n_documents = np.zeros(n_grams), 0
    for field in range(n_texts):
        _, rows = np.unique(tokens.value_hashes[:, field], return_index=True)
        _count_documents(tokens.grams, tokens.spans[rows, field], documents)
        n_documents += len(rows)
    return np.square(np.log((n_documents + 2) / (documents + 1))).astype(np.float32)


@kernel
def _count_documents(grams: np.ndarray, spans: np.ndarray, documents: np.ndarray) -> None:
    last_seen = np.zeros(len(documents), np.int64)
    for i in range(len(spans)):
        for gram in grams[spans[i, GRAM_BEGIN] : spans[i, GRAM_END]]:
            documents[gram] += last_seen[gram] != i + 1
            last_seen[gram] = i + 1


@inner_loop
def find_word(grams: np.ndarray, word_starts: np.ndarray, word: int, begin: int, end: int) -> int:
    """Where among the words from `begin` to `end` a word first occurs, give or take a two-letter ending; else -1."""
    start, size = word_starts[word], word_starts[word + 1] - word_starts[word]
    for other in range(begin, min(end, begin + MAX_WORDS)):
        other_start = word_starts[other]
        if grams[other_start] != grams[start]:
            continue
        other_size = word_starts[other + 1] - other_start
        stem = min(size, other_size)
        if size == other_size or (stem >= 3 and abs(size - other_size) <= 2):
            same = True
            for k in range(1, stem - 1):
                same &= grams[start + k] == grams[other_start + k]
            if same:
                return other - begin
    return -1


@kernel
def overlap(tokens: Tokens, pairs: np.ndarray, weights: np.ndarray, tabular: np.ndarray, first_column: int) -> None:
    """Write LENGTHS for each bag, then MEASURES for each pair, into `tabular` from `first_column` on.

    One byte a gram marks which of the two texts holds it, so sets are compared without sorting or hashing.
    """
    _compare(tokens, pairs, weights, tabular, first_column, np.zeros(len(weights) if len(pairs) else 0, np.uint8))


@inner_loop
def _compare(
    tokens: Tokens, pairs: np.ndarray, weights: np.ndarray, tabular: np.ndarray, first_column: int, marks: np.ndarray
) -> None:
    spans, grams, word_starts = tokens.spans, tokens.grams.view(np.uint32), tokens.word_starts
    for i in range(len(spans)):
        at = first_column
        for f in range(spans.shape[1]):
            rarity = np.float32(0)
            for gram in grams[spans[i, f, GRAM_BEGIN] : spans[i, f, GRAM_END]]:
                rarity += weights[gram]
            letters = spans[i, f, GRAM_END] - spans[i, f, GRAM_BEGIN]
            tabular[i, at] = spans[i, f, WORD_END] - spans[i, f, WORD_BEGIN]
            tabular[i, at + 1] = letters
            tabular[i, at + 2] = rarity / letters
            at += _N_LENGTHS
        for p in range(len(pairs)):
            a, b = pairs[p, 0], pairs[p, 1]
            short = grams[spans[i, a, GRAM_BEGIN] : spans[i, a, GRAM_END]]
            long = grams[spans[i, b, GRAM_BEGIN] : spans[i, b, GRAM_END]]
            short_weight, long_weight, shared_weight, shared = np.float32(0), np.float32(0), np.float32(0), 0
            for gram in long:
                long_weight += weights[gram] * np.float32(marks[gram] == 0)
                marks[gram] = _IN_LONG
            for gram in short:
                short_weight += weights[gram] * np.float32(marks[gram] & _IN_SHORT == 0)
                shared_weight += weights[gram] * np.float32(marks[gram] == _IN_LONG)
                shared += marks[gram] == _IN_LONG
                marks[gram] |= _IN_SHORT
            tabular[i, at] = shared
            tabular[i, at + 1] = shared_weight / np.sqrt(short_weight * long_weight)
            tabular[i, at + 2] = shared_weight / short_weight
            tabular[i, at + 3] = shared_weight / long_weight
            tabular[i, at + 4] = short_weight - shared_weight

            begin, long_begin, long_end = spans[i, a, WORD_BEGIN], spans[i, b, WORD_BEGIN], spans[i, b, WORD_END]
            end = min(spans[i, a, WORD_END], begin + MAX_WORDS)
            least, first, share = np.nan, np.nan, np.nan
            matched, in_sequence, earliest, place = 0, 0, MAX_WORDS, -1
            for word in range(begin, end):
                found = 0
                for gram in grams[word_starts[word] : word_starts[word + 1]]:
                    found += marks[gram] >= _IN_LONG
                share = found / (word_starts[word + 1] - word_starts[word])
                least, first = (share, share) if word == begin else (min(least, share), first)
                before, place = place, find_word(grams, word_starts, word, long_begin, long_end) if found else -1
                if place >= 0:
                    matched += 1
                    in_sequence += before >= 0 and place == before + 1
                    earliest = min(earliest, place)
            tabular[i, at + 5], tabular[i, at + 6], tabular[i, at + 7] = least, first, share
            tabular[i, at + 8] = np.float32(matched) / (end - begin)
            tabular[i, at + 9] = in_sequence
            tabular[i, at + 10] = earliest if matched else np.nan
            tabular[i, at + 11] = place if place >= 0 else np.nan
            tabular[i, at + 12] = long_end - long_begin - 1 - place if place >= 0 else np.nan
            for gram in short:
                marks[gram] = 0
            for gram in long:
                marks[gram] = 0
            at += _N_MEASURES
