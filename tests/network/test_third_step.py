"""The third step as a user meets it, and its loop on several workers and after a failure."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from embedforest import InputError
from embedforest.datasets.stage_outputs import Embedded, Featurised, FittedFeatures, Forests, Networks, Prepared
from embedforest.runtime.worker_group import WorkerGroup
from embedforest.selection.trained import Source, Trained
from embedforest.spec import load_pipeline
from embedforest.stages import refine
from embedforest.tasks.binary import Binary
from embedforest.trees import Forest
from embedforest.trees.fuzzy import FuzzyForest
from tests.conftest import QUICK, free_port, stage_in
from tests.runtime.test_distributed import in_worker_group  # noqa: F401
from tests.training.test_training import FEATURES, small_log

# So few rounds leave the third step much to gain.
UNDERFIT = ["refine.enabled=true", "forest.rounds=8", "blends.enabled=false"]
NAMES = ("two_step_{}", "three_step_{}", "three_step_{}_hardened")


@pytest.mark.parametrize(
    ("task", "engine", "features", "more"),
    [
        (
            "binary",
            "lightgbm",
            FEATURES,
            ["forest.rows=all", "network.head=false", "network.learning_rate=1e-5", "network.embedding_rate=1e-4"],
        ),
        ("regression", "xgboost", FEATURES, []),
        ("multiclass", "lightgbm", {"numeric": ["x", "colour"]}, []),
        ("ranking", "xgboost", FEATURES, ["data.group=query"]),
        ("regression", "random", FEATURES, ["forest.random.trees=4", "refine.epochs=2"]),
    ],
)
def test_every_task_and_engine_gains_and_is_served_as_reported(fit, task, engine, features, more):
    (train, y), (test, labelled) = small_log(8_000 if task == "binary" else 3_000), small_log(500, 1)
    if task != "regression":
        y, labelled = (np.digitize(each, [1.3] if task == "binary" else [1, 2]) for each in (y, labelled))
    settings = [*UNDERFIT, f"forest.engine={engine}", f"serving.model=three_step_{engine}", *more]
    report, model = fit(train.assign(y=y), features, task, settings, test=test.assign(y=labelled))
    two, three, hardened = (report["models"][name.format(engine)] for name in NAMES)
    assert three["valid_loss"] < two["valid_loss"]
    assert hardened["valid_loss"] <= two["valid_loss"]
    assert isinstance(model.forest, FuzzyForest)
    assert model.forest.n_trees == two["trees"]
    predictions = model.predict(test)
    if task == "ranking":
        expected = 1 - metrics.ndcg_score(2.0 ** labelled.reshape(-1, 10) - 1, predictions.reshape(-1, 10), k=10)
        expected -= (labelled.reshape(-1, 10).max(axis=1) == 0).mean()
    else:
        expected = (metrics.mean_squared_error if task == "regression" else metrics.log_loss)(labelled, predictions)
    assert three["loss"] == pytest.approx(expected, rel=1e-4)
    assert model.predict_one(test.iloc[0].to_dict()) == pytest.approx(predictions[0], abs=1e-9)


def test_it_is_served_within_the_budget_and_never_ends_worse(fit, monkeypatch):
    def slow_if_fuzzy(scorer, _):
        return {"one_row_p50_us": 10.0 + 90 * isinstance(getattr(scorer, "forest", 0), FuzzyForest), "batch_us": 1.0}

    monkeypatch.setattr("embedforest.stages.evaluate.measure_latency", slow_if_fuzzy)
    log, y = small_log()

    def train(*settings):
        return fit(log.assign(y=y), FEATURES, "regression", [*UNDERFIT, *settings])

    report, model = train("serving.budget_us=50")
    assert report["served"] == "three_step_lightgbm_hardened"
    assert isinstance(model.forest, Forest)
    with pytest.raises(InputError, match=r"three_step_lightgbm takes 100\.0 µs"):
        train("serving.budget_us=50", "serving.model=three_step_lightgbm")
    report, _ = train("refine.rate=1e15")
    curve, (two, three, _) = (
        report["curves"]["refine_lightgbm"],
        (report["models"][n.format("lightgbm")] for n in NAMES),
    )
    assert curve[2] > curve[0]
    assert three["valid_loss"] <= two["valid_loss"]


def trained_in(folder):
    outputs = {
        "prepare": Prepared,
        "features": FittedFeatures,
        "featurise": Featurised,
        "network": Networks,
        "embed": Embedded,
    }
    stages = [stage_in(folder / "out", name, output) for name, output in outputs.items()]
    return Trained(*stages, {"xgboost": stage_in(folder / "out", "xgboost", Forests)})


def refine_clicks(folder, out, worker_group, port=0):
    import torch

    if worker_group.size > 1:
        torch.distributed.init_process_group(
            "gloo", f"tcp://127.0.0.1:{port}", rank=worker_group.rank, world_size=worker_group.size
        )
    pipeline = load_pipeline(folder / "pipeline.yaml", [*QUICK, "refine.enabled=true", "refine.epochs=1"])
    terms = {Source("stack", "xgboost"): 0.5, Source("linear"): 0.5}
    stage = refine.Refine(pipeline.refine, "xgboost", pipeline.forest.rows, pipeline.seed, trained_in(folder))
    return stage._train(terms, 0.0, str(out), worker_group)


def test_the_torch_model_equals_the_served_one_and_moves_every_part(clicks):
    from embedforest.datasets.featurised import example_readers
    from embedforest.datasets.parts import parts_of
    from embedforest.network.batches import Batcher
    from embedforest.network.fuzzy_model import FuzzyModel, bin_frequencies, with_fixed_score
    from embedforest.network.optimiser import Stepper
    from embedforest.selection.scoring import raw_scores, stack_bin_indices
    from embedforest.selection.trained import Assembler
    from embedforest.spec import Network

    trained = trained_in(clicks[0])
    start = Assembler(trained).model({Source("plain", "xgboost"): 0.4, Source("stack", "xgboost"): 0.6}, 0.1)
    part = parts_of(trained.featurised, "valid")[0]
    rows, examples = part.read(), with_fixed_score(start, example_readers(start.featuriser, [part])[0])
    served = []
    for tensor_path in (False, True):
        model = FuzzyModel(start, bin_frequencies(stack_bin_indices(start, rows)), 1, tensor_path)
        model.sharpness.fill_(1e6)
        assert np.abs(np.subtract(*raw_scores([model.served(), start], rows))).max() < 1e-4
        model.sharpness.fill_(2)
        before, stepper = model.served(), Stepper(model, Network(), Binary(["0", "1"]), 1, 1.0)
        batch = Batcher(model.reading, False).batch(examples, np.arange(part.rows))
        list(stepper.steps([batch]))
        served.append(after := model.served())
        expected = start.target.loss(*raw_scores([after], rows), examples.labelled)
        assert stepper.losses(batch)[0].item() / part.rows == pytest.approx(expected, abs=1e-5)
    assert np.abs(np.subtract(*raw_scores(served, rows))).mean() < 1e-3
    old, new = (each.forest.to_arrays() | each.embedding._asdict() for each in (before, after))
    moved = {name for name in old if not np.array_equal(old[name], new[name])}
    learned = {"table", "bias", "number_weights", "head_weights", "head_bias", "threshold", "inverse_width", "value"}
    assert moved == learned


@pytest.mark.soak
def test_two_workers_train_one_model_as_well_as_one_does(in_worker_group, clicks, tmp_path):  # noqa: F811
    first, second = in_worker_group(partial(refine_clicks, clicks[0], tmp_path, port=free_port()))
    alone = refine_clicks(clicks[0], tmp_path / "alone", WorkerGroup())
    assert first == second
    assert first.curve[:2] == pytest.approx(alone.curve[:2], abs=1e-9)
    gain = alone.curve[0] - min(alone.curve)
    assert gain > 0
    assert min(first.curve) == pytest.approx(min(alone.curve), abs=gain / 2)


def test_it_resumes_from_its_checkpoint(clicks, tmp_path, monkeypatch):
    def interrupt(_, step, __):
        if step == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr("embedforest.runtime.checkpoint.CHECKPOINT_SECONDS", 0)
    whole, points = refine_clicks(clicks[0], tmp_path / "whole", WorkerGroup()), []
    with pytest.raises(KeyboardInterrupt):
        refine_clicks(clicks[0], tmp_path, WorkerGroup(point=interrupt))
    resumed = refine_clicks(clicks[0], tmp_path, WorkerGroup(point=lambda _, step, __: points.append(step)))
    assert resumed.curve[:4] == whole.curve[:4]
    assert points[:3] == [0, 1, 4]
    assert resumed.improved == whole.improved
