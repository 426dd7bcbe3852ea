"""The dashboard's plots, drawn from a report."""

import math
from collections.abc import Mapping
from typing import Any

from embedforest.tasks.registry import TASKS


def figures(report: Mapping[str, Any]) -> dict[str, Any]:
    """Matplotlib figures by name. They are made without pyplot, which would want a display and global state."""
    from matplotlib.figure import Figure

    drawn = {"learning_curves": _learning_curves, "loss_against_latency": _loss_against_latency}
    if any(entry.get("calibration") for entry in report["models"].values()):
        drawn["calibration"] = _calibration
    made = {name: Figure(figsize=(7.5, 4.6), dpi=110) for name in drawn}
    for name, draw in drawn.items():
        axes = made[name].subplots(gridspec_kw={"left": 0.11, "right": 0.97, "top": 0.92, "bottom": 0.12})
        draw(axes, report)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(framealpha=0.6)
    return made


def _label(report: Mapping[str, Any], name: str) -> str:
    return f"{name} (served)" if name == report["served"] else name


def _learning_curves(axes: Any, report: Mapping[str, Any]) -> None:
    """Epochs and rounds share an axis, on which each curve runs from its start to its end."""
    curves = {name: losses for name, losses in report["curves"].items() if losses and all(map(math.isfinite, losses))}
    for name, losses in curves.items():
        steps = max(len(losses) - 1, 1)
        axes.plot([100 * step / steps for step in range(len(losses))], losses, label=f"{name} ({steps:,} steps)")
    # The first steps would flatten the rest.
    low = min(map(min, curves.values()), default=0)
    high = max((max(losses[math.ceil(len(losses) / 20) :] or losses) for losses in curves.values()), default=1)
    axes.set_ylim(low - 0.05 * (high - low) - 1e-9, high + 0.25 * (high - low) + 1e-9)
    axes.set(title="Learning curves", xlabel="% of the steps", ylabel="training objective on validation rows")


def _loss_against_latency(axes: Any, report: Mapping[str, Any]) -> None:
    for number, (name, entry) in enumerate(report["models"].items()):
        if points := [point for point in report["loss_by_trees"] if point["model"] == name]:
            axes.plot(*([each[key] for each in points] for key in ("one_row_p50_us", "loss")), ".:", color=f"C{number}")
        at = entry["latency"]["one_row_p50_us"], entry["loss"]
        axes.plot(*at, "o", markersize=9, color=f"C{number}", label=_label(report, name))
    axes.set_xlim(left=0)
    axes.set(title="Loss against latency; dots are a forest with fewer trees", xlabel="µs for one row, median")
    axes.set_ylabel(f"test {report['loss']}")


def _calibration(axes: Any, report: Mapping[str, Any]) -> None:
    for name, entry in report["models"].items():
        keys = ("predicted", "observed", "standard_error")
        predicted, observed, errors = ([each[key] for each in entry["calibration"]] for key in keys)
        bars = [2 * error for error in errors] if name == report["served"] else None
        axes.errorbar(predicted, observed, bars, marker="o", markersize=4, linewidth=1, label=_label(report, name))
    axes.axline((predicted[0], predicted[0]), slope=1, color="grey", linestyle="--", linewidth=1)
    axes.set(title="Calibration on test rows; bars are two standard errors", xlabel="mean prediction")
    axes.set_ylabel("accuracy" if TASKS[report["task"]].output_per_class else "mean label")
