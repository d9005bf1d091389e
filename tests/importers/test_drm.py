"""The scheduler's timeline, which must be the same from binary and from text."""

import pytest

import gpugauge as gg
from gpugauge.importers import drm, ftrace_dat, ftrace_text
from tests.importers.ftrace_files import STAGES, Event, as_dat, as_text, job

T0 = 500 * 10**9


@pytest.fixture(params=[as_dat, as_text])
def opened(request, tmp_path):
    def write_and_open(events):
        path = tmp_path / "trace"
        path.write_bytes(request.param([event._replace(time_ns=event.time_ns + T0) for event in events]))
        return gg.open(path)

    return write_and_open


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr(ftrace_dat, "ONE_CPU_BYTES", 4096)
    monkeypatch.setattr(ftrace_text, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(drm, "EVENTS_AT_ONCE", 100)


def rows(capture, *columns):
    work = capture.table("work").sort_by([("end_ns", "ascending"), ("queue", "ascending")])
    return [tuple(row.values()) for row in work.select(columns).to_pylist()]


@pytest.mark.parametrize("kind", STAGES)
def test_a_job_starts_when_its_predecessor_on_the_ring_ends(opened, kind):
    capture = opened(
        job(kind, 1, (0, 10, 100))
        + job(kind, 2, (5, 20, 150), thread=200)
        + job(kind, 3, (6, 30, 60), ring="sdma0")
        + job(kind, 4, (7, 400_000_000, 400_000_900))
    )
    assert rows(capture, "queue", "pid", "submit_ns", "queued_ns", "start_ns", "end_ns") == [
        ("sdma0", 100, 6, 30, 30, 60),
        ("gfx", 100, 0, 10, 10, 100),
        ("gfx", 200, 5, 20, 100, 150),
        ("gfx", 100, 7, 400_000_000, 400_000_000, 400_000_900),
    ]
    (source,) = capture.sources
    assert [(p.pid, p.name) for p in source.processes] == [(100, "game"), (200, "tmux: server-2")]
    assert (source.records, source.complete, source.warnings, source.clock.origin_ns) == (12, True, [], T0)


@pytest.mark.parametrize("scheduler", ["old", "new"])
def test_a_job_that_both_amdgpu_and_the_scheduler_log_counts_once(opened, scheduler):
    times = [(0, 10, 100), (5, 20, 150), (7, 30, None)]
    events = [e for n, t in enumerate(times) for kind in ("amdgpu", scheduler) for e in job(kind, n, t)]
    capture = opened(events)
    assert rows(capture, "start_ns", "end_ns") == [(10, 100), (100, 150)]
    assert capture.sources[0].details["jobs_without_end"] == 1


def test_the_scheduled_fence_with_the_same_seqno_is_not_the_end(opened):
    capture = opened(job("amdgpu", 1, (0, 10, 100)) + job("amdgpu", 1, (None, None, 12), context=4))
    assert rows(capture, "context", "queue_sequence", "end_ns") == [(5, 1, 100)]


def test_a_fence_address_that_is_used_again_is_a_new_job(opened):
    times = [(0, 10, 20), (30, 40, None), (60, 70, 80), (None, 90, 95)]
    capture = opened([event for t in times for event in job("old", 0, t, address=0xFFFF0000)])
    assert rows(capture, "submit_ns", "start_ns", "end_ns") == [(0, 10, 20), (60, 70, 80), (None, 90, 95)]


@pytest.mark.parametrize("kind", STAGES)
def test_jobs_without_a_start_or_an_end_are_counted_and_not_invented(opened, kind):
    capture = opened(job(kind, 1, (0, None, 50)) + job(kind, 2, (1, 20, 90)) + job(kind, 3, (2, 30, None)))
    assert rows(capture, "start_ns", "end_ns") == [(50, 90)]
    source = capture.sources[0]
    assert (source.details["jobs_without_start"], source.details["jobs_without_end"]) == (1, 1)
    assert "left out" in source.warnings[0]


def test_rings_of_one_name_on_two_devices_run_side_by_side(opened):
    capture = opened(job("new", 1, (0, 10, 100)) + job("new", 1, (1, 20, 90), dev="0000:08:00.0", context=7))
    assert rows(capture, "device", "start_ns") == [(1, 20), (0, 10)]
    assert [device.name for device in capture.sources[0].devices] == ["0000:03:00.0", "0000:08:00.0"]


def test_a_ring_that_finishes_out_of_order_is_reported(opened):
    capture = opened(job("old", 1, (0, 10, 100)) + job("old", 2, (1, 20, 90)))
    assert "Two GPUs may share" in capture.sources[0].warnings[0]


def test_the_window_begins_when_the_last_cpu_does(opened):
    source = opened(job("new", 1, (0, 10, 100)) + job("new", 2, (200, 210, 300))).sources[0]
    assert (source.window_start_ns, source.window_end_ns) == (100, 300)


def test_vertical_blanks_become_vsync_readings(opened):
    capture = opened([*job("new", 1, (0, 10, 100)), Event(50, 0, 0, "drm_vblank_event", {"crtc": 1})])
    assert capture.table("telemetry", ["time_ns", "name", "value"]).to_pylist() == [
        {"time_ns": 50, "name": "vsync", "value": 1.0}
    ]


def test_a_trace_without_gpu_events_says_what_it_holds_and_how_to_record(opened):
    source = opened([Event(n, 0, 100, "sched_waking", {"comm": "x" * 200}) for n in range(50)]).sources[0]
    assert source.records == 50
    assert "50 events (sched_waking)" in source.no_work_reason
    assert "trace-cmd record" in source.no_work_reason


@pytest.mark.parametrize("kind", STAGES)
def test_the_result_does_not_depend_on_where_the_file_is_cut_into_steps(opened, kind, small_steps):
    step = 100_000
    times = [(n * step, n * step + 10, (n + 3) * step) for n in range(900)]
    events = [e for n, t in enumerate(times) for e in job(kind, n, t, address=256 + n % 8)]
    capture = opened(events)
    expected = [(0, 10, 3 * step)] + [(submit, end - step, end) for submit, _, end in times[1:]]
    assert rows(capture, "submit_ns", "start_ns", "end_ns") == expected
    assert capture.sources[0].warnings == []


def test_jobs_that_never_end_are_given_up_and_still_counted(opened, small_steps, monkeypatch):
    monkeypatch.setattr(drm, "_MAX_OPEN_EVENTS", 50)
    events = [event for n in range(999) for event in job("amdgpu", n, (n * 10, None, None))]
    assert opened(events).sources[0].details["jobs_without_end"] == 999


@pytest.mark.parametrize("name", ["amdgpu_steamvr.dat.gz", "amdgpu_steamvr.report.txt.gz"])
def test_the_real_amdgpu_trace(shared, name):
    capture = gg.open(shared / "traces" / "ftrace" / name)
    query = "select count(submit_ns) jobs, sum(end_ns - start_ns)::bigint busy from work where queue = 'gfx'"
    (gfx,) = capture.sql(query).to_pylist()
    assert gfx == {"jobs": 2752, "busy": pytest.approx(1_389_572_617, rel=0.005)}
    (source,) = capture.sources
    assert source.records == 54_993
    assert source.details["events"]["amdgpu_sched_run_job"] == 4420
    assert source.window_end_ns - source.window_start_ns == pytest.approx(1.63e9, rel=0.001)
    assert {p.name for p in source.processes} == {"amdgpu_cs:0", "RenderThread", "VKRenderThread"}
