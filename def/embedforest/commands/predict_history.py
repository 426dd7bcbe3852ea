"""The log of `predict --history`."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from embedforest import storage
from embedforest.datasets.history.replay import JobHistory
from embedforest.datasets.history.scoring import PlainWorkers, scoring_history
from embedforest.datasets.shuffle import SHARD_ROWS
from embedforest.errors import InputError
from embedforest.model.model import Model
from embedforest.runtime.executor import Executor
from embedforest.runtime.progress import Progress
from embedforest.tables.listing import would_list
from embedforest.tables.sources import Piece, SourceFile, check_columns, find_files, partition_pieces


def log_files(model: Model, log: str, out: str, header: Sequence[str]) -> list[SourceFile]:
    columns = model.live_history.rule.event_columns
    files = find_files(log, expected=columns, headers=[*filter(None, [header]), *model.featuriser.inputs.headers])
    check_columns(files, columns)
    if would_list(log, out):
        raise InputError(f"--out {out} is one of the files of --history, or would become one. Choose another place.")
    return files


@contextmanager
def replaying(
    model: Model,
    log: list[SourceFile] | None,
    jobs: list[list[Piece]],
    out: str,
    executor: Executor,
    progress: Progress,
) -> Iterator[Sequence[JobHistory | None]]:
    """Each job's history, if there is a log. The files lie beside `out`, which all workers can reach."""
    if log is None or not jobs:
        yield [None] * len(jobs)
        return
    workers = PlainWorkers(executor, f"{out.rpartition('/')[0]}/.history-{uuid.uuid4().hex}", progress)
    try:
        yield scoring_history(workers, model.live_history, partition_pieces(log, SHARD_ROWS), jobs)
    finally:
        storage.remove(workers.folder)
