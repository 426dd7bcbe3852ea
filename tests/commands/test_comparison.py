"""The paper's table 5, from runs in MLflow."""

import copy

import pytest

import embedforest
from embedforest import InputError
from embedforest.tracking.registry import quiet_mlflow


@pytest.fixture
def logged(clicks):
    """Log the shared run's report again, after a change, and return the run's id."""
    client = quiet_mlflow().MlflowClient()

    def log(change):
        report = copy.deepcopy(clicks[1])
        change(report)
        run_id = client.create_run("0").info.run_id
        client.log_dict(run_id, report, "report.json")
        return run_id

    return log


def test_losses_are_relative_to_the_first_runs_network(clicks, logged):
    folder, report = clicks
    first, baseline = report["mlflow"]["run_id"], report["models"]["deep_crossing"]["loss"]

    def larger(other):
        other["rows"]["train"] = 3_000_000
        other["models"] = {"deep_crossing": {"loss": 0.9 * baseline}, "other": {"loss": 0.8 * baseline}}
        del other["test_digests"]["text query"]

    second = logged(larger)
    table = {row.pop("model"): row for row in embedforest.compare([first, f"runs:/{second}"])}
    small, large = f"20,000 rows ({first[:12]})", f"3,000,000 rows ({second[:12]})"
    assert table["deep_crossing"] == pytest.approx({small: 100, large: 90})
    assert table["other"] == pytest.approx({large: 80})
    assert table["two_step_lightgbm"] == pytest.approx({small: report["models"]["two_step_lightgbm"]["relative_loss"]})
    client = quiet_mlflow().MlflowClient()
    child = client.search_runs([client.get_run(first).info.experiment_id], f"tags.mlflow.parentRunId = '{first}'")[0]
    assert list(embedforest.compare([folder / "out", child.info.run_id])[0].values())[1:] == [100, 100]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda report: report["rows"].update(test=7), "3,000 and 7 test rows"),
        (lambda report: report["test_digests"].update({"id tags": "0"}), "differ in column 'tags'"),
        (lambda report: report.update(task="regression"), "tasks are binary and regression"),
    ],
)
def test_runs_with_other_test_rows_are_refused(clicks, logged, change, cause):
    with pytest.raises(InputError, match=f"don't share their test rows: .*{cause}"):
        embedforest.compare([clicks[1]["mlflow"]["run_id"], logged(change)])


def test_what_is_not_a_training_is_refused():
    with pytest.raises(InputError, match="no-such-run"):
        embedforest.compare(["no-such-run"])
    with pytest.raises(InputError, match="not a finished training"):
        embedforest.compare([quiet_mlflow().MlflowClient().create_run("0").info.run_id])
