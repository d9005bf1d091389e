"""`gg.record(on=...)` on each graphics API."""

import asyncio
import itertools
import pickle
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import gpugauge as gg
import gpugauge.api.capture  # once, and not in each test's process
import gpugauge.api.recording
from gpugauge.model.source import ClockPair
from gpugauge.recording import scope_recorder, timed_scopes
from gpugauge.recording.writer import LiveWriter
from tests.backends.vulkan.rig import JOB_NS, Frame, Program
from tests.mesa import ANV, LAVAPIPE, LLVMPIPE, under
from tests.recording.programs import PROGRAMS, awaited_frames, draw_frame, rows, worst_overrun_ns

on_each_api = pytest.mark.parametrize("api", PROGRAMS)
PATHS = ["frame", "frame/light", "frame/heavy"]


@contextmanager
def altered(on, **changes):
    """Each change is given the marker's own method, and the arguments of the call."""
    make = on.marker

    @contextmanager
    def marker():
        with make() as made:
            for name, change in changes.items():
                own = getattr(made, name)
                setattr(made, name, lambda *arguments, own=own, change=change: change(own, *arguments))
            yield made

    with mock.patch.object(on, "marker", marker):
        yield on


def check_calibration(api, path):
    with PROGRAMS[api]() as program, gg.record(path, on=program.on) as recording:
        bounds = awaited_frames(program, 20)
    pairs = recording.open().sources[0].clock.calibration
    assert len(pairs) >= 2
    assert worst_overrun_ns(recording.open(), bounds) <= 2 * max(pair.error_ns for pair in pairs)


@on_each_api
@under(LAVAPIPE)
def test_ranges_lie_between_the_hosts_submit_and_wait(api, tmp_path):
    check_calibration(api, tmp_path / "a.gauge")


@on_each_api
@pytest.mark.gpu
def test_ranges_lie_between_the_hosts_submit_and_wait_on_a_gpu(api, tmp_path):
    check_calibration(api, tmp_path / "a.gauge")


@on_each_api
@under(LAVAPIPE)
def test_frames_in_flight_are_stored_summarised_and_reported(api, tmp_path):
    with PROGRAMS[api]() as program, gg.record(tmp_path / "a.gauge", on=program.on) as recording:
        for _ in range(40):
            draw_frame(program)
            gg.frame()
        draw_frame(program)
    capture = recording.open()
    work, frames, (source,) = rows(capture), rows(capture, "frames"), capture.sources
    assert [row["scope"] for row in work] == PATHS * 41
    assert [row["name"] for row in work] == ["frame", "light", "heavy"] * 41
    assert [row["frame"] for row in work] == [*np.repeat(range(40), 3), None, None, None]
    assert {(row["kind"], row["thread"]) for row in work} == {("range", threading.get_native_id())}
    for row in work[:-3]:
        assert frames[row["frame"]]["start_ns"] <= row["submit_ns"] < frames[row["frame"]]["end_ns"]
    assert len(rows(capture, "scopes")) == len(work)
    assert (source.complete, source.lost, source.frames, source.warnings) == (True, 0, 40, [])
    assert source.api.lower() == api
    assert source.devices[0].software

    summary = capture.summary()
    assert summary.devices[0].busy_ns == sum(row["end_ns"] - row["start_ns"] for row in work[::3])
    assert "frame/heavy" in str(summary)
    capture.report(tmp_path / "a.html")
    assert "frame/heavy" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize("driver", [LAVAPIPE, ANV], ids=lambda driver: driver.name)
@under("driver")
def test_a_reused_command_buffer_has_a_row_in_each_frame_that_ran_it(driver, tmp_path):
    order = [0, 1] * 10 + [None, 2, None, None, 0]
    with Program() as program:
        on = program.gauge()
        job, frames = program.job(on, steps=300), [Frame(program) for _ in range(3)]
        with gg.record(tmp_path / "a.gauge", on=on) as recording:
            for index, frame in enumerate(frames):
                with frame.recording() as commands, gg.scope(f"buffer {index}", commands):
                    for _ in range(index + 1):
                        job(commands)
            for index in order:
                if index is not None:
                    frames[index].submit()
                gg.frame()
    capture = recording.open()
    expected = [(frame, index) for frame, index in enumerate(order) if index is not None]
    work = rows(capture)
    assert [(row["frame"], row["name"]) for row in work] == [(f, f"buffer {i}") for f, i in expected]
    assert (len(rows(capture, "scopes")), capture.sources[0].lost) == (3, 0)
    if driver.name == "anv":
        assert [round((row["end_ns"] - row["start_ns"]) / JOB_NS) for row in work] == [
            index + 1 for _, index in expected
        ]


