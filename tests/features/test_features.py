"""Each feature kernel against a plain twin."""

import math
import re
from collections import Counter
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedforest import InputError
from embedforest.datasets.key_counts import most_frequent
from embedforest.features import counting, linear, overlap
from embedforest.features.crosses import select_crosses
from embedforest.features.folds import Folds, folds_like_validation, time_buckets
from embedforest.features.quantising import MISSING, affine_scale, quantile_edges, quantise, quantise_affine
from embedforest.features.rows import Inputs
from embedforest.features.text import fold_case, tokenise
from embedforest.features.vectors import dot, sum_rows

N_GRAMS = 1 << 30  # so many that no two grams collide
seeded = settings(derandomize=True, max_examples=150, deadline=None)


def tokens_of(*columns, n_grams=N_GRAMS):
    inputs = Inputs([f"t{n}" for n in range(len(columns))], [], [], [], [])
    rows = inputs.pack(pa.table([pa.array(column, pa.string()) for column in columns], inputs.text))
    return tokenise(rows.data, rows.spans, len(columns), len(columns), n_grams, True)


def grams_at(tokens, row, field=0):
    return tokens.grams[slice(*tokens.spans[row, field, :2])].tolist()


def plain_grams(text):
    words = re.findall(r"[0-9]+|[a-z\x80-\U0010ffff]+", fold_case(text).lower() if text.isascii() else fold_case(text))
    return [f"#{word}#"[at : at + 3] for word in words for at in range(len(word))]


@seeded
@given(st.lists(st.text(st.sampled_from("abAB12 -'\0éÉß中文नमस्ते€\u00a0\u00ad😀"), max_size=14), min_size=1, max_size=4))
def test_grams_are_tri_letters_with_word_boundaries(texts):
    tokens = tokens_of(texts)
    found = [gram for row in range(len(texts)) for gram in grams_at(tokens, row)]
    expected = [gram for text in texts for gram in plain_grams(text)]
    assert len(found) == len(expected)
    assert len(set(zip(found, expected, strict=True))) == len(set(found)) == len(set(expected))


def test_text_is_matched_regardless_of_case_and_unicode_form():
    tokens = tokens_of(["Straße Café", "STRASSE CAFE\u0301", "\uff53trasse  café ", "strasse cafe", None, ""])
    assert len(set(tokens.value_hashes[:3, 0])) == 1
    assert grams_at(tokens, 0) == grams_at(tokens, 1) == grams_at(tokens, 2) != grams_at(tokens, 3)
    assert tokens.value_hashes[4, 0] == tokens.value_hashes[5, 0]


def whole_hashes(column, lists=False):
    inputs = Inputs([], ["id"] * lists, ["id"] * (not lists), [], [])
    rows = inputs.pack(pa.table({"id": column}))
    return tokenise(rows.data, rows.spans, 0, inputs.n_bags, 64, True).value_hashes[:, 0].tolist()


def test_an_id_is_the_same_in_every_type():
    forms = [
        [7, None],
        [7.0, math.nan],
        ["7", None],
        ["7.", " "],
        [Decimal("7.00"), None],
        pa.array([7, None], pa.uint8()),
    ]
    forms += [pa.array(["7", None]).dictionary_encode(), pa.array(["7", ""], pa.string_view())]
    assert len({tuple(whole_hashes(form)) for form in forms}) == 1
    assert len(set(whole_hashes(["7", "007", "70", "", "."]))) == 5
    assert len(set(whole_hashes(["Acme Inc", "Acme Inc."]))) == 1
    assert len(set(whole_hashes([2**62, 2**62 + 1]))) == 2
    with pytest.raises(InputError, match=r"'id'.*2\^53"):
        whole_hashes([2.0**62])


def test_a_list_of_ids_ignores_order_and_item_type():
    first, swapped, other, empty, null = whole_hashes([[1, 2], [2, 1], [1, 3], [], None], lists=True)
    assert first == swapped == whole_hashes(pa.array([[], ["1", "2"]])[1:], lists=True)[0] != other
    assert empty == null


