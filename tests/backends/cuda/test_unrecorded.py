import numpy as np
import pytest

from gpugauge.backends.cuda.activity import CALL
from gpugauge.backends.cuda.records import WORK
from gpugauge.backends.cuda.unrecorded import unrecorded_work


def gaps(*rows):
    """Each row has, in µs, when its launch returned, its start and its end, and then its graph."""
    work, calls = np.zeros(len(rows), WORK), np.zeros(len(rows), CALL)
    times = 1000 * np.array(rows)
    work["correlation"] = calls["correlation"] = np.arange(len(rows)) + 1
    calls["start"], calls["end"] = times[:, 0] - 1000, times[:, 0]
    work["start"], work["end"], work["graph"] = times[:, 1:].T
    found = unrecorded_work(work, calls).to_pylist()
    return [(row["start_ns"] // 1000, row["end_ns"] // 1000, row["mark"] // 1000) for row in found]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(2, 50, 52, 0), (10, 2550, 2571, 1), (20, 2576, 2578, 0)], [(52, 2550, 9)]),
        ([(2, 50, 52, 0), (10, 55, 76, 1), (20, 2576, 2578, 0)], [(76, 2576, 9)]),
        ([(2, 50, 52, 0), (10, 58, 76, 1), (20, 82, 84, 0)], []),
        ([(2, 50, 52, 0), (900, 905, 926, 1), (2000, 2004, 2006, 0)], []),
        ([(2, 50, 52, 0), (10, 2550, 2571, 0)], []),
        ([(2, 50, 3000, 0), (10, 55, 76, 1), (10, 2550, 2571, 1)], []),
    ],
    ids=["last turn", "first turn", "all recorded", "a slow host", "no graph", "beside a longer kernel"],
)
def test_only_a_gap_beside_a_graph_with_work_launched_is_unrecorded_work(rows, expected):
    assert gaps(*rows) == expected
