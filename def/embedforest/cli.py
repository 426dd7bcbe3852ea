"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import gc
import os
import signal
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from embedforest.errors import InputError, RunError
from embedforest.redaction import redacted

app = typer.Typer(
    help="Train Deep Embedding Forests on large logs, and serve them on CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
ModelLocation = Annotated[str, Argument(metavar="MODEL", help="A model folder, s3:// URL or models:/name@alias.")]
Source = Annotated[
    str, Argument(metavar="DATA", help="A Parquet, CSV or JSON Lines file, folder or glob, local or s3://.")
]
Header = Annotated[str, Option(help="Names for the columns of files without a header row: label,price,...")]
Workers = Annotated[int, Option(min=1, help="How many workers to use. Two or more run on Ray.")]
PipelineFile = Annotated[str, Argument(help="The pipeline file.")]
Overrides = Annotated[list[str] | None, Option("--set", help="Change a setting: forest.workers=2.")]
AsOf = Annotated[str | None, Option(help="End the window at this date or time (ISO 8601), not now.")]
RetrainingFolder = Annotated[
    str | None, Option(help="The folder for the lock and the work. By default, runs/NAME beside the pipeline file.")
]
Accepted = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Accept that this column is new, changed or gone. Repeatable.")
]
DEMO_ROWS = 60_000


@app.command()
def demo(out: Annotated[str, Option(help="Where the log and the model go.")] = "runs/demo") -> None:
    """Generate a click log and train on it."""
    from embedforest.tables.synthetic import SyntheticLog

    generate(out, DEMO_ROWS)
    train(f"{out}/pipeline.yaml", out)
    row = SyntheticLog(DEMO_ROWS).shard(0, 1).drop_columns(["click", "click_probability"]).to_pylist()[0]
    row = {name: round(value, 2) if isinstance(value, float) else value for name, value in row.items()}
    row["time"] = str(row["time"])
    tools = os.path.dirname(sys.executable)
    print(f"\nOpen the dashboard:\n\n  {tools}/embedforest dashboard\n")
    print(f"Score a row, in {sys.executable}:\n\n  import embedforest")
    print(f"  model = embedforest.load({out + '/model'!r})\n  model.predict_one({row!r})")


@app.command()
def init(
    source: Source,
    label: Annotated[str, Option(help="The column to predict.")],
    out: Annotated[str, Option(help="The pipeline file to write.")] = "pipeline.yaml",
    header: Header = "",
) -> None:
    """Write a pipeline file for a log, with its columns typed from a sample."""
    from embedforest.commands.init import write_pipeline

    write_pipeline(source, label, out, header.split(",") if header else ())
    print(f"Wrote {out}. Check it, then run: embedforest train {out} --out runs/first")


@app.command()
def train(
    pipeline: PipelineFile,
    out: Annotated[str, Option(help="The run's folder, local or s3://. Finished stages in it are reused.")],
    overrides: Overrides = None,
) -> None:
    """Train a model, leaving OUT/model, OUT/report.json and an MLflow run."""
    import embedforest

    embedforest.train(pipeline, out, overrides or ())


@app.command()
def plan(
    pipeline: PipelineFile,
    overrides: Overrides = None,
    memory_gb: Annotated[float | None, Option(min=0.1, help="Each worker's memory; by default this machine's.")] = None,
) -> None:
    """Estimate each stage's storage, memory and workers from the input's metadata."""
    from embedforest.commands.plan import plan_pipeline, print_plan
    from embedforest.spec import load_pipeline

    print_plan(plan_pipeline(load_pipeline(pipeline, overrides or ()), memory_gb))


@app.command()
def clean(out: Annotated[str, Argument(help="The run's folder, local or s3://.")]) -> None:
    """Remove a run's intermediate data. Its model and reports stay."""
    from embedforest.commands.clean import clean as remove_stages
    from embedforest.storage import absolute

    print(f"Freed {remove_stages(absolute(out)) / 1e6:,.1f} MB in {out}")


@app.command()
def predict(
    model: ModelLocation,
    source: Source,
    out: Annotated[str, Option(help="The Parquet file to write.")],
    keep: Annotated[list[str] | None, Option(help="An input column to copy to the output.")] = None,
    workers: Workers = 1,
    header: Header = "",
    explain: Annotated[bool, Option("--explain", help="Add each input column's contribution to the score.")] = False,
    history: Annotated[
        str | None, Option(metavar="LOG", help="Events for features.history: a file, folder or glob. It may hold DATA.")
    ] = None,
) -> None:
    """Score rows into a `prediction` column, in input order."""
    from embedforest.commands.predict import predict_files
    from embedforest.storage import absolute

    names, log = header.split(",") if header else (), absolute(history) if history else None
    rows = predict_files(model, absolute(source), absolute(out), keep or (), workers, names, explain, log)
    print(f"Wrote {rows:,} predictions to {out}")


@app.command()
def inspect(
    model: ModelLocation,
    top: Annotated[int, Option(min=1, help="How many columns and pairs to list.")] = 20,
    dump: Annotated[bool, Option("--dump", help="Print the whole model instead, one node per line.")] = False,
) -> None:
    """Summarise a model, and rank its input columns by gain and their pairs by frequency."""
    from embedforest.commands.inspect import inspect_model

    inspect_model(model, top, dump)


