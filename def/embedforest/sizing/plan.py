"""Storage, memory and workers for each stage, from the pipeline file and the input's metadata.

Each formula adds up the arrays that its stage holds at once. `benchmarks/scale/run.py` sets them beside a real run.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow.parquet as pq

from embedforest import storage
from embedforest.datasets.key_counts import key_limit
from embedforest.datasets.parts import MAX_STOPPING_ROWS
from embedforest.datasets.shards import SAMPLE_ROWS
from embedforest.errors import InputError
from embedforest.factors.limits import EFFECT_ROWS, MAX_CATEGORIES, MAX_NUMBERS, row_limit
from embedforest.features import linear
from embedforest.features.folds import FOLDS, TIME_BUCKETS
from embedforest.features.rows import Inputs
from embedforest.sizing.budget import GB, PROCESS_BYTES, Fit
from embedforest.sizing.size_estimate import SizeEstimate
from embedforest.tables.sources import SourceFile

TASK_BYTES, TORCH_BYTES, DRIVER_BYTES = 0.45 * GB, 0.65 * GB, 1.0 * GB  # processes with their libraries loaded
SIDE_BYTES = 45  # a prepared row's label, weights, hashes and time
FACTOR_ROW_BYTES, FACTOR_ID_BYTES = 60, 96  # a row's label, score and gradient; an ID's vector in one pair
TOKEN_BYTES = 8  # for each byte of text
TEXT_RATIO, BINNED_RATIO = 0.45, 0.9  # as stored, of their size in memory


class StagePlan(NamedTuple):
    name: str
    stored: float  # bytes that stay until `clean`
    worker: float  # bytes of memory
    driver: float
    workers: str
    note: str = ""


def text_bytes(files: Sequence[SourceFile], inputs: Inputs) -> float:
    """A row's texts and IDs, by the footer of the largest file."""
    file = max(files, key=lambda file: file.rows)
    if file.text:
        return max(file.size / file.rows - 6 * (len(file.schema) - len(inputs.fields)), 8 * len(inputs.fields))
    with storage.reading(file.url) as content:
        footer = pq.read_metadata(content)
    group = max(map(footer.row_group, range(footer.num_row_groups)), key=lambda group: group.num_rows)
    sizes = dict.fromkeys(inputs.fields, 0.0)
    for chunk in map(group.column, range(group.num_columns)):
        for name in {chunk.path_in_schema, chunk.path_in_schema.partition(".")[0]} & sizes.keys():
            sizes[name] += chunk.total_uncompressed_size / group.num_rows - 4
    return sum(max(size, 8) for size in sizes.values())


def _machine_bytes(inputs: Inputs, rows: int, ids: float, pairs: int) -> float:
    """The driver's memory while it fits a factorisation machine to categories of so many IDs each."""
    columns = max(min(len(inputs.category), MAX_CATEGORIES) + min(len(inputs.number_names), MAX_NUMBERS), 1)
    rows, pairs = min(rows, row_limit(columns)), min(pairs, math.comb(len(inputs.category), 2) + 1)
    return DRIVER_BYTES + rows * (5 * columns + FACTOR_ROW_BYTES) + 2 * pairs * min(ids, rows / 2) * FACTOR_ID_BYTES


