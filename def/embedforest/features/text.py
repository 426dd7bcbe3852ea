"""Tri-letter grams with word boundaries, for any script.

"Red shoe" gives #re red ed# #sh sho hoe oe#: one gram a letter, each hashed to one of `n_grams` dimensions.
"""

import unicodedata
from typing import Any, NamedTuple

import numpy as np

from embedforest.jit import inner_loop, kernel

GRAM_BEGIN, GRAM_END, WORD_BEGIN, WORD_END = range(4)
_SEPARATOR, _PLUS, _MINUS, _POINT, _ZERO, _EXPONENT = b"\x1f+-.0e"
_SPACE, _LETTER, _DIGIT = range(3)
_KIND = np.array([_DIGIT if chr(c).isdigit() else _LETTER if chr(c).isalpha() else _SPACE for c in range(128)], "u1")
_LOWER = np.array([ord(chr(c).lower()) if c < 128 else c for c in range(256)], np.uint8)
_SEED, _PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Tokens(NamedTuple):
    """The tokens of packed rows. In a list of IDs, each item is one word of one gram."""

    value_hashes: np.ndarray  # uint64 (rows, fields): a hash of each whole value
    spans: np.ndarray  # int64 (rows, bags, 4): where a value's grams and words are
    grams: np.ndarray  # int32
    words: np.ndarray  # uint64 hashes
    word_starts: np.ndarray  # int64: word w has the grams from word_starts[w] up to word_starts[w + 1]


class _Spacing(dict[int, str]):
    """A `str.translate` table, filled on demand, that leaves only spaces between words outside ASCII."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if code < 128:
            spaced = character
        elif category == "Cf":  # soft hyphens and joiners sit inside words
            spaced = ""
        elif category[0] in "PZC":
            spaced = " "
        elif category[0] == "S" or unicodedata.name(character, "").startswith("CJK"):  # each is a word by itself
            spaced = f" {character} "
        else:
            spaced = character
        self[code] = spaced
        return spaced


_SPACING = _Spacing()


def one_form(name: str) -> str:
    """One spelling for every Unicode form of an ID."""
    return unicodedata.normalize("NFKC", name)


def fold_id(name: str) -> str:
    """One spelling for every case and Unicode form of an ID."""
    return one_form(one_form(name).casefold())


def fold_case(text: str) -> str:
    """One spelling for every case and Unicode form of a text."""
    return fold_id(text).translate(_SPACING)


@kernel
def mix(a: Any, b: Any) -> Any:
    """A 64-bit hash of two uint64 hashes, or arrays of them, in order. Saved models depend on every constant here."""
    h = (a * _GOLDEN + b) * np.uint64(0xBF58476D1CE4E5B9)
    h = (h ^ (h >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
    return h ^ (h >> np.uint64(32))


@kernel
def _gram(window: np.uint64, n_grams: int) -> np.int32:
    return np.int32((((window * _GOLDEN) >> np.uint64(32)) * np.uint64(n_grams)) >> np.uint64(32))


@inner_loop
def _hash_bytes(value: np.ndarray) -> tuple[np.uint64, bool]:
    """`hash_id`'s quick half, small enough to be inlined. The flag says whether the hash is final."""
    h, lowest = _SEED, np.uint8(255)
    for byte in value:
        h = (h ^ np.uint64(byte)) * _PRIME
        lowest = min(lowest, byte)
    return mix(h, _SEED), lowest > _POINT  # type: ignore[return-value]  # white space and + sort below the point


@inner_loop
def hash_id(value: np.ndarray) -> np.uint64:
    """A hash that ignores white space around an ID, a full stop after it, and how a whole number is spelled."""
    begin, end = 0, len(value)
    while begin < end and value[begin] <= 32:
        begin += 1
    while begin < end and value[end - 1] <= 32:
        end -= 1
    if end - begin > 1 and value[end - 1] == _POINT:
        end -= 1
    h, (digits, zeros) = _SEED, _whole_number(value[begin:end])
    for byte in value[begin : begin + digits if digits else end]:
        if byte != _POINT or not digits:
            h = (h ^ np.uint64(byte)) * _PRIME
    for _ in range(zeros):
        h = (h ^ np.uint64(_ZERO)) * _PRIME
    return mix(h, _SEED)


@inner_loop
def _after_digits(value: np.ndarray, at: int) -> int:
    while at < len(value) and _ZERO <= value[at] <= _ZERO + 9:
        at += 1
    return at


@inner_loop
def _whole_number(value: np.ndarray) -> tuple[int, int]:
    """For a whole number written as a float (7.0, 1.25E7, 1e+10), the bytes that spell it and the zeros to add.

    Anything else gives (0, 0). That includes 12e3, which may be a hexadecimal ID.
    """
    size = len(value)
    first = int(size > 0 and value[0] == _MINUS)
    point = _after_digits(value, first)
    end = _after_digits(value, point + 1) if point < size and value[point] == _POINT else point
    decimals, power = max(end - point - 1, 0), 0
    if point == first or end == point + 1:
        return 0, 0
    if end < size:
        at = end + 1 + int(end + 1 < size and value[end + 1] == _PLUS)
        marked = _LOWER[value[end]] == _EXPONENT and (decimals > 0 or at == end + 2)
        if not marked or not 0 < size - at <= 2 or _after_digits(value, at) < size:
            return 0, 0
        for byte in value[at:]:
            power = 10 * power + int(byte) - _ZERO
    cut = end - max(decimals - power, 0)
    for byte in value[cut:end]:
        if byte != _ZERO:
            return 0, 0
    return cut, max(power - decimals, 0)


