"""Finds the time that a CUDA graph ran without records.

CUPTI records only one turn of a WHILE node, if the graph was instantiated before tracing began. The other
turns show as a gap beside the graph's records, although the work after the gap had been launched.
"""

import numpy as np
import pyarrow as pa

from gpugauge.backends.cuda.records import RecordArray
from gpugauge.backends.cuda.work import launches
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, same_label

NAME = "unrecorded work in a graph"
# Starting a graph, or going from one stream to another, leaves shorter gaps.
_LEAST_GAP_NS = 20_000


def gaps_beside_graphs(work: RecordArray, launched_ns: Ints, least_ns: int) -> tuple[Ints, Ints, Ints]:
    """For each such gap: the row of the graph's work beside it, its start and its end.

    `launched_ns` is when the launch of each piece of work returned.
    """
    order = np.argsort(work["start"], kind="stable")
    start, end, of_graph = work["start"][order], work["end"][order], work["graph"][order] != 0
    reach = np.maximum.accumulate(end)
    # For each row after the first, the row before it that ended last.
    before = np.maximum.accumulate(np.where(end == reach, np.arange(len(work)), 0))[:-1]
    gap_start = np.maximum(reach[:-1], launched_ns[order][1:])
    graph = np.where(of_graph[before], before, np.arange(1, len(work)))
    found = (start[1:] - gap_start >= least_ns) & of_graph[graph]
    return order[graph[found]], gap_start[found], start[1:][found]


def unrecorded_work(work: RecordArray, calls: RecordArray) -> pa.Table:
    """A row of `Timings.work` for each such gap.

    `work` is that of held calls, with the stamps before and after each, so that no gap is open at one end.
    """
    submit, thread = launches(work, calls)
    returns = calls.copy()
    returns["start"] = calls["end"]
    graph, start, end = gaps_beside_graphs(work, launches(work, returns)[0], _LEAST_GAP_NS)
    known = submit[graph] >= 0
    count, graph = int(known.sum()), graph[known]
    return pa.table(
        {
            "name": same_label(NAME, count),
            "kind": same_label("graph", count),
            "start_ns": column(start[known]),
            "end_ns": column(end[known]),
            "thread": column(thread[graph]),
            "mark": column(submit[graph]),
        }
    )
