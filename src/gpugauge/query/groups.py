"""Splits a capture into groups of sources that can be analysed apart, in any process."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np

from gpugauge.capture.parts import Part
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.source import ONLY_SCOPES_SEEN, Device, Source
from gpugauge.model.tables import FOREVER, TABLES, TIMED
from gpugauge.query.selection import EVERYTHING, Selection
from gpugauge.timeline.intervals import IntervalSet

# Steps and stutters at the edge of a window are judged by the rows around it.
_CONTEXT_ROWS, _MOST_CONTEXT_PARTS = 4096, 16


@dataclass(frozen=True)
class Member:
    """One source of a group with its parts, which is all that a worker needs of the capture.

    The sources of a group share a GPU and a clock. Adding `shift_ns` to a source's times puts them on the
    group's axis. Where a window was chosen, `parts` has only those that reach into it, and a few around it.
    """

    source: Source
    tag: str | None  # a short name such as "rank 3", if the capture has several sources
    shift_ns: int
    parts: dict[str, list[Part]]
    # These two are on the group's axis, and ignore the window.
    work_extent_ns: tuple[int, int] | None = None  # from the first start to the last end
    holes_ns: Sequence[tuple[int, int]] = ()  # where a damaged capture may lack work

    def device(self, index: int | None) -> Device | None:
        return next((device for device in self.source.devices if device.index == index), None)

    def device_index(self, stated: int | None) -> int | None:
        """A row that names no device is on the source's only one."""
        devices = self.source.devices
        return devices[0].index if stated is None and len(devices) == 1 else stated

    def device_key(self, index: int | None) -> Hashable:
        """Equal for one GPU in all sources, although each numbers its devices in its own way."""
        device = self.device(index)
        return (self.source.host, device.uuid) if device and device.uuid else (self.source.id, index)

    def device_label(self, index: int | None) -> str:
        return ("GPU" if index is None else f"GPU {index}") + (f" of {self.tag}" if self.tag else "")

    def process_name(self, pid: int | None) -> str | None:
        return self._process_names.get(pid) or (self.source.program if pid == self.source.pid else None)

    @cached_property
    def _process_names(self) -> dict[int | None, str | None]:
        return {process.pid: process.name for process in reversed(self.source.processes)}


Group = list[Member]


def plan_groups(capture: CaptureReader, selection: Selection = EVERYTHING) -> list[Group]:
    """Sources go together if they share a device and a clock. The capture's order is kept."""
    sources = capture.sources
    shifts, tags = shifts_ns(sources), source_tags(sources)
    groups: defaultdict[int, Group] = defaultdict(list)
    for source, leader in zip(sources, _leaders(sources), strict=True):
        groups[leader].append(_member(capture, source, tags[source.id], shifts[source.id], selection))
    telling = ("work", "frames", "allocations")
    return [group for group in groups.values() if any(m.parts[table] for m in group for table in telling)]


def _member(
    capture: CaptureReader, source: Source, tag: str | None, shift_ns: int, selection: Selection
) -> Member:
    parts = {table: capture.parts(table, source.id) for table in TABLES}
    first_ns = min((part.first_ns for part in parts["work"]), default=FOREVER)
    last_ns = max((part.last_ns for part in parts["work"]), default=-FOREVER)
    extent = shifted(first_ns, last_ns, shift_ns) if first_ns <= last_ns else None
    holes = [shifted(*hole, shift_ns) for hole in capture.holes[source.id]]
    for table in TIMED if selection.has_window else ():
        parts[table] = _near(parts[table], selection.from_ns - shift_ns, selection.to_ns - shift_ns)
    return Member(source, tag, shift_ns, parts, extent, holes)


def shifted(first_ns: int, last_ns: int, shift_ns: int) -> tuple[int, int]:
    """A stretch of a source's time on the group's axis. Neither end lies beyond FOREVER."""
    first_ns, last_ns = (max(-FOREVER, min(edge + shift_ns, FOREVER)) for edge in (first_ns, last_ns))
    return first_ns, last_ns


