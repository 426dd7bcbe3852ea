"""What a warm start, kept embeddings and caught-up counts each save, on a drifting synthetic log.

    python -m benchmarks.retraining.modes FOLDER [--rows 8000] [--ages 2] [--modes scratch warm keep]

One champion is trained. For each age, a retraining run so many days later runs in each mode against that champion.
Losses are on the following day, against the true click probabilities, so they carry no noise from labels.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import yaml

import embedforest
from benchmarks.retraining.drifting_log import date_of, drifting_day, write_day
from embedforest.reporting.tables import print_table
from embedforest.retraining.champion import AS_TRAINED, Champion
from embedforest.retraining.retrain import retrain
from embedforest.tables.synthetic import SyntheticLog
from embedforest.tracking.versions import Versions, rollback

WINDOW, NAME = 7, "drifting"


def expected_loss(model, day):
    labelled, predicted = day["click_probability"].to_numpy(), model.predict(day)
    return float(-np.mean(labelled * np.log(predicted) + (1 - labelled) * np.log1p(-predicted)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder; a later call reuses its log and champion")
    parser.add_argument("--rows", type=int, default=8_000, help="rows a day")
    parser.add_argument("--ages", type=int, nargs="+", default=[2], help="days since the champion's retraining run")
    parser.add_argument("--modes", nargs="*", default=["scratch", "warm", "keep"])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.folder)
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path.cwd()}/mlflow.db"
    days = [drifting_day(day, arguments.rows) for day in range(WINDOW + max(arguments.ages) + 1)]
    for day, table in enumerate(days):
        if not Path(f"log/date={date_of(day)}").exists():
            write_day("log", day, table)
    settings = SyntheticLog(1, 5).pipeline("log") | {"name": NAME, "retrain": {"window": f"P{WINDOW}D"}}
    settings["features"]["category"].append("offer_id")
    Path("pipeline.yaml").write_text(yaml.safe_dump(settings))

    retrain("pipeline.yaml", overrides=["retrain.network=warm"], as_of=date_of(WINDOW))
    first, results = embedforest.load(f"models:/{NAME}/1"), []
    for age in arguments.ages:
        following = days[WINDOW + age]
        results.append({"age": age, "network": "no retraining run", "loss": expected_loss(first, following)})
        for mode in arguments.modes:
            overrides = [f"retrain.network={mode}", "retrain.gate.max_relative_loss=200"]
            outcome = retrain("pipeline.yaml", overrides=overrides, as_of=date_of(WINDOW + age))
            champion, seconds = Champion.of(Versions(NAME).champion(), "."), outcome["report"]["seconds"]
            assert (outcome["status"], outcome["network"]) == ("promoted", mode)
            trained = embedforest.load(champion.fetch(AS_TRAINED)) if outcome["catch_up"]["applied"] else champion.model
            results.append(
                {
                    "age": age,
                    "network": mode,
                    "loss": expected_loss(champion.model, following),
                    "without catch-up": expected_loss(trained, following),
                    "network, s": seconds["network"],
                    "all stages, s": sum(seconds.values()),
                }
            )
            rollback(NAME)
    print_table(results, "Log loss on the day after each retraining run.")


if __name__ == "__main__":
    main()
