"""Acknowledged events outlive a process and a model, in a folder and in a real Redis server."""

import dataclasses
import json
import shutil
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pytest

import embedforest
from embedforest import InputError, RunError, StaleHistoryWarning
from embedforest.history.live import History
from embedforest.model.saved import save_model
from embedforest.serving.bodies import ARROW, JSON
from embedforest.serving.following import Follower
from tests.conftest import free_port, server

pytestmark = pytest.mark.filterwarnings("error::embedforest.StaleHistoryWarning")
TOKEN = "a-test-token"


@pytest.fixture(params=["folder", "redis"])
def state(request, tmp_path):
    return str(tmp_path / "state") if request.param == "folder" else request.getfixturevalue("redis_server")[0]


def records_in(journal):
    count, position = 0, journal.start
    while records := journal.read(position):
        count, position = count + len(records), records[-1][0]
    return count


def test_models_that_share_a_state_agree_while_its_journal_is_trimmed(cards, expected, state, monkeypatch):
    monkeypatch.setattr("embedforest.history.replica.RECORD_BYTES", 200_000)
    monkeypatch.setattr("embedforest.history.replica.MIN_SNAPSHOT_BYTES", 0)
    monkeypatch.setattr("embedforest.history.replica.RECORD_OVERHEAD", 30_000)
    folder, later = cards[0] / "out/model", cards[3]
    first, second, idle = (embedforest.load(folder, state=state) for _ in range(3))

    def send(model, rows):
        for at in range(0, len(rows), 20):
            model.observe(rows[at : at + 20])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(send, (first, second, second), (later.drop_columns("y"), later[::2], later[1::2])))
    assert records_in(first.live_history._replica.journal) < len(later) / 20
    for model in (first, second, idle, embedforest.load(folder, state=state)):
        np.testing.assert_array_equal(model.predict(later), expected)


def test_without_redis_events_are_refused_and_scores_are_flagged(cards, expected, redis_server):
    (url, process), later = redis_server, cards[3]
    model = embedforest.load(cards[0] / "out/model", state=url)
    model.observe(later)
    process.kill()
    with pytest.raises(RunError, match="can't be used"):
        model.observe(later)
    with pytest.warns(StaleHistoryWarning, match="can't be used"):
        np.testing.assert_array_equal(model.predict(later), expected)
    with pytest.raises(RunError) as raised:
        embedforest.load(cards[0] / "out/model", state=url.replace("//", "//user:hunter22@"))
    assert "hunter22" not in str(raised.value)
    with pytest.raises(InputError, match="local folder or a redis://"):
        embedforest.load(cards[0] / "out/model", state="s3://bucket/state")


def test_a_model_that_needs_other_events_is_held_back(model, tmp_path):
    save_model(model, str(tmp_path))
    follower, inputs, history = Follower(str(tmp_path)), model.featuriser.inputs, model.live_history
    inputs = dataclasses.replace(inputs, history=inputs.history | {"id": "payment"})
    history = History(inputs, model.target, history.limits, history.to_arrays())
    save_model(
        dataclasses.replace(model, featuriser=dataclasses.replace(model.featuriser, inputs=inputs), history=history),
        str(tmp_path),
    )
    follower.refresh()
    assert list(follower.held_back.changes) == ["history"]


def test_the_server_keeps_events_through_a_model_swap_and_a_crash(cards, model, expected, tmp_path):
    later, port = cards[3], free_port()
    folder, base = shutil.copytree(cards[0] / "out/model", tmp_path / "model"), f"http://127.0.0.1:{port}"
    rows = [row | {"at": row["at"].isoformat()} for row in later.to_pylist()]
    unlabelled = [{name: value for name, value in row.items() if name != "y"} for row in rows]

    def ask(path, body=None, token=TOKEN):
        headers = {"Content-Type": ARROW if isinstance(body, bytes) else JSON, "Authorization": f"Bearer {token}"}
        data = json.dumps({"rows": body}).encode() if isinstance(body, list) else body
        try:
            with urllib.request.urlopen(urllib.request.Request(base + path, data, headers), timeout=120) as answer:
                return json.load(answer) | {"stale": answer.headers["History-Stale"]}
        except urllib.error.HTTPError as error:
            return json.load(error) | {"status": error.code}

    def assert_scores(wanted):
        for some in (slice(-2, None), slice(None)):
            answer = ask("/predict", unlabelled[some])
            assert answer.pop("predictions") == pytest.approx(wanted[some], rel=1e-9)
            assert answer == {"stale": None}

    arguments = ["-m", "embedforest", "serve", folder, "--port", port, "--poll-seconds", 0.1]
    environment = {"XDG_STATE_HOME": str(tmp_path / "home"), "EMBEDFOREST_TOKEN": TOKEN}
    with server(arguments, f"{base}/health", environment):
        answer = ask("/predict", unlabelled[-1:])
        assert (answer["stale"], len(answer["warnings"]), ask("/health")["history"]["stale"]) == ("true", 2, True)
        assert ask("/events", rows, token="wrong")["status"] == 401
        assert "'amount'" in ask("/events", [rows[0] | {"amount": "much"}])["message"]
        assert "'shop'" in ask("/events", [rows[0], {"at": 1, "card": 1, "amount": 1}])["message"]
        assert ask("/events", rows[:1_000] + unlabelled[1_000:])["events"] == len(rows)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, later.schema) as writer:
            writer.write_table(later[900:])
        assert ask("/events", sink.getvalue().to_pybytes())["events"] == len(rows) - 900
        assert_scores(expected)

        version, deadline = ask("/health")["version"], time.monotonic() + 60
        save_model(model.scaled(1.0, 1.0), str(folder))
        while ask("/health")["version"] == version:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        swapped = 1 / (1 + (1 / expected - 1) / np.e)
        assert_scores(swapped)
        (process,) = (each for each in psutil.Process().children() if str(folder) in each.cmdline())
        process.kill()
    with server(arguments, f"{base}/health", environment):
        assert_scores(swapped)
