"""The same rows in every form that users save them in, read through the stages that precede the kernels."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import zipfile
from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedforest import InputError
from embedforest.features.inference.kinds import choose_kinds
from embedforest.features.rows import Inputs
from embedforest.features.text import tokenise
from embedforest.spec import load_pipeline
from embedforest.tables import text_files
from embedforest.tables.columns import as_seconds, as_table
from embedforest.tables.json_lines import quote_scalars
from embedforest.tables.sources import check_columns, find_files, first_rows, naming, partition_pieces, read_piece
from embedforest.training.checks import check_pipeline

seeded = settings(derandomize=True, max_examples=120, deadline=None, database=None)
INPUTS = Inputs(["query"], ["tags"], ["code", "ad_id", "user", "mobile"], ["bid"], ["shown"], ["mobile", "code"])
ROWS = pa.table(
    {
        "query": ['Café "au lait", large', "two\nlines", None, "5\" nail; it's steel"],
        "tags": [["a b", "c"], [], None, ["d"]],
        "code": ["007", "NA", "12e3", None],
        "ad_id": [7, None, 12_500_000_000, -3],
        "user": pa.array([2**64 - 1, 2**53 + 1, 2**53, 0], pa.uint64()),
        "mobile": [True, False, None, True],
        "bid": [1234.5, None, 1e-7, float("-inf")],
        "shown": [datetime(2024, 1, 31, 18, 30), datetime(2024, 2, 1), None, datetime(2024, 3, 5, 1, 2, 3)],
        "click": [1, 0, 0, 1],
    }
)


def seen(rows, inputs=INPUTS):
    """What the kernels see of each row."""
    value_hashes = tokenise(rows.data, rows.spans, len(inputs.text), inputs.n_bags, 64, True).value_hashes
    return [(*hashes, *map(str, numbers)) for hashes, numbers in zip(value_hashes.tolist(), rows.numbers, strict=True)]


def read(source, inputs=INPUTS, job_rows=1_000, headers=()):
    files = find_files(str(source), expected=inputs.columns, headers=headers)
    check_columns(files, inputs.columns)
    found = []
    for piece in (piece for job in partition_pieces(files, job_rows) for piece in job):
        for table in read_piece(piece, inputs.columns, 1_000):
            with naming(piece.url):
                found += seen(inputs.pack(table), inputs)
    return found


def frame():
    return ROWS.to_pandas()


def as_csv(**options):
    return frame().to_csv(index=False, **options).encode()


def as_json_lines():
    return "".join(json.dumps(row, default=str) + "\n" for row in ROWS.to_pylist()).encode()


def zipped(content):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log.csv", content)
    return sink.getvalue()


def retitled(header):
    return header + as_csv()[as_csv().index(b"\n") :]


FORMS = {
    "pandas.csv": as_csv,
    "index.csv": lambda: frame().to_csv().encode(),
    "capitals.CSV": lambda: retitled(b"Query ,TAGS,Code,Ad ID,user,mobile,bid,shown,click"),
    "excel.csv": lambda: (
        b"\xef\xbb\xbfsep=;\r\n" + as_csv(sep=";", decimal=",", lineterminator="\r\n") + b";;;;;;;;\r\n"
    ),
    "titled.csv": lambda: b"Clicks by day,,,,,,,,\n,,,,,,,,\n# Exported today\n" + as_csv() + b"\n  \n",
    "mac.csv": lambda: as_csv(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "quoted.csv": lambda: as_csv(quoting=csv.QUOTE_ALL).rstrip(),
    "spaced.csv": lambda: as_csv(quoting=csv.QUOTE_ALL).replace(b'","', b'", "'),
    "tabs.txt": lambda: as_csv(sep="\t", date_format="%d %b %Y %H:%M:%S"),
    "pipes.psv": lambda: as_csv(sep="|", date_format="%Y/%m/%d %H:%M:%S"),
    "000000_0": lambda: as_csv(sep="\x01", na_rep=r"\N", header=False),
    "unlabelled.tsv": lambda: frame().drop(columns="click").to_csv(sep="\t", index=False, header=False).encode(),
    "log.csv.gz": lambda: gzip.compress(as_csv()[:50]) + gzip.compress(as_csv()[50:]),
    "log.csv.bz2": lambda: bz2.compress(as_csv()),
    "log.csv.xz": lambda: lzma.compress(as_csv()),
    "log.csv.zst": lambda: pa.compress(as_csv(), "zstd", asbytes=True),
    "log.zip": lambda: zipped(as_csv()),
    "log.jsonl": as_json_lines,
    "log.json.gz": lambda: gzip.compress(b"\xef\xbb\xbf" + as_json_lines().replace(b"\n", b"\r\n\r\n")),
    "mixed.jsonl": lambda: as_json_lines().replace(b": -3", b': "-3"').replace(b"12500000000", b"1.25E10"),
    "sparse.jsonl": lambda: as_json_lines().replace(b'"query": null, ', b'"unused": {"a": [1, "x"]}, '),
    "milliseconds.jsonl": lambda: (
        as_json_lines()
        .replace(b'"2024-01-31 18:30:00"', b"1706725800000")
        .replace(b'"2024-02-01 00:00:00"', b"1706745600000")
        .replace(b'"2024-03-05 01:02:03"', b"1709600523000")
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_file_gives_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name]())
    expected = seen(INPUTS.pack(ROWS))
    assert read(tmp_path / name, headers=[ROWS.column_names, ROWS.column_names[:-1]]) == expected
    assert len({row[4] for row in expected}) == 4


def test_tables_and_single_rows_agree():
    expected = seen(INPUTS.pack(ROWS))
    shouting = ROWS.rename_columns([name.upper() for name in ROWS.column_names])
    for table in (frame(), pl.from_arrow(ROWS), ROWS.to_pydict(), shouting):
        assert seen(INPUTS.pack(as_table(table, INPUTS.columns))) == expected
    texts = list(csv.DictReader(io.StringIO(as_csv().decode())))
    for rows in (ROWS.to_pylist(), texts, map(json.loads, as_json_lines().splitlines())):
        assert [seen(INPUTS.pack_one(row))[0] for row in rows] == expected


def test_spark_and_hive_output(tmp_path):
    inputs = Inputs([], [], ["site", "ad"], ["price"], ["day"])
    parts = {
        "day=2024-01-31/site=a%2Fb/part-0.snappy.parquet": {"ad": pa.array(["7"]).dictionary_encode(), "price": [2]},
        "day=2024-01-31/site=a%2Fb/part-1.snappy.parquet": {"other": pa.array([], "int8")},
        "day=2024-02-01/site=__HIVE_DEFAULT_PARTITION__/0": {"PRICE": [Decimal("1.50")], "ad": [8.0], "new": [[1]]},
    }
    for name, columns in parts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), tmp_path / name)
    (tmp_path / "_temporary").mkdir()
    for marker in ("_SUCCESS", ".part-0.crc", "_temporary/0.parquet"):
        (tmp_path / marker).write_text("not data")
    (tmp_path / "day=2024-01-31/empty.parquet").touch()
    expected = pa.table({"site": ["a/b", None], "ad": [7, 8], "price": [2, 1.5], "day": ["2024-01-31", "2024-02-01"]})
    assert read(tmp_path, inputs) == read(tmp_path / "day=*", inputs) == seen(inputs.pack(expected), inputs)


def test_spark_times_past_2262_are_kept(tmp_path):
    table = pa.table({"until": [datetime(9999, 12, 31)]})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert first_rows(find_files(str(tmp_path)), ["until"], 1).to_pydict() == table.to_pydict()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"q,n,t\nx,1,\ny,2\n", "Data row 2 has 2 cells, but the table has 3"),
        ("a.csv", b'q,n,t\n"x,1,\ny,2,\n"z,3,\n', "Data row 1 has a quote that is never closed"),
        ("a.csv", b'q,n,t\nx,"1,234",\n', r"'n' should hold numbers.*'9,999'.*thousands separators"),
        ("a.csv", b"q,n,t\nx,#DIV/0!,\n", "'n' should hold numbers, but 1 of 1"),
        ("a.csv", b"q,n,t\nx,1,01/02/2024\n", r"'t' has 1 values.*'99/99/9999'.*data.time_format"),
        ("a.csv", b"q,n,t\nx,1,45322\n", "spreadsheet's day numbers"),
        ("a.csv", b"q,n,t\nx,1,\ny,2,\nTotal,3,\n", "last row is a total"),
        ("a.csv", b"q,n,t\ncaf\xe9,1,\n", "'q' is not UTF-8"),
        ("a.csv", "q,n,t\nx,1,\n".encode("utf-16"), "UTF-8"),
        ("a.csv", b"x,1,\ny,2,\n", "column_1, column_2, column_3. If it has no header row"),
        ("a.csv", b"q,n,t,n\nx,1,,2\n", "2 columns named 'n'"),
        ("a.csv.gz", gzip.compress(b"q,n,t\n" + b"x,1,\n" * 99)[:-9], "Can't read"),
        ("a.csv.gz", gzip.compress(b"q,n,t\n" + b"x" * (1 << 25), 1), "longer than the limit of 16,777,216"),
        ("a.csv.gz", gzip.compress(b"q,n,t\n" + b"x" * (1 << 21) + b",1,", 1), "'q' has a value of 2,097,152 bytes"),
        ("a.parquet", b"PAR1 cut short", "Can't read"),
        ("a.json", b'[{"q": "x", "n": 1, "t": null}]', "Line 1 is not a JSON object"),
        ("a.jsonl", b'{"q": {"a": 1}, "n": 1, "t": null}', "'q' holds struct"),
        ("a.jsonl", b'{"q": "x", "n": 1, "t": null}\n' * 9_999 + b'{"q": "x", ', "Data row 10,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unclear_file_is_refused_with_its_name_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as refusal:
        read(tmp_path / name, Inputs(["q"], [], [], ["n"], ["t"]), 100_000)
    assert name in str(refusal.value)


def cells(path, content, names, **options):
    path.write_bytes(content)
    return first_rows(find_files(str(path), expected=names, **options), names, 99).to_pydict()


def test_rows_keep_their_places(tmp_path):
    path = tmp_path / "a"
    assert cells(path, b"q\r\nx\r\n\r\ny\r\n", ["q"]) == {"q": ["x", None, "y"]}
    assert cells(path, b"q,n\n,\nx,1\n,\n", ["q", "n"])["q"] == [None, "x", None]
    assert cells(path, b'q\tn\n"red" shoe\t1\n"5\t2\nz"\t3\n', ["q"])["q"] == ['"red" shoe', '"5', 'z"']
    assert cells(path, b"q,caf\xc3\xa9\nx,\xe9\n", ["q"]) == {"q": ["x"]}
    assert cells(path, b"q;n\nx;1.234\ny;1.234,5\n", ["n"]) == {"n": ["1234", "1234.5"]}
    assert cells(path, b"q,1\nx,2\n", ["column_1"]) == {"column_1": ["q", "x"]}


@pytest.mark.parametrize(
    ("value", "time_format"),
    [
        ("2024-01-31T19:00:00+01:00", None),
        ("2024-01-31 18:00:00 UTC", None),
        ("31.01.2024 18:00", None),
        ("Jan 31, 2024 18:00", None),
        (1_706_724_000_000_000, None),
        ("1/31/2024 6:00 PM", "%m/%d/%Y %I:%M %p"),
        (24013118, "%y%m%d%H"),
        ("2024-01-31 18:00", "%d/%m/%Y"),
    ],
)
def test_spellings_of_a_time(value, time_format):
    seconds = as_seconds(pa.array([value, None]), "t", time_format, epoch=True)
    assert np.array_equal(seconds, [1_706_724_000, np.nan], equal_nan=True)
    inputs = Inputs([], [], [], [], ["t"], time_format=time_format)
    assert inputs.pack_one({"t": value}).numbers.tolist() == [[19_753, 18, 2]]


def test_a_spreadsheets_day_numbers_are_named_as_such():
    days = np.arange(45_000, 45_200)
    choices = choose_kinds(pa.table({"order_date": days, "price": days, "y": days % 3 == 0}), "y", ())
    assert [name for name, choice in choices.items() if "spreadsheet" in choice.reason] == ["order_date"]


def test_a_text_file_is_typed_like_its_parquet(tmp_path):
    rng = np.random.default_rng(0)
    log = pd.DataFrame(
        {
            "zip": rng.choice(["007", "012", "120"], 400),
            "views": pd.array(rng.choice([1, 5, 9, None], 400), "Int64"),
            "bid": rng.random(400),
            "link": rng.choice(["aB", "Ab"], 400),
            "site": ["News", *rng.choice(["news", "mail"], 399)],
            "tags": [list("abc"[:size]) for size in rng.integers(4, size=400)],
            "day": pd.date_range("2024-01-01", periods=400),
            "y": rng.integers(2, size=400),
        }
    )
    log.to_parquet(tmp_path / "a.parquet")
    log.to_csv(tmp_path / "a.csv", index=False)
    log.to_json(tmp_path / "a.jsonl", orient="records", lines=True, date_format="iso")
    expected = Inputs([], ["tags"], ["zip", "link", "site"], ["views", "bid"], ["day"], ["zip", "site", "tags"])
    for path in tmp_path.iterdir():
        assert check_pipeline(load_pipeline({"data": {"train": path, "label": "y"}}))[2] == expected


@seeded
@given(
    st.lists(
        st.lists(st.text('ab,"\n é', max_size=6).map("x{}".format), min_size=2, max_size=2), min_size=1, max_size=30
    ),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 9),
)
def test_cutting_a_csv_file_anywhere_loses_and_doubles_nothing(tmp_path_factory, rows, line_end, job_rows):
    path = tmp_path_factory.getbasetemp() / "cut.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator=line_end).writerows([["a", "b"], *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("embedforest.tables.sources.CLOCK_TICK", 0)
        patch.setattr(text_files, "BLOCK_BYTES_A_COLUMN", 0)
        patch.setattr(text_files, "BLOCK_BYTES", 7 * job_rows)
        jobs = partition_pieces(find_files(str(path), expected=["a", "b"]), job_rows)
        tables = [table for job in jobs for piece in job for table in read_piece(piece, ["a", "b"], 99)]
    assert [list(row.values()) for table in tables for row in table.to_pylist()] == rows


@seeded
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text('a1"\\n\né'),
        lambda inner: st.lists(inner) | st.dictionaries(st.text('a"\\'), inner),
        max_leaves=8,
    )
)
def test_quoting_json_scalars_changes_nothing_else(value):
    def quoted(item):
        if isinstance(item, list | dict):
            return list(map(quoted, item)) if isinstance(item, list) else {k: quoted(v) for k, v in item.items()}
        return item if item is None or isinstance(item, str) else None if item != item else json.dumps(item)

    text = (json.dumps(value, ensure_ascii=False) + "\n").encode()
    assert json.loads(quote_scalars(np.frombuffer(text, np.uint8)).tobytes()) == quoted(value)


@pytest.mark.parametrize("form", ["one row group", "one text file", "many files"])
def test_any_layout_spreads_evenly_over_jobs(tmp_path, form):
    log = pa.table({"row": np.arange(100_000, 160_000), "pad": ["x" * 20] * 60_000})
    if form == "one text file":
        log.to_pandas().to_csv(tmp_path / "log.csv", index=False)
    else:
        for number, batch in enumerate(log.to_batches(200 if form == "many files" else None)):
            pq.write_table(pa.table(batch), tmp_path / f"{number:03}.parquet")
    files = find_files(str(tmp_path))
    jobs = [
        [t["row"] for piece in job for t in read_piece(piece, ["row"], 999)] for job in partition_pieces(files, 6_000)
    ]
    assert [sum(map(len, job)) for job in jobs] == pytest.approx([6_000] * len(jobs), rel=0.12)
    assert np.concatenate([part for job in jobs for part in job]).astype(int).tolist() == log["row"].to_pylist()
    assert len({id(file.schema) for file in files}) == 1


def test_a_compressed_files_rows_are_estimated(tmp_path):
    log = pd.DataFrame(np.random.default_rng(0).integers(10**6, size=(100_000, 2)), columns=["a", "b"])
    log.to_csv(tmp_path / "log.csv.gz", index=False, compression={"method": "gzip", "compresslevel": 1})
    assert find_files(str(tmp_path))[0].rows == pytest.approx(100_000, rel=0.15)


def test_a_rewrite_is_noticed_even_with_the_old_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 1)
    path = tmp_path / "log.csv"
    path.write_text("a,b\n" + "1,2\n" * 50_000)
    before, files = path.stat(), find_files(str(path))
    [[piece]] = partition_pieces(files, 1_000_000)
    reading = read_piece(piece, ["a"], 1_000_000)
    next(reading)
    path.write_text("a,b\n" + "3,4\n" * 50_000)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert find_files(str(path))[0].version != files[0].version
    for tables in (reading, read_piece(piece, ["a"], 1_000_000)):
        with pytest.raises(InputError, match=r"log\.csv: It changed"):
            next(tables)


def test_text_files_on_s3(bucket):
    import fsspec

    fs, url = fsspec.filesystem("s3"), f"{bucket}/formats"
    for name in ("pandas.csv", "log.csv.gz", "log.zip", "log.jsonl"):
        fs.pipe(f"{url}/{name}", FORMS[name]())
    assert read(url, job_rows=2) == seen(INPUTS.pack(ROWS)) * 4
    files = find_files(f"{url}/pandas.csv")
    fs.pipe(f"{url}/pandas.csv", as_csv().replace(b"007", b"008"))
    with pytest.raises(InputError, match="changed"):
        first_rows(files, ["code"], 1)
