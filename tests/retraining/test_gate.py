"""The parts of a retraining run that judge a model and change it: the gate, drift, catching up, and moving a
network.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedforest import spec
from embedforest.datasets.parts import parts_of
from embedforest.datasets.stage_outputs import EMBEDDINGS
from embedforest.features.embedding import embed_encoded
from embedforest.model.baseline import Baseline
from embedforest.model.model import Model
from embedforest.network.deep_crossing import DeepCrossing
from embedforest.network.resuming import restore
from embedforest.retraining import drift, gate, unseen
from embedforest.retraining.catch_up import EARLIER, LATER, count_newer_rows
from embedforest.retraining.reuse import names_of, transplant
from embedforest.stages.featurise import featurise
from embedforest.stages.fit_features import fit_features
from embedforest.stages.network import layout_of
from embedforest.tasks.binary import Binary
from embedforest.tasks.multiclass import Multiclass
from embedforest.tasks.regression import Regression
from embedforest.tasks.target import WeightedLabels
from embedforest.training.pipeline import up_to_network
from tests.conftest import prepared_run

BINARY = Binary(["0", "1"])


def quietly(*_):
    pass


def failures(challenger, champion=None, latencies=(10, 10), rows=20_000, **settings):
    """Each model is a function of the true logit and of some noise."""
    rng = np.random.default_rng(0)
    logit, noise = rng.normal(-1.5, 1.5, rows), rng.normal(size=rows)
    labels = (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.float32)
    models = {"challenger": challenger, "champion": champion, "constant": lambda *_: np.full(rows, -1.1)}
    scores = {name: model(logit, noise)[:, None] for name, model in models.items() if model}
    times = {name: us for name, us in zip(models, latencies, strict=False) if name in scores}
    checks = gate.judge(
        spec.Gate(**settings), BINARY, WeightedLabels(labels, np.ones(rows), np.arange(rows)), scores, times
    )
    return {check.name for check in checks if not check.passed}


def test_each_check_of_the_gate_can_fail_alone():
    true, noisy = (lambda logit, _: logit), (lambda logit, noise: 0.7 * (logit + noise) - 0.45)
    assert failures(true) == failures(true, noisy) == failures(true, rows=300) == set()
    assert failures(noisy, true) == failures(true, true, max_relative_loss=100) == {"loss"}
    assert failures(lambda *_: np.full(20_000, -1.1)) == {"skill"}
    assert failures(lambda logit, _: logit + 0.4) == failures(lambda logit, _: logit + 0.4, noisy) == {"calibration"}
    assert failures(lambda logit, _: logit + 0.4, lambda logit, _: logit + 0.8) == set()
    assert failures(true, noisy, (31, 10)) == failures(true, max_latency_us=5) == {"latency"}


def test_a_model_as_good_as_the_champion_passes_unless_a_limit_is_set():
    true, nearly = (lambda logit, _: logit), (lambda logit, noise: logit + 0.1 * noise)
    assert failures(true, true) == failures(true, nearly, rows=2_000) == failures(nearly, true, rows=200_000) == set()
    assert failures(lambda logit, noise: logit + 0.2 * noise, true, rows=200_000) == {"loss"}
    assert failures(true, nearly, rows=2_000, max_relative_loss=100) == {"loss"}
    assert failures(true, nearly, rows=2_000, max_relative_loss=102) == set()


def test_skill_keeps_its_own_limit():
    assert failures(lambda _, noise: 0.05 * noise - 1.1, max_relative_loss=101) == {"skill"}


def test_a_champions_scores_keep_their_meaning_under_another_target():
    old, new = Regression([], 10, 2), Regression([], 13, 5)
    raw = np.array([[1.0], [-3.0]])
    assert new.predictions(new.converted(old, raw)) == pytest.approx(old.predictions(raw))
    old, new = Multiclass(["b", "c"]), Multiclass(["a", "c", "b"])
    moved = new.predictions(new.converted(old, np.log([[0.2, 0.8]])))
    assert moved[0] == pytest.approx([0, 0.8, 0.2], abs=1e-5)
    assert BINARY.same_meaning(Binary(["false", "true"]))
    assert not BINARY.same_meaning(Binary(["1", "0"]))
    assert not BINARY.same_meaning(Binary(["legit", "fraud"]))
    assert old.same_meaning(new)
    assert not old.same_meaning(Multiclass(["0", "1", "2"]))


def test_drift_is_found_in_the_columns_that_moved_and_no_others(tmp_path):
    rng, new = np.random.default_rng(0), np.arange(20_000) >= 18_000
    ids, x = rng.integers(50, size=len(new)), rng.normal(size=len(new))
    table = {
        "t": np.arange(len(new)) * 3.0 + 1.7e9,
        "y": x > 0,
        "steady": x,
        "shifted": x + new,
        "was_constant": new * 1.0,
        "lost": np.where(new & (ids < 15), np.nan, x),
        "steady_id": rng.zipf(1.2, len(new)) % 100_000,
        "new_id": ids + 25 * new,
        "words": [f"item {'neuf' if fresh else 'old'}{n}" for fresh, n in zip(new, ids, strict=True)],
    }
    kinds = {"numeric": ["steady", "shifted", "was_constant", "lost"], "category": ["steady_id", "new_id"]}
    kinds |= {"text": ["words"], "timestamp": ["t"], "linear_score": False, "combinations": 0}
    run, prepared = prepared_run(tmp_path, table, kinds, time="t")
    samples = [drift.sample_of([(part, None) for part in parts_of(prepared, split)]) for split in ("train", "test")]
    rows = {row["column"]: row for row in drift.drift_rows(fit_features(run, prepared).featuriser(), *samples)}
    assert {name for name, row in rows.items() if not row["drifted"]} == {"steady", "steady_id", "t"}
    assert rows["lost"]["missing"] == pytest.approx((ids[new] < 15).mean())
    assert rows["new_id"]["unseen"] == rows["new_id"]["unknown_to_model"] == pytest.approx((ids[new] >= 25).mean())
    assert rows["words"]["unseen"] == 0.5


@pytest.mark.parametrize("roles", [{"time": "t"}, {"group": "request"}, {"time": "t", "group": "request"}])
def test_several_impressions_a_request_are_no_drift(tmp_path, roles):
    rng, request = np.random.default_rng(0), np.arange(4_000) // 10
    user, age = rng.integers(10**6, size=400)[request], rng.normal(size=400)[request]
    table = {"t": np.arange(4_000) + 1.7e9, "request": request, "user": user, "age": age, "y": rng.random(4_000) < 0.3}
    kinds = {"category": ["user"], "numeric": ["age"], "linear_score": False, "combinations": 0}
    run, prepared = prepared_run(tmp_path, table, kinds, **roles)
    samples = [drift.sample_of([(part, None) for part in parts_of(prepared, split)]) for split in ("train", "test")]
    rows = drift.drift_rows(fit_features(run, prepared).featuriser(), *samples)
    assert rows[0]["unseen"] > 0.9
    assert [row["column"] for row in rows if row["drifted"]] == []


def test_caught_up_counts_are_those_of_all_the_rows(tmp_path):
    rng, times = np.random.default_rng(0), np.arange(2_000)
    ids, labels = times // 200 + rng.integers(8, size=len(times)), rng.random(len(times)) < 0.3
    features = {"category": ["id"], "linear_score": False, "combinations": 0}
    run, prepared = prepared_run(tmp_path, {"id": ids, "y": labels, "t": times}, features, time="t")
    fitted = fit_features(run, prepared)
    featuriser = fitted.featuriser().for_serving()
    model = Model(prepared.target, featuriser, None, np.empty((2, 0)), ())
    newer = count_newer_rows(run, prepared, fitted, model, 1_899, quietly)
    probe = featuriser.inputs.pack(pa.table({"id": np.arange(18)}))
    for slot, end in ((EARLIER, 1_900), (LATER, 2_000)):
        rows, positives = Counter(ids[:end]), Counter(ids[:end][labels[:end]])
        expected = [
            (rows[n] * 1_600 / end, (positives[n] - rows[n] * labels[:end].mean()) / (rows[n] + newer.counter.strength))
            if rows[n]
            else (np.nan, np.nan)
            for n in range(18)
        ]
        caught_up = newer.through(slot).featuriser
        np.testing.assert_allclose(caught_up.label_values(probe, np.zeros(18, np.int64)), expected, atol=1e-4)
        assert np.array_equal(caught_up.parts(probe).ids, featuriser.parts(probe).ids)


def test_catching_up_goes_on_fading_the_older_rows(tmp_path):
    """The 1,500 training rows make buckets of 100, and so does each newer period. The rate rises all the while."""
    rng, times = np.random.default_rng(0), np.arange(1_800)
    ids = rng.integers(6, size=len(times))
    table = pa.table({"id": ids, "y": rng.random(len(times)) < times / 1_800 * (ids + 1) / 6, "t": times})
    newer_files = {split: tmp_path / f"{split}.parquet" for split in ("valid", "test")}
    pq.write_table(table.slice(1_500, 100), newer_files["valid"])
    pq.write_table(table.slice(1_600), newer_files["test"])
    features = {"category": ["id"], "linear_score": False}
    run, prepared = prepared_run(tmp_path, table.slice(0, 1_500), features, time="t", **newer_files)
    fitted = fit_features(run, prepared)
    model = Model(prepared.target, fitted.featuriser().for_serving(), None, np.empty((2, 0)), ())
    newer = count_newer_rows(run, prepared, fitted, model, 1_699, quietly)
    probe, labels = prepared.inputs.pack(pa.table({"id": np.arange(6)})), table["y"].to_numpy()
    buckets = np.where(times < 1_500, np.searchsorted(fitted.folds.edges, times, side="right"), times // 100)
    for period, end in ((EARLIER, 1_700), (LATER, 1_800)):
        found = newer.through(period).featuriser.label_values(probe, np.zeros(6, np.int64))
        for cross, half_life in enumerate((np.inf, 0.5, 2)):
            weights = 0.5 ** ((buckets[end - 1] - buckets[:end]) / half_life)
            counts, prior = np.bincount(ids[:end], weights), np.average(labels[:end], weights=weights)
            excess = np.bincount(ids[:end], weights * (labels[:end] - prior))
            scale = (0.5 ** ((14 - buckets[:1_500]) / half_life)).sum() / weights.sum()
            expected = np.column_stack([counts * scale, excess / (counts + newer.counter.faded_strength(half_life))])
            np.testing.assert_allclose(found[:, 2 * cross : 2 * cross + 2], expected, rtol=1e-4, atol=1e-5)


def test_twins_of_a_seen_row_count_as_unseen_only_while_it_stays_in_place(tmp_path):
    rng = np.random.default_rng(0)
    table, features = pa.table({"id": rng.integers(5, size=1_500), "y": rng.random(1_500) < 0.5}), {"category": ["id"]}
    seen = unseen.seen_rows(*prepared_run(tmp_path, table.slice(0, 1_000), features, "before"), quietly)
    (grown,) = unseen.rows_not_in(*prepared_run(tmp_path, table, features, "grown"), seen, quietly)
    (moved,) = unseen.rows_not_in(*prepared_run(tmp_path, table.slice(1), features, "moved"), seen, quietly)
    assert grown.mean() > 0.85
    assert not moved.any()


@pytest.mark.parametrize("numbers", ["both", "embedded"])
def test_a_network_scores_alike_after_its_ids_and_inputs_are_renumbered(tmp_path, numbers):
    """The second log favours other IDs and has missing numbers, so its rows and dense inputs are in other places."""
    rng, rows = np.random.default_rng(0), 2_000
    x, ids, kinds = rng.normal(size=rows), rng.zipf(1.3, rows) % 30, np.digitize(np.arange(rows) % 100, [35, 68])
    table = {"id": ids, "kind": kinds, "x": x, "z": -x, "y": np.sin(ids) + kinds + x + rng.normal(size=rows) > 1}
    features = {"category": ["id", "kind"], "numeric": ["x", "z"], "counting": False, "linear_score": False}
    sides = []
    for name, changes in (
        ("old", {}),
        ("new", {"id": 29 - ids, "kind": 2 - kinds, "x": np.where(ids == 1, np.nan, x)}),
    ):
        run, prepared = prepared_run(tmp_path, table | changes, features, name)
        settings = run.pipeline.network.model_copy(update={"numbers": numbers})
        run = replace(run, pipeline=run.pipeline.model_copy(update={"network": settings}))
        fitted = fit_features(run, prepared)
        layout, featuriser = layout_of(settings, fitted, featurise(run, prepared, fitted)), fitted.featuriser()
        sides.append((run, prepared, featuriser.for_serving(), layout, names_of(prepared, featuriser, layout)))
    (run, prepared, before, _, old_names), (_, _, after, layout, new_names) = sides
    layer, deep = up_to_network(run, prepared)[2].layers(EMBEDDINGS)
    moved = transplant(layer, deep, old_names, layout, new_names, numbers != "embedded")
    network = DeepCrossing(settings, layout, after)
    restore(network, *moved)
    for ours, theirs in zip(network.export()[0], moved[0], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)

    probe = pa.table({"id": np.arange(40), "kind": np.ones(40, int), "x": x[:40], "z": -x[:40]})
    old_head, new_head = (
        embed_encoded(each, featuriser.encode(featuriser.inputs.pack(probe)))[:, -1]
        for each, featuriser in ((layer, before), (network.export()[0], after))
    )
    old_deep, new_deep = (
        Baseline(BINARY, featuriser, *weights).predict(probe)
        for featuriser, weights in ((before, (layer, deep)), (after, network.export()))
    )
    assert old_head.std() > 0.5
    np.testing.assert_allclose(new_head, old_head, atol=0.15)
    np.testing.assert_allclose(new_deep, old_deep, atol=0.05)
