"""Times the submissions to one queue, and brings their timestamps back without ever waiting.

The layer puts command buffers of its own into each of the program's batches. The first resets all queries
that the batch writes, one between every two of the program's takes a timestamp, and the last copies the
results to mapped memory, where the host sees them arrive. The program's own fences and semaphores thus cover
all of it, however often and wherever it runs a command buffer again.
"""

import ctypes
from collections import deque
from collections.abc import Iterator, Sequence
from ctypes import c_uint64, c_void_p, pointer
from time import perf_counter_ns
from typing import Any, NamedTuple

from gpugauge.backends.vulkan.native import constants as c
from gpugauge.backends.vulkan.native import structs as s
from gpugauge.backends.vulkan.native.loader import bare_argument, filled
from gpugauge.backends.vulkan.timestamps import STAGE, WITH_AVAILABILITY
from gpugauge.layers import records as r
from gpugauge.layers.log import CALIBRATE_EVERY_NS, log
from gpugauge.layers.vulkan.commands import Commands, Span
from gpugauge.layers.vulkan.counters import CounterRun
from gpugauge.layers.vulkan.device import BLOCK, Block, Device, Family
from gpugauge.timeline.clocks import read_pair

# A result is a tick and its availability. The device writes 0 or 1 over the second.
_NOT_COPIED = bytes(8) + b"\xff" * 8
# Our command buffers may run again only after a fence, which costs a submission. One serves this many.
_CARRIERS_FOR_FENCE = 8
# With fewer to spare, making another is better than recording one anew that may fit a later batch.
_ENOUGH_SPARE = 24
_BEGIN = s.CommandBufferBeginInfo()
_TO_HOST = s.MemoryBarrier(srcAccessMask=c.ACCESS_TRANSFER_WRITE_BIT, dstAccessMask=c.ACCESS_HOST_READ_BIT)


class Plan(NamedTuple):
    """All that our command buffers for a batch depend on."""

    stamps: int  # how many timestamps of our own
    spans: tuple[Span, ...]  # the timestamps in the program's command buffers
    counted: tuple[Span, ...] = ()  # their counter queries
    # Whether those are reset by a submission that goes ahead. The validation layer wrongly takes a reset of
    # hardware counters in the same batch for one in the same command buffer.
    ahead: bool = False


