"""One pass over a group's work, which feeds every tally."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from gpugauge.analysis.distributed.collectives import COLLECTIVE_COLUMNS, encode_collectives
from gpugauge.analysis.frames.streams import Frames
from gpugauge.analysis.summary.busy import DeviceMix, Occupancy, Queueing
from gpugauge.analysis.summary.gaps import Gaps
from gpugauge.analysis.summary.scopes import Scopes
from gpugauge.analysis.summary.top_work import WorkByName
from gpugauge.columns.arrays import Bools
from gpugauge.columns.arrow import column, integers
from gpugauge.columns.codes import map_rows
from gpugauge.query.catalogue import TIMES, WORK_COLUMNS, Catalogue, Role, has_times, intervals
from gpugauge.query.groups import Group
from gpugauge.query.selection import FOREVER, Selection
from gpugauge.query.sweep import Bundle, Chunk, Rows, Sweep, bundles, read_columns, take
from gpugauge.timeline.intervals import IntervalSet


class Tallies:
    def __init__(self, group: Group, selection: Selection, several_ranks: bool) -> None:
        self.group, self.selection, self.several_ranks = group, selection, several_ranks
        self.bundles = bundles(group, "work")
        self.window = _window(group, self.bundles, selection)
        self.catalogue = Catalogue(selection)
        self.frames = Frames(group, self.catalogue)
        self.active, self.steady_from_ns = self.window, -FOREVER
        if self.bundles and any(member.source.kind == "recording" for member in group):
            self._leave_out_start_up()
        self.steady = self.window.cut(self.steady_from_ns, FOREVER)
        self.devices, self.queues, self.processes = (Occupancy(self.active) for _ in range(3))
        # With one process chosen, a device is still idle only when nobody runs.
        self.whole_devices = self.devices if selection.process is None else Occupancy(self.active)
        self.mix, self.queueing, self.work = DeviceMix(), Queueing(), WorkByName(self.catalogue.names)
        self.gaps = Gaps(group, self.catalogue, self.steady)
        self.scopes = Scopes(group, self.catalogue, self.window, self.steady_from_ns)
        self.collectives: defaultdict[int, list[Rows]] = defaultdict(list)
        self.devices_of: defaultdict[int, set[int]] = defaultdict(set)
        # Counted down, since a part in which no row has a start is never loaded.
        self.without_times = sum(bundle.rows for bundle in self.bundles)

    def count(self) -> None:
        for chunk in Sweep(self.bundles, self._load).chunks():
            self._add(chunk)

    def read_again(self) -> Iterator[Chunk]:
        """Who ran when and on which device, for questions that the first reading raised."""

        def load(bundle: Bundle) -> Rows:
            member, work = bundle.member, read_columns(bundle.parts, "work", ["device", "pid", *TIMES])
            rows = intervals(member, work)
            rows["device"] = map_rows(partial(self.catalogue.device, member), work["device"])
            rows["process"] = map_rows(partial(self.catalogue.process, member), work["pid"])
            return take(rows, has_times(rows))

        return Sweep(self.bundles, load).chunks()

    def _leave_out_start_up(self) -> None:
        """A recording holds the program's start-up and shut-down, and its first step loads and compiles."""
        last_ns = max(bundle.last_ns for bundle in self.bundles)
        self.active = self.window.cut(self.bundles[0].first_ns, last_ns)
        step_ns = self.frames.end_of_first_step_ns()
        # A user who chooses a window means all of it.
        if step_ns is not None and (self.selection.from_ns, self.selection.to_ns) == (-FOREVER, FOREVER):
            self.steady_from_ns = step_ns

    def _load(self, bundle: Bundle) -> Rows:
        member, rank = bundle.member, bundle.member.source.rank if self.several_ranks else None
        columns = {*WORK_COLUMNS, *(() if rank is None else COLLECTIVE_COLUMNS)}
        work = read_columns(bundle.parts, "work", list(columns))
        rows = self.catalogue.encode_work(member, work)
        rows["frame"] = self.frames.numbers(member, integers(work["frame"])).astype(np.int32)
        usable = has_times(rows)
        self.without_times -= int(np.count_nonzero(usable))
        if rank is not None and (wanted := usable & self._is_collective(rows)).any():
            kernels = work.select(COLLECTIVE_COLUMNS).filter(column(wanted))
            found = encode_collectives(member, kernels, rows["start"][wanted], rows["end"][wanted])
            self.collectives[rank].append(found)
        return take(rows, usable)

    def _is_collective(self, rows: Rows) -> Bools:
        chosen: Bools = self.catalogue.wanted_processes()[rows["process"]]
        chosen &= (rows["end"] >= self.selection.from_ns) & (rows["end"] <= self.selection.to_ns)
        chosen &= rows["role"] == Role.COMMUNICATION.value
        return chosen

    def _add(self, whole: Chunk) -> None:
        # A frame inside the user's window can have work outside it.
        self.frames.add_work(whole)
        if (chunk := whole.cut(self.selection.from_ns, self.selection.to_ns)) is None:
            return
        self.gaps.add(chunk)
        self.scopes.add_idleness(chunk)
        if self.whole_devices is not self.devices:
            self.whole_devices.add(chunk.rows["device"], chunk)
            chunk = chunk.where(self.catalogue.wanted_processes()[chunk.rows["process"]])
        self.devices.add(chunk.rows["device"], chunk)
        self.queues.add(chunk.rows["queue"], chunk)
        self.processes.add(chunk.rows["process"], chunk)
        self.scopes.add_work(chunk)
        for tally in (self.mix, self.queueing, self.work):
            tally.add(chunk)
        devices = len(self.catalogue.devices)
        pairs = np.bincount(chunk.rows["process"] * devices + chunk.rows["device"])
        for pair in np.flatnonzero(pairs).tolist():
            self.devices_of[pair // devices].add(pair % devices)


def _window(group: Group, work: list[Bundle], selection: Selection) -> IntervalSet:
    """Where idleness is known. For a source that states no window, that is the extent of its work."""
    own = defaultdict(list)
    for bundle in work:
        own[bundle.member.source.id].append(bundle)
    windows = []
    for member in group:
        source, parts = member.source, own[member.source.id]
        start, end = (
            fallback if stated is None else stated + member.shift_ns
            for stated, fallback in (
                (source.window_start_ns, min((part.first_ns for part in parts), default=None)),
                (source.window_end_ns, max((part.last_ns for part in parts), default=None)),
            )
        )
        if start is not None and end is not None:
            windows.append((max(start, selection.from_ns), min(end, selection.to_ns)))
    edges = np.array([(start, end) for start, end in windows if start < end], np.int64).reshape(-1, 2)
    return IntervalSet(edges[:, 0], edges[:, 1])
