"""Putting one clock's readings on another's axis."""

from collections.abc import Callable, Sequence
from time import perf_counter_ns

import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.model.source import ClockPair


def read_pair(read_device: Callable[[], int], tries: int = 5) -> ClockPair:
    """The tightest of several readings of a clock between two of `time.perf_counter_ns`."""
    readings = [(perf_counter_ns(), read_device(), perf_counter_ns()) for _ in range(tries)]
    before, device, after = min(readings, key=lambda r: r[2] - r[0])
    return ClockPair((before + after) // 2, device, (after - before + 1) // 2)


def host_rate(pairs: Sequence[ClockPair]) -> float:
    """Host nanoseconds for each unit of the device's clock; exactly 1 unless the pairs prove otherwise."""
    first, last = pairs[0], pairs[-1]
    host, device = last.host_ns - first.host_ns, last.device_ns - first.device_ns
    return 1.0 if device <= 0 or abs(host - device) <= first.error_ns + last.error_ns else host / device


def to_host(device_ns: Ints, pairs: Sequence[ClockPair]) -> Ints:
    """Device times on the host's clock, by the line through the newest pair."""
    anchor = pairs[-1]
    # Only differences pass through floats, which cannot hold absolute nanoseconds.
    scaled: Ints = np.rint((device_ns - anchor.device_ns) * host_rate(pairs)).astype(np.int64)
    return scaled + anchor.host_ns
