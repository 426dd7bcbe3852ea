"""Deep Embedding Forest from stock parts, put together as Ray's guides do.

Ray Data reads and hashes with scikit-learn, Ray Train runs the network under DDP with dense Adam, the stacking vectors
go to S3 as float32 Parquet, and LightGBM reads them through pandas.
"""

import tempfile
import time

import lightgbm
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
import ray
import ray.train.lightgbm
import ray.train.torch
import torch
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.metrics import log_loss
from torch import nn

TEXTS, GRAMS, WIDTH, INNER = ("query", "keyword", "title"), 49_292, 128, (128, 64)
HASHER = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 3), n_features=GRAMS, alternate_sign=False, dtype="f4")


def featurise(table):
    dense = np.column_stack([table[name].to_numpy() for name in table.column_names if name.startswith("dense_")])
    columns = {"click": table["click"], "dense": pa.FixedSizeListArray.from_arrays(dense.ravel(), dense.shape[1])}
    for name in TEXTS:
        hashed = HASHER.transform(table[name].to_pylist())
        columns[name] = pa.ListArray.from_arrays(hashed.indptr, hashed.indices)
        columns[f"{name}_values"] = pa.ListArray.from_arrays(hashed.indptr, hashed.data)
    return pa.table(columns)


def tensors(table):
    def flat(name):
        return torch.tensor(pc.list_flatten(table[name]).to_numpy())

    bags = []
    for name in TEXTS:
        lengths = pc.list_value_length(table[name]).to_numpy()
        bags.append((flat(name), torch.tensor(np.cumsum(lengths) - lengths, dtype=torch.int32), flat(f"{name}_values")))
    return bags, flat("dense").view(len(table), -1), torch.tensor(table["click"].to_numpy(), dtype=torch.float32)


class DeepCrossing(nn.Module):
    def __init__(self, n_dense):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(GRAMS, WIDTH, mode="sum") for _ in TEXTS)
        for bag in self.bags:
            nn.init.normal_(bag.weight, std=0.01)
        self.dense, size = nn.Linear(n_dense, WIDTH), WIDTH * (len(TEXTS) + 1)
        self.units = nn.ModuleList(nn.Sequential(nn.Linear(size, n), nn.ReLU(), nn.Linear(n, size)) for n in INNER)
        self.scoring = nn.Linear(size, 1)

    def stack(self, bags, dense):
        return torch.cat(
            [*(layer(*bag) for layer, bag in zip(self.bags, bags, strict=True)), self.dense(dense)], 1
        ).relu()

    def forward(self, bags, dense):
        stack = self.stack(bags, dense)
        for unit in self.units:
            stack = stack + unit(stack)
        return self.scoring(stack)[:, 0]


def step(model, adam, bags, dense, labels):
    adam.zero_grad()
    nn.functional.binary_cross_entropy_with_logits(model(bags, dense), labels).backward()
    adam.step()


def _train_network(config):
    model = ray.train.torch.prepare_model(DeepCrossing(config["dense"]))
    adam, context = torch.optim.Adam(model.parameters(), fused=True), ray.train.get_context()
    size = config["batch"] // context.get_world_size()
    for _ in range(config["epochs"]):
        for table in ray.train.get_dataset_shard("train").iter_batches(batch_size=size, batch_format="pyarrow"):
            step(model, adam, *tensors(table))
    with tempfile.TemporaryDirectory() as folder:
        torch.save(getattr(model, "module", model).state_dict(), f"{folder}/model.pt")
        ray.train.report({}, ray.train.Checkpoint.from_directory(folder) if context.get_world_rank() == 0 else None)


def _embed(table, model):
    bags, dense, _ = tensors(table)
    with torch.no_grad():
        stack = model.stack(bags, dense).numpy().T.copy()
    return pa.table({"click": table["click"], **{f"e{k}": column for k, column in enumerate(stack)}})


def _frame(dataset):
    """LightGBM refuses the Arrow-backed columns that Ray Data gives pandas."""
    return dataset.to_pandas().astype(np.float32)


def _train_forest(config):
    frames = [_frame(ray.train.get_dataset_shard(name).materialize()) for name in ("train", "valid")]
    train, valid = (lightgbm.Dataset(frame.drop(columns="click"), frame["click"]) for frame in frames)
    params = config["params"] | {"objective": "binary", "verbosity": -1, "tree_learner": "data", "pre_partition": True}
    params |= ray.train.lightgbm.get_network_params()
    booster = lightgbm.train(params, train, config["rounds"], valid_sets=[valid])
    with tempfile.TemporaryDirectory() as folder:
        booster.save_model(f"{folder}/model.txt")
        first = ray.train.get_context().get_world_rank() == 0
        ray.train.report({}, ray.train.Checkpoint.from_directory(folder) if first else None)


def train(sources, out, workers, dense, epochs, batch, rounds, params):
    """The test loss of the forest, and each stage's seconds."""
    filesystem, root = pyarrow.fs.FileSystem.from_uri(out)
    seconds, started = {}, time.monotonic()

    def lap(name):
        seconds[name] = time.monotonic() - started - sum(seconds.values())
        print(f"stock {name}: {seconds[name]:.0f} s", flush=True)

    def read(paths):
        return ray.data.read_parquet(paths, filesystem=filesystem)

    def configured(name):
        run = ray.train.RunConfig(name=name, storage_path=f"{root}/results", storage_filesystem=filesystem)
        return {"scaling_config": ray.train.ScalingConfig(num_workers=workers), "run_config": run}

    hashed = {
        s: read(url).map_batches(featurise, batch_format="pyarrow", batch_size=8_192).materialize()
        for s, url in sources.items()
    }
    lap("featurise")
    config = {"dense": dense, "epochs": epochs, "batch": batch}
    result = ray.train.torch.TorchTrainer(
        _train_network, train_loop_config=config, datasets={"train": hashed["train"]}, **configured("network")
    ).fit()
    model = DeepCrossing(dense)
    with result.checkpoint.as_directory() as folder:
        model.load_state_dict(torch.load(f"{folder}/model.pt"))
    lap("network")
    for split in sources:
        embedded = hashed.pop(split).map_batches(_embed, fn_args=[model], batch_format="pyarrow", batch_size=8_192)
        embedded.write_parquet(f"{root}/embedded/{split}", filesystem=filesystem)
    lap("embed")
    datasets = {split: read(f"{root}/embedded/{split}").materialize() for split in ("train", "valid")}
    result = ray.train.lightgbm.LightGBMTrainer(
        _train_forest, train_loop_config={"params": params, "rounds": rounds}, datasets=datasets, **configured("forest")
    ).fit()
    lap("forest")
    with result.checkpoint.as_directory() as folder:
        booster = lightgbm.Booster(model_file=f"{folder}/model.txt")
    test = _frame(read(f"{root}/embedded/test"))
    loss = log_loss(test["click"], booster.predict(test.drop(columns="click")))
    lap("evaluate")
    return loss, seconds
