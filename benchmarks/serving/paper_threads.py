"""The paper's figure 3: each model of a finished run, timed by thread count.

python -m benchmarks.serving.paper_threads PIPELINE OUT [--set SETTING ...]    # as it was trained, to reuse every stage
"""

import argparse

from threadpoolctl import threadpool_limits

from embedforest import storage
from embedforest.model.latency import measure_latency
from embedforest.reporting.tables import print_table
from embedforest.runtime.executor import local_cores
from embedforest.selection.candidates import Candidates
from embedforest.spec import load_pipeline
from embedforest.tables.sources import first_rows
from embedforest.training.checks import check_pipeline
from embedforest.training.pipeline import begin, open_run, train_stages

ROWS = 20_000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline")
    parser.add_argument("out", type=storage.absolute)
    parser.add_argument("--set", action="append", default=[])
    given = parser.parse_args()
    pipeline, files, inputs = check_pipeline(load_pipeline(given.pipeline, given.set))
    with open_run(pipeline, given.out) as run:
        candidates = Candidates(train_stages(run, begin(run, inputs, files)), pipeline.forest.rows)
    models = {"deep_crossing": candidates.baseline()}
    for engine in pipeline.forest.engine:
        (start,) = candidates.two_step(engine)
        models |= {f"two_step_{engine}": start} | candidates.three_step(engine, start)
    table, threads = first_rows(files["train"], inputs.columns, ROWS), range(1, local_cores() + 1)
    with threadpool_limits(1):
        rows = [
            {"model": name} | {f"µs, {n}": measure_latency(each.scorer, table, n)["batch_us"] for n in threads}
            for name, each in models.items()
        ]
    print_table(rows, f"A row, by threads, in a batch of {table.num_rows:,}.")


if __name__ == "__main__":
    main()
