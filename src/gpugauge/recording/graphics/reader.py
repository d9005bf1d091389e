"""Reads the graphics layers of one process: its Vulkan and OpenGL work, calls and presents."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import numpy as np

from gpugauge.attribution.attributor import Attributor
from gpugauge.attribution.ranges import STILL_OPEN
from gpugauge.columns.arrow import with_columns
from gpugauge.layers import records as r
from gpugauge.model.source import LABELS_SAMPLED, ClockPair, Device, Source
from gpugauge.model.tables import Batch
from gpugauge.recording.graphics.layouts import Layouts, QueueState
from gpugauge.recording.graphics.work import (
    COUNTER_COLUMNS,
    NO_FRAME,
    Queue,
    Submission,
    Work,
    counter_rows,
    work_rows,
)
from gpugauge.recording.writer import batch_of

# Work is held back until its frame ends. A program that has stopped presenting would hold it for ever.
_LONGEST_FRAME_NS = 10_000_000_000
# Nor may scopes wait for ever for a submission that is never read back.
_LONGEST_UNREAD_NS = 30_000_000_000
# A program may give every label a name of its own.
_MOST_NAMES = 50_000
_NO_WORK = "The program used {}, but gave the GPU no work through it while it was recorded."
_NO_TIMES = "The program gave the GPU work through {}, but the driver delivered no usable timestamps."
_CALL_COLUMNS = ("name", "kind", "thread", "start_ns", "end_ns")
_FRAME_COLUMNS = (
    "id", "cpu_busy_ns", "stream", "start_ns", "end_ns", "cpu_wait_ns", "cpu_run_ns", "sync_interval",
    "slowed",
)  # fmt: skip


class LayerReader:
    """Makes rows between `begin` and `stop`, in rounds of `take` and then `rows`. At other times, `skip`.

    Times are on the clock of `time.perf_counter_ns`.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._ring = path, r.Ring(path)
        self.pid, self.opened_ns = map(int, path.stem.split("-"))
        self.devices: list[Device] = []
        self._waiting: deque[tuple[int, int, list[r.Record]]] = deque()  # when read, settled until, and what
        self._facts: dict[str, Any] = {}
        self._apis: dict[str, str] = {}
        self._warnings: list[str] = []
        self._counters: dict[str, r.Record] = {}
        self._totals: r.Record = (0, 0, 0, 0)
        self._unread_ns: list[int] = []
        self._queues: dict[int, Queue] = {}
        self._layouts = Layouts()

    def has_ended(self) -> bool:
        return not self._ring.has_writer()

    def release(self) -> None:
        self._ring.close()
        self.path.unlink()

    def begin(self, attributor: Attributor, start_ns: int) -> None:
        """Make rows of what is submitted or begun from `start_ns` on."""
        self.first_ns = self.last_ns = 0  # the edges of what the rows so far cover, if there are any
        self._frame_count = self._lost = self._presented_ns = 0
        self.covered_ns = start_ns  # all work that was submitted before this, and its frame, has been taken
        self._attributor, self._window = attributor, range(start_ns, STILL_OPEN)
        self._totals_before, self._unread_ns = self._totals, []
        self._open: dict[int, Work] = {}  # by the layer's number for its frame
        self._done: list[Work] = []
        self._calls: list[r.Record] = []
        for queue in self._queues.values():
            queue.state = QueueState()

    def stop(self, stop_ns: int) -> None:
        self._window = range(self._window.start, stop_ns)

    def skip(self) -> None:
        self._sort(self._ring.read())

    def take(self, read_before_ns: int) -> None:
        """Read the ring, and take in what had been read before this time. Presents go to the attributor."""
        settled_ns, records = self._ring.settled_ns(), self._ring.read()
        self._waiting.append((now_ns := perf_counter_ns(), settled_ns, records))
        settled_ns, records = self.covered_ns, []
        while self._waiting and self._waiting[0][0] < read_before_ns:
            _, settled_ns, more = self._waiting.popleft()
            records += more
        of_kind = self._sort(records)
        if len(self._layouts.scopes) + len(self._layouts.names) > _MOST_NAMES:
            self._layouts = Layouts()
        self._add_runs(list(map(r.Run._make, of_kind[r.RUN])))
        self._calls += [call for call in of_kind[r.CALL] if call[3] in self._window]
        frames = [row for fields in of_kind[r.FRAME] if (row := self._end_frame(*fields))]
        self._attributor.frames.ranges.add(batch_of("frames", _FRAME_COLUMNS, frames).rows)
        for key, work in list(self._open.items()):
            if read_before_ns == STILL_OPEN or work.submissions[0].run.submit_ns < now_ns - _LONGEST_FRAME_NS:
                self._done.append(self._open.pop(key))
        held_ns = [work.submissions[0].run.submit_ns for work in self._open.values()]
        held_ns += [self._presented_ns] * (self._presented_ns > now_ns - _LONGEST_FRAME_NS)
        self.covered_ns = max(min([settled_ns, *held_ns]), now_ns - _LONGEST_UNREAD_NS, self.covered_ns)

    def rows(self, has_scopes: bool, final: bool) -> Iterator[Batch]:
        """The rows of what was taken. If the program `has_scopes` or marks frames, its work gets those."""
        (calls, self._calls), (done, self._done) = (self._calls, []), (self._done, [])
        yield batch_of("calls", _CALL_COLUMNS, calls)
        for work in done:
            work.frame = work.frame if work.frame < self._attributor.frames.marked_from_id else NO_FRAME
        for layouts in dict.fromkeys(work.layouts for work in done):
            own = [work for work in done if work.layouts is layouts]
            ranges, lost = work_rows(own, layouts)
            self._lost += lost
            yield Batch("work", self._attributor.attribute(ranges, final) if has_scopes else ranges)
            if self._counters:
                yield self._frame_counters(own, layouts)

    def _sort(self, records: Sequence[r.Record]) -> dict[int, list[r.Record]]:
        """Notes what later records depend on. Gives the fields of those that make rows, by their kind."""
        rows: dict[int, list[r.Record]] = {r.RUN: [], r.FRAME: [], r.CALL: []}
        for record in records:
            if (kind := record[0]) in rows:
                rows[kind].append(record[1:])
            elif kind == r.TOTALS:
                self._totals = record[1:]
            else:
                self._note(*record)
        return rows

    def _note(self, kind: int, first: Any, *fields: Any) -> None:
        if kind == r.FACTS and "api" in first:
            self._apis[first["api"]] = first["api_version"]
        elif kind == r.FACTS:
            self._facts |= {name: value for name, value in first.items() if value is not None}
        elif kind == r.DEVICE:
            self.devices.append(Device(**first))
        elif kind == r.QUEUE:
            self._queues.setdefault(first, Queue(*fields)).name = fields[1]
        elif kind == r.CLOCK:
            self._queues[first].calibrate(ClockPair(*fields))
        elif kind == r.COUNTERS:
            self._counters |= {counter[0]: counter for counter in first}
        elif kind == r.UNREAD:
            self._unread_ns.append(first)
        elif kind == r.WARNING:
            self._warnings.append(first)

    def _add_runs(self, runs: list[r.Run]) -> None:
        """Add submissions to their frames. One that has none is done."""
        by_queue = defaultdict(list)
        for run in runs:
            if run.submit_ns in self._window:
                by_queue[self._queues[run.queue]].append(run)
        for queue, own in by_queue.items():
            all_times = queue.times(own)
            for run, times in zip(own, all_times, strict=True):
                work = Work(self._layouts, [])
                if run.frame is None:
                    self._done.append(work)
                else:
                    work = self._open.setdefault(run.frame, work)
                work.submissions.append(Submission(run, queue, queue.layout(run, work.layouts), times))
            self._cover(own[0].submit_ns, max(own[-1].submit_ns, int(all_times[-1].max())))

    def _end_frame(self, key: int, *fields: Any) -> r.Record | None:
        """Give a frame's row, whose work is then done. The first present only begins a frame."""
        _, start_ns, end_ns, wait_ns, *_ = fields
        if work := self._open.pop(key, None):
            self._done.append(work)
        self._presented_ns = end_ns
        if start_ns is None or start_ns < self._window.start or end_ns not in self._window:
            return None
        number, self._frame_count = self._attributor.frames.new_id(), self._frame_count + 1
        if work:
            work.frame = number
        self._cover(start_ns, end_ns)
        return number, None if wait_ns is None else max(end_ns - start_ns - wait_ns, 0), *fields

    def _cover(self, start_ns: int, end_ns: int) -> None:
        self.first_ns, self.last_ns = min(self.first_ns or start_ns, start_ns), max(self.last_ns, end_ns)

    def _frame_counters(self, works: list[Work], layouts: Layouts) -> Batch:
        combine = {name: how for name, *_, how in self._counters.values()}
        found = [each for work in works for each in counter_rows(work, combine)]
        table, rows = batch_of("frame_counters", COUNTER_COLUMNS, [row for _, row in found])
        scopes = np.array([scope for scope, _ in found], np.int64)
        return Batch(table, with_columns(rows, **layouts.scopes.columns(scopes, "scope")))

    def counters(self) -> Batch:
        """The descriptions of the counters that were read."""
        rows = [counter[:4] for counter in self._counters.values()]
        return batch_of("counters", ("name", "group", "unit", "description"), rows)

    def no_work_reason(self) -> str | None:
        """For a source without work, unless its warnings say why."""
        reason = _NO_TIMES if self._lost or self._unread_ns or self._totals[1] else _NO_WORK
        return None if self._warnings else reason.format(", ".join(self._apis))

    def describe(self, source: Source) -> None:
        for name, value in self._facts.items():
            setattr(source, name, value)
        source.warnings = self._warnings[:]
        source.api, source.api_version = ", ".join(self._apis) or None, ", ".join(self._apis.values()) or None
        clock = next((queue.clock for queue in self._queues.values() if queue.clock), None)
        if clock and source.clock:
            source.clock.calibration = list(clock.pairs)
        source.api_calls, lost, timed, skipped = np.subtract(self._totals, self._totals_before).tolist()
        # Submissions that were still unread at the end lie beyond what the rows cover, and are no loss.
        unread = sum(submit_ns < self.last_ns or not self.last_ns for submit_ns in self._unread_ns)
        source.lost = lost + unread + self._lost
        if skipped:
            source.flags = [LABELS_SAMPLED]
            noun = "frames" if self._frame_count else "submissions"
            source.warnings.append(
                f"Labels were timed in {timed:,} of {timed + skipped:,} {noun}, since so many would have "
                f"slowed the program. Their totals cover only those. Passes and {noun} were all timed."
            )