@pytest.mark.parametrize("drift", [0.005, -0.005])
@under(LAVAPIPE)
def test_a_shifted_drifting_clock_is_put_on_the_hosts(drift, tmp_path):
    def skewed(device_ns):
        return device_ns + np.int64(device_ns * drift) + 10**15

    def poll(own, wait):
        timings = own(wait)
        return replace(timings, times_ns=skewed(timings.times_ns))

    def calibrate(own):
        pair = own()
        return ClockPair(pair.host_ns, int(skewed(pair.device_ns)), pair.error_ns)

    with (
        PROGRAMS["vulkan"]() as program,
        altered(program.on, poll=poll, calibrate=calibrate),
        mock.patch.object(scope_recorder, "_CALIBRATION_EVERY_NS", 200_000_000),
        gg.record(tmp_path / "a.gauge", on=program.on) as recording,
    ):
        time.sleep(0.2)
        bounds = awaited_frames(program, 30, lambda: time.sleep(0.02))
    # Without its rate, the clock would be 1 ms out between two calibrations.
    assert worst_overrun_ns(recording.open(), bounds) < 50_000
    assert len(recording.open().sources[0].clock.calibration) >= 5


@under(LAVAPIPE)
def test_marks_of_a_disjoint_poll_and_marks_given_up_are_lost(tmp_path):
    changes = iter([{}, {"disjoint": True}, {"lost": 5}, {}])
    with (
        PROGRAMS["opengl"]() as program,
        altered(program.on, poll=lambda own, wait: replace(own(wait), **next(changes))),
        gg.record(tmp_path / "a.gauge", on=program.on) as recording,
    ):
        awaited_frames(program, 3)
    assert [row["frame"] for row in rows(recording.open())] == [0, 0, 0, 2, 2, 2]
    assert recording.open().sources[0].lost == 6 + 5
    assert "lost 11 records" in str(recording.summary())


@under(LAVAPIPE)
def test_tasks_have_ranges_of_their_own_and_a_name_may_hold_a_slash(tmp_path):
    async def draw(name):
        with gg.scope(name):
            program.job(None)
            await asyncio.sleep(0)
            program.job(None)

    async def main():
        await asyncio.gather(draw("sky/clouds"), draw("ground"))

    with PROGRAMS["opengl"]() as program, gg.record(tmp_path / "a.gauge", on=program.on) as recording:
        asyncio.run(main())
    capture = recording.open()
    work = sorted(rows(capture), key=lambda row: row["start_ns"])
    named = [("sky/clouds", '["sky/clouds"]'), ("ground", None)]
    assert [(row["name"], row["scope_levels"]) for row in work] == named * 2
    assert all(one["end_ns"] <= later["start_ns"] for one, later in itertools.pairwise(work))
    assert [(row["path"], row["scope_levels"]) for row in rows(capture, "scopes")] == named


@under(LAVAPIPE)
def test_a_scope_around_many_frames_belongs_to_none(tmp_path):
    with PROGRAMS["opengl"]() as program, gg.record(tmp_path / "a.gauge", on=program.on) as recording:
        with gg.scope("level"):
            for _ in range(3):
                with gg.scope("draw"):
                    program.job(None)
                    gg.frame()
                    time.sleep(0.05)  # the recorder sees both scopes open
        gg.scope("unfinished").__enter__()
    capture = recording.open()
    assert [(row["name"], row["frame"]) for row in rows(capture)] == [
        ("level", None),
        *(("draw", frame) for frame in range(3)),
    ]
    assert (rows(capture, "scopes")[-1]["path"], capture.sources[0].lost) == ("unfinished", 1)


@on_each_api
@under(LAVAPIPE)
def test_a_program_without_frames_loses_nothing_in_bounded_memory(api, tmp_path):
    with (
        mock.patch("gpugauge.backends.vulkan.marker.MOST_LIVE_MARKS", 1024),
        mock.patch("gpugauge.backends.webgpu.timestamps.MOST_SLOTS", 2048),
        mock.patch.object(scope_recorder, "_ROUND_EVERY_S", 0.02),
        mock.patch.object(scope_recorder, "_POLL_EVERY_SCOPES", 100),
        mock.patch.object(timed_scopes, "_MOST_THAT_RAN_ONCE", 100),
        PROGRAMS[api]() as program,
        gg.record(tmp_path / "a.gauge", on=program.on) as recording,
    ):
        for index in range(200):
            with program.submission() as commands:
                for _ in range(10):
                    with gg.scope(f"job {index}", commands):
                        pass
            program.wait()
        time.sleep(0.3)  # the recorder catches up
        held_bytes = len(pickle.dumps(recording._recorder._scopes))
    assert held_bytes < 2000 * 16  # each scope that is kept takes 64
    assert [row["name"] for row in rows(recording.open())] == [f"job {i // 10}" for i in range(2000)]
    assert recording.open().sources[0].lost == 0


