"""What `gpugauge doctor` says of Vulkan."""

from collections.abc import Iterator
from contextlib import ExitStack

from gpugauge.backends.graphics import loaded_path
from gpugauge.backends.protocols import Check
from gpugauge.backends.vulkan import creation
from gpugauge.backends.vulkan.backend import Vulkan
from gpugauge.backends.vulkan.khr import KhrPerformanceQuery, count_passes, list_counters
from gpugauge.backends.vulkan.native.loader import library
from gpugauge.backends.vulkan.physical import INTEL_COUNTERS, KHR_COUNTERS
from gpugauge.backends.vulkan.queries import PipelineStatistics
from gpugauge.backends.vulkan.timestamps import check_timestamps
from gpugauge.model.errors import DeviceError

_DEADLINE_SECONDS = 10.0


def diagnose() -> list[Check]:
    found = []
    try:
        found.append(Check("loader", loaded_path(library(), "vkGetInstanceProcAddr")))
        with ExitStack() as owned:
            count = len(creation.create_instance(owned)[1])
    except DeviceError as error:
        return [*found, Check("driver", str(error), ok=False)]
    for index in range(count):
        subject = f"device {index}"
        try:
            with Vulkan.create(index, deadline=_DEADLINE_SECONDS) as on:
                found.extend(_device_checks(subject, on))
        except DeviceError as error:
            found.append(Check(subject, str(error), ok=False))
    return found


def _device_checks(subject: str, on: Vulkan) -> Iterator[Check]:
    device = on.describe()
    kind = ", in software on the CPU" if device.software else ""
    yield Check(subject, f"{device.name}, Vulkan {on.physical.api_version()}, {device.driver}{kind}")
    check_timestamps(on)
    calibrated = ", calibrated" if on.can_read_clock() else ""
    bits = on.queue_family.timestamp_bits
    yield Check(f"{subject} timestamps", f"{bits} bits of {on.physical.tick_ns:.5g} ns{calibrated}")
    statistics = PipelineStatistics.offered(on) if on.enables(PipelineStatistics.NEEDS) else []
    yield Check(f"{subject} statistics", f"{len(statistics)} pipeline statistics")
    yield _hardware_counters(f"{subject} counters", on)
    if on.has(INTEL_COUNTERS):
        yield Check(f"{subject} counters", f"opaque reports through {INTEL_COUNTERS}")


def _hardware_counters(subject: str, on: Vulkan) -> Check:
    counters = list_counters(on)
    if not counters:
        return Check(subject, f"none: the driver has no {KHR_COUNTERS}. {on.physical.why_no_counters()}")
    found = f"{len(counters):,} in {count_passes(on, list(counters.values()))} passes through {KHR_COUNTERS}"
    try:
        KhrPerformanceQuery(on, list(counters)[:1]).close()
    except DeviceError as error:
        return Check(subject, found, ok=False, remedy=str(error))
    return Check(subject, found)
