import pytest

from gpugauge.analysis.distributed.collectives import matched_collectives
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.source import Source
from gpugauge.query.groups import plan_groups
from gpugauge.query.selection import select
from tests.analysis.captures import ALL_REDUCE, US, add_source, kernel, summary


def matched(root, most=1000):
    members = [member for group in plan_groups(CaptureReader(root)) for member in group]
    return matched_collectives(members, select(), most)


@pytest.mark.parametrize("numbered", [True, False])
def test_each_collective_says_who_waited_for_whom_as_the_summary_does(tmp_path, numbered):
    for rank in range(3):
        work = [
            kernel(
                50_000 * n + (1000 + 100 * n) * (rank == 1),
                50_000 * n + 9000,
                name=ALL_REDUCE,
                collective_sequence=n if numbered else None,
            )
            for n in range(10)
        ]
        add_source(tmp_path, Source(rank=rank), work=[*work, kernel(0, 5)])
    found, total = matched(tmp_path)
    assert (total, {one.last_rank for one in found}) == (10, {1})
    assert [(one.rank, one.waited_ns) for one in found[0].arrivals] == [
        (0, 1900 * US),
        (1, 0),
        (2, 1900 * US),
    ]
    assert sum(one.waited_ns for one in found) == summary(tmp_path).ranks[1].kept_waiting_ns
    assert matched(tmp_path, most=7) == (found[:2], 10)
