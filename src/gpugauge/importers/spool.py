"""Tables that may not fit in memory. Their rows go in in any order, and come out by windows of time."""

import mmap
import tempfile
from collections import defaultdict
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, integers

# Of the starts of the rows, one in this many is kept, to choose the windows by.
_ROWS_PER_SAMPLE = 64


class _Stored(NamedTuple):
    """Where some rows lie in the file, in order of start."""

    place: slice
    first_ns: int
    last_ns: int


class Spool:
    """Holds rows in memory up to `most_rows` of them, and beyond that in a temporary file."""

    def __init__(self, most_rows: int | None) -> None:
        self._most_rows, self._rows = most_rows, 0
        self.held: defaultdict[str, list[pa.Table]] = defaultdict(list)
        self._stored: defaultdict[str, list[_Stored]] = defaultdict(list)
        self._samples: list[Ints] = []
        self._file: BinaryIO | None = None

    def add(self, table: str, rows: pa.Table) -> None:
        self.held[table].append(rows)
        self._rows += len(rows)
        if self._most_rows is not None and self._rows > self._most_rows:
            for name in list(self.held):
                for part in self.held.pop(name):
                    self._store(name, part)

    def edges(self, rows_between: int) -> list[int]:
        """Rising times that have about so many stored rows between them. None while all is in memory."""
        step = max(1, rows_between // _ROWS_PER_SAMPLE)
        edges: list[int] = np.sort(np.concatenate([np.empty(0, np.int64), *self._samples]))[
            step::step
        ].tolist()
        return edges

    def take(self, table: str, from_ns: int, to_ns: int) -> list[pa.Table]:
        """The stored rows with from_ns <= start < to_ns, or else all that are in memory."""
        wanted = [part for part in self._stored[table] if part.first_ns < to_ns and part.last_ns >= from_ns]
        if not wanted or self._file is None:
            return self.held.pop(table, [])
        # Pages count as memory for as long as they are mapped, so each window has a mapping of its own.
        self._file.flush()
        mapped, found = pa.py_buffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)), []
        for part in wanted:
            rows = pa.ipc.open_stream(mapped[part.place]).read_all()
            first, end = np.searchsorted(integers(rows["start_ns"]), [from_ns, to_ns])
            found.append(rows.slice(first, end - first))
        return found

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _store(self, table: str, rows: pa.Table) -> None:
        start = integers(rows["start_ns"])
        if not len(start):
            return
        if (start[1:] < start[:-1]).any():
            order = np.argsort(start, kind="stable")
            rows, start = rows.take(column(order)), start[order]
        self._file = self._file or tempfile.TemporaryFile(prefix="gpugauge-")  # noqa: SIM115
        offset = self._file.tell()
        with pa.ipc.new_stream(self._file, rows.schema) as writer:
            writer.write_table(rows.combine_chunks())
        self._stored[table].append(_Stored(slice(offset, self._file.tell()), int(start[0]), int(start[-1])))
        self._samples.append(start[::_ROWS_PER_SAMPLE].copy())
