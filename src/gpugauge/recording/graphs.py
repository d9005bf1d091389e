"""What a graph's records do not tell: the line that captured each node, and some work's replay."""

import numpy as np
from numpy.typing import NDArray

from gpugauge.backends.cuda.records import RecordArray, chosen, concatenated
from gpugauge.probe.protocol import ROW, Row

_NOT_YET = 2**62


class GraphNodes:
    """The stack that captured each node of a process's graphs. It outlasts a pause in the recording."""

    def __init__(self) -> None:
        self._stacks: dict[int, int] = {}

    def add(self, rows: RecordArray) -> None:
        made = chosen(rows, (rows["kind"] == Row.NODE) | (rows["kind"] == Row.CLONE))
        # Instantiating a graph copies its nodes, and CUPTI tells of each copy as a new node first.
        for kind, node, stack, original in made[["kind", "id", "stack", "first"]].tolist():
            self._stacks[node] = stack if kind == Row.NODE else self._stacks.get(original, 0)

    def stacks_of(self, work: RecordArray) -> NDArray[np.uint64]:
        """The key of a stack for each piece of work, or 0."""
        nodes, code = np.unique(work["node"], return_inverse=True)
        return np.array([self._stacks.get(node, 0) for node in nodes.tolist()], np.uint64)[code]


class Replays:
    """The recent launches of graphs."""

    def __init__(self) -> None:
        self._launches = np.zeros(1, ROW)  # in the order of time, after one that stands for none

    def add(self, calls: RecordArray) -> None:
        """Take the ENTER and EXIT rows of graph launches."""
        entered, left = chosen(calls, calls["kind"] == Row.ENTER), chosen(calls, calls["kind"] == Row.EXIT)
        entered["end_ns"] = _NOT_YET
        launches = concatenated([self._launches, entered], ROW)
        launches = concatenated([chosen(launches, ~np.isin(launches["id"], left["id"])), left], ROW)
        self._launches = chosen(launches, np.argsort(launches["start_ns"], kind="stable"))

    def settle(self, horizon_ns: int) -> int:
        """The horizon, or the start of a launch that was still making records then. Forgets earlier ones."""
        launches = self._launches
        horizon_ns = int(launches["start_ns"][launches["end_ns"] >= horizon_ns].min(initial=horizon_ns))
        self._launches = launches[max(int(np.searchsorted(launches["start_ns"], horizon_ns)) - 1, 0) :]
        return horizon_ns

    def fill_in(self, work: RecordArray) -> None:
        """The work inside a conditional node comes without a correlation id, so give it one.

        It belongs to the replay of the graph's work before it, or else to the last replay before it ran.
        """
        lacking = (work["graph"] != 0) & (work["correlation"] == 0)
        if not lacking.any():
            return
        order = np.lexsort((work["start"], work["graph"]))
        before = order[np.maximum.accumulate(np.where(lacking[order], 0, np.arange(len(work))))]
        follows = (work["graph"][before] == work["graph"][order]) & ~lacking[before]
        latest = np.searchsorted(self._launches["start_ns"], work["start"][order]) - 1
        found = np.where(follows, work["correlation"][before], self._launches["id"][latest.clip(0)])
        work["correlation"][order[lacking[order]]] = found[lacking[order]]
