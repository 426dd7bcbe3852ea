"""A retraining run's verdict and drift, on the terminal and in MLflow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from embedforest.errors import InputError
from embedforest.reporting.tables import Row, print_table
from embedforest.retraining.challenge import Verdict
from embedforest.runtime.progress import say
from embedforest.tracking.runs import log_points, log_table, mlflow_run, points_of
from embedforest.tracking.tracker import as_note

MAX_PRINTED_COLUMNS, MAX_METRIC_COLUMNS = 20, 100  # of drift; the table in MLflow has them all


@contextmanager
def recording_refusals(experiment: str) -> Iterator[None]:
    """A retraining run that never trains would otherwise leave nothing on the dashboard."""
    try:
        yield
    except InputError as error:
        with mlflow_run(experiment, "retraining run refused") as mlflow:
            mlflow.set_tag("mlflow.note.content", as_note(str(error)))
            raise


def gate_rows(verdict: Verdict) -> list[Row]:
    return [
        {"check": each.name, "result": "pass" if each.passed else "FAIL", "reason": each.reason}
        for each in verdict.checks
    ]


def explanation(verdict: Verdict) -> str:
    lines = [f"{row['result']}  {row['check']}: {row['reason']}." for row in gate_rows(verdict)] + verdict.notes
    if losses := verdict.catch_up:
        lines.append(
            f"Counting the rows before the gate's takes the loss from {losses['without']:.5g} to {losses['with']:.5g}."
        )
    return "\n".join(lines)


def _worst_first(drift: Sequence[Row]) -> list[Row]:
    return sorted(drift, key=lambda row: (not row["drifted"], -row["psi"]))


def print_verdict(verdict: Verdict, drift: Sequence[Row]) -> None:
    drifted = sum(row["drifted"] for row in drift)
    print_table(
        _worst_first(drift)[:MAX_PRINTED_COLUMNS], f"Drift since the training rows: {drifted} of {len(drift)} columns."
    )
    say(explanation(verdict))


def log_verdict(client: Any, run_id: str, verdict: Verdict, drift: Sequence[Row]) -> None:
    shown = _worst_first(drift)[:MAX_METRIC_COLUMNS]
    figures = {
        "gate": {"passed": int(verdict.passed)} | {check.name: dict(check.figures) for check in verdict.checks},
        "catch_up": verdict.catch_up,
        "drifted_columns": sum(row["drifted"] for row in drift),
        "drift": {row["column"]: {key: row.get(key) for key in ("missing", "unseen", "psi")} for row in shown},
    }
    log_points(client, run_id, {point[0]: point for point in points_of(figures)}.values())
    log_table(client, run_id, gate_rows(verdict), "tables/gate.json")
    log_table(client, run_id, drift, "tables/drift.json")
    client.set_tag(run_id, "gate", "passed" if verdict.passed else "failed")
    client.set_tag(run_id, "mlflow.note.content", as_note(explanation(verdict)))
