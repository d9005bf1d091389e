"""Times a workload between timestamps, in command buffers that gpugauge submits."""

from collections import deque
from contextlib import ExitStack
from threading import get_ident
from time import perf_counter_ns

import numpy as np

from gpugauge.backends.graphics import WarmCache
from gpugauge.backends.graphics.ticks import TickAxis, Ticks, joined
from gpugauge.backends.protocols import Timings
from gpugauge.backends.vulkan.device import CommandBuffer, LogicalDevice
from gpugauge.backends.vulkan.functions import address_of, bare_argument
from gpugauge.backends.vulkan.queries import STAGE, Timestamps, check_timestamps
from gpugauge.columns.arrays import Ints
from gpugauge.model.errors import DeviceError
from gpugauge.model.source import ClockPair
from gpugauge.timeline.clocks import read_pair

_FIRST_POOL_MARKS = 64
_BACK_TO_BACK_DEPTH = 4


class Clock:
    """Reads a queue's clock beside the host's. Its `axis` converts the queue's ticks to nanoseconds."""

    def __init__(self, on: LogicalDevice) -> None:
        check_timestamps(on)
        self._on = on
        self.reads_directly = on.can_read_clock()  # otherwise a reading has to wait for the queue
        origin = self._read_ticks()
        self.axis = TickAxis(on.queue_family.timestamp_bits, on.physical.tick_ns, origin)
        self.latest = ClockPair(origin.host_ns, 0, origin.error_ns)

    def calibrate(self) -> ClockPair:
        self.latest = self.axis.pair_in_ns(self._read_ticks())
        return self.latest

    def _read_ticks(self) -> ClockPair:
        if self.reads_directly:
            return read_pair(self._on.read_tick)
        with Timestamps(self._on, 1) as pool, self._on.holding() as owned:
            commands = CommandBuffer(self._on, owned)

            def stamped_tick() -> int:
                commands.begin()
                pool.record_reset(commands.handle)
                pool.write(commands.handle, 0)
                commands.submit()
                commands.wait()
                return int(pool.ticks()[0])

            return read_pair(stamped_tick)


class _Submission:
    """A command buffer with timestamps of its own, used again once they have been read."""

    def __init__(self, on: LogicalDevice, owned: ExitStack) -> None:
        self._on, self._owned = on, owned
        self.commands = CommandBuffer(on, owned)
        self._pools: list[Timestamps] = []
        self.places: list[tuple[object, int]] = []
        self.first_mark = self.marks = self.submitted_ns = 0
        self.grow()
        self.write = self._pools[0].bare_write

    def grow(self) -> None:
        pool = Timestamps(self._on, max(_FIRST_POOL_MARKS, len(self.places)))
        self._owned.enter_context(pool.detach())
        pool.reset()
        self._pools.append(pool)
        self.places += pool.bare_places()

    def begin(self) -> None:
        self.commands.begin()
        # Here, because a scope may stand in a render pass, where no query can be reset.
        for pool, count in self._used():
            pool.record_reset(self.commands.handle, count)

    def ticks(self) -> Ticks:
        return np.concatenate([pool.ticks(count) for pool, count in self._used()])

    def _used(self) -> list[tuple[Timestamps, int]]:
        used, left = [], self.marks
        for pool in self._pools:
            if left > 0:
                used.append((pool, min(left, pool.count)))
            left -= pool.count
        return used


class VulkanTimer(WarmCache):
    """The timer of a measurement.

    Unless `back_to_back`, each submission has ended before the next is recorded, so that a workload and its
    setup may change descriptors and mapped memory.
    """

    def __init__(self, on: LogicalDevice, owned: ExitStack, *, back_to_back: bool) -> None:
        self._on = on
        self._axis = Clock(on).axis
        self._idle = [_Submission(on, owned) for _ in range(_BACK_TO_BACK_DEPTH if back_to_back else 1)]
        self._write = self._idle[0].write
        self._running: deque[_Submission] = deque()
        self._arrived: list[tuple[Ints, ...]] = []
        self._disjoint = False
        self._busy_until_ns = 0  # when the device was last seen at work on a submission that has now ended
        self._first_mark = self._marks = 0
        self._thread = get_ident()
        self._open: _Submission | None = None
        # Of the open submission, copied here because `mark` is the hot path.
        self._places: list[tuple[object, int]] = []
        self._argument: object = None
        self._handle: object = None

    def begin(self) -> tuple[object, ...]:
        if not self._idle:
            self._collect_oldest()
        self._open = opened = self._idle.pop()
        opened.begin()
        opened.commands.barrier()  # Vulkan lets submissions overlap
        self._places = opened.places
        self._argument, self._handle = opened.commands.argument, bare_argument(opened.commands.handle)
        return (self._argument,)

    def between_calls(self) -> None:
        """Records a barrier, without which calls that share a command buffer would overlap."""
        assert self._open is not None
        self._open.commands.barrier()

    def mark(self, commands: object = None) -> int:
        if commands is None and get_ident() != self._thread:
            return -1  # another thread must not write into our command buffer
        if commands is None or commands is self._argument:
            handle = self._handle
        else:
            handle = bare_argument(address_of(commands))
        index = self._marks
        if not 0 < index < len(self._places) and not self._prepare(index):
            return -1
        self._marks = index + 1
        pool, query = self._places[index]
        self._write(handle, STAGE, pool, query)
        return self._first_mark + index

    def _prepare(self, index: int) -> bool:
        if self._open is None:
            return False
        if index == 0:
            self._open.commands.barrier()  # the workload must not start while its setup runs
        else:
            self._open.grow()
        return True

    def submit(self) -> None:
        assert self._open is not None
        sent, self._open, self._places = self._open, None, []
        sent.first_mark, sent.marks, sent.submitted_ns = self._first_mark, self._marks, perf_counter_ns()
        self._first_mark, self._marks = self._first_mark + self._marks, 0
        sent.commands.submit()
        self._running.append(sent)

    def poll(self, wait: bool) -> Timings:
        while self._running and (wait or self._running[0].commands.done()):
            self._collect_oldest()
        marks, times_ns = joined(self._arrived)
        timings = Timings(marks, times_ns, disjoint=self._disjoint)
        self._arrived, self._disjoint = [], False
        return timings

    def _collect_oldest(self) -> None:
        oldest = self._running[0]
        earliest_ns = max(oldest.submitted_ns, self._busy_until_ns)
        waited = not oldest.commands.done()
        if waited:
            oldest.commands.wait()
            self._busy_until_ns = perf_counter_ns()
        self._idle.append(self._running.popleft())
        if not oldest.marks:
            return
        latest_ns = perf_counter_ns()
        if not self._axis.is_ambiguous(earliest_ns, latest_ns):
            times_ns = self._axis.to_ns(oldest.ticks(), earliest_ns, latest_ns)
            self._arrived.append((np.arange(oldest.first_mark, oldest.first_mark + oldest.marks), times_ns))
        elif waited:
            raise DeviceError(
                f"A submission took {(latest_ns - earliest_ns) / 1e9:.2g} s, too long to time on queue "
                f"family {self._on.family}, whose timestamps wrap every {self._axis.wrap_ns / 1e9:.2g} s. "
                "Measure a smaller piece, or use a family with more timestampValidBits."
            )
        else:  # the host was away for too long to know
            self._disjoint = True
