import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gpugauge.timeline.intervals import busy, busy_by_group, running_starts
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
