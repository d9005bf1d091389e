"""A capture as the events of a trace viewer, which the Perfetto and Chrome writers only have to spell."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.capture.parts import read_part
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import integers, labels, same_label
from gpugauge.columns.distinct import compact, distinct_rows
from gpugauge.model.tables import SCHEMAS
from gpugauge.query.catalogue import NEVER, times
from gpugauge.query.groups import Member
from gpugauge.query.selection import Selection
from gpugauge.query.timed_rows import rows_by_start, time_columns
from gpugauge.query.tracks import TRACK_COLUMNS, Track, Tracks
from gpugauge.reports.exports.arrows import arrows_from_calls, arrows_to_work

# Few enough that a batch's pieces stay in the processor's cache, and enough to hide Python's overhead.
_BATCH_ROWS = 1 << 15
_TABLES = ("frames", "scopes", "calls", "work", "telemetry")
# What a slice's place and name already say.
_NOT_DETAILS = {"source", "device", "queue", "stream", "name", "kind", "start_ns", "end_ns"}
_MOMENTS = ("submit_ns", "queued_ns", "display_ns")


@dataclass(frozen=True)
class Lane:
    """What a viewer calls a track. Lanes and groups share one series of ids, from 1."""

    id: int
    group_id: int
    opens_group: bool
    track: Track
    number: int  # within its track


@dataclass(frozen=True)
class Places:
    lane_id: Ints
    group_id: Ints
    new_lanes: list[Lane]  # that no earlier event lay on, in the order to show them in


@dataclass(frozen=True)
class Events:
    """Events of one shape. Labels are compact dictionaries, and nothing starts before 0."""

    shape: Literal["slice", "instant", "counter"]
    places: Places
    start: Ints
    end: Ints
    name: pa.DictionaryArray
    category: pa.DictionaryArray
    details: dict[str, pa.Array] = field(default_factory=dict)  # of a counter: "value"
    arrow: pa.Array | None = None  # an id that a launch shares with its work
    arrow_ends: bool = False


class EventStream:
    """Gives every event once. On each lane, slices come in order of start."""

    def __init__(self, members: list[Member], window: Selection) -> None:
        self._tracks = Tracks()
        self._members, self._window = members, window
        # Perfetto drops what has a negative time.
        self._lift_ns = -min([0, *map(_earliest_ns, members)])
        self._launches = 0
        self._ids: dict[object, int] = {}

    def __iter__(self) -> Iterator[Events]:
        for number, member in enumerate(self._members):
            for table in _TABLES:
                for rows in rows_by_start(member, table, SCHEMAS[table].names[1:], self._window):
                    if table == "calls":
                        rows = rows.append_column("arrow", arrows_from_calls(number, rows))
                    elif table == "work":
                        rows = rows.append_column("arrow", arrows_to_work(number, member, rows, self._window))
                    for batch in rows.to_batches(_BATCH_ROWS):
                        yield from self._events(member, table, batch)

    def _events(self, member: Member, table: str, rows: pa.RecordBatch) -> Iterator[Events]:
        if table == "telemetry":
            yield from self._readings(member, rows)
            return
        start, end = integers(rows["start"]) + self._lift_ns, integers(rows["end"]) + self._lift_ns
        track = self._tracks.of_rows(member, table, rows)
        place = self._tracks.stacked_lanes if table in ("scopes", "calls") else self._tracks.lanes
        arrow = rows["arrow"] if table == "calls" else None
        if table == "work":
            launches, arrow = self._launch_marks(member, rows)
            yield from launches
        yield Events(
            "slice",
            self._places(track, place(track, start, end)),
            start,
            end,
            *_names_and_categories(table, rows),
            _details(table, rows, member.shift_ns + self._lift_ns),
            arrow,
            arrow_ends=table == "work",
        )

    def _places(self, track: Ints, lane: Ints | None = None) -> Places:
        lane = np.zeros_like(track) if lane is None else lane
        code, first = distinct_rows(map(pa.array, (track, lane)), len(track))
        used = [(self._tracks.all[t], n) for t, n in zip(track[first], lane[first].tolist(), strict=True)]
        unseen, new_lanes = [key for key in used if key not in self._ids], []
        for own, number in sorted(unseen, key=lambda key: (key[0].order(), key[1])):
            opens_group = own.group not in self._ids
            group_id = self._ids.setdefault(own.group, len(self._ids) + 1)
            lane_id = self._ids[own, number] = len(self._ids) + 1
            new_lanes.append(Lane(lane_id, group_id, opens_group, own, number))
        ids = np.array([(self._ids[key], self._ids[key[0].group]) for key in used])
        return Places(ids[:, 0][code], ids[:, 1][code], new_lanes)

    def _launch_marks(self, member: Member, work: pa.RecordBatch) -> tuple[list[Events], pa.Array]:
        """Where no call was traced, an instant at the time of submission gives the arrow its start."""
        call_id, submit = work["arrow"], times(member, work["submit_ns"])
        marked = pc.and_(call_id.is_null(), pa.array(submit != NEVER))
        if not marked.true_count:
            return [], call_id
        own_id = pa.array(np.arange(1, len(work) + 1, dtype=np.uint64) + np.uint64(self._launches))
        self._launches += len(work)
        rows = work.select([*TRACK_COLUMNS["launches"], "submit_ns"]).filter(marked)
        at = times(member, rows["submit_ns"]) + self._lift_ns
        places = self._places(self._tracks.of_rows(member, "launches", rows))
        name = same_label("launch", len(rows))
        marks = Events("instant", places, at, at, name, name, arrow=own_id.filter(marked))
        return [marks], pc.if_else(marked, own_id, call_id)

    def _readings(self, member: Member, rows: pa.RecordBatch) -> Iterator[Events]:
        is_vsync = pc.equal(rows["name"], "vsync").fill_null(False)
        is_number = pc.and_not(pc.is_finite(rows["value"]), is_vsync)
        for wanted in (is_vsync, is_number):
            if len(picked := rows.filter(wanted)):
                at = integers(picked["start"]) + self._lift_ns
                yield Events(
                    "instant" if wanted is is_vsync else "counter",
                    self._places(self._tracks.of_rows(member, "telemetry", picked)),
                    at,
                    at,
                    _named(picked["name"], "unknown"),
                    same_label("telemetry", len(picked)),
                    {} if wanted is is_vsync else {"value": picked["value"]},
                )


def _earliest_ns(member: Member) -> int:
    earliest = 0
    for table in _TABLES:
        names = [time_columns(table)[0], *(["submit_ns"] if table == "work" else [])]
        for part in member.parts[table]:
            for column in read_part(part, pa.schema(dict.fromkeys(names, pa.int64()))).columns:
                at = times(member, column)
                earliest = int(at.min(initial=earliest, where=at != NEVER))
    return earliest


def _names_and_categories(table: str, rows: pa.RecordBatch) -> tuple[pa.DictionaryArray, pa.DictionaryArray]:
    if table == "work":
        return _named(rows["name"], "unnamed"), _named(rows["kind"], "work")
    category = same_label(table.removesuffix("s"), len(rows))
    if table == "frames":
        return category, category
    if table == "calls":
        return _named(rows["name"], "unnamed"), category
    path = _named(rows["path"], "unnamed")
    last_level = [text.rpartition("/")[2] or text for text in path.dictionary.to_pylist()]
    return labels(integers(path.indices), last_level), category


def _named(column: pa.DictionaryArray, otherwise: str) -> pa.DictionaryArray:
    used = compact(column)
    if not used.null_count:
        return used
    return labels(integers(used.indices, len(used.dictionary)), [*used.dictionary.to_pylist(), otherwise])


def _details(table: str, rows: pa.RecordBatch, shift_ns: int) -> dict[str, pa.Array]:
    details = {}
    for name in SCHEMAS[table].names:
        placed = name in _NOT_DETAILS or name in TRACK_COLUMNS[table]
        if placed or (column := rows[name]).null_count == len(rows):
            continue
        if name in _MOMENTS:
            details[name] = pc.add(column, shift_ns)
        else:
            details[name] = column if pa.types.is_primitive(column.type) else compact(column)
    return details
