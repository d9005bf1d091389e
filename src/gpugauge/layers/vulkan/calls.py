"""The hook of each Vulkan function that the layer watches."""

import re
from array import array
from ctypes import c_char_p, c_uint32, sizeof
from functools import partial
from time import perf_counter_ns
from typing import Any

from gpugauge.backends.vulkan import constants as c
from gpugauge.backends.vulkan import structs as s
from gpugauge.layers.hooks import MEMORY, Hook, word, words
from gpugauge.layers.log import ASKED_COUNTERS, log
from gpugauge.layers.vulkan import recording
from gpugauge.layers.vulkan.device import devices
from gpugauge.layers.vulkan.queues import VulkanQueue
from gpugauge.layers.vulkan.recording import command_buffers

on_scope = recording.on_scope
_queues: dict[int, VulkanQueue] = {}
_BITS_IN_PIXEL = (
    (c.FORMAT_R5G6B5_UNORM_PACK16, c.FORMAT_A1R5G5B5_UNORM_PACK16, 16),
    (c.FORMAT_R8G8B8A8_UNORM, c.FORMAT_A2B10G10R10_SINT_PACK32, 32),
    (c.FORMAT_R16G16B16A16_UNORM, c.FORMAT_R16G16B16A16_SFLOAT, 64),
)
_SWAPCHAINS = s.PresentInfoKHR.swapchainCount.offset  # followed by their address
_NAMED_TYPES = (c.OBJECT_TYPE_RENDER_PASS, c.OBJECT_TYPE_FRAMEBUFFER, c.OBJECT_TYPE_IMAGE_VIEW)


def _destroy_device(handle: int) -> None:
    if handle and (device := devices.pop(word(handle), None)):
        for queue in device.queues:
            del _queues[queue.handle]
        recording.forget(device)
        device.destroy()


def _got_queue(_result: int, _began_ns: int, handle: int, family: int, index: int, made: int) -> None:
    if (queue := word(made)) and queue not in _queues:
        device = devices[word(handle)]
        if on := device.families.get(family):
            _queues[queue] = VulkanQueue(device, on, queue, f"{on.queue_family.kind} queue {family}.{index}")


def _got_queue_2(result: int, began_ns: int, handle: int, info_address: int, made: int) -> None:
    info = s.DeviceQueueInfo2.from_address(info_address)
    _got_queue(result, began_ns, handle, info.queueFamilyIndex, info.queueIndex, made)


def _name_object(handle: int, info_address: int) -> None:
    info, device = s.DebugUtilsObjectNameInfoEXT.from_address(info_address), devices.get(word(handle))
    kind, named, name = info.objectType, info.objectHandle, (info.pObjectName or b"").decode(errors="replace")
    if kind == c.OBJECT_TYPE_COMMAND_BUFFER and named in command_buffers:
        command_buffers[named].rename(name)
    elif kind == c.OBJECT_TYPE_QUEUE and named in _queues and name:
        _queues[named].rename(name)
    elif kind in _NAMED_TYPES and device:
        device.names[kind, named] = name
        device.passes.clear()


def _destroy_named(kind: int, handle: int, destroyed: int) -> None:
    device = devices[word(handle)]
    if device.names.pop((kind, destroyed), None) or kind == c.OBJECT_TYPE_RENDER_PASS:
        device.passes.clear()
    if kind == c.OBJECT_TYPE_RENDER_PASS:
        device.views.pop(destroyed, None)


def _begin_queue_label(handle: int, label: int) -> None:
    if queue := _queues.get(handle):
        queue.labels += (c_char_p.from_address(label + recording.LABEL_NAME).value or b"",)


def _end_queue_label(handle: int) -> None:
    if queue := _queues.get(handle):
        queue.labels = queue.labels[:-1]


# Submitting


class _Submitting:
    """The hooks of vkQueueSubmit or vkQueueSubmit2. They work on words, since ctypes would double their cost.

    A batch is a `structure` whose field `count` is followed by a pointer to that many entries. An entry has
    a command buffer's handle between the words `before` and `after`.
    """

    def __init__(self, name: str, structure: Any, count: Any, before: list[int], after: list[int]) -> None:
        self._name, self._size, self._count_at = name, sizeof(structure) // 8, count.offset // 8
        self._before, self._after, self._entry = before, after, len(before) + 1 + len(after)
        self.hook = Hook("KIK", self._submit, self._submitted, rewrites=True)

    def _submit(self, handle: int, count: int, given: int) -> tuple[Any, ...]:
        """Gives a copy of the batches with ours around the program's command buffers, and what to read."""
        began_ns, queue, timed, entry = perf_counter_ns(), _queues.get(handle), list[Any](), self._entry
        if queue and queue.unread and queue.frames.is_due():
            queue.device.read()  # counters must be read before a buffer that runs again resets them
        before, after = self._before, self._after
        batches = array("Q", MEMORY[given : given + 8 * self._size * count].tobytes())
        kept: list[object] = [batches]
        for at in range(self._count_at, len(batches), self._size):
            entries = words(batches[at + 1], entry * (batches[at] & 0xFFFFFFFF))
            buffers = [command_buffers[each] for each in entries[len(before) :: entry]]
            if buffers and not (queue and buffers[0].family):
                log.lost += 1
                log.warn("Some Vulkan work is not timed: it is protected, or its queue has no timestamps.")
            elif buffers and queue:
                kept.append(changed := array("Q"))
                for head, length, tail in queue.surround(buffers, began_ns, timed):
                    own, entries = entries[: length * entry], entries[length * entry :]
                    changed.extend((*before, head, *after, *own, *before, tail, *after))
                batches[at], batches[at + 1] = len(changed) // entry, changed.buffer_info()[0]
                if entry == 1 and batches[at - self._count_at + 1]:  # a VkSubmitInfo with a pNext
                    _extend_masks(s.SubmitInfo.from_buffer(batches, 8 * (at - self._count_at)), kept)
        return batches.buffer_info()[0], queue, timed, began_ns, kept

    def _submitted(self, result: int, state: Any, *_: int) -> None:
        _, queue, timed, began_ns, _ = state
        if timed:
            queue.submitted(timed, result >= 0)
        log.call(self._name, "launch", began_ns)


