"""Take each of Sift's lessons away from the random engine's defaults. See docs/benchmarks/accuracy.md."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import logit

import embedforest
from embedforest.datasets.parts import matrix_of, parts_of, weighted_labels_of
from embedforest.datasets.stage_outputs import Embedded, Featurised, FittedFeatures, Forests, Networks, Prepared
from embedforest.forests.engines import EMBEDDED
from embedforest.forests.random.calibration import calibrate
from embedforest.forests.random.engine import TREES, grow_trees
from embedforest.forests.trainer import BinnedPart, BinnedRows, ForestJob
from embedforest.runtime.stage import Output
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.selection.scoring import stack_bin_indices
from embedforest.selection.trained import Assembler, Source, Trained
from embedforest.spec import RandomForest
from embedforest.trees import Forest


class Variant(NamedTuple):
    settings: dict
    calibrated: bool = True
    beside_linear: bool = False
    stacked: bool = False


STOCK = {"missing_branch": False, "smoothing": False, "steepness": 0, "leaf_size": 1, "min_leaf": 1, "sample": 1}
VARIANTS = {
    "the defaults": Variant({}),
    "no third branch": Variant({"missing_branch": False}),
    "depth 20 in place of a leaf size": Variant({"max_depth": 20, "leaf_size": 1, "min_leaf": 1}),
    "depth 8 in place of a leaf size": Variant({"max_depth": 8, "leaf_size": 1, "min_leaf": 1}),
    "no smoothing": Variant({"smoothing": False}),
    "no logistic function": Variant({"steepness": 0}),
    "no logistic function, no calibration": Variant({"steepness": 0}, calibrated=False),
    "candidates from all rows": Variant({"sample": 1}),
    "none of the lessons": Variant(STOCK, calibrated=False),
    "with the linear score": Variant({}, beside_linear=True),
    "over embeddings": Variant({}, stacked=True),
}


OUTPUTS = {"prepare": Prepared, "features": FittedFeatures, "featurise": Featurised, "network": Networks}
OUTPUTS |= {"embed": Embedded, "random": Forests}


def stage_of(run: Path, name: str) -> Output:
    manifest = max(run.glob(f"work/{name}-*/manifest.json"), key=lambda path: path.stat().st_mtime)
    return OUTPUTS[name].read(str(manifest.parent))


def rows_of(run: Path, split: str, stacked: bool) -> BinnedRows:
    kinds = [split] if split != "train" else ["held_out"] if stacked else ["fit", "held_out"]
    stages = [stage_of(run, name) for name in ("prepare", "features", "featurise", "network", "embed")]
    table = pa.concat_tables(part.read() for part in parts_of(stages[2], *kinds))
    bin_indices, offset = matrix_of(table, "bin_indices", np.uint8), matrix_of(table, "linear", np.float32)
    if stacked:
        trained = Trained(*stages, {"random": stage_of(run, "random")})
        bin_indices = stack_bin_indices(
            Assembler(trained, servable=False).model({Source(EMBEDDED, "random"): 1}), table
        )
    return BinnedRows([BinnedPart(len(bin_indices), lambda: bin_indices)], weighted_labels_of(table), offset)


def losses(run: Path, variant: Variant, seed: int) -> Iterator[float]:
    """The loss on the validation rows, then on the test rows."""
    target = stage_of(run, "prepare").target
    train, *held_out = (rows_of(run, split, variant.stacked) for split in ("train", "valid", "test"))
    job = ForestJob("", "random", target, train, held_out[0], np.empty(train.parts[0].read().shape[1]), {}, 0, 0, seed)
    forests = [Forest(nodes) for _, nodes in grow_trees(job, RandomForest(**variant.settings), TREES, WorkerGroup())]
    scores = [np.hstack([forest.predict_binned(rows.parts[0].read()) for forest in forests]) for rows in held_out]
    means = [each.mean(axis=1, keepdims=True) for each in scores]
    offsets = [rows.offset * variant.beside_linear for rows in held_out]
    calibration = calibrate(target, means[0], offsets[0], held_out[0].labelled)
    for rows, mean, offset in zip(held_out, means, offsets, strict=True):
        raw = calibration.of(mean, offset) if variant.calibrated else logit(mean.clip(1e-4, 1 - 1e-4))
        yield target.loss(raw, rows.labelled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with a pipeline.yaml for each set")
    parser.add_argument("work", type=Path, help="a folder that keeps the runs")
    parser.add_argument("--sets", nargs="+", default=["basket_fraud", "amazon_access"])
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    for name in options.sets:
        embedforest.train(options.data / name / "pipeline.yaml", options.work / name, ["forest.engine=random"])
    print("| forest |", " | ".join(f"{name}, {split}" for name in options.sets for split in ("valid", "test")), "|")
    for title, variant in VARIANTS.items():
        seeded = [
            [x for name in options.sets for x in losses(options.work / name, variant, seed)]
            for seed in range(options.seeds)
        ]
        print(f"| {title} |", " | ".join(f"{value:.4f}" for value in np.mean(seeded, axis=0)), "|", flush=True)


if __name__ == "__main__":
    main()
