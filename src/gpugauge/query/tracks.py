"""The tracks of a timeline and its curves, for the page and the exports alike.

A track holds the rows of one queue, thread or stream of frames. A curve is made of readings: telemetry,
sampled counters, or the sum of allocations.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.columns.arrays import Floats, Ints
from gpugauge.columns.arrow import column, integers, same_label
from gpugauge.columns.codes import Numbering, map_rows, rows_of_each, sums
from gpugauge.model.names import process_name
from gpugauge.model.tables import SAMPLED_COUNTERS, STEPS, TABLES
from gpugauge.query.groups import Member
from gpugauge.query.scan import rows_by_start
from gpugauge.query.selection import Selection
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
    """Numbers tracks as they are met, and puts slices that overlap on one track into lanes."""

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


def split_readings(table: str, rows: pa.Table) -> tuple[pa.Table, pa.Table]:
    """The rows to show as slices or instants, and those whose `value` is a point of a curve."""
    if "value" not in rows.column_names:
        return rows, rows[:0]
    is_event = pc.equal(rows[track_columns(table)[1]], "vsync").fill_null(False)
    return rows.filter(is_event), rows.filter(pc.and_not(pc.is_finite(rows["value"]), is_event))


def derived_readings(member: Member, window: Selection) -> Iterator[pa.Table]:
    """Batches like those that `rows_by_start` gives of `telemetry`. Each curve is in the order of time."""
    yield from _counters(member, window)
    yield from _memory(member, window)


def _readings(device: pa.Array | pa.ChunkedArray, name: str, time: Ints, value: Floats) -> pa.Table:
    own = {"device": device, "name": same_label(name, len(time)), "value": column(value)}
    return pa.table({"start": column(time), "end": column(time), **own})


def _counters(member: Member, window: Selection) -> Iterator[pa.Table]:
    """Bytes become rates, since samples differ in length."""
    for rows in rows_by_start(member, "device_counters", ["device", *SAMPLED_COUNTERS], window):
        start = integers(rows["start"])
        seconds = np.maximum(integers(rows["end"]) - start, 1) / 1e9
        for name in SAMPLED_COUNTERS:
            if rows[name].null_count < len(rows):
                value = rows[name].cast(pa.float64()).to_numpy()
                shown = (f"{name}_per_s", value / seconds) if name.endswith("_bytes") else (name, value)
                yield _readings(rows["device"], shown[0], start, shown[1])


class _Level:
    """The sum of the blocks that are held, as it changes."""

    def __init__(self) -> None:
        self._bytes = 0
        self._time, self._change = np.zeros(0, np.int64), np.zeros(0, np.int64)

    def add(self, start: Ints, end: Ints, size: Ints) -> None:
        self._time, self._change = np.r_[self._time, start, end], np.r_[self._change, size, -size]

    def take_before(self, until_ns: int) -> tuple[Ints, Ints]:
        """The moments at which it changed, and what it then was. Rows that lie end to end change nothing."""
        ready = self._time < until_ns
        time, code = np.unique(self._time[ready], return_inverse=True)
        change = sums(code, self._change[ready])
        self._time, self._change = self._time[~ready], self._change[~ready]
        level = self._bytes + np.cumsum(change)
        self._bytes += int(change.sum())
        return time[change != 0], level[change != 0]


def _memory(member: Member, window: Selection) -> Iterator[pa.Table]:
    """A curve for each device, allocator and kind, as in "used_by_pytorch_bytes"."""
    pools: Numbering[tuple[int | None, str | None, str | None]] = Numbering()
    levels: dict[int, _Level] = {}

    def take_before(until_ns: int) -> Iterator[pa.Table]:
        for code, level in levels.items():
            (device, allocator, kind), (time, held) = pools.keys[code], level.take_before(until_ns)
            if len(time) and kind != "failed":
                devices = pa.repeat(pa.scalar(device, pa.int32()), len(time))
                yield _readings(devices, f"{kind}_by_{allocator}_bytes", time, held.astype(np.float64))

    for rows in rows_by_start(member, "allocations", ["device", "allocator", "kind", "bytes"], window):
        # Before the window, the blocks that ended there would be missing from the sum.
        start, end = np.maximum(integers(rows["start"]), window.from_ns), integers(rows["end"])
        pool = map_rows(lambda *key: pools.number(key), rows["device"], rows["allocator"], rows["kind"])
        for code, own in rows_of_each(pool):
            levels.setdefault(code, _Level()).add(start[own], end[own], integers(rows["bytes"], 0)[own])
        yield from take_before(int(start[-1]))
    yield from take_before(window.to_ns)
