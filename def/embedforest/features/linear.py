"""The linear score: a sparse linear model over hashed keys, words and word crosses, fitted out of fold.

One model is kept for each out-of-fold table of `folds.py`. The models lie side by side, as lanes of each weight's row,
so that one pass over the log trains them all with vector arithmetic.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from embedforest.features.overlap import find_word
from embedforest.features.quantising import MISSING
from embedforest.features.text import GRAM_BEGIN, GRAM_END, WORD_BEGIN, WORD_END, Tokens, mix
from embedforest.jit import LINE_BYTES, inner_loop, kernel, prefetch

# The kinds of term. A cross pairs a word of a shorter text, or that whole text, with a word of a longer one.
KEY, BIN, WORD, BIGRAM, GRAM, MATCH, WORD_CROSS, TEXT_CROSS = range(8)
START_PRIOR_STDS = np.array([0.2, 0.1, 0.4, 0.4, 0.4, 0.15, 0.4, 0.4], np.float32)
BINS = 12
MAX_WORDS, MAX_GRAMS, MAX_SHORT_WORDS, MAX_LONG_WORDS = 64, 256, 8, 24  # read from each text's start
MAX_CROSSED_PAIRS = 3
MAX_CELLS = 1 << 25  # buckets x lanes x outputs
PASSES = 2
TERMS_AHEAD = 16  # learning prefetches a bucket this early, since most lie in no cache
IDENTITY, LOGISTIC, SOFTMAX = range(3)


class Terms(NamedTuple):
    """Row i has the terms from starts[i] up to starts[i + 1]."""

    starts: np.ndarray  # int64
    hashes: np.ndarray  # uint32
    values: np.ndarray  # float32
    kinds: np.ndarray  # uint8


@kernel
def make_terms(
    tokens: Tokens,
    keys: np.ndarray,
    bin_indices: np.ndarray,
    bin_counts: np.ndarray,
    pairs: np.ndarray,
    used: np.ndarray,
) -> Terms:
    """The terms of the kinds marked in `used`. Only the first len(bin_counts) columns of `bin_indices` make terms."""
    spans, n_rows, pairs = tokens.spans, len(keys), pairs[:MAX_CROSSED_PAIRS]
    room = n_rows * (keys.shape[1] + len(bin_counts))
    for i in range(n_rows):
        for f in range(spans.shape[1]):
            room += 3 * min(spans[i, f, GRAM_END] - spans[i, f, GRAM_BEGIN], MAX_GRAMS)
        for p in range(len(pairs)):
            n_short = min(spans[i, pairs[p, 0], WORD_END] - spans[i, pairs[p, 0], WORD_BEGIN], MAX_SHORT_WORDS)
            room += (n_short + 1) * (MAX_LONG_WORDS + 1)
    starts = np.zeros(n_rows + 1, np.int64)
    hashes, values, kinds = np.empty(room, np.uint32), np.empty(room, np.float32), np.empty(room, np.uint8)
    _fill_terms(tokens, keys, bin_indices, bin_counts, pairs, used, Terms(starts, hashes, values, kinds))
    return Terms(starts, hashes[: starts[-1]], values[: starts[-1]], kinds[: starts[-1]])


@inner_loop
def _fill_terms(
    tokens: Tokens,
    keys: np.ndarray,
    bin_indices: np.ndarray,
    bin_counts: np.ndarray,
    pairs: np.ndarray,
    used: np.ndarray,
    out: Terms,
) -> None:
    spans, grams, words, (starts, hashes, values, kinds) = tokens.spans, tokens.grams, tokens.words, out

    def put(at: int, kind: int, salt: np.uint64, token: np.uint64, value: float) -> int:
        place = np.uint64(at)
        hashes[place], values[place], kinds[place] = mix(salt, token), value, kind
        return at + 1

    at = 0
    for i in range(len(keys)):
        for k in range(keys.shape[1] * used[KEY]):
            at = put(at, KEY, np.uint64(KEY), keys[i, k], 1.0)
        for j in range(len(bin_counts) * used[BIN]):
            which = (
                BINS
                if bin_indices[i, j] == MISSING
                else np.uint32(bin_indices[i, j] * BINS) // np.uint32(bin_counts[j])
            )
            at = put(at, BIN, np.uint64(8 * j + BIN), np.uint64(which), 1.0)
        for f in range(spans.shape[1]):
            begin = spans[i, f, WORD_BEGIN]
            end = min(spans[i, f, WORD_END], begin + MAX_WORDS)
            value = 1 / np.sqrt(end - begin)
            for word in words[begin : end * used[WORD]]:
                at = put(at, WORD, np.uint64(8 * f + WORD), word, value)
            for w in range(begin + 1, end * used[BIGRAM]):
                at = put(at, BIGRAM, words[w - 1] + np.uint64(8 * f + BIGRAM), words[w], value)
            begin = spans[i, f, GRAM_BEGIN]
            end = min(spans[i, f, GRAM_END], begin + MAX_GRAMS)
            value = 1 / np.sqrt(end - begin)
            for g in range(begin, end * used[GRAM]):
                at = put(at, GRAM, np.uint64(8 * f + GRAM), np.uint64(grams[np.uint64(g)]), value)
        for p in range(len(pairs)):
            short, long = pairs[p, 0], pairs[p, 1]
            begin, long_begin = spans[i, short, WORD_BEGIN], spans[i, long, WORD_BEGIN]
            end = min(spans[i, short, WORD_END], begin + MAX_SHORT_WORDS)
            long_end = min(spans[i, long, WORD_END], long_begin + MAX_LONG_WORDS)
            value = 1 / np.sqrt((end - begin) * (long_end - long_begin))
            for w in range(begin, end):
                if used[MATCH]:
                    found = find_word(tokens.grams, tokens.word_starts, w, long_begin, long_end) >= 0
                    at = put(at, MATCH, np.uint64(16 * p + 8 * found + MATCH), words[w], 1.0)
                salt = words[w] + np.uint64(8 * p + WORD_CROSS)
                for other in words[long_begin : long_end * used[WORD_CROSS]]:
                    at = put(at, WORD_CROSS, salt, other, value)
            value = 1 / np.sqrt(long_end - long_begin)
            salt = tokens.value_hashes[i, short] + np.uint64(8 * p + TEXT_CROSS)
            for other in words[long_begin : long_end * used[TEXT_CROSS]]:
                at = put(at, TEXT_CROSS, salt, other, value)
        starts[i + 1] = at


@kernel
def linear_score(terms: Terms, lanes: np.ndarray, weights: np.ndarray, base: np.ndarray) -> np.ndarray:
    """Each row's score (rows, outputs) in its lane of weights (buckets, lanes, outputs) and base (lanes, outputs)."""
    mask, flat, stride = np.uint64(len(weights) - 1), weights.ravel(), np.uint64(base.size)
    hashes, values = terms.hashes, terms.values
    scores = np.empty((len(lanes), base.shape[1]), np.float32)
    for i in range(len(lanes)):
        for k in range(base.shape[1]):
            total, first = base[lanes[i], k], np.uint64(lanes[i] * base.shape[1] + k)
            for t in range(np.uint64(terms.starts[i]), np.uint64(terms.starts[i + 1])):
                total += flat[(hashes[t] & mask) * stride + first] * values[t]
            scores[i, k] = total
    return scores


