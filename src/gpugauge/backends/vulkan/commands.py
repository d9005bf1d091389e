"""Command buffers of gpugauge's own."""

from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_uint64, c_void_p
from typing import Any, Protocol

from gpugauge.backends.vulkan.native import constants as c
from gpugauge.backends.vulkan.native import structs as s
from gpugauge.backends.vulkan.native.loader import Functions, filled

_ONCE = s.CommandBufferBeginInfo(flags=c.COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
_OFTEN = s.CommandBufferBeginInfo(flags=c.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
_ALL_MEMORY = s.MemoryBarrier(
    srcAccessMask=c.ACCESS_MEMORY_WRITE_BIT,
    dstAccessMask=c.ACCESS_MEMORY_READ_BIT | c.ACCESS_MEMORY_WRITE_BIT,
)


class Queue(Protocol):
    """What a command buffer needs of a `LogicalDevice`."""

    vk: Functions
    handle: int
    family: int
    as_users_handle: Callable[[int], object]

    def make(self, owned: ExitStack, info: Any) -> int: ...

    def submit(self, commands: int, fence: int = 0) -> None: ...

    def signalled(self, fence: int) -> bool: ...

    def wait(self, fence: int) -> None: ...


class CommandBuffer:
    """A primary command buffer, with the fence of its latest submission."""

    def __init__(self, on: Queue, owned: ExitStack) -> None:
        self._on = on
        flags = c.COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        pool = on.make(owned, s.CommandPoolCreateInfo(flags=flags, queueFamilyIndex=on.family))
        info = s.CommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        self.handle: int = filled(c_void_p, on.vk.vkAllocateCommandBuffers, on.handle, info).value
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
