"""Times and counts work on a Vulkan device that the program made itself. Needs: pip install vulkan"""

import vulkan as vk

import gpugauge as gg

SIZE = 16 << 20

application = vk.VkApplicationInfo(apiVersion=vk.VK_MAKE_VERSION(1, 1, 0))
instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
physical = vk.vkEnumeratePhysicalDevices(instance)[0]
families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)
family = next(index for index, found in enumerate(families) if found.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)

# Timing works on any device. For counters, enable what gpugauge names.
needs = gg.Vulkan.requirements(instance, physical)
print("Enabling", needs)
counter_pools = vk.VkPhysicalDevicePerformanceQueryFeaturesKHR(performanceCounterQueryPools=True)
# The vulkan package copies a structure into a list, but frees what it points to along with the original.
queue_info = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1])
device_info = vk.VkDeviceCreateInfo(
    pNext=counter_pools if "performanceCounterQueryPools" in needs.features else None,
    pQueueCreateInfos=[queue_info],
    ppEnabledExtensionNames=list(needs.extensions),
    pEnabledFeatures=vk.VkPhysicalDeviceFeatures(
        pipelineStatisticsQuery="pipelineStatisticsQuery" in needs.features
    ),
)
device = vk.vkCreateDevice(physical, device_info, None)
queue = vk.vkGetDeviceQueue(device, family, 0)

usage = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
buffer = vk.vkCreateBuffer(device, vk.VkBufferCreateInfo(size=2 * SIZE, usage=usage), None)
room = vk.vkGetBufferMemoryRequirements(device, buffer)
types = vk.vkGetPhysicalDeviceMemoryProperties(physical).memoryTypes
kind = next(
    index
    for index in range(vk.VK_MAX_MEMORY_TYPES)
    if room.memoryTypeBits >> index & 1
    and types[index].propertyFlags & vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
)
allocation = vk.VkMemoryAllocateInfo(allocationSize=room.size, memoryTypeIndex=kind)
memory = vk.vkAllocateMemory(device, allocation, None)
vk.vkBindBufferMemory(device, buffer, memory, 0)


def fill_and_copy(commands):
    with gg.scope("fill"):
        vk.vkCmdFillBuffer(commands, buffer, 0, SIZE, 7)
    stage = vk.VK_PIPELINE_STAGE_TRANSFER_BIT
    written = vk.VkMemoryBarrier(
        srcAccessMask=vk.VK_ACCESS_TRANSFER_WRITE_BIT, dstAccessMask=vk.VK_ACCESS_TRANSFER_READ_BIT
    )
    vk.vkCmdPipelineBarrier(commands, stage, stage, 0, 1, [written], 0, None, 0, None)
    with gg.scope("copy"):
        vk.vkCmdCopyBuffer(commands, buffer, buffer, 1, [vk.VkBufferCopy(0, SIZE, SIZE)])


with gg.Vulkan(instance, physical, device, queue, family, features=needs.features) as gpu:
    counters = ["memory"] if "memory" in gpu.catalogue().presets() else None
    print(gg.measure(fill_and_copy, on=gpu, counters=counters, bytes=3 * SIZE, timeout=2))

vk.vkDestroyBuffer(device, buffer, None)
vk.vkFreeMemory(device, memory, None)
vk.vkDestroyDevice(device, None)
vk.vkDestroyInstance(instance, None)
