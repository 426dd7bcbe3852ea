"""What the third step and the blends gain over two steps, and what they cost to serve.

    python -m benchmarks.accuracy.third_step DATA WORK [--sets NAME...] [--set SETTING...]

DATA is as for `accuracy.py`. Each set trains once, with `refine.enabled`; its report is kept in WORK. A gain is in
points of relative loss on the test rows, so more is better.
"""

import argparse
import json
import os
from pathlib import Path

import embedforest
from embedforest.reporting.tables import print_table

TWO_STEP = "two_step_lightgbm"
THIRD_STEP = {"fuzzy": "three_step_lightgbm", "hardened": "three_step_lightgbm_hardened"}
BLENDS = {name: name for name in ("linear", "leaf_linear", "blend", "segment_mix")}


def gains(models, names):
    two_step = models[TWO_STEP]["relative_loss"]
    return {title: f"{two_step - models[name]['relative_loss']:.2f}" for title, name in names.items() if name in models}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--set", nargs="+", default=[], dest="settings")
    options = parser.parse_args()
    data, work = options.data.resolve(), options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    third, blends = [], []
    for name in options.sets or sorted(path.parent.name for path in data.glob("*/pipeline.yaml")):
        if not (saved := work / name / "report.json").exists():
            embedforest.train(data / name / "pipeline.yaml", work / name, ["refine.enabled=true", *options.settings])
        report = json.loads(saved.read_text())
        models, fuzzy = report["models"], report["models"][THIRD_STEP["fuzzy"]]
        row = {"set": name, "relative": models[TWO_STEP]["relative_loss"]} | gains(models, THIRD_STEP)
        row["validation"] = f"{100 - 100 * fuzzy['valid_loss'] / models[TWO_STEP]['valid_loss']:.2f}%"
        for key in ("one_row_p50_us", "batch_us"):
            row[key] = f"{models[TWO_STEP]['latency'][key]:.1f} / {fuzzy['latency'][key]:.1f}"
        third.append(row | {"seconds": round(report["seconds"]["refine_lightgbm"]), "served": report["served"]})
        blends.append({"set": name} | gains(models, BLENDS))
    print_table(third, "Latency is two-step / fuzzy. Seconds are the third step's.")
    print_table(blends)


if __name__ == "__main__":
    main()