@seeded
@given(*[st.text("abc 1", min_size=1, max_size=20).filter(str.strip)] * 2)
def test_overlap_equals_set_arithmetic(short, long):
    tokens, weights = tokens_of([short], [long], n_grams=997), np.linspace(1, 9, 997, dtype=np.float32)
    values = np.empty((1, 6 + len(overlap.MEASURES)), np.float32)
    overlap.overlap(tokens, np.array([[0, 1]]), weights, values, 0)
    found = dict(zip(overlap.MEASURES, values[0, 6:], strict=True))
    a, b = set(grams_at(tokens, 0, 0)), set(grams_at(tokens, 0, 1))
    in_a, in_b, in_both = (weights[list(grams)].sum() for grams in (a, b, a & b))
    assert values[0, 1] == len(short.replace(" ", ""))
    assert found["shared grams"] == len(a & b)
    assert found["cosine"] == pytest.approx(in_both / math.sqrt(in_a * in_b), abs=1e-5)
    assert found["share of second"] == pytest.approx(in_both / in_b, abs=1e-5)


def test_word_matches_allow_short_endings():
    tokens, values = tokens_of(["red door handles"], ["big Red doors, steel handle kit"]), np.empty((1, 19), np.float32)
    tokens = tokens._replace(grams=tokens.grams % np.int32(49_292))
    overlap.overlap(tokens, np.array([[0, 1]]), np.ones(49_292, np.float32), values, 0)
    assert values[0, -5:].tolist() == [1, 1, 1, 4, 1]


def test_codes_count_the_cuts_below_and_keep_missing_apart():
    rng = np.random.default_rng(0)
    values = np.stack([rng.lognormal(0, 5, 5_000), rng.integers(3, size=5_000), np.full(5_000, np.nan)], 1).astype("f4")
    values[:3, 0] = np.nan, np.inf, -np.inf
    edges, bin_indices = quantile_edges(values), np.empty(values.shape, np.uint8)
    quantise(values, edges, bin_indices, 0)
    expected = np.stack([np.searchsorted(cut, column) for cut, column in zip(edges, values.T, strict=True)], 1)
    assert np.array_equal(bin_indices, np.where(np.isnan(values), MISSING, expected))
    assert np.array_equal(bin_indices[:, 1], values[:, 1])
    assert len(np.unique(bin_indices[:, 0])) > 240


def test_affine_codes_keep_order_and_a_code_for_zero():
    values = np.sort(np.random.default_rng(0).normal(size=(4_000, 1)).clip(0), axis=0).astype(np.float32)
    bin_indices = np.empty(values.shape, np.uint8)
    quantise_affine(values, affine_scale(values, 64), 64, bin_indices, 0)
    assert np.array_equal(bin_indices == 0, values == 0)
    assert (np.diff(bin_indices[:, 0].astype(int)) >= 0).all()
    assert bin_indices.max() == 63


@pytest.mark.parametrize("width", [8, 32, 56])
def test_vector_sums_equal_numpy(width):
    rng = np.random.default_rng(width)
    table, rows, out = (
        rng.normal(size=(50, width)).astype("f4"),
        rng.integers(40, size=9, dtype="i4"),
        np.empty(width, "f4"),
    )
    factors = rng.normal(size=9).astype(np.float32)
    sum_rows(table, 10, rows, None, out)
    assert out == pytest.approx(table[10 + rows].sum(axis=0), abs=1e-5)
    sum_rows(table, 0, rows, factors, out)
    assert out == pytest.approx(factors @ table[rows], abs=1e-5)
    assert dot(table[0, :-3], table[1]) == pytest.approx(table[0, :-3] @ table[1, :-3], abs=1e-5)


@pytest.mark.parametrize("folds", [Folds(), Folds(edges=(1.0, 2.0, 3.0), delay=0.5)])
def test_counting_features_equal_a_filter_over_visible_rows(folds):
    rng, visible = np.random.default_rng(0), folds.visible()
    ids, labels, fold = rng.integers(60, size=300), rng.integers(2, size=300), rng.integers(folds.count, size=300)
    hashes, numbers = ids.astype(np.uint64)[:, None], np.empty((300, 0), "f4")
    keys = counting.make_keys(hashes, numbers, counting.crosses_of([(0,)]), counting.cross_edges(numbers))
    entries = counting.find_entries(keys, counting.build_index(np.unique(keys)))
    terms, sums = np.stack([np.ones(300), labels], 1), np.zeros((61, folds.count, 2))
    counting.accumulate(entries, fold, terms, sums)
    found = counting.counting_features(sums, sums.sum(axis=0), visible, 2.0, entries[:, 0], fold)
    for row in range(300):
        readable = visible[fold[row], fold] > 0
        same = readable & (ids == ids[row])
        assert not readable[row]
        if same.any():
            rate = (labels[same] - labels[readable].mean()).sum() / (same.sum() + 2)
            assert found[row] == pytest.approx([same.sum() * 300 / readable.sum(), rate], abs=1e-5)
        else:
            assert np.isnan(found[row]).all()


