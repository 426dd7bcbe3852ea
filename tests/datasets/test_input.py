"""Reading, splitting and shuffling users' files, and refusing what is wrong."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss

import embedforest
from embedforest import InputError
from embedforest.datasets.digests import difference
from embedforest.datasets.parts import Part, parts_of, rank_shard
from embedforest.runtime.executor import Executor
from embedforest.runtime.run import Run
from embedforest.spec import load_pipeline
from embedforest.stages.prepare import prepare
from embedforest.training.checks import check_pipeline
from tests.conftest import command


@pytest.fixture
def prepared(tmp_path):
    """Run the first stage on a folder of files; returns it and each split's shards. Column `id` names the rows."""

    def run(*tables, task="binary", **data):
        (tmp_path / "log").mkdir(exist_ok=True)
        for number, table in enumerate(tables):
            pq.write_table(pa.table(table), tmp_path / f"log/{number}.parquet", row_group_size=300)
        settings = {
            "task": task,
            "data": {"train": tmp_path / "log", "label": "y", **data},
            "features": {"category": "id"},
        }
        pipeline, files, inputs = check_pipeline(load_pipeline(settings))
        stage = prepare(Run(pipeline, str(tmp_path / "out"), Executor()), inputs, files)
        splits = {
            split: [part.read().to_pandas().rename(columns={"field_0": "id"}) for part in parts_of(stage, split)]
            for split in ("train", "valid", "test")
        }
        return stage, splits

    return run


def ids(shards):
    return pd.concat(shards).id.astype(int)


def test_every_row_lands_once_and_a_sorted_log_is_shuffled(prepared):
    rows = np.arange(5_000)
    _, splits = prepared(*({"id": part, "y": part >= 2_500} for part in np.split(rows, [0, 10, 4_000])), shard_rows=700)
    assert sorted(ids([shard for shards in splits.values() for shard in shards])) == rows.tolist()
    assert [len(ids(shards)) for shards in splits.values()] == pytest.approx([4_000, 500, 500], abs=8)
    for shard in splits["train"]:
        assert shard.label[:200].mean() == pytest.approx(0.5, abs=0.12)


