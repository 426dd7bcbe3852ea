"""The history's numbers against their plain definitions, in training and in a live state."""

import dataclasses
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from embedforest import InputError, StaleHistoryWarning
from embedforest.history.live import History
from embedforest.history.state import State
from embedforest.runtime.executor import Executor
from embedforest.runtime.run import Run
from embedforest.spec import load_pipeline
from embedforest.stages.prepare import prepare as prepare_stage
from embedforest.stages.set_aside import set_aside
from embedforest.training.checks import check_pipeline
from tests.conftest import prepared_run
from tests.history.conftest import (
    DAY,
    DELAY,
    FEATURES,
    START,
    assert_same_features,
    card_log,
    plain_features,
    seconds_of,
    stored_rows,
)

HALF_LIVES = {"half_lives": ["P1D", "P5D"]}


def prepare(folder, log, name="log", history=(), **data):
    features = FEATURES | {"history": FEATURES["history"] | HALF_LIVES | dict(history)}
    return prepared_run(folder, log, features, name, **{"time": "at", "label_delay": DELAY} | data)[1]


def numbered(log):
    return log.append_column("number", [np.arange(len(log), dtype=np.float32)])


def features_of(history, table):
    rows = history.inputs.pack(table)
    history.describe(rows, table, None)
    return rows.numbers[:, history.inputs.n_own_numbers :]


def empty_history(like, **limits):
    limits = dataclasses.replace(like.limits, **limits)
    return History(like.inputs, like.target, limits, State(like.rule, limits).to_arrays())


