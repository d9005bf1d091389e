"""A queue's clock on one endless axis. Some have 32 bits, and start again every 4.3 s."""

from ctypes import c_uint64

import numpy as np

from gpugauge.backends.vulkan.commands import CommandBuffer
from gpugauge.backends.vulkan.device import LogicalDevice
from gpugauge.backends.vulkan.native import constants as c
from gpugauge.backends.vulkan.native import structs as s
from gpugauge.backends.vulkan.timestamps import Ticks, Timestamps, check_timestamps
from gpugauge.columns.arrays import Ints
from gpugauge.model.source import ClockPair
from gpugauge.timeline.clocks import read_pair


class TickAxis:
    """Turns ticks into nanoseconds since `origin`, whose `device_ns` is a tick.

    Ticks do not say how often they have wrapped, so the host's clock says it: of all the times that a tick
    may stand for, only one lies between the host's two bounds.
    """

    def __init__(self, bits: int, tick_ns: float, origin: ClockPair) -> None:
        self._unused_bits = np.uint64(64 - bits)
        self._tick_ns = tick_ns
        self._origin_tick = origin.device_ns
        self._anchor = (origin.host_ns, 0)  # a host time, and the ticks since the origin by then
        self.wrap_ns = 2**bits * tick_ns

    def to_ns(self, ticks: Ticks, earliest_ns: int, latest_ns: int) -> Ints | None:
        """Ticks that were taken between two host times, or None if those are too far apart to tell."""
        # The quarter that is left over covers the anchor's error, and the drift since.
        if latest_ns - earliest_ns > self.wrap_ns * 3 / 4:
            return None
        middle_ns = (earliest_ns + latest_ns) // 2
        expected = self._anchor[1] + round((middle_ns - self._anchor[0]) / self._tick_ns)
        ahead = ticks - np.uint64((self._origin_tick + expected) % 2**64)
        # Shifting up and back drops the bits that are not valid, and extends the sign.
        ahead_signed = (ahead << self._unused_bits).view(np.int64) >> int(self._unused_bits)
        first = expected + int(ahead_signed[0])
        if latest_ns - earliest_ns < self.wrap_ns / 8:
            self._anchor = (middle_ns, first)
        # Rounded apart, so that equal differences of ticks give equal times.
        since_first: Ints = np.rint((ahead_signed - ahead_signed[0]) * self._tick_ns).astype(np.int64)
        return since_first + round(first * self._tick_ns)


class Clock:
    """Reads the queue's clock beside the host's."""

    def __init__(self, on: LogicalDevice) -> None:
        check_timestamps(on)
        self._on = on
        self.reads_directly = on.can_read_clock()  # otherwise a reading has to wait for the queue
        origin = self._read_ticks()
        self.axis = TickAxis(on.queue_family.timestamp_bits, on.physical.tick_ns, origin)
        self.latest = ClockPair(origin.host_ns, 0, origin.error_ns)

    def calibrate(self) -> ClockPair:
        pair = self._read_ticks()
        times_ns = self.axis.to_ns(np.array([pair.device_ns], np.uint64), pair.host_ns, pair.host_ns)
        assert times_ns is not None
        self.latest = ClockPair(pair.host_ns, int(times_ns[0]), pair.error_ns)
        return self.latest

    def _read_ticks(self) -> ClockPair:
        if self.reads_directly:
            return read_pair(self._calibrated_tick)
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

    def _calibrated_tick(self) -> int:
        tick, deviation = c_uint64(), c_uint64()
        domain = s.CalibratedTimestampInfoEXT(timeDomain=c.TIME_DOMAIN_DEVICE_EXT)
        self._on.vk.vkGetCalibratedTimestampsEXT(self._on.handle, 1, domain, tick, deviation)
        return tick.value


def joined(arrived: list[tuple[Ints, Ints]]) -> tuple[Ints, Ints]:
    """Pieces of marks and their times, as one of each."""
    nothing = np.empty(0, np.int64)
    marks, times_ns = zip((nothing, nothing), *arrived, strict=True)
    return np.concatenate(marks), np.concatenate(times_ns)
