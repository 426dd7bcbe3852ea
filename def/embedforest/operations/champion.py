"""What a registered version learned from, and the files that later ticks need of it."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from embedforest.operations.window import Order
from embedforest.serving.model import Model
from embedforest.serving.registry import asking_mlflow
from embedforest.serving.saved import load

HISTORY_TAG = "history"
ARTIFACTS = "retraining"  # the folder of a tick's run that holds the next three
AS_TRAINED, SEEN_ROWS, NETWORK = "model_before_catch_up", "seen_rows", "network"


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
    network_from: float = 0.0  # `trained_before` of the tick that last trained that network from scratch

    @property
    def learned_until(self) -> float:
        return self.tested_until if self.caught_up else self.trained_until

    def tag(self) -> dict[str, str]:
        return {HISTORY_TAG: json.dumps(asdict(self))}


@dataclass(frozen=True)
class Champion:
    version: str
    run_id: str
    model: Model
    history: History | None  # None for a version that was registered by hand
    scratch: str  # a local folder for downloads

    @classmethod
    def of(cls, version: Any, scratch: str) -> "Champion":
        history = History(**json.loads(tag)) if (tag := version.tags.get(HISTORY_TAG)) else None
        model = load(f"models:/{version.name}/{version.version}")
        return cls(str(version.version), version.run_id, model, history, scratch)

    def fetch(self, name: str) -> str:
        with asking_mlflow(f"provide {name} of version {self.version}") as mlflow:
            return str(mlflow.MlflowClient().download_artifacts(self.run_id, f"{ARTIFACTS}/{name}", self.scratch))