def _near(parts: list[Part], from_ns: int, to_ns: int) -> list[Part]:
    """The parts that reach into a window, and a few around it. Work counts from when it was submitted."""
    before = [part for part in parts if part.last_ns < from_ns]
    after = [part for part in parts if part.submitted_ns > to_ns and part.last_ns >= from_ns]
    before.sort(key=attrgetter("last_ns"), reverse=True)
    after.sort(key=attrgetter("submitted_ns"))
    around: set[str] = set()
    for side in (before, after):
        near = rows = 0
        while near < min(len(side), _MOST_CONTEXT_PARTS) and rows < _CONTEXT_ROWS and not side[near].fault:
            near, rows = near + 1, rows + side[near].rows
        around.update(part.path for part in side[:near])
    return [p for p in parts if (p.last_ns >= from_ns and p.submitted_ns <= to_ns) or p.path in around]


def known_window(group: Group, selection: Selection) -> IntervalSet:
    """Where idleness is known: in a source's window, or else the extent of its work, but not in holes."""
    windows = []
    for member in group:
        if ONLY_SCOPES_SEEN in member.source.flags:
            continue
        stated = member.source.window_start_ns, member.source.window_end_ns
        start, end = (
            fallback if edge is None else edge + member.shift_ns
            for edge, fallback in zip(stated, member.work_extent_ns or (FOREVER, -FOREVER), strict=True)
        )
        windows.append((max(start, selection.from_ns), min(end, selection.to_ns)))
    holes = _interval_set([hole for member in group for hole in member.holes_ns])
    return _interval_set(windows).without(holes)


def _interval_set(spans: list[tuple[int, int]]) -> IntervalSet:
    start, end = np.array([span for span in spans if span[0] < span[1]], np.int64).reshape(-1, 2).T
    return IntervalSet(start, end)


def source_tags(sources: Sequence[Source]) -> dict[str, str | None]:
    """A short, unique name for each source, by its id. A lone trace needs none, nor does a measurement."""
    tags: dict[str, str | None] = dict.fromkeys(source.id for source in sources)
    traces = [source for source in sources if source.kind != "measurement"]
    seen: Counter[str] = Counter()
    for source in traces if len(traces) > 1 else ():
        process = "source" if source.pid is None else f"pid {source.pid}"
        tag = (source.file or process) if source.rank is None else f"rank {source.rank}"
        seen[tag] += 1
        tags[source.id] = tag if seen[tag] == 1 else f"{tag} ({seen[tag]})"
    return tags


def _leaders(sources: Sequence[Source]) -> list[int]:
    """A number for each source, equal for those that share a GPU and a clock, directly or through others."""
    leader = list(range(len(sources)))

    def find(at: int) -> int:
        while leader[at] != at:
            leader[at] = leader[leader[at]]
            at = leader[at]
        return at

    first_user: dict[Hashable, int] = {}
    for number, source in enumerate(sources):
        domain = source.clock.domain if source.clock else None
        for device in source.devices:
            if domain and device.uuid:
                leader[find(number)] = find(first_user.setdefault((domain, source.host, device.uuid), number))
    return [find(number) for number in range(len(sources))]


def shifts_ns(sources: Sequence[Source]) -> dict[str, int]:
    """What to add to each source's times, by its id, so that those of one clock domain line up.

    Each domain counts from the earliest origin in it. A source with a clock of its own keeps its times.
    Measurements have no timeline, so they move nothing.
    """
    clocks = {s.id: s.clock for s in sources if s.clock and s.clock.domain and s.kind != "measurement"}
    earliest: dict[str | None, int] = {}
    for clock in clocks.values():
        earliest[clock.domain] = min(clock.origin_ns, earliest.get(clock.domain, clock.origin_ns))
    shifts = {source_id: clock.origin_ns - earliest[clock.domain] for source_id, clock in clocks.items()}
    return {source.id: shifts.get(source.id, 0) for source in sources}
