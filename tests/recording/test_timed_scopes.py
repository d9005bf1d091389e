from unittest import mock

import numpy as np

from gpugauge.recording import timed_scopes
from gpugauge.recording.timed_scopes import TIME, TimedScopes


def closed(name, first, last):
    return [tuple(name.split("/")), 1, 0, first, 0, last]


def runs(ranges, *arrivals, open_marks=()):
    arrived = np.array([(mark, time, 0) for mark, time in arrivals], np.int64).reshape(-1, 3).T
    scopes, first, last = ranges.runs([arrived], open_marks)
    return list(zip(ranges.work_columns(scopes)["scope"].to_pylist(), first[TIME], last[TIME], strict=True))


def test_each_run_is_paired_even_across_collections():
    ranges = TimedScopes()
    ranges.add(closed("a/b", 1, 2) + closed("a", 0, 3) + closed("host", -1, -1))
    assert runs(ranges, (0, 10), (1, 11), (2, 12), (3, 13), (0, 20), (1, 21)) == [
        ("a", 10, 13),
        ("a/b", 11, 12),
    ]
    assert runs(ranges, (2, 22), (3, 23)) == [("a", 20, 23), ("a/b", 21, 22)]
    assert runs(ranges) == []


@mock.patch.object(timed_scopes, "_MOST_STRAY_MARKS", 2)
def test_the_mark_of_an_open_scope_waits_however_long():
    ranges = TimedScopes()
    assert runs(ranges, *((mark, mark) for mark in range(100)), open_marks=[0]) == []
    ranges.add(closed("outer", 0, 100))
    assert runs(ranges) == []
    assert runs(ranges, (100, 500)) == [("outer", 0, 500)]


@mock.patch.object(timed_scopes, "_MOST_THAT_RAN_ONCE", 2)
def test_reused_scopes_outlast_others_and_forgotten_ones_count_as_lost():
    ranges = TimedScopes()
    ranges.add(closed("reused", 0, 1))
    assert len(runs(ranges, (0, 0), (1, 1), (0, 2), (1, 3))) == 2
    for mark in range(2, 100, 2):
        ranges.add(closed(f"once {mark}", mark, mark + 1))
        assert runs(ranges, (mark, 5), (mark + 1, 6)) == [(f"once {mark}", 5, 6)]
    assert runs(ranges, (0, 7), (1, 8), (2, 9), (3, 10)) == [("reused", 7, 8)]
    assert (runs(ranges), ranges.lost) == ([], 2)
