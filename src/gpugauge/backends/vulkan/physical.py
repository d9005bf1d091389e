"""What a physical device offers, and the making of an instance and a device of gpugauge's own."""

import sys
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_char_p, c_float, c_void_p, pointer
from dataclasses import dataclass
from typing import Any

from gpugauge.backends.vulkan import constants as c
from gpugauge.backends.vulkan import structs as s
from gpugauge.backends.vulkan.functions import Functions, VulkanError, address_of, filled, listed, text
from gpugauge.model.errors import InputError, UnavailableError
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
    """A queue family."""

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
    """A VkPhysicalDevice, with its properties. `vk` has the functions of its instance."""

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


NO_DRIVER_REMEDY = "Install your GPU's Vulkan driver (on Debian and Ubuntu, mesa-vulkan-drivers has most)."

# Other types rank 2, above the CPU.
_RANKS = {
    c.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: 0,
    c.PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: 1,
    c.PHYSICAL_DEVICE_TYPE_CPU: 3,
}


def create_instance(owned: ExitStack) -> tuple[int, list[PhysicalDevice]]:
    loader = Functions.of_instance(None)
    offered = listed(s.ExtensionProperties, loader.vkEnumerateInstanceExtensionProperties, None)
    # MoltenVK is listed only to those who ask for devices that are not fully conformant.
    wanted = {c.KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME} & {text(e.extensionName) for e in offered}
    info = s.InstanceCreateInfo(
        flags=c.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if wanted else 0,
        pApplicationInfo=pointer(s.ApplicationInfo(pEngineName=b"gpugauge", apiVersion=c.API_VERSION_1_3)),
        **_extension_fields(list(wanted)),
    )
    try:
        instance: int = filled(c_void_p, loader.vkCreateInstance, info, None).value
        vk = Functions.of_instance(instance)
        owned.callback(vk.vkDestroyInstance, instance, None)
        handles = listed(c_void_p, vk.vkEnumeratePhysicalDevices, instance)
    except VulkanError as error:
        raise UnavailableError(f"No Vulkan device was found: {error} {NO_DRIVER_REMEDY}") from None
    if not handles:
        raise UnavailableError(f"No Vulkan device was found. {NO_DRIVER_REMEDY}")
    return instance, [PhysicalDevice(vk, handle) for handle in handles]


def choose_device(devices: Sequence[PhysicalDevice], wanted: int | str | None) -> PhysicalDevice:
    """Picks a physical device by its index or by part of its name. Without either, it picks the best."""
    if isinstance(wanted, str):
        matches = [device for device in devices if wanted.lower() in device.name.lower()]
    else:
        matches = [device for index, device in enumerate(devices) if wanted in (None, index)]
    if not matches:
        listing = "; ".join(f"{index}: {device.name}" for index, device in enumerate(devices))
        raise InputError(f"There is no Vulkan device {wanted!r}. Choose from: {listing}.")
    return min(matches, key=lambda device: _RANKS.get(device.properties.deviceType, 2))


def best_family(physical: PhysicalDevice) -> Family:
    return max(
        physical.families, key=lambda family: (family.compute, family.timestamp_bits > 0, family.graphics)
    )


def create_device(
    owned: ExitStack, physical: PhysicalDevice, family: int, more_extensions: Sequence[str]
) -> tuple[int, int]:
    """A device and its queue, with what gpugauge can use and with every core feature that costs nothing."""
    if missing := sorted(set(more_extensions) - physical.extensions):
        raise UnavailableError(f"{physical.name} does not offer {', '.join(missing)}.")
    needs = physical.requirements()
    obligatory = physical.extensions & {c.KHR_PORTABILITY_SUBSET_EXTENSION_NAME}
    core = physical.core_features()
    core.robustBufferAccess = False  # its bounds checks would slow what is measured
    counters = s.PhysicalDevicePerformanceQueryFeaturesKHR(performanceCounterQueryPools=True)
    queue = s.DeviceQueueCreateInfo(
        queueFamilyIndex=family, queueCount=1, pQueuePriorities=pointer(c_float(1))
    )
    info = s.DeviceCreateInfo(
        counters if COUNTERS_FEATURE in needs.features else None,
        queueCreateInfoCount=1,
        pQueueCreateInfos=pointer(queue),
        pEnabledFeatures=pointer(core),
        **_extension_fields(sorted({*needs.extensions, *more_extensions, *obligatory})),
    )
    device: int = filled(c_void_p, physical.vk.vkCreateDevice, physical.handle, info, None).value
    vk = Functions.of_device(device)
    owned.callback(vk.vkDestroyDevice, device, None)
    return device, filled(c_void_p, vk.vkGetDeviceQueue, device, family, 0).value


def _extension_fields(names: Sequence[str]) -> dict[str, Any]:
    encoded = s.array(c_char_p, [name.encode() for name in names])
    return {"enabledExtensionCount": len(names), "ppEnabledExtensionNames": encoded}
