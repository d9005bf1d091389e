"""Finds the time that a CUDA graph ran without records.

CUPTI records only one turn of a WHILE node, if the graph was instantiated before tracing began. The other
turns show as a gap beside the graph's records, although the work after the gap had been launched.
"""

import numpy as np
import pyarrow as pa

from gpugauge.backends.cuda.records import RecordArray
from gpugauge.backends.cuda.work import UNRECORDED_NAME, launches
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, same_label

# Starting a graph, or going from one stream to another, leaves shorter gaps.
_LEAST_GAP_NS = 20_000


def idle_gaps(work: RecordArray, launched_ns: Ints, least_ns: int) -> tuple[Ints, Ints, Ints]:
    """The times in which nothing ran, although the next work had been launched by its `launched_ns`.

    For each: the row of the work before it, that of the work after it, and its start.
    """
    order = np.argsort(work["start"], kind="stable")
    end = work["end"][order]
    reach = np.maximum.accumulate(end)
    before = order[np.maximum.accumulate(np.where(end == reach, np.arange(len(work)), 0))[:-1]]
    start = np.maximum(reach[:-1], launched_ns[order[1:]])
    found = work["start"][order[1:]] - start >= least_ns
    return before[found], order[1:][found], start[found]


def unrecorded_work(work: RecordArray, calls: RecordArray) -> pa.Table:
    """A row of `Timings.work` for each such gap beside a graph's work.

    `work` is that of held calls, with the stamps before and after each, so that no gap is open at one end.
    """
    submit, thread = launches(work, calls)
    returns = calls.copy()
    returns["start"] = calls["end"]
    before, after, start = idle_gaps(work, launches(work, returns)[0], _LEAST_GAP_NS)
    graph, end = np.where(work["graph"][before], before, after), work["start"][after]
    known = (submit[graph] >= 0) & (work["node"][graph] | work["graph"][graph] != 0)
    count, graph = int(known.sum()), graph[known]
    return pa.table(
        {
            "name": same_label(UNRECORDED_NAME, count),
            "kind": same_label("graph", count),
            "start_ns": column(start[known]),
            "end_ns": column(end[known]),
            "thread": column(thread[graph]),
            "mark": column(submit[graph]),
        }
    )
