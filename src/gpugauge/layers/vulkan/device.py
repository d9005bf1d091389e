"""What the layer keeps for one of the program's devices."""

import threading
from collections.abc import Collection
from contextlib import ExitStack
from ctypes import c_void_p
from typing import Any

from gpugauge.backends.vulkan import constants as c
from gpugauge.backends.vulkan import structs as s
from gpugauge.backends.vulkan.device import LogicalDevice
from gpugauge.backends.vulkan.functions import Functions, bare_argument, filled
from gpugauge.backends.vulkan.physical import PhysicalDevice
from gpugauge.backends.vulkan.queries import bare_writer, check_timestamps
from gpugauge.layers.hooks import Function, quick
from gpugauge.layers.log import ASKED_COUNTERS, Frames
from gpugauge.layers.vulkan.counters import Counters
from gpugauge.model.errors import UnavailableError

HOST_RESET = "hostQueryReset"
BLOCK = 64  # timestamps, which are lent to a command buffer together
_BLOCKS_IN_POOL = 128
_RESULTS_CHUNK = 1 << 18
_DEADLINE_S = 2.0

Block = tuple[int, int]  # a query pool, and the first of BLOCK timestamps in it

devices: dict[int, "Device"] = {}  # by the loader's dispatch table


class Family(LogicalDevice):
    """A queue family in the terms of the Vulkan back end, with its first queue.

    The layer may use that queue only while the program is making or destroying the device.
    """

    def __init__(self, device: "Device", index: int, features: Collection[str]) -> None:
        queue = filled(c_void_p, device.vk.vkGetDeviceQueue, device.vk.owner, index, 0).value
        super().__init__(device.physical, device.vk, (device.physical.families[index], queue), features)
        self.deadline = _DEADLINE_S
        check_timestamps(self)
        self.reads_clock = self.can_read_clock()
        self.write: Function = quick(self.vk.address("vkCmdWriteTimestamp"))
        if self.physical.stamps_late:
            write, bare = bare_writer(self, device.owned), bare_argument
            self.write = lambda commands, stage, pool, at: write(bare(commands), stage, bare(pool), at)
        self.counters: Counters | None = None


class Device:
    """One VkDevice. `index` numbers its GPU in the source, and the layer has switched on `features`."""

    def __init__(
        self, index: int, physical: PhysicalDevice, vk: Functions, info: Any, features: Collection[str]
    ) -> None:
        self.index, self.physical, self.vk = index, physical, vk
        self.owned = ExitStack()  # all that the layer has made on it
        self.frames, self.reading = Frames(), threading.Lock()
        self.queues: list[Any] = self.frames.queues  # of queues.py
        self.names: dict[tuple[int, int], str] = {}  # by type and handle
        self.passes: dict[object, tuple[object, int]] = {}  # the name and views of those that have begun
        self.views: dict[int, int] = {}  # by render pass, for those with multiview
        self.swapchains: dict[int, tuple[str, int]] = {}  # the name of each one's stream, and sync interval
        self.streams: dict[int, str] = {}  # by surface, since a resized window gets a new swapchain
        self.is_statistics: dict[int, bool] = {}  # for each of the program's query pools
        self.free_blocks: list[Block] = []
        self._results = (0, 0, _RESULTS_CHUNK)  # a mapped buffer, its address, and how much of it is used
        self._making = threading.Lock()
        self.families: dict[int, Family] = {}  # those whose work can be timed
        for queue in info.pQueueCreateInfos[: info.queueCreateInfoCount]:
            found = physical.families[queue.queueFamilyIndex]
            usable = found.graphics or found.compute or (found.transfer_only and HOST_RESET in features)
            try:
                if usable and not queue.flags:
                    self.families[found.index] = Family(self, found.index, features)
            except UnavailableError:
                pass  # said only if the program submits to it
        if ASKED_COUNTERS:
            self._start_counters()

    def _start_counters(self) -> None:
        counting = [family for family in self.families.values() if not family.queue_family.transfer_only]
        # The hardware's counters are the whole GPU's, so only one family has them: the one that draws.
        counting.sort(key=lambda family: not family.queue_family.graphics)
        for family in counting:
            family.counters = Counters(family, self.owned, counting[0].counters)

    def take_block(self, on: Family) -> Block:
        """Timestamps that are the caller's until it puts them back into `free_blocks`."""
        with self._making:
            if not self.free_blocks:
                size = BLOCK * _BLOCKS_IN_POOL
                info = s.QueryPoolCreateInfo(queryType=c.QUERY_TYPE_TIMESTAMP, queryCount=size)
                pool = on.make(self.owned, info)
                self.free_blocks += [(pool, at) for at in reversed(range(0, size, BLOCK))]
            return self.free_blocks.pop()

    def take_memory(self, on: Family, size_bytes: int) -> tuple[int, int, int]:
        """Room for results, until the device is destroyed: a buffer, an offset in it, and its address."""
        with self._making:
            buffer, address, used = self._results
            if used + size_bytes > _RESULTS_CHUNK:
                (buffer, address), used = on.mapped_buffer(self.owned, max(size_bytes, _RESULTS_CHUNK)), 0
            self._results = buffer, address, used + size_bytes
            return buffer, used, address + used

    def read(self, call_driver: bool = True) -> None:
        """Logs the submissions that have run, and the frames that are then whole. It never waits."""
        with self.reading:
            arrived = [queue.read(call_driver) for queue in self.queues if queue.unread]
            if any(arrived) or self.frames.ended:
                self.frames.flush()

    def destroy(self) -> None:
        """The program has waited for all its work, and so for the layer's."""
        for queue in self.queues:
            self.owned.callback(queue.finish, call_driver=True)
        self.owned.close()
