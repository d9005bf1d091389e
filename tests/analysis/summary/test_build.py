import pickle
from itertools import pairwise

import pyarrow.parquet as pq
import pytest

from gpugauge import InputError, NoWorkError
from gpugauge.capture.reader import CaptureReader
from gpugauge.capture.writer import SourceWriter
from gpugauge.model.source import BUSY_IS_UPPER_BOUND, Clock, Device, Process, Source
from tests.analysis.captures import ALL_REDUCE, MS, US, add_source, between, kernel, summary


def on_gpu(uuid, domain="boot 1", origin_ns=0, index=0, **facts):
    devices = [Device(index=index, uuid=uuid, name="H100")]
    return Source(devices=devices, clock=Clock(domain=domain, origin_ns=origin_ns), **{"host": "a"} | facts)


def test_busy_time_is_a_union_and_a_total_is_a_sum(tmp_path):
    found = summary(add_source(tmp_path, work=[kernel(0, 10), kernel(5, 20, queue="b"), kernel(30, 40)]))
    (device,) = found.devices
    assert (device.busy_ns, device.idle_ns, device.span_ns) == (30 * US, 10 * US, 40 * US)
    assert [(q.name, q.busy_ns) for q in found.queues] == [("stream 7", 20 * US), ("b", 15 * US)]
    assert found.work[0].total_ns == 35 * US


def test_idle_time_is_claimed_only_inside_the_window(tmp_path):
    source = Source(window_start_ns=5_000 * US, window_end_ns=5_100 * US)
    found = summary(add_source(tmp_path, source, work=[kernel(0, 10), kernel(4_990, 5_090)]))
    (device,) = found.devices
    assert (device.busy_ns, device.idle_ns, device.busy_share) == (110 * US, 10 * US, 0.9)
    assert found.findings == []


def test_processes_with_one_clock_share_a_device_whatever_its_index(tmp_path):
    add_source(tmp_path, on_gpu("x", pid=1), work=[kernel(0, 100)])
    add_source(
        tmp_path, on_gpu("x", origin_ns=50 * US, index=3, pid=2), work=[kernel(0, 100, device=3, pid=2)]
    )
    found = summary(tmp_path)
    assert [(d.work_count, d.busy_ns) for d in found.devices] == [(2, 150 * US)]
    assert [p.busy_ns for p in found.processes] == [100 * US, 100 * US]


@pytest.mark.parametrize(
    ("second", "warned"), [(on_gpu("y"), 0), (on_gpu("x", host="b"), 0), (on_gpu("x", domain="boot 2"), 1)]
)
def test_another_gpu_host_or_clock_is_never_put_in_the_same_union(tmp_path, second, warned):
    add_source(add_source(tmp_path, on_gpu("x"), work=[kernel(0, 100)]), second, work=[kernel(0, 100)])
    found = summary(tmp_path)
    assert [device.busy_ns for device in found.devices] == [100 * US, 100 * US]
    assert len({device.label for device in found.devices}) == 2
    assert sum("share no clock" in warning for warning in found.warnings) == warned


def test_the_time_between_two_recordings_is_not_idle(tmp_path):
    for origin_ns in (0, 10**9):
        source = on_gpu("x", origin_ns=origin_ns, window_start_ns=0, window_end_ns=100 * US)
        add_source(tmp_path, source, work=[kernel(0, 99)])
    found = summary(tmp_path)
    assert (found.devices[0].idle_ns, found.findings) == (2 * US, [])


