"""Counting with up to 100 million distinct IDs on the local cluster: memory, and whether the frequent IDs are kept.

python -m benchmarks.scale.ids FOLDER
"""

import sys

import numpy as np
import pyarrow as pa

from benchmarks.scale.common import S3, LocalCluster, write_parquet
from embedforest import storage
from embedforest.reporting.tables import print_table
from embedforest.spec import load_pipeline
from embedforest.stages.fit_features import fit_features
from embedforest.stages.prepare import prepare
from embedforest.training.checks import check_pipeline
from embedforest.training.pipeline import open_run

COLUMNS, FILE_ROWS = [f"id_{column}" for column in range(10)], 1_000_000
RECURRING = 20_000  # IDs of one more column, each of which is in about a dozen rows of a shard


def main():
    results = []
    with LocalCluster(sys.argv[1], (0, 1, 1)):
        for files in (1, 10):
            for number in range(files):
                rng, ids = np.random.default_rng(number), np.arange(FILE_ROWS) + number * FILE_ROWS
                columns = {name: ids * len(COLUMNS) + k for k, name in enumerate(COLUMNS)}
                columns |= {"recurring": rng.integers(RECURRING, size=FILE_ROWS), "y": rng.random(FILE_ROWS) < 0.1}
                if not storage.exists(url := f"{S3}/ids/{number}.parquet"):
                    write_parquet(url, pa.table(columns))
            data = {"train": f"{S3}/ids/[0-{files - 1}].parquet", "label": "y", "valid_share": 1e-3, "test_share": 1e-3}
            features = {"category": [*COLUMNS, "recurring"], "combinations": 0, "linear_score": False}
            pipeline, found, inputs = check_pipeline(load_pipeline({"data": data, "features": features}))
            with open_run(pipeline, f"{S3}/ids-{files}") as run:
                featuriser = fit_features(run, prepare(run, inputs, found)).featuriser()
            asked = pa.table({name: np.arange(RECURRING) for name in inputs.columns})
            entries = featuriser.parts(inputs.pack(asked)).entries[:, len(COLUMNS)]
            row = {"distinct IDs": f"{files * FILE_ROWS * len(COLUMNS):,}", "seconds": run.seconds["features"]}
            row |= {f"{role} GB": size / 1e9 for role, size in run.peak_bytes["features"].items()}
            results.append(row | {"recurring IDs kept": float((entries > 0).mean())})
    print_table(results)


if __name__ == "__main__":
    main()
