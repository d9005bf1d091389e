"""Times the submissions to one queue, and logs them once they have run. It never waits for them.

Two command buffers of the layer's own, a `Bracket`, go around the program's in each batch. The first resets
all queries that the batch writes. The last copies their results to mapped memory, where the host sees them
arrive without asking the driver. The program's own fences and semaphores thus cover all of it, however often
and on whichever queue it runs a command buffer again.
"""

from collections.abc import Iterator, Sequence
from ctypes import c_uint64, c_void_p
from operator import attrgetter
from time import perf_counter_ns
from typing import Any

from gpugauge.backends.vulkan import constants as c
from gpugauge.backends.vulkan import structs as s
from gpugauge.backends.vulkan.queries import STAGE, WITH_AVAILABILITY
from gpugauge.layers import records as r
from gpugauge.layers.hooks import MEMORY
from gpugauge.layers.log import Queue, log
from gpugauge.layers.vulkan.commands import Commands, Span
from gpugauge.layers.vulkan.counters import CounterRun
from gpugauge.layers.vulkan.device import Device, Family

# A bracket's own timestamps are the first two slots of a batch.
_HEAD, _TAIL, _OWN_SLOTS = 0, 1, 2
# A result is a tick and its availability. The device writes 0 or 1 over the second.
_RESULT_BYTES, _NOT_COPIED = 16, bytes(8) + b"\xff" * 8
_BEGIN = s.CommandBufferBeginInfo()
_TO_HOST = s.MemoryBarrier(srcAccessMask=c.ACCESS_TRANSFER_WRITE_BIT, dstAccessMask=c.ACCESS_HOST_READ_BIT)
# A bracket may run again only after a fence, which costs a submission. One fence serves this many.
_BRACKETS_FOR_FENCE = 8
# With fewer to spare, making another is better than recording one anew that may fit a later batch.
_ENOUGH_SPARE = 24
_BATCHES_KNOWN = 64
_VERSION = attrgetter("version")

# All that a bracket's commands depend on: the batch's timestamps, its counter queries, and whether those are
# reset by a submission that goes ahead. The validation layer wrongly takes a reset of hardware counters in
# the same batch for one in the same command buffer.
Plan = tuple[tuple[Span, ...], tuple[Span, ...], bool]
# Of a batch: its packed events, whose counters each piece of those refers to, and its timestamps.
_Contents = tuple[bytes, list[Any], tuple[Span, ...]]


