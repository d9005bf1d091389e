"""Reads a queue's clock beside the host's."""

from gpugauge.backends.graphics.ticks import TickAxis
from gpugauge.backends.vulkan.commands import CommandBuffer
from gpugauge.backends.vulkan.device import LogicalDevice
from gpugauge.backends.vulkan.timestamps import Timestamps, check_timestamps
from gpugauge.model.source import ClockPair
from gpugauge.timeline.clocks import read_pair


class Clock:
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
