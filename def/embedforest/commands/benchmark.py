"""A model's latency on this machine, by thread count (the paper's figure 3)."""

import platform

from embedforest.commands.predict import files_for
from embedforest.model.latency import measure_latency
from embedforest.reporting.tables import print_table
from embedforest.runtime.limits import local_cores
from embedforest.tables.sources import first_rows
from embedforest.tracking.registry import load
from embedforest.tracking.runs import log_table, mlflow_run

EXPERIMENT = "embedforest-benchmarks"


def benchmark_model(location: str, source: str, rows: int) -> None:
    model, cores = load(location), local_cores()
    files = files_for(model, source)
    table = first_rows(files, model.columns, rows)
    counts = sorted({cores, *(1 << power for power in range(cores.bit_length()))})
    results = [{"threads": threads} | measure_latency(model, table, threads) for threads in counts]
    print_table(results, f"µs a row over {table.num_rows:,} rows. embedding_us is T1 and forest_us is T2, in batch.")
    with mlflow_run(EXPERIMENT) as mlflow:
        mlflow.log_params({"model": location, "data": source, "rows": table.num_rows, "machine": platform.machine()})
        for threads, result in zip(counts, results, strict=True):
            mlflow.log_metrics(result, step=threads)
        log_table(mlflow.MlflowClient(), mlflow.active_run().info.run_id, results, "latency.json")
