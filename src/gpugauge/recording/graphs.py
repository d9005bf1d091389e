"""What a graph's records do not tell: the line that captured each node, and some work's replay."""

import numpy as np
from numpy.typing import NDArray

from gpugauge.backends.cuda.records import RecordArray, chosen, concatenated
from gpugauge.backends.cuda.unrecorded import gaps_beside_graphs
from gpugauge.columns.arrays import Ints
from gpugauge.model.units import duration
from gpugauge.probe.channel import ROW
from gpugauge.probe.protocol import Row

_NOT_YET = 2**62
_GENERATION = 500_000
# The nodes of a graph follow one another within a few microseconds.
_LONG_GAP_NS = 100_000


class GraphNodes:
    """The stack that captured each node of a process's graphs. It outlasts a pause in the recording."""

    def __init__(self) -> None:
        # Some programs make new graphs without end. A node that is not used for two generations is dropped.
        self._stacks: dict[int, int] = {}
        self._older: dict[int, int] = {}

    def add(self, rows: RecordArray) -> None:
        made = chosen(rows, (rows["kind"] == Row.NODE) | (rows["kind"] == Row.CLONE))
        # Instantiating a graph copies its nodes, and CUPTI tells of each copy as a new node first.
        for kind, node, stack, original in made[["kind", "id", "stack", "first"]].tolist():
            self._stacks[node] = stack if kind == Row.NODE else self._stack_of(original) or 0
        if len(self._stacks) > _GENERATION:
            self._stacks, self._older = {}, self._stacks

    def stacks_of(self, work: RecordArray) -> NDArray[np.uint64]:
        """The key of a stack for each piece of work, or 0."""
        nodes, code = np.unique(work["node"], return_inverse=True)
        return np.array([self._stack_of(node) or 0 for node in nodes.tolist()], np.uint64)[code]

    def were_seen(self, work: RecordArray) -> bool:
        """Whether the graphs of all this work were instantiated while we listened."""
        first_of_graph = np.flatnonzero(np.diff(work["graph"], prepend=0))
        nodes = np.unique(work["node"][first_of_graph]).tolist()
        return all(self._stack_of(node) is not None for node in nodes if node)

    def _stack_of(self, node: int) -> int | None:
        if node not in self._stacks and node in self._older:
            self._stacks[node] = self._older[node]
        return self._stacks.get(node)


class UnexplainedGaps:
    """Finds the signs of a WHILE node in a graph that was instantiated before tracing began.

    CUPTI then reports its last turn alone, so the GPU seems idle for long inside most replays.
    """

    def __init__(self) -> None:
        self._idle_ns = self._busy_ns = self._gaps = self._replays = 0

    def add(self, work: RecordArray, launched_ns: Ints) -> None:
        """Take all work of a round, with the time at which each one's launch returned."""
        beside, start, end = gaps_beside_graphs(work, launched_ns, _LONG_GAP_NS)
        replayed = chosen(work, work["graph"] != 0)
        self._idle_ns += int((end - start).sum())
        self._busy_ns += int((replayed["end"] - replayed["start"]).sum())
        self._gaps += len(np.unique(work["correlation"][beside]))
        self._replays += len(np.unique(replayed["correlation"]))

    def warning(self) -> str | None:
        if not self._gaps or 2 * self._gaps < self._replays or 4 * self._idle_ns < self._busy_ns:
            return None
        return (
            f"{duration(self._idle_ns)} inside the replays of a graph have no record of any work. If it has "
            "a WHILE node, the GPU was busy then: CUPTI reports only the last turn in a graph that was "
            "instantiated before the recording began. Start gg.record earlier, or use gpugauge run."
        )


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

    def returned_ns(self, work: RecordArray) -> Ints:
        """When the replay of each piece of work had been launched. Where that is unknown, when it started."""
        launches = self._launches[np.argsort(self._launches["id"])]
        found = launches[np.searchsorted(launches["id"], work["correlation"]).clip(max=len(launches) - 1)]
        return np.where(found["id"] == work["correlation"], found["end_ns"], work["start"])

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
