import random
import re

import numpy as np
import pyarrow as pa
import pytest

from gpugauge.attribution.attributor import Attributor
from gpugauge.attribution.launches import call_kind, find_launches, with_kinds
from gpugauge.attribution.ranges import STILL_OPEN, from_nvtx
from tests.attribution.ranges import ranges_of


def table(columns, rows):
    return pa.table({name: [row[at] for row in rows] for at, name in enumerate(columns.split())})


def nvtx(*rows):
    return from_nvtx(ranges_of([(name, thread, start, end, start) for name, thread, start, end in rows]))


def calls_at(*times, thread=1):
    rows = [("cudaLaunchKernel", thread, at, at + 1, at, at + 1000) for at in times]
    return table("name thread start_ns end_ns correlation stack", rows)


def work_of(*times):
    return table("name correlation start_ns end_ns", [("k", at, at + 500, at + 501) for at in times])


def values(rows, columns):
    return [tuple(row.values()) for row in rows.select(columns.split()).to_pylist()]


def stored(batches, name, columns):
    return [row for table, rows in batches if table == name for row in values(rows, columns)]


@pytest.mark.parametrize(
    ("kind", "names"),
    {
        "wait": "cudaDeviceSynchronize cuStreamSynchronize_ptsz hipEventSynchronize cudaMemcpy cuMemcpyDtoH "
        "cuMemcpyDtoH_v2 cudaMemcpy_ptds_v7000 hipMemcpyWithStream cudaMemcpy2D cudaMemcpyFromSymbol",
        "launch": "cudaLaunchKernelExC cuLaunchKernel cudaGraphLaunch cudaMemcpyAsync cuMemcpyDtoHAsync_v2 "
        "cuMemcpyDtoD_v2 cuMemsetD8Async hipExtModuleLaunchKernel",
        "allocation": "cudaMalloc cudaFree cudaHostAlloc cuMemAlloc_v2 cuMemCreate "
        "hipHostMalloc cudaHostRegister",
        "other": "cudaGetDevice cudaStreamWaitEvent cudaEventQuery cudaLaunchHostFunc cuMemGetInfo_v2",
    }.items(),
)
def test_a_call_has_the_kind_of_its_name_unless_one_is_stored(kind, names):
    for name in names.split():
        assert (name, call_kind(name)) == (name, kind)
        assert call_kind(name, "wait") == "wait"


@pytest.mark.parametrize("seed", range(40))
def test_a_launch_is_the_first_call_of_its_process_with_that_id(seed):
    pick = random.Random(seed).choice
    pids = [None, 5, 7, 9][seed % 2 : 2 + seed % 3]
    calls = [(pick(pids), pick([None, 1, 2, 3, 2**40]), start) for start in range(seed % 9, 0, -1)]
    work = [(pid, correlation) for pid in (None, 5, 6, 7, 9, 11) for correlation in (None, 0, 1, 2, 3, 2**40)]

    def launch(pid, correlation):
        fitting = [
            at for at, c in enumerate(calls) if correlation and c[1] == correlation and pid in (None, c[0])
        ]
        return fitting[-1] if len({calls[at][0] for at in fitting}) == 1 else -1

    found = find_launches(table("pid correlation", work), table("pid correlation start_ns", calls))
    assert found.tolist() == [launch(*row) for row in work]


TRACE = [
    ("ProfilerStep#7, op_id = 1", 1, 0, 100),
    ("fwd/bwd, op_id = 2", 1, 10, 90),
    ("aten::mm, seq = 3, op_id = 3, sizes = [[4, 8], []], input_op_ids = [(0,0)]", 1, 20, 30),
    ("cub::DeviceReduce", 1, 40, 50),
    ("ProfilerStep#8, op_id = 4", 1, 110, 200),
    ("MmBackward0, seq = 3, op_id = 5", 1, 120, 130),
]
LAUNCHES = (25, 45, 105, 125)
EXPECTED = [
    ("fwd/bwd", '["fwd/bwd"]', "aten::mm", "[[4, 8], []]", 0, 1025),
    ("fwd/bwd/cub::DeviceReduce", '["fwd/bwd", "cub::DeviceReduce"]', None, None, 0, 1045),
    (None, None, None, None, None, 1105),
    (None, None, "MmBackward0", None, 1, 1125),
]


@pytest.mark.parametrize("live_since_ns", [None, 0])
@pytest.mark.parametrize("cuts", [[], [26], [15, 46, 107, 126], list(range(1, 220, 7))])
def test_a_trace_gives_the_same_whole_or_in_rounds_and_live_or_imported(live_since_ns, cuts):
    attributor, work, batches = Attributor(live_since_ns), [], []
    for since, until in zip([0, *cuts], [*cuts, STILL_OPEN], strict=True):
        attributor.add_ranges(nvtx(*(row for row in TRACE if since <= row[3] < until)))
        attributor.set_open_ranges(
            nvtx(*((*row[:3], STILL_OPEN) for row in TRACE if row[2] < until <= row[3]))
        )
        if launched := [at for at in LAUNCHES if since <= at < until]:
            assert set(with_kinds(calls_at(*launched))["kind"].to_pylist()) == {"launch"}
            attributor.add_calls(calls_at(*launched))
            rows = attributor.attribute(work_of(*launched)).to_pylist()
            work += [
                tuple(map(row.get, ["scope", "scope_levels", "op", "shapes", "frame", "stack"]))
                for row in rows
            ]
        batches += attributor.retire(until)
    assert work == EXPECTED
    assert stored(batches, "frames", "id start_ns end_ns") == [(0, 0, 100), (1, 110, 200)]
    assert sorted(stored(batches, "scopes", "start_ns path")) == [(10, "fwd/bwd"), (40, EXPECTED[1][0])]


