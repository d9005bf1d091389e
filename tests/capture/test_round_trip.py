import json

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpugauge import InputError
from gpugauge.capture.outputs import staged_capture, target_of
from gpugauge.capture.reader import CaptureReader
from gpugauge.capture.writer import SourceWriter
from gpugauge.columns.arrow import labels, triples
from gpugauge.model.source import Device, Source
from gpugauge.model.tables import SCHEMAS, Batch, plain
from gpugauge.query.sql import query


def write(root, names=("a", "b")):
    rows = pa.table(
        {
            "name": labels(np.array([0, 1, -1]), names),
            "queue": ["q", "q", None],
            "grid": triples(np.arange(9).reshape(3, 3), np.array([False, True, False])),
            "start_ns": [0, 10, 2**60 + 1],
        }
    )
    with SourceWriter(root, Source(host="h", devices=[Device(name="GPU")])) as writer:
        writer.write(Batch("work", rows))
    return root


def test_rows_and_sources_come_back(tmp_path):
    capture = CaptureReader(write(tmp_path / "a.gauge"))
    assert capture.table("work", ["id", "name", "grid", "start_ns", "end_ns"]).to_pydict() == {
        "id": [0, 1, 2],
        "name": ["a", "b", None],
        "grid": [[0, 1, 2], None, [6, 7, 8]],
        "start_ns": [0, 10, 2**60 + 1],
        "end_ns": [None] * 3,
    }
    assert [(s.host, s.complete) for s in capture.sources] == [("h", True)]


def values_of(kind):
    if pa.types.is_integer(kind):
        limits = np.iinfo(str(kind))
        return st.integers(limits.min, limits.max)
    if pa.types.is_list(kind):
        return st.lists(values_of(kind.value_type), max_size=3)
    if pa.types.is_floating(kind):
        return st.floats(allow_nan=False, width=kind.bit_width)
    others = {pa.bool_(): st.booleans(), pa.binary(): st.binary()}
    return others.get(kind, st.text(max_size=5))


@pytest.mark.parametrize("table", SCHEMAS)
@settings(derandomize=True, max_examples=8, deadline=None)
@given(data=st.data())
def test_any_rows_in_any_batches_come_back_by_reader_and_by_sql(tmp_path_factory, table, data):
    schema, root = plain(SCHEMAS[table]), tmp_path_factory.mktemp("capture")
    cells = {field.name: st.none() | values_of(field.type) for field in schema} | {"source": st.just("a")}
    batch = st.tuples(st.lists(st.fixed_dictionaries(cells), max_size=3), st.booleans())
    written = []
    with SourceWriter(root, Source(id="a")) as writer:
        for rows, flush in data.draw(st.lists(batch, min_size=1, max_size=3)):
            writer.write(Batch(table, pa.Table.from_pylist(rows, schema)))
            written += rows
            if flush:
                writer.flush()
    capture = CaptureReader(root)
    assert capture.table(table).to_pylist() == written
    assert query(capture, f"select * from {table}").to_pylist() == written


def test_duckdb_reads_the_files_of_several_writers_without_us(tmp_path):
    root = write(write(tmp_path / "a.gauge"), ("c", "d"))
    found = duckdb.sql(f"select name from '{root}/work/*.parquet' where name > '' order by 1").fetchall()
    assert found == [("a",), ("b",), ("c",), ("d",)]


def test_sql_takes_any_path_and_sees_the_sources(tmp_path):
    write(tmp_path / "it's other.gauge")
    capture = CaptureReader(write(tmp_path / "it's *.gauge"))
    found = query(
        capture, "select count(*) n, min(devices[1].name) gpu from work join sources using (source)"
    )
    assert found.to_pylist() == [{"n": 3, "gpu": "GPU"}]


def test_a_writer_that_fails_leaves_its_flushed_rows_marked_incomplete(tmp_path):
    with pytest.raises(KeyboardInterrupt), SourceWriter(tmp_path, Source()) as writer:
        writer.write(Batch("work", pa.table({"start_ns": [1]})))
        writer.flush()
        raise KeyboardInterrupt
    capture = CaptureReader(tmp_path)
    assert (len(capture.table("work")), capture.sources[0].complete) == (1, False)


def test_columns_that_are_unknown_are_ignored_and_absent_ones_are_null(tmp_path):
    (part,) = (write(tmp_path) / "work").iterdir()
    pq.write_table(pa.table({"start_ns": [5], "from_the_future": [1]}), part)
    capture = CaptureReader(tmp_path)
    assert capture.table("work", ["start_ns", "name"]).to_pylist() == [{"start_ns": 5, "name": None}]
    assert query(capture, "select start_ns, name from work").to_pylist() == [{"start_ns": 5, "name": None}]


def test_a_later_format_is_refused_by_name(tmp_path):
    (write(tmp_path) / "header.json").write_text(json.dumps({"format": "gpugauge", "version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        CaptureReader(tmp_path)


def test_a_damaged_part_is_named(tmp_path):
    (part,) = (write(tmp_path) / "work").iterdir()
    part.write_bytes(part.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{part.name} is damaged"):
        CaptureReader(tmp_path).table("work")


def test_a_link_to_another_file_is_not_followed(tmp_path):
    (part,) = (write(tmp_path / "a.gauge") / "work").iterdir()
    part.symlink_to(part.rename(tmp_path / "elsewhere"))
    with pytest.raises(InputError, match="is a link"):
        CaptureReader(tmp_path / "a.gauge")


def test_nothing_is_replaced_without_force_and_a_plain_folder_never(tmp_path):
    capture = write(tmp_path / "a.gauge")
    for path, force, message in ((capture, False, "exists"), (tmp_path, True, "will not replace")):
        with pytest.raises(InputError, match=message), staged_capture(target_of(path, force=force)):
            pass
    with pytest.raises(ZeroDivisionError), staged_capture(target_of(capture, force=True)):
        raise ZeroDivisionError
    assert len(CaptureReader(capture).table("work")) == 3
    assert list(tmp_path.iterdir()) == [capture]
