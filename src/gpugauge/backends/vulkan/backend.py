"""`gg.Vulkan`, the Vulkan back end as users pass it to `on=`, and what `gpugauge doctor` says of it."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import Any, Literal, Self

from gpugauge.backends.graphics import DEADLINE_S, library_at
from gpugauge.backends.protocols import Check
from gpugauge.backends.vulkan import functions, physical
from gpugauge.backends.vulkan.catalogue import VulkanCatalogue
from gpugauge.backends.vulkan.collector import VulkanCollector, guard_secondaries
from gpugauge.backends.vulkan.demo import demo_workloads
from gpugauge.backends.vulkan.device import LogicalDevice
from gpugauge.backends.vulkan.functions import Functions, VulkanError, address_of
from gpugauge.backends.vulkan.intel import IntelPerformanceQuery
from gpugauge.backends.vulkan.khr import KhrCounter, KhrPerformanceQuery, count_passes, list_counters
from gpugauge.backends.vulkan.marker import MarkPool, VulkanMarker
from gpugauge.backends.vulkan.physical import INTEL_COUNTERS, KHR_COUNTERS, PhysicalDevice, Requirements
from gpugauge.backends.vulkan.queries import PipelineStatistics, Timestamps, check_timestamps
from gpugauge.backends.vulkan.timer import VulkanTimer
from gpugauge.model.errors import DeviceError, InputError
from gpugauge.model.measurement import Basis
from gpugauge.model.source import Device

__all__ = [
    "IntelPerformanceQuery", "KhrCounter", "KhrPerformanceQuery", "PipelineStatistics", "Requirements",
    "Timestamps", "Vulkan", "VulkanError", "demo_workloads", "diagnose", "opened",
]  # fmt: skip

_HANDLE_KINDS = ("VkInstance", "VkPhysicalDevice", "VkDevice", "VkQueue")


class Vulkan(LogicalDevice):
    """One queue of a Vulkan device. A workload is `fn(command_buffer)`: it records, and gpugauge submits.

    Handles are integers or objects of the `vulkan` package, and workloads get their command buffer in the
    same form. Counters need what `Vulkan.requirements` lists, with the enabled features named in `features`.
    `deadline` is how many seconds a submission may take.
    """

    name = "vulkan"
    basis: Basis = "timestamps"
    clears_cache = False
    _own_instance = False

    def __init__(
        self,
        instance: object,
        physical_device: object,
        device: object,
        queue: object,
        family: int,
        *,
        features: Collection[str] = (),
        deadline: float = DEADLINE_S,
    ) -> None:
        if not 0 < deadline < math.inf:
            raise InputError(f"deadline must be a positive number of seconds, not {deadline!r}.")
        self.instance, self.physical_device = instance, physical_device
        self.device, self.queue = device, queue
        vk, queue_handle = Functions.of_device(address_of(device, "VkDevice")), address_of(queue, "VkQueue")
        found = PhysicalDevice.from_handles(instance, physical_device)
        features = [features] if isinstance(features, str) else features
        super().__init__(found, vk, (found.family(family), queue_handle), features)
        self.deadline, self.as_users_handle = deadline, functions.handle_converter(device)

    @classmethod
    def create(
        cls,
        device: int | str | None = None,
        *,
        family: int | None = None,
        extensions: Sequence[str] = (),
        handles: Literal["int", "vulkan"] = "int",
        deadline: float = DEADLINE_S,
    ) -> Self:
        """Make a device: the best, or the one with this index or with this in its name.

        With `handles="vulkan"`, its handles and command buffers are objects of the `vulkan` package.
        """
        if handles not in ("int", "vulkan"):
            raise InputError(f'handles must be "int" or "vulkan", not {handles!r}.')
        with ExitStack() as owned:
            instance, devices = physical.create_instance(owned)
            chosen = physical.choose_device(devices, device)
            index = chosen.family(physical.best_family(chosen).index if family is None else family).index
            given: Any = instance, chosen.handle, *physical.create_device(owned, chosen, index, extensions)
            if handles == "vulkan":
                given = map(functions.as_object, _HANDLE_KINDS, given)
            made = cls(*(*given, index), features=chosen.requirements().features, deadline=deadline)
            if made.has(KHR_COUNTERS) or made.has(INTEL_COUNTERS):
                owned.enter_context(guard_secondaries(made))  # before anyone can look up a way round it
            made._own_instance = True
            made.keep(owned.pop_all())
        return made

    @staticmethod
    def requirements(instance: object, physical_device: object) -> Requirements:
        """The extensions and features to enable in vkCreateDevice, of those that this device offers."""
        return PhysicalDevice.from_handles(instance, physical_device).requirements()

    def describe(self) -> Device:
        self.check_open()
        # A user's instance does not tell which version of Vulkan it asked for.
        return self.physical.describe("vkGetPhysicalDeviceProperties2" if self._own_instance else None)

    def api(self) -> tuple[str, str | None]:
        return "Vulkan", self.physical.api_version()

    @contextmanager
    def timer(self, *, back_to_back: bool = False) -> Iterator[VulkanTimer]:
        with self.holding() as owned:
            yield VulkanTimer(self, owned, back_to_back=back_to_back)

    def catalogue(self) -> VulkanCatalogue:
        self.check_open()
        return self._catalogue

    @cached_property
    def _catalogue(self) -> VulkanCatalogue:
        return VulkanCatalogue(self)

    def collector(self, names: Sequence[str]) -> "closing[VulkanCollector]":
        return closing(VulkanCollector(self, self.catalogue().request(names)))

    @contextmanager
    def marker(self) -> Iterator[VulkanMarker]:
        with self.holding() as owned:
            yield VulkanMarker(self, owned, self._mark_pool)

    @cached_property
    def _mark_pool(self) -> MarkPool:
        return MarkPool(self)

    def __repr__(self) -> str:
        return f"<Vulkan: {self.physical.name}, queue family {self.family}>"


opened = Vulkan.create


def diagnose() -> list[Check]:
    found = []
    try:
        found.append(Check("loader", library_at(functions.library().vkGetInstanceProcAddr)))
        with ExitStack() as owned:
            count = len(physical.create_instance(owned)[1])
    except DeviceError as error:
        return [*found, Check("driver", str(error), ok=False)]
    for index in range(count):
        subject = f"device {index}"
        try:
            with Vulkan.create(index, deadline=10) as on:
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
