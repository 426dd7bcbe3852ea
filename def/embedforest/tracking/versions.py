"""A pipeline's registered model: a version for each retraining run, the `champion` alias, and rollback.

The registry is the only record of what has been done, so a run on another machine, or after a crash, sees it too.
"""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from embedforest.errors import InputError
from embedforest.model.compatibility import ACCEPTED_TAG, breaking_changes, unaccepted
from embedforest.spec import load_pipeline
from embedforest.tracking.registry import asking_mlflow, load, quiet_mlflow

ALIAS = "champion"
# A version's tags. `PROMOTED` is "pending" from the gate's verdict until the alias has moved.
DATA_KEY, PROMOTED, REPLACES, ROLLED_BACK = "tick", "promoted", "replaces", "rolled_back"
NOBODY = "none"
_asking = asking_mlflow("provide the model registry")  # as a decorator


def registered_name(name: str) -> str:
    """Without the characters that MLflow refuses, or that would break a `models:/` URI."""
    return re.sub(r"[/:@?#%]", "-", name)


class Versions:
    @_asking
    def __init__(self, name: str) -> None:
        self.mlflow, self.name = quiet_mlflow(), registered_name(name)
        self.client = self.mlflow.MlflowClient()

    @_asking
    def champion(self) -> Any:
        try:
            number = self.client.get_registered_model(self.name).aliases.get(ALIAS)
        except self.mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return self.client.get_model_version(self.name, number) if number else None

    @_asking
    def of_data(self, key: str) -> Any:
        found = [
            each for each in self.client.search_model_versions(f"tags.{DATA_KEY} = '{key}'") if each.name == self.name
        ]
        return min(found, key=lambda version: int(version.version), default=None)

    @_asking
    def register(self, model_uri: str, run_id: str, tags: Mapping[str, str], description: str) -> Any:
        """This run's version. If a machine with another lock folder registered one first, ours is withdrawn."""
        try:
            self.client.create_registered_model(self.name)
        except self.mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        if first := self.of_data(tags[DATA_KEY]):
            return first
        model_id = model_uri.removeprefix("models:/")
        self.client.create_model_version(self.name, model_uri, run_id, tags, description=description, model_id=model_id)
        first = self.of_data(tags[DATA_KEY])
        for twin in self.client.search_model_versions(f"run_id = '{run_id}'"):  # a retried request may make two
            if twin.name == self.name and twin.version != first.version:
                self.client.delete_model_version(self.name, twin.version)
        return first

    @_asking
    def settle(self, version: Any) -> bool:
        """Move the alias to a version that passed the gate, unless the champion that it was judged against has gone."""
        if version.tags.get(PROMOTED) == "pending":
            holder = str(champion.version) if (champion := self.champion()) else NOBODY
            promoted = holder in (version.tags[REPLACES], str(version.version)) and ROLLED_BACK not in version.tags
            if promoted:
                self.client.set_registered_model_alias(self.name, ALIAS, version.version)
            outcome = "yes" if promoted else "no: the champion changed during the retraining run"
            self.client.set_model_version_tag(self.name, version.version, PROMOTED, outcome)
            return promoted
        return version.tags.get(PROMOTED) == "yes"


def _only_model(client: Any) -> str:
    names = [model.name for model in client.search_registered_models(max_results=1_000) if ALIAS in model.aliases]
    if len(names) != 1:
        listed = f": {', '.join(names)}" if names else ""
        raise InputError(f"{len(names)} registered models have a {ALIAS}{listed}. Give a pipeline file or a name.")
    return str(names[0])


def _what_servers_wait_for(name: str, holder: str, wanted: str, accept: Sequence[str]) -> str:
    with suppress(InputError):  # a damaged champion is a reason to roll back
        old, new = (load(f"models:/{name}/{version}") for version in (holder, wanted))
        if changes := unaccepted(breaking_changes(old, new), accept):
            flags = " ".join(f"--accept {shlex.quote(column)}" for column in [*accept, *changes])
            return (
                f"\nServers of version {holder} hold it back: {'; '.join(changes.values())}. "
                f"Once callers are ready, run: embedforest rollback {shlex.quote(name)} --to {wanted} {flags}"
            )
    return ""


def rollback(name: str | None = None, to: int | None = None, accept: Sequence[str] = ()) -> str:
    """Give the alias to the version that the champion replaced, or to version `to`. `name` may be a pipeline file.

    `accept` names the columns that running servers may start to ask their callers for.
    """
    if name and (name.endswith((".yaml", ".yml")) or os.path.isfile(name)):
        name = load_pipeline(name).name
    with asking_mlflow("roll back") as mlflow:
        versions = Versions(name or _only_model(mlflow.MlflowClient()))
        client, name, champion = versions.client, versions.name, versions.champion()
        holder = str(champion.version) if champion else NOBODY
        if to is None and champion is None:
            raise InputError(f"No registered model {name!r} has a {ALIAS}. Check the name and MLFLOW_TRACKING_URI.")
        wanted = str(to or champion.tags.get(REPLACES, NOBODY))
        if wanted == NOBODY:
            raise InputError(f"Version {holder} of {name} replaced no other {ALIAS}. Choose a version with --to.")
        if to is not None and wanted != holder:
            client.set_model_version_tag(name, wanted, REPLACES, holder)
        client.set_model_version_tag(name, wanted, ACCEPTED_TAG, json.dumps(list(accept)))
        client.set_registered_model_alias(name, ALIAS, wanted)
        if champion and wanted != holder:
            client.set_model_version_tag(name, holder, ROLLED_BACK, f"to version {wanted}")
    waiting = _what_servers_wait_for(name, holder, wanted, accept) if holder not in (NOBODY, wanted) else ""
    return f"The {ALIAS} of {name} is now version {wanted}; it was {holder}.{waiting}"
