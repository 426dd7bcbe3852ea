"""Writes the models, scores and run folder that `test_released.py` opens, from generated rows.

Run it with a release's package on the path, and name the archive after that release:

    PYTHONPATH=RELEASE/def python tests/released/make.py tests/released/0.1.0.tar.xz

The archive holds `rows.parquet`; `models/NAME/`, with its predictions and explained scores for those rows in
`models/NAME.npz`; and `run/`, a whole run folder, with its `pipeline.yaml` and `log.parquet` beside it.
"""

import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import embedforest

WORDS = np.array(["red", "blue", "shoes", "hat", "cheap", "sofa", "größe", "靴"])
EVERY_KIND = {
    "text": ["query", "title"],
    "category": ["shop", "country", "mobile", "version", "ratio", "day", "slot", "tags"],
    "numeric": ["price", "age"],
    "timestamp": ["time"],
}
FEW_KINDS = {"text": ["query"], "category": ["shop", "country"], "numeric": ["price", "age"]}
SMALL = {
    "network": {"width": 8, "residual_units": [8], "epochs": 4},
    "forest": {"rounds": 12, "random": {"trees": 4}},
}
EVERY_ENGINE = ["forest.engine=[lightgbm, xgboost, random]", "data.segment=country", "refine.enabled=true"]
PAPER = ["forest.rows=all", "refine.enabled=true"]
# Each model's task, label, features and settings. Those of one label share a folder, so their stages are reused.
MODELS = {
    **{
        served: ("binary", "click", EVERY_KIND, [*EVERY_ENGINE, "refine.engine=lightgbm", f"serving.model={served}"])
        for served in (
            *("two_step_lightgbm", "two_step_xgboost", "two_step_random", "linear", "forest_without_embeddings"),
            *("leaf_linear", "blend", "segment_mix", "three_step_lightgbm", "three_step_lightgbm_hardened"),
        )
    },
    "paper_two_step": ("binary", "click", EVERY_KIND, [*PAPER, "serving.model=two_step_lightgbm"]),
    "paper_three_step": ("binary", "click", EVERY_KIND, [*PAPER, "serving.model=three_step_lightgbm"]),
    "two_step_without_embeddings": (
        *("binary", "click", FEW_KINDS),
        ["forest.engine=random", "forest.random.embeddings=false", "serving.model=two_step_random"],
    ),
    "regression": ("regression", "revenue", FEW_KINDS, ["forest.engine=xgboost", "data.time=time"]),
    "multiclass": ("multiclass", "action", FEW_KINDS, ["forest.rows=all"]),
    "ranking": ("ranking", "grade", FEW_KINDS, ["data.group=request"]),
}


def log(rows: int, seed: int) -> pa.Table:
    """Every column moves the labels, so a model that read one differently would score differently."""
    rng = np.random.default_rng(seed)
    shop, country, version, ratio, day, slot = (rng.integers(levels, size=rows) for levels in (30, 3, 4, 4, 5, 4))
    query, title, tags = (
        rng.integers(8, size=(rows, 2)),
        rng.integers(8, size=(rows, 3)),
        rng.integers(6, size=(rows, 3)),
    )
    mobile, price, age = rng.random(rows) < 0.5, rng.lognormal(size=rows).round(2), rng.integers(18, 80, size=rows)
    seconds = np.sort(rng.integers(14 * 86_400, size=rows))
    score = (
        np.sin(shop) + np.cos(2 * version) + np.sin(2 * ratio) + np.cos(3 * day) + np.sin(4 * slot) + mobile - 0.5
    ) * 0.6
    score += (query[:, :1] == title).any(axis=1) + np.sin(query[:, 1]) - (tags[:, 0] == 0) + np.sin(seconds / 13_751)
    score += np.where(country == 0, 2, -2) * np.log(price + 0.01) * np.where(age > 45, 1, 0.3)
    noisy, start = score + rng.logistic(size=rows), np.datetime64("2024-03-01T00:00:00", "us")
    return pa.table(
        {
            "query": [" ".join(words) for words in WORDS[query]],
            "title": pa.array([" ".join(words) for words in WORDS[title]], mask=rng.random(rows) < 0.05),
            "shop": pa.array(shop + 1_000, mask=rng.random(rows) < 0.05),
            "country": np.array(["de", "fr", "jp"])[country],
            "mobile": mobile,
            "version": np.array([1.0, 1.1, 2.5, 1e-7])[version],
            "ratio": np.array([0.1, 0.25, 1.3, 2.0], np.float32)[ratio],
            "day": np.datetime64("2024-03-01") + day,
            "slot": start + slot * np.timedelta64(6, "h"),
            "tags": [[f"t{tag}" for tag in row[: 1 + at % 3]] for at, row in enumerate(tags)],
            "price": pa.array(price, mask=rng.random(rows) < 0.1),
            "age": age,
            "time": start + seconds * np.timedelta64(1, "s"),
            "request": np.arange(rows) // 5,
            "click": (noisy > 0.5).astype(np.int64),
            "revenue": np.exp(noisy / 4).round(2),
            "action": np.array(["skip", "view", "buy"])[np.digitize(noisy, [-1, 1.5])],
            "grade": np.digitize(noisy, [-1, 1, 3]),
        }
    )


def pipeline(task: str, label: str, features: dict[str, list[str]], source: str) -> dict[str, object]:
    return {"task": task, "data": {"train": source, "label": label}, "features": features | {"grams": 64}, **SMALL}


def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(archive: Path) -> None:
    kept, rows = Path("kept"), log(200, 1)
    (kept / "models").mkdir(parents=True)
    pq.write_table(rows, kept / "rows.parquet")
    pq.write_table(log(4_000, 0), "log.parquet")
    for name, (task, label, features, settings) in MODELS.items():
        embedforest.train(pipeline(task, label, features, "log.parquet"), label, settings)
        model = embedforest.load(shutil.copytree(f"{label}/model", kept / "models" / name))
        np.savez(kept / "models" / f"{name}.npz", predictions=model.predict(rows), scores=model.explain(rows).scores)
        print(name, model, type(model.forest).__name__, "with" if model.embedding else "without", "embeddings")
    pq.write_table(log(600, 2), kept / "log.parquet")
    (kept / "pipeline.yaml").write_text(yaml.safe_dump(pipeline("binary", "click", FEW_KINDS, "log.parquet")))
    embedforest.train(kept / "pipeline.yaml", kept / "run")
    for path in kept.rglob("*"):
        if path.is_file() and os.getcwd().encode() in (content := path.read_bytes()):
            if path.suffix not in (".json", ".html"):
                raise SystemExit(f"{path} names the folder that it was made in.")
            path.write_bytes(content.replace(os.getcwd().encode(), b""))
    with tarfile.open(archive, "w:xz") as file:
        for path in sorted(kept.iterdir()):
            file.add(path, path.name, filter=without_owner)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{scratch}/mlflow.db"
        main(target)
