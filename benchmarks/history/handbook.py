"""`features.history` on simulated card fraud: accuracy, the time that it adds, and what a stopped feed costs.

    python -m benchmarks.history.handbook WORK --data DATA

WORK caches the trained models. DATA holds handbook/pipeline.yaml. The part about shared states needs redis-server.
"""

import argparse
import http.client
import json
import subprocess
import tempfile
import time
import warnings
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.metrics import average_precision_score, log_loss
from tests.conftest import free_port, server

import embedforest
from embedforest.commands.predict import predict_files
from embedforest.history.live import History
from embedforest.history.state import State
from embedforest.model.latency import each_call_us
from embedforest.model.saved import save_model
from embedforest.reporting.tables import print_table
from embedforest.tracking.registry import quiet_mlflow

HISTORY = "features.history={keys: [customer_id, terminal_id], values: [amount]}"
ROUNDS, SINGLE_ROWS, BATCH_ROWS, CANDIDATES, DAY = 9, 1_000, 4_096, 100, 86_400


def trained(pipeline, out, overrides=()):
    """The report, with the processor seconds that the training took."""
    if not (out / "timed.json").exists():
        started = time.process_time()
        report = embedforest.train(pipeline, out, overrides)
        (out / "timed.json").write_text(json.dumps(report | {"processor": time.process_time() - started}))
    return json.loads((out / "timed.json").read_text())


def accuracy(reports):
    rows = []
    for name, report in reports.items():
        served = report["models"][report["served"]]
        figures = {"log loss": served["loss"], "average precision": served["average_precision"]}
        rows.append({"features": name, **figures, "trees": served["trees"], "processor s": report["processor"]})
    print_table(rows)


def knowing(model, events, **limits):
    """The model with a history of just these events."""
    like = model.live_history
    limits = replace(like.limits, **limits)
    model = replace(model, history=History(like.inputs, like.target, limits, State(like.rule, limits).to_arrays()))
    model.observe(events)
    return model


def us_a_row(function, arguments, rows):
    """For each call. A batch is timed in processor time, since it may be interrupted."""
    if rows == 1:
        return each_call_us(function, arguments)
    times = []
    for argument in arguments:
        started = time.process_time()
        function(argument)
        times.append((time.process_time() - started) * 1e6 / rows)
    return times


def side_by_side(calls):
    """Each call is a function, its arguments and their rows. Rounds alternate, and each has other arguments."""
    times = {name: [] for name in calls}
    for turn in range(ROUNDS):
        for name, (function, arguments, rows) in calls.items():
            times[name] += list(us_a_row(function, arguments[turn::ROUNDS], rows))
    return {name: float(np.median(each)) for name, each in times.items()}


def slices(table, size, count):
    return [table[at : at + size] for at in range(0, len(table) - size + 1, size)][:count]


def scoring(model, plain, test):
    """The lookup is timed as the difference between packing rows with and without it."""
    inputs, history, time_column = model.featuriser.inputs, model.live_history, model.live_history.rule.time
    rows, batches = test[: ROUNDS * SINGLE_ROWS].to_pylist(), slices(test, BATCH_ROWS, ROUNDS) * 2
    auctions = [
        (each.drop_columns(["customer_id", time_column]), each.select(["customer_id", time_column])[:1].to_pylist()[0])
        for each in slices(test, CANDIDATES, 20 * ROUNDS)
    ]
    frames = [each.to_pandas() for each in batches]
    ways = {
        "predict_one": (lambda m: m.predict_one, rows, 1),
        "predict": (lambda m: m.predict, batches, BATCH_ROWS),
        "predict, pandas": (lambda m: m.predict, frames, BATCH_ROWS),
        "100 candidates": (lambda m: lambda each: m.predict(each[0], shared=each[1]), auctions, CANDIDATES),
        "explain": (lambda m: m.explain, slices(test, 64, ROUNDS), 64),
    }
    scorers = {"with history": model, "without": plain}
    results = [
        {"µs a row": way} | side_by_side({name: (bind(each), *rest) for name, each in scorers.items()})
        for way, (bind, *rest) in ways.items()
    ]
    print_table(results)
    packing = side_by_side(
        {
            "one": (inputs.pack_one, rows, 1),
            "one, described": (lambda row: history.describe_one(inputs.pack_one(row), row[time_column]), rows, 1),
            "batch": (inputs.pack, batches, BATCH_ROWS),
            "batch, described": (model.pack, batches, BATCH_ROWS),
        }
    )
    print_table([{f"lookup, {way}, µs a row": packing[f"{way}, described"] - packing[way] for way in ("one", "batch")}])


