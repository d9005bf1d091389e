"""A logical device with one queue, and command buffers of gpugauge's own for it."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import c_uint32, c_uint64, c_void_p, pointer
from typing import Any

from gpugauge.backends.graphics import DEADLINE_S, Closing
from gpugauge.backends.vulkan import constants as c
from gpugauge.backends.vulkan import physical as p
from gpugauge.backends.vulkan import structs as s
from gpugauge.backends.vulkan.functions import (
    Functions,
    VulkanError,
    filled,
    listed,
)
from gpugauge.backends.vulkan.physical import Family, PhysicalDevice, Requirements
from gpugauge.model.errors import DeviceError, InputError, UnavailableError

_WAIT_SLICE_NS = 100_000_000  # Ctrl-C is noticed between slices
_BUFFER_USAGE = (
    c.BUFFER_USAGE_TRANSFER_SRC_BIT | c.BUFFER_USAGE_TRANSFER_DST_BIT | c.BUFFER_USAGE_STORAGE_BUFFER_BIT
)

# A function of each extension. A device gives it out only if the extension is enabled.
_FUNCTION_OF = {
    p.KHR_COUNTERS: "vkAcquireProfilingLockKHR",
    p.INTEL_COUNTERS: "vkInitializePerformanceApiINTEL",
    p.CALIBRATION: "vkGetCalibratedTimestampsEXT",
}


class LogicalDevice(Closing):
    """A VkDevice and one of its queues, whoever made them. `vk` has the device's functions.

    `features` names the features that are enabled, since Vulkan cannot be asked.
    """

    # Turns a command buffer's address into the form that workloads get.
    as_users_handle: Callable[[int], object] = int

    def __init__(
        self, physical: PhysicalDevice, vk: Functions, queue: tuple[Family, int], features: Collection[str]
    ) -> None:
        self.physical, self.vk, self.handle = physical, vk, vk.owner or 0
        self.queue_family, self.queue_handle = queue
        self.family, self.features = self.queue_family.index, frozenset(features)
        self.deadline = DEADLINE_S
        self._kept: list[ExitStack] = []
        self._closed = False
        self._overdue = False
        self._counters_claimed = False
        self._awaiting_release: list[ExitStack] = []

    def check_open(self) -> None:
        if self._closed:
            raise InputError("This gg.Vulkan has been closed. Make a new one.")

    def has(self, extension: str) -> bool:
        self.check_open()
        return extension in self.physical.extensions and bool(self.vk.address(_FUNCTION_OF[extension]))

    def can_read_clock(self) -> bool:
        """Whether VK_EXT_calibrated_timestamps is enabled, and offers the device's own clock."""
        if not self.has(p.CALIBRATION):
            return False
        domains = self.physical.vk.vkGetPhysicalDeviceCalibrateableTimeDomainsEXT
        return c.TIME_DOMAIN_DEVICE_EXT in listed(c_uint32, domains, self.physical.handle)

    def read_tick(self) -> int:
        """The device's clock now, in ticks. It needs `can_read_clock`."""
        tick, deviation = c_uint64(), c_uint64()
        domain = s.CalibratedTimestampInfoEXT(timeDomain=c.TIME_DOMAIN_DEVICE_EXT)
        self.vk.vkGetCalibratedTimestampsEXT(self.handle, 1, domain, tick, deviation)
        return tick.value

    def enables(self, needs: Requirements) -> bool:
        return all(map(self.has, needs.extensions)) and self.features.issuperset(needs.features)

    def require(self, what: str, needs: Requirements) -> None:
        self.check_open()
        offered = self.physical.requirements()
        if not {*needs.extensions, *needs.features} <= {*offered.extensions, *offered.features}:
            hidden = f" {self.physical.why_no_counters()}" if needs.extensions else ""
            raise UnavailableError(f"{what} need {needs}, which {self.physical.name} does not offer.{hidden}")
        if not self.enables(needs):
            telling = f", and pass features={list(needs.features)} to gg.Vulkan" if needs.features else ""
            raise UnavailableError(
                f"{what} are not enabled on this Vulkan device. Enable {needs} in vkCreateDevice{telling}."
            )

    def claim_counters(self, owned: ExitStack) -> None:
        """Reserves the device's one stream of hardware counters, which a second user would take over."""
        if self._counters_claimed:
            raise InputError("Another performance query is open on this Vulkan device. Close that one first.")
        self._counters_claimed = True
        owned.callback(setattr, self, "_counters_claimed", False)

    def make(self, owned: ExitStack, info: Any) -> int:
        """Make the object that `info` describes. Closing `owned` destroys it."""
        self.check_open()
        kind = type(info).__name__.removesuffix("CreateInfo")
        made: int = filled(c_uint64, getattr(self.vk, f"vkCreate{kind}"), self.handle, info, None).value
        owned.callback(getattr(self.vk, f"vkDestroy{kind}"), self.handle, made, None)
        return made

    def command_pool(self, owned: ExitStack) -> int:
        flags = c.COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        return self.make(owned, s.CommandPoolCreateInfo(flags=flags, queueFamilyIndex=self.family))

    def allocate_commands(self, pool: int) -> int:
        info = s.CommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        return int(filled(c_void_p, self.vk.vkAllocateCommandBuffers, self.handle, info).value)

    def buffer(self, owned: ExitStack, size_bytes: int) -> int:
        """Makes a buffer in the device's own memory."""
        return self._buffer(owned, size_bytes, c.MEMORY_PROPERTY_DEVICE_LOCAL_BIT)[0]

    def mapped_buffer(self, owned: ExitStack, size_bytes: int) -> tuple[int, int]:
        """Makes a buffer that the host can read. Gives it and its address, which lasts as long as `owned`."""
        visible = c.MEMORY_PROPERTY_HOST_VISIBLE_BIT | c.MEMORY_PROPERTY_HOST_COHERENT_BIT
        buffer, memory = self._buffer(owned, size_bytes, visible, c.MEMORY_PROPERTY_HOST_CACHED_BIT)
        return buffer, filled(c_void_p, self.vk.vkMapMemory, self.handle, memory, 0, c.WHOLE_SIZE, 0).value

    def _buffer(self, owned: ExitStack, size_bytes: int, needed: int, liked: int = 0) -> tuple[int, int]:
        buffer = self.make(owned, s.BufferCreateInfo(size=size_bytes, usage=_BUFFER_USAGE))
        needs = filled(s.MemoryRequirements, self.vk.vkGetBufferMemoryRequirements, self.handle, buffer)
        flags = [kind.propertyFlags for kind in self.physical.memory.memoryTypes]
        # Vulkan promises each buffer a device-local type and a coherent one.
        fit = [i for i, has in enumerate(flags) if needs.memoryTypeBits >> i & 1 and has & needed == needed]
        chosen = max(fit, key=lambda index: flags[index] & liked)
        info = s.MemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=chosen)
        memory: int = filled(c_uint64, self.vk.vkAllocateMemory, self.handle, info, None).value
        owned.callback(self.vk.vkFreeMemory, self.handle, memory, None)
        self.vk.vkBindBufferMemory(self.handle, buffer, memory, 0)
        return buffer, memory

    def submit(self, commands: int, fence: int = 0, pass_index: int | None = None) -> None:
        then = None if pass_index is None else s.PerformanceQuerySubmitInfoKHR(counterPassIndex=pass_index)
        info = s.SubmitInfo(then, commandBufferCount=1, pCommandBuffers=pointer(c_void_p(commands)))
        self.vk.vkQueueSubmit(self.queue_handle, 1, info, fence)

    def signalled(self, fence: int, timeout_ns: int = 0) -> bool:
        return not self.vk.vkWaitForFences(self.handle, 1, c_uint64(fence), 1, timeout_ns)

    def wait(self, fence: int, seconds: float | None = None) -> None:
        limit = time.monotonic() + (self.deadline if seconds is None else seconds)
        while not self.signalled(fence, _WAIT_SLICE_NS):
            if time.monotonic() >= limit:
                self._overdue = True
                raise DeviceError(
                    f"{self.physical.name} did not finish a submission within {self.deadline:g} s. It may "
                    "be waiting for an event or a semaphore. If it is only slow, give gg.Vulkan a longer "
                    "deadline=."
                )

    def finish(self, seconds: float | None = None) -> None:
        """Wait for all that the queue holds. Unlike vkQueueWaitIdle, this has a deadline."""
        self.check_open()
        self._awaiting_release.append(owned := ExitStack())
        fence = self.make(owned, s.FenceCreateInfo())
        try:
            self.vk.vkQueueSubmit(self.queue_handle, 0, None, fence)
            self.wait(fence, seconds)
        except VulkanError as error:
            if error.code == c.Result.ERROR_DEVICE_LOST:  # nothing runs any more
                self._release_waiting()
            raise
        self._release_waiting()

    def _release_waiting(self) -> None:
        self._overdue = False
        while self._awaiting_release:
            self._awaiting_release.pop(0).close()

    def release(self, owned: ExitStack) -> None:
        """Close `owned` once the queue is idle: now, or if the device is stuck, when it is next seen idle."""
        if self._closed:
            return
        self._awaiting_release.append(owned)
        with suppress(DeviceError):
            self.finish(0 if self._overdue else None)

    @contextmanager
    def holding(self) -> Iterator[ExitStack]:
        """Gives an ExitStack for objects that submitted work uses. It is closed once the queue is idle."""
        owned = ExitStack()
        try:
            yield owned
        finally:
            self.release(owned)

    def execute(self, record: Callable[[Any], object]) -> None:
        """Let `record(command_buffer)` fill a command buffer, submit it, and wait for it."""
        with self.holding() as owned:
            commands = CommandBuffer(self, owned)
            commands.begin()
            record(commands.argument)
            commands.submit()
            commands.wait()

    def keep(self, owned: ExitStack) -> None:
        """Leave `owned` open until `close`."""
        self._kept.append(owned)

    def close(self) -> None:
        """Release what gpugauge made. Call it before destroying a device of your own."""
        if self._kept or self._awaiting_release:
            self.release(ExitStack())
        self._closed = True
        # Destroying a device that is stuck would hang, so that is left to the end of the process.
        while self._kept and not self._awaiting_release:
            self._kept.pop().close()


