"""Explanations, importances, the dump and the HTML report, on models whose labels come from known columns."""

import json
import os
import re
import shutil
from dataclasses import replace

import mlflow
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import expit, logit, softmax
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait
from typer.testing import CliRunner

import embedforest
from embedforest import Forest, InputError
from embedforest.cli import app
from embedforest.inspection.columns import StackColumns
from embedforest.inspection.importance import Importance
from embedforest.inspection.mixtures import Mixtures
from embedforest.model.averages import with_averages
from embedforest.model.describing import dump_lines
from embedforest.model.saved import save_model
from embedforest.model.terms import ForestTerm, HeadTerm, LinearTerm, SegmentForests
from embedforest.reporting.page.render import render_page
from embedforest.trees import Nodes
from embedforest.trees.fuzzy import FuzzyForest
from tests.conftest import QUICK

ODD = "<img src=x onerror=alert(1)>\n\x1b[31m</script>"
FEATURES = {"text": ["words", "chatter"], "category": ["shop", "size"], "numeric": ["x", ODD, "constant"]}


def log(rows, seed=0):
    """Only `words`, `shop` and `x` matter."""
    rng = np.random.default_rng(seed)
    word, shop, x = rng.integers(4, size=rows), rng.integers(60, size=rows), rng.normal(size=rows)
    columns = {
        "words": [
            f"{('good', 'fine', 'poor', 'awful')[k]} thing {n}"
            for k, n in zip(word, rng.integers(9, size=rows), strict=True)
        ],
        "chatter": [f"w{a} w{b}" for a, b in rng.integers(9, size=(rows, 2))],
        "shop": shop,
        "size": rng.choice(["s", "m", "l"], rows),
        "x": pa.array(x, mask=rng.random(rows) < 0.1),
        ODD: rng.normal(size=rows),
        "constant": np.ones(rows),
    }
    return columns, 1.5 - word + 2 * (shop % 2 - 0.5) * (1 + (x > 0)) + x + rng.normal(0, 0.5, rows)


def trained(folder, task, *overrides):
    columns, signal = log(4_000)
    labels = {"binary": signal > 0, "regression": 50 + 10 * signal, "multiclass": np.digitize(signal, [-1, 1])}[task]
    pq.write_table(pa.table(columns | {"y": labels}), folder / "log.parquet")
    pipeline = {"task": task, "data": {"train": str(folder / "log.parquet"), "label": "y"}, "features": FEATURES}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("embedforest.training.pipeline.log_training", lambda *_: {})
        patch.setattr("embedforest.tracking.tracker.Tracker._send", lambda *_: None)
        embedforest.train(pipeline, folder, [*QUICK, *overrides])
    return embedforest.load(folder / "model")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("inspected")


@pytest.fixture(scope="module")
def model(folder):
    """It has every kind of stack column, and both the linear score and the head."""
    stacked = trained(folder, "binary", "forest.rows=all", "network.numbers=both", "serving.model=two_step_lightgbm")
    assert len(stacked.embedding.number_weights)
    assert stacked.forest.n_trees
    return replace(stacked, terms=(LinearTerm(0.4), HeadTerm(0.6), ForestTerm(stacked.forest)))


def stumps(model, columns, gains=None):
    """One tree for each column, with leaves of 0 and 1. If there are `gains`, a chain of splits instead."""
    size = len(columns)
    splits = np.arange(size)
    right = size + 2 * splits + 1
    right[:-1] = right[:-1] if gains is None else splits[1:]
    fields = {"feature": np.array(columns), "left": size + 2 * splits, "right": right, "gain": gains or np.ones(size)}
    fields = {name: np.concatenate([array, np.full(2 * size, -1)]) for name, array in fields.items()}
    every = np.arange(3 * size)
    fields |= {"threshold": 0 * every + 0.5, "missing": 0 * every, "cover": 1 + 0 * every, "value": (every - size) % 2}
    roots = splits[: 1 if gains else size]
    return Forest(Nodes.from_links(fields, roots, 0 * roots, np.zeros(1), model.forest.n_columns))


def check(explained, scores, tolerance=2e-5):
    """`base` takes up whatever the contributions miss, so they are right only if it is the same for every row."""
    np.testing.assert_allclose(explained.contributions.sum(axis=1) + explained.base, scores, atol=1e-7)
    assert np.ptp(explained.base, axis=0).max() < tolerance
    sizes = np.abs(explained.contributions).mean(axis=0).reshape(len(explained.columns), -1).mean(axis=1)
    sizes = dict(zip(explained.columns, sizes, strict=True))
    assert min(sizes[name] for name in ("words", "shop", "x")) > 2 * max(
        sizes[name] for name in ("chatter", "size", ODD)
    )
    return sizes


