"""What release 0.1.0 saved still opens and scores the same. `released/make.py` wrote the archive."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import embedforest
from embedforest.commands.clean import clean
from embedforest.commands.inspect import inspect_model
from tests.released.make import MODELS


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).parent / "0.1.0.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def run(released, tmp_path):
    return shutil.copytree(released / "run", tmp_path / "run")


@pytest.mark.parametrize("name", MODELS)
def test_a_released_model_scores_and_explains_the_same(released, name):
    model, rows = embedforest.load(released / "models" / name), pq.read_table(released / "rows.parquet")
    expected = np.load(released / "models" / f"{name}.npz")
    np.testing.assert_allclose(model.predict(rows), expected["predictions"], rtol=1e-5, atol=1e-6)
    explained = model.explain(rows.slice(0, 20))
    np.testing.assert_allclose(explained.scores, expected["scores"][:20], atol=1e-5)
    np.testing.assert_allclose(explained.base + explained.contributions.sum(axis=1), explained.scores, atol=1e-4)


def test_a_released_run_can_be_inspected_and_cleaned(run, capsys):
    inspect_model(str(run / "model"), 5, False)
    assert "price" in capsys.readouterr().out
    assert clean(str(run)) > 10_000
    assert not any((run / "work").iterdir())
    assert embedforest.load(run / "model").columns == ["query", "shop", "country", "price", "age"]


def test_a_released_run_can_be_compared(run):
    models = json.loads((run / "report.json").read_text())["models"]
    compared = dict(row.values() for row in embedforest.compare([run]))
    assert compared == pytest.approx({name: entry["relative_loss"] for name, entry in models.items()})


def test_training_goes_on_in_a_released_run(released, run, untracked):
    report = embedforest.train(released / "pipeline.yaml", run, ["serving.model=linear"])
    assert sum(report["rows"].values()) == 600
    assert json.loads((run / "report.json").read_text())["served"] == "linear"
    assert embedforest.load(run / "model").n_trees == 0