def test_time_fold_tables_read_only_labels_known_by_then():
    times = np.arange(1_500.0)
    folds = time_buckets(times, delay=250)
    fold = folds.of(np.zeros(1_500, np.uint64), times)
    readable = folds.visible()[fold][:, fold] > 0
    ages = (times[:, None] - times[None, :])[readable]
    assert ages.min() >= 250
    assert readable[-1, :1_000].all()


def test_the_key_table_keeps_the_most_frequent_within_its_limit():
    keys = np.random.default_rng(0).zipf(1.3, 40_000).astype(np.uint64)
    summary = most_frequent((np.unique(part, return_counts=True) for part in np.split(keys, 8)), 200)
    assert len(summary[0]) == 200
    assert {key for key, _ in Counter(keys.tolist()).most_common(50)} <= set(summary[0].tolist())


def test_the_vocabulary_ranks_by_frequency_with_rank_0_for_ids_seen_once():
    keys = np.uint64(1) << counting.CROSS_SHIFT | np.arange(5, dtype=np.uint64)
    assert counting.vocabulary_of(keys, np.array([3, 9, 1, 5, 2]), range(1)).tolist() == [0, 3, 1, 0, 2, 4]


def test_folds_follow_a_column_that_is_new_in_validation():
    rng = np.random.default_rng(0)
    train, valid = rng.integers(200, size=(5_000, 2)), rng.integers(200, size=(500, 2))
    assert folds_like_validation(train, valid) is None
    assert folds_like_validation(train, valid + np.array([0, 200])) == 1


def test_the_combination_that_matters_is_selected_first_and_useless_numbers_never():
    rng = np.random.default_rng(0)
    ids, fold = rng.integers(12, size=(8_000, 5)), np.arange(8_000) % 5
    labels = (rng.random(8_000) < rng.random((12, 12))[ids[:, 1], ids[:, 3]]).astype(np.float32)

    def counted(crosses):
        features = np.zeros((8_000, len(crosses), 2))
        for k, cross in enumerate(crosses):
            cell = np.ravel_multi_index((*ids[:, cross].T, fold), (12,) * len(cross) + (5,))
            rows, sums = (np.bincount(cell, w, 12 ** len(cross) * 5).reshape(-1, 5) for w in (None, labels - 0.5))
            rows, sums = ((each.sum(axis=1, keepdims=True) - each).ravel()[cell] for each in (rows, sums))
            features[:, k] = np.stack([rows, sums / (rows + 2)], 1)
        return features

    nothing = np.empty((8_000, 0))
    assert select_crosses(counted, nothing, labels, np.ones(8_000), 5, nothing, [], 8)[5] == (1, 3)
    assert select_crosses(counted, nothing, labels, np.ones(8_000), 0, ids, [], 8) == [(1, 3)]


def test_the_linear_model_approaches_the_l2_optimum_and_lanes_learn_apart():
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(0)
    hashes = (rng.integers(30, size=(6_000, 2)) + np.array([0, 30])).astype(np.uint32)
    labels = (rng.random(6_000) < 1 / (1 + np.exp(-rng.normal(size=60)[hashes].sum(axis=1)))).astype(np.float32)
    terms = linear.Terms(np.arange(6_001) * 2, hashes.ravel(), np.ones(12_000, "f4"), np.zeros(12_000, np.uint8))
    models = linear.LinearModels(linear.LOGISTIC, np.zeros((2, 1)), np.ones((2, 8)), 60)
    models.learn(terms, labels, np.tile(np.array([1, 0], np.float32), (6_000, 1)))
    one_hot = np.eye(60)[hashes].sum(axis=1)
    optimum = LogisticRegression(fit_intercept=False).fit(one_hot, labels).decision_function(one_hot)
    scores = [linear.linear_score(terms, np.full(6_000, lane), models.weights, models.base)[:, 0] for lane in (0, 1)]
    assert np.abs(scores[0] - optimum).mean() < 0.08
    assert not scores[1].any()