def test_contributions_sum_to_the_score_and_go_to_the_columns_that_matter(model):
    rows, _ = log(700, 1)
    explained = model.explain(rows, threads=2)
    sizes = check(explained, logit(model.predict(rows)))
    assert sizes["constant"] < 0.01 * sizes["x"]
    of = dict(zip(explained.columns, explained.contributions.T, strict=True))
    assert np.corrcoef(of["shop"], rows["shop"] % 2)[0, 1] > 0.8
    assert np.corrcoef(of["words"], [text[0] in "gf" for text in rows["words"]])[0, 1] > 0.8
    alone = model.explain(pa.table(rows).slice(300, 1).to_pandas())
    assert alone.contributions[0] == pytest.approx(explained.contributions[300], abs=1e-6)
    assert model.explain(pa.table(rows).slice(0, 0)).to_arrow().schema == explained.to_arrow().schema
    with pytest.raises(InputError, match="words"):
        model.explain({"x": [1]})


@pytest.mark.parametrize(
    ("task", "overrides"),
    [
        ("regression", ["forest.engine=random", "forest.random={trees: 20, embeddings: false}"]),
        ("multiclass", ["forest.engine=xgboost", "forest.rows=all", "network.numbers=both"]),
    ],
)
def test_other_tasks_and_engines(tmp_path, task, overrides):
    model, (rows, _) = trained(tmp_path, task, *overrides), log(300, 1)
    explained, predictions = model.explain(rows), model.predict(rows)
    assert (model.embedding is None) == (task == "regression")
    if task == "multiclass":
        np.testing.assert_allclose(softmax(explained.scores, axis=1), predictions)
        assert explained.to_arrow()["contribution.x"].to_pylist() == explained.contributions[:, 4].tolist()
    check(explained, explained.scores if task == "multiclass" else predictions, 1e-4)
    assert {each.name for each in Importance(StackColumns(model)).of_inputs()[:3]} == {"words", "shop", "x"}


def test_fuzzy_and_segment_models(model):
    rows, _ = log(300, 1)
    nodes = replace(model.forest.nodes, threshold=model.forest.nodes.threshold.clip(-1, 255))
    fuzzy = model.with_forest(FuzzyForest(nodes, np.full(len(nodes.left), 0.3, np.float32)))
    check(fuzzy.explain(rows), logit(fuzzy.predict(rows)), 3e-4)
    assert any("inverse_width=0.3 " in line for line in dump_lines(fuzzy))

    mixed = replace(
        model, terms=(*model.terms, SegmentForests("customer", {"big": ForestTerm(stumps(model, [0]))})), averages={}
    )
    rows["customer"] = ["big", "new", None] * 100
    packed = model.featuriser.inputs.pack(pa.table(rows))
    explained = with_averages(mixed, packed, {"customer": pa.array(rows["customer"])}).explain(rows)
    check(explained, logit(mixed.predict(rows)))
    assert explained.contributions[:, -1] == pytest.approx(np.array([0.5, 0, 0] * 100) - 0.5 / 3)
    assert sum(line.startswith("segment=big tree=0") for line in dump_lines(mixed)) == 3


def test_each_stack_column_goes_to_the_inputs_that_move_it(model):
    """Changing one input column shows which stack columns really read it."""
    stack, (rows, _), (other, _) = StackColumns(model), log(256, 1), log(256, 2)
    other["chatter"] = [f"{text} good thing w{k}" for k, text in enumerate(other["chatter"])]
    pack = model.featuriser.inputs.pack
    bin_indices, read = model.batch(pack(pa.table(rows)), {}).bin_indices, set()
    assert len(stack.columns) == len({column.name for column in stack.columns}) == bin_indices.shape[1]
    for number, name in enumerate(model.columns):
        changed = pack(pa.table(rows | {name: other[name]}))
        for column in np.flatnonzero((model.batch(changed, {}).bin_indices != bin_indices).any(axis=0)):
            assert number in stack.columns[column].sources or min(stack.columns[column].sources) < 0
            read.add(column)
    assert len(read) > 0.8 * bin_indices.shape[1]
    values = np.random.default_rng(0).normal(size=(256, 1, bin_indices.shape[1]))
    np.testing.assert_allclose(
        Mixtures(stack, pack(pa.table(rows))).to_inputs(values).sum(axis=2), values.sum(axis=2), atol=1e-5
    )


