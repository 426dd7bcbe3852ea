"""Refusing partitions that are half written, or whose volume or labels are far from their neighbours'.

The gate would miss these, since the newest partitions are its own test rows.
"""

import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa

from embedforest import storage
from embedforest.datasets.canonical import labels_of
from embedforest.retraining.partitions import Partition
from embedforest.spec import Pipeline
from embedforest.tables.columns import as_numbers
from embedforest.tables.sources import SourceFile, check_columns, first_rows, naming, partition_pieces, read_piece
from embedforest.tasks.classification import MAX_CLASSES
from embedforest.tasks.registry import TASKS
from embedforest.tasks.target import FoundLabels

BATCH_ROWS, THREADS = 262_144, 8
NEIGHBOURS = 14
STANDARD_ERRORS = 5  # a smaller difference may be chance, whatever its ratio
COMMON_SHARE = 0.1  # among many classes, a rarer one may come in bursts
MARKER = "_SUCCESS"
_UNFINISHED = re.compile(r"/(_temporary|\.spark-staging[^/]*)/|(\.inprogress[^/]*|\.tmp|\._COPYING_|\.partial)$")


def half_written(partitions: Sequence[Partition]) -> dict[str, str]:
    """The cause for each folder that a writer hasn't finished. A marker is needed if older folders have one."""

    def listing(folder: str) -> list[str]:
        fs, path = storage.locate(folder)
        return [name.removeprefix(path) for name in fs.find(path)]

    folders = [folder for partition in partitions for folder in partition.folders]
    with ThreadPoolExecutor(THREADS) as pool:
        listings = dict(zip(folders, pool.map(listing, folders), strict=True))
    marked = [any(name.endswith(f"/{MARKER}") for name in names) for names in listings.values()]
    first_marked = 0 if 2 * sum(marked) > len(marked) else [*marked, True].index(True)
    causes = {}
    for number, (folder, names) in enumerate(listings.items()):
        if unfinished := next(filter(_UNFINISHED.search, names), None):
            causes[folder] = f"{folder} is half written: it holds {unfinished.lstrip('/')}"
        elif number >= first_marked and not marked[number]:
            causes[folder] = f"{folder} is half written: it lacks the {MARKER} that other partitions have"
    return causes


def _tally(pipeline: Pipeline, middle: float, file: SourceFile) -> tuple[int, Counter[str]]:
    """A file's labelled rows, and its outcomes. Numbers count as two outcomes, either side of `middle`."""
    data, rows, outcomes = pipeline.data, 0, Counter[str]()
    columns = [name for name in (data.label, data.impressions) if name]
    for piece in (piece for job in partition_pieces([file], BATCH_ROWS) for piece in job):
        for table in read_piece(piece, columns, BATCH_ROWS):
            with naming(file.url):
                labels, known = labels_of(pipeline.log, table)
            rows += int(known.sum())
            if data.impressions:
                clicks, shown = (int(as_numbers(table[name], name)[known].sum()) for name in columns)
                outcomes.update({"clicked": clicks, "not clicked": shown - clicks})
            elif isinstance(labels, np.ndarray):
                above = int((labels[known] > middle).sum())
                outcomes.update({"above the usual median": above, "at most the usual median": int(known.sum()) - above})
            elif len(outcomes) <= MAX_CLASSES:
                found = labels.filter(known).value_counts()[: MAX_CLASSES + 1].to_pylist()
                outcomes.update({entry["values"]: entry["counts"] for entry in found})
    return rows, outcomes