def test_only_kernels_overlap_communication_and_users_can_name_more_of_it(tmp_path):
    work = [
        kernel(0, 100, name=ALL_REDUCE),
        kernel(0, 20),
        kernel(20, 90, kind="copy", name="Memcpy HtoD"),
        kernel(200, 230, name="void vllm::cross_device_reduce_1stage<half, 2>(RankData*)"),
        kernel(300, 305, name="my_exchange"),
        kernel(400, 401, name="FuncClamp"),
    ]
    add_source(tmp_path, work=work)
    assert [(d.comm_ns, d.overlap_ns) for d in summary(tmp_path).devices] == [(130 * US, 20 * US)]
    assert summary(tmp_path, communication="^my_").devices[0].comm_ns == 135 * US
    assert summary(tmp_path, communication=["*exchange", "mpi"]).warnings == [
        "No work matches the communication pattern 'mpi'."
    ]


def test_a_scope_has_the_work_that_it_launched_and_the_idleness_while_it_was_open(tmp_path):
    work = [kernel(0, 10, scope="step/a"), kernel(5, 20, scope="step/b/c"), kernel(90, 100)]
    scopes = [between(0, 95, path="step"), between(10, 60, path="step/load")]
    found = summary(add_source(tmp_path, work=work, scopes=scopes)).scopes
    assert {s.path: (s.work_count, s.busy_ns // US, s.idle_ns and s.idle_ns // US) for s in found} == {
        "step": (2, 20, 70),
        "step/a": (1, 10, None),
        "step/b": (1, 15, None),
        "step/b/c": (1, 15, None),
        "step/load": (0, 0, 40),
    }


def test_latency_and_depth_are_unknown_without_submit_times(tmp_path):
    work = [kernel(10, 20, 0), kernel(20, 30, 1), kernel(30, 40, 2), kernel(0, 1, queue="b")]
    known, unknown = summary(add_source(tmp_path, work=work)).queues
    assert (known.latency.median_ns, known.max_depth, known.mean_depth) == (19 * US, 3, 87 / 40)
    assert (unknown.latency, unknown.max_depth, unknown.mean_depth) == (None, None, None)


@pytest.mark.parametrize("process", [1, "1", "game", "GAME.exe"])
def test_one_process_is_chosen_but_the_others_work_is_not_idleness(tmp_path, process):
    source = Source(processes=[Process(1, "Game.exe"), Process(2, "browser.exe")])
    work = [kernel(0, 10), kernel(10, 9_000, pid=2), kernel(9_000, 9_010)]
    found = summary(add_source(tmp_path, source, work=work), process=process)
    assert (found.work_count, found.devices[0].busy_ns, found.devices[0].idle_ns) == (2, 20 * US, 0)
    assert ([p.name for p in found.processes], found.findings) == (["Game.exe"], [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"process": "gmae"}, r"no process 'gmae'.*game \(1\)"),
        ({"process": ""}, "process is empty"),
        ({"from_ns": 50 * US}, "in that window. It runs from 0 ns to 10.00 µs"),
        ({"from_ns": 5, "to_ns": 5}, "window is empty"),
        ({"to_ns": "2s"}, "number of nanoseconds"),
        ({"communication": ["x|"]}, "matches every kernel"),
    ],
)
def test_a_choice_that_cannot_be_met_is_explained(tmp_path, options, message):
    add_source(tmp_path, Source(processes=[Process(1, "game")]), work=[kernel(0, 10)])
    with pytest.raises(InputError, match=message):
        summary(tmp_path, **options)


def test_an_empty_capture_gives_its_writers_reason(tmp_path):
    add_source(tmp_path, Source(no_work_reason="The program is not Python."))
    with pytest.raises(NoWorkError, match="The program is not Python"):
        summary(tmp_path)


def test_what_weakens_the_figures_is_a_warning(tmp_path):
    source = Source(lost=1_234, flags=[BUSY_IS_UPPER_BOUND], warnings=["3 packets have no end."])
    unusable = [kernel(5, 2), kernel(0, 1) | {"end_ns": None}, kernel(0, 1) | {"end_ns": 2**63 - 1}]
    add_source(tmp_path, source, work=[kernel(0, 1), *unusable])
    SourceWriter(tmp_path, source).flush()
    found = summary(tmp_path)
    assert (found.work_count, found.devices[0].busy_is_upper_bound) == (1, True)
    expected = ("lost 1,234 records", "incomplete", "upper bound", "3 packets", "3 rows")
    assert all(part in warning for part, warning in zip(expected, found.warnings, strict=True))


