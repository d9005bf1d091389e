"""An instance and a device of gpugauge's own."""

from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_char_p, c_float, c_void_p, pointer
from typing import Any

from gpugauge.backends.vulkan.native import constants as c
from gpugauge.backends.vulkan.native import structs as s
from gpugauge.backends.vulkan.native.loader import Functions, VulkanError, filled, listed, text
from gpugauge.backends.vulkan.physical import COUNTERS_FEATURE, Family, PhysicalDevice
from gpugauge.model.errors import InputError, UnavailableError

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