def test_a_term_of_two_columns_goes_to_the_one_that_moves_it(model):
    """The linear score learns `words` partly through its crosses with `chatter`, and `shop` with `size`."""
    linear = replace(model, terms=(LinearTerm(), ForestTerm(model.forest.head(0))))
    rows, _ = log(300, 1)
    packed = model.featuriser.inputs.pack(pa.table(rows))
    linear = with_averages(linear, packed, {})
    check(linear.explain(rows), logit(linear.predict(rows)))
    for still, moving in (("chatter", "words"), ("words", "chatter")):
        sample = rows | {still: rows[still][:1] * 300}
        packed = model.featuriser.inputs.pack(pa.table(sample))
        explained = with_averages(linear, packed, {}).explain(sample)
        credit = dict(zip(explained.columns, explained.contributions.T, strict=True))
        assert Mixtures(StackColumns(linear), packed).terms[:, 0, -1].std() > 0.01  # the crosses of the two texts
        assert np.abs(credit[still]).max() < 1e-6
        assert credit[moving].std() > 0.01


@pytest.mark.parametrize("engine", ["lightgbm", "xgboost"])
def test_base_is_the_mean_score_of_served_rows_and_contributions_centre_on_it(fit, engine):
    """Training rows are unlike served ones: their counts are of earlier rows only, and most negatives are dropped."""
    rng, size = np.random.default_rng(0), 24_000
    merchant, amount = rng.integers(150, size=size), rng.normal(size=size)
    fraud = rng.random(size) < expit(-5 + 5 * (merchant < 4) + amount)
    table = pa.table({"t": np.arange(size), "merchant": merchant, "amount": amount, "y": fraud})
    features, overrides = {"category": ["merchant"], "numeric": ["amount"]}, [f"forest.engine={engine}"]
    _, model = fit(table[:20_000], features, overrides=overrides, time="t", negative_rate=0.2)
    explained = model.explain(table[20_000:])
    assert explained.base.mean() == pytest.approx(explained.scores.mean(), abs=0.1)
    assert np.abs(explained.contributions.mean(axis=0)).max() < 0.1
    assert np.median(explained.contributions[merchant[20_000:] >= 4, 0]) < 0


def test_gains_and_pairs_of_a_known_tree(model):
    stack = StackColumns(model)
    names = [column.name for column in stack.columns]
    cosine = next(name for name in names if name.startswith("cosine("))
    forest = stumps(
        model, [names.index(name) for name in ("x", "embedding_3(shop)", "rate(shop)", cosine)], [8, 1, 4, 3]
    )
    importance = Importance(StackColumns(replace(model.with_forest(forest), averages={})))
    gains = [(each.name, each.gain) for each in importance.of_inputs()[:5]]
    assert gains == [("x", 8), ("shop", 5), ("words", 1.5), ("chatter", 1.5), ("size", 0)]
    assert importance.pairs(9) == [
        ("words", "chatter", 1),
        ("shop", "x", 1),
        ("words", "shop", 0.5),
        ("chatter", "shop", 0.5),
    ]
    of_linear = Importance(StackColumns(model.with_forest(stumps(model, [names.index("linear_score()")])))).of_inputs()
    assert sum(each.gain for each in of_linear) == pytest.approx(1)
    assert {each.name for each in of_linear[:3]} == {"words", "shop", "x"}


def test_the_dump_holds_enough_to_score_the_trees(model):
    lines, (rows, _) = list(dump_lines(model)), log(5, 1)
    assert all(line.isprintable() for line in lines)
    places = {name: int(at) for at, name in re.findall(r"^column (\d+) (.*)$", "\n".join(lines), re.M)}
    nodes = dict(re.findall(r"^(tree=\d+ path=\S+) (.*)$", "\n".join(lines), re.M))
    assert len(nodes) == len(model.forest.nodes.left)
    bin_indices = model.batch(model.featuriser.inputs.pack(pa.table(rows)), {}).bin_indices
    for row, x, score in zip(
        bin_indices, rows["x"].to_pylist(), model.forest.predict_binned(bin_indices)[:, 0], strict=True
    ):
        total = float(next(line for line in lines if line.startswith("base")).split("=")[1])
        for path in (f"tree={tree} path=/" for tree in range(model.forest.n_trees)):
            while split := re.match(r"split (.*) <= (\S+) missing=(.) code=(\S+)", nodes[path]):
                code = row[places[split[1]]]
                side = split[3] if code == 255 else "LR"[int(code > float(split[4]))]
                assert split[1] != "x" or x is None or side == "LR"[x > float(split[2])]
                path += side
            total += float(re.match(r"leaf value=(\S+)", nodes[path])[1])
        assert total == pytest.approx(score, abs=1e-12)