def test_rows_with_nothing_but_times_in_a_part_without_statistics(tmp_path):
    add_source(tmp_path, work=[{"start_ns": 5, "end_ns": 8}, {"start_ns": 10, "end_ns": 10}])
    (part,) = (tmp_path / "work").iterdir()
    pq.write_table(pq.read_table(part, columns=["start_ns", "end_ns"]), part, write_statistics=False)
    found = summary(tmp_path)
    assert [(d.name, d.work_count, d.busy_ns, d.idle_ns) for d in found.devices] == [(None, 2, 3, 2)]
    assert (found.processes[0].pid, found.work[0].short_name) == (None, "(unnamed)")


def test_a_damaged_part_is_named(tmp_path):
    (part,) = (add_source(tmp_path, work=[kernel(0, 1)]) / "work").iterdir()
    part.write_bytes(part.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{part.name} is damaged"):
        summary(tmp_path)


def test_each_group_can_go_to_another_process_without_the_rest_of_the_capture(tmp_path):
    for rank in range(12):
        add_source(tmp_path, Source(rank=rank), work=[kernel(0, 10 + rank, name=ALL_REDUCE, scope="a")])
    sizes = []

    def far_away(function, groups):
        for group in groups:
            sizes.append(len(sent := pickle.dumps((function, group))))
            received, argument = pickle.loads(sent)
            yield pickle.loads(pickle.dumps(received(argument)))

    assert summary(tmp_path, map=far_away) == summary(tmp_path)
    assert len(sizes) == 12
    assert max(sizes) < len(pickle.dumps(CaptureReader(tmp_path))) / 2


def training_recording(root, steps=6):
    """100 ms of start-up around one kernel, then steps of 1 ms that the host launches in 0.1 ms."""
    source = Source(kind="recording", window_start_ns=0, window_end_ns=500 * MS)
    begins = [100_000 + 100 * step for step in range(steps + 1)]
    frames = [between(a, b, stream="steps") for a, b in pairwise([0, *begins])]
    work = [kernel(40_000, 41_000, frame=0)]
    work += [kernel(100_000 + 1000 * n, 101_000 + 1000 * n, begins[n], frame=n + 1) for n in range(steps)]
    return add_source(root, source, work=work, frames=frames)


def test_a_recording_is_not_judged_by_its_start_up_or_its_end(tmp_path):
    found = summary(training_recording(tmp_path))
    assert (found.devices[0].window_ns, found.devices[0].idle_ns) == (66 * MS, 59 * MS)
    assert found.findings == []
    assert [finding.kind for finding in summary(tmp_path, from_ns=0).findings] == ["idle_gaps"]


def test_the_rate_of_steps_is_the_gpu_s_where_the_host_runs_ahead(tmp_path):
    (steps,) = summary(training_recording(tmp_path)).frames
    assert (steps.time.median_ns, steps.fps, steps.low_1_percent_fps) == (MS // 10, 1000, 1000)


def test_a_software_device_is_labelled(tmp_path):
    source = Source(devices=[Device(name="llvmpipe", software=True)])
    found = summary(add_source(tmp_path, source, work=[kernel(0, 5)]))
    assert found.devices[0].software
    assert found.warnings[0].startswith("llvmpipe is a software device")


def test_only_missing_work_is_said_to_bear_on_idle_time(tmp_path):
    add_source(tmp_path, work=[kernel(0, 10)], scopes=[between(0, 10, path="load")])
    next((tmp_path / "scopes").iterdir()).unlink()
    (warning,) = [warning for warning in summary(tmp_path).warnings if "lacks" in warning]
    assert "idle" not in warning
