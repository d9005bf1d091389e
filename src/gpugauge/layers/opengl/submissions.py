"""Times the work of one OpenGL context.

OpenGL has no submissions of its own. Here, one runs from the first command that draws, clears or dispatches
to the next that flushes or waits, such as a swap. What the program does before it draws is thus no GPU time.
"""

from collections import deque
from contextlib import suppress
from ctypes import byref, c_int
from time import perf_counter_ns
from typing import Any, NamedTuple

from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.compute_watch import runs_compute_apart
from gpugauge.backends.opengl.context import Context, describe
from gpugauge.backends.opengl.loader import WindowSystem
from gpugauge.backends.opengl.timestamp_queries import TimestampQueries
from gpugauge.layers import records as r
from gpugauge.layers.hooks import mute
from gpugauge.layers.log import ASKED_COUNTERS, CALIBRATE_EVERY_NS, Frames, labels, log
from gpugauge.layers.opengl.counters import Counting, Stretch
from gpugauge.layers.start import at_exit
from gpugauge.model.errors import GaugeError
from gpugauge.timeline.clocks import read_pair

_DEADLINE_S = 2.0
# A program that never flushes still has its timestamps read.
_MOST_EVENTS = 4096


class _Unread(NamedTuple):
    frame: int | None
    thread: int
    submit_ns: int
    events: list[r.Event]
    stamps: int
    stretches: list[Stretch]


