import numpy as np
import pytest

from gpugauge.model.source import ClockPair
from gpugauge.timeline.clocks import DeviceClock, to_host

EPOCH = 1_800_000_000_000_000_001


def test_a_clock_in_nanoseconds_is_only_shifted():
    pairs = [ClockPair(100, EPOCH, 50), ClockPair(10_130, EPOCH + 10_000, 50)]
    assert to_host(np.array([EPOCH + 1, EPOCH + 9_001]), pairs).tolist() == [131, 9_131]


def test_a_clock_in_other_units_is_scaled():
    pairs = [ClockPair(0, 500, 50), ClockPair(1_000_000, 2_000_500, 50)]
    assert to_host(np.array([500, 2_500]), pairs).tolist() == [0, 1_000]


MS, S = 10**6, 10**9


def on_host(clock, device_ns, earliest_ns=0, latest_ns=2**60):
    return clock.on_host(np.array(device_ns), earliest_ns, latest_ns)


@pytest.mark.parametrize("drift", [1e-4, -1e-4])
def test_a_device_that_is_never_idle_stays_within_its_frames(drift):
    clock = DeviceClock(ClockPair(0, 77 * S))
    for host_ns in range(S, 3600 * S, S):
        device_ns = 77 * S + round(host_ns * (1 + drift))
        start_ns, end_ns = on_host(clock, [device_ns, device_ns + MS], host_ns - 5 * MS, host_ns + 6 * MS)
        assert abs(start_ns - host_ns) <= 5 * MS
        assert end_ns - start_ns == MS


def test_a_jump_is_not_taken_for_drift():
    clock = DeviceClock(ClockPair(0, 3000 * S))
    assert on_host(clock, [3001 * S, S], S, 2 * S) is None
    clock.calibrate(ClockPair(5 * S, 4 * S))
    assert on_host(clock, [6 * S, 7 * S]).tolist() == [7 * S, 8 * S]


def test_a_long_recording_keeps_few_pairs_with_the_first_and_last():
    clock = DeviceClock(ClockPair(0, 0))
    for second in range(1, 5001):
        clock.calibrate(ClockPair(second * S, second * S))
        clock.calibrate(ClockPair(second * S, second * S))
    assert len(set(clock.pairs)) == len(clock.pairs) <= 256
    assert (clock.pairs[0].host_ns, clock.pairs[-1].host_ns) == (0, 5000 * S)
