"""The Vulkan layer: its place in the loader's chain, and the making of instances and devices."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import CFUNCTYPE, c_char_p, c_int32, c_uint32, c_void_p, pointer
from typing import Any, NamedTuple

from gpugauge.backends.vulkan import constants as c
from gpugauge.backends.vulkan import physical as p
from gpugauge.backends.vulkan import structs as s
from gpugauge.backends.vulkan.functions import Functions
from gpugauge.layers import hooks
from gpugauge.layers.hooks import word
from gpugauge.layers.log import ASKED_COUNTERS, log
from gpugauge.layers.vulkan import calls
from gpugauge.layers.vulkan.device import HOST_RESET, Device, devices

Lookup = Callable[[int | None, bytes], int | None]
_LOOKUP = CFUNCTYPE(c_void_p, c_void_p, c_char_p)
_CREATE_INSTANCE = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p)
_CREATE_DEVICE = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p, c_void_p)
_SET_LOADER_DATA = CFUNCTYPE(c_int32, c_void_p, c_void_p)
# The GPU's UUID and the device's extensions depend on these.
_CORE_SINCE_1_1 = (
    c.KHR_GET_PHYSICAL_DEVICE_PROPERTIES_2_EXTENSION_NAME,
    c.KHR_EXTERNAL_MEMORY_CAPABILITIES_EXTENSION_NAME,
)

_MOST_HOOKS = 256  # for one driver

# From vk_layer.h.
LINK_INFO, DATA_CALLBACK = 0, 1
NegotiateLayerInterface = s.plain(
    "NegotiateLayerInterface",
    _head=c_void_p * 2,
    loaderLayerInterfaceVersion=c_uint32,
    pfnGetInstanceProcAddr=c_void_p,
    pfnGetDeviceProcAddr=c_void_p,
    pfnGetPhysicalDeviceProcAddr=c_void_p,
)
LayerDeviceCreateInfo = s.plain("LayerDeviceCreateInfo", _head=c_void_p * 2, function=c_uint32, u=c_void_p)
LayerDeviceLink = s.plain(
    "LayerDeviceLink", pNext=c_void_p, pfnNextGetInstanceProcAddr=c_void_p, pfnNextGetDeviceProcAddr=c_void_p
)


class _Instance(NamedTuple):
    handle: int
    lookup: Lookup
    properties_2: str | None  # the name of its function for extended properties


# Both by the loader's dispatch table, which is the first word of every handle that belongs to one of them.
_instances: dict[int, _Instance] = {}
_device_lookups: dict[int, Lookup] = {}


def vulkan(interface: int, *_: int) -> bool:
    """Answers vkNegotiateLoaderLayerInterfaceVersion."""
    offer = NegotiateLayerInterface.from_address(interface)
    offer.loaderLayerInterfaceVersion = 2
    offer.pfnGetInstanceProcAddr = _OWN[b"vkGetInstanceProcAddr"]
    offer.pfnGetDeviceProcAddr = _OWN[b"vkGetDeviceProcAddr"]
    offer.pfnGetPhysicalDeviceProcAddr = None
    return True


def _instance_function(handle: int, name: bytes) -> int | None:
    if name in _OWN or not handle:
        return _OWN.get(name)
    below = _instances[word(handle)].lookup(handle, name)
    # Loaders ask here for the functions of debug utils, although those are a device's.
    return _hooked(name, below) if b"DebugUtils" in name else below


def _device_function(handle: int, name: bytes) -> int | None:
    if name == b"vkGetDeviceProcAddr":
        return _OWN[name]
    below = _device_lookups[word(handle)](handle, name)
    return _hooked(name, below) if word(handle) in devices else below


def _hooked(name: bytes, below: int | None) -> int | None:
    hook = calls.hook_for(name)
    return hooks.install(hook, below) if hook and below and hooks.has_room(1) else below


def _loader_node(info: Any, kind: int, function: int) -> Any:
    """One of the structures that the loader has put into the chain. Those of instances begin alike."""
    found = (node for node in s.nodes(info.pNext) if node.sType == kind)
    nodes = (LayerDeviceCreateInfo.from_address(ctypes.addressof(node)) for node in found)
    return next(node for node in nodes if node.function == function)


def _create(
    info: Any, kind: int, add: Callable[[Any, list[object]], None], create: Callable[[Any], int]
) -> tuple[int, Any]:
    """Calls the next layer with what `add` adds to a copy of `info`, and if that fails with `info` itself.

    Gives the result, and the structure that it came from.
    """
    node = _loader_node(info, kind, LINK_INFO)
    following = LayerDeviceLink.from_address(node.u).pNext
    node.u, kept, changed = following, list[object](), type(info).from_buffer_copy(info)
    with suppress(Exception):
        add(changed, kept)
        if (result := create(changed)) == c.Result.SUCCESS:
            return result, changed
    node.u = following  # the layers below have moved it on
    return create(info), None


def _extensions(info: Any) -> list[str]:
    return [name.decode() for name in info.ppEnabledExtensionNames[: info.enabledExtensionCount]]


def _enable(info: Any, extensions: Sequence[str]) -> None:
    names = [name.encode() for name in dict.fromkeys([*_extensions(info), *extensions])]
    info.enabledExtensionCount, info.ppEnabledExtensionNames = len(names), s.array(c_char_p, names)


def _create_instance(info_address: int, allocator: int, made: int) -> int:
    info, kind = s.InstanceCreateInfo.from_address(info_address), c.STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO
    link = LayerDeviceLink.from_address(_loader_node(info, kind, LINK_INFO).u)
    lookup = _LOOKUP(link.pfnNextGetInstanceProcAddr)
    create = _CREATE_INSTANCE(lookup(None, b"vkCreateInstance"))
    version = info.pApplicationInfo[0].apiVersion if info.pApplicationInfo else 0

    def add(changed: Any, _: list[object]) -> None:
        if version < c.API_VERSION_1_1:
            _enable(changed, _CORE_SINCE_1_1)

    result, changed = _create(info, kind, add, lambda info: create(ctypes.addressof(info), allocator, made))
    if result == c.Result.SUCCESS:
        name = "vkGetPhysicalDeviceProperties2" + "KHR" * (version < c.API_VERSION_1_1)
        _instances[word(word(made))] = _Instance(word(made), lookup, name if changed else None)
    return result


def _create_device(physical_handle: int, info_address: int, allocator: int, made: int) -> int:
    info, kind = s.DeviceCreateInfo.from_address(info_address), c.STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO
    instance = _instances[word(physical_handle)]
    link = LayerDeviceLink.from_address(_loader_node(info, kind, LINK_INFO).u)
    create = _CREATE_DEVICE(_LOOKUP(link.pfnNextGetInstanceProcAddr)(instance.handle, b"vkCreateDevice"))
    lookup, features = _LOOKUP(link.pfnNextGetDeviceProcAddr), list[str]()

    def physical() -> p.PhysicalDevice:
        return p.PhysicalDevice(Functions(instance.lookup, instance.handle), physical_handle)

    def add(changed: Any, kept: list[object]) -> None:
        features.extend(_enable_for_device(changed, physical(), kept))

    def call(info: Any) -> int:
        return int(create(physical_handle, ctypes.addressof(info), allocator, made))

    result, changed = _create(info, kind, add, call)
    if result != c.Result.SUCCESS:
        return result
    handle = word(made)
    _device_lookups[word(handle)] = lookup
    try:
        group = s.find(info.pNext, s.DeviceGroupDeviceCreateInfo)
        if group and group.physicalDeviceCount > 1:
            log.warn("A Vulkan device that spans several GPUs is not recorded.")
        elif not hooks.has_room(_MOST_HOOKS):
            log.warn("The program loaded its Vulkan driver so often that its later devices are not recorded.")
        else:
            adopt = _SET_LOADER_DATA(_loader_node(info, kind, DATA_CALLBACK).u)
            vk = _LayerFunctions(lookup, handle, adopt)
            found = physical()
            index = log.device(found.describe(instance.properties_2), ("Vulkan", found.api_version()))
            devices[word(handle)] = Device(index, found, vk, info, features if changed else [])
    except Exception as error:
        log.fail("A Vulkan device is not recorded", error)
    return result


def _enable_for_device(info: Any, physical: p.PhysicalDevice, kept: list[object]) -> list[str]:
    """Adds to a device what the layer needs of it. Gives the features that the layer may then use."""
    offered, own = physical.requirements(), _extensions(info)
    extensions, features = [name for name in offered.extensions if name == p.CALIBRATION], []

    def switch_on(feature: str, alone: Any, *holders: Any) -> None:
        holder = next(filter(None, (s.editable(info, kind, kept) for kind in (alone, *holders))), None)
        if holder is None:
            s.prepend(info, holder := alone(), kept)
        setattr(holder, feature, True)
        features.append(feature)

    queues = info.pQueueCreateInfos[: info.queueCreateInfoCount]
    copies = any(physical.families[queue.queueFamilyIndex].transfer_only for queue in queues)
    if copies and c.EXT_HOST_QUERY_RESET_EXTENSION_NAME in physical.extensions:
        extensions.append(c.EXT_HOST_QUERY_RESET_EXTENSION_NAME)
        switch_on(HOST_RESET, s.PhysicalDeviceHostQueryResetFeatures, s.PhysicalDeviceVulkan12Features)
    if ASKED_COUNTERS and p.STATISTICS_FEATURE in offered.features:
        if (chained := s.editable(info, s.PhysicalDeviceFeatures2, kept)) is not None:
            chained.features.pipelineStatisticsQuery = True
        else:
            given = info.pEnabledFeatures[0] if info.pEnabledFeatures else s.PhysicalDeviceFeatures()
            info.pEnabledFeatures = pointer(s.PhysicalDeviceFeatures.from_buffer_copy(given))
            info.pEnabledFeatures[0].pipelineStatisticsQuery = True
        features.append(p.STATISTICS_FEATURE)
    counting = [name for name in offered.extensions if name != p.CALIBRATION]
    if ASKED_COUNTERS and set(counting) & set(own):
        log.warn("The program reads the GPU's hardware counters itself, so gpugauge leaves them alone.")
    elif ASKED_COUNTERS and counting:
        extensions += counting
        if p.COUNTERS_FEATURE in offered.features:
            switch_on(p.COUNTERS_FEATURE, s.PhysicalDevicePerformanceQueryFeaturesKHR)
    _enable(info, extensions)
    return features


class _LayerFunctions(Functions):
    """The next layer's functions. Queues and command buffers that are made with them bypass the loader, so
    they have to be given its dispatch table, which the layers below look up."""

    def __init__(self, lookup: Lookup, device: int, adopt: Callable[[int, int], int]) -> None:
        super().__init__(lookup, device)

        def adopting(function: Callable[..., object]) -> Callable[..., None]:
            def call(*arguments: Any) -> None:
                function(*arguments)
                adopt(device, arguments[-1].value)

            return call

        for name in ("vkGetDeviceQueue", "vkAllocateCommandBuffers"):
            setattr(self, name, adopting(getattr(self, name)))


_OWN = {
    b"vkGetInstanceProcAddr": hooks.stand_in("Ky", _instance_function),
    b"vkGetDeviceProcAddr": hooks.stand_in("Ky", _device_function),
    b"vkCreateInstance": hooks.stand_in("KKK", _create_instance),
    b"vkCreateDevice": hooks.stand_in("KKKK", _create_device),
}