@on_each_api
@under(LAVAPIPE)
def test_scopes_of_other_threads_are_the_hosts_alone(api, tmp_path):
    with PROGRAMS[api]() as program, gg.record(tmp_path / "a.gauge", on=program.on) as recording:
        thread = threading.Thread(target=gg.scope("loading")(lambda: None))
        thread.start()
        thread.join()
    capture = recording.open()
    assert [(row["path"], row["thread"]) for row in rows(capture, "scopes")] == [
        ("loading", thread.native_id)
    ]
    assert (rows(capture), capture.sources[0].lost) == ([], 0)
    with pytest.raises(gg.NoWorkError, match="was current" if api == "opengl" else "commands=encoder"):
        capture.summary()


@pytest.mark.parametrize("api", ["vulkan", "webgpu"])
@under(LAVAPIPE)
def test_commands_of_the_wrong_kind_do_not_reach_the_program(api, tmp_path):
    with PROGRAMS[api]() as program, gg.record(tmp_path / "a.gauge", on=program.on) as recording:
        with gg.scope("odd", commands="encoder"):
            pass
        draw_frame(program)
    (source,) = recording.open().sources
    assert (source.complete, source.lost, len(rows(recording.open()))) == (True, 2, 3)
    (warning,) = source.warnings
    assert "'encoder'" in warning


@pytest.mark.parametrize(("api", "broken"), [("opengl", "disk"), ("vulkan", "device"), ("webgpu", "device")])
@under(LAVAPIPE)
def test_a_fault_ends_the_recording_and_not_the_program(api, broken, tmp_path):
    failing = threading.Event()

    def unless_failing(own, *arguments):
        if failing.is_set():
            raise OSError("it broke")
        return own(*arguments)

    write = LiveWriter.write
    with PROGRAMS[api]() as program:
        fault = (
            altered(program.on, poll=unless_failing)
            if broken == "device"
            else mock.patch.object(LiveWriter, "write", lambda *arguments: unless_failing(write, *arguments))
        )
        with fault, gg.record(tmp_path / "a.gauge", on=program.on) as recording:
            awaited_frames(program, 3)
            failing.set()
            awaited_frames(program, 3, lambda: time.sleep(0.03))
        with gg.record(tmp_path / "b.gauge", on=program.on) as again:
            draw_frame(program)
    (source,) = recording.open().sources
    assert (source.complete, source.warnings) == (False, ["The recording ended early: it broke"])
    assert broken == "disk" or len(rows(recording.open())) >= 6
    assert len(rows(again.open())) == 3


@on_each_api
@under(LLVMPIPE)  # the validation layer would object, rightly
def test_the_device_may_be_closed_before_the_recording_ends(api, tmp_path):
    program = PROGRAMS[api]()
    with gg.record(tmp_path / "a.gauge", on=program.on) as recording:
        awaited_frames(program, 3)
        program.close()
        if api == "webgpu":
            program.on.device.destroy()
        gg.frame()
    capture = recording.open()
    assert len(rows(capture)) >= 6
    assert capture.sources[0].complete == (api == "opengl")


@under(LAVAPIPE)
def test_a_refused_path_leaves_the_device_free(tmp_path):
    (tmp_path / "taken").write_text("mine")
    with PROGRAMS["webgpu"]() as program:
        with pytest.raises(gg.InputError), gg.record(tmp_path / "taken", on=program.on):
            pass
        with gg.record(tmp_path / "a.gauge", on=program.on) as recording:
            draw_frame(program)
    assert len(rows(recording.open())) == 3


@under(LLVMPIPE)
def test_scopes_may_be_left_out_of_order_or_be_older_than_the_recording(tmp_path):
    older, first, second = map(gg.scope, ["older", "first", "second"])
    with PROGRAMS["opengl"]() as program:
        older.__enter__()
        with gg.record(tmp_path / "a.gauge", on=program.on) as recording:
            first.__enter__()
            second.__enter__()
            for scope in (older, first, second):
                scope.__exit__(None, None, None)
    outer, inner = rows(recording.open())
    assert (outer["scope"], inner["scope"]) == ("first", "first/second")
    assert outer["end_ns"] < inner["end_ns"]
