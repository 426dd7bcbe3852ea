"""A new kind of column or score term is one class and one line that registers it."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from scipy.special import expit, logit

import embedforest
from embedforest.errors import InputError
from embedforest.features.kinds import KINDS
from embedforest.features.kinds.base import FieldKind, Guess, NumberKind, matching_share
from embedforest.model.array_checks import check_array
from embedforest.model.describing import dump_lines, summary
from embedforest.model.saved import save_model
from embedforest.model.terms import TERMS, FactorTerm, ForestTerm, HeadTerm, LinearTerm, SegmentForests, Term
from embedforest.tables.columns import as_strings
from embedforest.training import pipeline


class Length(NumberKind):
    """A text's length, over the longest in the sample."""

    name, expects = "length", "a text"

    @classmethod
    def rule(cls, listed):
        return pc.max(pc.utf8_length(listed.column)).as_py()

    def parts(self, name):
        return ["length"]

    def numbers(self, columns, n_rows):
        longest = self.rules.added[self.name]
        return [pc.utf8_length(as_strings(columns[name], name)).to_numpy() / longest[name] for name in self.columns]


class Domain(FieldKind):
    """The part of an e-mail address after the @, as an ID."""

    name, stored_as = "domain", "category"

    @classmethod
    def guess(cls, sampled):
        return Guess(("domain",), "e-mail addresses") if matching_share(sampled.spellings, "@") > 0.9 else None

    def strings(self, column, name):
        return pc.replace_substring_regex(super().strings(column, name), ".*@", "")


@dataclass(frozen=True)
class NumberBias(Term):
    """A score for each bin of the first tabular column."""

    kind = "number_bias"
    values: np.ndarray
    mean: float = 0.0

    def score(self, batch):
        return self.values[batch.bin_indices[:, :1]]

    def contributions(self, batch, mixtures):
        return mixtures.stack.links.to_inputs(self.score(batch)[..., None] - self.mean)

    def with_averages(self, sample):
        return replace(self, mean=float(self.score(sample).mean()))

    def scaled(self, weight):
        return replace(self, values=self.values * weight)

    def check(self, model):
        check_array(self, "values", "f8", 256)

    def describe(self):
        return "a bias by bin"


@pytest.fixture
def registered():
    KINDS.extend([Length, Domain])
    TERMS.append(NumberBias)
    yield
    del KINDS[-2:], TERMS[-1]


def log(size, seed=0):
    rng = np.random.default_rng(seed)
    length, domain, x = rng.integers(1, 9, size), rng.integers(6, size=size), rng.integers(2, size=size)
    return {
        "note": ["a" * n for n in length],
        "mail": [f"u{seed}.{row}@d{n}.org" for row, n in enumerate(domain)],
        "x": x,
        "noise": rng.normal(size=size),
        "y": rng.random(size) < expit(2 * (length > 4) + 2 * (domain % 2) + 3 * x - 3.5),
    }


def explained_sizes(model, rows):
    explained = model.explain(rows)
    np.testing.assert_allclose(explained.scores, logit(model.predict(rows)), atol=1e-9)
    assert np.ptp(explained.base) < 1e-4  # it takes up whatever the contributions miss
    return dict(zip(explained.columns, np.abs(explained.contributions).mean(axis=0), strict=True))


def test_new_kinds_train_save_load_and_explain(fit, registered, tmp_path):
    _, model = fit(log(4_000), {"length": "note", "domain": ["mail"], "numeric": ["noise"]})
    inputs, rows = model.featuriser.inputs, pa.table(log(300, 1))
    assert inputs.added == {"length": {"note": 8}, "domain": {"mail": None}}
    assert inputs.listed() == {"length": ["note"], "domain": ["mail"], "numeric": ["noise"]}
    assert [model.predict_one(row) for row in rows.to_pylist()] == pytest.approx(model.predict(rows), abs=1e-12)
    sizes = explained_sizes(model, rows)
    assert min(sizes["note"], sizes["mail"]) > 3 * sizes["noise"]
    assert "column 1 length(note)" in dump_lines(model)
    assert fit(log(2_000), out="typed")[0]["features"]["added"] == {"domain": {"mail": None}}
    with pytest.raises(InputError, match="'mail' can't be both domain and category"):
        fit(log(500), {"domain": "mail", "category": "mail"}, out="twice")
    with pytest.raises(InputError, match="Did you mean 'length'"):
        fit(log(500), {"lenght": "note"}, out="misspelt")


