"""Which partitions a retraining run takes, and which it refuses."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedforest import InputError
from embedforest.jobs.schedule import next_firing
from embedforest.retraining.partitions import Log
from embedforest.retraining.window import inspect_window, parse_time, split_window, take_window
from embedforest.spec import Retrain, load_pipeline

DAYS = [datetime(2024, 2, 24) + timedelta(day) for day in range(10)]


@pytest.mark.parametrize(
    "layout",
    [
        "date=%Y-%m-%d",
        "dt=%Y%m%d/country=fr",
        "campaign=20190101/ds=%Y-%m-%d",
        "year=%Y/month=%-m/day=%-d",
        "at=%Y-%m-%d 00%%3A00%%3A00",
    ],
)
def test_a_window_ends_with_the_last_whole_partition(layout):
    log = Log("s3://logs", sorted(f"s3://logs/{day.strftime(layout)}/0.parquet" for day in DAYS))
    window = log.window(Retrain(window="P3D"), datetime(2024, 3, 2, 23, 59, tzinfo=UTC))
    assert [partition.start for partition in window] == DAYS[4:7]
    assert len(log.window(Retrain(window="P30D"), datetime(2024, 3, 2, tzinfo=UTC))) == 7


def test_hours_follow_the_logs_clock_through_summer_time():
    zone, start = ZoneInfo("Europe/Paris"), datetime(2024, 3, 30, 20, tzinfo=UTC)
    hours = [(start + timedelta(hours=hour)).astimezone(zone) for hour in range(10)]
    log = Log("log", [f"log/dt={hour:%Y-%m-%d}/hour={hour:%H}/0.parquet" for hour in hours])
    window = log.window(Retrain(window="PT5H", partition_timezone=zone), hours[8])
    assert [partition.start.hour for partition in window] == [1, 3, 4, 5]


def test_months_and_weeks_are_partitions_too():
    months = Log("log", [f"log/month={month}/0.csv" for month in ("2023-11", "2023-12", "2024-01", "2024-02")])
    assert [p.start.month for p in months.window(Retrain(window="P62D"), datetime(2024, 2, 9, tzinfo=UTC))] == [12, 1]
    weeks = Log("log", [f"log/week=2024-01-{day:02}/0.csv" for day in (1, 8, 15, 29)])
    with pytest.raises(InputError, match="missing 1 of its 3 partitions: 2024-01-22"):
        weeks.window(Retrain(window="P21D"), datetime(2024, 2, 6, tzinfo=UTC))


def write(folder, day, labels):
    (partition := folder / f"date=2024-01-{day:02}").mkdir(exist_ok=True)
    pq.write_table(pa.table({"x": np.arange(len(labels)), "y": labels}), partition / "0.parquet")
    (partition / "_SUCCESS").touch()
    return partition


def labels(rows=2_000, rate=0.2):
    return (np.arange(rows) < rate * rows).astype(int)


@pytest.fixture
def take(tmp_path):
    """Eight sound days, and a function that takes and inspects the last five."""
    for day in range(1, 9):
        write(tmp_path, day, labels())

    def take(*overrides, as_of="2024-01-09"):
        settings = {"data": {"train": tmp_path, "label": "y"}, "retrain": {"window": "P5D"}}
        pipeline = load_pipeline(settings, overrides)
        window = take_window(pipeline, as_of and parse_time(as_of, pipeline))
        inspect_window(pipeline, window)
        return pipeline, window

    return take


def days_of(window):
    return [partition.start.day for partition in window[1].partitions]


def test_late_labels_delay_the_window_and_files_outside_it_are_never_opened(take, tmp_path):
    (tmp_path / "date=2024-01-08/0.parquet").write_bytes(b"PAR1 cut short")
    assert days_of(take("retrain.delay=PT1H")) == [3, 4, 5, 6, 7]
    assert days_of(take("data.time=x", "data.label_delay=P2D")) == [2, 3, 4, 5, 6]


DAMAGE = {
    "is missing 1 of its 5 partitions: 2024-01-07": lambda day: (day / "0.parquet").unlink(),
    "lacks the _SUCCESS": lambda day: (day / "_SUCCESS").unlink(),
    r"holds \.1\.parquet\.inprogress": lambda day: (day / ".1.parquet.inprogress").touch(),
    "has no bytes": lambda day: (day / "1.parquet").touch(),
    "Can't read .*0.parquet": lambda day: (day / "0.parquet").write_bytes((day / "0.parquet").read_bytes()[:900]),
    "has 300 labelled rows, where its neighbours have 2,000": lambda day: write(day.parent, 7, labels(300)),
    "has 9,000 labelled rows": lambda day: write(day.parent, 7, labels(9_000)),
    "has 0 labelled rows": lambda day: write(day.parent, 7, pa.nulls(2_000, pa.int64())),
    "label rate of 80.00%, where its neighbours have 20.00%": lambda day: write(day.parent, 7, 1 - labels()),
    "label rate of 0.00%": lambda day: write(day.parent, 7, labels(rate=0)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_partition_is_refused_until_it_is_skipped(take, tmp_path, cause):
    DAMAGE[cause](tmp_path / "date=2024-01-07")
    with pytest.raises(InputError, match=cause) as refusal:
        take()
    assert "2024-01-07" in str(refusal.value)
    assert "2024-01-06" not in str(refusal.value)
    assert days_of(take("retrain.skip=2024-01-07")) == [4, 5, 6, 8]


def test_chance_spellings_and_accepted_days_are_not_refused(take, tmp_path):
    for day, positives in zip(range(4, 9), (0, 9, 2, 0, 1), strict=True):
        write(tmp_path, day, labels(rate=positives / 2_000).astype(bool if day % 2 else int))
    write(tmp_path, 8, labels(20_000, 0.001))
    assert days_of(take("retrain.accept=2024-01-08")) == [4, 5, 6, 7, 8]


def test_a_number_label_that_jumps_is_refused(take, tmp_path):
    rng = np.random.default_rng(0)
    for day in range(1, 9):
        write(tmp_path, day, rng.lognormal(size=2_000) * (100 if day == 8 else 1))
    assert days_of(take("task=regression", as_of="2024-01-08")) == [3, 4, 5, 6, 7]
    with pytest.raises(InputError, match="2024-01-08 has a label rate"):
        take("task=regression")


def test_without_a_window_all_the_data_is_used_and_the_newest_partitions_test(take, tmp_path):
    write(tmp_path, 1, labels(50))
    (tmp_path / "date=2024-01-03/0.parquet").unlink()
    pipeline, window = take("retrain.window=null", "data.test_share=0.3", as_of=None)
    assert days_of((pipeline, window)) == [1, 2, 4, 5, 6, 7, 8]

    def days(splits):
        return [[int(file.url.split("/")[-2][-2:]) for file in splits.files[split]] for split in ("valid", "test")]

    assert days(split_window(pipeline, window, [])) == [[6], [7, 8]]
    assert days(split_window(pipeline, window, [datetime(2024, 1, 7, tzinfo=UTC).timestamp()])) == [[7], [8]]


def test_a_window_needs_partitions(take, tmp_path):
    pq.write_table(pa.table({"y": labels()}), tmp_path / "_flat.parquet")
    with pytest.raises(InputError, match="has none"):
        take(f"data.train={tmp_path}/_flat.parquet")


def test_firings_follow_the_zone_and_missed_ones_count_once():
    paris, utc = ZoneInfo("Europe/Paris"), lambda *parts: datetime(2024, *parts, tzinfo=UTC)
    assert next_firing("0 9 * * *", paris, utc(3, 29, 8), utc(3, 29, 9)) == utc(3, 30, 8)
    assert next_firing("0 9 * * *", paris, utc(3, 30, 8), utc(3, 30, 9)) == utc(3, 31, 7)
    assert next_firing("30 2 * * *", paris, utc(10, 27, 0, 30), utc(10, 27, 0, 40)) == utc(10, 28, 1, 30)
    assert next_firing("0 9 * * *", paris, utc(3, 1, 8), utc(3, 9, 12)) == utc(3, 9, 12)
    assert next_firing("0 9 * * *", paris, utc(3, 9, 12), utc(3, 9, 13)) == utc(3, 10, 8)
    for start in (utc(10, 27, 1, 10), utc(10, 27, 1, 29, 59)):  # in the second 02:00 to 03:00 of the night
        assert next_firing("30 2 * * *", paris, start, start) == utc(10, 28, 1, 30)
    assert next_firing("*/20 * * * *", paris, utc(10, 27, 1, 10), utc(10, 27, 1, 10)) == utc(10, 27, 1, 20)
    with pytest.raises(InputError, match="not a cron expression"):
        next_firing("61 * * * *", paris, utc(1, 1), utc(1, 1))