def test_work_keeps_its_own_values_but_an_operators_stack_goes_before_its_launchs():
    attributor = Attributor()
    attributor.add_calls(calls_at(25, 26, 45))
    attributor.add_ranges(nvtx(("a/b", 1, 0, 90)))
    attributor.add_ranges(table("name thread start_ns end_ns operator stack", [("mm", 1, 20, 30, True, 4)]))
    work = work_of(25, 26, 45).append_column("scope", pa.array(["x/y", None, None]))
    assert values(attributor.attribute(work), "scope scope_levels stack") == [
        ("x/y", None, 4),
        ("a/b", '["a/b"]', 4),
        ("a/b", '["a/b"]', 1045),
    ]


def test_a_programs_own_frames_take_over_from_a_profilers_steps():
    attributor = Attributor(live_since_ns=0)
    attributor.add_ranges(nvtx(("ProfilerStep#1", 1, 5, 20)))
    attributor.frames.end_at([30, 50])
    attributor.add_ranges(nvtx(("ProfilerStep#2", 1, 20, 40)))
    batches = attributor.retire(STILL_OPEN)
    assert stored(batches, "frames", "id start_ns end_ns") == [(0, 5, 20), (1, 20, 30), (2, 30, 50)]
    assert stored(batches, "scopes", "path") == []


def test_a_task_that_ran_twice_has_one_scope_and_only_the_work_that_it_launched():
    attributor = Attributor(0, re.compile("request"))
    attributor.add_calls(calls_at(15, 25, 35))
    attributor.add_ranges(ranges_of([("request", 1, 10, 20, None), ("request", 1, 30, 40, 10)]))
    assert attributor.attribute(work_of(15, 25, 35))["scope"].to_pylist() == ["request", None, "request"]
    batches = attributor.retire(STILL_OPEN)
    assert stored(batches, "scopes", "start_ns end_ns") == [(10, 40)]
    assert stored(batches, "frames", "start_ns end_ns") == [(0, 40)]


def test_live_work_whose_launch_went_unseen_is_placed_before_the_next_launch():
    attributor = Attributor(0)
    attributor.add_calls(calls_at(15))
    attributor.add_ranges(nvtx(("a", 1, 10, 20)))
    assert values(attributor.attribute(work_of(14, 15)), "submit_ns scope") == [(None, "a"), (15, "a")]


def test_thirty_thousand_processes_keep_their_own_launches():
    pid = np.arange(30_000)
    calls = pa.table({"pid": pid, "correlation": pid * 0 + 1, "start_ns": pid})
    work = pa.table({"pid": pa.array([*pid[::-1], *[None] * len(pid)]), "correlation": [1] * 2 * len(pid)})
    assert find_launches(work, calls).tolist() == [*pid[::-1], *[-1] * len(pid)]


def present(attributor, start_ns, end_ns):
    columns = "id stream start_ns end_ns cpu_busy_ns cpu_wait_ns sync_interval slowed"
    row = attributor.frames.new_id(), "window 0", start_ns, end_ns, 1, end_ns, 1, False
    rows = table(columns, [row])
    attributor.frames.ranges.add(rows.set_column(1, "stream", rows["stream"].dictionary_encode()))


def test_presents_are_the_frames_of_all_work_until_the_program_marks_its_own():
    attributor = Attributor(live_since_ns=0)
    attributor.add_calls(calls_at(5, 15, 25, 35, 55))
    (loading,) = values(attributor.attribute(work_of(5)), "frame")
    for start_ns in range(10, 60, 10):
        present(attributor, start_ns, start_ns + 10)
    attributor.frames.end_at([29, 39, 61])
    assert values(attributor.attribute(work_of(15, 25, 35, 55)), "frame") == [(1,), (2,), (3,), (4,)]
    batches = attributor.retire(31) + attributor.retire(STILL_OPEN)
    assert stored(batches, "frames", "id stream start_ns end_ns") == [
        (1, "window 0", 10, 20),
        *((2, "steps", 20, 29), (3, "steps", 29, 39), (4, "steps", 39, 61)),
    ]
    # Only a frame with exactly one present has its figures.
    waits = [row.get("cpu_wait_ns") for name, rows in batches if name == "frames" for row in rows.to_pylist()]
    assert (loading, waits) == ((0,), [20, None, 30, None])


def test_a_label_goes_inside_the_scope_that_submitted_it():
    attributor = Attributor(live_since_ns=0)
    attributor.add_ranges(nvtx(("a/b", 1, 10, 20)))
    rows = [(1, 15, None, None), (1, 15, "sky/sun", None), (1, 25, "c/d", '["c/d"]')]
    work = table("thread submit_ns scope scope_levels", rows)
    assert values(attributor.attribute(work), "scope scope_levels") == [
        ("a/b", '["a/b"]'),
        ("a/b/sky/sun", '["a/b", "sky", "sun"]'),
        ("c/d", '["c/d"]'),
    ]
