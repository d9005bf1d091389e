import pytest

from gpugauge.model.units import duration


@pytest.mark.parametrize(
    ("ns", "text"),
    [(9_999_600, "10.00 ms"), (999_960, "1.000 ms"), (999_940, "999.9 µs"), (-99_996, "-100.0 µs")],
)
def test_a_time_that_rounds_up_keeps_four_digits(ns, text):
    assert duration(ns) == text