def test_a_model_with_an_unregistered_kind_is_refused(fit, registered, tmp_path, monkeypatch):
    fit(log(500), {"length": "note", "numeric": "x"})
    monkeypatch.setattr(Length, "name", "other")
    with pytest.raises(InputError, match="a kind of column"):
        embedforest.load(tmp_path / "out/model")


def test_a_new_term_is_blended_saved_loaded_and_explained(fit, registered, monkeypatch, tmp_path):
    from embedforest.network.fuzzy_model import with_fixed_score

    stages, term = pipeline.train_stages, NumberBias(np.where(np.arange(256), 1.3, -1.3))
    monkeypatch.setattr(pipeline, "train_stages", lambda *given: replace(stages(*given), terms={"bias": term}))
    overrides = ["forest.rounds=1", "forest.rows=all", "network.head=false", "serving.model=blend"]
    report, model = fit(log(4_000), {"numeric": ["x", "noise"]}, overrides=overrides)
    assert report["models"]["blend"]["weights"]["bias"] > 0.5
    served, rows = model.terms[-1], pa.table(log(300, 1))
    assert served.values[1] > 0.5 > abs(served.mean) > 0
    assert model.predict_one(rows.to_pylist()[0]) == pytest.approx(model.predict(rows)[0], abs=1e-12)
    sizes = explained_sizes(model, rows)
    assert sizes["x"] > 10 * sizes["noise"]
    assert summary(model)["score"].endswith("the trees + a bias by bin")
    assert any(line.startswith("table number_bias.values") for line in dump_lines(model))

    encoded = model.featuriser.encode(model.featuriser.inputs.pack(rows))
    start = replace(model, terms=(LinearTerm(0.5), ForestTerm(model.forest), term))
    fixed = with_fixed_score(start, lambda: (encoded, None)).encoded.linear
    np.testing.assert_allclose(fixed[:, 0], 0.5 * encoded.linear[:, 0] + 2.6 * rows["x"].to_numpy() - 1.3, atol=1e-6)

    save_model(replace(model, terms=(*model.terms[:-1], NumberBias(np.zeros(3)))), str(tmp_path / "short"))
    with pytest.raises(InputError, match=r"damaged.*values"):
        embedforest.load(tmp_path / "short")


def test_every_term_scales_and_survives_saving(fit):
    overrides = ["forest.rows=all", "serving.model=two_step_lightgbm"]
    _, model = fit(log(2_000), {"category": "note", "numeric": "x"}, overrides=overrides)
    trees, rows = ForestTerm(model.forest), pa.table(log(50, 1))
    terms = [LinearTerm(0.4), HeadTerm(0.6), trees, SegmentForests("note", {"aa": trees, "aaa": trees.scaled(2)})]
    ones, column = np.ones((2, 3), np.float32), [-1, 0, 2, 0]
    groups = np.ones((2, 256), np.uint8)
    terms.append(FactorTerm.of(np.array([column, column]), groups, 0.1, [ones[0]], {(0, 1): (ones, ones)}))
    assert list(map(type, terms)) == TERMS
    batch = model.batch(model.featuriser.inputs.pack(rows), {"note": rows["note"]})
    for term in terms:
        assert term.score(batch).any()
        np.testing.assert_allclose(term.scaled(-3).score(batch), -3 * term.score(batch), atol=1e-9)
        assert np.array_equal(type(term).from_saved(*term.to_saved()).score(batch), term.score(batch))