@kernel
def _learn(
    terms: Terms,
    labels: np.ndarray,
    row_weights: np.ndarray,
    link: int,
    priors: np.ndarray,
    base: np.ndarray,
    state: np.ndarray,
    scores: np.ndarray,
) -> None:
    """One pass of assumed-density filtering: a Newton step a row, under an independent Gaussian belief a weight.

    `state` is (buckets, 2, lanes x outputs): means, then the precision that the data has added to `priors`
    (kinds, lanes x outputs). `row_weights` is (rows, lanes). The step is damped by the score's own variance, so there
    is no learning rate and a heavy row can't overshoot. `scores`, if not empty, gets each row's score before its step.
    """
    mask, n_lanes, width = np.uint32(len(state) - 1), row_weights.shape[1], state.shape[2]
    n_outputs, line = width // n_lanes, LINE_BYTES // 4
    score, variance = np.empty(width, np.float32), np.empty(width, np.float32)
    step, curvature = np.empty(width, np.float32), np.empty(width, np.float32)
    for i in range(len(labels)):
        for c in range(width):
            score[c], variance[c] = base[c], 0
        for t in range(terms.starts[i], terms.starts[i + 1]):
            bucket, kind, value = terms.hashes[t] & mask, terms.kinds[t], terms.values[t]
            coming = np.int64(terms.hashes[min(t + TERMS_AHEAD, len(terms.hashes) - 1)] & mask) * 2 * width
            for at in range(coming, coming + 2 * width + line - 1, line):
                prefetch(state, at)
            for c in range(width):
                score[c] += state[bucket, 0, c] * value
                variance[c] += value * value / (priors[kind, c] + state[bucket, 1, c])
        for c in range(width if len(scores) else 0):
            scores[i, c] = score[c]
        learning = False
        for lane in range(n_lanes):
            weight, first = row_weights[i, lane], lane * n_outputs
            learning |= weight > 0
            top, total = np.float32(0), np.float32(0)
            if link == SOFTMAX:
                top = score[first]
                for c in range(first, first + n_outputs):
                    top = max(top, score[c])
                for c in range(first, first + n_outputs):
                    score[c] = np.exp(score[c] - top)
                    total += score[c]
            for c in range(first, first + n_outputs):
                mean, target, slope = score[c], labels[i], np.float32(1)
                if link != IDENTITY:
                    mean = mean / total if link == SOFTMAX else np.float32(1 / (1 + np.exp(-mean)))
                    target = np.float32(target == c - first) if link == SOFTMAX else target
                    slope = mean * (np.float32(1) - mean)
                damped = weight / (1 + weight * slope * variance[c])
                step[c], curvature[c] = damped * (target - mean), damped * slope
        for t in range(terms.starts[i], terms.starts[i + 1] if learning else 0):
            bucket, kind, value = terms.hashes[t] & mask, terms.kinds[t], terms.values[t]
            for c in range(width):
                state[bucket, 0, c] += step[c] * value / (priors[kind, c] + state[bucket, 1, c])
                state[bucket, 1, c] += curvature[c] * value * value


