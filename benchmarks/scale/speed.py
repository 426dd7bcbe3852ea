"""Training against the stock recipe in `scale_stock.py`, at the paper's shape, in one run.

python -m benchmarks.scale.speed FOLDER [kernels] [pipeline]
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.scale import stock as stock
from benchmarks.scale.common import (
    PAPER_SHAPE,
    S3,
    LocalCluster,
    embedforest,
    generated,
    sets,
    stage_folders,
    stored_bytes,
)
from embedforest import storage
from embedforest.datasets.featurised import example_readers
from embedforest.datasets.parts import parts_of
from embedforest.features.rows import Inputs
from embedforest.features.text import tokenise
from embedforest.forests.boosting import default_shape
from embedforest.network.batches import Batcher
from embedforest.network.deep_crossing import DeepCrossing
from embedforest.network.layout import plan_embedding
from embedforest.network.optimiser import Stepper
from embedforest.reporting.tables import print_table
from embedforest.spec import load_pipeline
from embedforest.stages.featurise import featurise
from embedforest.stages.fit_features import fit_features
from embedforest.stages.prepare import prepare
from embedforest.tables.synthetic import SyntheticLog
from embedforest.tasks.binary import Binary
from embedforest.training.checks import check_pipeline
from embedforest.training.pipeline import open_run

DENSE, BATCH, EPOCHS, ROUNDS, WORKERS = 300, 1_024, 2, 100, 2
SETTINGS = [*PAPER_SHAPE, "features.category=[]", "features.timestamp=[]", "data.time=null"]


def side_by_side(name, target, theirs, ours, rows, repeats=7):
    """The median µs a row of each, taking turns after a warm-up."""
    times = []
    for _ in range(repeats + 1):
        for function in (theirs, ours):
            started = time.perf_counter()
            function()
            times.append((time.perf_counter() - started) / rows * 1e6)
    slow, fast = np.median(np.reshape(times, (-1, 2))[1:], axis=0).tolist()
    return {"": f"{name}, µs a row", "stock": slow, "ours": fast, "ratio": slow / fast, "target": target}


def kernels(folder, device):
    """On one thread. Our step includes making its batch, and the stock one doesn't."""
    torch.set_num_threads(1)
    rows = 20 * BATCH
    table, inputs = SyntheticLog(rows, DENSE).shard(0, rows), Inputs(list(stock.TEXTS), [], [], [], [])

    def our_grams():
        packed = inputs.pack(table)
        tokenise(packed.data, packed.spans, 3, 3, stock.GRAMS, True)

    def their_grams():
        return [stock.HASHER.transform(table[name].to_pylist()) for name in stock.TEXTS]

    yield side_by_side("featurising text", "20x", their_grams, our_grams, rows)

    pipeline, files, inputs = check_pipeline(
        load_pipeline(generated(str(folder / "log"), rows * 5 // 4, DENSE), SETTINGS)
    )
    with open_run(pipeline, str(folder / "kernels")) as run:
        prepared = prepare(run, inputs, files)
        features = fit_features(run, prepared)
        featuriser = features.schema()
        examples = example_readers(featuriser, parts_of(featurise(run, prepared, features), "fit"))[0]()
    layout = plan_embedding(pipeline.network, featuriser.layout, [], examples.encoded.bin_indices)
    stepper = Stepper(
        DeepCrossing(pipeline.network, layout, featuriser).to(device), pipeline.network, Binary(["0", "1"]), 1, 1.0
    )
    model = stock.DeepCrossing(DENSE).to(device)
    adam, hashed = torch.optim.Adam(model.parameters(), fused=True), stock.featurise(table)
    batches = [stock.tensors(hashed.slice(at, BATCH)) for at in range(0, rows, BATCH)]
    ready = list(Batcher(layout, False).once(examples, BATCH))

    def their_steps():
        for batch in batches:
            stock.step(model, adam, *torch.utils._pytree.tree_map(lambda tensor: tensor.to(device), batch))
        model.scoring.bias.item()  # waits for a GPU

    def our_steps(source=None):
        list(stepper.steps(source or Batcher(layout, False).once(examples, BATCH, np.random.default_rng(0))))
        stepper.model.gate.item()

    yield side_by_side(f"a training step on {device}", "2x", their_steps, our_steps, rows)
    waiting = side_by_side("", "", our_steps, lambda: our_steps(ready), rows)
    yield {"": "the share of our step spent making batches", "ours": 1 - 1 / waiting["ratio"], "target": "0.1 on a GPU"}


def pipeline(folder, rows):
    """The same rows, shape, epochs, batch, rounds and tree settings."""
    import ray

    shape = default_shape(rows, 512, True)
    params = {"num_leaves": 128, "learning_rate": shape.learning_rate, "feature_fraction": shape.column_share}
    params |= {"lambda_l2": shape.l2, "force_col_wise": True}
    sizes, out = {"train": rows * 8 // 10, "valid": rows // 10, "test": rows // 10}, f"{S3}/{time.time_ns()}"
    with LocalCluster(folder / "cluster", (1, 1, 1)):  # with a CPU for each worker alone, Ray Data would never run
        files = {split: generated(f"{S3}/{split}-{n}", n, DENSE, seed) for seed, (split, n) in enumerate(sizes.items())}
        sources = {split: url.replace("pipeline.yaml", "log") for split, url in files.items()}
        settings = [*SETTINGS, *(f"data.{split}={url}" for split, url in sources.items()), f"forest.rounds={ROUNDS}"]
        settings += [f"network.epochs={EPOCHS}", f"network.batch_size={BATCH}"]
        started = time.monotonic()
        with ray.init(log_to_driver=False):
            ray.data.DataContext.get_current().enable_progress_bars = False
            urls = {split: storage.locate(url)[0].glob(f"{url}/*.parquet") for split, url in sources.items()}
            loss, stages = stock.train(urls, f"{out}/stock", WORKERS, DENSE, EPOCHS, BATCH, ROUNDS, params)
        seconds = time.monotonic() - started
        ours, alone = {}, {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        for name, workers, env in (("one process", 1, alone), ("cluster", WORKERS, None)):
            started, run = time.monotonic(), f"{out}/{workers}"
            gangs = [f"network.workers={workers}", f"forest.workers={workers}"]
            embedforest("train", files["train"], "--out", run, *sets(settings + gangs), env=env)
            ours[name] = time.monotonic() - started, storage.read_json(f"{run}/report.json")
        for name, (taken, report) in ours.items():
            yield {"": f"seconds, {name}", "stock": seconds, "ours": taken, "ratio": seconds / taken, "target": "3x"}
            yield {"": f"test log loss, {name}", "stock": loss, "ours": report["models"]["two_step_lightgbm"]["loss"]}
            print(name, {stage: round(each) for stage, each in report["seconds"].items()})
        print("stock", {stage: round(each) for stage, each in stages.items()})
        for name, theirs, own in (
            ("MB of stacking vectors", f"{out}/stock/embedded", stage_folders(run)["embed"]),
            ("MB in all", f"{out}/stock", run),
        ):
            theirs, own = stored_bytes(theirs) / 1e6, stored_bytes(own) / 1e6
            yield {"": name, "stock": theirs, "ours": own, "ratio": theirs / own, "target": "4x"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("parts", nargs="*", default=["kernels", "pipeline"])
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--device", default="cpu", help="cuda times the training step on a GPU")
    given = parser.parse_args()
    rows = list(kernels(given.folder, given.device)) if "kernels" in given.parts else []
    print_table(rows + (list(pipeline(given.folder, given.rows)) if "pipeline" in given.parts else []))


if __name__ == "__main__":
    main()
