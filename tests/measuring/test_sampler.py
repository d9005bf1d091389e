from dataclasses import replace

import numpy as np

import gpugauge as gg
from tests.simulated import Simulated


class TwoStreams(Simulated):
    """Its second kernel comes 40 µs late, unless the call is held. It counts its cycles in held calls."""

    held = False

    def hold(self, most_ns):
        self.held = True

    def fork(self):
        with gg.scope("fork"):
            self.launch(26_000, "left")
            self.launch(26_000, "right", gap_ns=-26_000 if self.held else 14_000)

    def poll(self, wait):
        timings, held, self.held = super().poll(wait), self.held, False
        clocks = np.full(len(timings.work) // 2, 800.0) if held else None
        return replace(timings, needs_hold=True, clock_mhz=clocks)


def test_time_is_that_of_held_calls_and_span_that_of_the_hosts_pace():
    on = TwoStreams()
    m = gg.measure(on.fork, on=on, iterations=6)
    assert (m.time.value, m.span.value, m.time.count) == (26_000, 66_000, 6)
    assert (m.scopes["fork"].time.value, m.scopes["fork"].span.value) == (26_000, 66_000)


def test_counted_cycles_come_before_the_clock_that_the_driver_tells():
    on = TwoStreams()
    assert gg.measure(on.fork, on=on, iterations=6).conditions.clock_mhz == 800
