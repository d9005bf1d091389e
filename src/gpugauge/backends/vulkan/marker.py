"""Timestamps in command buffers that the user submits, read back frames later.

A query has to be reset before each write, which cannot be done in a render pass, and the host cannot do it
while a reused command buffer may be running. So each poll puts a small submission behind the user's frame,
which copies the frame's timestamps aside and resets them. The queue's order does the rest.
"""

import itertools
from collections import deque
from contextlib import ExitStack, suppress
from ctypes import c_uint64
from time import perf_counter_ns

import numpy as np

from gpugauge.backends.graphics.ticks import joined
from gpugauge.backends.protocols import Timings
from gpugauge.backends.vulkan import constants as c
from gpugauge.backends.vulkan.device import CommandBuffer, LogicalDevice
from gpugauge.backends.vulkan.functions import address_of, bare_argument
from gpugauge.backends.vulkan.queries import STAGE, WITH_AVAILABILITY, Timestamps
from gpugauge.backends.vulkan.timer import Clock
from gpugauge.columns.arrays import Bools, Ints
from gpugauge.model.source import ClockPair

_FREE = -2
_EARLIER = -1  # a mark of an earlier recording
_STALE_FRAMES = 16  # more than programs keep in flight


class Slots:
    """A mark keeps its slot for as long as its command buffer may run again.

    Vulkan does not tell when that ends. But the marks of one recording run together, so when a command
    buffer runs newer marks without its older ones, it has been recorded anew and the older slots are free.

    To take a slot, any thread pops it from `free` and fills in `buffers`, then `marks`.
    """

    def __init__(self, count: int) -> None:
        self.free = list(range(count - 1, -1, -1))  # lowest first, so that few are ever in use
        self.buffers = np.zeros(count, np.uint64)
        self.marks = np.full(count, _FREE, np.int64)
        self._idle_frames = np.zeros(count, np.int64)

    def count_used(self) -> int:
        """How many slots, counted from the first, include all that were ever used."""
        used = np.flatnonzero(self.buffers != 0)  # a slot keeps its last command buffer when it is freed
        return int(used[-1]) + 1 if len(used) else 0

    def forget_marks(self) -> None:
        """Keep the slots taken, but do not report their marks any more."""
        self.marks[self.marks != _FREE] = _EARLIER

    def note_written(self, written: Bools) -> tuple[Ints, Ints]:
        """Takes a flag for each slot: whether it was written in one frame. Frees those that are finished.

        Gives the written slots and their marks, in the order of the marks.
        """
        marks = self.marks[: len(written)].copy()
        ran, idle = (np.flatnonzero(which & (marks != _FREE)) for which in (written, ~written))
        ran = ran[np.argsort(marks[ran])]
        self._idle_frames[ran] = 0
        self._idle_frames[idle] += 1
        if len(ran):
            self._free_superseded(ran[::-1], idle)
        if len(self.free) < len(self.marks) // 4:
            self._free_stalest()
        reported = ran[marks[ran] != _EARLIER]
        return reported, marks[reported]

    def _free_superseded(self, newest_first: Ints, idle: Ints) -> None:
        buffers, first = np.unique(self.buffers[newest_first], return_index=True)
        newest_marks = self.marks[newest_first[first]]
        at = np.searchsorted(buffers, self.buffers[idle]).clip(max=len(buffers) - 1)
        self._free(idle[(buffers[at] == self.buffers[idle]) & (self.marks[idle] < newest_marks[at])])

    def _free_stalest(self) -> None:
        """Frees the slots that have not run for longest, for programs that never use a handle twice."""
        stale = np.flatnonzero(self._idle_frames > _STALE_FRAMES)
        self._free(stale[np.argsort(-self._idle_frames[stale])[: len(self.marks) // 4]])

    def _free(self, slots: Ints) -> None:
        self.marks[slots], self._idle_frames[slots] = _FREE, 0
        self.free.extend(slots.tolist())


MOST_LIVE_MARKS = 32768
# Beyond this, a poll waits for the oldest. The device then has that many frames to go on with.
_MOST_FRAMES_IN_FLIGHT = 256
_MOST_HANDLES_KEPT = 1024


class MarkPool:
    """The timestamp queries of a device's recordings.

    It lasts until the back end is closed, because command buffers that outlive a recording still use it.
    """

    def __init__(self, on: LogicalDevice) -> None:
        self.timestamps = Timestamps(on, MOST_LIVE_MARKS)
        on.keep(self.timestamps.detach())
        self.timestamps.reset()
        self.slots = Slots(MOST_LIVE_MARKS)


class _Snapshot:
    """One frame's timestamps on their way to the host."""

    def __init__(self, on: LogicalDevice, owned: ExitStack, room: int, spacing: int) -> None:
        self._on, self.room = on, room
        self.commands = CommandBuffer(on, owned)
        self._buffer, address = on.mapped_buffer(owned, room * spacing * 16)
        words = np.ctypeslib.as_array((c_uint64 * (room * spacing * 2)).from_address(address))
        self._rows = words.reshape(-1, 2)[::spacing]
        self.rows = self._rows[:0]  # a tick, and whether it was written
        self.earliest_ns = 0

    def take(self, timestamps: Timestamps, count: int, earliest_ns: int) -> None:
        if count != len(self.rows):  # it changes only while a program grows
            self.rows = self._rows[:count]
            self._record(timestamps, count)
        self.earliest_ns = earliest_ns
        self.commands.submit_recorded()

    def _record(self, timestamps: Timestamps, count: int) -> None:
        commands, vk = self.commands, self._on.vk
        commands.begin(once=False)
        # Clearing the last frame also keeps the barrier from standing first, where lavapipe would skip it.
        vk.vkCmdFillBuffer(commands.handle, self._buffer, 0, c.WHOLE_SIZE, 0)
        commands.barrier(c.PIPELINE_STAGE_TRANSFER_BIT)  # or a timestamp still to come would be missed
        queries = count * timestamps.spacing
        vk.vkCmdCopyQueryPoolResults(
            commands.handle, timestamps.handle, 0, queries, self._buffer, 0, 16, WITH_AVAILABILITY
        )
        timestamps.record_reset(commands.handle, count)
        commands.barrier(c.PIPELINE_STAGE_HOST_BIT)
        commands.end()


class VulkanMarker:
    """Writes a recording's marks into the program's command buffers, and reads them back at each poll."""

    def __init__(self, on: LogicalDevice, owned: ExitStack, pool: MarkPool) -> None:
        self._on, self._owned, self._pool = on, owned, pool
        self._clock = Clock(on)
        self._queue_is_idle = False
        self._spare: list[_Snapshot] = []
        self._running: deque[_Snapshot] = deque()
        self._polled_ns = perf_counter_ns()
        self._lost = 0
        pool.slots.forget_marks()
        if used := pool.slots.count_used():
            pool.timestamps.reset(used)
        # For `mark`, the hot path.
        self._write = pool.timestamps.bare_write
        self._timestamps, self._spacing = bare_argument(pool.timestamps.handle), pool.timestamps.spacing
        self._free, self._numbers = pool.slots.free, itertools.count()
        self._buffers, self._marks = pool.slots.buffers.data, pool.slots.marks.data
        self._handles: dict[object, tuple[int, object]] = {}

    def mark(self, commands: object = None) -> int:
        if commands is None:
            return -1
        try:
            address, handle = self._handles[commands]
        except (KeyError, TypeError):
            address, handle = self._convert(commands)
        try:
            slot = self._free.pop()
        except IndexError:
            self._lost += 1
            return -1
        self._buffers[slot] = address
        self._marks[slot] = number = next(self._numbers)
        self._write(handle, STAGE, self._timestamps, slot * self._spacing)
        return number

    def _convert(self, commands: object) -> tuple[int, object]:
        address = address_of(commands)
        converted = address, bare_argument(address)
        if len(self._handles) >= _MOST_HANDLES_KEPT:
            self._handles.clear()
        with suppress(TypeError):  # ctypes pointers cannot be keys
            self._handles[commands] = converted
        return converted

    def poll(self, wait: bool) -> Timings:
        self._on.check_open()
        self._take_snapshot()
        arrived = []
        while len(self._running) > (0 if wait else _MOST_FRAMES_IN_FLIGHT):
            self._running[0].commands.wait()
            arrived.append(self._read_oldest())
        while self._running and self._running[0].commands.done():
            arrived.append(self._read_oldest())
        self._queue_is_idle = wait
        lost, self._lost = self._lost, 0
        marks, times_ns, sent_after_ns = joined(arrived, 3)
        return Timings(marks, times_ns, lost=lost, sent_after_ns=sent_after_ns)

    def _take_snapshot(self) -> None:
        used = self._pool.slots.count_used()
        earliest_ns, self._polled_ns = self._polled_ns, perf_counter_ns()
        if not used:
            return
        self._spare = [snapshot for snapshot in self._spare if snapshot.room >= used]
        room = max(256, 2 * used)
        snapshot = self._spare.pop() if self._spare else _Snapshot(self._on, self._owned, room, self._spacing)
        snapshot.take(self._pool.timestamps, used, earliest_ns)
        self._running.append(snapshot)

    def _read_oldest(self) -> tuple[Ints, ...]:
        """The marks of the oldest snapshot, their times, and a time before each was submitted."""
        snapshot = self._running.popleft()
        self._spare.append(snapshot)
        slots, marks = self._pool.slots.note_written(snapshot.rows[:, 1] != 0)
        bounds_ns = snapshot.earliest_ns, perf_counter_ns()
        if self._clock.axis.is_ambiguous(*bounds_ns):
            self._lost += len(marks)
            slots, marks = slots[:0], marks[:0]
        times_ns = self._clock.axis.to_ns(snapshot.rows[slots, 0], *bounds_ns)
        return marks, times_ns, np.full(len(marks), snapshot.earliest_ns)

    def calibrate(self) -> ClockPair:
        if self._clock.reads_directly or self._queue_is_idle:
            return self._clock.calibrate()
        return self._clock.latest
