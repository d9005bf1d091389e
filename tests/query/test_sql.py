import json

import duckdb
import pyarrow as pa
import pytest

import gpugauge as gg
from gpugauge.model.tables import SCHEMAS
from tests.capture.odd_captures import STORED

QUERIES = [
    "from work",
    "select count(*) from calls",
    "select w from work w",
    "select max(columns('.*_ns')) from work",
    "select #8 from work",
    "select c from work t(a, b, c)",
    "select name from work where start_ns > 100 and kind = 'kernel' and bytes is null",
    "select count(*) from work where grid[1] > 1",
    'select "group" from counters',
    "select w.name, c.name from work w join calls c using (source, correlation)",
    "select count(*) from work natural join frames",
    "select a.id, b.queue from work a, work b where a.end_ns < b.start_ns",
    "select id from work where end_ns > (select avg(end_ns) from scopes)",
    "select * exclude (source) from scopes union all by name from frames",
    "select distinct * from telemetry",
    "pivot work on kind using sum(end_ns) group by queue",
    "select column_name, min, max from (summarize calls)",
    "create view v as from work; select op from v",
    "create table t as select path from scopes; from t",
    "with recursive r(n) as (select 0 union select id + 1 from work, r where id = n) from r",
]


@pytest.mark.parametrize("text", QUERIES)
def test_reading_only_the_wanted_columns_gives_what_the_whole_tables_give(text, monkeypatch):
    monkeypatch.setattr("gpugauge.query.sql._RUN_ROWS", 1)  # so that parts are skipped by their statistics
    capture = gg.open(STORED)
    with duckdb.connect() as whole:
        for table in SCHEMAS:
            whole.register(table, capture.table(table))
        expected = pa.table(whole.sql(text))
    assert sorted(map(repr, capture.sql(text).to_pylist())) == sorted(map(repr, expected.to_pylist()))


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("'2027-01-02 03:04:05.123456789'::timestamp_ns", "03:04:05.123456789"),
        ("[{'at': '2027-01-02 03:04:05.123456789'::timestamp_ns}]", "03:04:05.123456789"),
        ("map([1], ['2027-01-02 03:04:05.123456789'::timestamp_ns])", "03:04:05.123456789"),
        ("'12027-01-02'::date", "12027-01-02"),
        ("[{'a': interval '1200 days 1500 microseconds'}]", "1200 days 0.0015 seconds"),
        ("'2027-01-02 12:00:00+00'::timestamptz", "2027-01-0"),
    ],
)
def test_times_that_python_cannot_hold_are_printed_whole(python, value, shown):
    done = python("-m", "gpugauge", "sql", STORED, f"select {value} as t", "--json")
    assert done.status == 0, done.err
    assert shown in json.dumps(json.loads(done.out))


INTERRUPTED = """
import os, signal, sys, threading
import gpugauge as gg
capture = gg.open(sys.argv[1])
capture.sql("from work")
try:
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    capture.sql("select hash(range) as h from range(1e15::bigint), work where h % 1e18::bigint = 7")
except KeyboardInterrupt:
    print(capture.sql("from work").num_rows)
"""


def test_ctrl_c_stops_a_query(python):
    done = python("-c", INTERRUPTED, STORED, timeout=60)
    assert (done.status, done.out) == (0, "5\n"), done.err
