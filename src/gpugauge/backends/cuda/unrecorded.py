"""Finds the time that a CUDA graph ran without records.

CUPTI records only one turn of a WHILE node, if the graph was instantiated before tracing began. The other
turns show as a gap beside the graph's records, although the work after the gap had been launched.
"""

from collections import Counter

import numpy as np
import pyarrow as pa

from gpugauge.backends.cuda.records import RecordArray, chosen
from gpugauge.backends.cuda.work import UNRECORDED_NAME, launches
from gpugauge.columns.arrays import Bools, Ints
from gpugauge.columns.arrow import column, same_label

# A node's id is its graph's id in the high half, and its index in the graph in the low half.
HALF = np.uint64(32)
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


def is_conditional(work: RecordArray) -> Bools:
    """Which work is inside a conditional node. CUPTI gives that a node, but no graph."""
    inside: Bools = (work["graph"] == 0) & (work["node"] != 0)
    return inside


def follows_unrecorded(some: RecordArray, work: RecordArray) -> Bools:
    """For some of the work, whether a node with a lower index in its graph has no record among it all."""
    recorded, graph = np.unique(work["node"]), some["node"] >> HALF << HALF
    lower = np.searchsorted(recorded, some["node"]) - np.searchsorted(recorded, graph)
    found: Bools = lower < (some["node"] - graph).astype(np.int64)
    return found


class UnrecordedWork:
    """Finds such gaps in the held calls of one measurement.

    The GPU also leaves a gap when it turns to another process. So a gap counts only if a node is missing
    before it, or if most replays have it at the same place, since a missing last node leaves no other sign.
    """

    def __init__(self) -> None:
        self._replays: Counter[int] = Counter()  # by graph
        self._gaps: Counter[tuple[int, int]] = Counter()  # by graph and the node after the gap, if any

    def rows(self, work: RecordArray, calls: RecordArray) -> pa.Table:
        """A row of `Timings.work` for each gap.

        `work` has the stamps before and after each call, so that no gap is open at one end.
        """
        submit, thread = launches(work, calls)
        returns = calls.copy()
        returns["start"] = calls["end"]
        before, after, start = idle_gaps(work, launches(work, returns)[0], _LEAST_GAP_NS)
        graph, following = np.where(work["graph"][before], before, after), chosen(work, after)
        counts = self._recur(work, work["graph"][graph], following["node"])
        counts |= is_conditional(following) | follows_unrecorded(following, work)
        counts &= (submit[graph] >= 0) & (work["node"][graph] | work["graph"][graph] != 0)
        graph = graph[counts]
        return pa.table(
            {
                "name": same_label(UNRECORDED_NAME, len(graph)),
                "kind": same_label("graph", len(graph)),
                "start_ns": column(start[counts]),
                "end_ns": column(following["start"][counts]),
                "thread": column(thread[graph]),
                "mark": column(submit[graph]),
            }
        )

    def _recur(self, work: RecordArray, graphs: Ints, nodes: Ints) -> Bools:
        """For each gap, whether most replays of its graph so far have had one before the same node."""
        first_rows = np.unique(work["correlation"], return_index=True)[1]
        self._replays.update(work["graph"][first_rows].tolist())
        places = list(zip(graphs.tolist(), nodes.tolist(), strict=True))
        self._gaps.update(places)
        return np.array([2 * self._gaps[place] > self._replays[place[0]] for place in places], np.bool_)
