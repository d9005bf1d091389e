"""Which track of a timeline each row lies on, for the page and the exports alike."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.codes import Numbering, map_rows, rows_of_each
from gpugauge.model.names import process_name
from gpugauge.model.tables import STEPS
from gpugauge.query.groups import Member
from gpugauge.timeline.lanes import Lanes, Nesting

# The columns that tell a table's tracks apart.
TRACK_COLUMNS = {
    "work": ("device", "queue"),
    "telemetry": ("device", "name"),
    "frames": ("pid", "stream"),
    "scopes": ("pid", "thread"),
    "calls": ("pid", "thread"),
    "launches": ("pid", "thread"),
}
_OF_DEVICES = ("work", "telemetry")


@dataclass(frozen=True)
class Track:
    table: str
    group: str  # a device or a process
    part: str | int | None  # its queue, reading, stream of frames or thread

    @property
    def name(self) -> str:
        if self.table in _OF_DEVICES:
            return "unknown" if self.part is None else str(self.part)
        if self.part is None:
            return self.table
        if self.table == "frames":
            return stream_name(self.part)
        return f"{self.table} of thread {self.part}"

    def order(self) -> tuple[object, ...]:
        """By group, and "stream 7" before "stream 20"."""
        return _natural(self.group), _natural(self.name)


class Tracks:
    """Numbers tracks as they are met, and keeps their slices apart."""

    def __init__(self) -> None:
        self._numbering: Numbering[Track] = Numbering()
        self._lanes: defaultdict[int, Lanes] = defaultdict(Lanes)
        self._stacks: defaultdict[int, Nesting] = defaultdict(Nesting)
        self.all = self._numbering.keys

    def of_rows(self, member: Member, table: str, rows: pa.Table) -> Ints:
        label = _device_label if table in _OF_DEVICES else process_label

        def number(owner: int | None, part: str | int | None) -> int:
            return self._numbering.number(Track(table, label(member, owner), part))

        return map_rows(number, *(rows[name] for name in TRACK_COLUMNS[table])).astype(np.int64)

    def lanes(self, track: Ints, start: Ints, end: Ints) -> Ints:
        """A lane of its track for each slice, on which it overlaps no other."""
        lane = np.zeros_like(track)
        for number, own in rows_of_each(track):
            lane[own] = self._lanes[number].place(start[own], end[own])
        return lane

    def stacked_lanes(self, track: Ints, start: Ints, end: Ints) -> Ints:
        """The same, except that all slices that nest share lane 0, which a viewer draws as a stack."""
        crosses = np.zeros(len(track), np.bool_)
        for number, own in rows_of_each(track):
            crosses[own] = ~self._stacks[number].accept(start[own], end[own])
        lane = np.zeros_like(track)
        lane[crosses] = 1 + self.lanes(track[crosses], start[crosses], end[crosses])
        return lane


def stream_name(stream: str | int | None) -> str:
    return STEPS if stream == STEPS else "frames" if stream is None else f"frames of {stream}"


def process_label(member: Member, pid: int | None) -> str:
    pid = member.source.pid if pid is None else pid
    label = process_name(member.process_name(pid), pid)
    return label if member.tag in (None, f"pid {pid}") else f"{label} of {member.tag}"


def _device_label(member: Member, index: int | None) -> str:
    index = member.device_index(index)
    device, label = member.device(index), member.device_label(index)
    return f"{label}: {device.name}" if device and device.name else label


def _natural(text: str) -> list[str]:
    return [word.zfill(20) if word.isdigit() else word for word in re.split(r"(\d+)", text)]