def _middle(pipeline: Pipeline, files: Sequence[Sequence[SourceFile]]) -> float:
    if TASKS[pipeline.task].classifies:
        return 0.0
    label, filled = pipeline.data.label, [own for own in files if any(file.rows for file in own)]
    samples = [as_numbers(first_rows(own, [label], 1_000)[label], label) for own in filled[:: len(filled) // 32 + 1]]
    known = np.concatenate([[], *samples])
    return float(np.median(known[~np.isnan(known)])) if not np.isnan(known).all() else 0.0


def _outcome_counts(pipeline: Pipeline, tallies: Sequence[Counter[str]]) -> tuple[list[str], np.ndarray]:
    """The outcomes' names and their counts (partitions, outcomes). A binary label's spellings count as one."""
    total, data = sum(tallies, Counter[str]()), pipeline.data
    names = sorted(total)
    counts = np.array([[tally[name] for name in names] for tally in tallies], float)
    if TASKS[pipeline.task].has_positive_class and not data.impressions and len(names) > 2:
        target = TASKS[pipeline.task].of_labels(FoundLabels(data.label, total, positive=data.positive))
        return target.classes, counts @ np.eye(2)[target.encode(pa.chunked_array([names])).astype(int)]
    return names, counts


def _neighbours(partitions: Sequence[Partition], number: int) -> list[int]:
    """The nearest others, at the same hour of the day if there are enough, since traffic follows the clock."""
    own = partitions[number].start
    others = sorted(set(range(len(partitions))) - {number}, key=lambda k: (abs(partitions[k].start - own), k))
    alike = [k for k in others if partitions[k].start.hour == own.hour]
    return alike[:NEIGHBOURS] if len(alike) >= 2 else others[:4]


def _far_off(count: np.ndarray, expected: np.ndarray, ratio: float) -> np.ndarray:
    high, low = np.maximum(count, expected), np.minimum(count, expected)
    return (high > ratio * low) & (high - low > STANDARD_ERRORS * np.sqrt(high))


def anomalies(
    pipeline: Pipeline, partitions: Sequence[Partition], files: Sequence[Sequence[SourceFile]], sized: Sequence[bool]
) -> list[str]:
    """A message for each partition that is far from its neighbours' median. Only `sized` ones are judged by volume."""
    settings, label = pipeline.retrain, pipeline.data.label
    every_file = [file for own in files for file in own]
    check_columns(every_file, pipeline.data.columns)
    with ThreadPoolExecutor(THREADS) as pool:
        results = pool.map(partial(_tally, pipeline, _middle(pipeline, files)), every_file)
        by_partition = [[next(results) for _ in own] for own in files]
    rows = np.array([sum(count for count, _ in own) for own in by_partition], float)
    names, counts = _outcome_counts(pipeline, [sum((t for _, t in own), Counter[str]()) for own in by_partition])
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    causes = []
    for number, partition in enumerate(partitions):
        if partition.start.date() in settings.accept or not (peers := _neighbours(partitions, number)):
            continue
        usual_rows, usual = np.median(rows[peers]), np.median(shares[peers], axis=0)
        # An outcome that the median partition lacks may merely be rare.
        usual = np.where(usual > 0, usual, counts[peers].sum(axis=0) / max(counts[peers].sum(), 1))
        size = min(counts[number].sum(), counts[peers].sum())  # a comparison is as sure as its smaller side
        off = _far_off(shares[number] * size, usual * size, settings.max_label_ratio)
        off &= (len(names) <= 2) | (np.maximum(shares[number], usual) >= COMMON_SHARE)
        if sized[number] and _far_off(rows[number], usual_rows, settings.max_volume_ratio):
            causes.append(
                f"{partition.name} has {rows[number]:,.0f} labelled rows, where its neighbours have {usual_rows:,.0f} "
                f"(retrain.max_volume_ratio is {settings.max_volume_ratio:g})"
            )
        elif off.any():
            worst = int(np.flatnonzero(off)[-1])
            causes.append(
                f"{partition.name} has a label rate of {shares[number, worst]:.2%}, where its neighbours have "
                f"{usual[worst]:.2%} ({label} is {names[worst]}; "
                f"retrain.max_label_ratio is {settings.max_label_ratio:g})"
            )
    return causes
