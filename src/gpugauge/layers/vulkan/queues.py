"""Times the submissions to one queue, and logs them once they have run. It never waits for them."""

from collections import deque
from collections.abc import Iterator
from ctypes import c_uint64, c_void_p
from time import perf_counter_ns
from typing import Any, NamedTuple

from gpugauge.backends.vulkan.native import constants as c
from gpugauge.backends.vulkan.native import structs as s
from gpugauge.backends.vulkan.native.loader import filled
from gpugauge.layers import records as r
from gpugauge.layers.log import CALIBRATE_EVERY_NS, log
from gpugauge.layers.vulkan.carriers import HEAD, OWN_SLOTS, TAIL, Carrier, Plan
from gpugauge.layers.vulkan.commands import Commands, Span
from gpugauge.layers.vulkan.counters import CounterRun
from gpugauge.layers.vulkan.device import Device, Family
from gpugauge.timeline.clocks import read_pair

# A carrier may run again only after a fence, which costs a submission. One fence serves this many.
_CARRIERS_FOR_FENCE = 8
# With fewer to spare, making another is better than recording one anew that may fit a later batch.
_ENOUGH_SPARE = 24


class Batch(NamedTuple):
    """A batch that was submitted and is not yet read. The fields after the first two are its `Run`'s."""

    carrier: Carrier
    counters: CounterRun | None
    thread: int
    frame: int | None
    submit_ns: int
    labels: tuple[bytes, ...]
    events: bytes


class Queue:
    def __init__(self, device: Device, on: Family, handle: int, name: str) -> None:
        self.device, self._on, self.handle = device, on, handle
        self.labels: tuple[bytes, ...] = ()
        self.running: deque[Batch] = deque()
        # After it has been read, a carrier waits for a fence to be submitted, and then for that to signal.
        self._read: list[Carrier] = []
        self._fenced: list[Carrier] = []
        self._spare: list[Carrier] = []
        self._number, self._calibrated_ns = next(log.numbers), 0
        self._pool = self._fence = 0
        self.rename(name)

    def rename(self, name: str) -> None:
        clock = self._on.queue_family.timestamp_bits, self._on.physical.tick_ns
        log.add((r.QUEUE, self._number, self.device.index, name, *clock))

    def surround(self, buffers: list[Commands], submit_ns: int, batches: list[Batch]) -> list[int]:
        """Gives the handles of a batch with ours around them, and adds what is to be read to `batches`."""
        handles: list[int] = []
        for part in _without_repeats(buffers) if len(buffers) > 1 else (buffers,):
            pieces, spans = _pieces(part)
            plan, counters = Plan(spans), None
            if self._on.counters:
                counters = CounterRun(pieces)
                earlier = {span for batch in batches if batch.counters for span in batch.counters.spans}
                plan = Plan(
                    spans,
                    counters.spans,
                    bool(self._on.counters.turns) and earlier.isdisjoint(counters.spans),
                )
            carrier = self._carrier(plan)
            carrier.prepare(plan)
            if plan.ahead:
                ahead = s.SubmitInfo(commandBufferCount=1, pCommandBuffers=s.array(c_void_p, [carrier.ahead]))
                self._on.vk.vkQueueSubmit(self.handle, 1, ahead, 0)
            frame, events = self.device.frames.current, r.pack_events([piece[:2] for piece in pieces])
            batches.append(Batch(carrier, counters, log.thread.id, frame, submit_ns, self.labels, events))
            handles += (carrier.head, *[commands.handle for commands in part], carrier.tail)
        return handles

    def _carrier(self, plan: Plan) -> Carrier:
        on, spare = self._on, self._spare
        for _ in range(2):
            for at, carrier in enumerate(spare):
                if carrier.plan == plan:
                    return spare.pop(at)
            if not (self._fenced and on.signalled(self._fence)):
                break
            on.vk.vkResetFences(on.handle, 1, c_uint64(self._fence))
            spare += self._fenced
            self._fenced = []
        return spare.pop(0) if len(spare) > _ENOUGH_SPARE else Carrier(self.device, on, self._new_commands)

    def _new_commands(self) -> int:
        on, owned = self._on, self.device.owned
        if not self._pool:
            flags = c.COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
            self._pool = on.make(owned, s.CommandPoolCreateInfo(flags=flags, queueFamilyIndex=on.family))
            self._fence = on.make(owned, s.FenceCreateInfo())
        info = s.CommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        return int(filled(c_void_p, on.vk.vkAllocateCommandBuffers, on.handle, info).value)

    def submitted(self, batches: list[Batch]) -> None:
        """To be called while the program still holds the queue."""
        on, submit_ns = self._on, batches[0].submit_ns
        if on.reads_clock and submit_ns - self._calibrated_ns >= CALIBRATE_EVERY_NS:
            self._calibrated_ns, pair = submit_ns, read_pair(on.read_tick, tries=3)
            log.add((r.CLOCK, self._number, pair.host_ns, pair.device_ns, pair.error_ns))
        with self.device.reading:
            self.running += batches
            if len(self._read) < _CARRIERS_FOR_FENCE or self._fenced:
                return
            self._fenced, self._read = self._read, []
        on.vk.vkQueueSubmit(self.handle, 0, None, self._fence)

    def refused(self, batches: list[Batch]) -> None:
        with self.device.reading:
            self._read += [batch.carrier for batch in batches]

    def read(self, call_driver: bool) -> bool:
        """Logs the batches that have run, and tells whether there were any."""
        running, any_read = self.running, False
        while running and (ticks := running[0].carrier.ticks(call_driver)) is not None:
            (carrier, counters, *fields), any_read = running.popleft(), True
            values = counters.read(call_driver) if counters else ()
            log.add((r.RUN, self._number, *fields, values, ticks, perf_counter_ns()))
            self._read.append(carrier)
        return any_read

    def drain(self) -> None:
        """Before the device is destroyed: our fence may still be behind the program's last work."""
        if self._fenced:
            self._on.wait(self._fence)

    def give_up(self) -> None:
        while self.running:
            log.add((r.UNREAD, self.running.popleft().submit_ns))


def _pieces(buffers: list[Commands]) -> tuple[list[Any], tuple[Span, ...]]:
    """The events of a batch, and the timestamps that its command buffers write.

    Each buffer begins where the one before it ended. One that could take no timestamp at its end, as in a
    suspended render pass, is timed together with the next.
    """
    pieces: list[Any] = [(0, [(r.OPEN_SUBMISSION, None, HEAD)], None)]
    spans: tuple[Span, ...] = ()
    first_slot, edge = OWN_SLOTS, HEAD
    for commands in buffers:
        if edge != TAIL:
            pieces.append((0, [(r.OPEN_COMMANDS, commands.name or "command buffer", edge)], None))
        pieces += [(first_slot + first, events, counting) for first, events, counting in commands.pieces]
        edge = TAIL if commands.last_slot == r.UNTIMED else first_slot + commands.last_slot
        if edge != TAIL or commands is buffers[-1]:
            pieces.append((0, [(r.CLOSE_COMMANDS, None, edge)], None))
        first_slot, spans = first_slot + commands.size, spans + commands.spans
    pieces.append((0, [(r.CLOSE_SUBMISSION, None, edge)], None))
    return pieces, spans


def _without_repeats(buffers: list[Commands]) -> Iterator[list[Commands]]:
    """Cuts a batch wherever a command buffer comes again, since its queries need a reset in between."""
    part: dict[Commands, None] = {}
    for commands in buffers:
        if commands in part:
            yield list(part)
            part = {}
        part[commands] = None
    yield list(part)
