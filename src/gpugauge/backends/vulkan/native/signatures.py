"""Each Vulkan function's result and arguments. A result of `code` is a VkResult."""

from ctypes import POINTER as P
from ctypes import c_int32 as code
from ctypes import c_size_t as size
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from ctypes import c_void_p as ptr
from typing import Any

from gpugauge.backends.vulkan.native import structs as s

# Kinds of object that have a vkCreate and a vkDestroy of the usual shape.
_OBJECTS = (
    "Buffer", "CommandPool", "DescriptorPool", "DescriptorSetLayout", "Event", "Fence", "PipelineLayout",
    "QueryPool", "ShaderModule",
)  # fmt: skip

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
