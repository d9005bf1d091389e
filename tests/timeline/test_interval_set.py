import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpugauge.timeline.intervals import IntervalSet, merge, running_starts
from tests.timeline.test_intervals import columns, ranges, seeded, ticks


@seeded
@given(ranges)
def test_a_union_is_sorted_apart_and_covers_the_same_ticks(rows):
    start, end = merge(*columns(rows)[1:])
    assert (start[1:] > end[:-1]).all()
    assert ticks([(0, at, until - at) for at, until in zip(start, end, strict=True)]) == ticks(rows)


@seeded
@given(ranges, st.integers(-30, 70), st.integers(0, 100))
def test_a_window_holds_just_the_covered_ticks(rows, first, length):
    cover = IntervalSet(*columns(rows)[1:])
    assert cover.length == len(ticks(rows))
    assert cover.between(first, first + length) == len(ticks(rows) & set(range(first, first + length)))


@seeded
@given(ranges, ranges)
def test_a_difference_holds_just_the_ticks_that_the_other_lacks(rows, others):
    left = IntervalSet(*columns(rows)[1:]).without(IntervalSet(*columns(others)[1:]))
    spans = zip(left.start, left.end - left.start, strict=True)
    assert ticks([(0, *span) for span in spans]) == ticks(rows) - ticks(others)


@seeded
@given(ranges)
def test_jobs_of_a_queue_never_overlap_and_run_only_once_handed_over(rows):
    queue, queued, end = columns(rows)
    start = running_starts(queue, queued, end)
    assert (queued <= start).all() and (start <= end).all()
    for mine in (queue == one for one in np.unique(queue)):
        assert (end - start)[mine].sum() == IntervalSet(start[mine], end[mine]).length
