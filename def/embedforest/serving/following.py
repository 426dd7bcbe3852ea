"""The newest model at a location: a registry alias that moves, or a folder that is retrained."""

from embedforest import storage
from embedforest.serving import registry
from embedforest.serving.model import Model
from embedforest.serving.saved import MLFLOW_SCHEMES, load, read_settings


class Follower:
    """`current` is replaced in one assignment, by a model that has already scored, so no request waits or fails."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.current = self._warmed(*self._newest())

    def _newest(self) -> tuple[str, str]:
        if self.location.startswith(MLFLOW_SCHEMES):
            return registry.pinned(self.location)
        return self.location, str(read_settings(storage.absolute(self.location)).get("checksum"))[:12]

    @staticmethod
    def _warmed(location: str, version: str) -> tuple[Model, str]:
        model = load(location)
        blank = dict.fromkeys(model.columns)
        model.predict_one(blank)
        model.predict({name: [None] * 256 for name in blank})
        return model, version

    def refresh(self) -> bool:
        """Whether the model changed."""
        location, version = self._newest()
        if version == self.current[1]:
            return False
        self.current = self._warmed(location, version)
        return True