class Bracket:
    """Two command buffers from `pool`, to go around a batch. Only a new plan records them anew."""

    def __init__(self, device: Device, on: Family, pool: int) -> None:
        self._device, self._on = device, on
        self.plan: Plan | None = None
        self.head, self.tail = on.allocate_commands(pool), on.allocate_commands(pool)
        self.ahead = on.allocate_commands(pool) if on.counters else 0
        self._own = *device.take_block(on), _OWN_SLOTS
        self._on_host = on.queue_family.transfer_only  # where no command may reset or copy a query
        self._room = 0

    def prepare(self, plan: Plan) -> None:
        if plan != self.plan:
            self.plan = None
            self._record(*plan)
            self.plan = plan
        if self._on_host:
            self._on.vk.vkResetQueryPoolEXT(self._on.handle, *self._own)
        self._results[:] = self._blank

    def _record(self, stamps: tuple[Span, ...], counted: tuple[Span, ...], ahead: bool) -> None:
        vk = self._on.vk
        self._blank = _NOT_COPIED * (_OWN_SLOTS + sum(count for *_, count in stamps))
        if len(self._blank) > self._room:
            self._room = max(1024, 2 * len(self._blank))
            self._buffer, self._offset, self._address = self._device.take_memory(self._on, self._room)
        self._results = MEMORY[self._address : self._address + len(self._blank)]
        if ahead:
            self._begin(self.ahead, counted)
            vk.vkEndCommandBuffer(self.ahead)
        self._begin(self.head, () if self._on_host else (self._own, *stamps, *(() if ahead else counted)))
        self._stamp(self.head, _HEAD)
        vk.vkEndCommandBuffer(self.head)
        self._begin(self.tail, ())
        self._stamp(self.tail, _TAIL)
        if not self._on_host:
            self._record_copies(stamps)
        vk.vkEndCommandBuffer(self.tail)

    def _begin(self, commands: int, resets: Sequence[Span]) -> None:
        self._on.vk.vkBeginCommandBuffer(commands, _BEGIN)
        for span in resets:
            self._on.vk.vkCmdResetQueryPool(commands, *span)

    def _stamp(self, commands: int, slot: int) -> None:
        self._on.write(commands, STAGE, self._own[0], self._own[1] + slot)

    def _record_copies(self, spans: Sequence[Span]) -> None:
        """Only our own timestamps are waited for. To wait for one that is never written would hang the GPU,
        and the program's all come before the last of ours."""
        vk, offset, flags = self._on.vk, self._offset, WITH_AVAILABILITY | c.QUERY_RESULT_WAIT_BIT
        for span in (self._own, *spans):
            vk.vkCmdCopyQueryPoolResults(self.tail, *span, self._buffer, offset, _RESULT_BYTES, flags)
            offset, flags = offset + _RESULT_BYTES * span[2], WITH_AVAILABILITY
        stages = c.PIPELINE_STAGE_TRANSFER_BIT, c.PIPELINE_STAGE_HOST_BIT
        vk.vkCmdPipelineBarrier(self.tail, *stages, 0, 1, _TO_HOST, 0, None, 0, None)

    def ticks(self, call_driver: bool) -> bytes | None:
        """8 bytes for each slot, or None until all have arrived."""
        if self._on_host:
            on, into = self._on, (len(self._blank), self._address, _RESULT_BYTES, WITH_AVAILABILITY)
            if not call_driver or on.vk.vkGetQueryPoolResults(on.handle, *self._own, *into):
                return None
        data = self._results.tobytes()
        return None if 255 in data[8::_RESULT_BYTES] else memoryview(data).cast("Q")[::2].tobytes()


