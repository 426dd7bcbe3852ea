"""Forest workers: bytes for each added value, and LightGBM's GOSS and feature bundling on two Ray workers.

python -m benchmarks.scale.forest FOLDER [memory] [techniques]
"""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.scale.common import S3, LocalCluster, write_parquet
from embedforest import storage
from embedforest.forests.engines import TABULAR, fit_forest
from embedforest.forests.trainer import BinnedPart, BinnedRows, ForestJob
from embedforest.reporting.tables import print_table
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.spec import load_pipeline
from embedforest.stages.embed import embed
from embedforest.stages.featurise import featurise
from embedforest.stages.fit_features import fit_features
from embedforest.stages.forest import train_forest
from embedforest.stages.network import train_network
from embedforest.stages.prepare import prepare
from embedforest.tables.synthetic import SyntheticLog
from embedforest.tasks.binary import Binary
from embedforest.tasks.target import WeightedLabels
from embedforest.training.checks import check_pipeline
from embedforest.training.pipeline import open_run

COLUMNS, PART_ROWS = 512, 25_000
TECHNIQUES = {
    "neither": {"data_sample_strategy": "bagging", "enable_bundle": False},
    "GOSS": {"data_sample_strategy": "goss", "enable_bundle": False},
    "bundling": {"data_sample_strategy": "bagging", "enable_bundle": True},
}


def _codes(seed):
    """With missing values, which cost XGBoost most."""
    return np.random.default_rng(seed).integers(256, size=(PART_ROWS, COLUMNS), dtype=np.uint8)


def _peak(engine, rows):
    """This process's peak bytes after three rounds."""
    labels = (np.random.default_rng(0).random(rows) < 0.2).astype(np.float32)
    parts = [BinnedPart(PART_ROWS, partial(_codes, seed)) for seed in range(rows // PART_ROWS)]
    if engine == "stock":
        import lightgbm
        import pandas

        frame = pandas.concat(pandas.DataFrame(part.read().astype(np.float32)) for part in parts)
        lightgbm.train({"objective": "binary", "verbosity": -1, "num_threads": 1}, lightgbm.Dataset(frame, labels), 3)
    else:
        labelled = WeightedLabels(labels, np.ones(rows, np.float32), np.arange(rows, dtype=np.uint64))
        train = BinnedRows(parts, labelled, np.zeros((rows, 1), np.float32))
        valid = BinnedRows(parts[:1], labelled.take(slice(PART_ROWS)), train.offset[:PART_ROWS])
        name, external = engine.partition(",")[0], "external" in engine
        shape = {"num_leaves" if name == "lightgbm" else "max_leaves": 31}
        target, bin_counts = Binary(["0", "1"]), np.full(COLUMNS, 255)
        fit_forest(
            ForestJob("", name, target, train, valid, bin_counts, shape, 3, 3, 0, external=external), WorkerGroup()
        )
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1_024


def memory(sizes=(200_000, 800_000)):
    rows = []
    for engine, target in {"stock": "", "lightgbm": "1.5", "xgboost": "2", "xgboost, external memory": "2"}.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            small, large = pool.map(partial(_peak, engine), sizes)
        each = (large - small) / (sizes[1] - sizes[0]) / COLUMNS
        rows.append({"engine": engine, "GB": large / 1e9, "bytes for each added value": each, "target": target})
    print_table(rows, f"{sizes[0]:,} against {sizes[1]:,} rows of {COLUMNS} columns")


def _log_with_small_categories(rows, categories=24, values=10):
    table, rng = SyntheticLog(rows).shard(0, rows), np.random.default_rng(0)
    chance = table["click_probability"].to_numpy()
    logit = np.log(chance / (1 - chance))
    for column in range(categories):
        ids = rng.integers(values, size=rows)
        logit = logit + rng.normal(0, 0.15, values)[ids]
        table = table.append_column(f"kind_{column}", [ids.astype(np.int8)])
    return table.drop_columns("click").append_column("click", [(rng.logistic(size=rows) < logit).astype(np.int8)])


def techniques(folder, rows):
    """The tabular trees, which read every training row, each stopped early on the same validation rows."""
    with LocalCluster(folder, (0, 1, 1)):
        table, url, results = _log_with_small_categories(rows), f"{S3}/kinds-{rows}.parquet", []
        if not storage.exists(url):
            write_parquet(url, table)
        settings = SyntheticLog(rows).pipeline(url)
        settings["features"]["category"] += [name for name in table.column_names if name.startswith("kind_")]
        given = ["forest.workers=2", "network.epochs=1", "network.width=8", "features.combinations=0"]
        pipeline, files, inputs = check_pipeline(load_pipeline(settings, given))
        with open_run(pipeline, f"{S3}/techniques-{rows}") as run:
            prepared = prepare(run, inputs, files)
            features = fit_features(run, prepared)
            featurised = featurise(run, prepared, features)
            embedded = embed(run, features, featurised, train_network(run, prepared, features, featurised))
            for name, params in TECHNIQUES.items():
                run.pipeline = load_pipeline(settings, [*given, f"forest.lightgbm={params}"])
                grown = train_forest(run, "lightgbm", prepared, features, featurised, embedded).sets[TABULAR]
                curve, seconds = grown.curve, grown.seconds
                results.append({"": name, "seconds": seconds, "rounds": len(curve) - 1, "validation loss": min(curve)})
        print_table(results, f"{rows:,} rows with 24 more categories of 10 values, which are 240 one-hot columns")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=["memory", "techniques"])
    parser.add_argument("--rows", type=int, default=500_000)
    given = parser.parse_args()
    if "memory" in given.parts:
        memory()
    if "techniques" in given.parts:
        techniques(given.folder, given.rows)


if __name__ == "__main__":
    main()
