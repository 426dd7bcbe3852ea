"""The report's tables, as rows for MLflow and as text for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

Row = dict[str, Any]
HEADLINE_METRICS = ("auc", "accuracy", "rmse", "ndcg_at_10")


def model_rows(report: Mapping[str, Any]) -> list[Row]:
    rows = []
    for name, model in report["models"].items():
        low, high = model["relative_loss_interval"]
        rows.append(
            {
                "model": f"{name} *" if name == report["served"] else name,
                report["loss"]: model["loss"],
                "relative": model["relative_loss"],
                "95% interval": f"{low:.2f}-{high:.2f}",
                **{metric: model[metric] for metric in HEADLINE_METRICS if metric in model},
                "trees": model["trees"],
                "µs, one row": model["latency"]["one_row_p50_us"],
                "µs, batch": model["latency"]["batch_us"],
            }
        )
    return rows


def latency_rows(report: Mapping[str, Any]) -> list[Row]:
    return [{"model": name, "trees": model["trees"]} | model["latency"] for name, model in report["models"].items()]


def stage_rows(report: Mapping[str, Any]) -> list[Row]:
    return [
        {"stage": stage, "seconds": seconds}
        | {f"{process}_peak_mb": round(peak / 1e6) for process, peak in report["peak_bytes"][stage].items()}
        for stage, seconds in report["seconds"].items()
    ]


def forest_rows(report: Mapping[str, Any]) -> list[Row]:
    return [
        {"trees": f"{engine} {name}", "rows used": rows["used"], "rows available": rows["available"]}
        for engine, sets in report.get("forest_rows", {}).items()
        for name, rows in sets.items()
    ]


def effect_rows(report: Mapping[str, Any]) -> list[Row]:
    return [
        {"column": column, "value": value, "effect": effect}
        for column, effects in report["features"].get("training_only", {}).items()
        for value, effect in effects.items()
    ]


def cell(title: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if title.startswith(("µs", "relative")) or title.endswith("_us"):
        return f"{value:,.2f}"
    return f"{value:,.0f}" if abs(value) >= 1_000 else f"{value:.4f}"


def print_table(rows: Sequence[Row], caption: str = "") -> None:
    """To standard output, never wrapped or shortened."""
    titles = list(dict.fromkeys(title for row in rows for title in row))
    table = Table(box=box.SIMPLE_HEAD, caption=caption, caption_justify="left", pad_edge=False)
    for title in titles:
        table.add_column(title, justify="left" if isinstance(rows[0].get(title), str) else "right")
    for row in rows:
        table.add_row(*(cell(title, row.get(title, "")) for title in titles))
    Console(markup=False, highlight=False, emoji=False, width=240).print(table)


def print_report(report: Mapping[str, Any]) -> None:
    rows = report["rows"]
    print_table(
        model_rows(report),
        f"* served. Losses are on {rows['test']:,} test rows. Relative loss has deep_crossing = 100, and lower is "
        "better. Latency is for one row on one core.",
    )
    if sampled := [row for row in forest_rows(report) if row["rows used"] < row["rows available"]]:
        print_table(sampled, "These trained on a sample, to fit forest.memory_gb.")