class Carrier:
    """The layer's command buffers for one batch. They are recorded anew only for a batch of another plan."""

    def __init__(self, queue: "Queue", on: Family) -> None:
        self._queue, self._on = queue, on
        self.plan: Plan | None = None
        self.head, self.tail = queue.new_commands(), queue.new_commands()
        self.between: list[int] = []
        self.ahead = 0
        self._blocks: list[Block] = []
        self._room = 0
        # Of its present run:
        self.frame: int | None = None
        self.record: list[Any] = []
        self.counters: CounterRun | None = None

    def prepare(self, plan: Plan) -> None:
        if plan != self.plan:
            self.plan = None
            self._record(plan)
            self.plan = plan
        if self._on.queue_family.transfer_only:
            for span in self._own:
                self._on.vk.vkResetQueryPoolEXT(self._on.handle, *span)
        ctypes.memmove(self._address, self._blank, len(self._blank))

    def _record(self, plan: Plan) -> None:
        stamps, spans, counted, ahead = plan
        on, vk, device = self._on, self._on.vk, self._queue.device
        while BLOCK * len(self._blocks) < stamps:
            self._blocks.append(device.take_block(on))
        starts = range(0, stamps, BLOCK)
        self._own = [
            (b.pool, b.first, min(BLOCK, stamps - at)) for b, at in zip(self._blocks, starts, strict=False)
        ]
        self._blank = _NOT_COPIED * (stamps + sum(count for *_, count in spans))
        if len(self._blank) > self._room:
            self._room = max(1024, 2 * len(self._blank))
            self._buffer, self._offset, self._address = device.take_memory(on, self._room)
        while len(self.between) < stamps - 2:
            self.between.append(commands := self._queue.new_commands())
            vk.vkBeginCommandBuffer(commands, _BEGIN)
            self._stamp(commands, len(self.between))
            vk.vkEndCommandBuffer(commands)
        on_host = on.queue_family.transfer_only
        if ahead:
            self.ahead = self.ahead or self._queue.new_commands()
            self._begin_with_resets(self.ahead, counted)
            vk.vkEndCommandBuffer(self.ahead)
        self._begin_with_resets(
            self.head, () if on_host else (*self._own, *spans, *(() if ahead else counted))
        )
        self._stamp(self.head, 0)
        vk.vkEndCommandBuffer(self.head)
        vk.vkBeginCommandBuffer(self.tail, _BEGIN)
        self._stamp(self.tail, stamps - 1)
        if not on_host:
            self._record_copies([*self._own, *spans])
        vk.vkEndCommandBuffer(self.tail)

    def _begin_with_resets(self, commands: int, spans: Sequence[Span]) -> None:
        self._on.vk.vkBeginCommandBuffer(commands, _BEGIN)
        for span in spans:
            self._on.vk.vkCmdResetQueryPool(commands, *span)

    def _stamp(self, commands: int, index: int) -> None:
        block = self._blocks[index // BLOCK]
        self._on.write(bare_argument(commands), STAGE, block.bare_pool, block.first + index % BLOCK)

    def _record_copies(self, spans: Sequence[Span]) -> None:
        """Only our own timestamps are waited for. Waiting for one that is never written would hang the GPU,
        and the program's come before the last of ours."""
        vk, offset = self._on.vk, self._offset
        for at, (pool, first, count) in enumerate(spans):
            flags = WITH_AVAILABILITY | c.QUERY_RESULT_WAIT_BIT * (at < len(self._own))
            vk.vkCmdCopyQueryPoolResults(self.tail, pool, first, count, self._buffer, offset, 16, flags)
            offset += 16 * count
        stages = c.PIPELINE_STAGE_TRANSFER_BIT, c.PIPELINE_STAGE_HOST_BIT
        vk.vkCmdPipelineBarrier(self.tail, *stages, 0, 1, _TO_HOST, 0, None, 0, None)

    def ticks(self, call_driver: bool) -> bytes | None:
        """None until all have arrived."""
        on, size = self._on, len(self._blank)
        if on.queue_family.transfer_only:
            address = self._address
            for pool, first, count in self._own if call_driver else ():
                if on.vk.vkGetQueryPoolResults(
                    on.handle, pool, first, count, 16 * count, address, 16, WITH_AVAILABILITY
                ):
                    return None
                address += 16 * count
        data = ctypes.string_at(self._address, size)
        return None if 255 in data[8::16] else memoryview(data).cast("Q")[::2].tobytes()


class Queue:
    def __init__(self, device: Device, family: int, index: int, handle: int) -> None:
        self.device, self.handle, self.family = device, handle, device.families.get(family)
        self.labels: list[bytes] = []
        self.running: deque[Carrier] = deque()
        # After it has been read, a carrier waits for a fence to be submitted, and then for that to signal.
        self._read: list[Carrier] = []
        self._fenced: list[Carrier] = []
        self._spare: list[Carrier] = []
        self._number, self._calibrated_ns = next(log.numbers), 0
        self._pool = self._fence = 0
        self.rename(f"{device.physical.families[family].kind} queue {family}.{index}")

    def rename(self, name: str) -> None:
        self.name = name
        if on := self.family:
            clock = on.queue_family.timestamp_bits, on.physical.tick_ns
            log.add((r.QUEUE, self._number, self.device.index, name, *clock))

    def new_commands(self) -> int:
        on = self.family
        assert on is not None
        if not self._pool:
            flags = c.COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
            self._pool = on.make(
                self.device.owned, s.CommandPoolCreateInfo(flags=flags, queueFamilyIndex=on.family)
            )
            self._fence = on.make(self.device.owned, s.FenceCreateInfo())
        info = s.CommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        return int(filled(c_void_p, on.vk.vkAllocateCommandBuffers, on.handle, info).value)

    def surround(self, batch: list[Commands], carriers: list[Carrier]) -> list[int]:
        """Gives a batch's handles with ours among them, and adds what is to be read to `carriers`."""
        handles: list[int] = []
        for part in _without_repeats(batch) if len(batch) > 1 else (batch,):
            carriers.append(carrier := self._carry(part, carriers))
            between = iter(carrier.between)
            handles += (carrier.head, part[0].handle)
            for before, commands in zip(part, part[1:], strict=False):  # noqa: RUF007
                handles += (commands.handle,) if before.suspended else (next(between), commands.handle)
            handles.append(carrier.tail)
        return handles

    def _carry(self, batch: list[Commands], earlier: list[Carrier]) -> Carrier:
        # Nothing may come between a render pass that is suspended and its resumption, so such command
        # buffers are timed as one.
        stamps = 2 + sum([not commands.suspended for commands in batch[:-1]])
        pieces: list[Any] = [(0, [(r.OPEN_SUBMISSION, None, 0)], None)]
        first_slot, stamp, is_open = stamps, 0, False
        spans: tuple[Span, ...] = ()
        for commands in batch:
            if not is_open:
                pieces.append((0, [(r.OPEN_COMMANDS, commands.name or "command buffer", stamp)], None))
            pieces += [(first_slot + first, events, counting) for first, events, counting in commands.pieces]
            first_slot, spans = first_slot + commands.size, spans + commands.spans
            if not (is_open := bool(commands.suspended) and commands is not batch[-1]):
                pieces.append((0, [(r.CLOSE_COMMANDS, None, stamp := stamp + 1)], None))
        pieces.append((0, [(r.CLOSE_SUBMISSION, None, stamp)], None))
        on, plan, counters = self.family, Plan(stamps, spans), None
        assert on is not None
        if on.counters:
            counters = CounterRun(pieces)
            again = any(other.plan and set(other.plan.counted) & set(counters.spans) for other in earlier)
            plan = Plan(stamps, spans, counters.spans, bool(on.counters.turns) and not again)
        carrier = self._carrier(plan)
        carrier.prepare(plan)
        if plan.ahead:
            on.vk.vkQueueSubmit(
                self.handle,
                1,
                s.SubmitInfo(commandBufferCount=1, pCommandBuffers=pointer(c_void_p(carrier.ahead))),
                0,
            )
        carrier.frame, carrier.counters = self.device.frames.current, counters
        carrier.record = [
            r.RUN,
            self._number,
            log.thread.id,
            carrier.frame,
            0,
            0,
            self.labels[:],
            pieces,
            b"",
        ]
        return carrier

    def _carrier(self, plan: Plan) -> Carrier:
        on, spare = self.family, self._spare
        assert on is not None
        for _ in range(2):
            for at, carrier in enumerate(spare):
                if carrier.plan == plan:
                    return spare.pop(at)
            if not (self._fenced and on.signalled(self._fence)):
                break
            on.vk.vkResetFences(on.handle, 1, c_uint64(self._fence))
            spare += self._fenced
            self._fenced = []
        return spare.pop(0) if len(spare) > _ENOUGH_SPARE else Carrier(self, on)

    def submitted(self, carriers: list[Carrier], submit_ns: int) -> None:
        """To be called while the program still holds the queue."""
        on = self.family
        assert on is not None
        if on.reads_clock and submit_ns - self._calibrated_ns >= CALIBRATE_EVERY_NS:
            self._calibrated_ns, pair = submit_ns, read_pair(on.read_tick, tries=3)
            log.add((r.CLOCK, self._number, pair.host_ns, pair.device_ns, pair.error_ns))
        for carrier in carriers:
            carrier.record[4] = submit_ns
        with self.device.reading:
            self.running += carriers
            if len(self._read) < _CARRIERS_FOR_FENCE or self._fenced:
                return
            self._fenced, self._read = self._read, []
        on.vk.vkQueueSubmit(self.handle, 0, None, self._fence)

    def refused(self, carriers: list[Carrier]) -> None:
        with self.device.reading:
            self._read += carriers

    def read(self, call_driver: bool) -> bool:
        """Logs the submissions that have run, and tells whether there were any."""
        running, any_read = self.running, False
        while running and (ticks := running[0].ticks(call_driver)) is not None:
            carrier, any_read = running.popleft(), True
            record = carrier.record
            record[5], record[8] = perf_counter_ns(), ticks
            if carrier.counters:
                record[7] = carrier.counters.read(call_driver)
            log.add(tuple(record))
            self._read.append(carrier)
        return any_read

    def drain(self) -> None:
        """Before the device is destroyed: our fence may still be behind the program's last work."""
        if self._fenced and self.family:
            self.family.wait(self._fence)

    def give_up(self) -> None:
        while self.running:
            log.add((r.UNREAD, self.running.popleft().record[4]))


def _without_repeats(batch: list[Commands]) -> Iterator[list[Commands]]:
    """Cuts a batch wherever a command buffer comes again, since its queries need a reset in between."""
    part: dict[Commands, None] = {}
    for commands in batch:
        if commands in part:
            yield list(part)
            part = {}
        part[commands] = None
    yield list(part)
