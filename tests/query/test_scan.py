"""Random work, read in many chunks, against figures counted one microsecond at a time."""

import random

import numpy as np
import pytest

from gpugauge.model.source import Source
from gpugauge.query import scan
from tests.analysis.captures import ALL_REDUCE, US, add_source, between, kernel, summary

PATHS = ["a", "a/b", "a/b/c", "d"]
WINDOW = range(300, 9_000)


def random_tables(seed):
    draw = random.Random(seed)
    work, scopes, calls = [], [], []
    for _ in range(120):
        start = draw.randrange(0, 4_000, 10) + draw.choice([0, 5_500])
        columns = {
            "device": draw.choice([0, 0, 1]),
            "queue": draw.choice("pq"),
            "pid": draw.choice([1, 2]),
            "name": draw.choice(["x", "y", ALL_REDUCE]),
            "scope": draw.choice([None, *PATHS]),
        }
        end = start + draw.choice([0, 3, 20, 20, 45, 300])
        work.append(kernel(start, end, start - draw.randrange(200), **columns))
    for _ in range(25):
        start = draw.randrange(9_000)
        scopes.append(between(start, start + draw.randrange(1_500), path=draw.choice(PATHS)))
        calls.append(between(start, start + draw.randrange(300), name="cudaDeviceSynchronize"))
    if seed % 2:
        work.sort(key=lambda row: row["end_ns"])
    return {"work": work, "scopes": scopes, "calls": calls}


def matching(rows, **columns):
    return [row for row in rows if columns.items() <= row.items()]


@pytest.mark.parametrize("seed", range(6))
def test_figures_match_a_count_of_every_microsecond_however_the_rows_are_cut(tmp_path, monkeypatch, seed):
    tables = random_tables(seed)
    source = Source(window_start_ns=WINDOW.start * US, window_end_ns=WINDOW.stop * US)
    add_source(tmp_path, source, part_rows=17, **tables)
    lo, hi = (-1_000, 20_000) if seed < 3 else (1_000, 7_000)
    in_one_chunk = summary(tmp_path, from_ns=lo * US, to_ns=hi * US)
    monkeypatch.setattr(scan, "CHUNK_ROWS", 8)
    found = summary(tmp_path, from_ns=lo * US, to_ns=hi * US)
    assert found == in_one_chunk

    def ticks(rows):
        return {at for r in rows for at in range(max(lo, r["start_ns"] // US), min(hi, r["end_ns"] // US))}

    work = [r for r in tables["work"] if ticks([r]) or lo * US <= r["start_ns"] < hi * US]
    window = set(WINDOW) & set(range(lo, hi))
    assert (found.work_count, len(found.devices), len(found.queues)) == (len(work), 2, 4)
    for device in found.devices:
        own = matching(work, device=device.index)
        comm, compute = ticks(matching(own, name=ALL_REDUCE)), ticks(r for r in own if len(r["name"]) == 1)
        expected = map(len, (ticks(own), window - ticks(own), comm, comm & compute))
        assert [device.busy_ns, device.idle_ns, device.comm_ns, device.overlap_ns] == [
            n * US for n in expected
        ]
    for queue in found.queues:
        own = matching(work, device=int(queue.device[-1]), queue=queue.name)
        assert (queue.work_count, queue.busy_ns) == (len(own), len(ticks(own)) * US)
        assert queue.latency.median_ns == np.median([r["start_ns"] - r["submit_ns"] for r in own])
        depths = [sum(r["submit_ns"] <= new["submit_ns"] < r["end_ns"] for r in own) for new in own]
        assert queue.max_depth == max(depths)
    for process in found.processes:
        own = ticks(matching(work, pid=process.pid))
        assert (process.busy_ns, process.idle_ns) == (len(own) * US, len(window - own) * US)
    for scope in found.scopes:
        launched = [r for r in work if f"{r['scope']}/".startswith(f"{scope.path}/")]
        idle = ticks(matching(tables["scopes"], path=scope.path)) & window - ticks(work)
        assert (scope.busy_ns, scope.idle_ns or 0) == (len(ticks(launched)) * US, len(idle) * US)
    for named in found.work:
        own = matching(work, name=named.name)
        assert named.total_ns == sum(len(ticks([r])) for r in own) * US
        assert named.p95_ns == round(np.quantile([r["end_ns"] - r["start_ns"] for r in own], 0.95))


def test_rows_that_all_start_at_once_do_not_stall_the_sweep(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "CHUNK_ROWS", 4)
    found = summary(add_source(tmp_path, work=[kernel(7, 8)] * 50, part_rows=10))
    assert (found.work_count, found.devices[0].busy_ns) == (50, US)
