"""No command replaces or deletes a file that it did not write, or reads rows that are not live."""

import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embedforest
from embedforest import InputError, spec, storage
from embedforest.commands.clean import clean
from embedforest.commands.generate import generate
from embedforest.commands.predict import predict_files
from embedforest.jobs.schedule import schedule
from embedforest.outputs import check_retraining_folder
from embedforest.retraining.retrain import retrain
from embedforest.tables.listing import list_files
from embedforest.tables.synthetic import SyntheticLog
from embedforest.training.pipeline import open_run
from tests.runtime.test_resuming import Toy

PIPELINE = spec.load_pipeline({"data": {"train": "none", "label": "y"}})


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"{request.getfixturevalue('bucket')}/{tmp_path.name}"


def write(url, content=b"mine"):
    with storage.writing(str(url)) as file:
        file.write(content)


def read(url):
    with storage.reading(str(url)) as file:
        return file.read()


@pytest.fixture
def predict(clicks, folder):
    """Scores a source in `folder`, where day/rows.parquet has 50 rows."""
    storage.write_table(f"{folder}/day/rows.parquet", pq.read_table(clicks[0] / "test.parquet").slice(0, 50))

    def predict(source, out, **options):
        source, out = (storage.absolute(f"{folder}/{name}") for name in (source, out))
        return predict_files(str(clicks[0] / "out/model"), source, out, **options)

    return predict


@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("day/rows.parquet", "day/rows.parquet"),
        ("day", "day/scores.parquet"),
        ("day", "day/new/scores.parquet"),
        ("day/*.parquet", "day/scores.parquet"),
        ("d*", "day2/scores.parquet"),
        ("**/*.parquet", "a/b/scores.parquet"),
        ("day", "other/../day/scores.parquet"),
    ],
)
def test_predict_refuses_to_write_among_its_input(predict, folder, source, out):
    with pytest.raises(InputError, match="input files"):
        predict(source, out)
    assert list(storage.sizes(folder)) == ["day/rows.parquet"]


@pytest.mark.parametrize("folder", ["local"], indirect=True)
@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("latest/rows.parquet", "day/rows.parquet"),
        ("day/rows.parquet", "latest/rows.parquet"),
        ("day/rows.parquet", "hard.parquet"),
        ("soft.parquet", "day/rows.parquet"),
        ("day/rows.parquet", "soft.parquet"),
        ("day", "latest/scores.parquet"),
        ("lat*/*.parquet", "day/scores.parquet"),
        ("links", "day/scores.parquet"),
        ("day", "links/day/../day/scores.parquet"),
    ],
)
def test_predict_sees_its_input_through_links(predict, tmp_path, source, out):
    (tmp_path / "links").mkdir()
    for link, target in {"latest": "day", "links/day": "../day", "soft.parquet": "day/rows.parquet"}.items():
        (tmp_path / link).symlink_to(target)
    os.link(tmp_path / "day/rows.parquet", tmp_path / "hard.parquet")
    with pytest.raises(InputError, match="input files"):
        predict(source, out)


def test_predict_replaces_only_its_own_predictions(predict, folder):
    for source, out in [("day", "day.parquet"), ("day", "day/_scores.parquet"), ("day/r*", "day/scores.parquet")]:
        assert predict(source, out) == predict(source, out, keep=["price"]) == 50
    scores = storage.read_table(f"{folder}/day.parquet")
    storage.write_table(f"{folder}/released.parquet", pa.table({"prediction": scores["prediction"]}))
    write(f"{folder}/empty.parquet", b"")
    assert predict("day/r*", "released.parquet") == predict("day/r*", "empty.parquet") == 50

    storage.write_table(f"{folder}/edited.parquet", scores.append_column("checked", pa.array([True] * 50)))
    write(f"{folder}/notes")
    for out in ("edited.parquet", "notes", "day"):
        with pytest.raises(InputError, match="did not write it"):
            predict("day/r*", out)
    assert read(f"{folder}/notes") == b"mine"


@pytest.mark.parametrize("folder", ["local"], indirect=True)
def test_predict_leaves_its_model_alone(predict, clicks, tmp_path):
    model = shutil.copytree(clicks[0] / "out/model", tmp_path / "model")
    for out in (model / "scores.parquet", next(model.glob("*.npy"))):
        with pytest.raises(InputError, match="model's folder"):
            predict_files(str(model), str(tmp_path / "day"), str(out))


@pytest.mark.parametrize("content", [b"mine", b'{"models": []}', b"\xff\xfe\x00"])
@pytest.mark.parametrize("name", ["report.html", "report.json", "model/model.json"])
def test_a_run_refuses_a_folder_where_it_would_replace_a_users_file(folder, name, content):
    write(f"{folder}/{name}", content)
    with pytest.raises(InputError, match=f"{name} would be replaced"), open_run(PIPELINE, folder):
        pass
    assert storage.sizes(folder) == {name: len(content)}


@pytest.mark.parametrize("name", [".lock", ".lock/notes", "model", "work"])
def test_a_run_refuses_a_users_file_in_the_place_of_its_lock_or_folders(tmp_path, name):
    write(tmp_path / name)
    with pytest.raises(InputError, match=name.split("/")[0]), open_run(PIPELINE, str(tmp_path)):
        pass
    assert read(tmp_path / name) == b"mine"