class LinearModels:
    """Lanes of linear models being fitted. `prior_stds` (lanes, kinds) holds the weights' prior standard deviations."""

    def __init__(self, link: int, base: np.ndarray, prior_stds: np.ndarray, n_terms: int) -> None:
        self.link, self.base = link, base.astype(np.float32)
        buckets = 1 << min(n_terms.bit_length(), 21, (MAX_CELLS // base.size).bit_length() - 1)
        self._state = np.zeros((buckets, 2, base.size), np.float32)
        with np.errstate(divide="ignore"):
            self._priors = np.repeat(prior_stds.T.astype(np.float32) ** -2, base.shape[1], axis=1)

    @property
    def weights(self) -> np.ndarray:
        return np.ascontiguousarray(self._state[:, 0]).reshape(-1, *self.base.shape)

    def learn(self, terms: Terms, labels: np.ndarray, row_weights: np.ndarray, *, score: bool = False) -> np.ndarray:
        scores = np.empty((len(labels) if score else 0, self.base.size), np.float32)
        _learn(terms, labels, row_weights, self.link, self._priors, self.base.ravel(), self._state, scores)
        return scores.reshape(-1, *self.base.shape)


def search_prior_stds(
    terms: Terms,
    labels: np.ndarray,
    weights: np.ndarray,
    link: int,
    base: np.ndarray,
    held_out_loss: Callable[[np.ndarray], float],
    start: np.ndarray = START_PRIOR_STDS,
) -> np.ndarray:
    """A prior standard deviation for each kind of term, 0 for kinds that don't help. Each trial gets a lane.

    Rows of weight 0 are held out and must come last; `held_out_loss` judges scores for all the rows.
    """
    kinds = np.flatnonzero(np.bincount(terms.kinds))

    def losses(trials: list[np.ndarray]) -> np.ndarray:
        lanes = np.array(trials + trials[:1] * (-len(trials) % 8 * (len(base) == 1)))  # whole vectors are faster
        models = LinearModels(link, np.tile(base, (len(lanes), 1)), lanes, len(terms.hashes) // 8)
        row_weights = np.repeat(weights[:, None], len(lanes), axis=1)
        for _ in range(PASSES - 1):
            models.learn(terms, labels[: np.flatnonzero(weights)[-1] + 1], row_weights)
        scores = models.learn(terms, labels, row_weights, score=True)
        return np.array([held_out_loss(scores[:, lane]) for lane in range(len(trials))])

    def scaled(prior_stds: np.ndarray, which: np.ndarray | np.integer, factor: float) -> np.ndarray:
        return np.where(np.isin(np.arange(len(prior_stds)), which), prior_stds * factor, prior_stds)

    best = scaled(start, np.setdiff1d(np.arange(len(start)), kinds), 0)
    trials = [best * factor for factor in 2.0 ** np.arange(-3, 5)]
    best = trials[losses(trials).argmin()]
    # A round finds how each move fares alone, then how many of the best moves to make together.
    for factors in ((2, 0.4), (1.7, 0)):
        moves = [(kind, factor) for kind in kinds for factor in factors]
        order = np.argsort(losses([scaled(best, *move) for move in moves]), kind="stable")
        trials, moved = [best], set()
        for kind, factor in (moves[index] for index in order):
            if kind not in moved and len(trials) < 8:
                moved.add(kind)
                trials.append(scaled(trials[-1], kind, factor))
        best = trials[losses(trials).argmin()]
    return best
