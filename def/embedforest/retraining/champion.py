"""What a registered version learned from, and the files that later retraining runs need of it."""

import json
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from embedforest import storage
from embedforest.model.model import Model
from embedforest.retraining.profiles import Period, Profile
from embedforest.retraining.window import Order
from embedforest.tables.times import epoch_seconds, epoch_unit_of
from embedforest.tracking.registry import accepted_columns, download_artifact, load

HISTORY_TAG, AS_OF_TAG, PROFILED_TAG = "history", "as_of", "profiled"
ARTIFACTS = "retraining"  # the MLflow artifact folder that holds the next four
AS_TRAINED, SEEN_ROWS, NETWORK, PROFILE = "model_before_catch_up", "seen_rows", "network", "profile.json"


@dataclass(frozen=True)
class History:
    """Times are those of `data.time` or of partitions, as `order` says. Without an order there are none."""

    order: Order = None
    newer_from: float = 0.0  # the oldest validation or test row
    trained_before: float = 0.0  # every training row is older
    trained_until: float = 0.0  # the newest validation row
    tested_until: float = 0.0  # the newest test row
    caught_up: bool = False
    network_recipe: str = ""  # if its network was saved for reuse: a digest of the settings that shape it
    network_from: float = 0.0  # `trained_before` of the retraining run that last trained that network from scratch

    @property
    def learned_until(self) -> float:
        return self.tested_until if self.caught_up else self.trained_until

    def tag(self) -> dict[str, str]:
        return {HISTORY_TAG: json.dumps(asdict(self) | {"format": 2})}

    @classmethod
    def of_tag(cls, tag: str, time_format: str | None) -> "History":
        """Format 1 has no `format` key, and kept times since 1970 in the log's own unit instead of in seconds."""
        saved = json.loads(tag)
        if saved.pop("format", 1) == 1 and saved["order"] == "time" and time_format is None:
            names = [name for name, value in saved.items() if isinstance(value, float) and value]
            times = np.array([saved[name] for name in names])
            if unit := epoch_unit_of(times):
                saved |= zip(names, epoch_seconds(times, "", unit).tolist(), strict=True)
        return cls(**saved)


def age_of(version: Any, as_of: datetime | None) -> timedelta:
    """Measured by the clock, or by the `--as-of` times if both runs were given one."""
    if as_of and AS_OF_TAG in version.tags:
        return as_of - datetime.fromisoformat(version.tags[AS_OF_TAG])
    return (as_of or datetime.now(UTC)) - datetime.fromtimestamp(version.creation_timestamp / 1_000, UTC)


@dataclass(frozen=True)
class Champion:
    version: str
    run_id: str
    model: Model
    history: History | None  # None for a version that was registered by hand
    scratch: str  # a local folder for downloads
    profiled: bool  # whether it kept a profile of its columns
    accepted: list[str]  # the columns whose changes were accepted for it or its predecessors

    @classmethod
    def of(cls, version: Any, scratch: str) -> "Champion":
        model, tag = load(f"models:/{version.name}/{version.version}"), version.tags.get(HISTORY_TAG)
        history = History.of_tag(tag, model.featuriser.inputs.time_format) if tag else None
        profiled, accepted = PROFILED_TAG in version.tags, accepted_columns(version)
        return cls(str(version.version), version.run_id, model, history, scratch, profiled, accepted)

    def profile(self) -> Profile:
        saved = storage.read_json(self.fetch(PROFILE))
        return {name: [Period(**period) for period in periods] for name, periods in saved.items()}

    def fetch(self, name: str) -> str:
        return download_artifact(self.run_id, f"{ARTIFACTS}/{name}", self.scratch, f"{name} of version {self.version}")
