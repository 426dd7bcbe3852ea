"""The synthetic log as days that differ: offers come and go, and a column's effect turns round."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedforest import storage
from embedforest.tables.synthetic import DAYS, START, SyntheticLog

NEW_OFFERS, OFFER_DAYS = 25, 6  # a day; and how long each one runs
TURN = 0.12  # what a day adds to the weight of dense_4 in the logit


def drifting_day(day: int, rows: int, seed: int = 0) -> pa.Table:
    """Day 0 is the first. `click_probability` is the truth, not a feature."""
    table = SyntheticLog(DAYS * rows, 5, seed).shard(day * rows, (day + 1) * rows)
    rng = np.random.default_rng([seed, day, 1])
    offer = day * NEW_OFFERS + rng.integers(NEW_OFFERS * OFFER_DAYS, size=rows)
    quality = np.random.default_rng([seed, 2]).standard_normal(offer.max() + 1)
    steady = table["click_probability"].to_numpy().astype(np.float64)
    logit = np.log(steady / (1 - steady)) + 0.8 * quality[offer] + TURN * (day - DAYS / 2) * table["dense_4"].to_numpy()
    probability = 1 / (1 + np.exp(-logit))
    drawn = {"offer_id": offer, "click": (rng.random(rows) < probability).astype(np.int8)}
    columns = {name: table[name] for name in table.column_names}
    return pa.table(columns | drawn | {"click_probability": probability.astype(np.float32)})


def date_of(day: int) -> str:
    return str(START.astype("datetime64[D]") + day)


def write_day(folder: str, day: int, table: pa.Table) -> None:
    """As a Hive partition, with its marker written last."""
    with storage.writing(f"{folder}/date={date_of(day)}/part-0.parquet") as file:
        pq.write_table(table, file)
    with storage.writing(f"{folder}/date={date_of(day)}/_SUCCESS"):
        pass
