"""The manual's examples and the notebooks.

Every command, pipeline file and Python block in the manual is parsed. A block right after `<!-- run -->` is also run,
in a folder that has logs/, new.parquet, pipeline.yaml and runs/first, and a YAML block there replaces pipeline.yaml.
Python blocks have `table` and `ads`. The tutorial starts from an empty folder instead.
"""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import nbformat
import pyarrow.parquet as pq
import pytest
import typer
import yaml

import embedforest
from embedforest.cli import app
from embedforest.spec import Pipeline, Section, load_pipeline
from embedforest.tables.synthetic import SyntheticLog
from tests.conftest import QUICK

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "notebooks/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
BLOCK = re.compile(r"^(<!-- run -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMANDS = typer.main.get_command(app)


def lines_of(code):
    return [(line, shlex.split(line, comments=True)) for line in code.replace("\\\n", " ").splitlines()]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def settings_of(section):
    for name, field in section.model_fields.items():
        is_section = isinstance(field.annotation, type) and issubclass(field.annotation, Section)
        yield from settings_of(field.annotation) if is_section else [name]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_examples_parse_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    for _, language, code in BLOCK.findall(text):
        if language == "python":
            ast.parse(code)
        elif language == "yaml" and "data" in (settings := yaml.safe_load(code)):
            load_pipeline(settings)
        for line in re.findall(r"^embedforest [^|&>\n]+", code.replace("\\\n", " "), re.MULTILINE):
            _, name, *arguments = shlex.split(line, comments=True)
            command = COMMANDS.commands[name]
            command.make_parser(typer.Context(command)).parse_args(arguments)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_reference_names_everything_that_the_parsers_accept():
    settings, commands = ((ROOT / f"docs/reference/{name}.md").read_text("utf-8") for name in ("pipeline", "commands"))
    assert not [name for name in settings_of(Pipeline) if f"`{name}`" not in settings]
    for name, command in COMMANDS.commands.items():
        assert re.search(rf"`{name}\b", commands), name
        for option in (parameter for parameter in command.params if parameter.param_type_name == "option"):
            assert any(flag in commands for flag in option.opts + option.secondary_opts), option.opts


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    log = SyntheticLog(1_200).shard(0, 1_200).select(["query", "title", "campaign_id", "click"])
    (folder / "logs").mkdir()
    pq.write_table(log, folder / "logs/0.parquet")
    pq.write_table(log[:50].append_column("request_id", [range(50)]), folder / "new.parquet")
    (folder / "pipeline.yaml").write_text("data: {train: logs, label: click}")
    with chdir(folder):
        embedforest.train("pipeline.yaml", "runs/first", QUICK)
    return folder


def run_marked_blocks(page, names):
    blocks = [block for marked, *block in BLOCK.findall(page.read_text("utf-8")) if marked]
    assert len(blocks) == page.read_text("utf-8").count("<!-- run -->")
    for language, code in blocks:
        if language == "python":
            exec(code, names)
            continue
        if language == "yaml":
            Path("pipeline.yaml").write_text(code)
            continue
        for line, words in lines_of(code):
            if words[:2] == ["embedforest", "init"]:
                Path("pipeline.yaml").unlink(missing_ok=True)
            if words[:1] == ["embedforest"]:  # in this process, which has the kernels loaded
                assert not COMMANDS.main(words[1:], standalone_mode=False)
            else:
                subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != TUTORIAL and "<!-- run -->" in page.read_text("utf-8")], ids=name_of
)
def test_marked_examples_run(page, workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "page"))
    run_marked_blocks(page, dict.fromkeys(("table", "ads"), pq.read_table("new.parquet")))


def test_the_tutorial_leads_from_nothing_to_a_champion_that_answers_its_request(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    run_marked_blocks(TUTORIAL, {})
    (body,) = re.findall(r"-d '(.*?)'", TUTORIAL.read_text("utf-8"), re.DOTALL)
    (row,) = json.loads(body)["rows"]
    assert 0 < embedforest.load("models:/tutorial@champion").predict_one(row) < 1


@pytest.mark.soak
def test_the_notebooks_run_and_plot(tmp_path):
    sources = sorted(ROOT.glob("notebooks/*.ipynb"))
    assert not any(cell.get("outputs") for path in sources for cell in nbformat.read(path, 4).cells)
    copies = [shutil.copy(path, tmp_path) for path in sources]
    command = [Path(sys.executable).with_name("jupyter-execute"), "--inplace", *copies]
    subprocess.run(command, env=os.environ | {"NOTEBOOK_ROWS": "1500"}, check=True)
    for path in copies:
        outputs = [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", ())]
        assert any("image/png" in output.get("data", ()) for output in outputs), path