@app.command()
def serve(
    model: ModelLocation,
    host: Annotated[str, Option(help="Unless it is loopback, set a bearer token in EMBEDFOREST_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535)] = 8000,
    max_body_mb: Annotated[float, Option(min=0.001, help="Larger requests are refused.")] = 16,
    poll_seconds: Annotated[float, Option(min=0.1, help="How often to look for a new model.")] = 10,
    timeout_seconds: Annotated[float, Option(min=0.1, help="How long a client may take to send a request.")] = 30,
    state: Annotated[
        str | None,
        Option(envvar="EMBEDFOREST_STATE", help="Where the events of features.history are kept: a folder or redis://."),
    ] = None,
) -> None:
    """Score over HTTP, following the model as its alias moves or its folder is retrained."""
    from embedforest.serving import http

    token = os.environ.get(http.TOKEN_VARIABLE)
    http.serve(model, host, port, token, int(max_body_mb * 1e6), poll_seconds, timeout_seconds, state)


@app.command()
def benchmark(
    model: ModelLocation,
    source: Source,
    rows: Annotated[int, Option(min=1, help="How many rows to time.")] = 100_000,
) -> None:
    """Time a model on this machine by thread count, and log the table to MLflow."""
    from embedforest.commands.benchmark import benchmark_model
    from embedforest.storage import absolute

    benchmark_model(model, absolute(source), rows)


@app.command()
def compare(runs: Annotated[list[str], Argument(metavar="RUN...", help="MLflow run ids or run folders.")]) -> None:
    """Compare the losses of runs that share their test rows (the paper's table 5)."""
    from embedforest.commands import compare as comparison
    from embedforest.reporting.tables import print_table

    table = comparison.compare(runs)
    rows = [{key: f"{cell:.2f}" if isinstance(cell, float) else cell for key, cell in row.items()} for row in table]
    print_table(rows, "Test loss; deep_crossing in the first run = 100.")


@app.command()
def generate(
    out: Annotated[str, Argument(help="The folder for log/ and pipeline.yaml, local or s3://.")],
    rows: Annotated[int, Option(min=1)] = 1_000_000,
    dense: Annotated[int, Option(min=0, max=2_000, help="How many dense columns.")] = 8,
    seed: Annotated[int, Option(min=0)] = 0,
    workers: Workers = 1,
) -> None:
    """Write a synthetic sponsored-search log whose click probability is known."""
    from embedforest.commands.generate import generate as write_log
    from embedforest.storage import absolute
    from embedforest.tables.synthetic import SyntheticLog

    best = write_log(SyntheticLog(rows, dense, seed), absolute(out), workers)
    print(f"Wrote {rows:,} rows and a pipeline file to {out}. The best possible log loss is {best:.4f}.")


@app.command()
def dashboard(
    port: Annotated[int, Option(min=1, max=65_535)] = 5000,
    browser: Annotated[bool, Option(help="Open it in a browser.")] = True,
) -> None:
    """Open MLflow's dashboard on the runs in MLFLOW_TRACKING_URI, or else in this folder."""
    from embedforest.tracking.dashboard import open_dashboard

    raise typer.Exit(open_dashboard(port, browser))


@app.command()
def submit(
    pipeline: PipelineFile,
    address: Annotated[str, Option(help="The cluster's Jobs API, such as http://127.0.0.1:8265.")],
    out: Annotated[str | None, Option(help="The run's folder. By default, in the data's bucket.")] = None,
    overrides: Overrides = None,
    retrain: Annotated[bool, Option("--retrain", help="Run `retrain`, not `train`.")] = False,
    as_of: AsOf = None,
    detach: Annotated[bool, Option("--detach", help="Return once the job is accepted.")] = False,
    job_id: Annotated[str | None, Option(help="If a job has this id, follow it, or resume it if it failed.")] = None,
    shared_paths: Annotated[bool, Option("--shared-paths", help="Allow local paths, which every node mounts.")] = False,
) -> None:
    """Train on a Ray cluster: ship the pipeline and this package, stream the logs, and exit with the job's status."""
    from embedforest.jobs.submit import Job, submit

    job = Job(pipeline, overrides or (), out, retrain, as_of, shared_paths)
    raise typer.Exit(submit(job, address, job_id, detach))


@app.command()
def retrain(
    pipeline: PipelineFile,
    as_of: AsOf = None,
    out: RetrainingFolder = None,
    overrides: Overrides = None,
    accept: Accepted = None,
) -> None:
    """Train on the newest data, register the model, and make it the champion if it passes the gate."""
    from embedforest.retraining.retrain import retrain

    retrain(pipeline, out, overrides or (), as_of, accept or ())


@app.command()
def schedule(
    pipeline: PipelineFile,
    cron: Annotated[str | None, Option(help="Such as '0 3 * * *'. By default, retrain.cron.")] = None,
    timezone: Annotated[str | None, Option(help="Such as Europe/Paris. By default, retrain.timezone.")] = None,
    out: RetrainingFolder = None,
    overrides: Overrides = None,
) -> None:
    """Run `retrain` on a cron schedule, until stopped."""
    from embedforest.jobs.schedule import schedule

    schedule(pipeline, out, overrides or (), cron, timezone)


@app.command()
def rollback(
    name: Annotated[str | None, Argument(help="A pipeline file or a registered model; optional if only one.")] = None,
    to: Annotated[int | None, Option(min=1, help="Make this version the champion instead.")] = None,
    accept: Accepted = None,
) -> None:
    """Give the `champion` alias back to the version that had it before."""
    from embedforest.tracking.versions import rollback

    print(rollback(name, to, accept or ()))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped job releases its lock and workers
    gc.set_threshold(100_000)  # importing the libraries makes millions of objects, and none is garbage
    try:
        app()
    except Exception as error:
        from embedforest.storage import is_failure

        if not isinstance(error, InputError | RunError) and not is_failure(error):
            raise
        sys.exit(redacted(f"Error: {error}"))
    finally:
        gc.freeze()  # or the interpreter walks them all on its way out
