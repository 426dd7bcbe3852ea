"""The embeddings must pay: vectors of IDs on a log of users and items, and embeddings of texts on a search log."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

from embedforest.errors import InputError
from embedforest.factors.machine import fit_machine
from embedforest.factors.quadratic import QuadraticLoss
from embedforest.model.terms import FactorTerm
from embedforest.tasks.binary import Binary
from embedforest.tasks.regression import Regression
from embedforest.tasks.target import WeightedLabels

IDS = {"category": ["user", "item", "shop"], "numeric": ["price"]}
USERS, ITEMS = 600, 300


def tastes(rows, seed):
    """A user seldom meets an item twice, so only vectors can learn who likes what."""
    users, items = (np.random.default_rng(size).normal(size=(size, 3)) for size in (USERS, ITEMS))
    rng = np.random.default_rng(seed)
    user, item, shop, price = rng.integers(USERS, size=rows), rng.integers(ITEMS, size=rows), *rng.random((2, rows))
    score = (users[user] * items[item]).sum(axis=1) + price - 1
    log = {"user": user, "item": item, "shop": (shop * 30).astype(int), "price": price, "score": score}
    return pd.DataFrame(log | {"y": rng.random(rows) < expit(score)})


def test_vectors_of_ids_close_most_of_the_gap_to_the_best_loss(fit):
    report, model = fit(tastes(60_000, 0), IDS, overrides=["features.top_ids=50"])
    new = tastes(10_000, 1)
    best, without = log_loss(new.y, expit(new.score)), report["models"]["forest_without_embeddings"]["loss"]
    predicted = model.predict(new)
    assert log_loss(new.y, predicted) - best < 0.35 * (without - best)
    assert ["user", "item"] in [list(pair[:2]) for pair in report["features"]["factorised"]]
    rows = new.head(50).to_dict("records")
    assert [model.predict_one(row) for row in rows] == pytest.approx(predicted[:50], abs=1e-12)
    assert 0.2 < model.predict_one({"user": "new", "item": None, "shop": 1, "price": None}) < 0.6
    explanation = model.explain(new.head(200))
    np.testing.assert_allclose(expit(explanation.scores), predicted[:200], atol=1e-9)
    assert np.ptp(explanation.base) < 1e-4
    sizes = dict(zip(explanation.columns, np.abs(explanation.contributions).mean(axis=0), strict=True))
    assert min(sizes["user"], sizes["item"]) > sizes["price"] > 3 * sizes["shop"]

    term = model.terms[-1]
    for damage in ({"vectors": term.vectors[:-1]}, {"biases": term.biases[:-1]}, {"pairs": term.pairs + 4}):
        with pytest.raises(InputError):
            replace(term, **damage).check(model)


@pytest.mark.parametrize("setting", ["factors.enabled=false", "forest.rows=all"])
def test_the_machine_can_be_left_out_and_is_no_part_of_the_papers_model(fit, setting):
    report, model = fit(tastes(3_000, 0), IDS, overrides=[setting])
    assert "factorisation_machine" not in report["models"]
    assert not any(isinstance(term, FactorTerm) for term in model.terms)


def test_embeddings_of_texts_learn_which_words_mean_the_same(fit):
    """The two texts share no word, and most pairs of words are too rare to be learned one by one."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(each) for each in rng.choice(list("abcdefghijklmnopqrstuvwxyz"), (1_200, 6))])
    query, title = rng.integers(600, size=(2, 40_000))
    log = {"query": words[query], "title": words[600 + title], "y": query % 4 == title % 4}
    report, _ = fit(log, {"text": ["query", "title"]}, overrides=["network.epochs=10"])
    models = report["models"]
    assert models[report["served"]]["loss"] < 0.5 * models["forest_without_embeddings"]["loss"]


def test_the_term_scores_as_plain_arithmetic_does():
    rng = np.random.default_rng(0)
    sizes, groups = [7, 5, 4], rng.integers(4, size=(3, 256)).astype(np.uint8)
    biases = [rng.normal(size=size).astype(np.float32) for size in sizes]
    vectors = {
        (a, b): tuple(rng.normal(size=(sizes[k], width)).astype(np.float32) for k in (a, b))
        for a, b, width in [(0, 1, 11), (1, 2, 2)]
    }
    term = FactorTerm.of(np.array([[1, -1, 7, 0], [0, -1, 5, 7], [-1, 1, 4, 12]]), groups, 0.3, biases, vectors)
    ids, bin_indices = rng.integers(9, size=(200, 2), dtype=np.int32), rng.integers(256, size=(200, 2), dtype=np.uint8)
    values = [ids[:, 1] * (ids[:, 1] < 7), ids[:, 0] * (ids[:, 0] < 5), groups[2, bin_indices[:, 1]]]
    own = 0.3 + sum(bias[value] for bias, value in zip(biases, values, strict=True))
    products = sum((left[values[a]] * right[values[b]]).sum(axis=1) for (a, b), (left, right) in vectors.items())
    scores = term.weighted(0.5, 2).score_encoded(ids, bin_indices)
    np.testing.assert_allclose(scores[:, 0], 0.5 * own + 2 * products, atol=1e-5)


def machine(target, log, labels, weight=1.0):
    """Fitted on all but the last 5,000 rows; returns its scores for those."""
    ids = log[["user", "item", "shop"]].to_numpy(np.uint32).T.copy()
    labelled = WeightedLabels(np.float32(labels), np.full(len(log), weight, np.float32), np.arange(len(log)))
    train, valid = slice(-5_000), slice(-5_000, None)

    def scores(fitted):
        own = fitted.constant + sum(bias[column] for bias, column in zip(fitted.biases, ids[:, valid], strict=True))
        for (a, b), (left, right) in fitted.vectors.items():
            own = own + (left[ids[a, valid]] * right[ids[b, valid]]).sum(axis=1)
        return own

    def loss(fitted):
        return target.loss(scores(fitted)[:, None], labelled.take(valid))

    quadratic = QuadraticLoss(target, labelled.take(train))
    return scores(fit_machine(ids[:, train].copy(), ids.max(axis=1) + 1, quadratic, 0.0, loss, 24, 0, {}))


def test_the_machine_fits_numbers_whatever_the_unit_of_the_weights():
    log = tastes(30_000, 0)
    labels = (log.score - log.price) / 2 + np.random.default_rng(1).normal(0, 0.2, len(log))
    small, large = (machine(Regression(), log, labels, weight) for weight in (1 / 64, 64))
    assert np.mean((small - labels[-5_000:]) ** 2) < 0.07
    np.testing.assert_allclose(small, large, atol=1e-3)


def test_the_machine_finds_nothing_in_noise():
    log = tastes(30_000, 0)
    assert machine(Binary(), log, np.random.default_rng(1).random(len(log)) < 0.1).std() < 0.1
