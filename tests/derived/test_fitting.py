"""The kernels of sequences and words against NumPy, labels that must not leak, and settings that are refused."""

import numpy as np
import pyarrow as pa
import pytest
from benchmarks.accuracy.kind_logs import labelled, unit
from scipy.special import logsumexp
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss

from embedforest import InputError
from embedforest.datasets.parts import parts_of
from embedforest.datasets.shards import read_shard
from embedforest.features.counting import build_index
from embedforest.features.derived import sequences, words
from embedforest.features.derived.base import Firsts
from embedforest.features.folds import Folds
from embedforest.features.rows import Inputs
from embedforest.fitting import sequences as sequence_fitting
from embedforest.fitting import words as word_fitting
from embedforest.fitting.derived import fit_derived
from embedforest.fitting.encoder import encoder_version
from embedforest.fitting.linear_models import TrainingRows
from tests.conftest import prepared_run
from tests.derived.conftest import FEATURES, kinds_log

SEQUENCE = {"category": ["item_id"], "sequence": {"recent_items": "item_id"}}


def test_a_sequences_columns_match_numpy():
    rng, inputs = np.random.default_rng(0), Inputs([], ["seen"], ["item"], [], [], added={"sequence": {"seen": "item"}})
    fields, known = sequences.sequence_fields(inputs), inputs.pack(pa.table({"item": [1, 2, 3, 4], "seen": [[]] * 4}))
    embeddings = unit(rng.normal(size=(1, 5, 2, sequences.WIDTH))).astype(np.float32)
    ages, gains = rng.uniform(0.5, 1, (1, 1, 2, 8)).astype("f4"), rng.normal(size=(1, 1, 1, 2)).astype("f4")
    index = build_index(sequences.listed_keys(known.data, known.spans, fields, 0).candidates)
    rows, out = inputs.pack_one({"item": "2.0", "seen": [2, 1, 2, 9, 4, 3]}), np.empty((1, 11), np.float32)
    sequences.Sequences(fields, index, embeddings, ages, gains).write(rows, np.zeros(1, int), out, Firsts(0, 4, 10))

    others, own_ages = embeddings[0, [1, 4, 3]], np.array([4, 1, 0])
    (cosines, likenesses), weights = (others * embeddings[0, 2]).sum(axis=2).T, ages[0, 0][:, [3, 1, 0]]
    pools = [logsumexp(likenesses, b=weights[0] / weights[0].sum()), likenesses @ weights[1] / np.sqrt(3)]
    faded = np.average(cosines, weights=0.8**own_ages)
    expected = [2, 2 / 6, 3, 0.8**3 + 0.8**5, cosines.mean(), faded, cosines.max(), cosines[-1], *pools]
    np.testing.assert_allclose(out[0], [*expected, gains[0, 0, 0] @ pools], atol=1e-5)


def test_word_matches_match_numpy():
    rng, inputs = np.random.default_rng(0), Inputs(["query", "title"], [], [], [], [])
    known = inputs.pack_one({"query": "red shoe 42 größe", "title": None})
    directions, weights = unit(rng.normal(size=(5, words.WIDTH))).astype("f4"), rng.uniform(1, 2, 5).astype("f4")
    tables = build_index(words.word_keys(known.data, known.spans, 1)[0]), directions, weights, np.array([[0, 1]])
    rows, out = inputs.pack_one({"query": "Shoe, new RED", "title": "shoe42 Größe"}), np.empty((1, 9), np.float32)
    vectors = words.text_vectors(*tables, rows.data, rows.spans, 2, out, 0)

    short, long = [2, 1], [2, 3, 4]
    sums = unit(np.array([weights[each] @ directions[each] for each in (short, long)]))
    cosines, with_title = directions[short] @ directions[long].T, directions[short] @ sums[1]
    first, second = cosines.max(axis=1), cosines.max(axis=0)
    expected = [np.average(first, weights=weights[short]), first.min(), *first, (1 - first) @ weights[short]]
    expected += [np.average(second, weights=weights[long]), second[-1], with_title[-1], with_title.min()]
    np.testing.assert_allclose(vectors[0], sums.ravel(), atol=1e-5)
    np.testing.assert_allclose(out[0], expected, atol=1e-5)


def test_the_word_table_is_a_ridge_regression():
    rng, names = np.random.default_rng(0), [*"abcdefgh"]
    counts = word_fitting.word_counts([" ".join(rng.choice(names, 3)) for _ in range(50)], names)
    encodings = rng.normal(size=(50, 4))
    expected = Ridge(word_fitting.RIDGE, fit_intercept=False).fit(counts.toarray(), encodings).coef_.T
    np.testing.assert_allclose(word_fitting.fit_table(counts, encodings, np.zeros((8, 4))), expected, atol=2e-3)


def training_rows(prepared, by_group=False):
    parts, folds = parts_of(prepared, "train"), Folds(by_group=by_group)
    sample = read_shard(prepared.inputs, folds, parts[0])
    return TrainingRows(prepared.inputs, folds, prepared.target, parts, sample, lambda *_: None)


