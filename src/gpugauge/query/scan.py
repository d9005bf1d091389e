"""Reads a table in the order of time, a chunk at a time, so that memory does not grow with the capture."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpugauge.capture.parts import Part, read_parts, runs_of
from gpugauge.columns.arrays import Bools, Ints, Rows, by_start, join, take
from gpugauge.columns.arrow import integers
from gpugauge.model.errors import InputError
from gpugauge.model.tables import SCHEMAS, TABLES
from gpugauge.query.catalogue import has_times, times
from gpugauge.query.groups import Group, Member
from gpugauge.query.selection import FOREVER, Selection

# Enough rows that Python's share of the time is small, and few enough to stay in the processor's cache.
CHUNK_ROWS = 1 << 16

# Parts that overlap in time are merged in memory up to this many rows. Past it, order is given up.
_MOST_HELD_ROWS = 1 << 19


def read_columns(parts: Sequence[Part], table: str, columns: Sequence[str]) -> pa.Table:
    return read_parts(parts, pa.schema([SCHEMAS[table].field(name) for name in columns]))


@dataclass(frozen=True, eq=False)
class Bundle:
    """Parts of one source that are read together, with their times on the group's axis."""

    member: Member
    first_ns: int
    last_ns: int
    rows: int
    parts: list[Part]


def bundles(group: Group, table: str) -> list[Bundle]:
    """A table's parts in bundles of about CHUNK_ROWS rows, sorted by their earliest start."""
    made = []
    for member in group:
        if fault := next((part.fault for part in member.parts[table] if part.fault), None):
            raise InputError(fault)
        for run in runs_of(sorted(member.parts[table], key=lambda part: part.first_ns), CHUNK_ROWS):
            edges_ns = run[0].first_ns, max(part.last_ns for part in run)
            first_ns, last_ns = (max(-FOREVER, min(edge, FOREVER)) + member.shift_ns for edge in edges_ns)
            made.append(Bundle(member, first_ns, last_ns, sum(part.rows for part in run), run))
    return sorted(made, key=lambda bundle: bundle.first_ns)


@dataclass(frozen=True)
class Chunk:
    """The rows that overlap the time from `lo` to `hi`, sorted by start. A long row is in several chunks."""

    lo: int
    hi: int
    rows: Rows
    fresh: NDArray[np.bool_]  # false for a row that an earlier chunk had too

    def where(self, keep: NDArray[np.bool_]) -> "Chunk":
        return self if keep.all() else Chunk(self.lo, self.hi, take(self.rows, keep), self.fresh[keep])

    def cut(self, from_ns: int, to_ns: int) -> "Chunk | None":
        """The part inside a window, if there is one."""
        lo, hi = max(self.lo, from_ns), min(self.hi, to_ns)
        if lo >= hi:
            return None
        start, end = self.rows["start"], self.rows["end"]
        whole = Chunk(lo, hi, self.rows, self.fresh | (lo == from_ns))
        return whole.where((start < hi) & ((end > lo) | (start >= lo)))

    def times(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Starts and ends, cut off at the chunk's edges so that figures add up over chunks."""
        return np.maximum(self.rows["start"], self.lo), np.minimum(self.rows["end"], self.hi)


class Scan:
    """Hands out chunks that follow one another without a gap. Each ends where a row starts.

    `load` gives a bundle's rows, which need the columns "start" and "end".
    """

    def __init__(self, waiting: Sequence[Bundle], load: Callable[[Bundle], Rows]) -> None:
        self._waiting = deque(waiting)
        self._load = load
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
                yield Chunk(lo, self._at, rows, rows["start"] >= lo)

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
    """What reaches into the window counts as a whole, so that it keeps its true length."""
    inside: Bools = (start < window.to_ns) & ((end > window.from_ns) | (start >= window.from_ns))
    return inside


def rows_by_start(
    member: Member, table: str, columns: Sequence[str], window: Selection
) -> Iterator[pa.Table]:
    """Batches with `columns`, `start` and `end`. Of rows that start together, the longer comes first."""
    waiting = bundles([member], table)
    waiting = [one for one in waiting if one.first_ns < window.to_ns and one.last_ns >= window.from_ns]
    held: list[pa.Table] = []
    for bundle, following in zip_longest(waiting, waiting[1:]):
        rows = _sorted(pa.concat_tables([*held, _read(bundle, table, columns, window)]))
        horizon_ns = FOREVER if following is None else following.first_ns
        ready = int(np.searchsorted(integers(rows["start"]), horizon_ns))
        if len(rows) - ready > _MOST_HELD_ROWS:
            ready = len(rows)
        held = [rows[ready:]] if ready < len(rows) else []
        if ready:
            yield rows[:ready]
        del rows  # before the next are read


def _read(bundle: Bundle, table: str, columns: Sequence[str], window: Selection) -> pa.Table:
    first, last = time_columns(table)
    rows = read_columns(bundle.parts, table, list(dict.fromkeys([first, last, *columns])))
    start, end = times(bundle.member, rows[first]), times(bundle.member, rows[last])
    wanted = has_times({"start": start, "end": end}) & in_window(start, end, window)
    rows = pa.table({"start": start, "end": end, **{name: rows[name] for name in columns}})
    return rows if wanted.all() else rows.filter(wanted)


def _sorted(rows: pa.Table) -> pa.Table:
    start = integers(rows["start"])
    if (start[1:] > start[:-1]).all():
        return rows.combine_chunks()
    return rows.combine_chunks().take(np.lexsort((-integers(rows["end"]), start)))
