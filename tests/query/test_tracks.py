from collections import defaultdict

import pytest

from gpugauge.capture.reader import CaptureReader
from gpugauge.query.groups import plan_groups
from gpugauge.query.selection import select
from gpugauge.query.tracks import derived_readings
from tests.analysis.captures import US, add_source, between, kernel


def curves(root, **window):
    [[member]], found = plan_groups(CaptureReader(root)), defaultdict(list)
    for rows in derived_readings(member, select(**window)):
        for row in rows.to_pylist():
            found[row["name"]].append((row["start"] / US, row["value"]))
    return found


def block(start, end, size, kind="used"):
    return between(start, end, device=0, allocator="pytorch", kind=kind, bytes=size)


@pytest.mark.parametrize("part_rows", [1, None])
def test_memory_is_the_sum_of_the_blocks_that_are_held(tmp_path, monkeypatch, part_rows):
    monkeypatch.setattr("gpugauge.query.scan.CHUNK_ROWS", 1)
    blocks = [
        block(0, 50, 100),
        block(0, 90, 512, "reserved"),
        block(10, 20, 7),
        block(30, 30, 999, "failed"),
    ]
    blocks += [block(50, 90, 100), block(50, 60, 1)]
    root = add_source(tmp_path, part_rows=part_rows, work=[kernel(0, 90)], allocations=blocks)
    assert curves(root) == {
        "used_by_pytorch_bytes": [(0, 100), (10, 107), (20, 100), (50, 101), (60, 100), (90, 0)],
        "reserved_by_pytorch_bytes": [(0, 512), (90, 0)],
    }
    assert curves(root, from_ns=15 * US, to_ns=55 * US)["used_by_pytorch_bytes"] == [
        (15, 107),
        (20, 100),
        (50, 101),
    ]


def test_each_counter_is_a_curve_and_bytes_are_rates(tmp_path):
    samples = [
        between(0, 10, device=0, sm_active=0.5, dram_read_bytes=1000),
        between(10, 30, device=0, sm_active=1, dram_read_bytes=1000),
    ]
    assert curves(add_source(tmp_path, work=[kernel(0, 30)], device_counters=samples)) == {
        "sm_active": [(0, 0.5), (10, 1)],
        "dram_read_bytes_per_s": [(0, pytest.approx(1e8)), (10, pytest.approx(5e7))],
    }