class Submissions:
    """The context must be current for each method but `give_up`. While a submission is open, the thread is
    muted, so that its draws never reach Python."""

    def __init__(self, system: WindowSystem, display: int) -> None:
        self.context, self.display = Context(_DEADLINE_S, system), display
        self.frames = Frames()
        self.sync_interval: int | None = None
        self.compiling = False  # into a display list, which would take in our commands too
        self.is_open = False
        self._events: list[r.Event] = []
        self._unread: deque[_Unread] = deque()
        self._number, self._stamps, self._labels_skipped = next(log.numbers), 0, labels.skipped
        self._opened_ns = self._calibrated_ns = 0
        self._in_order = False  # whether each timestamp needs flushes to stay in order with dispatches
        self._color_depth: int | None = None
        self._queries: TimestampQueries | None = None
        self.counting: Counting | None = None
        context = self.context
        log.facts(api="OpenGL ES" if context.es else "OpenGL", api_version="{}.{}".format(*context.version))
        device = log.device(describe(context))
        try:
            self._queries = TimestampQueries(context)
            log.add((r.QUEUE, self._number, device, log.new_name("context"), self._queries.bits, 1.0))
            self.counting = Counting(context) if ASKED_COUNTERS else None
        except GaugeError as error:
            log.fail("Counters are not read" if self._queries else "Frames have no GPU time", error)
        at_exit.append(self.give_up)

    def open(self) -> None:
        mute(1)
        if self._queries and not self.is_open and not self.compiling:
            self._forget_unseen_labels()
            self.is_open, self._stamps, self._opened_ns = True, 0, perf_counter_ns()
            self._mark(r.OPEN_SUBMISSION)

    def close(self) -> None:
        mute(0)
        if not self.is_open or self.compiling:
            return
        self.is_open = False
        self._mark(r.CLOSE_SUBMISSION)
        stretches = self.counting.take() if self.counting else []
        events, self._events = self._events, []
        self._unread.append(
            _Unread(self.frames.current, log.thread.id, self._opened_ns, events, self._stamps, stretches)
        )
        if self._opened_ns - self._calibrated_ns >= CALIBRATE_EVERY_NS:
            self._calibrate()
        if self.frames.current is None:
            labels.turn()
            self._next_counters()

    def dispatch(self) -> None:
        self.open()
        if runs_compute_apart(self.context):
            if not self._in_order:
                self._in_order = True
                self.context.gl.glFlush()
            if self.counting:
                self.counting.spoil_hardware()

    def open_label(self, name: bytes) -> None:
        if not labels.on or self.compiling:
            return
        if self._labels_skipped != labels.skipped:
            self._forget_unseen_labels()
        if not self.is_open:
            self.open()
        labels.opened += 1
        if self.is_open:
            self._mark(r.OPEN_LABEL, name)

    def close_label(self) -> None:
        if not labels.on or self.compiling or not self._queries:
            return
        if self._labels_skipped != labels.skipped:
            self._forget_unseen_labels()
        if not self.is_open:  # its time ended with the last submission
            self._events.append((r.CLOSE_LABEL, None, r.UNTIMED))
            return
        self._mark(r.CLOSE_LABEL)
        if len(self._events) >= _MOST_EVENTS:
            self.close()
            self.read()

    def _forget_unseen_labels(self) -> None:
        if self._labels_skipped != labels.skipped or not labels.on:
            self._labels_skipped = labels.skipped
            self._events.append((r.FORGET_LABELS, None, r.UNTIMED))

    def _mark(self, action: int, name: bytes | None = None) -> None:
        queries, counting = self._queries, self.counting
        assert queries is not None
        if counting:
            counting.pause()
        if queries.finishes:
            began_ns = perf_counter_ns()
            queries.write()
            log.thread.waited_ns += perf_counter_ns() - began_ns
        elif self._in_order:
            self.context.gl.glFlush()
            queries.write()
            self.context.gl.glFlush()
        else:
            queries.write()
        self._events.append((action, name, self._stamps))
        self._stamps += 1
        if counting and self.is_open:
            self._events.append(counting.resume())

    def end_frame(self, stream: str) -> None:
        self.frames.end([(stream, self.sync_interval)])
        self._next_counters()
        self.read()

    def _next_counters(self) -> None:
        if self.counting and self.counting.must_read_before_turn:
            self.read(wait=True)
        if self.counting:
            self.counting.turn += 1

    def read(self, wait: bool = False) -> None:
        """Logs the submissions that have run, and the frames that are then whole."""
        queries, unread = self._queries, self._unread
        if not unread and not self.frames.ended:
            return
        if queries and unread:
            try:
                queries.collect(wait)
            except GaugeError as error:
                log.fail("Some timestamps could not be read", error)
        while queries and unread and len(queries.arrived) >= unread[0].stamps:
            frame, thread, submit_ns, events, stamps, stretches = unread[0]
            values = self.counting.read(stretches, submit_ns, wait) if self.counting else {}
            if values is None:
                break
            found = r.pack_events([(0, events)]), [values], r.pack_ticks(queries.arrived[:stamps])
            log.add((r.RUN, self._number, thread, frame, submit_ns, (), *found, perf_counter_ns()))
            del queries.arrived[:stamps], unread[0]
        self.frames.log_settled(each.frame for each in unread)
        log.flush()

    def give_up(self) -> None:
        for submit_ns in [each.submit_ns for each in self._unread] + [self._opened_ns] * self.is_open:
            log.add((r.UNREAD, submit_ns))
        self._unread.clear()
        self._queries, self.is_open = None, False
        log.flush()

    def _calibrate(self) -> None:
        assert self._queries is not None
        self._calibrated_ns, pair = self._opened_ns, read_pair(self._queries.read_clock, tries=3)
        log.add((r.CLOCK, self._number, pair.host_ns, pair.device_ns, pair.error_ns))
        # GLX cannot be asked for every window's size without the risk of an X error, so the viewport serves.
        viewport = (c_int * 4)()
        self.context.gl.glGetIntegerv(native.GL_VIEWPORT, viewport)
        if self._color_depth is None:
            with suppress(GaugeError):
                self._color_depth = _color_depth(self.context)
        log.facts(
            resolution=tuple(viewport[2:]) if all(viewport[2:]) else None,
            color_depth=self._color_depth or None,
        )


def _color_depth(context: Context) -> int:
    """The bits in a pixel of the framebuffer that is being drawn into, or 0."""
    if context.version < (3, 0):
        return sum(map(context.integer, range(native.GL_RED_BITS, native.GL_ALPHA_BITS + 1)))
    back = native.GL_BACK if context.es else native.GL_BACK_LEFT
    target = native.GL_COLOR_ATTACHMENT0 if context.integer(native.GL_DRAW_FRAMEBUFFER_BINDING) else back

    def ask(what: int) -> Any:
        answer = c_int()
        context.gl.glGetFramebufferAttachmentParameteriv(
            native.GL_DRAW_FRAMEBUFFER, target, what, byref(answer)
        )
        return answer.value

    sizes = range(native.GL_FRAMEBUFFER_ATTACHMENT_RED_SIZE, native.GL_FRAMEBUFFER_ATTACHMENT_ALPHA_SIZE + 1)
    return sum(map(ask, sizes)) if ask(native.GL_FRAMEBUFFER_ATTACHMENT_OBJECT_TYPE) else 0
