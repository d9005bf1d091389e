"""Each kind of query, used directly."""

import os
import struct

import pytest

import gpugauge as gg
from gpugauge.backends.vulkan import (
    IntelPerformanceQuery,
    KhrPerformanceQuery,
    PipelineStatistics,
    VulkanError,
)
from gpugauge.backends.vulkan.device import CommandBuffer
from tests.backends.vulkan.rig import JOB_NS, device_with_job
from tests.mesa import ANV, LAVAPIPE, RADV, under


@under(LAVAPIPE)
def test_statistics():
    with device_with_job() as (on, job), PipelineStatistics(on) as statistics:
        for _ in range(2):
            counts = statistics.run(job)
            assert counts == dict.fromkeys(statistics.names, 0) | {"compute_shader_invocations": 640}
        with pytest.raises(gg.InputError, match="Choose pipeline statistics from: vertices_submitted"):
            PipelineStatistics(on, ["vertices"])


@under(RADV)
def test_a_compute_queue_has_only_the_compute_statistic():
    with gg.Vulkan.create(family=1) as on, PipelineStatistics(on) as statistics:
        assert statistics.names == ["compute_shader_invocations"]


@under(LAVAPIPE)
def test_extensions_that_the_device_lacks():
    with gg.Vulkan.create() as on:
        with pytest.raises(gg.UnavailableError, match=r"VK_KHR_performance_query.*llvmpipe.* does not offer"):
            KhrPerformanceQuery(on, ["GPU Busy"])
        with pytest.raises(gg.UnavailableError, match=r"VK_INTEL_performance_query.* does not offer"):
            IntelPerformanceQuery(on)


@under(ANV)
def test_khronos_records_once_and_submits_for_each_pass():
    with (
        device_with_job() as (on, job),
        KhrPerformanceQuery(on, list(KhrPerformanceQuery.counters_of(on))) as query,
    ):
        recorded = []
        values = query.run(lambda commands: recorded.append(job(commands)))
    assert (query.passes, len(values), len(recorded)) == (25, 181, 1)
    assert (values["GPU Time Elapsed"], values["GPU Core Clocks"]) == (JOB_NS, 50_000)
    assert values["GPU Busy"] == pytest.approx(0.2)


@under(RADV)
def test_khronos_gives_nothing_before_the_last_pass():
    with (
        device_with_job() as (on, job),
        KhrPerformanceQuery(on, list(KhrPerformanceQuery.counters_of(on))) as query,
        on.holding() as owned,
    ):
        commands = CommandBuffer(on, owned)
        commands.begin(once=False)
        query.begin(commands.handle)
        job(commands.handle)
        query.end(commands.handle)
        commands.end()
        query.submit(commands.handle, 0)
        with pytest.raises(gg.InputError, match="2 passes, and 1 ran"):
            query.read()
        with pytest.raises(gg.InputError, match="there is no 2"):
            query.submit(commands.handle, 2)
        query.submit(commands.handle, 1)
        assert len(query.read()) == 17


@under(ANV)
def test_khronos_bad_use():
    with gg.Vulkan.create() as on:
        for names in (["GPU Bussy"], []):
            with pytest.raises(gg.InputError, match="181 counters"):
                KhrPerformanceQuery(on, names)
        with KhrPerformanceQuery(on, ["GPU Busy"]), pytest.raises(gg.InputError, match="Another performance"):
            IntelPerformanceQuery(on)
        with IntelPerformanceQuery(on) as query:
            assert query.parameter("hw_counters_supported") is True


@under(ANV.but(SIMULATED_I915_PCI_ID="0x1912"))
def test_intel_report_with_markers_and_overrides():
    with device_with_job() as (on, job), IntelPerformanceQuery(on) as query:
        assert query.parameter("stream_marker_valid_bits") == 25

        def marked(commands):
            query.set_marker(commands, 0xABCD)
            query.set_stream_marker(commands, 2**25 - 1)
            query.set_override(commands, "flush_gpu_caches")
            query.set_override(commands, "null_hardware", enable=False)
            job(commands)

        for _ in range(2):
            report = query.run(marked)["intel_report"]
            assert len(report) == 536
            assert struct.unpack_from("Q", report, 0) == (JOB_NS,)
            assert struct.unpack_from("Q", report, 464) == (0xABCD,)
            query.configure()
        with pytest.raises(gg.InputError, match="25 bits"):
            on.execute(lambda commands: query.set_stream_marker(commands, 2**25))
        with pytest.raises(gg.InputError, match="Choose from: null_hardware"):
            on.execute(lambda commands: query.set_override(commands, "flush"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("NO_METRICS", r"vkAcquirePerformanceConfigurationINTEL gave VK_INCOMPLETE \(5\).*Metrics Discovery"),
        ("BUSY", "vkQueueSetPerformanceConfigurationINTEL gave VK_ERROR_INITIALIZATION_FAILED"),
    ],
)
@under(ANV)
def test_intel_refusals(fault, message):
    os.environ[f"SIMULATED_I915_{fault}"] = "1"
    with device_with_job() as (on, job):
        with pytest.raises(VulkanError, match=message):
            IntelPerformanceQuery(on)
        with IntelPerformanceQuery(on, configure=False) as query:
            with pytest.raises(gg.InputError, match="No configuration"):
                query.run(job)
            del os.environ[f"SIMULATED_I915_{fault}"]
            query.configure()
            assert len(query.run(job)["intel_report"]) == 536
