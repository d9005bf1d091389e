"""Finds the time that a CUDA graph ran without records.

CUPTI records only one turn of a WHILE node, if the graph was instantiated before tracing began. The other
turns show as a gap beside the graph's records, although the work after the gap had been launched.
"""

import numpy as np
import pyarrow as pa

from gpugauge.backends.cuda.records import RecordArray, chosen
from gpugauge.backends.cuda.work import launches
from gpugauge.columns.arrow import column, same_label

NAME = "unrecorded work in a graph"
# Starting a graph, or going from one stream to another, leaves shorter gaps.
_LEAST_GAP_NS = 20_000


def unrecorded_work(work: RecordArray, calls: RecordArray) -> pa.Table:
    """A row of `Timings.work` for each such gap.

    `work` is that of held calls, with the stamps before and after each, so that no gap is open at one end.
    """
    work = chosen(work, np.argsort(work["start"], kind="stable"))
    start, end = work["start"].astype(np.int64), work["end"].astype(np.int64)
    submit, thread = launches(work, calls)
    returns = calls.copy()
    returns["start"] = calls["end"]
    launched = launches(work, returns)[0]
    reach = np.maximum.accumulate(end)
    # For each row after the first, the row before it that ended last.
    before = np.maximum.accumulate(np.where(end == reach, np.arange(len(work)), 0))[:-1]
    after = np.arange(1, len(work))
    gap_start = np.maximum(reach[:-1], launched[1:])
    graph = np.where(work["graph"][before] != 0, before, after)
    found = (start[1:] - gap_start >= _LEAST_GAP_NS) & (work["graph"][graph] != 0) & (submit[graph] >= 0)
    count, graph = int(found.sum()), graph[found]
    return pa.table(
        {
            "name": same_label(NAME, count),
            "kind": same_label("graph", count),
            "start_ns": column(gap_start[found]),
            "end_ns": column(start[1:][found]),
            "thread": column(thread[graph]),
            "mark": column(submit[graph]),
        }
    )
