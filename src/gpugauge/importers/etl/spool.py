"""Events in time order, from a file that is not, in bounded memory.

Each CPU's buffer is written when it fills, so an idle CPU's events can lie gigabytes after their time.
Events are therefore sorted in runs, which go to a temporary file, and read back a slice of time at once.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.importers.etl.rows import Events, concatenate

# In a run, and in a slice. A trace with fewer events than this never touches the disk.
SLICE_ROWS = 1 << 18
MARK_EVERY = 1 << 9
ALL_TIME_NS = (-1 << 62, 1 << 62)


@dataclass(frozen=True)
class _Run:
    """Sorted rows on disk, column after column."""

    offset: int
    rows: int
    marks: Ints  # the time of every MARK_EVERY-th row
    last_ns: int


class Slice(NamedTuple):
    start_ns: int
    end_ns: int
    events: dict[str, Events]  # each kind in time order, with the margin that was asked for

    def within(self, rows: Events) -> Events:
        return rows[(rows.time >= self.start_ns) & (rows.time < self.end_ns)]


class Spool:
    def __init__(self, file: IO[bytes], empty: Mapping[str, Events]) -> None:
        """`empty` gives the columns of the kinds that may be asked for without having been added."""
        self._file = file
        self._empty = dict(empty)
        self._held: defaultdict[str, list[Events]] = defaultdict(list)
        self._held_rows = 0
        self._runs: defaultdict[str, list[_Run]] = defaultdict(list)

    def add(self, kind: str, rows: Events) -> None:
        columns = self._empty.setdefault(kind, Events.empty(*rows.columns)).columns
        self._held[kind].append(rows.only(*columns))
        self._held_rows += len(rows)
        if self._held_rows >= SLICE_ROWS:
            self._write_runs()

    def slices(self, kinds: Sequence[str], margin_ns: int = 0) -> Iterator[Slice]:
        """The events of these kinds, in slices that follow each other in time."""
        if not self._runs:
            yield Slice(*ALL_TIME_NS, {kind: self._sorted(kind, self._held[kind]) for kind in kinds})
            return
        self._write_runs()
        marks = [run.marks for kind in kinds for run in self._runs[kind]]
        step = SLICE_ROWS // MARK_EVERY
        borders = np.unique(np.sort(np.concatenate([np.empty(0, np.int64), *marks]))[step::step]).tolist()
        for start, end in itertools.pairwise([ALL_TIME_NS[0], *borders, ALL_TIME_NS[1]]):
            events = {kind: self._between(kind, start - margin_ns, end + margin_ns) for kind in kinds}
            yield Slice(start, end, events)

    def _between(self, kind: str, start_ns: int, end_ns: int) -> Events:
        runs = [run for run in self._runs[kind] if run.marks[0] < end_ns and run.last_ns >= start_ns]
        return self._sorted(kind, [self._read(kind, run, start_ns, end_ns) for run in runs])

    def _sorted(self, kind: str, parts: list[Events]) -> Events:
        return concatenate([self._empty[kind], *parts]).in_time_order()

    def _write_runs(self) -> None:
        for kind, parts in self._held.items():
            if len(rows := self._sorted(kind, parts)):
                offset, marks = self._file.seek(0, os.SEEK_END), rows.time[::MARK_EVERY].copy()
                self._runs[kind].append(_Run(offset, len(rows), marks, int(rows.time[-1])))
                for column in rows.columns.values():
                    self._file.write(column.data)
        self._held.clear()
        self._held_rows = 0

    def _read(self, kind: str, run: _Run, start_ns: int, end_ns: int) -> Events:
        after, until = np.searchsorted(run.marks, [start_ns, end_ns]).tolist()
        first, last = max(after - 1, 0) * MARK_EVERY, min(until * MARK_EVERY, run.rows)
        columns = {}
        for index, name in enumerate(self._empty[kind].columns):
            self._file.seek(run.offset + 8 * (index * run.rows + first))
            columns[name] = np.frombuffer(self._file.read(8 * (last - first)), np.int64)
        low, high = np.searchsorted(columns["time"], [start_ns, end_ns]).tolist()
        # A copy, so that the rest of what was read is freed.
        return Events(**columns)[np.arange(low, high)]
