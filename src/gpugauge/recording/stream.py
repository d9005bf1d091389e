"""Turns what the probe hears in one process, during one stretch of recording, into a source's rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from gpugauge.attribution.attributor import Attributor
from gpugauge.attribution.launches import with_kinds
from gpugauge.attribution.ranges import STILL_OPEN, from_nvtx, only
from gpugauge.backends.cuda.names import demangled
from gpugauge.backends.cuda.records import MIGRATION, WORK, Decoded, Rows, chosen, concatenated
from gpugauge.backends.cuda.work import record_columns
from gpugauge.columns.arrow import column, integers, labels_by, same_label, with_columns
from gpugauge.model.names import name_pattern, short_name
from gpugauge.model.stacks import stack_column
from gpugauge.model.tables import Batch
from gpugauge.probe.keys import Keys
from gpugauge.probe.protocol import Header, Row
from gpugauge.probe.ranges import RangePairing
from gpugauge.recording.calls import Calls
from gpugauge.recording.samples import Samples
from gpugauge.recording.settings import Options
from gpugauge.recording.stacks import Stacks

# Where calls come as CUPTI's records, one is made when the call returns, so it can come after its work.
_CALL_LAG_NS = 500_000_000


class GraphNodes:
    """The stack that captured each node of the process's graphs. It outlasts a pause in the recording."""

    def __init__(self) -> None:
        self._stacks: dict[int, int] = {}

    def add(self, rows: Rows) -> None:
        made = chosen(rows, (rows["kind"] == Row.NODE) | (rows["kind"] == Row.CLONE))
        # Instantiating a graph copies its nodes, and CUPTI tells of each copy as a new node first.
        for kind, node, stack, original in made[["kind", "id", "stack", "first"]].tolist():
            self._stacks[node] = stack if kind == Row.NODE else self._stacks.get(original, 0)

    def stacks_of(self, work: Rows) -> np.ndarray[tuple[int], np.dtype[np.uint64]]:
        nodes, code = np.unique(work["node"], return_inverse=True)
        return np.array([self._stacks.get(node, 0) for node in nodes.tolist()], np.uint64)[code]


