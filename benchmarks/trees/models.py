"""The forests and rows that `forest_speed.py` times. LightGBM trains each forest, once for a work folder."""

from pathlib import Path

import lightgbm as lgb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

COLUMNS = 512

# Trees, training rows and LightGBM settings, by node count. The paper's four shapes follow the first.
SHAPES = {
    "100x31": (100, 20_000, {"num_leaves": 31, "feature_fraction": 0.1}),
    "678x128": (678, 20_000, {"num_leaves": 128, "feature_fraction": 0.1}),
    "1108xdepth7": (1108, 20_000, {"num_leaves": 128, "max_depth": 7, "feature_fraction": 0.1}),
    "170x2048": (170, 30_000, {"num_leaves": 2048, "feature_fraction": 0.03}),
    "70x16384": (70, 100_000, {"num_leaves": 16_384, "feature_fraction": 0.02}),
}
DATA_SETS = ("higgs_7k", "mq2008")


def stacking_vectors(n_rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """ReLU outputs of a fixed random layer, and noisy labels that depend on its inputs."""
    layer = np.random.default_rng(0).standard_normal((64, COLUMNS), dtype=np.float32) / 8
    random = np.random.default_rng(seed)
    hidden = random.standard_normal((n_rows, 64), dtype=np.float32)
    logit = hidden[:, :32].sum(axis=1) / 5 + (hidden[:, 32:48] * hidden[:, 48:]).sum(axis=1) / 5
    return np.maximum(hidden @ layer, 0), random.logistic(size=n_rows) < logit


def numeric_columns(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The numeric features and the label of every row of a data set, as its pipeline file names them."""
    pipeline = yaml.safe_load((folder / "pipeline.yaml").read_text())
    table = pa.concat_tables(pq.read_table(path) for path in sorted(folder.glob("*.parquet")))
    columns = [table[name].to_numpy() for name in pipeline["features"]["numeric"]]
    return np.column_stack(columns).astype(np.float32), table[pipeline["data"]["label"]].to_numpy() > 0


def model_file(name: str, work: Path, data: Path | None) -> Path:
    """Train the named forest unless the work folder already holds it."""
    path = work / f"{name}.txt"
    if not path.exists():
        if name in SHAPES:
            trees, n_rows, settings = SHAPES[name]
            rows, labels = stacking_vectors(n_rows, seed=1)
            settings = settings | {"min_data_in_leaf": 1, "histogram_pool_size": 2048}
        else:
            trees, settings = 300, {"num_leaves": 63}
            rows, labels = numeric_columns(data / name)
        common = {"objective": "binary", "learning_rate": 0.02, "num_threads": 1, "force_col_wise": True, "verbose": -1}
        lgb.train(common | settings, lgb.Dataset(rows, labels), trees).save_model(path)
    return path


def scoring_rows(name: str, n_rows: int, data: Path | None) -> np.ndarray:
    """Distinct float32 rows. The real sets are too small, so each row is a random point between two of theirs."""
    if name in SHAPES:
        return stacking_vectors(n_rows, seed=2)[0]
    rows, _ = numeric_columns(data / name)
    random = np.random.default_rng(2)
    near, far = random.integers(len(rows), size=(2, n_rows))
    return rows[near] + (rows[far] - rows[near]) * random.random((n_rows, 1), dtype=np.float32) / 10
