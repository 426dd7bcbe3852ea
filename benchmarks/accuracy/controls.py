"""What `features.training_only` and `features.monotone` gain and cost, on a generated log of auctions.

python -m benchmarks.accuracy.controls WORK [--rows 300000] [--seed 0]
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import spearmanr

import embedforest
from embedforest.reporting.tables import print_table

SLOTS, ADS, USERS, TEST_ROWS = 6, 2_000, 500, 30_000
COLUMNS = {"category": ["ad", "user"], "numeric": ["match", "bid"]}
SETTINGS = {
    "position left out": {},
    "position as a feature, sent as 1": {"numeric": ["match", "bid", "position"]},
    "training_only": {"training_only": ["position"]},
    "training_only and monotone": {"training_only": ["position"], "monotone": {"bid": "increasing"}},
}


def auctions(rows, seed):
    """A user looks at position k with probability 1/k, and then clicks with the probability `truth`.

    Ads are placed by a noisy estimate of that probability, and by their advertiser's budget.
    """
    rng = np.random.default_rng(seed)
    (quality, budget, *style), taste = rng.normal(size=(4, ADS)), rng.normal(size=(2, USERS))
    ad, user = (rng.random(rows) ** 2 * ADS).astype(int), rng.integers(USERS, size=rows // SLOTS).repeat(SLOTS)
    match, bid = rng.normal(size=rows), rng.lognormal(0, 0.5, rows)
    liking = (np.array(style)[:, ad] * taste[:, user]).sum(axis=0)
    score = 0.6 * quality[ad] + 0.4 * match + 0.3 * liking + 0.4 * np.log(bid) - 1.5
    placed = (score + 0.7 * budget[ad] + rng.normal(0, 0.6, rows)).reshape(-1, SLOTS)
    position = 1 + np.argsort(np.argsort(-placed)).ravel()
    columns = {"ad": ad, "user": user, "match": match, "bid": bid, "position": position, "truth": score}
    return pd.DataFrame(columns | {"click": rng.random(rows) < expit(score) / position})


def measured(name, work, test):
    data = {"train": work / "train.parquet", "test": work / "test.parquet", "label": "click"}
    out, started = work / str(time.time_ns()), time.process_time()
    report = embedforest.train({"data": data, "features": COLUMNS | SETTINGS[name]}, out)
    seconds, model, test = time.process_time() - started, embedforest.load(out / "model"), test.assign(position=1)
    swept = np.array([model.predict(test[:1_000].assign(bid=bid)) for bid in np.geomspace(0.2, 5, 50)])
    latency = report["models"][report["served"]]["latency"]
    return {
        "settings": name,
        "rank correlation with the truth": float(spearmanr(model.predict(test), test.truth)[0]),
        "rows that fall with the bid": float((np.diff(swept, axis=0) < 0).any(axis=0).mean()),
        "training s": round(seconds),
        "set_aside s": report["seconds"].get("set_aside", 0.0),
        "µs, one row": latency["one_row_p50_us"],
        "µs, batch": latency["batch_us"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=lambda path: Path(path).resolve())
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    os.chdir(options.work)
    log = auctions(options.rows // SLOTS * SLOTS + TEST_ROWS, options.seed)
    log[TEST_ROWS:].to_parquet("train.parquet")
    log[:TEST_ROWS].to_parquet("test.parquet")
    print_table([measured(name, options.work, log[:TEST_ROWS]) for name in SETTINGS])


if __name__ == "__main__":
    main()
