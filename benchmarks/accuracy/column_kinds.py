"""Vectors against CatBoost's `embedding_features`, and sequences against DIN, on the same rows.

    python -m benchmarks.accuracy.column_kinds WORK [--sets NAME...] [--ratings ml-100k.inter] [--seed 0]

The set `films` needs MovieLens-100K's ratings. Results are cached in WORK, and times are processor seconds.
Importing DeepCTR-Torch asks PyPI for its newest version.
"""

import argparse
import json
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit

from benchmarks.accuracy.click_peers import log_loss, stopping_early
from benchmarks.accuracy.kind_logs import next_film_log, sequence_log, vector_log, write_set
from benchmarks.accuracy.pretrained import compared
from embedforest.reporting.tables import print_table

VECTOR_ROWS, SEQUENCE_ROWS = 50_000, 200_000
GENERATED = {
    "topics-16": partial(vector_log, "topics", VECTOR_ROWS, 16),
    "topics-128": partial(vector_log, "topics", VECTOR_ROWS, 128),
    "match-128": partial(vector_log, "match", VECTOR_ROWS, 128),
    "linear-768": partial(vector_log, "linear", VECTOR_ROWS, 768),
    "interests": partial(sequence_log, "interests", SEQUENCE_ROWS),
    "unrelated": partial(sequence_log, "unrelated", SEQUENCE_ROWS, n_items=400),
}
DIN_SETTINGS = ((0.3, False), (0.3, True), (3, False))  # the precision of the embeddings' prior, and softmax attention
DIN_WIDTH = 16


def catboost(frames, features):
    """Its defaults, stopped early on the validation rows."""
    from catboost import CatBoostClassifier, Pool

    names = [name for listed in features.values() for name in listed]
    kinds = {"cat_features": features["category"], "embedding_features": features["vector"]}
    train, valid, test = (Pool(frame[names], frame["y"], **kinds) for frame in frames)
    model = CatBoostClassifier(thread_count=1, allow_writing_files=False, verbose=False)
    model.fit(train, eval_set=valid, early_stopping_rounds=100)
    return log_loss(model.predict(test, prediction_type="RawFormulaVal"), frames[2]["y"].to_numpy())


def din(frames, features):
    """DeepCTR-Torch's, with the candidate's embedding shared, tuned and stopped early on the validation rows."""
    import torch
    from deepctr_torch.inputs import DenseFeat, SparseFeat, VarLenSparseFeat
    from deepctr_torch.models import DIN

    torch.set_flush_denormal(True)  # weights that have decayed to subnormal numbers would slow it down
    n_items = 2 + max(max(frame["item_id"].max(), frame["recent_items"].explode().dropna().max()) for frame in frames)
    longest, numbers = frames[0]["recent_items"].map(len).max(), features.get("numeric", [])
    labels = [frame["y"].to_numpy(np.float32) for frame in frames]

    def matrix(frame):
        lists = np.array([np.pad(items + 1, (0, longest - len(items))) for items in frame["recent_items"]])
        columns = [frame["item_id"] + 1, frame[numbers], lists, frame["recent_items"].map(len)]
        return torch.tensor(np.column_stack(columns), dtype=torch.float32)

    inputs, targets = [*map(matrix, frames)], torch.tensor(labels[0])

    def fit(penalty, softmax):
        listed = SparseFeat("hist_item", int(n_items), DIN_WIDTH, embedding_name="item")
        columns = [SparseFeat("item", int(n_items), DIN_WIDTH), *map(DenseFeat, numbers)]
        model = DIN(
            [*columns, VarLenSparseFeat(listed, longest, length_name="length")],
            ["item"],
            att_weight_normalization=softmax,
            init_std=0.05,
        )
        tables = [each for name, each in model.named_parameters() if "embedding_dict" in name]
        rest = [each for name, each in model.named_parameters() if "embedding_dict" not in name]
        groups = [{"params": tables, "weight_decay": penalty / len(targets), "lr": 0.01}, {"params": rest}]
        optimiser = torch.optim.Adam(groups, 0.002, fused=True)

        def train():
            model.train()
            for rows in torch.randperm(len(targets)).split(512):
                optimiser.zero_grad()
                torch.nn.functional.binary_cross_entropy(model(inputs[0][rows]).ravel(), targets[rows]).backward()
                optimiser.step()
            for group in optimiser.param_groups:
                group["lr"] *= 0.8

        @torch.no_grad()
        def scores_of(split):
            model.eval()
            return torch.cat([model(rows) for rows in inputs[split].split(512)]).ravel().double().logit(1e-7).numpy()

        return stopping_early(train, scores_of, labels)

    found = {settings: fit(*settings) for settings in DIN_SETTINGS}
    print(f"DIN's validation and test losses: {found}", flush=True)
    return min(found.values())[1]


def features_of(table):
    kinds = {"category": ["item_id", "slot"], "numeric": ["price"], "vector": ["item_vector", "query_vector"]}
    features = {kind: [name for name in names if name in table.column_names] for kind, names in kinds.items()}
    return features | ({"sequence": {"recent_items": "item_id"}} if "recent_items" in table.column_names else {})


def peer_result(folder, features):
    peer = din if "sequence" in features else catboost
    if not (cache := folder / "peer.json").exists():
        frames = [pd.read_parquet(folder / f"{split}.parquet") for split in ("train", "valid", "test")]
        started, loss = time.process_time(), peer(frames, features)
        cache.write_text(json.dumps({"peer": peer.__name__, "its loss": loss, "its s": time.process_time() - started}))
    return json.loads(cache.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--ratings", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only-peers", action="store_true")
    options = parser.parse_args()
    logs, work, rows = dict(GENERATED), options.work.resolve(), []
    if options.ratings:
        logs["films"] = partial(next_film_log, options.ratings.read_text().splitlines())
    work.mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    for name in options.sets or logs:
        table, folder = logs[name](options.seed), work / f"{name}-{options.seed}"
        features, data = features_of(table), {"time": "time"} if "time" in table.column_names else {}
        write_set(folder, table, features, **data)
        row = {"set": name} | peer_result(folder, features)
        if not options.only_peers:
            row |= compared([folder], folder / "test.parquet")[0]
        if "chance" in (test := pd.read_parquet(folder / "test.parquet")):
            row["best possible"] = log_loss(logit(test["chance"].to_numpy()), test["y"].to_numpy())
        rows.append(row)
        print(row, flush=True)
    print_table(rows)


if __name__ == "__main__":
    main()
