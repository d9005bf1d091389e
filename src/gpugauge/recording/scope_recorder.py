"""`gg.record` without a collector: this process writes its own scopes, frames and graphics work."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from time import perf_counter_ns
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa

from gpugauge.attribution.frames import MarkedFrames
from gpugauge.attribution.ranges import STILL_OPEN
from gpugauge.backends.protocols import Backend, Marking, SeesPasses
from gpugauge.capture.host import local_source
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, same_label
from gpugauge.model.names import name_pattern
from gpugauge.model.source import ONLY_SCOPES_SEEN, Source
from gpugauge.model.tables import Batch
from gpugauge.recording import timed_scopes as at
from gpugauge.recording.settings import Options
from gpugauge.recording.timed_scopes import MarkLog, TimedScopes, no_mark
from gpugauge.recording.writer import LiveWriter, no_work_reason
from gpugauge.timeline.clocks import DeviceClock

T = TypeVar("T")

_ROUND_EVERY_S = 0.25
# The program has more use for its memory than the capture has for large parts.
_PART_ROWS = 30_000
_CALIBRATION_EVERY_NS = 1_000_000_000
# Without frames, scopes poll: often enough that the markers never fill up, nor a 32-bit clock wraps twice.
_POLL_EVERY_SCOPES = 1024
_POLL_EVERY_NS = 1_000_000_000
_FRAMES_REMEMBERED = 4096  # for work that arrives later; far more than any program has in flight
_UNMODIFIED = "`gpugauge run` times all work of a Vulkan or OpenGL program, with no scopes."
_NO_SCOPES = "The program entered no gg.scope(...), and on a graphics device gg.record times only scopes{}."
_NO_COMMANDS = (
    'No scope named its command buffer or encoder, as in gg.scope("draw", commands=encoder), so none was '
    "timed on the GPU."
)
_NOT_CURRENT = "No scope was entered on a thread on which the OpenGL context was current."
_NOT_SUBMITTED = "The commands that hold the scopes' timestamps were not submitted while recording."


class ScopeRecorder:
    """Records scopes and frames alone, as on a machine without the probe. A thread of its own writes them.

    A fault, such as a full disk, ends the recording with a message, and never reaches the program.
    Times are on the clock of `time.perf_counter_ns`.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._frame_ends: deque[int] = deque()
        self._log, self._scopes = MarkLog(self._end_frame), TimedScopes()

    def prepared(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def recording_into(self, root: Path) -> Iterator[None]:
        source = local_source("recording")
        source.window_start_ns, source.lost, source.keep_ns = 0, 0, self._options.keep_ns
        writer, stopping, owner = LiveWriter(root, source), threading.Event(), os.getpid()
        self._began_ns = self._covered_ns = writer.origin_ns  # the rows so far are complete between these
        self._frames = MarkedFrames(self._began_ns, remembered=_FRAMES_REMEMBERED)
        thread = threading.Thread(target=self._write, args=(writer, stopping), name="gpugauge", daemon=True)
        if not self._options.light:
            self._log.start()
        thread.start()
        try:
            yield
        finally:
            if os.getpid() == owner:  # and not a child that the program forked
                try:
                    self._stop()
                finally:
                    stopping.set()
                    thread.join()

    def _stop(self) -> None:
        self._log.stop()

    def _end_frame(self) -> None:
        self._frame_ends.append(perf_counter_ns())

    def _write(self, writer: LiveWriter, stopping: threading.Event) -> None:
        final, flushed_rows = False, 0
        try:
            while not final:
                final = stopping.wait(_ROUND_EVERY_S)
                for batch in self._rows(writer.source, final):
                    writer.write(batch)
                if final:
                    writer.close(perf_counter_ns(), complete=True)
                elif writer.flush_if_due(self._covered_ns, writer.rows.total() - flushed_rows >= _PART_ROWS):
                    flushed_rows = writer.rows.total()
        except Exception as error:
            self._log.stop()
            writer.abandon(error, self._covered_ns)

    def _rows(self, source: Source, final: bool) -> Iterator[Batch]:
        source.no_work_reason, self._covered_ns = no_work_reason(), perf_counter_ns()
        yield from self._host_rows(self._log.still_open() if final else [])

    def _host_rows(self, cut_short: list[tuple[tuple[str, ...], int, int, int]]) -> Iterator[Batch]:
        """The scopes and frames that have ended, and the open scopes that the recording's end cuts short."""
        # In this order, each scope finds its frame.
        closed, frame_ends = self._log.take_closed(), _emptied(self._frame_ends)
        if self._options.frame_on:
            ends = zip(closed[at.PATH :: at.FIELDS], closed[at.LEFT :: at.FIELDS], strict=True)
            matches = name_pattern(self._options.frame_on).search
            frame_ends += [left_ns for path, left_ns in ends if left_ns >= 0 and matches(path[-1])]
        now_ns = perf_counter_ns()
        closed += [field for scope in cut_short for field in (*scope, now_ns, -1)]
        self._frames.end_at(frame_ends)
        yield Batch("scopes", self._scopes.add(closed))
        yield Batch("frames", self._frames.retire(STILL_OPEN))


class MarkingBackend(Backend, Marking, Protocol):
    pass


class GraphicsRecorder(ScopeRecorder):
    """Also times each scope on an OpenGL, Vulkan or WebGPU device, with a pair of timestamps.

    Only the program's threads call the device. They leave the timestamps for the writing thread.
    """

    def __init__(self, on: MarkingBackend, options: Options) -> None:
        super().__init__(options)
        self._on, self._resources, self._polling = on, ExitStack(), threading.RLock()
        self._fault: Exception | None = None
        self._arrived: deque[Ints] = deque()
        self._lost = self._work_count = 0

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Holds the device's timestamps, or raises if it has none."""
        self._device, self._api, owner = self._on.describe(), self._on.api(), os.getpid()
        self._marker = self._resources.enter_context(self._on.marker())
        try:
            self._clock = DeviceClock(self._marker.calibrate())
            self._log.mark, self._log.catch_up = self._marker.mark, self._catch_up
            self._log.scopes_left = _POLL_EVERY_SCOPES
            if isinstance(self._marker, SeesPasses):
                self._marker.on_pass = self._log.begin_pass
            self._submitter, self._polled_ns = threading.current_thread(), perf_counter_ns()
            yield
        finally:
            if os.getpid() == owner:
                self._release()

    def _stop(self) -> None:
        super()._stop()
        with self._polling:
            try:
                self._poll(wait=True)
            finally:
                self._release()

    def _release(self) -> None:
        if not hasattr(self, "_marker"):
            return
        self._log.mark = no_mark
        del self._marker  # the program may keep its `Recording`, and must not keep our memory on the device
        try:
            self._resources.close()
        except Exception as error:
            self._fault = self._fault or error

    def _end_frame(self) -> None:
        super()._end_frame()
        self._submitter = threading.current_thread()
        self._poll(wait=False)

    def _catch_up(self) -> None:
        # Only WebGPU takes commands from any thread at any time.
        if threading.current_thread() is self._submitter or self._on.name == "webgpu":
            self._poll(wait=False)

    def _poll(self, wait: bool) -> None:
        with self._polling:
            if self._log.mark is no_mark or self._fault:
                return
            self._log.scopes_left, self._polled_ns = _POLL_EVERY_SCOPES, perf_counter_ns()
            try:
                self._take_arrivals(wait)
            except Exception as error:
                self._fault = error
                self._log.stop()

    def _take_arrivals(self, wait: bool) -> None:
        # Before the poll, which may give the device work, and at the end after it, when it has none.
        if not wait and self._polled_ns - self._clock.pairs[-1].host_ns >= _CALIBRATION_EVERY_NS:
            self._clock.calibrate(self._marker.calibrate())
        timings = self._marker.poll(wait)
        if wait or timings.disjoint:
            self._clock.calibrate(self._marker.calibrate())
        self._lost += timings.lost
        if not len(timings.marks):
            return
        arrivals = np.empty((3, len(timings.marks)), np.int64)
        arrivals[at.MARK] = timings.marks
        arrivals[at.SENT_AFTER] = self._began_ns if timings.sent_after_ns is None else timings.sent_after_ns
        bounds = arrivals[at.SENT_AFTER], perf_counter_ns()
        if timings.disjoint or (times_ns := self._clock.on_host(timings.times_ns, *bounds)) is None:
            self._lost += len(timings.marks)
        else:
            arrivals[at.TIME] = times_ns
            self._arrived.append(arrivals)

    def _rows(self, source: Source, final: bool) -> Iterator[Batch]:
        # In this order, each mark finds its scope open or closed.
        fault, arrived, opened = self._fault, _emptied(self._arrived), self._log.still_open()
        open_marks, now_ns = [mark for *_, mark in opened if mark >= 0], perf_counter_ns()
        self._lost += len(open_marks) * final
        if now_ns - self._polled_ns >= _POLL_EVERY_NS:
            self._log.scopes_left = 0
        yield from self._host_rows(opened if final else [])
        scopes, first, last = self._scopes.runs(arrived, open_marks)
        self._work_count += scopes.shape[1]
        yield Batch("work", self._work(scopes, first, last, final))
        self._covered_ns = int(last[at.TIME].max(initial=self._covered_ns)) if self._work_count else now_ns
        self._describe(source)
        if fault is not None:
            raise fault

    def _work(self, scopes: Ints, first: Ints, last: Ints, final: bool) -> pa.Table:
        count = scopes.shape[1]
        submit_ns = np.maximum(scopes[at.ENTERED], first[at.SENT_AFTER])
        frame = self._frames.of(submit_ns, final)
        # A scope around many frames belongs to none of them.
        spans_many = self._frames.of(scopes[at.LEFT], final=False) > frame + 1
        rows = {
            "device": column(np.zeros(count, np.int32)),
            "queue": same_label(f"{self._api[0]} queue", count),
            "thread": column(scopes[at.THREAD]),
            **self._scopes.work_columns(scopes),
            "frame": column(frame, (frame < 0) | spans_many),
            "submit_ns": column(submit_ns),
            "start_ns": column(first[at.TIME]),
            "end_ns": column(np.maximum(first[at.TIME], last[at.TIME])),
        }
        return pa.table(rows)

    def _describe(self, source: Source) -> None:
        source.devices, (source.api, source.api_version) = [self._device], self._api
        source.flags = [ONLY_SCOPES_SEEN]
        source.lost = self._lost + self._log.refused + self._scopes.lost
        source.warnings = list(dict.fromkeys([*source.warnings, *self._log.refusals.copy().values()]))
        source.no_work_reason = None if self._work_count else f"{self._why_no_work()} {_UNMODIFIED}"
        if source.clock is not None:
            source.clock.calibration = list(self._clock.pairs)

    def _why_no_work(self) -> str:
        if not self._scopes.added:
            return _NO_SCOPES.format(", and passes that have a label=" * (self._on.name == "webgpu"))
        if not self._scopes.marked:
            return _NOT_CURRENT if self._on.name == "opengl" else _NO_COMMANDS
        return _NOT_SUBMITTED


def _emptied(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]
