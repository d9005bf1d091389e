"""Vulkan's structures, under the header's names without "Vk". Fields that begin with "_" skip unused ones."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from ctypes import POINTER, c_char, c_char_p, c_float, c_size_t, c_uint8, c_void_p
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from typing import Any


class Chained(ctypes.Structure):
    """A structure that begins with sType and pNext. It keeps the next one in its chain alive."""

    S_TYPE = 0

    def __init__(self, then: "Chained | None" = None, **fields: object) -> None:
        following = None if then is None else ctypes.cast(ctypes.pointer(then), c_void_p)
        super().__init__(sType=self.S_TYPE, pNext=following, **fields)


def plain(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def chained(name: str, s_type: int, /, **fields: Any) -> Any:
    head = [("sType", u32), ("pNext", c_void_p)]
    return type(name, (Chained,), {"S_TYPE": s_type, "_fields_": [*head, *fields.items()]})


def array(element: Any, values: Any) -> Any:
    return (element * len(values))(*values)


Text = c_char * 256
Uuid = c_uint8 * 16

# fmt: off

# Physical devices

ExtensionProperties = plain("ExtensionProperties", extensionName=Text, specVersion=u32)
PhysicalDeviceLimits = plain(
    "PhysicalDeviceLimits", _before=u64 * 53, timestampPeriod=c_float, _after=u32 * 19)
PhysicalDeviceProperties = plain(
    "PhysicalDeviceProperties", apiVersion=u32, driverVersion=u32, vendorID=u32, deviceID=u32, deviceType=u32,
    deviceName=Text, pipelineCacheUUID=Uuid, limits=PhysicalDeviceLimits, _sparse=u32 * 5)
PhysicalDeviceProperties2 = chained(
    "PhysicalDeviceProperties2", 1000059001, properties=PhysicalDeviceProperties)
PhysicalDeviceIDProperties = chained("PhysicalDeviceIDProperties", 1000071004, deviceUUID=Uuid, _rest=u32 * 8)
PhysicalDeviceDriverProperties = chained(
    "PhysicalDeviceDriverProperties", 1000196000, driverID=u32, driverName=Text, driverInfo=Text, _rest=u32)
PhysicalDeviceFeatures = plain(
    "PhysicalDeviceFeatures", robustBufferAccess=u32, _before=u32 * 23, pipelineStatisticsQuery=u32,
    _after=u32 * 30)
QueueFamilyProperties = plain(
    "QueueFamilyProperties", queueFlags=u32, queueCount=u32, timestampValidBits=u32, _granularity=u32 * 3)
MemoryType = plain("MemoryType", propertyFlags=u32, heapIndex=u32)
MemoryHeap = plain("MemoryHeap", size=u64, flags=u32)
PhysicalDeviceMemoryProperties = plain(
    "PhysicalDeviceMemoryProperties", memoryTypeCount=u32, memoryTypes=MemoryType * 32, memoryHeapCount=u32,
    memoryHeaps=MemoryHeap * 16)

# Instances and devices

ApplicationInfo = chained(
    "ApplicationInfo", 0, pApplicationName=c_char_p, applicationVersion=u32, pEngineName=c_char_p,
    engineVersion=u32, apiVersion=u32)
InstanceCreateInfo = chained(
    "InstanceCreateInfo", 1, flags=u32, pApplicationInfo=POINTER(ApplicationInfo), enabledLayerCount=u32,
    ppEnabledLayerNames=POINTER(c_char_p), enabledExtensionCount=u32,
    ppEnabledExtensionNames=POINTER(c_char_p))
DeviceQueueCreateInfo = chained(
    "DeviceQueueCreateInfo", 2, flags=u32, queueFamilyIndex=u32, queueCount=u32,
    pQueuePriorities=POINTER(c_float))
DeviceCreateInfo = chained(
    "DeviceCreateInfo", 3, flags=u32, queueCreateInfoCount=u32,
    pQueueCreateInfos=POINTER(DeviceQueueCreateInfo), enabledLayerCount=u32,
    ppEnabledLayerNames=POINTER(c_char_p), enabledExtensionCount=u32,
    ppEnabledExtensionNames=POINTER(c_char_p), pEnabledFeatures=POINTER(PhysicalDeviceFeatures))

# Commands and queries

SubmitInfo = chained(
    "SubmitInfo", 4, waitSemaphoreCount=u32, pWaitSemaphores=c_void_p, pWaitDstStageMask=c_void_p,
    commandBufferCount=u32, pCommandBuffers=POINTER(c_void_p), signalSemaphoreCount=u32,
    pSignalSemaphores=c_void_p)
EventCreateInfo = chained("EventCreateInfo", 10, flags=u32)
FenceCreateInfo = chained("FenceCreateInfo", 8, flags=u32)
CommandPoolCreateInfo = chained("CommandPoolCreateInfo", 39, flags=u32, queueFamilyIndex=u32)
CommandBufferAllocateInfo = chained(
    "CommandBufferAllocateInfo", 40, commandPool=u64, level=u32, commandBufferCount=u32)
CommandBufferBeginInfo = chained("CommandBufferBeginInfo", 42, flags=u32, pInheritanceInfo=c_void_p)
MemoryBarrier = chained("MemoryBarrier", 46, srcAccessMask=u32, dstAccessMask=u32)
QueryPoolCreateInfo = chained(
    "QueryPoolCreateInfo", 11, flags=u32, queryType=u32, queryCount=u32, pipelineStatistics=u32)
CalibratedTimestampInfoEXT = chained("CalibratedTimestampInfoEXT", 1000184000, timeDomain=u32)

# VK_KHR_performance_query

PhysicalDevicePerformanceQueryFeaturesKHR = chained(
    "PhysicalDevicePerformanceQueryFeaturesKHR", 1000116000, performanceCounterQueryPools=u32,
    performanceCounterMultipleQueryPools=u32)
QueryPoolPerformanceCreateInfoKHR = chained(
    "QueryPoolPerformanceCreateInfoKHR", 1000116002, queueFamilyIndex=u32, counterIndexCount=u32,
    pCounterIndices=POINTER(u32))
PerformanceQuerySubmitInfoKHR = chained("PerformanceQuerySubmitInfoKHR", 1000116003, counterPassIndex=u32)
AcquireProfilingLockInfoKHR = chained("AcquireProfilingLockInfoKHR", 1000116004, flags=u32, timeout=u64)
PerformanceCounterKHR = chained(
    "PerformanceCounterKHR", 1000116005, unit=u32, scope=u32, storage=u32, uuid=Uuid)
PerformanceCounterDescriptionKHR = chained(
    "PerformanceCounterDescriptionKHR", 1000116006, flags=u32, name=Text, category=Text, description=Text)

# VK_INTEL_performance_query


class PerformanceValueDataINTEL(ctypes.Union):
    _fields_ = (("value32", u32), ("value64", u64), ("valueFloat", c_float), ("valueBool", u32),
                ("valueString", c_char_p))


PerformanceValueINTEL = plain("PerformanceValueINTEL", type=u32, data=PerformanceValueDataINTEL)
QueryPoolPerformanceQueryCreateInfoINTEL = chained(
    "QueryPoolPerformanceQueryCreateInfoINTEL", 1000210000, performanceCountersSampling=u32)
InitializePerformanceApiInfoINTEL = chained(
    "InitializePerformanceApiInfoINTEL", 1000210001, pUserData=c_void_p)
PerformanceMarkerInfoINTEL = chained("PerformanceMarkerInfoINTEL", 1000210002, marker=u64)
PerformanceStreamMarkerInfoINTEL = chained("PerformanceStreamMarkerInfoINTEL", 1000210003, marker=u32)
PerformanceOverrideInfoINTEL = chained(
    "PerformanceOverrideInfoINTEL", 1000210004, type=u32, enable=u32, parameter=u64)
PerformanceConfigurationAcquireInfoINTEL = chained(
    "PerformanceConfigurationAcquireInfoINTEL", 1000210005, type=u32)

# Buffers

BufferCreateInfo = chained(
    "BufferCreateInfo", 12, flags=u32, size=u64, usage=u32, sharingMode=u32, queueFamilyIndexCount=u32,
    pQueueFamilyIndices=c_void_p)
MemoryRequirements = plain("MemoryRequirements", size=u64, alignment=u64, memoryTypeBits=u32)
MemoryAllocateInfo = chained("MemoryAllocateInfo", 5, allocationSize=u64, memoryTypeIndex=u32)
BufferCopy = plain("BufferCopy", srcOffset=u64, dstOffset=u64, size=u64)

# Compute pipelines

ShaderModuleCreateInfo = chained("ShaderModuleCreateInfo", 16, flags=u32, codeSize=c_size_t, pCode=c_char_p)
DescriptorSetLayoutBinding = plain(
    "DescriptorSetLayoutBinding", binding=u32, descriptorType=u32, descriptorCount=u32, stageFlags=u32,
    pImmutableSamplers=c_void_p)
DescriptorSetLayoutCreateInfo = chained(
    "DescriptorSetLayoutCreateInfo", 32, flags=u32, bindingCount=u32,
    pBindings=POINTER(DescriptorSetLayoutBinding))
PushConstantRange = plain("PushConstantRange", stageFlags=u32, offset=u32, size=u32)
PipelineLayoutCreateInfo = chained(
    "PipelineLayoutCreateInfo", 30, flags=u32, setLayoutCount=u32, pSetLayouts=POINTER(u64),
    pushConstantRangeCount=u32, pPushConstantRanges=POINTER(PushConstantRange))
PipelineShaderStageCreateInfo = chained(
    "PipelineShaderStageCreateInfo", 18, flags=u32, stage=u32, module=u64, pName=c_char_p,
    pSpecializationInfo=c_void_p)
ComputePipelineCreateInfo = chained(
    "ComputePipelineCreateInfo", 29, flags=u32, stage=PipelineShaderStageCreateInfo, layout=u64,
    basePipelineHandle=u64, basePipelineIndex=ctypes.c_int32)
DescriptorPoolSize = plain("DescriptorPoolSize", type=u32, descriptorCount=u32)
DescriptorPoolCreateInfo = chained(
    "DescriptorPoolCreateInfo", 33, flags=u32, maxSets=u32, poolSizeCount=u32,
    pPoolSizes=POINTER(DescriptorPoolSize))
DescriptorSetAllocateInfo = chained(
    "DescriptorSetAllocateInfo", 34, descriptorPool=u64, descriptorSetCount=u32, pSetLayouts=POINTER(u64))
DescriptorBufferInfo = plain("DescriptorBufferInfo", buffer=u64, offset=u64, range=u64)
WriteDescriptorSet = chained(
    "WriteDescriptorSet", 35, dstSet=u64, dstBinding=u32, dstArrayElement=u32, descriptorCount=u32,
    descriptorType=u32, pImageInfo=c_void_p, pBufferInfo=POINTER(DescriptorBufferInfo),
    pTexelBufferView=c_void_p)

# What a layer reads of a program's calls

BaseInStructure = plain("BaseInStructure", sType=u32, pNext=c_void_p)
PhysicalDeviceFeatures2 = chained("PhysicalDeviceFeatures2", 1000059000, features=PhysicalDeviceFeatures)
PhysicalDeviceVulkan12Features = chained(
    "PhysicalDeviceVulkan12Features", 51, _before=u32 * 36, hostQueryReset=u32, _after=u32 * 10)
PhysicalDeviceHostQueryResetFeatures = chained(
    "PhysicalDeviceHostQueryResetFeatures", 1000261000, hostQueryReset=u32)
DeviceGroupDeviceCreateInfo = chained(
    "DeviceGroupDeviceCreateInfo", 1000070001, physicalDeviceCount=u32, pPhysicalDevices=c_void_p)
DeviceQueueInfo2 = chained("DeviceQueueInfo2", 1000145003, flags=u32, queueFamilyIndex=u32, queueIndex=u32)
DeviceGroupSubmitInfo = chained(
    "DeviceGroupSubmitInfo", 1000060005, _waits=u64 * 2, commandBufferCount=u32,
    pCommandBufferDeviceMasks=POINTER(u32), _signals=u64 * 2)
CommandBufferSubmitInfo = chained(
    "CommandBufferSubmitInfo", 1000314006, commandBuffer=c_void_p, deviceMask=u32)
SubmitInfo2 = chained(
    "SubmitInfo2", 1000314004, _waits=u64 * 2, commandBufferInfoCount=u32,
    pCommandBufferInfos=POINTER(CommandBufferSubmitInfo), _signals=u64 * 2)
CommandBufferInheritanceInfo = chained(
    "CommandBufferInheritanceInfo", 41, renderPass=u64, _between=u64 * 3, pipelineStatistics=u32)
CommandBufferInheritanceRenderingInfo = chained(
    "CommandBufferInheritanceRenderingInfo", 1000044004, flags=u32, viewMask=u32, _rest=u64 * 4)
Extent2D = plain("Extent2D", width=u32, height=u32)
RenderPassMultiviewCreateInfo = chained(
    "RenderPassMultiviewCreateInfo", 1000053000, subpassCount=u32, pViewMasks=POINTER(u32), _rest=u64 * 4)
SubpassDescription2 = chained("SubpassDescription2", 1000109002, _before=u64, viewMask=u32, _after=u64 * 7)
RenderPassCreateInfo2 = chained(
    "RenderPassCreateInfo2", 1000109004, _before=u64 * 2, subpassCount=u32,
    pSubpasses=POINTER(SubpassDescription2), _after=u64 * 4)
Rect2D = plain("Rect2D", _offset=u32 * 2, extent=Extent2D)
RenderPassBeginInfo = chained(
    "RenderPassBeginInfo", 43, renderPass=u64, framebuffer=u64, renderArea=Rect2D, _rest=u64 * 2)
SubpassBeginInfo = chained("SubpassBeginInfo", 1000109005, contents=u32)
RenderingAttachmentInfo = chained("RenderingAttachmentInfo", 1000044001, imageView=u64, _rest=u64 * 6)
RenderingInfo = chained(
    "RenderingInfo", 1000044000, flags=u32, renderArea=Rect2D, layerCount=u32, viewMask=u32,
    colorAttachmentCount=u32, pColorAttachments=POINTER(RenderingAttachmentInfo),
    pDepthAttachment=POINTER(RenderingAttachmentInfo), pStencilAttachment=c_void_p)
DebugUtilsLabelEXT = chained("DebugUtilsLabelEXT", 1000128002, pLabelName=c_char_p, _color=c_float * 4)
DebugUtilsObjectNameInfoEXT = chained(
    "DebugUtilsObjectNameInfoEXT", 1000128000, objectType=u32, objectHandle=u64, pObjectName=c_char_p)
SwapchainCreateInfoKHR = chained(
    "SwapchainCreateInfoKHR", 1000001000, flags=u32, surface=u64, minImageCount=u32, imageFormat=u32,
    imageColorSpace=u32, imageExtent=Extent2D, _between=u32 * 9, presentMode=u32, clipped=u32,
    oldSwapchain=u64)
PresentInfoKHR = chained(
    "PresentInfoKHR", 1000001001, _waits=u64 * 2, swapchainCount=u32, pSwapchains=POINTER(u64), _rest=u64 * 2)


# fmt: on

# Chains: the structures that hang on pNext. A layer changes them without writing to the program's memory.

# More than the size of any structure that can stand in the chain of a device or a submission.
_LARGEST_STRUCTURE = 1024


def nodes(first: int | None) -> Iterator[Any]:
    """The heads of the structures in a chain, from the one at the address `first`."""
    while first:
        yield (node := BaseInStructure.from_address(first))
        first = node.pNext


def find(first: int | None, kind: Any) -> Any:
    """The structure of this kind in a chain, or None."""
    found = (node for node in nodes(first) if node.sType == kind.S_TYPE)
    return next((kind.from_address(ctypes.addressof(node)) for node in found), None)


def editable(owner: Any, kind: Any, kept: list[object]) -> Any:
    """Like `find`, but gives a copy, which takes the place of the original in the chain of `owner`.

    `owner` must be a copy itself. The structures before the one found are copied too, and put into `kept`.
    """
    if find(owner.pNext, kind) is None:
        return None
    while True:
        kept.append(copy := _copy(owner.pNext))
        owner.pNext = ctypes.addressof(copy)
        owner = BaseInStructure.from_buffer(copy)
        if owner.sType == kind.S_TYPE:
            return kind.from_buffer(copy)


def prepend(owner: Any, node: Any, kept: list[object]) -> None:
    node.pNext, owner.pNext = owner.pNext, ctypes.addressof(node)
    kept.append(node)


def _copy(address: int) -> ctypes.Array[ctypes.c_char]:
    """Copies a structure of unknown size, with whatever follows it."""
    on_this_page = min(_LARGEST_STRUCTURE, mmap.PAGESIZE - address % mmap.PAGESIZE)
    data = ctypes.string_at(address, on_this_page)
    if rest := _LARGEST_STRUCTURE - on_this_page:
        # The next page may not exist. The kernel then gives an error, where reading it here would crash.
        reader, writer = os.pipe()
        with suppress(OSError):
            data += os.read(
                reader, os.write(writer, (ctypes.c_char * rest).from_address(address + len(data)))
            )
        os.close(reader)
        os.close(writer)
    return ctypes.create_string_buffer(data, _LARGEST_STRUCTURE)
