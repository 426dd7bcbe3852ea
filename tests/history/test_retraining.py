"""Retraining a model with a history, whose rows' features change as the window moves."""

import pyarrow.parquet as pq
import yaml

import embedforest
from embedforest.retraining import retrain
from tests.conftest import QUICK
from tests.history.conftest import DAY, DELAY, FEATURES, START, card_log, seconds_of


def test_a_history_must_be_accepted_and_is_then_judged_and_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(retrain, "log_results", lambda tracker, _: {"run_id": tracker.run_id})
    monkeypatch.setattr("embedforest.training.saving.render_page", lambda *_: "")
    log, file = card_log(8_000, 80), tmp_path / "pipeline.yaml"
    is_large = log["amount"].to_numpy() > 200  # so that a model without a history has something to learn
    log = log.set_column(4, "y", [log["y"].to_numpy() | is_large])
    data = {"train": "log.parquet", "label": "y", "time": "at", "label_delay": DELAY}
    settings = [*QUICK, "network.epochs=1", "blends.enabled=false", "factors.enabled=false", "features.combinations=0"]
    settings += ["retrain.gate={max_latency_ratio: 1000, max_calibration_error: 10}"]

    def run(days, features, accept=()):
        rows = log.filter(seconds_of(log) < START + days * DAY)
        pq.write_table(rows, tmp_path / "log.parquet")
        file.write_text(yaml.safe_dump({"name": tmp_path.name, "data": data, "features": features}))
        return retrain.retrain(str(file), None, settings, accept=accept), rows

    def failures(outcome):
        return {check["name"]: check["reason"] for check in outcome["gate"] if not check["passed"]}

    plain = {"category": ["card", "shop"], "numeric": ["amount"]}
    assert run(50, plain)[0]["status"] == "promoted"
    outcome, rows = run(65, {"numeric": ["amount"], "history": FEATURES["history"]}, accept=["history", "at"])
    assert (outcome["status"], failures(outcome)) == ("promoted", {})
    assert any("features.history is new" in note for note in outcome["notes"])
    assert {row["column"]: row["drifted"] for row in outcome["drift"] if row["kind"] == "history"} == {
        "card": False,
        "shop": False,
    }
    champion = embedforest.load(f"models:/{tmp_path.name}@champion")
    assert champion.live_history.status()["newest_event"] == seconds_of(rows)[-1]

    # The champion is scored with its own history, so it beats a challenger that has none.
    outcome, _ = run(80, plain)
    assert outcome["status"] == "rejected"
    assert list(failures(outcome)) == ["loss"]
    assert "champion" in failures(outcome)["loss"]