def test_the_commands(model, folder, tmp_path):
    def command(*arguments):
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert done.exit_code == 0
        return done.stdout

    save_model(model, str(tmp_path))
    summary = command("inspect", tmp_path)
    assert re.search(rf"trees: +{model.n_trees}, with hard splits", summary)
    assert repr(ODD) in summary
    assert "\x1b" not in summary
    assert command("inspect", tmp_path, "--dump").splitlines() == list(dump_lines(model))
    command("predict", tmp_path, folder / "log.parquet", "--out", out := tmp_path.with_suffix(".parquet"), "--explain")
    written = pq.read_table(out)
    assert written.column_names == ["prediction", "score", "base_score", *(f"contribution.{c}" for c in model.columns)]
    np.testing.assert_allclose(expit(np.sum(written.columns[2:], axis=0)), written["prediction"])


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = [
        "disable-quic",
        "no-first-run",
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
    ]
    for flag in ["headless", "disable-gpu", "window-size=1300,1000", *quiet, *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def test_the_report_stands_alone_and_keeps_names_as_text(model, folder, browser):
    browser.get((folder / "report.html").as_uri())
    report = json.loads((folder / "report.json").read_text())
    for table in ("models", "latency"):
        assert [name.strip(" *") for name in texts(browser, f"#{table} td:first-child")] == list(report["models"])
    assert f"{report['models']['deep_crossing']['loss']:.4f}" in texts(browser, "#models td")
    drawn = browser.execute_script("return [...document.images].map(e => e.naturalWidth > 0 && e.id)")
    assert drawn == ["learning_curves", "loss_against_latency", "calibration"]
    assert ODD in texts(browser, "#contributions td")
    assert set(texts(browser, "#gains td:first-child")[:3]) == {"words", "shop", "x"}
    assert texts(browser, "#pairs td")
    assert len(texts(browser, "#tree option")) == model.n_trees
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []  # it would hold script errors, and whatever the page's policy blocked


def test_the_explorer_draws_only_the_lines_in_view(model, folder, browser, tmp_path):
    node, column = np.arange(2 * 16_384 - 1), FEATURES["numeric"].index(ODD)
    fields = dict.fromkeys(("feature", "missing", "gain", "cover", "threshold"), 0 * node + column)
    fields |= {"left": np.where(node < 16_383, 2 * node + 1, -1), "right": 2 * node + 2, "value": node}
    tree = Forest(Nodes.from_links(fields, node[:1], node[:1], np.zeros(1), model.forest.n_columns))
    large = model.with_forest(Forest.combine([(tree, 1.0, 0)] * 9, tree.n_columns, [0]))
    page = render_page(json.loads((folder / "report.json").read_text()), large, pa.table(log(10)[0]))
    (tmp_path / "page.html").write_text(page)
    browser.get((tmp_path / "page.html").as_uri())
    assert "7 of 9 trees" in page
    assert texts(browser, "#count") == ["15 of 32,767 nodes"]
    assert repr(ODD) in texts(browser, "#node-0")[0]
    browser.find_element("id", "node-1").click()
    assert texts(browser, "#count") == ["9 of 32,767 nodes"]
    browser.find_element("id", "all").click()
    assert texts(browser, "#count") == ["32,767 of 32,767 nodes"]
    browser.execute_script("document.getElementById('view').scrollTop = 1e9")
    WebDriverWait(browser, 30).until(lambda _: texts(browser, "#node-32766"))
    assert "no:+32,766" in texts(browser, "#node-32766")[0]
    assert len(texts(browser, "#lines > *")) < 50
    assert browser.get_log("browser") == []


def test_the_report_is_in_mlflow(clicks):
    folder, report = clicks
    logged = mlflow.artifacts.load_text(f"runs:/{report['mlflow']['run_id']}/report.html")
    assert logged == (folder / "out" / "report.html").read_text()
    assert 'id="segments"' in logged
