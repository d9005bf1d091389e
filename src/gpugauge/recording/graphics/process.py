"""Turns the records of one process's layers into rows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import Any

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrow import column, labels, labels_by
from gpugauge.columns.codes import Numbering
from gpugauge.layers import records as r
from gpugauge.model.source import LABELS_SAMPLED, ClockPair, Device, Process, Source
from gpugauge.model.tables import LABEL, SCHEMAS, Batch
from gpugauge.recording.graphics import ranges
from gpugauge.recording.graphics.counter_totals import CounterTotals
from gpugauge.recording.graphics.ranges import Names, QueueRanges

# Work is held back until its frame ends. A program that has stopped presenting would hold it for ever.
_LONGEST_FRAME_NS = 10_000_000_000
# A program may give every label a name of its own.
_MOST_NAMES = 50_000
_NO_FRAME = -1
_ROWS = (r.RUN, r.CALL, r.FRAME)
_CALL_COLUMNS = ("name", "kind", "thread", "start_ns", "end_ns")
_FRAME_COLUMNS = (
    "id",
    "stream",
    "start_ns",
    "end_ns",
    "cpu_busy_ns",
    "cpu_wait_ns",
    "sync_interval",
    "slowed",
)


@dataclass
class _Frame:
    """The work of a frame, or of one submission outside frames."""

    names: Names
    runs: list[tuple[int, int, int, list[int]]] = field(default_factory=list)  # queue, thread, submit, ranges
    counters: dict[int, CounterTotals] = field(default_factory=dict)  # by device
    id: int = _NO_FRAME


class ProcessRows:
    """Takes records in order. Times stay on the clock of `time.perf_counter_ns`."""

    def __init__(self) -> None:
        self._facts: dict[str, Any] = {}
        self._apis: dict[str, str] = {}
        self._devices: list[Device] = []
        self._warnings: list[str] = []
        self._counters: dict[str, r.Record] = {}
        self._totals: r.Record = (0, 0, 0, 0)
        self._queues: dict[int, QueueRanges] = {}
        self._names = Names()
        self.begin(0)

    def begin(self, since_ns: int) -> None:
        """Starts a source, which holds only what was submitted or begun after `since_ns`."""
        self.first_ns: int | None = None  # the edges of what the rows so far cover
        self.last_ns = self._frame_count = 0
        self._since_ns, self._totals_before = since_ns, self._totals
        self._unread_ns: list[int] = []
        self._open: dict[int, _Frame] = {}
        for queue in self._queues.values():
            queue.begin()

    def skip(self, records: Sequence[r.Record]) -> None:
        """Takes in only what later records depend on."""
        for record in records:
            if record[0] not in _ROWS:
                self._note(*record)

    def rows(self, records: Sequence[r.Record], final: bool) -> Iterator[Batch]:
        of_kind = defaultdict(list)
        self.skip(records)
        for record in records:
            of_kind[record[0]].append(record)
        if len(self._names.scopes) + len(self._names.ranges) > _MOST_NAMES:
            self._names = Names()
        done = self._add_runs([r.Run(*record[1:]) for record in of_kind[r.RUN]])
        frames = [row for record in of_kind[r.FRAME] if (row := self._end_frame(done, *record[1:]))]
        oldest_ns = perf_counter_ns() - _LONGEST_FRAME_NS
        done += [
            self._open.pop(key)
            for key, one in list(self._open.items())
            if final or one.runs[0][2] < oldest_ns
        ]
        calls = [record[1:] for record in of_kind[r.CALL] if record[4] >= self._since_ns]
        yield Batch("calls", _table("calls", _CALL_COLUMNS, calls))
        yield Batch("frames", _table("frames", _FRAME_COLUMNS, frames))
        for names in dict.fromkeys(frame.names for frame in done):
            own = [frame for frame in done if frame.names is names]
            yield Batch("work", self._work(own, names))
            if self._counters:
                yield Batch("frame_counters", self._frame_counters(own, names))

    def _note(self, kind: int, *fields: Any) -> None:
        if kind == r.FACTS and "api" in fields[0]:
            self._apis[fields[0]["api"]] = fields[0]["api_version"]
        elif kind == r.FACTS:
            self._facts |= {name: value for name, value in fields[0].items() if value is not None}
        elif kind == r.DEVICE:
            self._devices.append(Device(**fields[0]))
        elif kind == r.QUEUE:
            self._queues.setdefault(fields[0], QueueRanges(*fields[1:])).name = fields[2]
        elif kind == r.CLOCK:
            self._queues[fields[0]].calibrate(ClockPair(*fields[1:]))
        elif kind == r.COUNTERS:
            self._counters |= {counter[0]: counter for counter in fields[0]}
        elif kind == r.UNREAD:
            self._unread_ns += fields
        elif kind == r.WARNING:
            self._warnings += fields
        elif kind == r.TOTALS:
            self._totals = fields

    def _add_runs(self, runs: list[r.Run]) -> list[_Frame]:
        """Adds submissions to their frames. Gives those that have none."""
        by_queue, frameless = defaultdict(list), []
        for run in runs:
            if run.submit_ns >= self._since_ns:
                by_queue[run.queue].append(run)
        for number, own in by_queue.items():
            queue = self._queues[number]
            for run, times in zip(own, queue.times(own), strict=True):
                thread, key, submit_ns = run.thread, run.frame, run.submit_ns
                frame = (None if key is None else self._open.get(key)) or _Frame(self._names)
                if key is None:
                    frameless.append(frame)
                else:
                    self._open[key] = frame
                totals = frame.counters.setdefault(queue.device, CounterTotals()) if self._counters else None
                frame.runs.append((number, thread, submit_ns, queue.ranges(run, times, frame.names, totals)))
                self._cover(submit_ns, max(submit_ns, *times))
        return frameless

    def _end_frame(
        self,
        done: list[_Frame],
        key: int | None,
        stream: str,
        start_ns: int | None,
        end_ns: int,
        *figures: Any,
    ) -> tuple[Any, ...] | None:
        """Moves a frame's work to `done`, and gives its row. The first present only begins a frame."""
        frame = self._open.pop(key, None) if key is not None else None
        done += [frame] if frame else []
        if start_ns is None or start_ns < self._since_ns:
            return None
        number, self._frame_count = self._frame_count, self._frame_count + 1
        if frame:
            frame.id = number
        self._cover(start_ns, end_ns)
        busy_ns = None if figures[0] is None else max(end_ns - start_ns - figures[0], 0)
        return number, stream, start_ns, end_ns, busy_ns, *figures

    def _cover(self, start_ns: int, end_ns: int) -> None:
        self.first_ns, self.last_ns = min(self.first_ns or start_ns, start_ns), max(self.last_ns, end_ns)

    def _work(self, frames: list[_Frame], names: Names) -> pa.Table:
        runs = [(frame.id, self._queues[run[0]].device, *run) for frame in frames for run in frame.runs]
        found = np.array([value for run in runs for value in run[-1]], np.int64).reshape(-1, ranges.FIELDS)
        counts = [len(run[-1]) // ranges.FIELDS for run in runs]
        shared = np.repeat(np.array([run[:-1] for run in runs], np.int64), counts, axis=0)
        order = np.lexsort(
            (found[:, ranges.SCOPE], found[:, ranges.KIND], -found[:, ranges.END], found[:, ranges.START])
        )
        (frame, device, queue, thread, submit_ns), found = shared[order].T, found[order].T
        rows = {
            "device": column(device),
            "queue": labels_by(queue, lambda number: self._queues[number].name),
            "thread": column(thread),
            "name": labels_by(found[ranges.NAME], names.ranges.keys.__getitem__),
            "kind": labels(found[ranges.KIND], ranges.KINDS),
            "frame": column(frame, frame == _NO_FRAME),
            "submit_ns": column(submit_ns),
            "start_ns": column(found[ranges.START]),
            "end_ns": column(found[ranges.END]),
        }
        return pa.table(rows | names.scopes.columns(found[ranges.SCOPE], "scope"))

    def _frame_counters(self, frames: list[_Frame], names: Names) -> pa.Table:
        combine, rows, scopes = {name: counter[4] for name, counter in self._counters.items()}, [], []
        for frame in frames:
            number = None if frame.id == _NO_FRAME else frame.id
            for device, totals in frame.counters.items():
                start_ns = totals.start_ns or frame.runs[0][2]
                shared = number, device, start_ns, max(totals.end_ns, start_ns)
                for (scope, in_pass), counter, value in totals.totals(names.scopes, combine):
                    name = None if in_pass is None else names.ranges.keys[in_pass]
                    stored = (None, value) if isinstance(value, bytes) else (value, None)
                    rows.append((*shared, name, counter, *stored))
                    scopes.append(scope)
        table = _table(
            "frame_counters",
            ("frame", "device", "start_ns", "end_ns", "render_pass", "counter", "value", "report"),
            rows,
        )
        paths = names.scopes.columns(np.array(scopes, np.int64), "scope")
        return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | paths)

    def counters(self) -> Batch:
        """The descriptions of the counters that were read."""
        rows = [counter[:4] for counter in self._counters.values()]
        return Batch("counters", _table("counters", ("name", "group", "unit", "description"), rows))

    def describe(self, source: Source) -> None:
        for name, value in self._facts.items():
            setattr(source, name, value)
        source.processes = [Process(source.pid, source.program)] if source.pid else []
        source.devices, source.warnings = self._devices[:], self._warnings[:]
        source.api, source.api_version = (
            ", ".join(texts) or None for texts in (self._apis, self._apis.values())
        )
        clock = next((queue.clock for queue in self._queues.values() if queue.clock), None)
        if clock and source.clock:
            source.clock.calibration = list(clock.pairs)
        calls, lost, timed, skipped = (
            now - then for now, then in zip(self._totals, self._totals_before, strict=True)
        )
        # Submissions that were still unread at the end lie beyond what the rows cover, and are no loss.
        unread = sum(submit_ns < self.last_ns or not self.last_ns for submit_ns in self._unread_ns)
        source.api_calls, source.lost = (
            calls,
            lost + unread + sum(queue.lost for queue in self._queues.values()),
        )
        if skipped:
            source.flags = [LABELS_SAMPLED]
            noun = "frames" if self._frame_count else "submissions"
            source.warnings.append(
                f"Labels were timed in {timed:,} of {timed + skipped:,} {noun}, since so many would have "
                f"slowed the program. Their totals cover only those. Passes and {noun} were all timed."
            )


def _table(name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> pa.Table:
    """Some columns of a table, from rows in which None is null."""
    values = list(zip(*rows, strict=True)) or [()] * len(columns)
    types = (SCHEMAS[name].field(each).type for each in columns)
    return pa.table(dict(zip(columns, map(_column, values, types), strict=True)))


def _column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    missing = np.array([value is None for value in values], np.bool_)
    if missing.all():
        return pa.nulls(len(values), kind)
    if kind == LABEL:
        texts: Numbering[str] = Numbering()
        return labels(np.array([-1 if text is None else texts.number(text) for text in values]), texts.keys)
    if pa.types.is_binary(kind):
        return pa.array(values, kind)
    return column(np.array([value or 0 for value in values], kind.to_pandas_dtype()), missing)