def _extend_masks(batch: Any, kept: list[object]) -> None:
    """A VkDeviceGroupSubmitInfo has a mask for each command buffer of its batch, so it needs more."""
    if group := s.editable(batch, s.DeviceGroupSubmitInfo, kept):
        kept.append(masks := s.array(c_uint32, [1] * batch.commandBufferCount))
        group.commandBufferCount, group.pCommandBufferDeviceMasks = len(masks), masks


# Presenting and waiting


def _made_swapchain(result: int, _began_ns: int, handle: int, info_address: int, _: int, made: int) -> None:
    if result < 0:
        return
    device, info = devices[word(handle)], s.SwapchainCreateInfoKHR.from_address(info_address)
    stream = device.streams[info.surface] = device.streams.get(info.surface) or log.new_name("swap chain")
    waits = info.presentMode in (c.PRESENT_MODE_FIFO_KHR, c.PRESENT_MODE_FIFO_RELAXED_KHR)
    device.swapchains[word(made)] = stream, int(waits)
    bits = next((bits for first, last, bits in _BITS_IN_PIXEL if first <= info.imageFormat <= last), None)
    log.facts(resolution=(info.imageExtent.width, info.imageExtent.height), color_depth=bits)


def _presented(_result: int, began_ns: int, handle: int, info_address: int) -> None:
    log.call("vkQueuePresentKHR", "wait", began_ns)
    device, (count, listed) = devices[word(handle)], words(info_address + _SWAPCHAINS, 2)
    swapchains = words(listed, count & 0xFFFFFFFF)
    with device.reading:
        device.frames.end([device.swapchains[each] for each in swapchains if each in device.swapchains])


def _waited(name: str, _result: int, began_ns: int, handle: int) -> None:
    log.call(name, "wait", began_ns)
    if (device := devices[word(handle)]).frames.is_due():
        device.read()


_WAITS = (
    "WaitForFences", "WaitSemaphores", "QueueWaitIdle", "DeviceWaitIdle", "AcquireNextImage",
    "AcquireNextImage2", "WaitForPresent",
)  # fmt: skip
_ENTRY_2 = [s.CommandBufferSubmitInfo.S_TYPE, 0], [0]  # the words around the handle
_HOOKS = {
    **(recording.COUNTING_HOOKS if ASKED_COUNTERS else recording.HOOKS),
    **{name: Hook("K", after=partial(_waited, f"vk{name}")) for name in _WAITS},
    **{
        f"Destroy{name}": Hook("KK", partial(_destroy_named, kind))
        for name, kind in zip(("RenderPass", "Framebuffer", "ImageView"), _NAMED_TYPES, strict=True)
    },
    "DestroyDevice": Hook("K", _destroy_device),
    "GetDeviceQueue": Hook("KIIK", after=_got_queue),
    "GetDeviceQueue2": Hook("KKK", after=_got_queue_2),
    "SetDebugUtilsObjectName": Hook("KK", _name_object),
    "QueueBeginDebugUtilsLabel": Hook("KK", _begin_queue_label),
    "QueueEndDebugUtilsLabel": Hook("K", _end_queue_label),
    "QueueSubmit": _Submitting("vkQueueSubmit", s.SubmitInfo, s.SubmitInfo.commandBufferCount, [], []).hook,
    "QueueSubmit2": _Submitting(
        "vkQueueSubmit2", s.SubmitInfo2, s.SubmitInfo2.commandBufferInfoCount, *_ENTRY_2
    ).hook,
    "CreateSwapchain": Hook("KKKK", after=_made_swapchain),
    "QueuePresent": Hook("KK", after=_presented),
}
# Commands that may take time. The others set state, and some of those have floats, which no hook passes on.
_ACTIONS = re.compile(r"Cmd(?!Set(?!Event)|Bind|Push|InsertDebug|DebugMarker)")


def hook_for(function: bytes) -> Hook | None:
    """A function that an extension has brought in keeps that extension's suffix beside the core's name."""
    name = function.decode(errors="replace").removeprefix("vk").removesuffix("KHR").removesuffix("EXT")
    return _HOOKS.get(name) or (recording.ACTION if _ACTIONS.match(name) else None)
