"""Saved models, awkward values, and the HTTP server."""

import dataclasses
import json
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embedforest
from embedforest import InputError
from embedforest.features.embedding import embed_encoded
from embedforest.model.saved import save_model
from embedforest.serving.bodies import ARROW
from embedforest.serving.following import Follower
from embedforest.tracking.runs import log_model, mlflow_run
from embedforest.tracking.versions import rollback
from embedforest.trees import Forest
from tests.conftest import command, eventually, free_port, server

TOKEN = "a-test-token"


@pytest.fixture(scope="module")
def model(clicks):
    model = embedforest.load(clicks[0] / "out/model")
    assert model.embedding is not None
    return model


@pytest.fixture(scope="module")
def rows(clicks, model):
    """JSON rows with unseen, null, empty and non-ASCII values, and IDs above 2^53."""
    table = pq.read_table(clicks[0] / "test.parquet").select(model.columns).slice(0, 12)
    rows = [row | {"time": row["time"].isoformat()} for row in table.to_pylist()]
    rows[0] |= {"query": "Ünïcödé 中文 😀", "title": "", "match_type": "unseen", "campaign_id": 2**53 + 1}
    rows[1] |= {"tags": [], "price": 1e300, "dense_0": -1e300}
    rows[2] = dict.fromkeys(rows[2])
    rows[3] |= {"campaign_id": str(rows[3]["campaign_id"]), "price": "7.5"}
    rows[4] |= {"campaign_id": 2**70, "tags": [1, "t1"], "keyword": 12}
    return rows


def shifted(model, by):
    return model.with_forest(Forest.combine([(model.forest, 1.0, 0)], model.forest.n_columns, [by]))


def renamed(model, old, new):
    inputs = model.featuriser.inputs
    inputs = dataclasses.replace(inputs, numeric=[new if name == old else name for name in inputs.numeric])
    return dataclasses.replace(model, featuriser=dataclasses.replace(model.featuriser, inputs=inputs))