@inner_loop
def _split_text(text: np.ndarray, n_grams: int, out: Tokens, g: int, w: int) -> tuple[np.uint64, int, int]:
    """Append a text's grams and words. A word ends at a space, at punctuation, or between a letter and a digit.

    `window` holds the last three code points, 21 bits each, with 0 for the word boundary.
    """
    grams, words, word_starts = out.grams, out.words, out.word_starts
    value_hash, word, window = _SEED, _SEED, np.uint64(0)
    previous, at = _SPACE, 0
    while at <= len(text):
        code = np.uint64(_LOWER[text[np.uint64(at)]] if at < len(text) else 32)
        at += 1
        if code < 128:
            kind = int(_KIND[code])
        else:
            kind = _LETTER
            code &= np.uint64(0x3F)
            while at < len(text) and text[at] & 0xC0 == 0x80:
                code = (code << np.uint64(6) | np.uint64(text[at] & 0x3F)) & np.uint64(0x1FFFFF)
                at += 1
            code += np.uint64(128)
        if code > 32:
            value_hash = (value_hash ^ code) * _PRIME
        if kind != previous and previous != _SPACE:
            grams[np.uint64(g)] = _gram(window << np.uint64(22), n_grams)
            g += 1
            words[w] = word
            w += 1
            word_starts[w] = g
            value_hash *= _PRIME
            word, window = _SEED, np.uint64(0)
        if kind != _SPACE:
            word = (word ^ code) * _PRIME
            window = window << np.uint64(21) | code
            if kind == previous:
                grams[np.uint64(g)] = _gram(window << np.uint64(1), n_grams)
                g += 1
        previous = kind
    return mix(value_hash, _SEED), g, w


@inner_loop
def _sort(values: np.ndarray) -> None:
    """Shell sort, which needs no scratch memory and is quickest on the short lists that rows mostly hold."""
    gap = len(values)
    while gap > 1:
        gap = gap // 3 | 1
        for first in range(gap, len(values)):
            value, at = values[first], first
            while at >= gap and values[at - gap] > value:
                values[at] = values[at - gap]
                at -= gap
            values[at] = value


@inner_loop
def _split_list(items: np.ndarray, n_grams: int, sort: bool, out: Tokens, g: int, w: int) -> tuple[np.uint64, int, int]:
    """Append a list's items. The hash of the whole is a sum, so it ignores their order even if they aren't sorted."""
    value_hash, start, end = _SEED, 0, w
    for at in range(len(items) + 1):
        if at == len(items) or items[at] == _SEPARATOR:
            item = hash_id(items[start:at])
            if item != hash_id(items[:0]):
                out.words[end] = item
                value_hash, end = value_hash + item, end + 1
            start = at + 1
    if sort:
        _sort(out.words[w:end])
    for word in range(w, end):
        out.grams[g], out.word_starts[word + 1] = _gram(out.words[word], n_grams), g + 1
        g += 1
    return value_hash, g, end


@kernel
def tokenise(data: np.ndarray, spans: np.ndarray, n_texts: int, n_bags: int, n_grams: int, sort_lists: bool) -> Tokens:
    """Tokens for `Rows.data` and `Rows.spans`, in one pass over the bytes.

    A value with the same span as the row above reuses its tokens, so a shared query is split once.
    """
    n_rows, n_fields, _ = spans.shape
    room = 0
    for i in range(n_rows):
        for f in range(n_bags):
            room += spans[i, f, 1] - spans[i, f, 0]
    out = Tokens(
        np.empty((n_rows, n_fields), np.uint64),
        np.empty((n_rows, n_bags, 4), np.int64),
        np.empty(room, np.int32),
        np.empty(room, np.uint64),
        np.empty(room + 1, np.int64),
    )
    _split_rows(data, spans, n_texts, n_grams, sort_lists, out)
    return out


@inner_loop
def _split_rows(data: np.ndarray, spans: np.ndarray, n_texts: int, n_grams: int, sort: bool, out: Tokens) -> None:
    (n_rows, n_fields, _), n_bags, value_hashes, places = spans.shape, out.spans.shape[1], out.value_hashes, out.spans
    out.word_starts[0] = 0
    g, w = np.int64(0), np.int64(0)
    for i in range(n_rows):
        for f in range(n_fields):
            begin, end = spans[i, f, 0], spans[i, f, 1]
            if f >= n_bags:
                value_hashes[i, f], plain = _hash_bytes(data[begin:end])
                if not plain:
                    value_hashes[i, f] = hash_id(data[begin:end])
            elif i > 0 and begin == spans[i - 1, f, 0] and end == spans[i - 1, f, 1]:
                value_hashes[i, f] = value_hashes[i - 1, f]
                for k in range(4):
                    places[i, f, k] = places[i - 1, f, k]
            else:
                places[i, f, GRAM_BEGIN], places[i, f, WORD_BEGIN] = g, w
                if f < n_texts:
                    value_hashes[i, f], g, w = _split_text(data[begin:end], n_grams, out, g, w)  # type: ignore[arg-type,assignment]
                else:
                    value_hashes[i, f], g, w = _split_list(data[begin:end], n_grams, sort, out, g, w)  # type: ignore[arg-type,assignment]
                places[i, f, GRAM_END], places[i, f, WORD_END] = g, w
