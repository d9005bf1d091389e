"""Splits a capture into groups of sources that can be analysed apart, in any process."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpugauge.capture.reader import CaptureReader
from gpugauge.model.source import Device, Source
from gpugauge.model.tables import TABLES


@dataclass(frozen=True)
class Member:
    """A source with the paths of its parts, which is all that a worker needs of the capture."""

    source: Source
    tag: str | None  # tells it from the capture's other sources, if there are any
    shift_ns: int
    parts: dict[str, list[Path]]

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
        named = next((process.name for process in self.source.processes if process.pid == pid), None)
        return named or (self.source.program if pid == self.source.pid else None)


Group = list[Member]


def plan_groups(capture: CaptureReader) -> list[Group]:
    """Sources go together if they share a device and a clock. The capture's order is kept."""
    sources = capture.sources
    shifts, tags = shifts_ns(sources), source_tags(sources)
    groups: defaultdict[int, Group] = defaultdict(list)
    for source, leader in zip(sources, _leaders(sources), strict=True):
        parts = {table: capture.parts(table, source.id) for table in TABLES}
        groups[leader].append(Member(source, tags[source.id], shifts[source.id], parts))
    return [group for group in groups.values() if any(m.parts["work"] or m.parts["frames"] for m in group)]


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
    """For each source, one that stands for all that it is linked to, directly or through others."""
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
