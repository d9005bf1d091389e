"""Sorts rows by time in bounded memory: they go in in any order, and come out by windows of time."""

import mmap
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, integers

# The time of one row in this many stays in memory, to choose the windows by.
ROWS_PER_SAMPLE = 64


class _Run(NamedTuple):
    """Some rows in the temporary file, sorted by time."""

    place: slice
    samples_ns: Ints
    last_ns: int


class Spool:
    """Holds the rows of several tables in memory, or all in a temporary file once they exceed `most_rows`.

    `time` names the column to sort by.
    """

    def __init__(self, most_rows: int | None, time: str) -> None:
        self._most_rows, self._time, self._rows = most_rows, time, 0
        self.held: defaultdict[str, list[pa.Table]] = defaultdict(list)  # what is still in memory
        self._runs: defaultdict[str, list[_Run]] = defaultdict(list)
        self._file: BinaryIO | None = None

    def add(self, table: str, rows: pa.Table) -> None:
        self.held[table].append(rows)
        self._rows += len(rows)
        if self._most_rows is not None and self._rows > self._most_rows:
            for name in list(self.held):
                for part in filter(len, self.held.pop(name)):
                    self._store(name, part)

    def edges(self, tables: Iterable[str], rows_between: int) -> list[int]:
        """Rising times with about so many of these tables' rows between them. Empty if all is in memory."""
        samples = [run.samples_ns for table in tables for run in self._runs[table]]
        step = max(1, rows_between // ROWS_PER_SAMPLE)
        return sorted(set(np.sort(np.concatenate(samples))[step::step].tolist())) if samples else []

    def take(self, table: str, from_ns: int, to_ns: int) -> list[pa.Table]:
        """The rows with from_ns <= time < to_ns. If all is in memory, it gives all and forgets them."""
        wanted = [run for run in self._runs[table] if run.last_ns >= from_ns and run.samples_ns[0] < to_ns]
        if not wanted or self._file is None:
            return self.held.pop(table, [])
        # Pages count as memory for as long as they are mapped, so each window has a mapping of its own.
        self._file.flush()
        mapped, found = pa.py_buffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)), []
        for run in wanted:
            rows = pa.ipc.open_stream(mapped[run.place]).read_all()
            first, end = np.searchsorted(integers(rows[self._time]), [from_ns, to_ns])
            found.append(rows.slice(first, end - first))
        return found

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _store(self, table: str, rows: pa.Table) -> None:
        time = integers(rows[self._time])
        if (time[1:] < time[:-1]).any():
            order = np.argsort(time, kind="stable")
            rows, time = rows.take(column(order)), time[order]
        self._file = self._file or tempfile.TemporaryFile(prefix="gpugauge-")  # noqa: SIM115
        offset = self._file.tell()
        with pa.ipc.new_stream(self._file, rows.schema) as writer:
            writer.write_table(rows.combine_chunks())
        place = slice(offset, self._file.tell())
        self._runs[table].append(_Run(place, time[::ROWS_PER_SAMPLE].copy(), int(time[-1])))