_ONCE = s.CommandBufferBeginInfo(flags=c.COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
_OFTEN = s.CommandBufferBeginInfo(flags=c.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
_ALL_MEMORY = s.MemoryBarrier(
    srcAccessMask=c.ACCESS_MEMORY_WRITE_BIT,
    dstAccessMask=c.ACCESS_MEMORY_READ_BIT | c.ACCESS_MEMORY_WRITE_BIT,
)


class CommandBuffer:
    """A primary command buffer, with the fence of its latest submission."""

    def __init__(self, on: LogicalDevice, owned: ExitStack) -> None:
        self._on = on
        self.handle = on.allocate_commands(on.command_pool(owned))
        self.argument = on.as_users_handle(self.handle)  # as the user's code takes it
        self._fence = on.make(owned, s.FenceCreateInfo())

    def begin(self, *, once: bool = True) -> None:
        self._on.vk.vkBeginCommandBuffer(self.handle, _ONCE if once else _OFTEN)

    def end(self) -> None:
        self._on.vk.vkEndCommandBuffer(self.handle)

    def barrier(self, then: int = c.PIPELINE_STAGE_ALL_COMMANDS_BIT) -> None:
        """Hold the stages `then` until all earlier work on the queue has ended and its writes are visible."""
        first = c.PIPELINE_STAGE_ALL_COMMANDS_BIT
        self._on.vk.vkCmdPipelineBarrier(self.handle, first, then, 0, 1, _ALL_MEMORY, 0, None, 0, None)

    def submit(self) -> None:
        self.end()
        self.submit_recorded()

    def submit_recorded(self) -> None:
        on = self._on
        on.vk.vkResetFences(on.handle, 1, c_uint64(self._fence))
        on.submit(self.handle, self._fence)

    def done(self) -> bool:
        return self._on.signalled(self._fence)

    def wait(self) -> None:
        self._on.wait(self._fence)
