"""Which track of a timeline each row lies on, for the page and the exports alike."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.codes import Numbering, map_rows, rows_of_each
from gpugauge.model.names import process_name
from gpugauge.model.tables import STEPS, TABLES
from gpugauge.query.groups import Member
from gpugauge.timeline.lanes import Lanes, Nesting

# The tables that lie on a timeline, in the order to show them in: frames, the host's, and the device's.
ON_TIMELINE = sorted(
    (name for name, table in TABLES.items() if table.track),
    key=lambda name: (name != "frames", "device" in (TABLES[name].track or ())),
)
# Stands for the moments at which work was submitted, which lie on the tracks of threads as calls do.
LAUNCHES = "launches"


def track_columns(table: str) -> tuple[str, str]:
    """The columns that tell a table's tracks apart: a device or a pid, and what it is divided by."""
    declared = TABLES["calls" if table == LAUNCHES else table].track
    assert declared, f"{table} declares no track"
    return declared


@dataclass(frozen=True)
class Track:
    table: str
    group: str  # the name of its device or process
    owner: int | None  # that device's index, or that process's id
    part: str | int | None  # its queue, reading, stream of frames or thread

    @property
    def of_device(self) -> bool:
        return track_columns(self.table)[0] == "device"

    @property
    def name(self) -> str:
        table, column = self.table.replace("_", " "), track_columns(self.table)[1]
        if column in ("queue", "name"):
            return "unknown" if self.part is None else str(self.part)
        if self.part is None:
            return table
        return stream_name(self.part) if self.table == "frames" else f"{table} of {column} {self.part}"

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
        """The number of each row's track."""
        owner_column, part_column = track_columns(table)

        def number(owner: int | None, part: str | int | None) -> int:
            if owner_column == "device":
                owner = member.device_index(owner)
                return self._numbering.number(Track(table, _device_label(member, owner), owner, part))
            owner = member.source.pid if owner is None else owner
            return self._numbering.number(Track(table, process_label(member, owner), owner, part))

        return map_rows(number, rows[owner_column], rows[part_column]).astype(np.int64)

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
    device, label = member.device(index), member.device_label(index)
    return f"{label}: {device.name}" if device and device.name else label


def _natural(text: str) -> list[str]:
    return [word.zfill(20) if word.isdigit() else word for word in re.split(r"(\d+)", text)]
