"""Keeps a device's clock on the host's axis through a long recording."""

from collections import deque

from gpugauge.columns.arrays import Ints
from gpugauge.model.source import ClockPair
from gpugauge.timeline.clocks import to_host

_PAIRS_FOR_RATE = 32
_MOST_PAIRS_KEPT = 256
# Crystals differ by parts in 10,000. Clocks that part by more than this did not drift: one of them jumped.
_MOST_DRIFT = 0.01
_MOST_OVERRUN_NS = 100_000_000


class DeviceClock:
    def __init__(self, first: ClockPair) -> None:
        self.pairs: tuple[ClockPair, ...] = (first,)  # replaced whole, so that any thread may read it
        self._recent = deque([first], _PAIRS_FOR_RATE)
        self._shift_ns = 0

    def calibrate(self, pair: ClockPair) -> None:
        """A marker gives its last pair again when it cannot take a new one."""
        last = self._recent[-1]
        if pair == last:
            return
        host_ns, device_ns = pair.host_ns - last.host_ns, pair.device_ns - last.device_ns
        if abs(host_ns - device_ns) > _MOST_DRIFT * host_ns + last.error_ns + pair.error_ns:
            self._recent.clear()
        self._recent.append(pair)
        self._shift_ns = 0
        self.pairs = (*self.pairs[:: 2 if len(self.pairs) >= _MOST_PAIRS_KEPT else 1], pair)

    def on_host(self, device_ns: Ints, earliest_ns: Ints | int, latest_ns: int) -> Ints | None:
        """Times that are known to lie between two of the host's, or None if the clock jumped among them.

        Some devices cannot be calibrated while they are busy. The bounds then keep drift from adding up.
        """
        times_ns = to_host(device_ns, self._recent)
        least_ns, most_ns = int((earliest_ns - times_ns).max()), latest_ns - int(times_ns.max())
        if least_ns - most_ns > _MOST_OVERRUN_NS:
            return None
        self._shift_ns = min(max(self._shift_ns, least_ns), most_ns)
        return times_ns + self._shift_ns
