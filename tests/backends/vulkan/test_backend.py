"""Handles, making a device, and what `doctor` is told."""

import ctypes
import os
import pickle
from unittest import mock

import pytest
import vulkan as vk

import gpugauge as gg
from gpugauge.backends import vulkan
from gpugauge.backends.counting import Counting
from gpugauge.backends.protocols import Backend, Marking
from gpugauge.backends.vulkan import demo
from gpugauge.backends.vulkan.timer import Clock
from tests.backends.vulkan.rig import Program, spans, submit_timed
from tests.mesa import ANV, LAVAPIPE, under


def address(handle):
    return int(vk.ffi.cast("uintptr_t", handle))


@pytest.mark.parametrize("form", ["object", "int", "ctypes"])
@under(LAVAPIPE)
def test_workloads_get_their_command_buffer_in_the_users_form(form):
    convert = {"object": lambda h: h, "int": address, "ctypes": lambda h: ctypes.c_void_p(address(h))}[form]
    with Program() as program, gg.Vulkan(*map(convert, program.handles), 0) as on, on.timer() as timer:
        given = []
        submit_timed(timer, given.append)
        assert len(spans(timer.poll(wait=True))) == 1
    assert isinstance(given[0], vk.ffi.CData if form == "object" else int)


@pytest.mark.parametrize("driver", [LAVAPIPE, ANV], ids=lambda driver: driver.name)
@under("driver")
def test_an_instance_of_vulkan_1_0(driver):
    with Program(minor_version=0) as program:
        on = program.gauge()
        assert on.describe().vendor in ("Mesa", "Intel")
        assert on.catalogue().find("compute_shader_invocations")
        with on.timer() as timer:
            submit_timed(timer, program.job(on))
            assert spans(timer.poll(wait=True))[0] > 0


@under(LAVAPIPE)
def test_bad_handles():
    with Program() as program:
        instance, physical, device, queue = program.handles
        for arguments, message in [
            ((instance, physical, queue, device, 0), "Expected a VkDevice"),
            ((None, physical, device, queue, 0), "Expected a VkInstance"),
            ((instance, physical, device, 0, 0), "Expected a VkQueue"),
            ((instance, physical, "device", queue, 0), "Expected a VkDevice"),
            (
                (instance, address(device), address(physical), queue, 0),
                "not a physical device of this instance",
            ),
            ((*program.handles, 7), r"no graphics or compute queue family 7. Choose from: \[0\]"),
        ]:
            with pytest.raises(gg.InputError, match=message):
                gg.Vulkan(*arguments)
        with pytest.raises(gg.InputError, match="deadline"):
            gg.Vulkan(*program.handles, 0, deadline=float("nan"))


@under(ANV)
def test_requirements():
    with Program() as program:
        needs = gg.Vulkan.requirements(program.instance, program.physical)
    assert needs.features == ("pipelineStatisticsQuery", "performanceCounterQueryPools")
    assert needs.extensions == (
        "VK_KHR_performance_query",
        "VK_INTEL_performance_query",
        "VK_EXT_calibrated_timestamps",
    )
    assert "VkPhysicalDevicePerformanceQueryFeaturesKHR.performanceCounterQueryPools" in str(needs)


@under(ANV)
def test_a_device_of_our_own():
    with gg.Vulkan.create("xe graphics", handles="vulkan") as on:
        assert all(isinstance(on, protocol) for protocol in (Backend, Counting, Marking))
        found = on.describe()
        vk.vkDestroyFence(on.device, vk.vkCreateFence(on.device, vk.VkFenceCreateInfo(), None), None)
    assert (found.vendor, found.product_id, found.driver, found.software) == (
        "Intel",
        0x9A49,
        "Mesa 22.3.6",
        False,
    )
    assert len(found.uuid) == 36
    on.close()
    for use in (on.describe, on.catalogue, on.timer().__enter__, on.marker().__enter__):
        with pytest.raises(gg.InputError, match="has been closed"):
            use()


@under(LAVAPIPE)
def test_bad_choices():
    with pytest.raises(gg.InputError, match="Choose from: 0: llvmpipe"):
        gg.Vulkan.create(3)
    with pytest.raises(gg.InputError, match="queue family 9"):
        gg.Vulkan.create(family=9)
    with pytest.raises(gg.UnavailableError, match="does not offer VK_NV_nothing"):
        gg.Vulkan.create(extensions=["VK_NV_nothing"])


@pytest.mark.parametrize(
    ("variable", "message"),
    [("VK_ICD_FILENAMES", "No Vulkan device was found"), ("GPUGAUGE_VULKAN_LIBRARY", "could not be loaded")],
)
@under(LAVAPIPE)
def test_no_driver_or_no_loader(variable, message, tmp_path):
    os.environ[variable] = str(tmp_path / "missing")
    with pytest.raises(gg.UnavailableError, match=message):
        vulkan.opened()
    assert message in vulkan.diagnose()[-1].found
    assert not vulkan.diagnose()[-1].ok


@under(ANV)
def test_diagnosis():
    checks = vulkan.diagnose()
    assert all(check.ok for check in checks)
    for fact in ("libvulkan.so", "36 bits of 52.083 ns", "181 in 25 passes", "VK_INTEL_performance_query"):
        assert any(fact in check.found for check in checks)
    os.environ["SIMULATED_I915_BUSY"] = "1"
    (refused,) = [check for check in vulkan.diagnose() if not check.ok]
    assert "Close other profilers" in refused.remedy


@under(LAVAPIPE)
def test_the_demo_shader_computes_what_its_source_says():
    with vulkan.opened() as on, on.holding() as owned:
        buffer, address = on.mapped_buffer(owned, 256)
        with mock.patch.object(on, "buffer", return_value=buffer):
            on.execute(demo.Scramble(on, owned, groups=1, steps=3))
        found = (ctypes.c_uint32 * 64).from_address(address)[:]
    expected = list(range(64))
    for step in range(3):
        expected = [((state ^ state >> 15) * 747796405 + step) % 2**32 for state in expected]
    assert found == expected


def test_errors_cross_processes():
    error = pickle.loads(pickle.dumps(vulkan.VulkanError("vkQueueSubmit", -4, "Restart.")))
    assert str(error) == "vkQueueSubmit gave VK_ERROR_DEVICE_LOST (-4). Restart."


@under(LAVAPIPE)
def test_calibration_is_used_only_if_it_offers_the_devices_clock():
    def no_domains(handle, count, domains):
        count.value = 0

    with gg.Vulkan.create() as on:
        assert Clock(on).reads_directly
        on.physical.vk.vkGetPhysicalDeviceCalibrateableTimeDomainsEXT = no_domains
        clock = Clock(on)
        assert not clock.reads_directly and clock.calibrate().device_ns > 0
