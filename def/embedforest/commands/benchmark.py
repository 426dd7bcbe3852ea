"""A model's latency on this machine, by thread count (the paper's figure 3)."""

import platform

from embedforest.commands.predict import files_for
from embedforest.model.latency import measure_latency
from embedforest.reporting.tables import print_table
from embedforest.runtime.limits import local_cores
from embedforest.tables.sources import first_rows
from embedforest.tracking.registry import load
from embedforest.tracking.runs import log_benchmark


def benchmark_model(location: str, source: str, rows: int) -> None:
    model, cores = load(location), local_cores()
    files = files_for(model, source)
    table = first_rows(files, model.columns, rows)
    counts = sorted({cores, *(1 << power for power in range(cores.bit_length()))})
    results = [{"threads": threads} | measure_latency(model, table, threads) for threads in counts]
    print_table(results, f"µs per row, on {table.num_rows:,} rows. embedding_us and forest_us are timed in batch.")
    settings = {"model": location, "data": source, "rows": table.num_rows, "machine": platform.machine()}
    log_benchmark(settings, results)