class VulkanQueue(Queue):
    """An unread submission is a batch: submit time, frame, thread, labels, events, counters and bracket."""

    def __init__(self, device: Device, on: Family, handle: int, name: str) -> None:
        self.device, self._on, self.handle = device, on, handle
        self.labels: tuple[bytes, ...] = ()
        # After it has been read, a bracket waits for a fence to be submitted, and then for that to signal.
        self._read: list[Bracket] = []
        self._fenced: list[Bracket] = []
        self._spare: list[Bracket] = []
        self._known: dict[tuple[int, ...], _Contents] = {}  # by the versions of a batch's buffers
        self._pool, self._fence = on.command_pool(device.owned), on.make(device.owned, s.FenceCreateInfo())
        super().__init__(
            device.frames, device.index, name, (on.queue_family.timestamp_bits, on.physical.tick_ns)
        )

    def surround(
        self, buffers: list[Commands], submit_ns: int, timed: list[Any]
    ) -> list[tuple[int, int, int]]:
        """Cuts a batch into parts, and adds what is to be read to `timed`.

        Gives for each part a command buffer to go before it, its length, and one to go after it.
        """
        parts = []
        for part in _without_repeats(buffers) if len(buffers) > 1 else (buffers,):
            versions = tuple(map(_VERSION, part))
            events, owners, stamps = self._known.get(versions) or self._learn(versions, part)
            plan: Plan = stamps, (), False
            if counters := CounterRun(owners) if self._on.counters else None:
                earlier = {span for *_, other, _ in timed for span in other.spans}
                ahead = bool(self._on.counters and self._on.counters.turns) and earlier.isdisjoint(
                    counters.spans
                )
                plan = stamps, counters.spans, ahead
            bracket = self._bracket(plan)
            bracket.prepare(plan)
            if plan[2]:
                info = s.SubmitInfo(commandBufferCount=1, pCommandBuffers=s.array(c_void_p, [bracket.ahead]))
                self._on.vk.vkQueueSubmit(self.handle, 1, info, 0)
            timed.append(
                (submit_ns, self.frames.current, log.thread.id, self.labels, events, counters, bracket)
            )
            parts.append((bracket.head, len(part), bracket.tail))
        return parts

    def _learn(self, versions: tuple[int, ...], buffers: list[Commands]) -> _Contents:
        if len(self._known) >= _BATCHES_KNOWN:
            self._known.clear()
        return self._known.setdefault(versions, _contents(buffers))

    def _bracket(self, plan: Plan) -> Bracket:
        on, spare = self._on, self._spare
        for _ in range(2):
            for at, bracket in enumerate(spare):
                if bracket.plan == plan:
                    return spare.pop(at)
            if not (self._fenced and on.signalled(self._fence)):
                break
            on.vk.vkResetFences(on.handle, 1, c_uint64(self._fence))
            spare += self._fenced
            self._fenced = []
        return spare.pop(0) if len(spare) > _ENOUGH_SPARE else Bracket(self.device, on, self._pool)

    def submitted(self, timed: list[Any], accepted: bool) -> None:
        """To be called while the program still holds the queue."""
        if self._on.reads_clock:
            self.calibrate(self._on.read_tick, timed[0][0])
        with self.device.reading:
            for batch in timed:
                if accepted:
                    self.expect(batch)
                else:
                    self._read.append(batch[-1])
            self.frames.submitted()
            if len(self._read) < _BRACKETS_FOR_FENCE or self._fenced:
                return
            self._fenced, self._read = self._read, []
        self._on.vk.vkQueueSubmit(self.handle, 0, None, self._fence)

    def read(self, call_driver: bool) -> bool:
        """Logs the batches that have run, and tells whether there were any."""
        unread, any_read = self.unread, False
        while unread and (ticks := unread[0][-1].ticks(call_driver)) is not None:
            (submit_ns, frame, thread, labels, events, counters, bracket), any_read = unread[0], True
            values = counters.read(call_driver) if counters else ()
            found = labels, events, values, ticks, perf_counter_ns()
            log.add((r.RUN, self.number, thread, frame, submit_ns, *found))
            self._read.append(bracket)
            del unread[0]
        return any_read

    def finish(self, call_driver: bool) -> None:
        try:
            if call_driver and self._fenced:  # our fence may still be behind the program's last work
                self._on.wait(self._fence)
            self.device.read(call_driver)
        finally:
            super().finish(call_driver)


def _contents(buffers: list[Commands]) -> _Contents:
    """Each buffer begins where the one before it ended. One that could take no timestamp at its end, as in a
    suspended render pass, is timed together with the next."""
    pieces: list[Any] = []
    owners: list[Any] = []
    stamps: tuple[Span, ...] = ()
    between: list[r.Event] = [(r.OPEN_SUBMISSION, None, _HEAD)]
    first_slot, edge = _OWN_SLOTS, _HEAD
    for commands in buffers:
        if edge != _TAIL:
            between.append((r.OPEN_COMMANDS, commands.name or "command buffer", edge))
        for first, events, owner in ((-first_slot, between, None), *commands.pieces):
            pieces.append((first_slot + first, events))
            owners.append(owner)
        if commands.last_slot != r.SAME:
            edge = _TAIL if commands.last_slot == r.UNTIMED else first_slot + commands.last_slot
        between = [(r.CLOSE_COMMANDS, None, edge)] if edge != _TAIL or commands is buffers[-1] else []
        first_slot, stamps = first_slot + commands.size, stamps + commands.spans
    pieces.append((0, [*between, (r.CLOSE_SUBMISSION, None, edge)]))
    return r.pack_events(pieces), owners, stamps


def _without_repeats(buffers: list[Commands]) -> Iterator[list[Commands]]:
    """Cuts a batch wherever a command buffer comes again, since its queries need a reset in between."""
    part: dict[Commands, None] = {}
    for commands in buffers:
        if commands in part:
            yield list(part)
            part = {}
        part[commands] = None
    yield list(part)
