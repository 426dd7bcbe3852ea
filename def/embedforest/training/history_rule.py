"""Choosing the rule of `features.history` from the pipeline and a sample."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from embedforest.datasets.clock import clock_of
from embedforest.errors import InputError
from embedforest.features.kinds.history import HistoryRule
from embedforest.history.events import EventTime
from embedforest.runtime.progress import say
from embedforest.spec import Pipeline
from embedforest.tables.columns import time_values
from embedforest.tables.sampling import spread_sample
from embedforest.tables.sources import SourceFile, naming
from embedforest.tables.times import calendar_format
from embedforest.tasks.multiclass import Multiclass
from embedforest.tasks.registry import TASKS

MAX_RATED_CLASSES = 4
# A count keeps growing for some half-lives after a log starts. Unless the training rows span so many, served rows
# would have larger counts than the model has ever seen.
HALF_LIVES_TO_SETTLE = 4


def with_history_columns(pipeline: Pipeline) -> Pipeline:
    """With the history's keys among the categories, and its values among the numeric columns."""
    features = pipeline.features
    if features.history is None:
        return pipeline
    listed = {
        "category": list(dict.fromkeys(features.category + features.history.keys)),
        "numeric": list(dict.fromkeys(features.numeric + features.history.values)),
    }
    return pipeline.model_copy(update={"features": features.model_copy(update=listed)})


def choose_history(
    pipeline: Pipeline, lists: Sequence[str], training: Sequence[SourceFile], every_file: Sequence[SourceFile]
) -> dict[str, Any] | None:
    """As `ReadingRules.history`. `lists` are the columns that hold lists of IDs."""
    data, settings, task = pipeline.data, pipeline.features.history, TASKS[pipeline.task]
    if settings is None or data.time is None:
        return None
    if wrong := [name for name in settings.keys if name in lists]:
        raise InputError(f"Column {wrong[0]!r} holds lists, but features.history.keys needs one ID a row. Remove it.")
    if not data.label_delay:
        say("History: data.label_delay is 0, so a row sees every earlier row's label. If labels come later, set it.")
    half_lives = sorted({half_life.total_seconds() for half_life in settings.half_lives})
    rule = HistoryRule(
        keys=settings.keys,
        values=settings.values,
        id=settings.id,
        time=data.time,
        epoch_unit=clock_of(pipeline.log, every_file).epoch_unit,
        label=data.label,
        impressions=data.impressions,
        label_kind="binary" if task.has_positive_class else "class" if task.classifies else "number",
        classes=[],
        label_delay=data.label_delay.total_seconds(),
        half_lives=half_lives,
        n_counts=1,
    )
    sample = spread_sample(training, [data.time, data.label], typed=False)
    with naming(data.train):
        values, plain = time_values(sample[data.time], data.time, data.time_format)
        if digits := calendar_format(values[plain]):
            raise InputError(
                f"Column {data.time!r} holds dates written as digits, but features.history needs real times. "
                f"Set data.time_format: '{digits}'."
            )
        times = EventTime(rule, data.time_format).values(sample, data.time)
        if rule.label_kind == "class":
            names, known = Multiclass.read_labels(sample[data.label], data.label)
            commonest = Counter(map(Multiclass.meaning, names.filter(known).to_pylist())).most_common(MAX_RATED_CLASSES)
            rule = replace(rule, classes=sorted(name for name, _ in commonest))
    known_times = times[np.isfinite(times)]
    span = np.ptp(np.quantile(known_times, [0.001, 0.999])) if len(known_times) else 0
    n_counts = sum(bool(HALF_LIVES_TO_SETTLE * half_life <= span) for half_life in half_lives)
    return asdict(replace(rule, n_counts=max(n_counts, 1)))
