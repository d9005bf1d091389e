"""What a physical device offers, and what has to be enabled to use it."""

import sys
import uuid
from ctypes import c_void_p
from dataclasses import dataclass
from typing import Any

from gpugauge.backends.vulkan.handles import address_of
from gpugauge.backends.vulkan.native import constants as c
from gpugauge.backends.vulkan.native import structs as s
from gpugauge.backends.vulkan.native.loader import Functions, filled, listed, text
from gpugauge.model.errors import InputError
from gpugauge.model.source import VENDORS, Device

KHR_COUNTERS = c.KHR_PERFORMANCE_QUERY_EXTENSION_NAME
INTEL_COUNTERS = c.INTEL_PERFORMANCE_QUERY_EXTENSION_NAME
CALIBRATION = c.EXT_CALIBRATED_TIMESTAMPS_EXTENSION_NAME
STATISTICS_FEATURE = "pipelineStatisticsQuery"
COUNTERS_FEATURE = "performanceCounterQueryPools"

# The structure that holds each feature.
FEATURES = {
    STATISTICS_FEATURE: "VkPhysicalDeviceFeatures",
    COUNTERS_FEATURE: "VkPhysicalDevicePerformanceQueryFeaturesKHR",
}

_NO_COUNTERS = {
    "Intel": "On Linux, Intel's counters need root, or: sysctl dev.i915.perf_stream_paranoid=0",
    "AMD": "Mesa's radv has counters on RDNA2, and from Mesa 26 on RDNA3.",
    "NVIDIA": "NVIDIA's counters are reached through the CUDA back end.",
}


@dataclass(frozen=True)
class Requirements:
    """What to enable in vkCreateDevice. Timing needs none of it."""

    extensions: tuple[str, ...] = ()
    features: tuple[str, ...] = ()

    def __str__(self) -> str:
        features = (f"{FEATURES[name]}.{name}" for name in self.features)
        return ", ".join((*self.extensions, *features)) or "nothing"


@dataclass(frozen=True)
class Family:
    index: int
    graphics: bool
    compute: bool
    timestamp_bits: int
    transfer_only: bool = False

    @property
    def kind(self) -> str:
        kinds = {"graphics": self.graphics, "compute": self.compute, "transfer": self.transfer_only}
        return next((kind for kind, is_it in kinds.items() if is_it), "video")


class PhysicalDevice:
    def __init__(self, vk: Functions, handle: int) -> None:
        self.vk, self.handle = vk, handle
        self.properties = filled(s.PhysicalDeviceProperties, vk.vkGetPhysicalDeviceProperties, handle)
        self.memory = filled(s.PhysicalDeviceMemoryProperties, vk.vkGetPhysicalDeviceMemoryProperties, handle)
        self.name = text(self.properties.deviceName)
        self.tick_ns: float = self.properties.limits.timestampPeriod
        # Once it has drawn anything, lavapipe leaves timestamps to its rasteriser's threads, which take them
        # at any time during a later dispatch. Each has to be followed by a command that waits for them.
        self.stamps_late = self.name.startswith("llvmpipe")
        extensions = listed(s.ExtensionProperties, vk.vkEnumerateDeviceExtensionProperties, handle, None)
        self.extensions = frozenset(text(extension.extensionName) for extension in extensions)
        families = listed(s.QueueFamilyProperties, vk.vkGetPhysicalDeviceQueueFamilyProperties, handle)
        self.families = [_family(index, family) for index, family in enumerate(families)]

    @classmethod
    def from_handles(cls, instance: object, physical_device: object) -> "PhysicalDevice":
        """Takes the user's handles, in any of the forms that `address_of` knows."""
        owner, handle = address_of(instance, "VkInstance"), address_of(physical_device, "VkPhysicalDevice")
        vk = Functions.of_instance(owner)
        if handle not in listed(c_void_p, vk.vkEnumeratePhysicalDevices, owner):
            raise InputError(
                f"{handle:#x} is not a physical device of this instance. The order of the handles is: "
                "instance, physical_device, device, queue."
            )
        return cls(vk, handle)

    def family(self, index: int) -> Family:
        # Other queues cannot reset a query.
        usable = [family.index for family in self.families if family.graphics or family.compute]
        if index not in usable:
            raise InputError(
                f"{self.name} has no graphics or compute queue family {index!r}. Choose from: {usable}."
            )
        return self.families[index]

    def why_no_counters(self) -> str:
        return _NO_COUNTERS.get(VENDORS.get(self.properties.vendorID, ""), "Timing works without it.")

    def core_features(self) -> Any:
        return filled(s.PhysicalDeviceFeatures, self.vk.vkGetPhysicalDeviceFeatures, self.handle)

    def requirements(self) -> Requirements:
        """All that gpugauge can use of this device. An extension's presence promises its feature."""
        extensions = [name for name in (KHR_COUNTERS, INTEL_COUNTERS, CALIBRATION) if name in self.extensions]
        features = [STATISTICS_FEATURE] if self.core_features().pipelineStatisticsQuery else []
        if KHR_COUNTERS in extensions:
            features.append(COUNTERS_FEATURE)
        return Requirements(tuple(extensions), tuple(features))

    def api_version(self) -> str:
        return _dotted(self.properties.apiVersion)

    def describe(self, properties_2: str | None) -> Device:
        """The device as a capture stores it.

        `properties_2` names the instance's function for extended properties, which give the UUID.
        """
        found = self.properties
        driver = s.PhysicalDeviceDriverProperties()
        identity = s.PhysicalDeviceIDProperties(driver if found.apiVersion >= c.API_VERSION_1_2 else None)
        if properties_2 and found.apiVersion >= c.API_VERSION_1_1:
            getattr(self.vk, properties_2)(self.handle, s.PhysicalDeviceProperties2(identity))
        heaps = self.memory.memoryHeaps[: self.memory.memoryHeapCount]
        return Device(
            name=self.name,
            uuid=str(uuid.UUID(bytes=bytes(identity.deviceUUID))) if any(identity.deviceUUID) else None,
            vendor=VENDORS.get(found.vendorID),
            vendor_id=found.vendorID,
            product_id=found.deviceID or None,
            driver=text(driver.driverInfo) or _driver_version(found.vendorID, found.driverVersion),
            memory_bytes=max(heap.size for heap in heaps if heap.flags & c.MEMORY_HEAP_DEVICE_LOCAL_BIT),
            software=found.deviceType == c.PHYSICAL_DEVICE_TYPE_CPU,
        )


def _family(index: int, found: Any) -> Family:
    graphics, compute = found.queueFlags & c.QUEUE_GRAPHICS_BIT, found.queueFlags & c.QUEUE_COMPUTE_BIT
    copies = found.queueFlags & c.QUEUE_TRANSFER_BIT and not graphics and not compute
    return Family(index, bool(graphics), bool(compute), found.timestampValidBits, bool(copies))


def _dotted(version: int) -> str:
    return f"{version >> 22 & 0x7F}.{version >> 12 & 0x3FF}.{version & 0xFFF}"


def _driver_version(vendor_id: int, version: int) -> str:
    """The driver's version as text. Each vendor packs it into the number in a way of its own."""
    if VENDORS.get(vendor_id) == "NVIDIA":
        return f"{version >> 22}.{version >> 14 & 0xFF:02}.{version >> 6 & 0xFF:02}"
    if VENDORS.get(vendor_id) == "Intel" and sys.platform == "win32":
        return f"{version >> 14}.{version & 0x3FFF}"
    return _dotted(version)
