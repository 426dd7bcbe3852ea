"""Raw rows to probabilities, side by side on one core: against the stock stack, the network, CatBoost and MLflow.

    python -m benchmarks.serving.speed WORK --data DATA

WORK caches the trained models. DATA holds home_depot/pipeline.yaml.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import yaml
from threadpoolctl import threadpool_limits

import embedforest
from benchmarks.accuracy.peers import TimeLimit, catboost_frame, fit_catboost, read_splits
from benchmarks.serving import peers as serving_peers
from embedforest.commands.generate import generate
from embedforest.datasets.stage_outputs import BASELINE, Networks
from embedforest.model.baseline import Baseline
from embedforest.model.latency import each_call_us, measure_latency
from embedforest.reporting.tables import print_table
from embedforest.tables.synthetic import SyntheticLog

ROUNDS, SINGLE_ROWS, BATCH_ROWS = 5, 200, 4_096
# Section 6 of the paper: four embeddings of 128, no added features, 678 trees of 128 leaves. Short steps on few rows
# keep the validation loss falling, so that the forest reaches that size.
PAPER = [
    "features={text: [query, keyword, title], counting: false, overlap: false, linear_score: false}",
    f"features.numeric={SyntheticLog(1, 300).dense_names}",
    "network={width: 128, numbers: embedded, head: false, dot_products: false, embedding_rate: 0.01, epochs: 1}",
    "forest={rows: all, rounds: 678, patience: 678}",
    "forest.lightgbm={num_leaves: 128, learning_rate: 0.002, feature_fraction: 0.05, lambda_l2: 0}",
]


def trained(pipeline, out, overrides=()):
    if not (out / "report.json").exists():
        embedforest.train(pipeline, out, overrides)
    return embedforest.load(out / "model")


def train_paper_model(work):
    if not (work / "log/pipeline.yaml").exists():
        generate(SyntheticLog(60_000, 300), str(work / "log"))
    return trained(work / "log/pipeline.yaml", work / "paper", PAPER)


def train_catboost(work, folder):
    import catboost

    pipeline, saved = yaml.safe_load((folder / "pipeline.yaml").read_text()), work / "catboost.cbm"
    if not saved.exists():
        fit_catboost(pipeline, *read_splits(folder, pipeline), 0, -1, TimeLimit()).save_model(saved)
    return catboost.CatBoostClassifier().load_model(saved), pipeline["features"]


def race(title, runners):
    """Each runner is (one-row function, its rows, batch function, its batch); the first is ours. Rounds alternate."""
    single, batch = ({name: [] for name in runners} for _ in range(2))
    for turn in range(ROUNDS):
        for name, (one, rows, many, table) in runners.items():
            single[name] += list(each_call_us(one, rows[turn * SINGLE_ROWS : (turn + 1) * SINGLE_ROWS]))
            batch[name] += list(each_call_us(many, [table]) / len(table))
    ours = next(iter(runners))
    rows = [
        {
            title: name,
            "µs, one row p50": np.median(single[name]),
            "µs, p99": np.quantile(single[name], 0.99),
            "relative": np.median(single[name]) / np.median(single[ours]),
            "µs, batch": np.median(batch[name]),
            "relative, batch": np.median(batch[name]) / np.median(batch[ours]),
        }
        for name in runners
    ]
    print_table(rows)


def runner(scorer, table):
    table = table.select(scorer.columns).slice(0, BATCH_ROWS)
    return scorer.predict_one, table.to_pylist(), scorer.predict, table


def network_runners(model, out, table):
    (manifest,) = out.glob("work/network-*/manifest.json")
    layers = Networks.read(str(manifest.parent)).layers(BASELINE)
    scorers = serving_peers.network_runtimes(Baseline(model.target, model.featuriser, *layers))
    expected = scorers["NumPy"].predict(table[:100])
    for scorer in scorers.values():
        np.testing.assert_allclose(scorer.predict(table[:100]), expected, atol=1e-4)
    return {f"Deep Crossing, {name}": runner(scorer, table) for name, scorer in scorers.items()}


def against_the_stock_stack(work):
    model, table = train_paper_model(work), pq.read_table(work / "log/log").slice(0, BATCH_ROWS)
    stock, frame = serving_peers.StockStack(model), table.select(model.columns).to_pandas()
    runners = {"embedforest": runner(model, table)} | network_runners(model, work / "paper", table)
    runners["scikit-learn, torch, LightGBM"] = (stock.predict_one, runners["embedforest"][1], stock.predict, frame)
    leaves = (model.forest.nodes.left < 0).sum() / model.forest.n_trees
    race(f"paper's shape, {model.forest.n_trees} trees of {leaves:.0f} leaves", runners)
    print_table([measure_latency(model, table)])


def against_catboost(work, folder):
    model, table = trained(folder / "pipeline.yaml", work / "home_depot"), pq.read_table(folder / "test.parquet")
    peer, features = train_catboost(work, folder)
    frame = catboost_frame(table.slice(0, BATCH_ROWS).to_pandas(), features)

    def catboost(rows):
        return peer.predict(rows, prediction_type="Probability", thread_count=1)

    runners = {"embedforest": runner(model, table)} | network_runners(model, work / "home_depot", table)
    runners["CatBoost"] = (catboost, frame.to_numpy().tolist(), catboost, frame)
    race(f"home_depot, {model.forest.n_trees} trees", runners)
    print_table([measure_latency(model, table)])


def threads_and_loading(work, folder):
    model, table = embedforest.load(work / "home_depot/model"), pq.read_table(folder / "train.parquet")
    times = [[each_call_us(lambda t, n=n: model.predict(t, threads=n), [table])[0] for n in (1, 2)] for _ in range(9)]
    print(f"Two threads: {np.divide(*np.median(times, axis=0)):.2f}x one, on {table.num_rows:,} rows")
    row = table.select(model.columns).slice(0, 1).to_pylist()[0]
    script = f"import embedforest; embedforest.load({str(work / 'home_depot/model')!r}).predict_one({row!r})"
    seconds = each_call_us(lambda _: subprocess.run([sys.executable, "-c", script], check=True), range(5)) / 1e6
    print(f"A new process imports, loads and scores a row in {np.median(seconds):.2f} s")


def against_mlflow(work, folder):
    """One-row requests from `wrk`, which shares the machine with the server."""
    uri = json.loads((work / "home_depot/report.json").read_text())["mlflow"]["model_uri"]
    model = embedforest.load(work / "home_depot/model")
    rows = pq.read_table(folder / "test.parquet", columns=model.columns).slice(0, 1_000).to_pylist()
    bodies = ",".join(f"[==[{json.dumps({'dataframe_records': [row]})}]==]" for row in rows)
    (work / "post.lua").write_text(
        f'bodies = {{{bodies}}}; wrk.method = "POST"; wrk.headers["Content-Type"] = "application/json"\n'
        "request = function() return wrk.format(nil, nil, nil, bodies[math.random(#bodies)]) end"
    )
    commands = {
        "embedforest serve": ["embedforest", "serve", uri, "--port"],
        "mlflow models serve": ["mlflow", "models", "serve", "-m", uri, "--env-manager", "local", "--port"],
    }
    rates = {}
    for name, command in commands.items():
        with serving_peers.running(command) as url:
            body, json_type = json.dumps({"dataframe_records": rows[:1]}).encode(), {"Content-Type": "application/json"}
            urllib.request.urlopen(urllib.request.Request(f"{url}/invocations", body, json_type)).close()  # compiles
            for seconds in (2, 6):  # the first run warms the server up
                load = ["wrk", "-t1", "-c8", f"-d{seconds}s", "-s", work / "post.lua", f"{url}/invocations"]
                output = subprocess.check_output(load, text=True)
        assert "Non-2xx" not in output, output
        rates[name] = float(output.partition("Requests/sec:")[2].split()[0])
    ours = rates["embedforest serve"]
    print_table(
        [{"server": name, "requests a second": round(rate), "relative": ours / rate} for name, rate in rates.items()]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parts = {"catboost": against_catboost, "threads": threads_and_loading, "http": against_mlflow}
    parser.add_argument("--only", nargs="+", choices=["paper", *parts], default=["paper", *parts])
    options = parser.parse_args()
    work, folder = options.work.resolve(), options.data.resolve() / "home_depot"
    if "http" in options.only and not shutil.which("wrk"):
        parser.error("the HTTP part needs wrk")
    work.mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    trained(folder / "pipeline.yaml", work / "home_depot")
    if "paper" in options.only:
        train_paper_model(work)
    with threadpool_limits(1):
        for part in options.only:
            against_the_stock_stack(work) if part == "paper" else parts[part](work, folder)


if __name__ == "__main__":
    main()
