"""Writes a recording's rows into its capture while the recording goes on."""

import os
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpugauge.backends.cuda import driver
from gpugauge.capture.host import rank_and_world_size
from gpugauge.capture.writer import SourceWriter
from gpugauge.columns.arrow import UNKNOWN, column, integers, labels_from, nullable
from gpugauge.model.errors import GaugeError
from gpugauge.model.source import Source
from gpugauge.model.tables import LABEL, SCHEMAS, TABLES, Batch

PART_EVERY_NS = 900_000_000
_OTHER_RECORDERS = (
    "For an AMD GPU under ROCm, record with `rocprofv3 --kernel-trace` or torch.profiler, and `gpugauge "
    "summary` reads their traces. Graphics work is seen by `gpugauge run` on Linux, for Vulkan and OpenGL. "
    "gg.record sees it only with on=gg.OpenGL(), on=gg.Vulkan(...) or on=gg.WebGPU(...)."
)
# By capture: the closed writers whose rows are still to be dropped as they grow older than their `keep_ns`.
_expiring: defaultdict[Path, list["LiveWriter"]] = defaultdict(list)
_expiry = threading.Lock()  # a collector may write several sources at once


class LiveWriter:
    """Takes times on the clock of `time.perf_counter_ns`, and stores them from the source's origin.

    A `lazy` one leaves no trace until it has rows, so that a program's many helper processes do not.
    """

    def __init__(self, root: Path, source: Source, lazy: bool = False) -> None:
        self.source = source
        self.origin_ns = source.clock.origin_ns if source.clock else 0
        self._root, self._flushed_ns = root, 0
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

    def flush_if_due(self, until_ns: int, anyway: bool = False) -> bool:
        """Flush if the last time is about a second ago. Gives whether it did."""
        if is_due := anyway or time.perf_counter_ns() - self._flushed_ns >= PART_EVERY_NS:
            self._flushed_ns = time.perf_counter_ns()
            self.flush(until_ns)
        return is_due

    def abandon(self, error: Exception, until_ns: int) -> None:
        """Report a fault, and close the source as incomplete, as far as that still works."""
        cause = report_fault(error)
        self.source.warnings.append(f"The recording ended early: {cause}")
        self.source.no_work_reason = None if self.rows["work"] else cause
        with suppress(Exception):
            self.begin()
            self.close(until_ns, complete=False)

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
        # A graphics layer counts more calls than it stores.
        source.api_calls = max(source.api_calls or 0, rows["calls"])
        if source.rank is None and source.pid == os.getpid():
            source.rank, source.world_size = rank_and_world_size()


def batch_of(table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Batch:
    """Some columns of a table, from rows in which None is null."""
    values = list(zip(*rows, strict=True)) or [()] * len(columns)
    types = (SCHEMAS[table].field(name).type for name in columns)
    return Batch(table, pa.table(dict(zip(columns, map(_column, values, types), strict=True))))


def _column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """An Arrow array of Python values. `pa.array` would import pandas, and slow the running program."""
    missing = np.array([value is None for value in values], np.bool_)
    if kind == LABEL:
        return labels_from(np.arange(len(values)), values)
    if pa.types.is_binary(kind):
        return pa.nulls(len(values), kind) if missing.all() else pa.array(values, kind)
    dtype = "float64" if pa.types.is_floating(kind) else str(kind)  # numpy knows the others by Arrow's names
    return column(np.array([value or 0 for value in values], dtype), missing)


def no_work_reason() -> str:
    """For a recording that has heard of no work from any API."""
    if driver.is_installed():
        return f"The program launched no CUDA work while it was recorded. {_OTHER_RECORDERS}"
    return f"This machine has no NVIDIA driver, so there was no CUDA work to trace. {_OTHER_RECORDERS}"


def report_fault(error: Exception) -> str:
    """Tell the user that a recording has stopped, and give the cause."""
    cause = str(error) if isinstance(error, GaugeError | OSError) else repr(error)
    tell(f"the recording has stopped, and the program goes on. {cause}")
    return cause


def tell(message: str) -> None:
    with suppress(OSError, ValueError):  # stderr may lie on the disk that is full
        print(f"gpugauge: {message}", file=sys.stderr, flush=True)
