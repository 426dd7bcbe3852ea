"""A synthetic log through the local cluster: each stage's time, memory and storage, beside what `plan` says.

    python -m benchmarks.scale.run FOLDER --rows 36000000 --shape narrow --set network.epochs=1

The objects stay in FOLDER, so the same command resumes, or prints a finished run's table again.
"""

import argparse
import json
from pathlib import Path

from benchmarks.scale.common import (
    NARROW_SHAPE,
    PAPER_SHAPE,
    S3,
    LocalCluster,
    embedforest,
    generated,
    sets,
    stage_folders,
    stored_bytes,
)
from embedforest import storage
from embedforest.commands.plan import plan_pipeline
from embedforest.reporting.tables import print_table
from embedforest.spec import load_pipeline

PLAN_TOLERANCE = 0.25


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, required=True)
    parser.add_argument("--shape", choices=["narrow", "paper"], required=True)
    parser.add_argument("--workers", type=int, default=2, help="one-CPU nodes beside the head")
    parser.add_argument("--pipeline", help="a pipeline file to use instead of the log's own and the shape's settings")
    parser.add_argument("--held-out", type=int, nargs=2, help="rows of separate validation and test logs")
    parser.add_argument("--set", action="append", default=[])
    given = parser.parse_args()
    dense, settings = (300, PAPER_SHAPE) if given.shape == "paper" else (8, NARROW_SHAPE)
    settings = [*([] if given.pipeline else settings), f"network.workers={given.workers}"]
    settings += [f"forest.workers={given.workers}", *given.set]
    name = f"{given.shape}-{given.rows}"
    with LocalCluster(given.folder, [0] + [1] * given.workers):
        pipeline, out = generated(f"{S3}/{name}", given.rows, dense, 2), f"{S3}/run-{name}-{given.workers}"
        for seed, (split, rows) in enumerate(zip(("valid", "test"), given.held_out or (), strict=False)):
            generated(f"{S3}/{name}-{split}", rows, dense, seed)
            settings.append(f"data.{split}={S3}/{name}-{split}/log")
        pipeline, settings = given.pipeline or pipeline, [*settings, f"data.train={S3}/{name}/log"]
        if not storage.exists(f"{out}/report.json"):
            embedforest("train", pipeline, "--out", out, *sets(settings))
        report, folders = storage.read_json(f"{out}/report.json"), stage_folders(out)
        planned = {stage.name: stage for stage in plan_pipeline(load_pipeline(pipeline, settings))}
        rows = []
        for stage, peak in report["peak_bytes"].items():
            row = {"stage": stage, "seconds": round(report["seconds"][stage])}
            row |= {"stored GB": stored_bytes(folders[stage]) / 1e9 if stage in folders else 0.0}
            row |= {f"{role} GB": size / 1e9 for role, size in peak.items()}
            if plan := planned.get(stage):
                row |= {"plan: stored": plan.stored / 1e9, "plan: driver": plan.driver / 1e9}
                ratio = plan.worker / peak["worker"]
                row |= {"plan: worker": plan.worker / 1e9, "within 25%": str(abs(ratio - 1) <= PLAN_TOLERANCE)}
            rows.append(row)
        print_table(rows, f"{given.rows:,} rows, {given.workers} worker(s)")
        (given.folder / f"{name}-{given.workers}.json").write_text(json.dumps(report | {"stages": rows}))
        fs, path = storage.locate(f"{out}/model")
        fs.get(path + "/", str(given.folder / f"{name}-model"), recursive=True)


if __name__ == "__main__":
    main()
