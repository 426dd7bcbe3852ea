"""The newest model at a location: a registry alias that moves, or a folder that is retrained."""

from typing import NamedTuple

from embedforest import storage
from embedforest.model.compatibility import Changes, breaking_changes, unaccepted
from embedforest.model.model import Model
from embedforest.model.saved import read_settings
from embedforest.tracking import registry
from embedforest.tracking.registry import MLFLOW_SCHEMES, Pinned, load


class HeldBack(NamedTuple):
    """A newer model that would break the present one's callers."""

    version: str
    changes: Changes


class Follower:
    """`current` is replaced in one assignment, by a model that has already scored, so no request waits or fails."""

    def __init__(self, location: str, state: str | None = None) -> None:
        self.location, self.state = location, state
        self.held_back: HeldBack | None = None
        newest = self._newest()
        self.current = self._warmed(load(newest.location, state=state)), newest.version

    def _newest(self) -> Pinned:
        if self.location.startswith(MLFLOW_SCHEMES):
            return registry.pinned(self.location)
        return Pinned(self.location, str(read_settings(storage.absolute(self.location)).get("checksum"))[:12])

    @staticmethod
    def _warmed(model: Model) -> Model:
        blank, scorer = dict.fromkeys(model.columns), model.for_timing()
        scorer.predict_one(blank)
        scorer.predict({name: [None] * 256 for name in blank})
        return model

    def refresh(self) -> None:
        """Switch to the newest model, unless it has a breaking change that the user hasn't accepted."""
        newest, held = self._newest(), self.held_back
        if newest.version == self.current[1]:
            self.held_back = None
            return
        if held and held.version == newest.version and unaccepted(held.changes, newest.accepted) == held.changes:
            return
        model = load(newest.location, state=self.state)
        if changes := unaccepted(breaking_changes(self.current[0], model), newest.accepted):
            self.held_back = HeldBack(newest.version, changes)
        else:
            self.current, self.held_back = (self._warmed(model), newest.version), None
