import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gpugauge.timeline.intervals import IntervalSet, busy, busy_by_group, merge, running_starts
from gpugauge.timeline.nesting import assign_scopes

seeded = settings(derandomize=True, deadline=None)
ranges = st.lists(st.tuples(st.integers(0, 2), st.integers(-20, 40), st.integers(0, 25)), max_size=25)


def columns(rows):
    group, start, length = np.array(rows, np.int64).reshape(-1, 3).T
    return group, start, start + length


def ticks(rows):
    return {tick for _, start, length in rows for tick in range(start, start + length)}


@seeded
@given(ranges)
def test_busy_time_counts_each_covered_tick_once(rows):
    group, start, end = columns(rows)
    assert busy(start, end) == len(ticks(rows))
    assert busy_by_group(group, start, end, 4).tolist() == [
        len(ticks([row for row in rows if row[0] == g])) for g in range(4)
    ]


@seeded
@given(ranges, st.integers(-1, 3))
def test_work_goes_to_its_threads_scope_or_else_the_only_open_one(rows, thread):
    owner, start, end = columns(rows)
    moments = np.arange(-22, 70)
    found = assign_scopes(moments, np.full(len(moments), thread), start, end, owner)
    for at, index in zip(moments, found, strict=True):
        inside = [i for i in range(len(rows)) if start[i] <= at < end[i]]
        own = [i for i in inside if owner[i] == thread]
        candidates = own or (inside if len({owner[i] for i in inside}) == 1 else [])
        assert index == max(candidates, key=lambda i: (start[i], -end[i], i), default=-1)


def test_a_job_runs_once_its_predecessor_on_the_same_queue_has_ended():
    queue, queued, end = np.array([[0, 1, 0, 0], [5, 6, 0, 50], [30, 9, 20, 60]])
    assert running_starts(queue, queued, end).tolist() == [20, 6, 0, 50]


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
