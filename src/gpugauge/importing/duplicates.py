"""Finds sources that hold one and the same run: copies, other formats of it, or ranks merged into a file."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpugauge.capture.reader import CaptureReader
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import UNKNOWN, integers, label_codes
from gpugauge.columns.codes import map_rows, rows_by_key
from gpugauge.importing.exports import HOST_ALIAS
from gpugauge.importing.inputs import NAMES_SHOWN
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import TIMED
from gpugauge.model.units import listed

# PyTorch counts from a base that is a multiple of this, and tools that merge its traces drop the base.
_KINETO_BASE_NS = 7_889_238 * 10**9
# Two short traces on clocks that start at zero may agree by chance.
_TELLING_ROWS, _TELLING_CLOCK_NS = 16, 10**9


class _Times(NamedTuple):
    """A fingerprint of one GPU's run that is the same in every format."""

    rows: int
    first_ns: int
    starts_ns: int  # their sum, each from the first
    lengths_ns: int


@dataclass
class _Track:
    """The kernels of one device, or the frames of one process."""

    owner: int
    count: int = 0
    first_ns: int = 2**63
    starts_ns: int = 0
    lengths_ns: int = 0
    names: set[str] = field(default_factory=set)

    def add(self, start: Ints, end: Ints) -> None:
        self.count += len(start)
        self.first_ns = min(self.first_ns, int(start.min()))
        self.starts_ns += int(start.sum())  # it may wrap around, and is compared so
        self.lengths_ns += int((end - start).sum())

    def times(self, origin_ns: int) -> _Times:
        starts_ns = (self.starts_ns - self.count * self.first_ns) % 2**64
        return _Times(self.count, (origin_ns + self.first_ns) % _KINETO_BASE_NS, starts_ns, self.lengths_ns)


@dataclass(eq=False)
class Candidate:
    """A source that may go into the capture."""

    reader: CaptureReader
    source: Source

    @cached_property
    def tracks(self) -> dict[_Times, _Track]:
        """Its tracks by their fingerprint, without those that are too short to tell runs apart."""
        origin_ns = self.source.clock.origin_ns if self.source.clock else 0
        return {
            track.times(origin_ns): track
            for track in self._work() or self._frames()
            if track.count >= _TELLING_ROWS or origin_ns + track.first_ns >= _TELLING_CLOCK_NS
        }

    def repeats(self, other: "Candidate", times: _Times) -> bool:
        """Whether two sources with this fingerprint also agree in all that both know, such as the rank."""
        facts = [(getattr(self.source, name), getattr(other.source, name)) for name in ("rank", "pid")]
        hosts = self.source.host or "", other.source.host or ""
        if hosts[0].startswith(HOST_ALIAS) == hosts[1].startswith(HOST_ALIAS):
            facts.append((self.source.host, other.source.host))
        if self.source.format == other.source.format:
            own, others = self.tracks[times], other.tracks[times]
            facts.append((own.names, others.names))
            if len(self.tracks) == len(other.tracks):
                facts.append((own.owner, others.owner))
        return all(own is None or others is None or own == others for own, others in facts)

    def _work(self) -> list[_Track]:
        """A track for each device. Only kernels count if it has any, as a format may lack the copies."""
        found: defaultdict[bool, dict[int, _Track]] = defaultdict(dict)
        columns = ["device", "name", "kind", "start_ns", "end_ns"]
        for rows in self.reader.batches("work", columns, self.source.id):
            codes, names = label_codes(rows["name"])
            is_kernel = map_rows(lambda kind: kind == "kernel", rows["kind"])
            start, end = integers(rows["start_ns"]), integers(rows["end_ns"])
            for key, own in rows_by_key(2 * integers(rows["device"]) + is_kernel).items():
                track = found[key % 2 == 1].setdefault(key // 2, _Track(key // 2))
                track.add(start[own], end[own])
                track.names.update(names[code] for code in np.unique(codes[own]).tolist() if code >= 0)
        return list((found[True] or found[False]).values())

    def _frames(self) -> list[_Track]:
        found: dict[int, _Track] = {}
        for rows in self.reader.batches("frames", ["pid", "end_ns"], self.source.id):
            end = integers(rows["end_ns"], UNKNOWN)
            for pid, own in rows_by_key(integers(rows["pid"])).items():
                if len(known := end[own][end[own] != UNKNOWN]):
                    found.setdefault(pid, _Track(pid)).add(known, known)
        return list(found.values())


def without_duplicates(candidates: list[Candidate]) -> tuple[list[Candidate], list[str]]:
    """The sources to keep, in their order, and warnings about the others.

    Of those that repeat one another, the one with the most devices stays, or else that with the most rows.
    """
    imported = list({each.source.id: each for each in candidates if each.source.kind == "import"}.values())
    ranks = {each.source.rank for each in imported} - {None}
    if len(imported) < 2 or len(ranks) == len(imported):
        return candidates, []
    in_file = Counter(each.source.file for each in imported)

    def worth(each: Candidate) -> tuple[int, int, int]:
        rows = sum(part.rows for table in TIMED for part in each.reader.parts(table, each.source.id))
        return len(each.tracks), rows, -in_file[each.source.file]

    holders: defaultdict[_Times, list[Candidate]] = defaultdict(list)
    dropped: dict[str, str] = {}
    for each in sorted(imported, key=worth, reverse=True):
        earlier = [
            next((one for one in holders[times] if each.repeats(one, times)), None) for times in each.tracks
        ]
        if (other := next(filter(None, earlier), None)) is None:
            for times in each.tracks:
                holders[times].append(each)
        elif all(earlier):
            dropped[each.source.id] = f"{each.source.file} (as {other.source.file})"
        else:
            raise InputError(
                f"{each.source.file} and {other.source.file} share some GPUs of one run, which would "
                "count twice. Name only one of them, or the files that they were made from."
            )
    names = listed(list(dict.fromkeys(dropped.values())), NAMES_SHOWN)
    kept = [each for each in candidates if each.source.id not in dropped]
    return kept, [f"Left out, since they hold the same run as another file: {names}."] if dropped else []