def busy_key(model):
    """One terminal has all of a million events, and its labels come late."""
    n_events, end = 1_000_000, float(model.live_history.status()["newest_event"])
    times, ids = np.linspace(end - 14 * DAY, end, n_events), np.arange(n_events)
    events = pa.table(
        {
            "paid_at": (times * 1e6).astype("M8[us]"),
            "customer_id": ids % 5_000,
            "terminal_id": ids * 0,
            "amount": ids % 90 + 1.0,
            "label": ids % 100 == 0,
        }
    )
    model = knowing(model, events, max_events=4 * n_events)
    rows = events[-SINGLE_ROWS:].to_pylist()
    inputs, history = model.featuriser.inputs, model.live_history
    packed = [(inputs.pack_one(row), row["paid_at"]) for row in rows]
    times = each_call_us(lambda each: history.describe_one(*each), packed)
    print(f"A key with a million events: {np.median(times):.2f} µs")


@contextmanager
def redis_server(folder):
    port = free_port()
    settings = ["--bind", "127.0.0.1", "--port", str(port), "--dir", folder, "--appendonly", "yes"]
    with subprocess.Popen(["redis-server", *settings, "--appendfsync", "always"], stdout=subprocess.DEVNULL) as process:
        try:
            time.sleep(1)
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            process.terminate()


def observing(folder, test, states):
    """Every event is new, and is scored before it is observed."""
    results = []
    for name, state in states.items():
        model, scored, observed = embedforest.load(folder, state=state), [], []
        model.predict_one(test[:1].to_pylist()[0])
        for event in slices(test, 1, SINGLE_ROWS):
            row, started = event.to_pylist()[0], time.perf_counter()
            model.predict_one(row)
            scored.append(time.perf_counter() - started)
            model.observe(event)
            observed.append(time.perf_counter() - started - scored[-1])
        batches = us_a_row(model.observe, slices(test[SINGLE_ROWS:], BATCH_ROWS, ROUNDS), BATCH_ROWS)
        figures = {"predict_one": np.median(scored) * 1e6, "observe one": np.median(observed) * 1e6}
        results.append({"state": name, **figures, "observe, a row of a batch": np.median(batches)})
    print_table(results, "µs")


def over_http(folder, test, states):
    rows, results = [row | {"paid_at": row["paid_at"].isoformat()} for row in test[:SINGLE_ROWS].to_pylist()], []
    bodies = [json.dumps({"rows": [row]}) for row in rows]
    for name, (location, state) in (
        {"no history": (folder / "plain/model", "")} | {n: (folder / "deployed", s) for n, s in states.items()}
    ).items():
        port = free_port()
        with server(
            ["-m", "embedforest", "serve", location, "--port", port],
            f"http://127.0.0.1:{port}/health",
            {"EMBEDFOREST_STATE": state},
        ):
            connection = http.client.HTTPConnection("127.0.0.1", port)

            def post(path, body, connection=connection):
                connection.request("POST", path, body.encode(), {"Content-Type": "application/json"})
                answer = connection.getresponse()
                answer.read()
                assert answer.status == 200

            paths = ["/events", "/predict"] if state else ["/predict"]
            results.append(
                {"state": name}
                | {path: np.median(each_call_us(lambda body, path=path: post(path, body), bodies)) for path in paths}
            )
    print_table(results[::-1], "µs for a request of one row, as the client sees it")


