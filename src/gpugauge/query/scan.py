"""Reads a table in the order of time, a piece at a time, so that memory does not grow with the capture.

Analysis takes numpy columns from a `Scan`. The timeline and the exports take Arrow tables from
`rows_by_start`. Either gives times on the axis of the source's group, which --from and --to refer to.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import pyarrow as pa

from gpugauge.capture.parts import Part, read_columns, runs_of
from gpugauge.columns.arrays import Bools, Ints, Rows, by_start, join, take
from gpugauge.columns.arrow import integers
from gpugauge.model.errors import InputError
from gpugauge.model.tables import FOREVER, TABLES
from gpugauge.query.groups import Group, Member, shifted
from gpugauge.query.selection import EVERYTHING, Selection

TIMES = ("start_ns", "end_ns")
# Stands for a null time.
NEVER = -FOREVER
FARTHEST_NS = FOREVER // 2  # 73 years

# Enough rows that Python's share of the time is small, and few enough to stay in the processor's cache.
CHUNK_ROWS = 1 << 16

# Parts that overlap in time are merged in memory up to this many rows. Past it, order is given up.
_MOST_HELD_ROWS = 1 << 19
# With this many parts in a bundle, opening the files takes most of the time.
_TINY_PARTS = 256


def times(member: Member, column: pa.ChunkedArray) -> Ints:
    """A column of times on the group's axis. Null becomes NEVER, as does a time that could overflow."""
    values = integers(column, NEVER)
    if values.min(initial=0) > -FARTHEST_NS and values.max(initial=0) < FARTHEST_NS:
        return values + member.shift_ns if member.shift_ns else values
    return np.where((values > -FARTHEST_NS) & (values < FARTHEST_NS), values + member.shift_ns, NEVER)


def intervals(member: Member, table: pa.Table) -> Rows:
    """The "start" and "end" of each row of a table that has `TIMES`."""
    return {"start": times(member, table["start_ns"]), "end": times(member, table["end_ns"])}


def has_times(rows: Rows) -> Bools:
    """Which rows have a start, and an end that is not before it."""
    usable: Bools = (rows["start"] > NEVER) & (rows["start"] <= rows["end"])
    return usable


@dataclass(eq=False)
class Bundle:
    """Parts of one source that are read together, with their times on the group's axis."""

    member: Member
    first_ns: int
    last_ns: int
    rows: int
    parts: list[Part]
    needed_again: Collection[str] = ()  # columns that later passes will ask for
    _kept: pa.Buffer | None = None

    def read(self, *columns: str) -> pa.Table:
        """These columns. A bundle of tiny parts keeps those that are `needed_again`, compressed."""
        if self._kept is not None and set(columns).issubset(self.needed_again):
            return pa.ipc.open_stream(self._kept).read_all().select(columns)
        keeps = self.needed_again and self._kept is None and len(self.parts) >= _TINY_PARTS
        wanted = dict.fromkeys([*columns, *self.needed_again] if keeps else columns)
        rows = read_columns(self.parts, self.parts[0].table, wanted)
        if keeps:
            rows, kept = rows.combine_chunks(), pa.BufferOutputStream()
            with pa.ipc.new_stream(
                kept, rows.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
            ) as out:
                out.write_table(rows)
            self._kept = kept.getvalue()
        return rows


def bundles(group: Group, table: str) -> list[Bundle]:
    """A table's parts in bundles of about CHUNK_ROWS rows, sorted by their earliest start."""
    made = []
    for member in group:
        if fault := next((part.fault for part in member.parts[table] if part.fault), None):
            raise InputError(fault)
        for run in runs_of(sorted(member.parts[table], key=lambda part: part.first_ns), CHUNK_ROWS):
            edges_ns = shifted(run[0].first_ns, max(part.last_ns for part in run), member.shift_ns)
            made.append(Bundle(member, *edges_ns, sum(part.rows for part in run), run))
    return sorted(made, key=lambda bundle: bundle.first_ns)


@dataclass(frozen=True)
class Chunk:
    """The rows that overlap the time from `lo` to `hi`, sorted by start. A long row is in several chunks."""

    lo: int
    hi: int
    rows: Rows
    fresh: Bools  # false for a row that an earlier chunk had too

    def where(self, keep: Bools) -> "Chunk":
        return self if keep.all() else Chunk(self.lo, self.hi, take(self.rows, keep), self.fresh[keep])

    def cut(self, from_ns: int, to_ns: int) -> "Chunk | None":
        """The part inside a window, if there is one."""
        lo, hi = max(self.lo, from_ns), min(self.hi, to_ns)
        if lo >= hi:
            return None
        whole = Chunk(lo, hi, self.rows, self.fresh | (lo == from_ns))
        return whole.where(in_window(self.rows["start"], self.rows["end"], Selection(lo, hi)))

    def times(self) -> tuple[Ints, Ints]:
        """Starts and ends, cut off at the chunk's edges so that figures add up over chunks."""
        return np.maximum(self.rows["start"], self.lo), np.minimum(self.rows["end"], self.hi)