def stage_plans(size_estimate: SizeEstimate, text: float, available: float) -> Iterator[StagePlan]:
    pipeline, tabular, layout = size_estimate.pipeline, size_estimate.tabular, size_estimate.layout
    inputs, n_tabular, shard = tabular.inputs, len(tabular.columns), size_estimate.shard_rows
    rows, part = sum(size_estimate.rows.values()), size_estimate.part_rows(size_estimate.rows["train"])
    tasks, numbers = f"1 to {-(-rows // shard):,}", 4 * (len(inputs.number_names) + int(inputs.vector_kind.bounds[-1]))
    raw = text + 8 * len(inputs.fields) + numbers + SIDE_BYTES
    stored = rows * (TEXT_RATIO * text + BINNED_RATIO * numbers + 20)
    note = f"spills {stored * (2 if rows > 64 * shard else 1) * 1.5 / GB:,.1f} GB more while it runs"
    yield StagePlan("prepare", stored, TASK_BYTES + 5 * shard * raw, TASK_BYTES + 4 * shard * raw, tasks, note)

    if pipeline.features.training_only:
        driver = DRIVER_BYTES + 4 * raw * min(rows, EFFECT_ROWS)
        yield StagePlan("set_aside", stored, TASK_BYTES + 3 * shard * raw, driver, tasks)

    folds, terms = TIME_BUCKETS if pipeline.data.time else FOLDS, max(tabular.features_a_cross, 2)
    crosses = len(tabular.crosses) if pipeline.features.counting else len(inputs.category)
    keys = min(key_limit(pipeline.features.max_keys, folds, terms), size_estimate.rows["train"] * crosses)
    sums, index = 8 * keys * folds * terms, 16 << (2 * keys).bit_length()
    weights = 4 * min((folds + 1) * tabular.n_outputs << 21, linear.MAX_CELLS) if tabular.n_linear else 0
    tables = 4 * keys * (folds + 1) * tabular.features_a_cross + index + weights
    reading = part * (3 * raw + 24 * len(inputs.fields) + 32 * crosses)
    sample = min(part, SAMPLE_ROWS) * (raw + TOKEN_BYTES * text + 12 * n_tabular)
    driver = TASK_BYTES + sample + tables + max(sums + 60 * keys, 2 * weights + reading)
    yield StagePlan("features", tables, TASK_BYTES + reading + 1.4 * sums + index + 50 * keys, driver, tasks)

    binned = rows * (TEXT_RATIO * text + BINNED_RATIO * n_tabular + 10)
    worker = TASK_BYTES + tables + reading + 4 * part * n_tabular
    yield StagePlan("featurise", binned, worker, DRIVER_BYTES, tasks)

    examples = part * (2 * n_tabular + (2 + TOKEN_BYTES) * text + 48 * len(inputs.fields))
    worker = TORCH_BYTES + 4 * layout.table.nbytes + 2 * examples
    yield StagePlan("network", 2 * layout.table.nbytes, worker, DRIVER_BYTES, f"any ({pipeline.network.workers} set)")

    columns = n_tabular + layout.n_columns
    embedded = size_estimate.embedded_rows + min(size_estimate.rows["valid"], MAX_STOPPING_ROWS)
    worker = (
        TASK_BYTES
        + layout.table.nbytes
        + size_estimate.part_rows(size_estimate.embedded_rows) * (4 * columns + 3 * text)
    )
    yield StagePlan("embed", embedded * (0.7 * len(size_estimate.stack_bin_counts) + 10), worker, DRIVER_BYTES, tasks)

    for engine in dict.fromkeys(pipeline.forest.engine):
        sizes, budget = list(size_estimate.forests(engine)), (pipeline.forest.memory_gb or available / GB) * GB
        needed = [size.workers_needed(budget) for size in sizes]
        workers = f"{max(each or math.inf for each in needed):,} ({pipeline.forest.workers} set)"
        try:
            fits = [size.fit(available) for size in sizes]
            notes = [
                f"samples {fit.rows:,} rows" for fit, size in zip(fits, sizes, strict=True) if fit.rows < size.rows
            ]
            notes += ["streams from the workers' disks"] if any(fit.external for fit in fits) else []
        except InputError:
            fits, notes = [Fit(size.rows, False) for size in sizes], ["does not fit: training would be refused"]
        size, fit = max(zip(sizes, fits, strict=True), key=lambda pair: pair[0].worker_bytes(pair[1]))
        notes.append(f"{size.costs(fit.external).histograms / GB:,.2f} GB of histograms")
        yield StagePlan(engine, 0, size.worker_bytes(fit), DRIVER_BYTES, workers, "; ".join(notes))

    if inputs.category and tabular.n_outputs == 1 and pipeline.factors.enabled and pipeline.forest.rows == "held_out":
        driver = _machine_bytes(inputs, size_estimate.rows["train"], keys / crosses, pipeline.factors.pairs)
        yield StagePlan("factors", 0, 0, driver, "none")

    test_part = shard if pipeline.data.test else size_estimate.part_rows(size_estimate.rows["test"])
    worker = PROCESS_BYTES + 3 * layout.table.nbytes + test_part * (4 * columns + 3 * text)
    yield StagePlan("evaluate", 0, worker, DRIVER_BYTES + 1.6 * tables + 4 * layout.table.nbytes, tasks)
