import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpugauge.backends.graphics.ticks import TickAxis
from gpugauge.model.source import ClockPair

SECOND = 10**9


def ticks(*values):
    return np.array([value % 2**64 for value in values], np.uint64)


def test_32_bits_are_followed_through_long_silences():
    origin = 2**32 - 5
    axis = TickAxis(32, 1.0, ClockPair(0, origin))
    for start in (1, 3 * SECOND, 60 * SECOND, 3600 * SECOND):
        raw = ticks((origin + start) % 2**32, (origin + start + 1000) % 2**32)
        assert axis.to_ns(raw, start - 1, start + 2000).tolist() == [start, start + 1000]


def test_an_interval_longer_than_half_a_wrap_keeps_its_sign():
    axis = TickAxis(32, 1.0, ClockPair(0, 0))
    assert axis.to_ns(ticks(0, 3 * SECOND), 0, 3 * SECOND).tolist() == [0, 3 * SECOND]


def test_bounds_that_allow_two_answers_are_ambiguous():
    axis = TickAxis(32, 1.0, ClockPair(0, 0))
    assert axis.is_ambiguous(0, 5 * SECOND)
    assert not axis.is_ambiguous(0, 3 * SECOND)


def test_each_tick_may_have_its_own_bound():
    device = [5, 60 * SECOND, 400 * SECOND, 400 * SECOND - 20, 450 * SECOND]
    # The last step is a long job that the host did not wait for.
    host = np.array([0, 60 * SECOND, 399 * SECOND, 399 * SECOND, 399 * SECOND])
    found = TickAxis(36, 1.0, ClockPair(0, 0)).to_ns(ticks(*(d % 2**36 for d in device)), host, 451 * SECOND)
    assert found.tolist() == device


@pytest.mark.parametrize("bits", [36, 48, 64])
def test_a_counter_of_unknown_width_is_followed_across_its_wrap(bits):
    axis, origin = TickAxis(None, 10.0), 2**bits - 1000
    for start in (0, 500, 2000, 10**10):
        raw = ticks((origin + start) % 2**bits, (origin + start + 700) % 2**bits)
        assert axis.to_ns(raw, 10 * start, 10 * start + 9000).tolist() == [10 * start, 10 * start + 7000]


def test_a_long_job_on_a_wide_counter_of_unknown_width_keeps_its_length():
    raw = ticks(30 * SECOND, 130 * SECOND)
    assert TickAxis(None, 1.0).to_ns(raw, 0, 101 * SECOND).tolist() == [0, 100 * SECOND]


def test_drift_of_many_wraps_is_followed():
    axis = TickAxis(32, 1.0, ClockPair(0, 0))
    for hour in range(1, 49):
        host_ns = hour * 3600 * SECOND
        device_ns = host_ns + host_ns // 10_000
        assert axis.to_ns(ticks(device_ns % 2**32), host_ns, host_ns + 1000).tolist() == [device_ns]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    bits=st.sampled_from([32, 36, 48, 64]),
    tick_ns=st.sampled_from([1.0, 10.0, 52.083332]),
    origin=st.integers(0, 2**64 - 1),
    start=st.integers(0, 2**40),
    offsets=st.lists(st.integers(0, 2**31), min_size=1, max_size=5),
)
def test_any_ticks_within_the_bounds_come_out_right(bits, tick_ns, origin, start, offsets):
    axis = TickAxis(bits, tick_ns, ClockPair(0, origin % 2**bits))
    raw = ticks(*((origin + start + offset) % 2**bits for offset in offsets))
    found = axis.to_ns(raw, int(start * tick_ns), int((start + 2**31) * tick_ns))
    assert found.tolist() == pytest.approx([(start + offset) * tick_ns for offset in offsets], rel=0, abs=1.1)
