"""One pass over a group's work, which feeds every tally."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Protocol

import numpy as np
import pyarrow as pa

from gpugauge.analysis.breakdown.budget import WorkParts, new_ledger
from gpugauge.analysis.breakdown.busy import DeviceMix, Occupancy, Queueing, WorkByName
from gpugauge.analysis.breakdown.gaps import Gaps
from gpugauge.analysis.breakdown.host import Host, ScopeRows
from gpugauge.analysis.breakdown.lines import WorkBySite
from gpugauge.analysis.breakdown.scopes import Scopes
from gpugauge.analysis.breakdown.stacks import Stacks
from gpugauge.analysis.breakdown.throttling import read_readings
from gpugauge.analysis.distributed.collectives import CollectivesByRank
from gpugauge.analysis.frames.steps import find_steady
from gpugauge.analysis.frames.streams import Frames
from gpugauge.capture.parts import read_columns
from gpugauge.columns.arrays import Bools, Rows, take
from gpugauge.columns.arrow import integers
from gpugauge.columns.codes import map_rows
from gpugauge.query.catalogue import WORK_COLUMNS, Catalogue, Role
from gpugauge.query.groups import Group, known_window
from gpugauge.query.scan import TIMES, Bundle, Chunk, Scan, bundles, has_times, intervals
from gpugauge.query.selection import Selection

_COLUMNS = (*WORK_COLUMNS, "graph", "bytes", "pageable", "thread")
_STACK_COLUMNS = ("stack", "shapes", "dtypes")


class Tally(Protocol):
    def add(self, chunk: Chunk) -> None: ...


class Breakdown:
    """To count something new, make a `Tally` and list it in `_of_all_work` or `_of_chosen_work`."""

    def __init__(self, group: Group, selection: Selection, several_ranks: bool) -> None:
        self.group, self.selection = group, selection
        self.bundles = bundles(group, "work")
        self.catalogue, self.stacks = Catalogue(group, selection), Stacks(group)
        self.frames = Frames(group, self.catalogue)
        self.active = self.window = known_window(group, selection)
        if self.bundles and any(member.source.kind == "recording" for member in group):
            # A recording also holds the time before the program's first work and after its last.
            self.active = self.window.cut(self.bundles[0].first_ns, max(b.last_ns for b in self.bundles))
        wanted = self.catalogue.wanted_processes()
        self.steady = find_steady([s for s in self.frames.steps if wanted[s.process]], self.active, selection)
        steady = self.steady.window

        self.devices, self.queues, self.processes = (Occupancy(self.active) for _ in range(3))
        # With one process chosen, a device is still idle only when nobody runs.
        self.whole_devices = self.devices if selection.process is None else Occupancy(self.active)
        self.mix, self.queueing, self.work = DeviceMix(), Queueing(), WorkByName(self.catalogue.names)
        scope_rows = ScopeRows(group)
        self.ledger, self.host = new_ledger(), Host(group, self.catalogue, self.stacks, scope_rows)
        self.launch_overhead_ns = max(round(member.source.launch_overhead_ns or 0) for member in group)
        self.gaps = Gaps(self.ledger, self.host, self.steady, self.launch_overhead_ns)
        self.parts, self.sites = WorkParts(self.ledger, self.catalogue, steady), WorkBySite(steady)
        self.scopes = Scopes(scope_rows, self.catalogue, self.window, steady)
        self._of_all_work: list[Tally] = [self.gaps, self.parts]
        self._of_chosen_work: list[Tally] = [self.mix, self.queueing, self.work, self.sites, self.scopes]

        self.readings = read_readings(group, self.catalogue)
        self._collectives = CollectivesByRank(self.catalogue, self.steady, several_ranks)
        self.collectives = self._collectives.of_rank
        self.devices_of: defaultdict[int, set[int]] = defaultdict(set)
        # Counted down, since a part in which no row has a start is never loaded.
        self.without_times = sum(bundle.rows for bundle in self.bundles)

    def count(self, *more: Tally) -> None:
        """Reads the work. `more` are given the chosen work too."""
        self._of_chosen_work += more
        for chunk in Scan(self.bundles, self._load).chunks():
            self._add(chunk)

    def read_again(self) -> Iterator[Chunk]:
        """Who ran when and on which device, for questions that the first reading raised."""

        def load(bundle: Bundle) -> Rows:
            member, work = bundle.member, read_columns(bundle.parts, "work", ["device", "pid", *TIMES])
            rows = intervals(member, work)
            rows["device"] = map_rows(partial(self.catalogue.device, member), work["device"])
            rows["process"] = map_rows(partial(self.catalogue.process, member), work["pid"])
            return take(rows, has_times(rows))

        return Scan(self.bundles, load).chunks()

    def _load(self, bundle: Bundle) -> Rows:
        member = bundle.member
        of_stacks = _STACK_COLUMNS if member.parts["stacks"] else ()
        work = read_columns(bundle.parts, "work", list({*_COLUMNS, *of_stacks, *self._collectives.columns}))
        rows = self.catalogue.encode_work(member, work)
        rows |= {
            "graph": integers(work["graph"], 0) != 0,
            "bytes": integers(work["bytes"], 0),
            "pageable": self._pageable(work, rows),
            "to_host": map_rows(lambda direction: direction == "DtoH", work["direction"]) == 1,
            "stack": self.stacks.nodes(member, work),
            "thread": self.host.thread_codes(member, work),
        }
        rows["site"] = self.sites.encode(work, rows) if of_stacks else np.full(len(work), -1, np.int8)
        rows["after_peers"] = self._collectives.add(member, work, rows)
        usable = has_times(rows)
        self.without_times -= int(np.count_nonzero(usable))
        return take(rows, usable)

    def _pageable(self, work: pa.Table, rows: Rows) -> Bools:
        """Older captures say only in a copy's name that its memory is pageable."""
        copies = np.unique(rows["name"][rows["role"] == Role.TRANSFER.value]).tolist()
        named = [code for code in copies if "Pageable" in (self.catalogue.names.keys[code][0] or "")]
        pageable: Bools = integers(work["pageable"]) == 1
        return pageable | np.isin(rows["name"], named) if named else pageable

    def _add(self, whole: Chunk) -> None:
        if (chunk := whole.cut(self.selection.from_ns, self.selection.to_ns)) is None:
            return
        for tally in self._of_all_work:
            tally.add(chunk)
        self.scopes.add_idleness(chunk)
        if self.whole_devices is not self.devices:
            self.whole_devices.add(chunk.rows["device"], chunk)
            chunk = chunk.where(self.catalogue.wanted_processes()[chunk.rows["process"]])
        self.devices.add(chunk.rows["device"], chunk)
        self.queues.add(chunk.rows["queue"], chunk)
        self.processes.add(chunk.rows["process"], chunk)
        for tally in self._of_chosen_work:
            tally.add(chunk)
        devices = len(self.catalogue.devices)
        pairs = np.bincount(chunk.rows["process"] * devices + chunk.rows["device"])
        for pair in np.flatnonzero(pairs).tolist():
            self.devices_of[pair // devices].add(pair % devices)