class Scan:
    """Gives a table's rows as chunks that follow one another without a gap. Each ends where a row starts.

    `load` gives a bundle's rows, which need the columns "start" and "end". Chunks are cut to `window`.
    """

    def __init__(
        self, waiting: Sequence[Bundle], load: Callable[[Bundle], Rows], window: Selection = EVERYTHING
    ) -> None:
        self._waiting, self._load, self._window = deque(waiting), load, window
        self._pieces: list[Rows] = []
        self._unfinished: Rows | None = None
        self._at = -FOREVER

    def chunks(self, until: int = FOREVER) -> Iterator[Chunk]:
        """The chunks from where the last call stopped. There are none before the first row is read."""
        while self._at < until:
            lo, self._at = self._at, self._next_edge(until)
            carried = [] if self._unfinished is None else [self._unfinished]
            if pieces := carried + self._take_before(self._at):
                rows = by_start(join(pieces))
                self._unfinished = take(rows, rows["end"] > self._at)
                whole, window = Chunk(lo, self._at, rows, rows["start"] >= lo), self._window
                if chunk := whole.cut(window.from_ns, window.to_ns) if window.has_window else whole:
                    yield chunk

    def _next_edge(self, until: int) -> int:
        edge = self._edge_of_full_chunk(until)
        while self._waiting and self._waiting[0].first_ns < edge:
            self._pieces.append(by_start(self._load(self._waiting.popleft())))
            edge = self._edge_of_full_chunk(until)
        return edge

    def _edge_of_full_chunk(self, until: int) -> int:
        """The time by which about CHUNK_ROWS of the loaded rows have started, estimated from a sample."""
        step = -(-CHUNK_ROWS // 256)
        sample = np.concatenate([[until], *(p["start"][step : 2 * CHUNK_ROWS : step] for p in self._pieces)])
        sample = np.sort(sample[sample > self._at])
        return min(until, int(sample[min(CHUNK_ROWS // step, len(sample) - 1)]))

    def _take_before(self, edge: int) -> list[Rows]:
        cuts = [(piece, int(np.searchsorted(piece["start"], edge))) for piece in self._pieces]
        self._pieces = [take(piece, slice(cut, None)) for piece, cut in cuts if cut < len(piece["start"])]
        return [take(piece, slice(cut)) for piece, cut in cuts]


def time_columns(table: str) -> tuple[str, str]:
    """The columns with a row's first and last moment."""
    span = TABLES[table].span
    assert span, f"{table} has no times"
    return span


def is_instant(table: str) -> bool:
    """Whether the table's rows are moments, such as readings, and not stretches of time."""
    return len(set(time_columns(table))) == 1


def in_window(start: Ints, end: Ints, window: Selection) -> Bools:
    """Which of these intervals reach into the window."""
    inside: Bools = (start < window.to_ns) & ((end > window.from_ns) | (start >= window.from_ns))
    return inside


def rows_by_start(
    member: Member, table: str, columns: Sequence[str], window: Selection
) -> Iterator[pa.Table]:
    """Batches with `columns`, `start` and `end`. Of rows that start together, the longer comes first."""
    (first, last), waiting = time_columns(table), bundles([member], table)
    waiting = [one for one in waiting if one.first_ns < window.to_ns and one.last_ns >= window.from_ns]
    held: list[pa.Table] = []
    for bundle, following in zip_longest(waiting, waiting[1:]):
        rows = bundle.read(first, last, *columns)
        start, end = times(member, rows[first]), times(member, rows[last])
        wanted = has_times({"start": start, "end": end}) & in_window(start, end, window)
        rows = pa.table({"start": start, "end": end, **{name: rows[name] for name in columns}})
        rows = _sorted(pa.concat_tables([*held, rows if wanted.all() else rows.filter(wanted)]))
        horizon_ns = FOREVER if following is None else following.first_ns
        ready = int(np.searchsorted(integers(rows["start"]), horizon_ns))
        if len(rows) - ready > _MOST_HELD_ROWS:
            ready = len(rows)
        held = [rows[ready:]] if ready < len(rows) else []
        if ready:
            yield rows[:ready]
        del rows  # before the next are read


def _sorted(rows: pa.Table) -> pa.Table:
    start = integers(rows["start"])
    if (start[1:] > start[:-1]).all():
        return rows.combine_chunks()
    return rows.combine_chunks().take(np.lexsort((-integers(rows["end"]), start)))
