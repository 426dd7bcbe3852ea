"""Where a job keeps its work when it is given no `--out`."""

import os
import re

from embedforest import storage
from embedforest.spec import Pipeline


def default_out(pipeline: Pipeline, file: str, on_cluster: bool) -> str:
    """It doesn't depend on the current folder, so every caller meets the same lock.

    A cluster's nodes can all reach the data's bucket, where the underscore keeps the work from being read as data.
    """
    name = re.sub(r"[^\w-]", "_", pipeline.name)
    if on_cluster and not storage.is_local(pipeline.data.train):
        return "/".join([*pipeline.data.train.split("/")[:3], "_embedforest", name])
    return storage.absolute(f"runs/{name}", os.path.dirname(storage.absolute(file)))


def retraining_folder(pipeline: Pipeline, file: str, out: str | None) -> str:
    return storage.absolute(out) if out else default_out(pipeline, file, "RAY_ADDRESS" in os.environ)
