"""Features that set a number against an ID: crosses with binned numbers, and deviations."""

import bisect
import math
import statistics
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import logit
from sklearn.metrics import roc_auc_score

from embedforest import InputError
from embedforest.features import counting, deviations
from embedforest.features.cross_codes import CrossCodes
from embedforest.inspection.columns import StackColumns
from embedforest.model.validation import check_model
from embedforest.stages.fit_features import Choices, fit_features
from tests.conftest import prepared_run

FEATURES = {"category": ["shop", "product"], "numeric": ["quantity", "value"]}


def sales(n, seed):
    """A sale is a fraud if its price a unit is odd for its product. Over all products, such a price is ordinary."""
    rng, prices = np.random.default_rng(seed), np.exp(np.random.default_rng(9).normal(0, 2, 300))
    product, quantity, odd = rng.integers(300, size=n), np.exp(rng.normal(3, 1, n)), rng.random(n) < 0.08
    price = prices[product] * np.exp(rng.normal(0, 0.05, n) + odd * rng.choice([-0.5, 0.5], n))
    columns = {"shop": rng.integers(20, size=n), "product": product, "quantity": quantity, "value": quantity * price}
    return pa.table(columns | {"y": odd})


def test_binned_keys_are_equal_when_the_id_and_the_bins_are():
    rng, codes = np.random.default_rng(0), CrossCodes(n_fields=1, n_numbers=2)
    ids = rng.integers(3, size=(2_000, 1)).astype(np.uint64)
    numbers = np.column_stack([rng.normal(size=2_000), rng.poisson(3, 2_000)]).astype(np.float32)
    numbers[:50, 0], numbers[50:60, 0], numbers[60:70, 1] = np.nan, np.inf, -np.inf

    def bins_of(column, n_bins):
        known = sorted(value for value in column if not math.isnan(value))
        edges = [known[(len(known) - 1) * k // n_bins] for k in range(1, n_bins)]
        return [None if math.isnan(value) else bisect.bisect_left(edges, value) for value in column]

    for binned in ([(0, 4)], [(1, 16)], [(1, 4), (0, 16)]):
        cross = (0, *(codes.of_number(*each) for each in binned))
        assert codes.decode(cross) == [(0, 0), *((1 + number, n_bins) for number, n_bins in binned)]
        keys = counting.make_keys(ids, numbers, counting.crosses_of([cross]), counting.cross_edges(numbers))[:, 0]
        cells = list(zip(ids[:, 0], *(bins_of(numbers[:, j].tolist(), n_bins) for j, n_bins in binned), strict=True))
        assert len(set(keys)) == len(set(cells)) == len(set(zip(keys, cells, strict=True)))


def test_a_number_that_never_repeats_is_crossed_in_bins(fit):
    """Each shop has its own risky quarters of the value's range."""
    rng = np.random.default_rng(0)
    shop, value = rng.integers(150, size=12_000), rng.random(12_000)
    risky = rng.permuted(np.tile([0.1, 0.1, 0.9, 0.9], (150, 1)), axis=1)[shop, (value * 4).astype(int)]
    table = {"shop": shop, "value": value, "noise": rng.random(12_000), "y": rng.random(12_000) < risky}
    report, model = fit(table, {"category": ["shop"], "numeric": ["noise", "value"]})
    assert report["features"]["counted"][1] == ["shop", "bins_4(value)"]
    assert report["models"][report["served"]]["loss"] < 0.42
    assert "rate(shop, bins_4(value))" in [column.name for column in StackColumns(model).columns]


def test_a_deviation_is_the_distance_from_the_ids_median():
    rng = np.random.default_rng(0)
    ranks, numbers = rng.integers(40, size=(200, 1), dtype=np.int32), rng.lognormal(size=(200, 2)).astype(np.float32)
    numbers[:10, 0], numbers[10:15, 1] = np.nan, 0
    blocks = [(ranks[:70], numbers[:70]), (ranks[70:], numbers[70:])]
    found = np.empty((200, 2), np.float32)
    table = deviations.fit_deviations([(0, 0, -1), (0, 0, 1)], blocks, [39])
    deviations.write_deviations(table, ranks, numbers, found, 0)
    plain = [math.asinh(a) for a, _ in numbers.tolist()]
    ratios = [math.log(a / b) if b else math.inf for a, b in numbers.tolist()]
    for column, values in zip(found.T, (plain, ratios), strict=True):
        by_id = {}
        for rank, value in zip(ranks[:, 0], values, strict=True):
            if rank and math.isfinite(value):
                by_id.setdefault(rank, []).append(value)
        gaps = {rank: [abs(value - statistics.median(own)) for value in own] for rank, own in by_id.items()}
        pooled, expected = statistics.mean(gap for own in gaps.values() for gap in own), []
        for rank, value in zip(ranks[:, 0], values, strict=True):
            if (n := len(by_id.get(rank, []))) < 4:
                expected.append(math.nan)
            else:
                typical = (n * statistics.median(gaps[rank]) + 5 * pooled) / (n + 5)
                expected.append((value - statistics.median(by_id[rank])) / typical)
        np.testing.assert_allclose(column, expected, atol=1e-4)


def test_a_price_that_is_odd_for_its_product_is_found(fit):
    _, model = fit(sales(8_000, 0), FEATURES)
    rows = sales(1_000, 1)
    scores = model.predict(rows)
    assert roc_auc_score(rows["y"], scores) > 0.97
    assert [model.predict_one(row) for row in rows.slice(0, 50).to_pylist()] == pytest.approx(scores[:50], rel=1e-12)

    explained = model.explain(rows)
    assert explained.base + explained.contributions.sum(axis=1) == pytest.approx(logit(scores), abs=0.02)
    sizes = dict(zip(explained.columns, np.abs(explained.contributions).mean(axis=0), strict=True))
    assert min(sizes["product"], sizes["quantity"], sizes["value"]) > 3 * sizes["shop"]

    odd_rows = [{"product": -1}, {"quantity": 0}, {"value": -5}, {"value": None}, {"quantity": 0, "value": 0}]
    assert all(0 <= model.predict_one(rows.to_pylist()[0] | odd) <= 1 for odd in odd_rows)

    featuriser = model.featuriser
    for name, array in (
        ("usual_values", featuriser.usual_values[:-1]),
        *(("deviation_sources", featuriser.deviation_sources + 10**6 * step) for step in np.eye(4, dtype=np.int64)),
        ("deviation_sources", featuriser.deviation_sources - 3),
        ("cross_edges", featuriser.cross_edges[:1]),
        ("crosses", np.full_like(featuriser.crosses, 2 + 3 * 2)),
        ("unbinned_numbers", np.array([2])),
    ):
        with pytest.raises(InputError, match=name):
            check_model(replace(model, featuriser=replace(featuriser, **{name: array})))


def test_deviations_are_chosen_only_where_they_pay_unless_they_are_given(tmp_path):
    def chosen(name, table, choices=None, **settings):
        run, prepared = prepared_run(tmp_path, table, FEATURES | settings, name)
        return fit_features(run, prepared, choices).featuriser().layout.deviations

    table = sales(6_000, 0)
    assert chosen("fraud", table)[0] in ([1, 0, 1], [1, 1, 0])
    assert chosen("off", table, combinations=0) == []
    unrelated = table.drop_columns("y").append_column("y", sales(6_000, 1)["y"])
    assert chosen("unrelated", unrelated) == []
    assert chosen("given", unrelated, Choices([[0], [1]], [(0, 1, -1)])) == [[0, 1, -1]]
