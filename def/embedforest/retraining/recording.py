"""A retraining run's verdict and drift, on the terminal and in MLflow."""

from collections.abc import Sequence

from embedforest.reporting.tables import Row, print_table
from embedforest.retraining.challenge import Verdict
from embedforest.runtime.progress import say
from embedforest.tracking.runs import NOTE_TAG, as_note
from embedforest.tracking.tracker import Tracker

MAX_PRINTED_COLUMNS, MAX_METRIC_COLUMNS = 20, 100  # of drift; the table in MLflow has them all


def gate_rows(verdict: Verdict) -> list[Row]:
    return [
        {"check": each.name, "result": "pass" if each.passed else "FAIL", "reason": each.reason}
        for each in verdict.checks
    ]


def explanation(verdict: Verdict) -> str:
    lines = [f"{row['result']}  {row['check']}: {row['reason']}." for row in gate_rows(verdict)] + verdict.notes
    if losses := verdict.catch_up:
        lines.append(
            f"Loss on the gate's rows: {losses['without']:.5g} as trained, and {losses['with']:.5g} with newer rows "
            "added to the counting features. They are added only if that lowers it."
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


def log_verdict(tracker: Tracker, verdict: Verdict, drift: Sequence[Row]) -> None:
    shown = _worst_first(drift)[:MAX_METRIC_COLUMNS]
    figures = {
        "gate": {"passed": int(verdict.passed)} | {check.name: dict(check.figures) for check in verdict.checks},
        "catch_up": verdict.catch_up,
        "drifted_columns": sum(row["drifted"] for row in drift),
        "drift": {row["column"]: {key: row.get(key) for key in ("missing", "unseen", "psi")} for row in shown},
    }
    tracker.log_figures(figures, {"gate": gate_rows(verdict), "drift": drift})
    tracker.tag({"gate": "passed" if verdict.passed else "failed", NOTE_TAG: as_note(explanation(verdict))})