def test_saving_replaces_a_model_whole(model, rows, tmp_path):
    save_model(shifted(model, 1.0), str(tmp_path))
    (tmp_path / "notes.txt").write_text("mine")
    save_model(model, str(tmp_path))
    assert embedforest.load(tmp_path).predict_one(rows[0]) == model.predict_one(rows[0])
    listed = json.loads((tmp_path / "model.json").read_text())["arrays"]
    assert {path.name for path in tmp_path.iterdir()} == {*listed, "model.json", "notes.txt"}


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: edit(next(at.glob("embedding.table*")), lambda data: data[:-9]), "damaged.*embedding.table"),
        (lambda at: edit(next(at.glob("forest_*.thr*")), lambda data: data[:-1] + b"\x01"), "damaged.*checksum"),
        (lambda at: next(at.glob("featuriser.index*")).unlink(), "damaged.*featuriser.index"),
        (lambda at: edit(at / "model.json", lambda data: data[:99]), "damaged"),
        (lambda at: edit(at / "model.json", lambda data: data.replace(b'"binary"', b'"ranking"')), "checksum"),
        (lambda at: edit(at / "model.json", lambda data: re.sub(rb'version": \d+', b'version": 99', data)), "Upgrade"),
        (lambda at: (at / "model.json").unlink(), "no model at"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(clicks, tmp_path, damage, message):
    shutil.copytree(clicks[0] / "out/model", tmp_path / "model")
    damage(tmp_path / "model")
    with pytest.raises(InputError, match=message):
        embedforest.load(tmp_path / "model")


def test_an_id_ranked_beyond_the_embedded_ones_scores_as_a_rare_one(model):
    rows = model.featuriser.inputs.pack_one(dict.fromkeys(model.columns))
    encoded = model.featuriser.encode(rows)
    rare, beyond = (embed_encoded(model.embedding, encoded._replace(ids=encoded.ids * 0 + rank)) for rank in (0, 10**6))
    assert np.array_equal(rare, beyond)
    assert not np.array_equal(rare, embed_encoded(model.embedding, encoded._replace(ids=encoded.ids * 0 + 1)))


def test_arrays_that_would_mislead_a_kernel_are_refused_despite_their_checksums(model, tmp_path):
    indices = {
        "pairs",
        "crosses",
        "index",
        "one_hots",
        "first_rows",
        "id_columns",
        "dense_columns",
        "dot_pairs",
    }
    for name, array in (model.featuriser.to_arrays() | model.embedding._asdict()).items():
        for wrong in [array.astype(np.float16), array[None], *([array + 10**6] if name in indices else [])]:
            if name in model.embedding._fields:
                changed = dataclasses.replace(model, embedding=model.embedding._replace(**{name: wrong}))
            else:
                changed = dataclasses.replace(model, featuriser=dataclasses.replace(model.featuriser, **{name: wrong}))
            with pytest.raises(InputError):
                embedforest.model.validation.check_model(changed)
    save_model(changed, str(tmp_path))
    with pytest.raises(InputError, match=f"damaged.*{name}"):
        embedforest.load(tmp_path)


@pytest.fixture(scope="module")
def service(model, tracking_uri):
    """A server that follows an alias. Yields a function that asks it, and one that moves the alias."""
    with mlflow_run("serving") as mlflow:
        for each in (model, shifted(model, 1.0), renamed(model, "price", "cost")):
            mlflow.register_model(log_model(each), "followed")

    def promote(version):
        mlflow.MlflowClient().set_registered_model_alias("followed", "champion", version)

    def ask(body=None, path="/invocations", **headers):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {TOKEN}"} | headers
        try:
            answer = urllib.request.urlopen(urllib.request.Request(base + path, data, headers), timeout=30)
        except urllib.error.HTTPError as refusal:
            answer = refusal
        with answer:
            content = answer.read()
            return answer.status, json.loads(content) if "json" in answer.headers["Content-Type"] else content

    promote(1)
    base = f"http://127.0.0.1:{(port := free_port())}"
    options = ["--port", port, "--max-body-mb", 0.1, "--poll-seconds", 0.2]
    arguments = ["-m", "embedforest", "serve", "models:/followed@champion", *options]
    with server(arguments, f"{base}/health", {"EMBEDFOREST_TOKEN": TOKEN}):
        yield ask, promote


def arrow_body(table, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.filterwarnings("error")
def test_one_row_batch_and_http_agree(service, model, rows, clicks):
    ask, _ = service
    columns = {name: [row[name] for row in rows] for name in model.columns}
    expected = pytest.approx(model.predict(columns).tolist(), abs=1e-6)
    assert [model.predict_one(row) for row in rows] == expected
    assert [ask({"rows": [row]})[1]["predictions"][0] for row in rows] == expected
    split = {"columns": model.columns, "data": [[row[name] for name in model.columns] for row in rows]}
    for body in ({"dataframe_records": rows}, {"instances": rows}, {"inputs": columns}, {"dataframe_split": split}):
        assert ask(body) == (200, {"predictions": expected})
    repeated = ask({"rows": [row | {"query": "shoe"} for row in rows]})
    assert ask({"shared": {"query": "shoe"}, "rows": [{k: r[k] for k in r if k != "query"} for r in rows]}) == repeated
    table = pq.read_table(clicks[0] / "test.parquet").slice(0, 300)
    _, answer = ask(arrow_body(table), **{"Content-Type": ARROW})
    assert np.array_equal(pa.ipc.open_stream(answer).read_all()["prediction"], model.predict(table))


def test_json_names_match_in_another_case(service, rows):
    ask, _ = service
    for some in (rows[5:6], rows):
        shouted = [{name.upper(): value for name, value in row.items()} for row in some[:-1]]
        assert ask({"rows": shouted + some[-1:]}) == ask({"rows": some})
        expected = ask({"rows": [row | {"query": "shoe"} for row in some]})
        assert ask({"rows": [{k.title(): r[k] for k in r} for r in some], "shared": {"QUERY": "shoe"}}) == expected


def test_explain_is_honoured(service, model, rows):
    ask, _ = service
    status, answer = ask({"rows": rows[5:], "shared": {"query": "shoe"}, "explain": True})
    expected = model.explain({name: [(row | {"query": "shoe"})[name] for row in rows[5:]] for name in model.columns})
    assert (status, answer["explanation"]["columns"]) == (200, model.columns)
    for name in ("contributions", "base", "scores"):
        np.testing.assert_allclose(answer["explanation"][name], getattr(expected, name))
    assert ask({"rows": [], "params": {"explain": True}})[1]["explanation"]["scores"] == []
    assert list(ask({"rows": rows, "explain": False})[1]) == ["predictions"]


def test_bad_requests_get_a_4xx_that_names_the_cause(service, rows, clicks):
    ask, _ = service
    without_title = {name: value for name, value in rows[5].items() if name != "title"}
    table, as_arrow = pq.read_table(clicks[0] / "test.parquet").slice(0, 20), {"Content-Type": ARROW}
    long_title = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int8), ["x" * 50_000])
    repeating = pa.table({name: pa.nulls(20_000) for name in rows[0]} | {"title": long_title})
    for (status, answer), expected, cause in [
        (ask({"rows": [without_title]}), 400, "no column 'title'"),
        (ask({"rows": [*rows, without_title]}), 400, "Row 12 has no column 'title'"),
        (ask({"rows": [rows[5] | {"price": "dear"}]}), 400, "'price'"),
        (ask({"rows": [*rows, rows[5] | {"price": [1]}]}), 400, "'price'"),
        (ask({"rows": [rows[5] | {"query": {"a": 1}}]}), 400, "'query'"),
        (ask({"rows": [rows[5] | {"query": "\ud800"}]}), 400, "'query'"),
        (ask({"rows": [rows[5] | {"dense_1": 10**400}]}), 200, None),
        (ask({"rows": [{"\ud83d": 1}]}), 400, "no column"),
        (ask({"rows": [*rows, rows[5] | {"query": "shoes \ud83d"}]}), 400, "'query'"),
        (ask({"rows": [rows[5] | {"dense_1": float("nan"), "price": float("inf")}]}), 200, None),
        (ask(b'{"rows": [{"price": ' + b"9" * 5_000 + b"}]}"), 400, "too many digits"),
        (ask(b'{"rows": [{"price": 1, "price": 2}]}'), 400, "'price' 2 times"),
        (ask(b'{"rows": [{"query": "caf\xe9"}]}'), 400, "not UTF-8"),
        (ask({"dataframe_split": {"columns": ["a", "a"], "data": [[1, 2]]}}), 400, "'a' 2 times"),
        (ask({"dataframe_split": {"columns": list(rows[5]), "data": rows}}), 400, "should be"),
        (ask({"rows": [rows[5] | {"tags": json.loads("[" * 600 + "]" * 600)}]}), 400, None),
        (ask({"rows": rows, "explain": "yes"}), 400, "true or false"),
        (ask({"rows": rows, "shared": []}), 400, "'shared'"),
        (ask({"rows": 3}), 400, "list of objects"),
        (ask(b"[" * 50_000), 400, "not JSON"),
        (ask(b"nonsense", **as_arrow), 400, "not a valid Arrow"),
        (ask(arrow_body(table, compression="zstd"), **as_arrow), 400, "compressed"),
        (ask(arrow_body(repeating), **as_arrow), 400, "too large"),
        (ask(b" " * 100_001), 413, "100,000 bytes"),
        (ask(b"a,b", **{"Content-Type": "text/csv"}), 415, "application/json"),
        (ask({"rows": rows}, Authorization="Bearer guess"), 401, "Bearer"),
    ]:
        assert status == expected, (cause, answer)
        assert cause is None or cause in answer["message"]
    assert ask(path="/health", Authorization="")[0] == 200
    assert ask(path="/metrics", Authorization="")[0] == 401
    assert b'embedforest_requests_total{status="413"} 1.0' in ask(path="/metrics")[1]


