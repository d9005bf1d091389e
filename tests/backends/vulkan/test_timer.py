import os
import time

import numpy as np
import pytest
import vulkan as vk

import gpugauge as gg
from gpugauge.backends.vulkan import Timestamps
from gpugauge.backends.vulkan.device import CommandBuffer
from tests.backends.vulkan.rig import (
    JOB_NS,
    STRICT,
    Program,
    device_with_fill,
    device_with_job,
    narrow_timestamps,
    spans,
    submit_timed,
)
from tests.mesa import ANV, INTEL_JOB_NS, LAVAPIPE, under


@pytest.mark.parametrize("back_to_back", [False, True])
@under(ANV)
def test_ticks_become_nanoseconds_and_setup_is_left_out(back_to_back):
    with device_with_job() as (on, job), on.timer(back_to_back=back_to_back) as timer:
        for _ in range(10):
            submit_timed(timer, job, setup=job)
        timings = timer.poll(wait=True)
        assert len(timer.poll(wait=True).marks) == 0
    assert timings.marks.tolist() == list(range(20))
    assert spans(timings) == [JOB_NS] * 10


@under(ANV)
def test_the_clock_may_wrap_in_mid_job():
    os.environ["SIMULATED_I915_FIRST_TICK"] = str(2**36 - 2500)
    with device_with_job() as (on, job), on.timer() as timer:
        for _ in range(5):
            submit_timed(timer, job)
        timings = timer.poll(wait=True)
    assert spans(timings) == [JOB_NS] * 5
    assert timings.times_ns[-1] - timings.times_ns[0] < 6 * JOB_NS


@under(LAVAPIPE)
def test_a_real_clock_is_followed_over_several_wraps():
    with device_with_job() as (on, job):
        on.execute(job)
        narrow_timestamps(on, 29)  # 0.54 s
        with on.timer() as timer:
            found = []
            for pause in (0, 1.2, 0):
                time.sleep(pause)
                before_ns = time.perf_counter_ns()
                submit_timed(timer, job)
                found.append((before_ns, timer.poll(wait=True).times_ns[0], time.perf_counter_ns()))
    (first_before, first, first_after), _, (last_before, last, last_after) = found
    assert last_before - first_after <= last - first <= last_after - first_before


@under(LAVAPIPE)
def test_a_job_that_outlasts_the_clock_is_refused():
    with device_with_job(groups=256, steps=30_000) as (on, job):
        narrow_timestamps(on, 24)
        with on.timer() as timer, pytest.raises(gg.DeviceError, match=r"wrap every 0\.017 s"):
            submit_timed(timer, job)
            timer.poll(wait=True)


@under(LAVAPIPE)
def test_timings_that_were_left_for_a_whole_wrap_are_taken_again():
    with device_with_job() as (on, job):
        narrow_timestamps(on, 24)
        with on.timer() as timer:
            submit_timed(timer, job)
            on.finish()
            time.sleep(0.02)
            timings = timer.poll(wait=True)
    assert timings.disjoint
    assert len(timings.marks) == 0


@under(STRICT)
def test_submissions_and_setup_do_not_overlap_the_workload():
    with device_with_fill() as (on, fill), on.timer(back_to_back=True) as timer:
        for _ in range(8):
            submit_timed(timer, fill, setup=fill)
        assert (np.diff(timer.poll(wait=True).times_ns) > 0).all()


@under(LAVAPIPE)
def test_the_time_is_most_of_what_the_host_waits():
    with device_with_job(groups=256, steps=10_000) as (on, job), on.timer() as timer:
        on.execute(job)
        began_ns = time.perf_counter_ns()
        submit_timed(timer, job)
        (span_ns,) = spans(timer.poll(wait=True))
        assert 0.5 < span_ns / (time.perf_counter_ns() - began_ns) < 1


@under(ANV)
def test_a_submission_may_hold_thousands_of_marks():
    with device_with_job() as (on, job), on.timer() as timer:
        for count in (3, 1500, 70, 1500):
            (commands,) = timer.begin()
            marks = [timer.mark()]
            for _ in range(count):
                job(commands)
                marks.append(timer.mark(commands))
            timer.submit()
            timings = timer.poll(wait=True)
            assert timings.marks.tolist() == marks
            assert set(np.diff(timings.times_ns)) <= {JOB_NS, JOB_NS + 1}


