"""A capture as the events of a trace viewer, for the Perfetto and Chrome writers to encode."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.capture.parts import read_parts
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, integers, same_label
from gpugauge.columns.codes import Numbering, compact, distinct_rows
from gpugauge.model.tables import SCHEMAS, TABLES, TIMED
from gpugauge.query.groups import Member
from gpugauge.query.scan import NEVER, is_instant, rows_by_start, time_columns, times
from gpugauge.query.selection import Selection
from gpugauge.query.tracks import (
    LAUNCHES,
    ON_TIMELINE,
    Track,
    Tracks,
    derived_readings,
    split_readings,
    track_columns,
)
from gpugauge.reports.row_names import RowNames, or_else, row_noun

# Few enough that a batch's pieces stay in the processor's cache, and enough to hide Python's overhead.
_BATCH_ROWS = 1 << 15
_ODD = np.uint64(0x9E3779B97F4A7C15)  # multiplying by it spreads small numbers over all 64 bits
# What a slice's place and name already say.
_NOT_DETAILS = {"source", "name", "scope_levels"}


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
    """Where each event of a batch lies."""

    lane_id: Ints
    group_id: Ints
    new_lanes: list[Lane]  # that no earlier event lay on, in the order to show them in


@dataclass(frozen=True)
class Events:
    """A batch of events of one shape. Labels have no unused values, and no time is negative."""

    shape: Literal["slice", "instant", "counter"]
    places: Places
    start: Ints
    end: Ints
    name: pa.DictionaryArray
    category: pa.DictionaryArray
    details: dict[str, pa.Array] = field(default_factory=dict)  # of a counter: "value"
    arrow: pa.Array | None = None  # an id that a launch shares with its work
    arrow_ends: bool = False
    # The number of the source, and the columns that only the place, the name or the line stands for.
    row: dict[str, pa.Array] = field(default_factory=dict)


class EventStream:
    """The events of some sources in a window, in batches. On each lane, slices come in order of start."""

    def __init__(self, members: list[Member], window: Selection) -> None:
        self._tracks = Tracks()
        self.members, self.window = members, window
        # Perfetto drops what has a negative time.
        self.lift_ns = -min([0, *map(_earliest_ns, members)])
        self._launches = 0
        self._ids = Numbering[object]([None])  # of groups and lanes, from 1

    def __iter__(self) -> Iterator[Events]:
        for number, member in enumerate(self.members):
            names = RowNames(member)
            for table in ON_TIMELINE:
                for rows in rows_by_start(member, table, SCHEMAS[table].names[1:], self.window):
                    if table == "calls":
                        rows = rows.append_column("arrow", _arrows_from_calls(number, rows))
                    elif table == "work":
                        rows = rows.append_column("arrow", _arrows_to_work(number, member, rows, self.window))
                    slices, readings = split_readings(table, rows)
                    for batch in filter(len, slices.to_batches(_BATCH_ROWS)):
                        yield from self._slices(names, table, batch, _row(number, table, batch))
                    for batch in filter(len, readings.to_batches(_BATCH_ROWS)):
                        yield replace(self._readings(names, table, batch), row=_row(number, table, batch))
            # These stand for no stored row, so they have no `row` and a reader passes over them.
            for rows in derived_readings(member, self.window):
                for batch in filter(len, split_readings("telemetry", rows)[1].to_batches(_BATCH_ROWS)):
                    yield self._readings(names, "telemetry", batch)

    def _slices(
        self, names: RowNames, table: str, rows: pa.RecordBatch, row: dict[str, pa.Array]
    ) -> Iterator[Events]:
        member = names.member
        start, end = integers(rows["start"]) + self.lift_ns, integers(rows["end"]) + self.lift_ns
        track = self._tracks.of_rows(member, table, rows)
        # What happens on one thread nests, and viewers draw it as a stack.
        place = self._tracks.stacked_lanes if "thread" in track_columns(table) else self._tracks.lanes
        arrow = rows["arrow"] if table == "calls" else None
        if table == "work":
            launches, arrow = self._launch_marks(member, rows)
            yield from launches
        yield Events(
            "instant" if is_instant(table) else "slice",
            self._places(track, None if is_instant(table) else place(track, start, end)),
            start,
            end,
            names.of_rows(table, rows),
            or_else(rows["kind"], "work") if table == "work" else same_label(row_noun(table), len(rows)),
            _details(names, table, rows, member.shift_ns + self.lift_ns),
            arrow,
            arrow_ends=table == "work",
            row=row,
        )

    def _readings(self, names: RowNames, table: str, rows: pa.RecordBatch) -> Events:
        at = integers(rows["start"]) + self.lift_ns
        places = self._places(self._tracks.of_rows(names.member, table, rows))
        category = same_label(row_noun(table), len(rows))
        name = names.of_rows(table, rows)
        return Events("counter", places, at, at, name, category, {"value": rows["value"]})

    def _places(self, track: Ints, lane: Ints | None = None) -> Places:
        lane = np.zeros_like(track) if lane is None else lane
        code, first = distinct_rows(map(pa.array, (track, lane)), len(track))
        used = [(self._tracks.all[t], n) for t, n in zip(track[first], lane[first].tolist(), strict=True)]
        new_lanes = []
        for own, number in sorted(used, key=lambda key: (key[0].order(), key[1])):
            known = len(self._ids)
            group_id, lane_id = self._ids.numbers([own.group, (own, number)])
            if lane_id >= known:
                new_lanes.append(Lane(lane_id, group_id, group_id >= known, own, number))
        ids = np.array([self._ids.numbers([key, key[0].group]) for key in used])
        return Places(ids[:, 0][code], ids[:, 1][code], new_lanes)

    def _launch_marks(self, member: Member, work: pa.RecordBatch) -> tuple[list[Events], pa.Array]:
        """Instants for the launches whose call was not traced, and the id of each piece of work's arrow."""
        call_id, submit = work["arrow"], times(member, work["submit_ns"])
        marked = pc.and_(call_id.is_null(), pa.array(submit != NEVER))
        if not marked.true_count:
            return [], call_id
        own_id = pa.array(np.arange(1, len(work) + 1, dtype=np.uint64) + np.uint64(self._launches))
        self._launches += len(work)
        rows = work.select([*track_columns(LAUNCHES), "submit_ns"]).filter(marked)
        at = times(member, rows["submit_ns"]) + self.lift_ns
        places = self._places(self._tracks.of_rows(member, LAUNCHES, rows))
        name = same_label("launch", len(rows))
        marks = Events("instant", places, at, at, name, name, arrow=own_id.filter(marked))
        return [marks], pc.if_else(marked, own_id, call_id)