def test_the_server_follows_its_alias_without_failing_a_request(service, model, rows):
    ask, promote = service
    answers, stop = [], threading.Event()

    def keep_asking():
        while not stop.wait(0.005):
            answers.append(ask({"rows": rows[5:6]}))

    (asking := threading.Thread(target=keep_asking)).start()
    try:
        for version in (2, 1):
            promote(version)
            deadline = time.monotonic() + 60
            while ask(path="/health")[1]["version"] != str(version):
                assert time.monotonic() < deadline
                time.sleep(0.05)
            time.sleep(0.1)
        assert asking.is_alive()
    finally:
        stop.set()
        asking.join()
    assert {status for status, _ in answers} == {200}
    scores = {answer["predictions"][0] for _, answer in answers}
    assert scores == {each.predict_one(rows[5]) for each in (model, shifted(model, 1.0))}


def test_a_model_that_asks_for_a_new_column_waits_until_it_is_accepted(service, rows):
    ask, promote = service
    promote(3)
    eventually(lambda: "held_back" in ask(path="/health")[1])
    held = {"version": "3", "columns": ["cost"]}
    assert ask(path="/health") == (200, {"status": "ok", "version": "1", "held_back": held})
    assert b"embedforest_model_held_back 1.0" in ask(path="/metrics")[1]
    assert ask({"rows": rows})[0] == 200
    rollback("followed", 3, ["cost"])
    eventually(lambda: ask(path="/health")[1] == {"status": "ok", "version": "3"})
    assert "rollback followed --to 1 --accept price" in rollback("followed", 1)
    rollback("followed", 1, ["price"])
    eventually(lambda: ask(path="/health")[1] == {"status": "ok", "version": "1"})


