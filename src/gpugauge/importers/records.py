"""The rows of a profiler's trace. They come in no useful order, so they wait here to be joined."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpugauge.attribution.attributor import Attributor
from gpugauge.attribution.ranges import STILL_OPEN
from gpugauge.columns.arrays import Bools
from gpugauge.columns.arrow import UNKNOWN, column, integers, label_codes, nullable, with_columns
from gpugauge.columns.labelling import relabelled
from gpugauge.model.errors import InputError
from gpugauge.model.source import Clock, Device, Process, Source
from gpugauge.model.tables import LABEL, SCHEMAS, TABLES, Batch, conform
from gpugauge.timeline.intervals import busy_by_group

_BATCH_ROWS = 1 << 17
# Drivers write 0 for a time that they missed. It stands out if the clock has run this long otherwise.
_LONG_RUNNING_NS = 10**12
_I64 = pa.int64()
_RANGE = pa.schema({"pid": _I64, "thread": _I64, "name": LABEL, "start_ns": _I64, "end_ns": _I64})
_CALL = _RANGE.append(pa.field("correlation", _I64))
_OPERATOR = _RANGE.append(pa.field("shapes", LABEL))
_COLUMNS = {"work": SCHEMAS["work"], "calls": _CALL, "annotations": _RANGE, "ops": _OPERATOR}
_LEAST_WORK = _CALL.append(pa.field("submit_ns", _I64))


class Records:
    """Four tables, with times on the trace's own clock.

    `work` takes the columns of the capture's table. `calls`, `annotations` and `ops` take pid, thread, name,
    start_ns and end_ns, and `calls` also the correlation id that a call shares with its work.
    """

    def __init__(self) -> None:
        self._tables: defaultdict[str, list[pa.Table]] = defaultdict(list)
        self._untimed: Counter[str] = Counter()
        self._devices: set[int] = set()
        self._pids: set[int] = set()
        self._earliest_ns = 0

    def add(self, table: str, rows: pa.Table) -> None:
        """Rows without a start, or that end before it, are counted as lost."""
        try:
            rows = conform(rows, pa.schema(map(_COLUMNS[table].field, rows.column_names)))
        except pa.ArrowInvalid as error:
            raise InputError(f"A record holds a number that no GPU gives: {error}.") from None
        start, end = integers(rows["start_ns"], UNKNOWN), integers(rows["end_ns"], UNKNOWN)
        timed = (start != UNKNOWN) & (end >= start)
        rows = self._only(timed, table, rows)
        if (stamped := timed & (start != 0)).any():
            earliest_ns = int(start[stamped].min())
            self._earliest_ns = min(earliest_ns, self._earliest_ns or earliest_ns)
        for name, seen in (("device", self._devices), ("pid", self._pids)):
            if name in rows.column_names:
                seen.update(rows[name].unique().drop_null().to_pylist())
        self._tables[table].append(rows)

    def take(self, table: str) -> pa.Table:
        """Remove and return all rows of a table."""
        least = {"work": _LEAST_WORK, "calls": _CALL}.get(table, _RANGE)
        parts = [least.empty_table(), *self._tables.pop(table, [])]
        return pa.concat_tables(parts, promote_options="default").unify_dictionaries()

    def devices(self) -> list[int]:
        """Those that have work."""
        return sorted(self._devices)

    def batches(self, source: Source) -> Iterator[Batch]:
        """The joined rows, with times that count from the earliest.

        Sets the source's counts, origin and window, and drops its devices and processes that have no rows.
        """
        work, calls, annotations, ops = map(self._stamped, _COLUMNS)
        self._describe(source)
        origin_ns = _set_origin(source, work, calls, annotations, ops)
        if len(self._pids) == 1:
            work = with_columns(work, pid=work["pid"].fill_null(*self._pids))
        attributor = Attributor()
        source.api_calls = len(calls) or None
        yield from _from_origin("calls", attributor.add_calls(calls), origin_ns)
        attributor.add_ranges(annotations)
        attributor.add_ranges(with_columns(ops, operator=column(np.ones(len(ops), np.bool_))))
        del calls, annotations, ops
        work = attributor.attribute(work)
        if len(self._pids) > 1 and len(work):
            work = with_columns(work, queue=_queues_by_process(work))
        for table, rows in attributor.retire(STILL_OPEN):
            if table == "frames" and len(rows):
                source.frames, rows = len(rows), with_columns(rows, gpu_busy_ns=_busy_ns(work, len(rows)))
            yield from _from_origin(table, rows, origin_ns)
        yield from _from_origin("work", work, origin_ns)

    def _stamped(self, table: str) -> pa.Table:
        rows = self.take(table)
        if self._earliest_ns < _LONG_RUNNING_NS:
            return rows
        return self._only(integers(rows["start_ns"]) != 0, table, rows)

    def _only(self, timed: Bools, table: str, rows: pa.Table) -> pa.Table:
        if timed.all():
            return rows
        self._untimed[table] += int((~timed).sum())
        return rows.filter(timed)

    def _describe(self, source: Source) -> None:
        devices = {device.index: device for device in source.devices}
        source.devices = [devices.get(index, Device(index=index)) for index in self.devices()]
        names = {process.pid: process.name for process in source.processes}
        source.processes = [Process(pid, names.get(pid)) for pid in sorted(self._pids)]
        if len(source.processes) == 1:
            source.pid, source.program = source.processes[0].pid, source.processes[0].name
        if self._untimed:
            source.lost = (source.lost or 0) + self._untimed.total()
            source.warnings.append(
                f"{source.file} has records without a valid start and end time. They were left out: "
                f"{self._untimed.total():,} in all, of which {self._untimed['work']:,} are GPU work."
            )


def _busy_ns(work: pa.Table, steps: int) -> pa.Array:
    """For each step. Without launches there is no telling which step a piece of work belongs to."""
    frame = integers(work["frame"])
    start, end = (integers(work[edge])[frame >= 0] for edge in ("start_ns", "end_ns"))
    return column(busy_by_group(frame[frame >= 0], start, end, steps), np.full(steps, not len(start)))


def _queues_by_process(work: pa.Table) -> pa.Array:
    """Each process numbers its own streams, so on a shared GPU a queue's name has to tell them apart."""
    pids, process = np.unique(integers(work["pid"]), return_inverse=True)
    device, known = integers(work["device"]), pids[process] >= 0
    if len(np.unique((device * len(pids) + process)[known])) == len(np.unique(device[known])):
        return work["queue"]
    codes, names = label_codes(work["queue"])

    def name(key: int) -> str:
        code, pid = key // len(pids), pids[key % len(pids)]
        return names[code] if pid < 0 else f"{names[code]} (pid {pid})"

    return relabelled(pa.array(codes * len(pids) + process, mask=codes < 0), name)


def _set_origin(source: Source, work: pa.Table, *host: pa.Table) -> int:
    starts = [work["start_ns"], work["submit_ns"].drop_null(), *(rows["start_ns"] for rows in host)]
    origin_ns = min((int(integers(times).min()) for times in starts if len(times)), default=0)
    if len(work):
        # Before its first row the GPU may have been busy with work that was launched before the trace began.
        source.window_start_ns = int(integers(work["start_ns"]).min()) - origin_ns
        source.window_end_ns = int(integers(work["end_ns"]).max()) - origin_ns
    source.clock = source.clock or Clock()
    source.clock.origin_ns += origin_ns
    if source.clock.origin_unix_ns is not None:
        source.clock.origin_unix_ns += origin_ns
    return origin_ns


def _from_origin(table: str, rows: pa.Table, origin_ns: int) -> Iterator[Batch]:
    for first in range(0, len(rows), _BATCH_ROWS):
        part = rows.slice(first, _BATCH_ROWS)
        moments = set(TABLES[table].moments).intersection(part.column_names)
        shifted = {name: nullable(integers(part[name], UNKNOWN), origin_ns) for name in moments}
        yield Batch(table, with_columns(part, **shifted))