def _earliest_ns(member: Member) -> int:
    earliest = 0
    for table in TIMED:
        names = [time_columns(table)[0], *(["submit_ns"] if table == "work" else [])]
        for part in (part for part in member.parts[table] if part.submitted_ns + member.shift_ns < 0):
            for values in read_parts([part], pa.schema(dict.fromkeys(names, pa.int64()))).columns:
                at = times(member, values)
                earliest = int(at.min(initial=earliest, where=at != NEVER))
    return earliest


def _details(names: RowNames, table: str, rows: pa.RecordBatch, shift_ns: int) -> dict[str, pa.Array]:
    """The columns that a viewer lists for a slice. A stack is given as the user's innermost line."""
    placed = {*_NOT_DETAILS, *track_columns(table), *time_columns(table), "kind" if table == "work" else ""}
    details = {}
    for name in SCHEMAS[table].names:
        if name in placed or (values := rows[name]).null_count == len(rows):
            continue
        if name == "stack":
            details["line"] = names.lines(values)
        elif name in TABLES[table].moments:
            details[name] = pc.add(values, shift_ns)
        elif pa.types.is_floating(values.type):
            details[name] = pc.if_else(pc.is_finite(values), values, None)
        else:
            details[name] = values if pa.types.is_primitive(values.type) else compact(values)
    return details


def _row(source_number: int, table: str, rows: pa.RecordBatch) -> dict[str, pa.Array]:
    names = {*track_columns(table), "stack", "scope_levels"} - {"name"}
    known = [name for name in rows.schema.names if name in names and rows[name].null_count < len(rows)]
    return {"source": column(np.full(len(rows), source_number)), **{name: rows[name] for name in known}}


def _arrows_from_calls(source_number: int, calls: pa.Table) -> pa.Array:
    """The id of the arrow that starts at each call. Of calls with one correlation, the first has it."""
    ids = _arrow_ids(source_number, calls)
    is_first = np.zeros(len(ids), np.bool_)
    is_first[distinct_rows([ids], len(ids))[1]] = True
    return pc.if_else(is_first, ids, None)


def _arrows_to_work(source_number: int, member: Member, work: pa.Table, window: Selection) -> pa.Array:
    """The id of the arrow that ends at each piece of work, or null if its call is not in the export."""
    ids, submitted = _arrow_ids(source_number, work), pc.min_max(work["submit_ns"]).as_py()
    offered = []
    if submitted["min"] is not None:
        from_ns = max(window.from_ns, submitted["min"] + member.shift_ns)
        to_ns = min(window.to_ns, submitted["max"] + member.shift_ns + 1)
        of_launches = replace(window, from_ns=from_ns, to_ns=to_ns)
        for calls in rows_by_start(member, "calls", ["pid", "correlation"], of_launches):
            found = _arrow_ids(source_number, calls)
            offered.append(found.filter(pc.is_in(found, ids)))
    return pc.if_else(pc.is_in(ids, pa.chunked_array(offered, pa.uint64())), ids, None)


def _arrow_ids(source_number: int, rows: pa.Table) -> pa.Array:
    """An id from source, process and correlation. Its top bit keeps it apart from those of launch marks."""
    process = integers(rows["pid"]).astype(np.uint64) + np.uint64(source_number << 40)
    correlation = integers(rows["correlation"])
    return column((process * _ODD + correlation.astype(np.uint64)) | np.uint64(1 << 63), correlation < 0)