def test_a_retrained_folder_is_held_back_only_if_it_would_break_callers(model, tmp_path):
    save_model(model, str(tmp_path))
    follower = Follower(str(tmp_path))
    flipped = dataclasses.replace(model, target=dataclasses.replace(model.target, classes=model.classes[::-1]))
    for newer, waiting in (
        (renamed(model, "price", "cost"), ["cost"]),
        (renamed(model, "price", "title"), ["title"]),  # it was a text
        (flipped, ["label"]),
        (renamed(model, "price", "Price"), []),
    ):
        save_model(newer, str(tmp_path))
        follower.refresh()
        assert list(follower.held_back.changes if follower.held_back else []) == waiting
        assert follower.current[0].columns == (model if waiting else newer).columns


def test_stalled_clients_time_out_and_dont_delay_a_stop(clicks):
    port, head = free_port(), b"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    mid_body = head + b"Content-Length: 100\r\n\r\n{"
    arguments = ["-m", "embedforest", "serve", clicks[0] / "out/model", f"--port={port}", "--timeout-seconds=1"]

    def sending(start):
        (client := socket.create_connection(("127.0.0.1", port), timeout=20)).sendall(start)
        return client

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(listening)
            sending(mid_body).close()
            with sending(b"") as silent, sending(head) as in_headers, sending(mid_body) as in_body:
                assert [each.recv(12) for each in (silent, in_headers, in_body)] == [b"", *[b"HTTP/1.1 408"] * 2]
            with sending(mid_body):
                time.sleep(0.2)
                process.terminate()
                assert "Traceback" not in process.communicate(timeout=14)[1]
            assert process.returncode == 0
        finally:
            process.kill()


def test_serving_beyond_loopback_needs_a_token(tmp_path):
    done = command("serve", tmp_path, "--host", "0.0.0.0")
    assert done.returncode == 1
    assert "EMBEDFOREST_TOKEN" in done.stderr
