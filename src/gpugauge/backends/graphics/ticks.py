"""Turns a device's raw timestamps into nanoseconds, across the wraps of a counter with few bits."""

import numpy as np
from numpy.typing import NDArray

from gpugauge.columns.arrays import Ints
from gpugauge.model.source import ClockPair

Ticks = NDArray[np.uint64]

# The fewest bits that Vulkan allows a timestamp, which is also what Intel's GPUs have.
_FEWEST_BITS = 36


class TickAxis:
    """Converts ticks into nanoseconds since `origin`, whose `device_ns` is a tick.

    A tick does not say how often its counter has wrapped, so the host's clock has to: of all the times that
    a tick may stand for, it takes the first that is not before the host's `earliest_ns`.

    `bits` is None where the API does not tell the counter's width. Without an `origin`, the first tick is it.
    """

    def __init__(self, bits: int | None, tick_ns: float, origin: ClockPair | None = None) -> None:
        self._bits, self._knows_bits = bits or _FEWEST_BITS, bits is not None
        self._tick_ns = tick_ns
        self._origin_tick = origin.device_ns if origin else None
        # A time on the host, and how many ticks had passed since the origin by then.
        self._anchor = (origin.host_ns if origin else 0, 0)

    @property
    def wrap_ns(self) -> float:
        return float(2**self._bits * self._tick_ns)

    def is_ambiguous(self, earliest_ns: int, latest_ns: int) -> bool:
        """Whether a tick between two host times could stand for either of two times."""
        # The quarter that is left over covers the anchor's error, and the drift since.
        return latest_ns - earliest_ns > self.wrap_ns * 3 / 4

    def to_ns(self, ticks: Ticks, earliest_ns: Ints | int, latest_ns: int) -> Ints:
        """Converts ticks that were taken between two host times. `earliest_ns` may be given for each tick."""
        if not len(ticks):
            return np.empty(0, np.int64)
        if self._origin_tick is None:
            self._origin_tick, self._anchor = int(ticks[0]), (int(np.min(earliest_ns)), 0)
        if not self._knows_bits:
            self._bits = max(self._bits, int(ticks.max()).bit_length())
        since_origin = ticks - np.uint64(self._origin_tick)
        elapsed = since_origin.view(np.int64)
        if self._bits < 64:
            elapsed = self._unwrapped(since_origin, np.asarray(earliest_ns), latest_ns)
        if self._tick_ns == 1:
            return elapsed
        # The period is only a 32-bit float. Rounding in two parts gives equal differences equal times.
        since_first: Ints = np.rint((elapsed - elapsed[0]) * self._tick_ns).astype(np.int64)
        return since_first + round(int(elapsed[0]) * self._tick_ns)

    def _unwrapped(self, since_origin: Ticks, earliest_ns: Ints, latest_ns: int) -> Ints:
        anchor_ns, anchor_ticks = self._anchor
        passed = np.rint((earliest_ns - anchor_ns) / self._tick_ns).astype(np.int64)
        lowest = np.atleast_1d(passed) + (anchor_ticks - 2 ** (self._bits - 3))
        beyond = (since_origin - lowest.view(np.uint64)) & np.uint64(2**self._bits - 1)
        elapsed: Ints = lowest + beyond.view(np.int64)
        if latest_ns - earliest_ns.min() < self.wrap_ns / 8:
            self._anchor = (latest_ns, int(elapsed[0]))
        return elapsed

    def pair_in_ns(self, pair: ClockPair) -> ClockPair:
        """Converts a reading of both clocks, whose `device_ns` is a tick."""
        times_ns = self.to_ns(np.array([pair.device_ns], np.uint64), pair.host_ns, pair.host_ns)
        return ClockPair(pair.host_ns, int(times_ns[0]), pair.error_ns)


def joined(pieces: list[tuple[Ints, ...]], columns: int = 2) -> list[Ints]:
    """Joins pieces of a few columns, such as marks and their times, into one array for each column."""
    return [np.concatenate(column) for column in zip([np.empty(0, np.int64)] * columns, *pieces, strict=True)]
