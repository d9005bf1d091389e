"""The hook of each Vulkan function that the layer watches."""

import ctypes
import struct
from collections.abc import Callable
from ctypes import c_char_p, c_uint32, c_void_p
from functools import partial
from time import perf_counter_ns
from typing import Any

from gpugauge.backends.vulkan.native import constants as c
from gpugauge.backends.vulkan.native import structs as s
from gpugauge.layers.hooks import COUNT_ONLY, Hook, word
from gpugauge.layers.log import ASKED_COUNTERS, labels, log
from gpugauge.layers.vulkan import chains, recording
from gpugauge.layers.vulkan.device import devices
from gpugauge.layers.vulkan.queues import Batch, Queue
from gpugauge.layers.vulkan.recording import command_buffers, failed

_queues: dict[int, Queue] = {}
_FOUR_WORDS = struct.Struct("4Q")
_BITS_IN_PIXEL = (
    (c.FORMAT_R5G6B5_UNORM_PACK16, c.FORMAT_A1R5G5B5_UNORM_PACK16, 16),
    (c.FORMAT_R8G8B8A8_UNORM, c.FORMAT_A2B10G10R10_SINT_PACK32, 32),
    (c.FORMAT_R16G16B16A16_UNORM, c.FORMAT_R16G16B16A16_SFLOAT, 64),
)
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
            _queues[queue] = Queue(device, on, queue, f"{on.queue_family.kind} queue {family}.{index}")
            device.queues.append(_queues[queue])


def _got_queue_2(result: int, began_ns: int, handle: int, info_address: int, made: int) -> None:
    info = s.DeviceQueueInfo2.from_address(info_address)
    _got_queue(result, began_ns, handle, info.queueFamilyIndex, info.queueIndex, made)


def _name_object(handle: int, info_address: int) -> None:
    info, device = s.DebugUtilsObjectNameInfoEXT.from_address(info_address), devices.get(word(handle))
    kind, named, name = info.objectType, info.objectHandle, (info.pObjectName or b"").decode(errors="replace")
    if kind == c.OBJECT_TYPE_COMMAND_BUFFER and named in command_buffers:
        command_buffers[named].name = name
    elif kind == c.OBJECT_TYPE_QUEUE and named in _queues and name:
        _queues[named].rename(name)
    elif kind in _NAMED_TYPES and device:
        device.names[kind, named] = name


def _destroy_named(kind: int, handle: int, destroyed: int) -> None:
    device = devices[word(handle)]
    device.names.pop((kind, destroyed), None)
    if kind == c.OBJECT_TYPE_RENDER_PASS:
        device.views.pop(destroyed, None)


def _begin_queue_label(handle: int, label: int) -> None:
    if queue := _queues.get(handle):
        queue.labels += (c_char_p.from_address(label + recording.LABEL_NAME).value or b"",)


def _end_queue_label(handle: int) -> None:
    if queue := _queues.get(handle):
        queue.labels = queue.labels[:-1]


# Submitting


def _rewrite_batch(batch: Any, surround: Callable[[list[int]], list[int]], kept: list[object]) -> None:
    """Puts our command buffers into a copy of a VkSubmitInfo."""
    handles = surround(batch.pCommandBuffers[: batch.commandBufferCount])
    if len(handles) == batch.commandBufferCount:
        return
    batch.commandBufferCount, batch.pCommandBuffers = len(handles), s.array(c_void_p, handles)
    if batch.pNext and (group := chains.editable(batch, s.DeviceGroupSubmitInfo, kept)):
        kept.append(masks := s.array(c_uint32, [1] * len(handles)))
        group.commandBufferCount, group.pCommandBufferDeviceMasks = len(handles), masks


def _rewrite_batch_2(batch: Any, surround: Callable[[list[int]], list[int]], _: list[object]) -> None:
    """The same for a VkSubmitInfo2."""
    given = {info.commandBuffer: info for info in batch.pCommandBufferInfos[: batch.commandBufferInfoCount]}
    handles = surround(
        [info.commandBuffer for info in batch.pCommandBufferInfos[: batch.commandBufferInfoCount]]
    )
    infos = [given.get(handle) or s.CommandBufferSubmitInfo(commandBuffer=handle) for handle in handles]
    batch.commandBufferInfoCount, batch.pCommandBufferInfos = (
        len(infos),
        s.array(s.CommandBufferSubmitInfo, infos),
    )


