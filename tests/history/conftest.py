import subprocess
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import redis

import embedforest
from embedforest.datasets.parts import matrix_of, parts_of
from embedforest.spec import load_pipeline
from tests.conftest import QUICK, free_port

DAY, START = 86_400, 1_600_000_000
DELAY = 2 * DAY
FEATURES = {"timestamp": ["at"], "history": {"keys": ["card", "shop"], "values": ["amount"]}}


def card_log(rows, days, seed=0):
    """Payments in the order of time, of which many share a minute. Shops are compromised for ten days at a time, and
    a payment far above its card's usual amount is a fraud too.
    """
    rng = np.random.default_rng(seed)
    seconds = np.sort(rng.integers(days * DAY // 60, size=rows)) * 60
    card, shop, stolen = rng.integers(200, size=rows), rng.integers(100, size=rows), rng.random(rows) < 0.03
    amount = np.exp(rng.normal(3, 1.5, 200))[card] * rng.uniform(0.8, 1.2, rows) * np.where(stolen, 4, 1)
    compromised = (rng.random((100, days // 10 + 2)) < 0.08)[shop, (seconds // DAY + shop % 10) // 10]
    return pa.table(
        {
            "at": pa.array(START + seconds, pa.timestamp("s")),
            "card": pa.array([f"C{each}" for each in card], mask=rng.random(rows) < 0.01),
            "shop": shop,
            "amount": pa.array(amount.round(2), mask=rng.random(rows) < 0.01),
            "y": (stolen | compromised).astype(np.int8),
        }
    )


def seconds_of(table):
    return table["at"].cast(pa.timestamp("s")).cast(pa.int64()).to_numpy()


def plain_features(events, rows, rule):
    """The definitions in docs/how-to/history.md, one row at a time. `events` has no copies, and labels as numbers."""
    half_lives, found = np.array(rule.half_lives), []
    times, labels = seconds_of(events), events["y"].cast(pa.float64()).to_numpy()
    columns = {name: events[name].to_numpy() for name in rule.keys}
    values = {name: events[name].cast(pa.float32()).to_numpy().astype(float) for name in rule.values}

    def means(which, of):
        which = which & ~np.isnan(of)
        if not which.any():
            return np.full(len(half_lives), np.nan)
        weights = 0.5 ** ((times[which].max() - times[which]) / half_lives[:, None])
        return weights @ of[which] / weights.sum(axis=1)

    def since(now, which):
        return now - times[which].max() if which.any() else np.nan

    for now, row in zip(seconds_of(rows), rows.to_pylist(), strict=True):
        found.append([])
        for key in rule.keys:
            earlier = (columns[key] == row[key]) & (times < now)
            own = [*(0.5 ** ((now - times[earlier]) / half_lives[: rule.n_counts, None])).sum(1), since(now, earlier)]
            for name in rule.values:
                value, mean = float(np.float32(row[name])), means(earlier, values[name])
                variance = max(means(earlier, values[name] ** 2)[-1] - mean[-1] ** 2, (mean[-1] / 1_000) ** 2)
                own += [*value / mean, *mean[:-1] / mean[-1], (value - mean[-1]) / np.sqrt(variance)]
            known = earlier & (times < now - rule.label_delay)
            if rule.label_kind == "binary":
                own += [
                    *means(known, np.nan_to_num(labels)),
                    *(since(now, known & y) for y in (labels > 0, ~(labels > 0))),
                ]
            elif rule.label_kind == "number":
                own += [*means(known, labels)]
            for name in rule.classes:
                own += [*means(known, np.where(np.isnan(labels), np.nan, labels == int(name)))]
            found[-1] += [np.nan] * len(own) if row[key] is None else own
    return np.array(found)


def stored_rows(prepared, log):
    """The places in the log of the rows that were prepared, and their history. Times and amounts tell rows apart."""
    rows = pa.concat_tables(part.read() for part in parts_of(prepared, "train", "valid", "test"))
    numbers = matrix_of(rows, "numbers", np.float32)
    amounts = log["amount"].cast(pa.float32()).to_numpy()
    shops = [int(shop) for shop in rows["field_1"].to_pylist()]
    places = {
        each: k for k, each in enumerate(zip(seconds_of(log), map(str, amounts), log["shop"].to_pylist(), strict=True))
    }
    own = [places[each] for each in zip(rows["time"].to_numpy(), map(str, numbers[:, 0]), shops, strict=True)]
    return np.array(own), numbers[:, prepared.inputs.n_own_numbers :]


def card_pipeline(train):
    data = {"train": train, "label": "y", "time": "at", "label_delay": DELAY, "shard_rows": 4_000}
    return load_pipeline({"name": "cards", "data": data, "features": FEATURES}, QUICK)


def assert_same_features(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="session")
def cards(tmp_path_factory, tracking_uri):
    """A run on the first 60 days of a log of 70: its folder, its report, and the rows before and after."""
    folder, log = tmp_path_factory.mktemp("cards"), card_log(14_000, 70)
    known = int(np.searchsorted(seconds_of(log), START + 60 * DAY))
    (folder / "log").mkdir()
    pq.write_table(log[:known], folder / "log/known.parquet", row_group_size=2_000)
    pq.write_table(log[known:], folder / "log/later.parquet")
    report = embedforest.train(card_pipeline(folder / "log/known.parquet").model_dump(), folder / "out")
    return folder, report, log[:known], log[known:]


@pytest.fixture(scope="session")
def expected(cards):
    """The later rows' predictions, once all of them have been observed."""
    model = embedforest.load(cards[0] / "out/model")
    model.observe(cards[3])
    return model.predict(cards[3])


@pytest.fixture
def model(cards):
    return embedforest.load(cards[0] / "out/model")


@pytest.fixture
def redis_server(tmp_path):
    """The URL of a real server on loopback, and its process."""
    port = free_port()
    settings = ["--bind", "127.0.0.1", "--port", str(port), "--dir", tmp_path, "--save", ""]
    with subprocess.Popen(["redis-server", *settings], stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 30
            while True:
                try:
                    redis.Redis("127.0.0.1", port).ping()
                    break
                except redis.ConnectionError:
                    assert time.monotonic() < deadline, "redis-server didn't start"
                    time.sleep(0.02)
            yield f"redis://127.0.0.1:{port}/0", process
        finally:
            process.kill()
