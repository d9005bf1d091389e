"""Calling Vulkan: its functions' signatures, finding them, their error codes, and handles."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER as P
from ctypes import c_char_p, c_uint32, c_void_p
from ctypes import c_int32 as code
from ctypes import c_size_t as size
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from ctypes import c_void_p as ptr
from importlib import import_module
from typing import Any

from gpugauge.backends.vulkan import structs as s
from gpugauge.backends.vulkan.constants import Result
from gpugauge.model.errors import DeviceError, InputError, UnavailableError
from gpugauge.model.scopes import vulkan_address

# Kinds of object that have a vkCreate and a vkDestroy of the usual shape.
_OBJECTS = (
    "Buffer", "CommandPool", "DescriptorPool", "DescriptorSetLayout", "Event", "Fence", "PipelineLayout",
    "QueryPool", "ShaderModule",
)  # fmt: skip

# Each function's result and arguments. A result of `code` is a VkResult.
# fmt: off
SIGNATURES: dict[str, tuple[Any, ...]] = {
    **{f"vkCreate{kind}": (code, ptr, P(getattr(s, f"{kind}CreateInfo")), ptr, P(u64)) for kind in _OBJECTS},
    **{f"vkDestroy{kind}": (None, ptr, u64, ptr) for kind in (*_OBJECTS, "Pipeline")},

    "vkEnumerateInstanceExtensionProperties": (code, ptr, P(u32), P(s.ExtensionProperties)),
    "vkCreateInstance": (code, P(s.InstanceCreateInfo), ptr, P(ptr)),
    "vkDestroyInstance": (None, ptr, ptr),
    "vkEnumeratePhysicalDevices": (code, ptr, P(u32), P(ptr)),
    "vkEnumerateDeviceExtensionProperties": (code, ptr, ptr, P(u32), P(s.ExtensionProperties)),
    "vkGetPhysicalDeviceProperties": (None, ptr, P(s.PhysicalDeviceProperties)),
    "vkGetPhysicalDeviceProperties2": (None, ptr, P(s.PhysicalDeviceProperties2)),
    "vkGetPhysicalDeviceProperties2KHR": (None, ptr, P(s.PhysicalDeviceProperties2)),
    "vkGetPhysicalDeviceFeatures": (None, ptr, P(s.PhysicalDeviceFeatures)),
    "vkGetPhysicalDeviceMemoryProperties": (None, ptr, P(s.PhysicalDeviceMemoryProperties)),
    "vkGetPhysicalDeviceQueueFamilyProperties": (None, ptr, P(u32), P(s.QueueFamilyProperties)),
    "vkCreateDevice": (code, ptr, P(s.DeviceCreateInfo), ptr, P(ptr)),
    "vkDestroyDevice": (None, ptr, ptr),
    "vkGetDeviceQueue": (None, ptr, u32, u32, P(ptr)),

    "vkAllocateCommandBuffers": (code, ptr, P(s.CommandBufferAllocateInfo), P(ptr)),
    "vkBeginCommandBuffer": (code, ptr, P(s.CommandBufferBeginInfo)),
    "vkEndCommandBuffer": (code, ptr),
    "vkQueueSubmit": (code, ptr, u32, P(s.SubmitInfo), u64),
    "vkWaitForFences": (code, ptr, u32, P(u64), u32, u64),
    "vkResetFences": (code, ptr, u32, P(u64)),
    "vkCmdSetEvent": (None, ptr, u64, u32),
    "vkCmdWaitEvents": (None, ptr, u32, P(u64), u32, u32, u32, ptr, u32, ptr, u32, ptr),
    "vkCmdPipelineBarrier": (None, ptr, u32, u32, u32, u32, P(s.MemoryBarrier), u32, ptr, u32, ptr),

    "vkCmdResetQueryPool": (None, ptr, u64, u32, u32),
    "vkResetQueryPoolEXT": (None, ptr, u64, u32, u32),
    "vkCmdBeginQuery": (None, ptr, u64, u32, u32),
    "vkCmdEndQuery": (None, ptr, u64, u32),
    "vkCmdWriteTimestamp": (None, ptr, u32, u64, u32),
    "vkCmdCopyQueryPoolResults": (None, ptr, u64, u32, u32, u64, u64, u64, u32),
    "vkGetQueryPoolResults": (code, ptr, u64, u32, u32, size, ptr, u64, u32),
    "vkGetPhysicalDeviceCalibrateableTimeDomainsEXT": (code, ptr, P(u32), P(u32)),
    "vkGetCalibratedTimestampsEXT": (code, ptr, u32, P(s.CalibratedTimestampInfoEXT), P(u64), P(u64)),

    "vkEnumeratePhysicalDeviceQueueFamilyPerformanceQueryCountersKHR":
        (code, ptr, u32, P(u32), P(s.PerformanceCounterKHR), P(s.PerformanceCounterDescriptionKHR)),
    "vkGetPhysicalDeviceQueueFamilyPerformanceQueryPassesKHR":
        (None, ptr, P(s.QueryPoolPerformanceCreateInfoKHR), P(u32)),
    "vkAcquireProfilingLockKHR": (code, ptr, P(s.AcquireProfilingLockInfoKHR)),
    "vkReleaseProfilingLockKHR": (None, ptr),

    "vkInitializePerformanceApiINTEL": (code, ptr, P(s.InitializePerformanceApiInfoINTEL)),
    "vkUninitializePerformanceApiINTEL": (None, ptr),
    "vkGetPerformanceParameterINTEL": (code, ptr, u32, P(s.PerformanceValueINTEL)),
    "vkAcquirePerformanceConfigurationINTEL":
        (code, ptr, P(s.PerformanceConfigurationAcquireInfoINTEL), P(u64)),
    "vkReleasePerformanceConfigurationINTEL": (code, ptr, u64),
    "vkQueueSetPerformanceConfigurationINTEL": (code, ptr, u64),
    "vkCmdSetPerformanceMarkerINTEL": (code, ptr, P(s.PerformanceMarkerInfoINTEL)),
    "vkCmdSetPerformanceStreamMarkerINTEL": (code, ptr, P(s.PerformanceStreamMarkerInfoINTEL)),
    "vkCmdSetPerformanceOverrideINTEL": (code, ptr, P(s.PerformanceOverrideInfoINTEL)),

    "vkGetBufferMemoryRequirements": (None, ptr, u64, P(s.MemoryRequirements)),
    "vkAllocateMemory": (code, ptr, P(s.MemoryAllocateInfo), ptr, P(u64)),
    "vkFreeMemory": (None, ptr, u64, ptr),
    "vkBindBufferMemory": (code, ptr, u64, u64, u64),
    "vkMapMemory": (code, ptr, u64, u64, u64, u32, P(ptr)),
    "vkCmdFillBuffer": (None, ptr, u64, u64, u64, u32),
    "vkCmdCopyBuffer": (None, ptr, u64, u64, u32, P(s.BufferCopy)),

    "vkCreateComputePipelines": (code, ptr, u64, u32, P(s.ComputePipelineCreateInfo), ptr, P(u64)),
    "vkAllocateDescriptorSets": (code, ptr, P(s.DescriptorSetAllocateInfo), P(u64)),
    "vkUpdateDescriptorSets": (None, ptr, u32, P(s.WriteDescriptorSet), u32, ptr),
    "vkCmdBindPipeline": (None, ptr, u32, u64),
    "vkCmdBindDescriptorSets": (None, ptr, u32, u64, u32, u32, P(u64), u32, ptr),
    "vkCmdPushConstants": (None, ptr, u64, u32, u32, u32, ptr),
    "vkCmdDispatch": (None, ptr, u32, u32, u32),
}
# fmt: on

# For these, "not yet" is an answer. Every other code but VK_SUCCESS is a failure, positive or not.
POLLED = frozenset({"vkWaitForFences", "vkGetQueryPoolResults"})


LIBRARY_VARIABLE = "GPUGAUGE_VULKAN_LIBRARY"
_LIBRARY_NAMES = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}
_CODE_NAMES = {result.value: f"VK_{result.name}" for result in Result}


class VulkanError(DeviceError):
    """A Vulkan call gave a code other than VK_SUCCESS."""

    def __init__(self, call: str, code: int, advice: str = "") -> None:
        super().__init__(call, code, advice)
        self.call, self.code, self.advice = call, code, advice

    def __str__(self) -> str:
        return f"{self.call} gave {_CODE_NAMES.get(self.code, 'code')} ({self.code}). {self.advice}".strip()


@contextmanager
def advising(advice: str) -> Iterator[None]:
    """Adds advice to a VulkanError from inside."""
    try:
        yield
    except VulkanError as error:
        raise VulkanError(error.call, error.code, advice) from None


@functools.cache
def library() -> ctypes.CDLL:
    name = os.environ.get(LIBRARY_VARIABLE) or _LIBRARY_NAMES.get(sys.platform, "libvulkan.so.1")
    try:
        loader = ctypes.CDLL(name)
        for lookup in (loader.vkGetInstanceProcAddr, loader.vkGetDeviceProcAddr):
            lookup.restype, lookup.argtypes = c_void_p, (c_void_p, c_char_p)
    except (OSError, AttributeError) as error:
        raise UnavailableError(
            f"The Vulkan loader could not be loaded: {error}. Install your GPU's driver (on Debian and "
            f"Ubuntu, also libvulkan1), or put the loader's path in {LIBRARY_VARIABLE}."
        ) from None
    return loader


class Functions:
    """The functions of one instance or device, as attributes that are looked up on first use."""

    def __init__(self, lookup: Callable[[int | None, bytes], int | None], owner: int | None) -> None:
        self._lookup, self.owner = lookup, owner

    @classmethod
    def of_instance(cls, instance: int | None) -> "Functions":
        return cls(library().vkGetInstanceProcAddr, instance)

    @classmethod
    def of_device(cls, device: int) -> "Functions":
        return cls(library().vkGetDeviceProcAddr, device)

    def address(self, name: str) -> int | None:
        """None for a function of an extension that was not enabled."""
        return self._lookup(self.owner, name.encode())

    def __getattr__(self, name: str) -> Any:
        if name not in SIGNATURES:
            raise AttributeError(name)
        address = self.address(name)
        if not address:
            raise UnavailableError(f"The Vulkan driver has no {name}. Enable the extension that has it.")
        function = ctypes.CFUNCTYPE(*SIGNATURES[name])(address)
        if function.restype is not None:
            function.errcheck = _checker(name)
        setattr(self, name, function)
        return function

    def bare(self, name: str) -> Any:
        """A function without a result, for hot paths: it neither converts arguments nor releases the GIL.

        Handles must come through `bare_argument`.
        """
        function: Any = ctypes.PYFUNCTYPE(None)(self.address(name) or 0)
        function.argtypes = None
        return function


def bare_argument(handle: int) -> object:
    return ctypes.c_uint64.from_param(handle)


def _checker(name: str) -> Any:
    answers = (Result.SUCCESS, Result.NOT_READY, Result.TIMEOUT) if name in POLLED else (Result.SUCCESS,)

    def check(code: int, *_: object) -> int:
        if code not in answers:
            raise VulkanError(name, code)
        return code

    return check


def filled(kind: Any, function: Any, *arguments: object) -> Any:
    """What a function writes through its last argument."""
    result = kind()
    function(*arguments, result)
    return result


def listed(kind: Any, function: Any, *arguments: object) -> list[Any]:
    """What a function lists when asked first for the count and then for the items."""
    count = c_uint32()
    function(*arguments, count, None)
    items = (kind * count.value)()
    function(*arguments, count, items)
    return list(items[: count.value])


def text(characters: bytes) -> str:
    return characters.decode(errors="replace")


# A dispatchable handle is an address. A smaller number is an index or a count in the wrong place.
_LOWEST_ADDRESS = 4096


def address_of(handle: Any, kind: str = "VkCommandBuffer") -> int:
    """The integer behind a handle of `kind`, such as "VkDevice"."""
    address = vulkan_address(handle, kind)
    if not _LOWEST_ADDRESS <= address < 2**64:
        raise InputError(
            f"Expected a {kind}, as an integer or an object of the vulkan package, but got {handle!r}."
        )
    return address


def as_object(kind: str, address: int) -> object:
    """The `vulkan` package's object for a handle."""
    try:
        return import_module("vulkan").ffi.cast(kind, address)
    except ImportError:
        raise UnavailableError("The vulkan package is not installed. Run: pip install vulkan") from None


def handle_converter(device: object) -> Callable[[int], object]:
    """Gives a function that turns a command buffer's address into the form that `device` has."""
    ffi = getattr(sys.modules.get("vulkan"), "ffi", None)
    if ffi is not None and isinstance(device, ffi.CData) and ffi.typeof(device) is ffi.typeof("VkDevice"):
        return functools.partial(as_object, "VkCommandBuffer")
    return int