def _submit(kind: Any, rewrite: Callable[..., None], handle: int, count: int, given: int, fence: int) -> Any:
    """Gives the arguments with our command buffers among the program's, and what `_submitted` needs."""
    began_ns, queue, timed = perf_counter_ns(), _queues.get(handle), list[Batch]()
    if queue:
        queue.device.read()  # before the queries of a command buffer that runs again are reset

    def surround(handles: list[int]) -> list[int]:
        buffers = [command_buffers[handle] for handle in handles]
        if buffers and queue and buffers[0].family:
            return queue.surround(buffers, began_ns, timed)
        if buffers:
            log.lost += 1
            log.warn("Some Vulkan work is not timed: it is protected, or its queue cannot take timestamps.")
        return handles

    batches = (kind * count).from_buffer_copy(ctypes.string_at(given, count * ctypes.sizeof(kind)))
    kept: list[object] = [batches]
    for batch in batches:
        rewrite(batch, surround, kept)
    return _FOUR_WORDS.pack(handle, count, ctypes.addressof(batches), fence), queue, timed, began_ns, kept


def _submitted(name: str, result: int, state: Any, *_: int) -> None:
    _, queue, timed, began_ns, _ = state
    if timed and failed(result):
        queue.refused(timed)
    elif timed:
        queue.submitted(timed)
        if queue.device.frames.current is None:
            queue.device.turn += 1
            labels.turn()
    log.call(name, "launch", began_ns)


def _submit_hook(name: str, kind: Any, rewrite: Callable[..., None]) -> Hook:
    return Hook("pupp", partial(_submit, kind, rewrite), partial(_submitted, name), rewrites=True)


# Presenting and waiting


def _made_swapchain(result: int, _began_ns: int, handle: int, info_address: int, _: int, made: int) -> None:
    if failed(result):
        return
    device, info = devices[word(handle)], s.SwapchainCreateInfoKHR.from_address(info_address)
    stream = device.streams[info.surface] = device.streams.get(info.surface) or log.new_name("swap chain")
    waits = info.presentMode in (c.PRESENT_MODE_FIFO_KHR, c.PRESENT_MODE_FIFO_RELAXED_KHR)
    device.swapchains[word(made)] = stream, int(waits)
    bits = next((bits for first, last, bits in _BITS_IN_PIXEL if first <= info.imageFormat <= last), None)
    log.facts(resolution=(info.imageExtent.width, info.imageExtent.height), color_depth=bits)


def _presented(_result: int, began_ns: int, handle: int, info_address: int) -> None:
    device, info = devices[word(handle)], s.PresentInfoKHR.from_address(info_address)
    log.call("vkQueuePresentKHR", "wait", began_ns)
    swapchains = info.pSwapchains[: info.swapchainCount]
    device.turn += 1
    with device.reading:
        device.frames.end([device.swapchains[each] for each in swapchains if each in device.swapchains])


def _waited(name: str, _result: int, began_ns: int, handle: int) -> None:
    log.call(name, "wait", began_ns)
    devices[word(handle)].read()


def _with_suffixes(hooks: dict[str, Hook]) -> dict[bytes, Hook]:
    """A function that an extension has brought in keeps that extension's name beside the core's."""
    return {
        f"vk{name}{suffix}".encode(): hook for name, hook in hooks.items() for suffix in ("", "KHR", "EXT")
    }


_WAITS = (
    "WaitForFences", "WaitSemaphores", "QueueWaitIdle", "DeviceWaitIdle", "AcquireNextImage",
    "AcquireNextImage2", "WaitForPresent",
)  # fmt: skip
_COUNTED = (
    "Draw", "DrawIndexed", "DrawIndirect", "DrawIndexedIndirect", "DrawIndirectCount", "DrawMeshTasks",
    "DrawIndexedIndirectCount", "Dispatch", "DispatchIndirect", "DispatchBase", "TraceRays",
)  # fmt: skip
HOOKS = _with_suffixes(
    {
        **(recording.COUNTING_HOOKS if ASKED_COUNTERS else recording.HOOKS),
        **{f"Cmd{name}": COUNT_ONLY for name in _COUNTED},
        **{name: Hook("p", after=partial(_waited, f"vk{name}")) for name in _WAITS},
        **{
            f"Destroy{name}": Hook("pp", partial(_destroy_named, kind))
            for name, kind in zip(("RenderPass", "Framebuffer", "ImageView"), _NAMED_TYPES, strict=True)
        },
        "DestroyDevice": Hook("p", _destroy_device),
        "GetDeviceQueue": Hook("puup", after=_got_queue),
        "GetDeviceQueue2": Hook("ppp", after=_got_queue_2),
        "SetDebugUtilsObjectName": Hook("pp", _name_object),
        "QueueBeginDebugUtilsLabel": Hook("pp", _begin_queue_label),
        "QueueEndDebugUtilsLabel": Hook("p", _end_queue_label),
        "QueueSubmit": _submit_hook("vkQueueSubmit", s.SubmitInfo, _rewrite_batch),
        "QueueSubmit2": _submit_hook("vkQueueSubmit2", s.SubmitInfo2, _rewrite_batch_2),
        "CreateSwapchain": Hook("pppp", after=_made_swapchain),
        "QueuePresent": Hook("pp", after=_presented),
    }
)