def test_the_newest_rows_are_held_out(prepared):
    days = pd.date_range("2024-01-01", periods=50).astype(str).repeat(40)
    _, splits = prepared({"id": np.arange(2_000), "y": np.arange(2_000) % 2, "day": days}, time="day", shard_rows=700)
    train, valid, test = (ids(shards) // 40 for shards in splits.values())
    assert train.max() < valid.min() <= valid.max() < test.min()
    assert [valid.nunique(), test.nunique()] == pytest.approx([5, 5], abs=2)


@pytest.mark.parametrize("roles", [{}, {"time": "id"}])
def test_groups_stay_whole_across_splits_shards_and_workers(prepared, roles):
    rows = np.random.default_rng(0).permutation(3_000)
    log = {"id": rows, "y": rows % 3, "query": rows // 7}
    stage, splits = prepared(log, task="ranking", group="query", shard_rows=700, **roles)
    for_workers = [part for rank in range(3) for part in rank_shard(parts_of(stage, "train"), rank, 3)]
    pieces = [part.read()["field_0"].to_numpy().astype(int) for part in for_workers]
    pieces += [ids([shard]).to_numpy() for shard in splits["valid"] + splits["test"]]
    runs = np.concatenate([piece[np.diff(piece // 7, prepend=-1) != 0] // 7 for piece in pieces])
    assert sum(map(len, pieces)) == 3_000
    assert sorted(runs) == list(range(429))


def test_eleven_rows_are_shared_between_two_workers(tmp_path):
    pq.write_table(pa.table({"group": np.arange(11)}), tmp_path / "part")
    whole = [Part(str(tmp_path / "part"), 0, 11)]
    assert [[part[1:] for part in rank_shard(whole, rank, 2)] for rank in (0, 1)] == [[(0, 5)], [(5, 11)]]


def test_files_that_differ_in_types_and_order_are_encoded_alike(prepared):
    y = [0, 1] * 10
    files = [{"id": pa.array([7] * 20, "int32"), "y": y}, {"y": np.array(y, bool), "id": [7.0] * 20}]
    _, splits = prepared(*files, {"id": pa.nulls(20), "y": np.array(y, float), "unused": [{"a": 1}] * 20})
    rows = pd.concat(shard for shards in splits.values() for shard in shards)
    assert rows.id.value_counts().to_dict() == {"7": 40, "": 20}
    assert rows.label.sum() == 30


@pytest.mark.parametrize(
    ("labels", "given", "positive"),
    [
        ([1, 1, 0], None, "1"),
        ([1, 1, -1], None, "1"),
        ([True, True, False], None, "true"),
        (["Yes", "yes ", "NO"], None, "Yes"),
        (["spam", "spam.", "ham"], "spam", "spam"),
        (["1.0", "1", "0.0"], None, "1"),
        (["click", "click", "no click"], None, "click"),
        (["relevant", "relevant", "irrelevant"], None, "relevant"),
        (["Clicked", "Clicked", "unclicked"], None, "Clicked"),
        (["Spam", "Spam", "NotSpam"], None, "Spam"),
        (["match", "match", "didn't match"], None, "match"),
        (["fine", "fine", "fraud"], None, "fraud"),
        (["fine", "fine", "fraud"], "fine", "fine"),
    ],
)
def test_the_positive_class(prepared, labels, given, positive):
    stage, splits = prepared({"id": np.arange(80), "y": [*labels, None] * 20}, positive=given)
    assert stage.target.classes[1] == positive
    assert stage.rows_without_label == 20
    train = pd.concat(splits["train"])
    assert (train.label == ((train.id.astype(int) % 4 < 2) ^ (positive == "fraud"))).all()


GOOD = {"id": np.arange(40), "y": np.arange(40) % 2}


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ([GOOD, {"y": [1]}], {}, r"1\.parquet has no column 'id'"),
        ([GOOD | {"y": [1] * 40}], {}, "only one class"),
        ([GOOD | {"y": np.arange(40) % 3}], {}, "3 different values, but task is binary"),
        ([GOOD | {"y": pa.nulls(40)}], {}, "no rows with a label"),
        ([{"id": [], "y": []}], {}, "no rows"),
        ([{"id": [1, 2], "y": [0, 1]}], {}, "too small to split"),
        ([GOOD | {"w": np.arange(40) - 1}], {"weight": "w"}, r"0\.parquet: Column 'w' must be 0 or more"),
        ([GOOD | {"n": np.zeros(40)}], {"impressions": "n"}, "above 'n'"),
        ([GOOD | {"t": ["01/02/2024"] * 40}], {"time": "t"}, "Write times in ISO 8601"),
        ([GOOD | {"t": [5] * 40}], {"time": "t"}, "too few to split by"),
        ([GOOD | {"id": [{"a": 1}] * 40}], {}, "'id' holds struct"),
        ([GOOD | {"y": np.arange(40) / 2}], {"task": "ranking", "group": "id"}, "whole grades"),
    ],
)
def test_bad_data_is_refused_by_name(prepared, files, settings, message):
    with pytest.raises(InputError, match=message):
        prepared(*files, **settings)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("forest.worker=2", "forest: unknown setting 'worker'. Did you mean 'workers'"),
        ("forest.workers=0", "forest.workers: Input should be greater"),
        ("forest.engine=catboost", "'xgboost' or 'random'"),
        ("forest.lightgbm.num_leafs=3", "num_leafs, which LightGBM doesn't know"),
        ("forest.lightgbm.n_estimators=3", "num_iterations, which embedforest manages"),
        ("forest={engine: xgboost, xgboost: {deepness: 3}}", "deepness.*XGBoost doesn't know"),
        ("features.numeric=[y]", "label 'y' is also listed"),
        ("features.text=[nope]", "has no column 'nope'"),
        ("task=ranking", "needs data.group"),
        ("data.valid=log.parquet", "in both data.train and data.valid"),
        ("data.test=nowhere/*.parquet", "No files found"),
        ("data.test=p.yaml", r"p\.yaml has no column 'y'"),
        ("workers", "KEY=VALUE"),
    ],
)
def test_a_bad_pipeline_is_refused_before_any_work(tmp_path, monkeypatch, setting, message):
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table(GOOD), "log.parquet")
    (tmp_path / "p.yaml").write_text("data: {train: log.parquet, label: y}\nfeatures: {category: [id]}")
    with pytest.raises(InputError, match=message):
        embedforest.train("p.yaml", "out", [setting])
    assert not (tmp_path / "out").exists()


def test_the_command_line_explains_without_a_traceback(tmp_path):
    (tmp_path / "p.yaml").write_text("data: {train: a, label: y}\ndata: {train: b, label: y}")
    done = command("train", tmp_path / "p.yaml", "--out", tmp_path / "out")
    assert done.returncode == 1
    assert done.stderr.startswith("Error: ")
    assert "'data' appears 2 times" in done.stderr


def test_the_generated_log_has_the_loss_it_states(tmp_path):
    done = command("generate", tmp_path, "--rows", 260_000, "--dense", 2)
    log = pq.read_table(tmp_path / "log")
    assert log.num_rows == 260_000
    assert set(load_pipeline(tmp_path / "pipeline.yaml").features.columns) <= set(log.column_names)
    stated = float(done.stdout.split()[-1].rstrip("."))
    assert log_loss(log["click"], log["click_probability"]) == pytest.approx(stated, abs=0.003)
    query_words, title_words = (set(" ".join(log[name].to_pylist()).split()) for name in ("query", "title"))
    assert not query_words & title_words
    (tmp_path / "log/_synthetic.json").unlink()
    assert "not generated" in command("generate", tmp_path).stderr


def test_the_shipped_pipelines_and_the_manuals_example_are_valid(tmp_path):
    root = Path(__file__).parents[2]
    example = (root / "docs/reference/pipeline.md").read_text().split("```")[1]
    (tmp_path / "example.yaml").write_text(example.removeprefix("yaml"))
    for path in [tmp_path / "example.yaml", *root.glob("pipelines/*.yaml")]:
        assert load_pipeline(path).features.columns


def test_test_rows_are_recognised_in_any_order_and_sharding(prepared, tmp_path):
    def digests(**columns):
        pq.write_table(pa.table(GOOD | columns), tmp_path / "test.parquet")
        train = GOOD | {"id": GOOD["id"] + 40}
        stage, _ = prepared(train, test=tmp_path / "test.parquet", shard_rows=9 + len(columns) * 40)
        return stage.test_digests

    first = digests()
    assert difference(first, digests(id=GOOD["id"][::-1].astype(str), y=GOOD["y"][::-1] * 1.0)) is None
    assert difference(first, digests(y=GOOD["y"][::-1])) == "they differ in column 'id'"
    assert difference(first, digests(y=GOOD["id"] % 3 % 2)) == "their labels or weights differ"
