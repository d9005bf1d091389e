from decimal import Decimal

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from gpugauge.importers.plumbing.text import scaled

# The second range is where a double stops holding microseconds to the nanosecond.
NANOSECONDS = st.integers(-(4 * 10**18), 4 * 10**18) | st.integers(2**41 * 1000, 2**44 * 1000)


@settings(derandomize=True, max_examples=200)
@given(st.lists(NANOSECONDS, min_size=1, max_size=8), st.sampled_from(["f", "e"]))
def test_microseconds_become_exact_nanoseconds(values, notation):
    text = [format(Decimal(value).scaleb(-3).normalize(), notation) for value in values]
    assert scaled(pa.array(text), 3).to_pylist() == values


def test_what_no_clock_gives_is_null():
    assert scaled(pa.array(["nan", "-inf", "1e30", None, "1"]), 3).to_pylist() == [None] * 4 + [1000]
