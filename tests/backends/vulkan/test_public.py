"""Vulkan through the calls and commands that users have."""

import json
import threading
from ctypes import c_void_p, pointer

import pytest
import vulkan as vk

import gpugauge as gg
from gpugauge.backends.vulkan.demo import Scramble
from gpugauge.backends.vulkan.functions import Functions, address_of
from tests.backends.vulkan.rig import JOB_NS, STRICT, Frame, Program, device_with_fill, device_with_job
from tests.mesa import ANV, LAVAPIPE, run_python, under
from tests.mesa.drivers import ROOT


def scoped(job):
    def workload(commands):
        job(commands)
        with gg.scope("outer"):
            job(commands)
            with gg.scope("inner", commands=commands):
                job(commands)

    return workload


@pytest.mark.parametrize("options", [{}, {"repeats": 3}, {"regime": "sustained", "iterations": 20}], ids=str)
@under(ANV)
def test_measure(options):
    with device_with_job() as (on, job):
        measured = gg.measure(scoped(job), on=on, setup=job, **options)
    times = [measured.time, measured.scopes["outer"].time, measured.scopes["outer/inner"].time]
    assert [time.value for time in times] == pytest.approx([3 * JOB_NS, 2 * JOB_NS, JOB_NS], abs=2)
    assert measured.converged


@under(STRICT)
def test_repeated_calls_do_not_overlap():
    with device_with_fill() as (on, fill):
        assert gg.measure(fill, on=on, repeats=4, iterations=3).time.value > 0


@under(ANV)
def test_compare():
    with device_with_job() as (on, job):
        compared = gg.compare(scoped(job), job, on=on)
    assert (compared.verdict, compared.ratio.value) == ("faster", pytest.approx(1 / 3, rel=1e-4))


@under(ANV)
def test_counters_for_the_whole_and_each_scope():
    with device_with_job() as (on, job):
        asked = ["compute_shader_invocations", "GPU Time Elapsed", "overview", "intel_report"]
        measured = gg.measure(scoped(job), on=on, counters=asked, setup=job)
    places = [measured, measured.scopes["outer"], measured.scopes["outer/inner"]]
    assert [place.counters["compute_shader_invocations"].value for place in places] == [1920, 1280, 640]
    assert measured.scopes["outer/inner"].counters["GPU Time Elapsed"].value == JOB_NS
    assert measured.cycles.value == 150_000
    assert "opaque" in measured.counters["intel_report"].reason
    assert {len(report) for report in measured.samples["report"].drop_null().to_pylist()} == {536}


@under(LAVAPIPE)
def test_scopes_of_setup_and_of_other_threads_stay_out_of_the_command_buffer():
    def elsewhere():
        with gg.scope("loading"):
            pass

    def workload(commands):
        job(commands)
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()

    with device_with_job() as (on, job):
        counters = ["compute_shader_invocations"]
        measured = gg.measure(workload, on=on, setup=scoped(job), counters=counters, iterations=3)
    assert measured.counters["compute_shader_invocations"].value == 640
    assert not measured.scopes


@pytest.mark.parametrize("reused", [False, True])
@under(ANV)
def test_record_with_two_frames_in_flight(reused, tmp_path):
    with Program() as program:
        on = program.gauge()
        job, frames = program.job(on), [Frame(program), Frame(program)]
        with gg.record(tmp_path / "frames.gauge", on=on):
            for index in range(10):
                frame = frames[index % 2]
                if index < 2 or not reused:
                    with frame.recording() as commands, gg.scope("draw", commands=commands):
                        job(commands)
                frame.submit()
                gg.frame()
    work = gg.open(tmp_path / "frames.gauge").sql("select name, frame from work order by start_ns")
    assert work["name"].to_pylist() == ["draw"] * 10
    assert work["frame"].to_pylist() == list(range(10))


def test_the_counters_command():
    listed = json.loads(run_python(ANV, "-m", "gpugauge", "counters", "--backend", "vulkan", "--json").stdout)
    assert len(listed["counters"]) >= 181 + 11 + 1


@pytest.mark.parametrize("driver", [LAVAPIPE, ANV], ids=lambda driver: driver.name)
def test_the_example(driver):
    printed = run_python(driver, ROOT / "examples" / "vulkan_buffers.py").stdout
    assert "fill" in printed
    assert "copy" in printed
    assert ("GTI Read Throughput" in printed) == (driver is ANV)


@under(LAVAPIPE)
def test_a_dispatch_is_timed_after_the_device_has_drawn():
    with Program() as program:
        render_pass, on = program.render_pass(), program.gauge()
        job = program.job(on, steps=20000)

        def workload(commands):
            with render_pass(commands):
                pass
            with gg.scope("dispatch"):
                job(commands)

        measured = gg.measure(workload, on=on, iterations=10)
    assert measured.scopes["dispatch"].time.value > measured.time.value / 2


@under(ANV)
def test_secondary_buffers_are_refused_with_hardware_counters_and_run_without():
    with gg.Vulkan.create(handles="vulkan") as on:
        pool = vk.vkCreateCommandPool(on.device, vk.VkCommandPoolCreateInfo(), None)
        level = vk.VK_COMMAND_BUFFER_LEVEL_SECONDARY
        info = vk.VkCommandBufferAllocateInfo(commandPool=pool, level=level, commandBufferCount=1)
        secondaries = vk.vkAllocateCommandBuffers(on.device, info)
        often = vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT
        begin = vk.VkCommandBufferBeginInfo(flags=often, pInheritanceInfo=vk.VkCommandBufferInheritanceInfo())
        with on.holding() as owned:
            vk.vkBeginCommandBuffer(secondaries[0], begin)
            Scramble(on, owned, 1, 1)(secondaries[0])
            vk.vkEndCommandBuffer(secondaries[0])

            def workload(commands):
                vk.vkCmdExecuteCommands(commands, 1, secondaries)

            own_pointer = Functions.of_device(on.handle).bare("vkCmdExecuteCommands")
            listed = pointer(c_void_p(address_of(secondaries[0])))

            def through_own_pointer(commands):
                own_pointer(c_void_p(address_of(commands)), 1, listed)

            for each in (workload, through_own_pointer):
                with pytest.raises(gg.InputError, match="vkCmdExecuteCommands"):
                    gg.measure(each, on=on, counters=["GPU Busy"], iterations=2)
                assert gg.measure(each, on=on, iterations=2).time.value >= JOB_NS - 1
        vk.vkDestroyCommandPool(on.device, pool, None)