@pytest.mark.parametrize("views", [1, 2])
@under(LAVAPIPE)
def test_marks_may_stand_in_a_render_pass(views):
    with Program(multiview=True) as program:
        render_pass = program.render_pass(views)
        with program.gauge().timer() as timer:

            def frame(commands):
                with render_pass(commands):
                    timer.mark()
                    timer.mark()

            for _ in range(3):
                submit_timed(timer, frame)
            timings = timer.poll(wait=True)
    assert len(timings.marks) == 12
    assert 0 <= timings.times_ns.min() < timings.times_ns.max() < 60e9


@under(LAVAPIPE)
def test_marks_may_stand_in_a_secondary_command_buffer():
    with Program() as program:
        level = vk.VK_COMMAND_BUFFER_LEVEL_SECONDARY
        info = vk.VkCommandBufferAllocateInfo(commandPool=program.pool, level=level, commandBufferCount=1)
        secondaries = vk.vkAllocateCommandBuffers(program.device, info)
        inherited = vk.VkCommandBufferInheritanceInfo()
        with program.gauge().timer() as timer:

            def frame(commands):
                vk.vkBeginCommandBuffer(
                    secondaries[0], vk.VkCommandBufferBeginInfo(pInheritanceInfo=inherited)
                )
                timer.mark(secondaries[0])
                vk.vkEndCommandBuffer(secondaries[0])
                vk.vkCmdExecuteCommands(commands, 1, secondaries)

            for _ in range(3):
                submit_timed(timer, frame)
            assert (np.diff(timer.poll(wait=True).times_ns) >= 0).all()


@under(LAVAPIPE)
def test_a_mark_that_never_runs_is_an_error():
    with gg.Vulkan.create(deadline=0.3) as on, on.holding() as owned, on.timer() as timer:
        forgotten = CommandBuffer(on, owned)
        forgotten.begin()
        submit_timed(timer, lambda _: timer.mark(forgotten.handle))
        on.finish(30)
        with pytest.raises(gg.DeviceError, match="VK_NOT_READY"):
            timer.poll(wait=True)
        assert timer.mark() == -1


@under(ANV)
def test_a_hung_device_gives_an_error_and_can_be_used_once_it_recovers():
    with device_with_job(deadline=0.2) as (on, job):
        began = time.monotonic()
        with pytest.raises(gg.DeviceError, match=r"within 0\.2 s"), on.timer() as timer:
            os.environ["SIMULATED_I915_HUNG"] = "1"
            submit_timed(timer, job)
            timer.poll(wait=True)
        assert time.monotonic() - began < 5
        del os.environ["SIMULATED_I915_HUNG"]
        with on.timer() as timer:
            submit_timed(timer, job)
            assert spans(timer.poll(wait=True)) == [JOB_NS]


@under(LAVAPIPE.but(VK_INSTANCE_LAYERS=""))  # the layer objects to an event that is set so late
def test_a_workload_that_waits_for_an_event_gives_an_error():
    with Program() as program:
        event, on = program.make("Event"), program.gauge(deadline=0.2)
        stages = (vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT)
        with pytest.raises(gg.DeviceError, match="waiting for an event"), on.timer() as timer:
            (commands,) = timer.begin()
            vk.vkCmdWaitEvents(commands, 1, [event], *stages, *(0, None) * 3)
            timer.submit()
            timer.poll(wait=True)
        vk.vkSetEvent(program.device, event)
        on.finish(30)


@under(ANV)
def test_closing_a_hung_device_does_not_hang():
    began = time.monotonic()
    with pytest.raises(gg.DeviceError, match="did not finish"), device_with_job(deadline=0.2) as (on, job):
        os.environ["SIMULATED_I915_HUNG"] = "1"
        on.execute(job)
    assert time.monotonic() - began < 10


@under(LAVAPIPE)
def test_a_queue_without_usable_timestamps_is_refused():
    with gg.Vulkan.create() as on:
        on.physical.tick_ns = float("inf")
        with pytest.raises(gg.UnavailableError, match="timestampPeriod"):
            Timestamps(on)
        narrow_timestamps(on, 0)
        with pytest.raises(gg.UnavailableError, match="has no timestamps"), on.timer():
            pass


@under(ANV)
def test_timestamps_directly():
    os.environ["SIMULATED_I915_FIRST_TICK"] = str(2**36 - 500)
    with device_with_job() as (on, job):
        with Timestamps(on) as stamps:
            on.execute(lambda commands: (stamps.write(commands, 0), job(commands), stamps.write(commands, 1)))
            assert stamps.elapsed_ns() == pytest.approx(INTEL_JOB_NS)
            with pytest.raises(gg.InputError, match="no query 2"):
                on.execute(lambda commands: stamps.write(commands, 2))
        with pytest.raises(gg.InputError, match="closed"):
            stamps.elapsed_ns()
