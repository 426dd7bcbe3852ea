"""Refusing a log whose classes have other names than the champion's, since only the user knows which is which."""

import shlex
from collections.abc import Sequence

from embedforest.datasets.canonical import labels_of
from embedforest.errors import InputError
from embedforest.model.compatibility import unaccepted
from embedforest.retraining.window import Window
from embedforest.spec import Pipeline
from embedforest.tables.sampling import spread_sample
from embedforest.tables.sources import check_columns
from embedforest.tasks.classification import MAX_CLASSES
from embedforest.tasks.registry import TASKS
from embedforest.tasks.target import Target


def sampled_classes(pipeline: Pipeline, window: Window) -> list[str]:
    """A rare class may be missed, so the prepared rows are checked again."""
    data, files = pipeline.data, [file for found in window.files.values() for file in found]
    if not TASKS[pipeline.task].classifies or data.impressions:
        return []
    check_columns(files, [data.label])
    labels, known = labels_of(pipeline.log, spread_sample(files, [data.label]))
    return list(labels.filter(known).unique()[: MAX_CLASSES + 1].to_pylist())


def require_known_classes(pipeline: Pipeline, champion: Target, classes: Sequence[str]) -> None:
    label = pipeline.data.label
    if champion.task != pipeline.task or not champion.renamed(classes):
        return
    if unaccepted({label: "renamed"}, pipeline.retrain.gate.accept_columns):
        positive = "set data.positive to the class to predict, and " if champion.has_positive_class else ""
        raise InputError(
            f"Label column {label!r} has classes that the champion doesn't know, so the two models can't be compared. "
            f"Restore the old names throughout the window. Or, if they were renamed on purpose, {positive}"
            f"run retrain with --accept {shlex.quote(label)}."
        )