@pytest.mark.parametrize("name", ["tick.json", "_tick/notes.txt", "_tick/report.json", "_tick/work/notes.txt"])
def test_retraining_takes_its_own_folder_but_not_one_with_a_users_file(folder, name):
    storage.write_json(f"{folder}/tick.json", {"status": "promoted", "version": 1, "gate": []})
    with open_run(PIPELINE, f"{folder}/_tick") as run:
        Toy().run(run, "prepare")
        check_retraining_folder(f"{folder}/tick.json", f"{folder}/_tick")
    write(f"{folder}/{name}")
    with pytest.raises(InputError, match=name):
        check_retraining_folder(f"{folder}/tick.json", f"{folder}/_tick")


@pytest.mark.parametrize("name", ["tick.json", "_tick/notes.txt", "schedule.json"])
def test_retrain_and_schedule_stop_before_they_would_replace_a_users_file(tmp_path, name):
    file, out = str(tmp_path / "pipeline.yaml"), str(tmp_path / "out")
    write(file, b"data: {train: none, label: y}")
    write(f"{out}/{name}")
    with pytest.raises(InputError, match=f"{name} would be"):
        schedule(file, out, [], "0 3 * * *", None) if name == "schedule.json" else retrain(file, out)
    assert read(f"{out}/{name}") == b"mine"


def test_predictions_stay_out_of_the_models_folder_whatever_its_name(clicks, tmp_path):
    model = shutil.copytree(clicks[0] / "out/model", tmp_path / "shipped")
    with pytest.raises(InputError, match="in the model's folder"):
        predict_files(str(model), str(clicks[0] / "test.parquet"), str(model / "scores.parquet"))


def test_a_run_refuses_a_folder_inside_its_own_data(tmp_path):
    pq.write_table(pa.table({"x": np.arange(100.0), "y": np.arange(100) % 2}), tmp_path / "log.parquet")
    with pytest.raises(InputError, match=r"lies in data\.train"):
        embedforest.train({"data": {"train": tmp_path, "label": "y"}, "features": {"numeric": "x"}}, tmp_path / "run")


def test_clean_removes_finished_and_unfinished_stages_and_nothing_else(folder):
    def finished(workspace):
        storage.write_arrays(f"{workspace.folder}/scale.npz", {"scale": np.ones(3)})

    def failing(workspace):
        write(f"{workspace.folder}/train-00000.parquet")
        raise KeyboardInterrupt

    with open_run(PIPELINE, folder) as run:
        stage = Toy(finished).run(run, "embed")
        with pytest.raises(KeyboardInterrupt):
            Toy(failing).run(run, "features")
    mine = [
        "work/backup-2024010112300000/notes.txt",
        "work/backup-2024010112300001/manifest.json",
        "work/features-2024010112300000/train-00000.parquet",
        f"work/{os.path.basename(stage.folder)}/notes.txt",
    ]
    for name in mine:
        write(f"{folder}/{name}")
    assert clean(folder) > 0
    assert set(storage.sizes(folder)) - {".lock"} == set(mine)


def test_a_wildcard_in_a_name_removes_nothing_else(folder):
    for name in ("run*/a", "run1/a"):
        write(f"{folder}/{name}")
    storage.remove(f"{folder}/run*")
    assert list(storage.sizes(folder)) == ["run1/a"]


@pytest.mark.parametrize("name", ["pipeline.yaml", "log/real.parquet", "log/more/part-000000000000.parquet"])
def test_generate_replaces_its_own_files_until_the_user_edits_or_adds_one(folder, name):
    generate(SyntheticLog(20), folder)
    write(f"{folder}/log/_notes")
    generate(SyntheticLog(30, 2), folder)
    write(f"{folder}/{name}", read(f"{folder}/pipeline.yaml") + b"# mine\n")
    before = storage.sizes(folder)
    with pytest.raises(InputError, match=r"edited|not generated"):
        generate(SyntheticLog(40), folder)
    assert storage.sizes(folder) == before
    assert "log/_notes" in before


@pytest.mark.parametrize(
    ("kind", "history"),
    [
        ("Delta", "_delta_log/00000000000000000000.json"),
        ("Iceberg", "metadata/00001-5f2a.metadata.json"),
        ("Iceberg", "metadata/v2.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
    ],
)
def test_a_table_that_keeps_replaced_rows_is_refused_by_any_path(folder, kind, history):
    for name in (f"lake/t/{history}", "lake/t/data/day=1/a.parquet", "lake/t2/a.parquet", "lake/metadata/a.json"):
        write(f"{folder}/{name}")
    inside = ["t", "t/data", "t/data/day=1", "t/data/day=1/a.parquet", "t/*/*/*.parquet", "*/data/**", "t*", ""]
    for path in inside:
        with pytest.raises(InputError, match=f"{kind} table"):
            list_files(f"{folder}/lake/{path}".rstrip("/"))
    assert list_files(f"{folder}/lake/t2") == [f"{folder}/lake/t2/a.parquet"]
    if storage.is_local(folder):
        os.symlink(f"{folder}/lake/t/data/day=1", f"{folder}/lake/t2/link")
        for path in ("t2", "t2/link", "t2/link/a.parquet"):
            with pytest.raises(InputError, match=f"{kind} table"):
                list_files(f"{folder}/lake/{path}")


def test_a_file_is_listed_once_however_many_links_lead_to_it(tmp_path):
    for name in ("log/day1/a.csv", "elsewhere/b.csv"):
        write(tmp_path / name)
    for link, target in {"latest": "day1", "day1/up": "..", "more": "../elsewhere"}.items():
        (tmp_path / "log" / link).symlink_to(target)
    assert list_files(f"{tmp_path}/log") == [f"{tmp_path}/log/day1/a.csv", f"{tmp_path}/log/more/b.csv"]