def test_training_gives_each_row_its_plain_history_whatever_is_sampled_repeated_or_unlabelled(tmp_path, monkeypatch):
    monkeypatch.setattr("embedforest.datasets.shuffle.FAN_OUT", 4)
    rng, log = np.random.default_rng(0), card_log(1_500, 30)
    log = log.set_column(0, "at", pa.array(seconds_of(log) // 7_200 * 7_200, pa.timestamp("s")))
    log = log.set_column(2, "shop", [np.where(rng.random(1_500) < 0.5, 0, log["shop"])])  # one key has half the rows
    log = log.set_column(4, "y", pa.array(log["y"].to_numpy(), mask=rng.random(1_500) < 0.1))
    log = log.append_column("weight", [rng.integers(4, size=1_500)])
    delivered = pa.concat_tables([log, log[::10]]).take(rng.permutation(1_650))
    prepared = prepare(tmp_path, delivered, shard_rows=300, negative_rate=0.3, weight="weight")
    places, found = stored_rows(prepared, log)
    expected = plain_features(log, log, prepared.inputs.history_rule)
    assert 300 < len(places) < 1_000
    assert_same_features(found, expected[places])
    assert prepared.history["repeated_events"] == pytest.approx(150, abs=3)
    assert_same_features(features_of(prepared.shipped_history(), log), expected)


def test_labels_that_were_not_final_when_the_log_was_written_are_not_shipped(tmp_path, monkeypatch):
    monkeypatch.setattr("embedforest.tables.sources._stamp", lambda *_: (1, "1", START + 30 * DAY))
    prepared = prepare(tmp_path, card_log(3_000, 30))
    status = prepared.shipped_history().status()
    assert prepared.rows_without_label > 100
    assert status["events"] > 2_950
    assert status["newest_label"] <= START + 30 * DAY - DELAY < status["newest_event"]


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_other_tasks_have_mean_labels_and_class_rates(task, tmp_path):
    rng = np.random.default_rng(1)
    log = card_log(600, 20).set_column(4, "y", pa.array(rng.integers(6, size=600), mask=rng.random(600) < 0.2))
    pq.write_table(log, tmp_path / "log.parquet")
    data = {"train": tmp_path / "log.parquet", "label": "y", "time": "at"}
    features = {"numeric": ["amount"], "history": FEATURES["history"] | HALF_LIVES}
    pipeline, files, inputs = check_pipeline(load_pipeline({"task": task, "data": data, "features": features}))
    prepared = prepare_stage(Run(pipeline, str(tmp_path / "out"), Executor()), inputs, files)
    expected, (places, found) = plain_features(log, log, inputs.history_rule), stored_rows(prepared, log)
    assert_same_features(found, expected[places])
    live = empty_history(prepared.shipped_history())
    live.observe(log)
    assert_same_features(features_of(live, log), expected)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A short log, a history that holds it, and its rows' plain features."""
    log = card_log(1_200, 40)
    log = log.set_column(2, "shop", [log["shop"].to_numpy() % 5])
    history = prepare(tmp_path_factory.mktemp("small"), log).shipped_history()
    return log, history, plain_features(log, log, history.rule)


@pytest.mark.parametrize("seed", range(4))
def test_events_and_labels_may_come_late_twice_and_in_any_order(small, seed):
    (log, like, expected), rng = small, np.random.default_rng(seed)
    history = empty_history(like, max_silence=100 * DAY)
    deliveries = [log.drop_columns("y"), log.drop_columns("y")[::3], log.filter(log["y"].to_numpy() == 1), log[::2]]
    batches = [each.take(rows) for each in deliveries for rows in np.array_split(rng.permutation(len(each)), 12)]
    for number in rng.permutation(len(batches)):
        history.observe(batches[number])
        features_of(history, log.take(rng.integers(len(log), size=20)))  # this makes checkpoints, which go out of date
    assert_same_features(features_of(history, log), expected)


def test_memory_is_bounded_and_new_rows_keep_their_features(small):
    log, like, _ = small
    log = pa.concat_tables([log, card_log(20_000, 400, seed=1)]).sort_by("at")
    history, sizes = empty_history(like, max_events=1_500), []
    for at in range(0, len(log), 200):
        history.observe(log[at : at + 200])
        sizes.append(history.status()["events"])
    assert max(sizes) <= 1_500
    assert_same_features(features_of(history, log[-100:]), plain_features(log, log[-100:], like.rule))
    before = features_of(history, log[-100:])
    assert history.observe(log[:50]) == {"events": 0, "too_old": 50}
    np.testing.assert_array_equal(features_of(history, log[-100:]), before)
    with pytest.raises(InputError, match="'at' has a time so old"):
        features_of(history, log[:1])


def test_keys_that_never_return_are_forgotten(small):
    history = empty_history(small[1], max_events=1_000)
    for day in range(100):
        cards = np.arange(100) + 100 * day
        history.observe({"at": START + day * DAY + cards % 100, "card": cards, "shop": cards, "amount": cards})
    assert history.status()["keys"] <= 3_000


def test_a_full_history_refuses_events_and_keeps_what_it_has(small):
    log, like, expected = small
    history = empty_history(like, max_events=2_000)
    history.observe(log)
    burst = np.arange(3_000)
    with pytest.raises(InputError, match=r"features\.history\.max_events"):
        history.observe({"at": START + 40 * DAY + burst, "card": burst, "shop": burst, "amount": burst})
    assert_same_features(features_of(history, log), expected)


def test_a_long_log_ships_settled_sums_that_give_the_same_features(small, tmp_path):
    log, _, expected = small
    prepared = prepare(tmp_path, log, history={"max_events": 1_000}, shard_rows=200)
    history = prepared.shipped_history()
    assert history.status()["events"] < 600
    assert_same_features(features_of(history, log[-300:]), expected[-300:])
    with pytest.raises(InputError, match="max_events is 1,000, but the model must keep about"):
        prepare(tmp_path, log, "late", {"max_events": 1_000}, label_delay=19 * DAY)


def test_an_id_tells_apart_events_that_are_otherwise_alike(tmp_path):
    log = card_log(300, 20)
    log = numbered(pa.concat_tables([log, log]))
    with_id = prepare(tmp_path, log, "id", {"id": "number"}).shipped_history()
    without = prepare(tmp_path, log).shipped_history()
    with_id.observe(log)
    counts = [features_of(each, log.drop_columns("number"))[:, 0] for each in (with_id, without)]
    np.testing.assert_allclose(counts[0], 2 * counts[1], rtol=1e-5)


def moved(table, days):
    return table.set_column(0, "at", pa.array(seconds_of(table) + int(days * DAY), pa.timestamp("s")))


def test_when_events_stop_rows_are_described_as_of_then_and_the_caller_is_told(small):
    log, like, _ = small
    history, rows = empty_history(like), log[-50:]
    history.observe(log)
    with pytest.warns(StaleHistoryWarning, match="lacks (events|labels)"):
        soon, late = (features_of(history, moved(rows, days)) for days in (20, 200))
    np.testing.assert_array_equal(soon, late)
    assert np.nanmean(late[:, 0]) > 0.05

    history.observe(moved(log[:600].drop_columns("y"), 40))
    with pytest.warns(StaleHistoryWarning, match="lacks labels") as caught:
        features_of(history, moved(log[550:600], 40))
    assert len(caught) == 1

    history.observe(moved(log[:600], 40))
    history.observe(moved(log, 65))  # after a gap of five days
    with pytest.warns(StaleHistoryWarning, match="lacks (events|labels)"):
        features_of(history, moved(log[90:100], 65))
    with warnings.catch_warnings(action="error"):
        features_of(history, moved(rows, 65))

    strict = empty_history(like, when_stale="refuse")
    strict.observe(log)
    with pytest.raises(InputError, match="history is stale"):
        features_of(strict, moved(rows, 20))


@pytest.mark.parametrize(
    ("history", "data", "message"),
    [
        ({}, {"time": None, "label_delay": 0}, r"features\.history needs data\.time.*'card'"),
        ({"keys": ["nobody"]}, {}, "no column 'nobody'"),
        ({"keys": ["tags"]}, {}, "'tags' holds lists"),
        ({"keys": ["y"]}, {}, "'y', which is the label"),
        ({"values": ["card"]}, {}, "names 'card'"),
        ({"keys": ["shop"], "values": ["card"]}, {}, "'card'.*numbers"),
        ({"id": "nothing"}, {}, "no column 'nothing'"),
    ],
)
def test_bad_settings_name_the_column(history, data, message, tmp_path):
    log = card_log(300, 20).append_column("tags", [[["a", "b"]] * 300])
    with pytest.raises(InputError, match=message):
        prepare(tmp_path, log, history=history, **data)


def test_a_wrong_clock_neither_hides_a_stopped_feed_nor_opens_a_gap(tmp_path):
    log = card_log(2_000, 20)
    history = prepare(tmp_path, pa.concat_tables([log, moved(log[-1:], 9_000)])).shipped_history()
    history.observe(moved(log[:1], -9_000))
    with warnings.catch_warnings(action="error"):
        features_of(history, log)
    with pytest.warns(StaleHistoryWarning):
        features_of(history, moved(log[-1:], 10))


def test_clicks_among_impressions_are_a_share_and_training_only_columns_keep_the_state(tmp_path):
    rng, log = np.random.default_rng(2), card_log(800, 20)
    shown = rng.integers(1, 9, size=800)
    clicks = rng.binomial(shown, 0.2)
    log = log.set_column(4, "y", [clicks]).append_column("shown", [shown]).append_column("slot", [shown % 3])
    features = {"numeric": ["amount"], "training_only": ["slot"], "history": FEATURES["history"] | HALF_LIVES}
    run, prepared = prepared_run(tmp_path, log, features, time="at", impressions="shown", label_delay=DELAY)
    shipped = set_aside(run, prepared).shipped_history()
    live = empty_history(shipped)
    live.observe(log)
    expected = plain_features(log.set_column(4, "y", [clicks / shown]), log, shipped.rule)
    for history in (shipped, live):
        assert_same_features(features_of(history, log), expected)


@pytest.mark.parametrize("setting", [{"monotone": {"amount": "increasing"}}, {"training_only": ["shop"]}])
def test_a_column_that_the_history_reads_takes_no_promise_about_the_score(setting):
    with pytest.raises(InputError, match=r"'(amount|shop)', so features\.history can't"):
        load_pipeline({"data": {"train": "log", "label": "y", "time": "at"}, "features": FEATURES | setting})


@pytest.mark.parametrize(
    ("spell", "data"),
    [
        (lambda seconds: seconds - START, {}),
        (lambda seconds: seconds * 1_000, {}),
        (
            lambda seconds: pc.strftime(pa.array(seconds, pa.timestamp("s")), "%d/%m/%Y %H:%M"),
            {"time_format": "%d/%m/%Y %H:%M"},
        ),
    ],
)
def test_one_row_reads_a_time_as_a_table_does(spell, data, tmp_path):
    plain = card_log(400, 20)
    log = plain.set_column(0, "at", [spell(seconds_of(plain))])
    features = {"numeric": ["amount"], "history": FEATURES["history"]}
    history = prepared_run(tmp_path, log, features, time="at", label_delay=DELAY, **data)[1].shipped_history()
    expected = plain_features(plain, plain, history.rule)
    assert_same_features(features_of(history, log), expected)
    for row, own in zip(log[-20:].to_pylist(), expected[-20:], strict=True):
        history.describe_one(packed := history.inputs.pack_one(row), row["at"])
        assert_same_features(packed.numbers[0, history.inputs.n_own_numbers :], own)