def test_no_label_reaches_its_own_rows_derived_columns(tmp_path):
    """Priors and schedules are chosen on one sample in both fits, while one fold's labels differ in the rest."""
    features = FEATURES | {"text": []}
    training = training_rows(prepared_run(tmp_path, kinds_log(1_500, 0), features)[1])
    sample, base = training.sample, np.zeros((8, 1), np.float32)
    own = sample.folds == 0
    flipped = sample.labelled._replace(labels=np.where(own, 1 - sample.labelled.labels, sample.labelled.labels))

    class Flipped(TrainingRows):
        def blocks(self, step, limit, passes=1):
            return [sample._replace(labelled=flipped)] * passes

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("embedforest.fitting.sequences._choose_schedule", lambda *_: (sequence_fitting.TRIED[0], 2))
        before, after = (
            fit_derived(each, base)[0].values(sample.rows, sample.folds)
            for each in (training, Flipped(**vars(training)))
        )
    np.testing.assert_array_equal(before[own], after[own])
    assert (np.nan_to_num(before[~own]) != np.nan_to_num(after[~own])).any(axis=1).all()


@pytest.mark.parametrize("group", [None, "user"])
def test_lists_that_show_other_rows_labels_are_not_learned_from(tmp_path, group):
    rng, rows = np.random.default_rng(0), []
    for user in range(200):
        clicked = rng.integers(300, size=6).tolist()
        for item, y in zip(rng.integers(300, size=10).tolist(), rng.integers(2, size=10), strict=True):
            rows.append({"user": user, "item_id": item, "recent_items": clicked, "y": y})
            clicked = [*clicked, item] if y else clicked
    prepared = prepared_run(tmp_path, pa.Table.from_pylist(rows), SEQUENCE, group=group)[1]
    (fitted,) = fit_derived(training_rows(prepared, bool(group)), np.zeros((8, 1), np.float32))[0].derivers
    assert fitted.embeddings[:, :, 0].any() == bool(group)


def test_likeness_is_learned_from_the_labels_where_the_lists_show_none(fit):
    rng = np.random.default_rng(0)
    items, lists = rng.integers(40, size=14_000), rng.integers(40, size=(14_000, 4))
    is_alike = ((lists % 5 == items[:, None] % 5) & (lists != items[:, None])).any(axis=1)
    table = labelled({"item_id": items, "recent_items": lists.tolist()}, 3.0 * is_alike - 1.5, rng)
    _, model = fit(table[:10_000], SEQUENCE, overrides=["blends.enabled=false"])
    test = table[10_000:]
    assert log_loss(test["y"], model.predict(test)) < log_loss(test["y"], test["chance"]) + 0.03


@pytest.mark.parametrize(
    ("task", "features"), [("regression", SEQUENCE), ("multiclass", SEQUENCE), ("ranking", {"vector": ["v"]})]
)
def test_other_tasks_learn_from_one_kind_alone(fit, task, features):
    rng, size = np.random.default_rng(0), 1_500
    y, items = rng.integers(3, size=size), rng.integers(30, size=size)
    vectors = [None if rng.random() < 0.05 else each for each in rng.normal(size=(size, 3)) + 4 * np.eye(3)[y]]
    lists = [[*[item] * times, *rng.integers(30, 60, 3 - times)] for item, times in zip(items, y, strict=True)]
    table = pa.table({"v": vectors, "item_id": items, "recent_items": lists, "y": y, "query": np.arange(size) // 5})
    quick = ["blends.enabled=false", "factors.enabled=false", "network.epochs=1"]
    _, model = fit(table[:1_200], features, task, quick, group="query")
    predicted = model.predict(table[1_200:])
    assert np.corrcoef(predicted @ np.arange(3) if task == "multiclass" else predicted, y[1_200:])[0, 1] > 0.9
    assert np.ptp(model.explain(table[:20]).base, axis=0).max() < 1e-3


def test_a_sequence_is_read_as_its_candidate_is(tmp_path):
    ids = np.random.default_rng(0).choice(["aB", "Ab", "c"], 400)
    table = {"item_id": ids, "recent_items": [["c"]] * 400, "y": [0, 1] * 200, "x": np.arange(400.0)}
    inputs = prepared_run(tmp_path, table, {"numeric": ["x"], "sequence": SEQUENCE["sequence"]})[1].inputs
    assert (inputs.lists, inputs.category, inputs.caseless) == (["recent_items"], ["item_id"], [])
    assert inputs.listed()["sequence"] == SEQUENCE["sequence"]
    for value in ("7|3|9", 7, str(np.arange(2_000))):
        with pytest.raises(InputError, match="Column 'recent_items'"):
            inputs.pack_one({"item_id": "c", "recent_items": value, "x": 0})


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (SEQUENCE | {"sequence": {"title": "item_id"}}, "Column 'title' is a sequence"),
        (SEQUENCE | {"sequence": {"recent_items": "query_vector"}}, "'query_vector', which holds lists"),
        (SEQUENCE | {"sequence": {"recent_items": "recent_items"}}, "'recent_items' as a list and as a candidate"),
        (SEQUENCE | {"sequence": {"recent_items": "ad_id"}}, "ad_id"),
        ({"vector": ["recent_items"]}, "Column 'recent_items' should hold vectors of"),
        ({"vector": ["price"]}, "Column 'price' should hold vectors"),
        ({"numeric": ["price"], "pretrained": "a/b"}, "features.text lists none"),
        ({"text": ["title"], "pretrained": "/no/such/folder"}, "Can't load features.pretrained"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, features, message):
    with pytest.raises(InputError, match=message):
        prepared_run(tmp_path, kinds_log(200, 0), features)


def test_an_encoders_folder_is_known_by_its_files(tmp_path):
    (tmp_path / "weights").write_text("old")
    before = encoder_version(str(tmp_path))
    assert encoder_version(str(tmp_path)) == before
    (tmp_path / "weights").write_text("newer")
    assert encoder_version(str(tmp_path)) != before