class Stream:
    """All times are on the clock of `time.perf_counter_ns`."""

    def __init__(self, keys: Keys, nodes: GraphNodes, options: Options, start_ns: int) -> None:
        self.start_ns = self.covered_ns = start_ns  # the rows so far are complete until `covered_ns`
        self.stop_ns: int | None = None  # when the recording was switched off
        self.last_work_ns = 0
        self.devices: set[int] = set()
        self.stacks = Stacks(keys, [])
        self._keys, self._nodes, self._options = keys, nodes, options
        self._attributor = Attributor(start_ns, name_pattern(options.frame_on) if options.frame_on else None)
        self._calls = Calls(keys, options.api)
        self._samples = Samples(self.stacks)
        self._ranges = RangePairing()
        self._held = np.empty(0, WORK)
        self._graph_launches = np.zeros((1, 2), np.int64)  # the times and correlation ids of recent ones
        self._untimed = 0
        self._traced_since_ns = 0

    def lost(self, dropped: int) -> int:
        """How many pieces of work are missing at least, given the number of records that CUPTI dropped."""
        return max(self._calls.unrecorded, self._untimed + dropped)

    def unrecorded_launches(self) -> str | None:
        """A sentence on the launches whose work is missing, with the last of them by name and line."""
        last, count = self._calls.last_unrecorded, self._calls.unrecorded
        if not count:
            return None
        named = []
        for row, node in zip(last, self._samples.nodes(last).tolist(), strict=True):
            kernel = self._keys.texts.get(int(row["first"]))
            name = short_name(demangled(kernel.decode(errors="replace"))) if kernel else None
            where = self.stacks.tree.user_location(node)
            named.append((name or self._calls.name(int(row["text"]))) + (f" at {where}" if where else ""))
        launches = (
            "1 launch has no record of its work"
            if count == 1
            else f"{count:,} launches have no record of their work"
        )
        return f"{launches}. The last: {', '.join(dict.fromkeys(named))}."

    def rows(self, heard: Decoded, settled_ns: int, header: Header, end_ns: int | None) -> Iterator[Batch]:
        """The rows that `heard` completes. With `end_ns` it is the last round, and whatever is open ends."""
        rows = chosen(heard.rows, heard.rows["start_ns"] >= self.start_ns)
        final, kind = end_ns is not None, rows["kind"]
        self._traced_since_ns = self._traced_since_ns or (header.applied_ns if self.stop_ns is None else 0)
        self._untimed += len(heard.untimed)

        samples = self._samples.add(chosen(rows, kind == Row.SAMPLE), end_ns)
        launches, ended = self._calls.add(rows)
        self._add_launches(launches)
        self._add_ranges(rows, end_ns)
        self._attributor.end_frames(rows["start_ns"][kind == Row.FRAME])
        work = self._ready(
            heard.work, settled_ns, holds=not (header.subscribed or final or self._options.light)
        )
        stored_calls = [self._call_rows(ended), self._call_rows(self._calls.add_work(work), "wait")]
        work_rows = list(self._work_rows(work, final))
        if end_ns is None:
            horizon_ns = self._calls.settle(
                min(settled_ns, int(self._held["start"].min(initial=settled_ns))), self._traced_since_ns
            )
            self.covered_ns = max(
                self.covered_ns,
                horizon_ns - (0 if header.subscribed or not header.cupti_version else _CALL_LAG_NS),
            )
        else:
            cut_short = bool(self._untimed) or not header.ended_ns
            stored_calls.append(self._call_rows(self._calls.finish(end_ns, self._traced_since_ns, cut_short)))

        yield Batch("stacks", self.stacks.tree.new_rows())
        yield from (Batch("work", each) for each in work_rows)
        yield from (Batch("calls", each) for each in stored_calls)
        yield Batch("stack_samples", samples)
        yield from self._attributor.retire(STILL_OPEN if final else self.covered_ns)

    def _add_launches(self, launches: Rows) -> None:
        if len(launches):
            launches["end_ns"] = launches["start_ns"]
            self._attributor.add_calls(self._call_columns(launches))
            graphs = [key for key in np.unique(launches["text"]).tolist() if "Graph" in self._calls.name(key)]
            replays = launches[np.isin(launches["text"], np.array(graphs, np.uint64))]
            earlier = self._graph_launches[
                max(np.searchsorted(self._graph_launches[:, 0], self.covered_ns) - 1, 0) :
            ]
            self._graph_launches = np.concatenate(
                [earlier, np.column_stack([replays["start_ns"], replays["id"].astype(np.int64)])]
            )

    def _add_ranges(self, rows: Rows, end_ns: int | None) -> None:
        for ranges in _by_origin(self._ranges.closed_by(rows, self._keys)):
            self._attributor.add_ranges(ranges)
        self._attributor.set_open_ranges(*_by_origin(self._ranges.still_open(end_ns or STILL_OPEN)))

    def _ready(self, work: Rows, settled_ns: int, holds: bool) -> Rows:
        """The work of this stretch, in the order of its launches. With `holds`, the latest waits a round."""
        work = concatenated([self._held, work], WORK)
        inside = work["start"] >= self.start_ns
        if self.stop_ns is not None:  # CUPTI is switched off a moment after the probe has stopped listening
            inside &= (work["start"] < self.stop_ns) | self._calls.was_heard(work) | self._options.light
        late = inside & holds & (work["end"] > settled_ns - _CALL_LAG_NS)
        self._held, ready = chosen(work, late), np.flatnonzero(inside & ~late)
        work = chosen(work, ready) if len(ready) < len(work) else work
        self._find_replays(work)
        self.last_work_ns = int(work["end"].max(initial=self.last_work_ns))
        self.devices.update(np.flatnonzero(np.bincount(work["device"])).tolist())
        in_order = (np.diff(work["correlation"].astype(np.int64)) >= 0).all()
        return work if in_order else chosen(work, np.lexsort((work["start"], work["correlation"])))

    def _find_replays(self, work: Rows) -> None:
        """The work inside a graph's conditional node comes without a correlation id, so give it one.

        It belongs to the replay of the graph's work before it, or else to the last replay before it ran.
        """
        if not (lacking := (work["graph"] != 0) & (work["correlation"] == 0)).any():
            return
        order = np.lexsort((work["start"], work["graph"]))
        before = order[np.maximum.accumulate(np.where(lacking[order], 0, np.arange(len(work))))]
        latest = np.searchsorted(self._graph_launches[:, 0], work["start"][order]) - 1
        follows = (work["graph"][before] == work["graph"][order]) & ~lacking[before]
        found = np.where(follows, work["correlation"][before], self._graph_launches[latest.clip(0), 1])
        work["correlation"][order[lacking[order]]] = found[lacking[order]]

    def _work_rows(self, work: Rows, final: bool) -> Iterator[pa.Table]:
        # Nothing launches a migration, so it must not be placed among the launches.
        migrated = work["kind"] == MIGRATION
        for part in (chosen(work, ~migrated), chosen(work, migrated)) if migrated.any() else (work,):
            if not len(part):
                continue
            rows = pa.table(record_columns(part, self._keys.text))
            if self._options.light:
                yield rows
                continue
            if part["graph"].any():
                rows = with_columns(rows, stack=stack_column(self.stacks.nodes(self._nodes.stacks_of(part))))
            yield self._attributor.attribute(rows, final)

    def _call_rows(self, calls: Rows, kind: str | None = None) -> pa.Table:
        rows = self._call_columns(calls)
        return with_columns(rows, kind=same_label(kind, len(rows))) if kind else with_kinds(rows)

    def _call_columns(self, calls: Rows) -> pa.Table:
        return pa.table(
            {
                "thread": column(calls["thread"].astype(np.int64)),
                "name": labels_by(calls["text"], self._calls.name),
                "start_ns": column(calls["start_ns"]),
                "end_ns": column(calls["end_ns"]),
                "correlation": column(calls["id"].astype(np.int64)),
                "stack": stack_column(self._samples.nodes(calls)),
            }
        )


def _by_origin(ranges: pa.Table) -> Sequence[pa.Table]:
    """Those of `gg.scope` as they are, and those of NVTX with plain names."""
    of_nvtx, ranges = integers(ranges["nvtx"]) > 0, ranges.drop_columns("nvtx")
    parts = [only(ranges, ~of_nvtx), *([from_nvtx(only(ranges, of_nvtx))] if of_nvtx.any() else [])]
    return [part for part in parts if len(part)]