def other_interfaces(work, data, reports, test):
    results = []
    for name, report in reports.items():
        pyfunc = quiet_mlflow().pyfunc.load_model(report["mlflow"]["model_uri"])
        frames = [each.drop_columns("label").to_pandas() for each in slices(test, BATCH_ROWS, ROUNDS)]
        results.append({"features": name, "pyfunc, µs a row": np.median(us_a_row(pyfunc.predict, frames, BATCH_ROWS))})
    print_table(results)
    runs = {
        "no history": ("plain/model", None),
        "the shipped state": ("history/model", None),
        "--history of the whole log": ("deployed", str(data / "*.parquet")),
    }
    results = []
    for name, (folder, log) in list(runs.items()) * 2:  # the first round loads the kernels
        with tempfile.TemporaryDirectory() as scratch:
            started = time.process_time()
            predict_files(str(work / folder), str(data / "test.parquet"), f"{scratch}/out.parquet", history=log)
            seconds, scores = time.process_time() - started, pq.read_table(f"{scratch}/out.parquet")["prediction"]
        results.append(
            {
                "predict": name,
                "processor s": seconds,
                "average precision": average_precision_score(test["label"], scores),
            }
        )
    print_table(results[len(runs) :])


def stopped_feed(model, log, test):
    """The feed stops some days before the test week. Unnoticed, the counts would fade and the idle times grow."""
    results, times = [], log["paid_at"].cast(pa.int64()).to_numpy() / 1_000
    start = test["paid_at"].cast(pa.int64())[0].as_py() / 1_000
    for days in (0, 7, 30):
        for name, limits in {"as served": {}, "if it went unnoticed": {"max_silence": 1e9}}.items():
            with warnings.catch_warnings(action="ignore", category=embedforest.StaleHistoryWarning):
                scores = knowing(model, log.filter(times < start - days * DAY), **limits).predict(test)
            figures = {"log loss": log_loss(test["label"], scores), "mean prediction": scores.mean()}
            results.append(
                {"days": days, "scores": name, "average precision": average_precision_score(test["label"], scores)}
                | figures
            )
    print_table(results, f"The label rate is {np.mean(test['label']):.4f}.")


def memory(folder):
    """Ten million events, of which each has a new customer, at 50,000 a day."""
    model, rng, process = embedforest.load(folder), np.random.default_rng(0), psutil.Process()
    start, size, results, before = model.live_history.status()["newest_event"], 50_000, [], process.memory_info().rss
    for day in range(200):
        ids = day * size + np.arange(size)
        times = ((start + ids * DAY / size) * 1e6).astype("M8[us]")
        model.observe(
            {
                "paid_at": times,
                "customer_id": ids + 10_000,
                "terminal_id": rng.integers(10_000, size=size),
                "amount": rng.random(size),
            }
        )
        results.append({"GB more": (process.memory_info().rss - before) / 1e9} | model.live_history.status())
    print_table(
        [
            {"observed": (end + 40) * size}
            | {key: max(each[key] for each in results[end : end + 40]) for key in ("GB more", "events", "keys")}
            for end in range(0, 200, 40)
        ],
        "The most in each stretch.",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    work, data = arguments.work.resolve(), arguments.data.resolve() / "handbook"
    reports = {
        "plain": trained(data / "pipeline.yaml", work / "plain"),
        "history": trained(data / "pipeline.yaml", work / "history", [HISTORY]),
    }
    accuracy(reports)
    train, valid, test = (pq.read_table(data / f"{split}.parquet") for split in ("train", "valid", "test"))
    model, log = embedforest.load(work / "history/model"), pa.concat_tables([train, valid])
    save_model(knowing(model, log), str(work / "deployed"))  # as it would stand before the test week
    scoring(model, embedforest.load(work / "plain/model"), test)
    busy_key(model)
    for measure, folder in ((observing, work / "deployed"), (over_http, work)):
        with tempfile.TemporaryDirectory(dir=work) as scratch, redis_server(scratch) as url:
            states = {"process": None} if measure is observing else {}
            measure(folder, test, states | {"folder": scratch, "Redis": url})
    other_interfaces(work, data, reports, test)
    stopped_feed(model, log, test)
    memory(work / "deployed")


if __name__ == "__main__":
    main()
