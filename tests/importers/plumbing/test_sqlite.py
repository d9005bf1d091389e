import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpugauge.importers.plumbing.sqlite import Database
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source

NUMBERS = st.none() | st.integers(-(2**63), 2**63 - 1) | st.integers(-2, 300)
TEXTS = (
    st.none()
    | st.text(min_size=1)
    | st.builds(lambda text, times: text * times, st.just("aé\0"), st.integers(1, 900))
)


def database(path, script, rows=(), page_size=512):
    path.unlink(missing_ok=True)
    with closing(sqlite3.connect(path)) as library, library:
        library.executescript(f"PRAGMA page_size = {page_size}; PRAGMA synchronous = OFF; {script}")
        for row in rows:
            library.execute(f"INSERT INTO t VALUES ({', '.join('?' * len(row))})", row)
    return Database(path, "it", "a test", "")


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    rows=st.dictionaries(st.integers(-(2**63), 2**63 - 1), st.tuples(NUMBERS, TEXTS, NUMBERS), max_size=60),
    page_size=st.sampled_from([512, 4096, 65536]),
)
def test_pages_give_what_sqlite_stored(tmp_path_factory, rows, page_size):
    script = "CREATE TABLE t (a, id INTEGER PRIMARY KEY, b, c)"
    stored = [(a, id, b, c) for id, (a, b, c) in rows.items()]
    read = database(tmp_path_factory.getbasetemp() / "pages", script, stored, page_size).rows(
        "t", "id a c", "b"
    )
    assert read == [(id, a, c, b) for id, (a, b, c) in sorted(rows.items())]


def test_a_deep_table_comes_in_order(tmp_path):
    script = """
    CREATE TABLE t (a, b);
    WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT 100000)
    INSERT INTO t SELECT i, printf('%60d', i) FROM n;
    DELETE FROM t WHERE a % 1000 < 500
    """
    expected = [number for number in range(100_000) if number % 1000 >= 500]
    assert database(tmp_path / "db", script).whole("t", "a")["a"].to_pylist() == expected


def test_columns_that_were_added_generated_or_never_there_are_null(tmp_path):
    script = """
    CREATE TABLE t (a, doubled AS (2 * a), b); INSERT INTO t VALUES (1, 7.0);
    ALTER TABLE t ADD c; INSERT INTO t VALUES (2, 8, 9)
    """
    found = database(tmp_path / "db", script).rows("t", "a doubled b c d")
    assert found == [(1, None, 7, None, None), (2, None, 8, 9, None)]


def test_a_fraction_is_no_whole_number(tmp_path):
    with pytest.raises(InputError, match="wrong type in its column a"):
        database(tmp_path / "db", "CREATE TABLE t (a)", [(1.5,)]).rows("t", "a")


def test_a_page_that_points_to_itself_is_damage_and_no_loop(tmp_path):
    path = tmp_path / "db"
    database(path, "CREATE TABLE t (a)", [(number,) for number in range(500)])
    data = bytearray(path.read_bytes())
    data[512 + 8 : 512 + 12] = (2).to_bytes(4)  # the root's last child
    path.write_bytes(data)
    damaged, source = Database(path, "it", "a test", ""), Source(complete=True)
    assert 400 < len(damaged.whole("t", "a")) < 500
    damaged.report_damage(source)
    assert not source.complete and "damaged in t" in source.warnings[0]
