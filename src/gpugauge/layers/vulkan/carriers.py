"""The layer's own command buffers, which carry a batch's timestamps to the host.

One goes before the program's and one after them, in the same batch. The first resets all queries that the
batch writes. The last copies their results to mapped memory, where the host sees them arrive without asking
the driver. The program's own fences and semaphores thus cover all of it, however often and on whichever queue
it runs a command buffer again.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpugauge.backends.vulkan.native import constants as c
from gpugauge.backends.vulkan.native import structs as s
from gpugauge.backends.vulkan.native.loader import bare_argument
from gpugauge.backends.vulkan.timestamps import STAGE, WITH_AVAILABILITY
from gpugauge.layers.vulkan.commands import Span
from gpugauge.layers.vulkan.device import Device, Family

# A carrier's own timestamps are the first two slots of a batch.
HEAD, TAIL, OWN_SLOTS = 0, 1, 2
# A result is a tick and its availability. The device writes 0 or 1 over the second.
_RESULT_BYTES, _NOT_COPIED = 16, bytes(8) + b"\xff" * 8
_BEGIN = s.CommandBufferBeginInfo()
_TO_HOST = s.MemoryBarrier(srcAccessMask=c.ACCESS_TRANSFER_WRITE_BIT, dstAccessMask=c.ACCESS_HOST_READ_BIT)


class Plan(NamedTuple):
    """All that a carrier's commands depend on."""

    spans: tuple[Span, ...]  # the timestamps in the program's command buffers
    counted: tuple[Span, ...] = ()  # their counter queries
    # Whether those are reset by a submission that goes ahead. The validation layer wrongly takes a reset of
    # hardware counters in the same batch for one in the same command buffer.
    ahead: bool = False


class Carrier:
    """It is recorded anew only for a batch of another plan. `new_commands` allocates a command buffer."""

    def __init__(self, device: Device, on: Family, new_commands: Callable[[], int]) -> None:
        self._device, self._on = device, on
        self.plan: Plan | None = None
        self.head, self.tail = new_commands(), new_commands()
        self.ahead = new_commands() if on.counters else 0
        self._stamps = device.take_block(on)
        self._own = self._stamps.pool, self._stamps.first, OWN_SLOTS
        self._on_host = on.queue_family.transfer_only  # where no command may reset or copy a query
        self._room = 0

    def prepare(self, plan: Plan) -> None:
        if plan != self.plan:
            self.plan = None
            self._record(plan)
            self.plan = plan
        if self._on_host:
            self._on.vk.vkResetQueryPoolEXT(self._on.handle, *self._own)
        ctypes.memmove(self._address, self._blank, len(self._blank))

    def _record(self, plan: Plan) -> None:
        vk = self._on.vk
        self._blank = _NOT_COPIED * (OWN_SLOTS + sum(count for *_, count in plan.spans))
        if len(self._blank) > self._room:
            self._room = max(1024, 2 * len(self._blank))
            self._buffer, self._offset, self._address = self._device.take_memory(self._on, self._room)
        if plan.ahead:
            self._begin(self.ahead, plan.counted)
            vk.vkEndCommandBuffer(self.ahead)
        resets = (self._own, *plan.spans, *(() if plan.ahead else plan.counted))
        self._begin(self.head, () if self._on_host else resets)
        self._stamp(self.head, HEAD)
        vk.vkEndCommandBuffer(self.head)
        self._begin(self.tail, ())
        self._stamp(self.tail, TAIL)
        if not self._on_host:
            self._record_copies(plan.spans)
        vk.vkEndCommandBuffer(self.tail)

    def _begin(self, commands: int, resets: Sequence[Span]) -> None:
        self._on.vk.vkBeginCommandBuffer(commands, _BEGIN)
        for span in resets:
            self._on.vk.vkCmdResetQueryPool(commands, *span)

    def _stamp(self, commands: int, slot: int) -> None:
        self._on.write(bare_argument(commands), STAGE, self._stamps.bare_pool, self._stamps.first + slot)

    def _record_copies(self, spans: Sequence[Span]) -> None:
        """Only our own timestamps are waited for. To wait for one that is never written would hang the GPU,
        and the program's all come before the last of ours."""
        vk, offset, flags = self._on.vk, self._offset, WITH_AVAILABILITY | c.QUERY_RESULT_WAIT_BIT
        for pool, first, count in (self._own, *spans):
            vk.vkCmdCopyQueryPoolResults(
                self.tail, pool, first, count, self._buffer, offset, _RESULT_BYTES, flags
            )
            offset, flags = offset + _RESULT_BYTES * count, WITH_AVAILABILITY
        stages = c.PIPELINE_STAGE_TRANSFER_BIT, c.PIPELINE_STAGE_HOST_BIT
        vk.vkCmdPipelineBarrier(self.tail, *stages, 0, 1, _TO_HOST, 0, None, 0, None)

    def ticks(self, call_driver: bool) -> bytes | None:
        """8 bytes for each slot, or None until all have arrived."""
        on, size = self._on, len(self._blank)
        if self._on_host:
            into = size, self._address, _RESULT_BYTES, WITH_AVAILABILITY
            if not call_driver or on.vk.vkGetQueryPoolResults(on.handle, *self._own, *into):
                return None
        data = ctypes.string_at(self._address, size)
        return None if 255 in data[8::_RESULT_BYTES] else memoryview(data).cast("Q")[::2].tobytes()
