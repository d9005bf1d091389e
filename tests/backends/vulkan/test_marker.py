"""Marks in command buffers that the program submits."""

import os
import time
from unittest import mock

import numpy as np
import pytest

from gpugauge.backends.vulkan import marker as marking
from gpugauge.backends.vulkan.device import CommandBuffer
from gpugauge.backends.vulkan.marker import Slots
from gpugauge.timeline.clocks import to_host
from tests.backends.vulkan.rig import JOB_NS, Frame, Program, gathered, narrow_timestamps
from tests.mesa import ANV, LAVAPIPE, under


def record_marked(frame, marker, job, jobs=1):
    with frame.recording() as commands:
        first = marker.mark(commands)
        for _ in range(jobs):
            job(commands)
        return first, marker.mark(commands)


@pytest.mark.parametrize("driver", [LAVAPIPE, ANV], ids=lambda driver: driver.name)
@under("driver")
def test_two_frames_in_flight_in_few_slots(driver):
    with Program() as program, mock.patch.object(marking, "MOST_LIVE_MARKS", 64):
        on = program.gauge()
        job, frames, polls = program.job(on, steps=2000), [Frame(program), Frame(program)], []
        with on.marker() as marker:
            for index in range(60):
                record_marked(frames[index % 2], marker, job, jobs=1 + index % 3)
                frames[index % 2].submit()
                polls.append(marker.poll(wait=False))
            polls.append(marker.poll(wait=True))
    marks, times_ns = gathered(polls)
    assert marks.tolist() == list(range(120))
    assert sum(poll.lost for poll in polls) == 0
    assert (np.diff(times_ns) >= 0).all()
    if driver.name == "anv":
        assert np.rint((times_ns[1::2] - times_ns[::2]) / JOB_NS).tolist() == [1, 2, 3] * 20


@pytest.mark.parametrize("driver", [LAVAPIPE, ANV], ids=lambda driver: driver.name)
@under("driver")
def test_reused_command_buffers_come_once_for_each_run(driver):
    with Program() as program:
        on = program.gauge()
        job, frames, polls = program.job(on), [Frame(program) for _ in range(3)], []
        with on.marker() as marker:
            pairs = [record_marked(frame, marker, job) for frame in frames]
            order = [0, 1] * 20 + [2, 0]
            for index in order:
                frames[index].submit()
                polls.append(marker.poll(wait=False))
            polls.append(marker.poll(wait=True))
    marks, times_ns = gathered(polls)
    assert marks.tolist() == [mark for index in order for mark in pairs[index]]
    assert (np.diff(times_ns) > 0).all()


@pytest.mark.parametrize("views", [1, 2])
@under(LAVAPIPE)
def test_marks_may_stand_in_a_reused_render_pass(views):
    with Program(multiview=True) as program:
        render_pass, on, frame, polls = program.render_pass(views), program.gauge(), Frame(program), []
        with on.marker() as marker:
            with frame.recording() as commands, render_pass(commands):
                marker.mark(commands)
                marker.mark(commands)
            for _ in range(3):
                frame.submit()
                polls.append(marker.poll(wait=True))
    assert gathered(polls)[0].tolist() == [0, 1] * 3


@pytest.mark.parametrize("extensions", [[], ["VK_EXT_calibrated_timestamps"]])
@under(LAVAPIPE)
def test_marks_land_between_the_hosts_submit_and_wait(extensions):
    with Program(extensions=extensions) as program:
        on = program.gauge()
        narrow_timestamps(on, 32)  # lavapipe's clock is the host's, which would hide a missing calibration
        job, frame = program.job(on), Frame(program)
        with on.marker() as marker:
            pairs = [marker.calibrate()]
            record_marked(frame, marker, job)
            before_ns = time.perf_counter_ns()
            frame.submit()
            frame.wait()
            after_ns = time.perf_counter_ns()
            polls = [marker.poll(wait=False)]
            assert (marker.calibrate() == pairs[0]) == (not extensions)
            polls.append(marker.poll(wait=True))
            pairs.append(marker.calibrate())
    start_ns, end_ns = to_host(gathered(polls)[1], pairs)
    slack_ns = 2 * sum(pair.error_ns for pair in pairs)
    assert before_ns - slack_ns <= start_ns < end_ns <= after_ns + slack_ns
    assert pairs[1].host_ns > after_ns


@under(ANV)
def test_polling_does_not_wait_for_the_device():
    with Program() as program:
        on = program.gauge()
        job, frame = program.job(on), Frame(program)
        with on.marker() as marker:
            assert marker.mark() == -1
            record_marked(frame, marker, job)
            frame.submit()
            os.environ["SIMULATED_I915_HUNG"] = "1"
            polls = [marker.poll(wait=False) for _ in range(5)]
            marker.calibrate()
            del os.environ["SIMULATED_I915_HUNG"]
    assert len(gathered(polls)[0]) == 0


@under(ANV)
def test_a_program_far_ahead_of_the_device_loses_nothing():
    with Program() as program, mock.patch.object(marking, "_MOST_FRAMES_IN_FLIGHT", 3):
        on, polls = program.gauge(), []
        job, frame = program.job(on), Frame(program)
        with on.marker() as marker, mock.patch.object(CommandBuffer, "done", return_value=False):
            record_marked(frame, marker, job)
            for _ in range(8):
                frame.submit()
                polls.append(marker.poll(wait=False))
            polls.append(marker.poll(wait=True))
    assert [len(poll.marks) for poll in polls] == [0, 0, 0, 2, 2, 2, 2, 2, 6]


@under(LAVAPIPE)
def test_command_buffers_outlive_a_recording():
    with Program() as program:
        on = program.gauge()
        job, old, new = program.job(on), Frame(program), Frame(program)
        with on.marker() as marker:
            record_marked(old, marker, job)
        old.submit()
        with on.marker() as marker:
            assert record_marked(new, marker, job) == (0, 1)
            old.submit()
            new.submit()
            assert marker.poll(wait=True).marks.tolist() == [0, 1]


@under(LAVAPIPE)
def test_marks_without_room_or_without_a_certain_time_are_counted():
    with Program() as program, mock.patch.object(marking, "MOST_LIVE_MARKS", 4):
        on, frame = program.gauge(), Frame(program)
        narrow_timestamps(on, 24)
        with on.marker() as marker:
            with frame.recording() as commands:
                assert [marker.mark(commands) for _ in range(5)] == [0, 1, 2, 3, -1]
            assert marker.poll(wait=True).lost == 1
            frame.submit()
            time.sleep(0.02)
            assert marker.poll(wait=True).lost == 4


def test_handles_that_never_come_again_do_not_use_up_the_slots():
    slots = Slots(256)
    for mark in range(5000):
        slot = slots.free.pop()
        slots.buffers[slot], slots.marks[slot] = 4096 + mark, mark
        assert slots.note_written(np.arange(slots.count_used()) == slot)[1].tolist() == [mark]
