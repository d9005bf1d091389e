"""Puts a recording's rows into its capture."""

import os
import threading
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from gpugauge.capture.host import rank_and_world_size
from gpugauge.capture.writer import SourceWriter
from gpugauge.columns.arrow import UNKNOWN, column, integers, nullable
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS, TABLES, Batch

# By capture: the closed sinks whose rows are still to be dropped as they grow older than their `keep_ns`.
_expiring: defaultdict[Path, list["Sink"]] = defaultdict(list)
_expiry = threading.Lock()  # a collector may write several sinks at once


class Sink:
    """Takes times on the clock of `time.perf_counter_ns`, and stores them from the source's origin.

    A `lazy` one leaves no trace until it has rows, so that a program's many helper processes do not.
    """

    def __init__(self, root: Path, source: Source, lazy: bool = False) -> None:
        self.source = source
        self.origin_ns = source.clock.origin_ns if source.clock else 0
        self._root = root
        self._writing = threading.RLock()  # a collector writes from more than one thread
        self._writer = None if lazy else SourceWriter(root, source)

    @property
    def rows(self) -> Counter[str]:
        return self._writer.rows_written if self._writer else Counter()

    def write(self, batch: Batch) -> None:
        table, rows = batch
        if not len(rows):
            return
        for place, name in enumerate(rows.column_names):
            if name in TABLES[table].moments:
                rows = rows.set_column(place, name, nullable(integers(rows[name], UNKNOWN), self.origin_ns))
        if "pid" in SCHEMAS[table].names:
            rows = rows.append_column("pid", column(np.full(len(rows), self.source.pid)))
        with self._writing:
            self.begin().write(Batch(table, rows))

    def begin(self) -> SourceWriter:
        """Put the source into the capture, even if it gets no rows."""
        self._writer = self._writer or SourceWriter(self._root, self.source)
        return self._writer

    def flush(self, until_ns: int) -> None:
        with self._writing:
            if self._writer is not None:
                self._update(until_ns)
                self._expire_others(until_ns)
                self._writer.flush()

    def close(self, until_ns: int, complete: bool) -> None:
        if self._writer is not None:
            self._update(until_ns)
            self._expire_others(until_ns)
            self._writer.close(complete)
            if self.source.keep_ns:
                _expiring[self._root].append(self)

    def _expire_others(self, now_ns: int) -> None:
        """Only a source with GPU work moves the window on, so that a crashed program's last rows stay."""
        if not (self.source.keep_ns and self.rows["work"]):
            return
        with _expiry:
            closed = _expiring[self._root]
            for other in closed.copy():
                if other.begin().expire(now_ns - other.origin_ns):
                    closed.remove(other)
                    counts = (self.source.dropped_sources, other.source.dropped_sources, 1)
                    self.source.dropped_sources = sum(count or 0 for count in counts)

    def _update(self, until_ns: int) -> None:
        source, rows = self.source, self.rows
        source.window_end_ns = max(until_ns - self.origin_ns, source.window_start_ns or 0)
        source.records, source.frames = rows.total(), rows["frames"]
        source.api_calls = max(
            source.api_calls or 0, rows["calls"]
        )  # a graphics layer counts more than it stores
        if source.rank is None and source.pid == os.getpid():
            source.rank, source.world_size = rank_and_world_size()
