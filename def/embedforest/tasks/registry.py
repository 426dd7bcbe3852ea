"""The tasks by name."""

from collections.abc import Mapping
from typing import Any

from embedforest.tasks.binary import Binary
from embedforest.tasks.multiclass import Multiclass
from embedforest.tasks.ranking import Ranking
from embedforest.tasks.regression import Regression
from embedforest.tasks.target import Target

TASKS: dict[str, type[Target]] = {each.task: each for each in (Binary, Multiclass, Regression, Ranking)}


def target_from_json(saved: Mapping[str, Any]) -> Target:
    return TASKS[saved["task"]](**{key: value for key, value in saved.items() if key != "task"})
