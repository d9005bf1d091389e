import numpy as np
import pytest

from gpugauge.backends.cuda.activity import CALL
from gpugauge.backends.cuda.records import WORK
from gpugauge.backends.cuda.unrecorded import UnrecordedWork

FIRST, SECOND = 1 << 32, (1 << 32) + 1  # the nodes of graph 1


def gaps(*rows, finder=None):
    """Each row has, in µs, when its launch returned, its start and its end, and then its node."""
    work, calls = np.zeros(len(rows), WORK), np.zeros(len(rows), CALL)
    times, work["node"] = 1000 * np.array(rows)[:, :3], np.array(rows)[:, 3]
    work["correlation"] = calls["correlation"] = times[:, 0]
    calls["start"], calls["end"] = times[:, 0] - 1000, times[:, 0]
    (work["start"], work["end"]), work["graph"] = times[:, 1:].T, work["node"] >> np.uint64(32)
    found = (finder or UnrecordedWork()).rows(work, calls).to_pylist()
    return [(row["start_ns"] // 1000, row["end_ns"] // 1000, row["mark"] // 1000) for row in found]


def replay(before=0, between=0, after=0, nodes=(FIRST, SECOND)):
    """A graph of two kernels between two stamps, with pauses of so many µs."""
    starts = np.cumsum([55 + before, 21 + between, 25 + after])
    kernels = ((10, start, start + 20, node) for start, node in zip(starts, nodes, strict=False))
    return (2, 50, 52, 0), *kernels, (20, starts[2], starts[2] + 2, 0)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(2, 50, 52, 0), (10, 2550, 2571, SECOND), (20, 2576, 2578, 0)], [(52, 2550, 9)]),
        ([(2, 50, 52, 0), (10, 55, 76, FIRST), (20, 2576, 2578, 0)], [(76, 2576, 9)]),
        ([(2, 50, 52, 0), (10, 58, 76, FIRST), (20, 82, 84, 0)], []),
        ([(2, 50, 52, 0), (900, 905, 926, SECOND), (2000, 2004, 2006, 0)], []),
        ([(2, 50, 52, 0), (10, 2550, 2571, 0)], []),
        ([(2, 50, 3000, 0), (10, 55, 76, FIRST), (10, 2550, 2571, SECOND + 1)], []),
    ],
    ids=["last turn", "first turn", "all recorded", "a slow host", "no graph", "beside a longer kernel"],
)
def test_only_a_gap_beside_a_graph_with_work_launched_is_unrecorded_work(rows, expected):
    assert gaps(*rows) == expected


def counts(*replays):
    finder = UnrecordedWork()
    return [len(gaps(*rows, finder=finder)) for rows in replays]


def test_another_process_s_turns_on_the_gpu_are_not_the_graph_s():
    paused = replay(before=2000), replay(between=2000), replay(after=2000), replay(between=2000)
    assert counts(replay(), *paused) == [0] * 5


def test_a_gap_that_most_replays_have_counts():
    assert counts(*[replay(after=2000)] * 2, replay(), replay(after=2000)) == [1, 1, 0, 1]


def test_a_loop_that_seldom_runs_long_counts():
    nodes = FIRST, SECOND + 1
    assert counts(*[replay(nodes=nodes)] * 3, replay(between=2000, nodes=nodes)) == [0, 0, 0, 1]
