"""Puts a device's times on the host's clock. It imports no numpy, since the graphics layers use it."""

from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import TYPE_CHECKING

from gpugauge.model.source import ClockPair

if TYPE_CHECKING:
    from gpugauge.columns.arrays import Ints

_PAIRS_FOR_RATE = 32
_MOST_PAIRS_KEPT = 256
# Crystals differ by parts in 10,000. Clocks that part by more than this did not drift: one of them jumped.
_MOST_DRIFT = 0.01
_MOST_OVERRUN_NS = 100_000_000


def read_pair(read_device: Callable[[], int], tries: int = 5) -> ClockPair:
    """Reads a device's clock between two readings of `time.perf_counter_ns`, and keeps the tightest try."""
    readings = [(perf_counter_ns(), read_device(), perf_counter_ns()) for _ in range(tries)]
    before, device, after = min(readings, key=lambda r: r[2] - r[0])
    return ClockPair((before + after) // 2, device, (after - before + 1) // 2)


def host_rate(pairs: Sequence[ClockPair]) -> float:
    """Host nanoseconds for each unit of the device's clock; exactly 1 unless the pairs prove otherwise."""
    first, last = pairs[0], pairs[-1]
    host, device = last.host_ns - first.host_ns, last.device_ns - first.device_ns
    return 1.0 if device <= 0 or abs(host - device) <= first.error_ns + last.error_ns else host / device


def to_host(device_ns: "Ints", pairs: Sequence[ClockPair]) -> "Ints":
    """Device times on the host's clock, by the line through the newest pair."""
    anchor = pairs[-1]
    # Only differences pass through floats, which cannot hold absolute nanoseconds.
    scaled: Ints = ((device_ns - anchor.device_ns) * host_rate(pairs)).round().astype("int64")
    return scaled + anchor.host_ns


class DeviceClock:
    """Follows a device's clock through a long recording, from pairs of readings of it and the host's."""

    def __init__(self, first: ClockPair) -> None:
        self.pairs: tuple[ClockPair, ...] = (first,)  # replaced whole, so that any thread may read it
        self._recent = deque([first], _PAIRS_FOR_RATE)
        self._shift_ns = 0

    def calibrate(self, pair: ClockPair) -> None:
        """Adds a pair. The last one is ignored if it comes again, as when a busy device cannot be read."""
        last = self._recent[-1]
        if pair == last:
            return
        host_ns, device_ns = pair.host_ns - last.host_ns, pair.device_ns - last.device_ns
        if abs(host_ns - device_ns) > _MOST_DRIFT * host_ns + last.error_ns + pair.error_ns:
            self._recent.clear()
        self._recent.append(pair)
        self._shift_ns = 0
        self.pairs = (*self.pairs[:: 2 if len(self.pairs) >= _MOST_PAIRS_KEPT else 1], pair)

    def on_host(self, device_ns: "Ints", earliest_ns: "Ints | int", latest_ns: "Ints | int") -> "Ints | None":
        """Converts times that lie between two of the host's. Gives None if the clock jumped among them.

        Some devices cannot be calibrated while they are busy. The bounds then keep drift from adding up.
        """
        times_ns = to_host(device_ns, self._recent)
        least_ns, most_ns = int((earliest_ns - times_ns).max()), int((latest_ns - times_ns).min())
        if least_ns - most_ns > _MOST_OVERRUN_NS:
            return None
        self._shift_ns = min(max(self._shift_ns, least_ns), most_ns)
        return times_ns + self._shift_ns
