"""The feed for OpenGL, Vulkan and WebGPU, where the GPU's side of a scope is a pair of timestamps."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from time import perf_counter_ns
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa

from gpugauge.attribution.frames import MarkedFrames
from gpugauge.attribution.ranges import STILL_OPEN
from gpugauge.backends.protocols import Backend, Marking, SeesPasses
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, same_label
from gpugauge.model.errors import GaugeError
from gpugauge.model.source import ONLY_SCOPES_SEEN, Source
from gpugauge.model.tables import Batch
from gpugauge.recording import marked_ranges as at
from gpugauge.recording.mark_log import MarkLog
from gpugauge.recording.marked_ranges import MarkedRanges
from gpugauge.recording.writer import tell
from gpugauge.timeline.clocks import DeviceClock

T = TypeVar("T")

_CALIBRATION_EVERY_NS = 1_000_000_000
# Without frames, scopes poll: often enough that the markers never fill up, nor a 32-bit clock wraps twice.
_POLL_EVERY_SCOPES = 1024
_POLL_EVERY_NS = 1_000_000_000
_FRAMES_REMEMBERED = 4096  # far more than any program has in flight
_UNMODIFIED = "`gpugauge run` times all work of a Vulkan or OpenGL program, with no scopes."
_NO_SCOPES = "The program entered no gg.scope(...), and on a graphics device gg.record times only scopes{}."
_NO_COMMANDS = (
    'No scope named its command buffer or encoder, as in gg.scope("draw", commands=encoder), so none was '
    "timed on the GPU."
)
_NOT_CURRENT = "No scope was entered on a thread on which the OpenGL context was current."
_NOT_SUBMITTED = "The commands that hold the scopes' timestamps were not submitted while recording."


class MarkingBackend(Backend, Marking, Protocol):
    pass


class MarkedFeed:
    """Gives the rows of a graphics recording to a `Recorder`.

    Only the program's threads call the device. They leave the timestamps in queues, which the recorder's
    thread turns into rows.
    """

    def __init__(self, on: MarkingBackend) -> None:
        self._on = on
        self._log = MarkLog(_no_mark, self._refuse, self._end_frame, self._catch_up)
        self._resources = ExitStack()
        self._polling = threading.RLock()
        self._stopped = False
        self._fault: Exception | None = None
        self._arrived: deque[Ints] = deque()
        self._frame_ends: deque[int] = deque()
        self._refusals: dict[type[Exception], str] = {}
        self._lost = self._refused = self._work_count = self._remembered_ns = 0
        self._ranges = MarkedRanges()
        self._recent_ends: deque[int] = deque(maxlen=_FRAMES_REMEMBERED)

    def start(self) -> None:
        self._device, self._api = self._on.describe(), self._on.api()
        with ExitStack() as resources:
            self._marker = resources.enter_context(self._on.marker())
            self._clock = DeviceClock(self._marker.calibrate())
            self._resources = resources.pop_all()
        self._log.mark, self._log.scopes_left = self._marker.mark, _POLL_EVERY_SCOPES
        if isinstance(self._marker, SeesPasses):
            self._marker.on_pass = self._log.begin_pass
        self._starter = self._submitter = threading.current_thread()
        self._began_ns = self._polled_ns = self._covered_ns = perf_counter_ns()
        # Frames are written as they end, and a second list remembers them for work that arrives later.
        self._frames, self._remembered = MarkedFrames(self._began_ns), MarkedFrames(self._began_ns)
        self._log.start()

    def stop(self) -> None:
        self._log.stop()
        with self._polling:
            try:
                self._poll(wait=True)
            finally:
                self._close()

    def release(self) -> None:
        self._log.stop()
        if threading.current_thread() is self._starter:  # no recorder took over, so no `stop` will come
            self._close()

    def covered_ns(self) -> int:
        return self._covered_ns

    def _close(self) -> None:
        if self._stopped:
            return
        self._stopped, self._log.mark = True, _no_mark
        del self._marker  # the program may keep its `Recording`, and must not keep our memory on the device
        try:
            self._resources.close()
        except Exception as error:
            self._fault = self._fault or error

    def _refuse(self, error: Exception) -> None:
        self._refused += 1
        if type(error) not in self._refusals:
            cause = str(error) if isinstance(error, GaugeError) else repr(error)
            self._refusals[type(error)] = warning = f"Some scopes have no GPU time. {cause}"
            tell(warning)

    def _end_frame(self) -> None:
        self._frame_ends.append(perf_counter_ns())
        self._submitter = threading.current_thread()
        self._poll(wait=False)

    def _catch_up(self) -> None:
        # Only WebGPU takes commands from any thread at any time.
        if threading.current_thread() is self._submitter or self._on.name == "webgpu":
            self._poll(wait=False)

    def _poll(self, wait: bool) -> None:
        with self._polling:
            if self._stopped or self._fault:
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

    def collect(self, source: Source, final: bool) -> Iterator[Batch]:
        # In this order, each mark finds its scope open or closed, and each scope its frame.
        fault, arrived, opened = self._fault, _emptied(self._arrived), self._log.still_open()
        closed, frame_ends, now_ns = self._log.take_closed(), _emptied(self._frame_ends), perf_counter_ns()
        open_marks = [mark for *_, mark in opened if mark >= 0]
        if final:
            closed += [field for scope in opened for field in (*scope, now_ns, -1)]
            self._lost += len(open_marks)
        if now_ns - self._polled_ns >= _POLL_EVERY_NS:
            self._log.scopes_left = 0
        yield Batch("scopes", self._ranges.add(closed))
        yield Batch("frames", self._ended_frames(frame_ends))
        scopes, first, last = self._ranges.runs(arrived, open_marks)
        self._work_count += scopes.shape[1]
        yield Batch("work", self._work(scopes, first, last, final))
        self._covered_ns = int(last[at.TIME].max(initial=self._covered_ns)) if self._work_count else now_ns
        self._describe(source)
        if fault is not None:
            raise fault

    def _ended_frames(self, ends_ns: list[int]) -> pa.Table:
        if len(self._recent_ends) == _FRAMES_REMEMBERED:
            self._remembered_ns = self._recent_ends[0]
            self._remembered.retire(self._remembered_ns + 1)
        self._recent_ends += ends_ns
        self._frames.end_at(ends_ns)
        self._remembered.end_at(ends_ns)
        return self._frames.retire(STILL_OPEN)

    def _work(self, scopes: Ints, first: Ints, last: Ints, final: bool) -> pa.Table:
        count = scopes.shape[1]
        submit_ns = np.maximum(scopes[at.ENTERED], first[at.SENT_AFTER])
        frame = self._remembered.of(submit_ns, final)
        # A scope around many frames belongs to none of them.
        spans_many = self._remembered.of(scopes[at.LEFT], final=False) > frame + 1
        rows = {
            "device": column(np.zeros(count, np.int32)),
            "queue": same_label(f"{self._api[0]} queue", count),
            "thread": column(scopes[at.THREAD]),
            **self._ranges.work_columns(scopes),
            "frame": column(frame, (frame < 0) | spans_many | (submit_ns < self._remembered_ns)),
            "submit_ns": column(submit_ns),
            "start_ns": column(first[at.TIME]),
            "end_ns": column(np.maximum(first[at.TIME], last[at.TIME])),
        }
        return pa.table(rows)

    def _describe(self, source: Source) -> None:
        source.devices, (source.api, source.api_version) = [self._device], self._api
        source.flags = [ONLY_SCOPES_SEEN]
        source.lost = self._lost + self._refused + self._ranges.lost
        source.warnings = list(dict.fromkeys([*source.warnings, *self._refusals.copy().values()]))
        source.no_work_reason = None if self._work_count else f"{self._why_no_work()} {_UNMODIFIED}"
        if source.clock is not None:
            source.clock.calibration = list(self._clock.pairs)

    def _why_no_work(self) -> str:
        if not self._ranges.added:
            return _NO_SCOPES.format(", and passes that have a label=" * (self._on.name == "webgpu"))
        if not self._ranges.marked:
            return _NOT_CURRENT if self._on.name == "opengl" else _NO_COMMANDS
        return _NOT_SUBMITTED


def _no_mark(commands: object) -> int:
    return -1


def _emptied(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]
