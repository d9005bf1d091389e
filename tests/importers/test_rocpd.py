import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings

import gpugauge as gg
from tests.importers.profiler_files import (
    contents,
    damaged,
    gives_rows_or_an_input_error,
    opened,
    rows,
    sqlite,
)

SHARED = """
CREATE TABLE rocpd_string_G (id INTEGER PRIMARY KEY, string);
INSERT INTO rocpd_string_G VALUES (1, 'HIP_RUNTIME_API_EXT'), (2, 'MARKER_CORE_RANGE_API'),
    (3, 'hipLaunchKernel'), (4, 'roctxThreadRangeA'), (5, 'MEMORY_COPY_HOST_TO_DEVICE');
CREATE TABLE rocpd_info_node_G (id, hostname);
INSERT INTO rocpd_info_node_G VALUES (1, 'node1');
CREATE TABLE rocpd_info_process_G (id INTEGER PRIMARY KEY, pid, command, environment);
INSERT INTO rocpd_info_process_G VALUES (1, 42, 'train --token SECRET', '{"KEY": "SECRET"}');
CREATE TABLE rocpd_info_thread_G (id INTEGER PRIMARY KEY, tid);
INSERT INTO rocpd_info_thread_G VALUES (1, 43);
CREATE TABLE rocpd_info_agent_G (id INTEGER PRIMARY KEY, logical_index, product_name, extdata);
INSERT INTO rocpd_info_agent_G VALUES (0, 0, 'EPYC', '{}'), (5, 2, 'MI300X', '{"device_id": 29857}');
CREATE TABLE rocpd_info_kernel_symbol_G (id INTEGER PRIMARY KEY, kernel_name, display_name, arch_vgpr_count);
INSERT INTO rocpd_info_kernel_symbol_G VALUES
    (1, '_Z4gemm.kd', 'gemm()', 24), (2, '__amd_rocclr_fillBuffer.kd', '', 4);
CREATE TABLE rocpd_event_G (id INTEGER PRIMARY KEY, category_id, stack_id, correlation_id, extdata);
INSERT INTO rocpd_event_G VALUES
    (1, 2, 6, 0, '{"message": "forward"}'), (2, 1, 7, 0, '{}'), (3, 0, 7, 0, '{}');
CREATE VIEW kernels AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n;
"""
VERSION_3 = f"""{SHARED}
CREATE TABLE rocpd_region_G (pid, tid, start, end, name_id, event_id);
INSERT INTO rocpd_region_G VALUES (1, 1, 1000, 1100, 4, 1), (1, 1, 1010, 1020, 3, 2);
CREATE TABLE rocpd_memory_copy_G (pid, tid, start, end, name_id, src_agent_id, dst_agent_id, size);
INSERT INTO rocpd_memory_copy_G VALUES (1, 1, 1500, 1600, 5, 0, 5, 64);
CREATE TABLE rocpd_kernel_dispatch_G (pid, tid, agent_id, queue_id, start, end, kernel_id, event_id,
    grid_size_x, grid_size_y, grid_size_z, workgroup_size_x, workgroup_size_y, workgroup_size_z);
INSERT INTO rocpd_kernel_dispatch_G VALUES
    (1, 1, 5, 1, 1200, 1300, 1, 3, 1024, 2, 1, 256, 1, 1),
    (1, 1, 5, 1, 1300, 1400, 2, NULL, 64, 1, 1, 64, 1, 1);
"""
VERSION_4 = f"""{VERSION_3}
CREATE TABLE rocpd_track_G (id INTEGER PRIMARY KEY, pid, tid, agent_id, queue_id);
INSERT INTO rocpd_track_G VALUES (9, 1, 1, 5, 1);
CREATE TABLE rocpd_timestamp_G (id INTEGER PRIMARY KEY, value);
INSERT INTO rocpd_timestamp_G VALUES (1, 1200), (2, 1300), (3, 1400);
CREATE TABLE moved AS SELECT 9 AS track_id, rowid AS start_id, rowid + 1 AS end_id, kernel_id, event_id,
    grid_size_x, grid_size_y, grid_size_z, workgroup_size_x, workgroup_size_y, workgroup_size_z
    FROM rocpd_kernel_dispatch_G;
DROP TABLE rocpd_kernel_dispatch_G; ALTER TABLE moved RENAME TO rocpd_kernel_dispatch_G;
"""


def test_work_has_its_launch_scope_and_sizes(tmp_path):
    capture = opened(tmp_path, sqlite(VERSION_3))
    assert rows(
        capture, "work", "name kind device pid thread submit_ns start_ns scope grid registers bytes"
    ) == [
        ("gemm()", "kernel", 2, 42, 43, 10, 200, "forward", [4, 2, 1], 24, None),
        ("__amd_rocclr_fillBuffer", "memset", 2, 42, 43, None, 300, None, [1, 1, 1], 4, None),
        ("Memcpy HtoD", "copy", 2, 42, 43, None, 500, None, None, None, 64),
    ]
    (source,) = capture.sources
    assert (source.format, source.host, source.devices[0].name) == ("rocpd", "node1", "MI300X")
    assert "SECRET" not in repr(source)


def test_version_4_gives_the_same_rows(tmp_path):
    assert contents(opened(tmp_path, sqlite(VERSION_4))) == contents(opened(tmp_path, sqlite(VERSION_3), "3"))


def test_each_process_of_a_merged_database_is_a_source(tmp_path):
    second = VERSION_3.replace("_G", "_H").replace("kernels", "others").replace("42", "52")
    capture = opened(tmp_path, sqlite(VERSION_3 + second))
    assert [source.pid for source in capture.sources] == [42, 52] and len(capture.table("work")) == 6


@pytest.mark.parametrize(
    ("name", "count", "busy_ns"),
    [("real/rocpd_results.db", 301, 3_825_007), ("small/rocpd_csv", 48, 1_968_000)],
)
def test_files_from_the_field(shared, name, count, busy_ns):
    capture = gg.open(shared / "field" / name)
    assert (capture.summary().work_count, capture.summary().devices[0].busy_ns) == (count, busy_ns)
    assert capture.table("work")["submit_ns"].null_count == 0


@settings(derandomize=True, max_examples=100, deadline=None)
@given(data=damaged(sqlite(VERSION_4), keep_length=True))
def test_damaged_bytes_give_rows_or_an_input_error(tmp_path_factory, data):
    gives_rows_or_an_input_error("rocpd", data, tmp_path_factory.getbasetemp() / "damaged.db")


def test_rows_left_in_a_write_ahead_log_are_read_and_nothing_is_changed(tmp_path):
    with closing(sqlite3.connect(tmp_path / "run.db")) as writer:
        writer.executescript(f"{VERSION_3}; PRAGMA journal_mode = WAL")
        writer.executescript("INSERT INTO rocpd_memory_copy_G VALUES (1, 1, 1700, 1800, 5, 0, 5, 99)")
        before = {file: file.read_bytes() for file in tmp_path.iterdir()}
        for path in (tmp_path / "run.db", tmp_path):
            assert rows(gg.open(path), "work", "bytes")[2:] == [(64,), (99,)]
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
