"""Times the work of one OpenGL context.

OpenGL has no submissions of its own. Here, one runs from the first command that draws, clears or dispatches
to the next that flushes or waits, such as a swap. What the program does before it draws is thus no GPU time.
"""

import functools
from array import array
from contextlib import suppress
from ctypes import byref, c_int, c_void_p, cast
from time import perf_counter_ns
from typing import Any

from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.context import Context, describe
from gpugauge.backends.opengl.functions import WindowSystem
from gpugauge.backends.opengl.queries import TimestampQueries
from gpugauge.backends.opengl.statistics import runs_compute_apart
from gpugauge.layers import records as r
from gpugauge.layers.hooks import mute, quick
from gpugauge.layers.log import ASKED_COUNTERS, Frames, Queue, labels, log
from gpugauge.layers.opengl.counters import Counting
from gpugauge.model.errors import GaugeError

_DEADLINE_S = 2.0
# A program that never flushes still has its timestamps read.
_MOST_EVENTS = 4096


class Submissions(Queue):
    """The submissions of one context, which must be current. While one is open, draws never reach Python.

    An unread submission is a list: its submit time, frame, thread and events, and once it is closed the
    number of its timestamps and its stretches of counters.
    """

    def __init__(self, system: WindowSystem, display: int) -> None:
        self.context, self.display = (context := Context(_DEADLINE_S, system)), display
        self.sync_interval: int | None = None
        self.compiling = False  # into a display list, which would take in our commands too
        self.is_open = False
        self._events: list[r.Event] = []
        self._packed: tuple[object, bytes] = (
            None,
            b"",
        )  # the latest events that were read, which tend to repeat
        self._stamps, self._labels_skipped = 0, labels.skipped
        self._in_order = False  # whether each timestamp needs flushes to stay in order with dispatches
        self._plain = False  # whether an event needs nothing but its timestamp
        self._color_depth: int | None = None
        self._queries: Any = None
        self.counting: Counting | None = None
        if "zink" not in context.renderer:  # whose own thread needs Python's lock for its Vulkan calls
            context.gl.hot = functools.cache(
                lambda name: quick(cast(getattr(context.gl, name), c_void_p).value)
            )
            context.gl.pointers = iter
        device = log.device(describe(context), context.api())
        try:
            self._queries = TimestampQueries(context)
            self.counting = Counting(context) if ASKED_COUNTERS else None
        except GaugeError as error:
            log.fail("Counters are not read" if self._queries else "Frames have no GPU time", error)
        bits = self._queries.bits if self._queries else 64
        super().__init__(Frames(), device, log.new_name("context"), (bits, 1.0))

    def open(self) -> None:
        mute(1)
        if self._queries and not self.is_open and not self.compiling:
            if self._labels_skipped != labels.skipped or not labels.on:
                self._forget_labels()
            self.is_open, self._stamps = True, 0
            self._plain = not (self.counting or self._in_order or self._queries.finishes)
            self.expect([perf_counter_ns(), self.frames.current, log.thread.id, self._events])
            self._mark(r.OPEN_SUBMISSION)

    def close(self) -> None:
        mute(0)
        if not self.is_open or self.compiling:
            return
        self.is_open = False
        self._mark(r.CLOSE_SUBMISSION)
        self.unread[-1] += self._stamps, self.counting.take() if self.counting else []
        self._events = []
        if self.calibrate(self._queries.read_clock, self.unread[-1][0]):
            self._describe_target()
        self.frames.submitted()
        if self.frames.current is None and self.counting and self.counting.must_read_before_turn:
            self.read(wait=True)

    def dispatch(self) -> None:
        self.open()
        if runs_compute_apart(self.context):
            if not self._in_order:
                self._in_order, self._plain = True, False
                self.context.gl.glFlush()
            if self.counting:
                self.counting.discard_hardware()

    def open_label(self, name: bytes | None) -> None:
        if not labels.on or self.compiling:
            return
        labels.opened += 1
        if self._labels_skipped != labels.skipped:
            self._forget_labels()
        if self.is_open:
            self._mark(r.OPEN_LABEL, name)
            return
        self.open()
        if self.is_open and self._plain:
            self._events.append((r.OPEN_LABEL, name, r.SAME))
        elif self.is_open:
            self._mark(r.OPEN_LABEL, name)

    def close_label(self) -> None:
        if not labels.on or self.compiling or not self._queries:
            return
        if self._labels_skipped != labels.skipped:
            self._forget_labels()
        if not self.is_open:  # its time ended with the last submission
            self._events.append((r.CLOSE_LABEL, None, r.UNTIMED))
            return
        self._mark(r.CLOSE_LABEL)
        if self._stamps >= _MOST_EVENTS:
            self.close()
            self.read()

    def _forget_labels(self) -> None:
        self._labels_skipped = labels.skipped
        self._events.append((r.FORGET_LABELS, None, r.UNTIMED))

    def _mark(self, action: int, name: bytes | None = None) -> None:
        """Notes an event, with a timestamp."""
        self._events.append((action, name, self._stamps))
        self._stamps += 1
        if self._plain:
            self._queries.write()
            return
        if self.counting:
            self.counting.pause()
        began_ns = perf_counter_ns()
        if self._in_order:
            self.context.gl.glFlush()
        self._queries.write()
        if self._in_order:
            self.context.gl.glFlush()
        if self._queries.finishes:
            log.thread.waited_ns += perf_counter_ns() - began_ns
        if self.counting and self.is_open:
            self._events.append(self.counting.resume(self.frames.turn))

    def end_frame(self, stream: str) -> None:
        self.frames.end([(stream, self.sync_interval)])
        if self.frames.is_due():
            self.read(wait=bool(self.counting and self.counting.must_read_before_turn))

    def read_if_due(self) -> None:
        """Without frames it always is, since nothing can be read when the program exits."""
        if self.unread and (self.frames.current is None or self.frames.is_due()):
            self.read()

    def read(self, wait: bool = False) -> None:
        """Logs the submissions that have run, and the frames that are then whole."""
        queries, unread = self._queries, self.unread
        if not unread and not self.frames.ended:
            return
        if len(unread) > self.is_open:
            try:
                queries.collect(wait)
            except GaugeError as error:
                log.fail("Some timestamps could not be read", error)
        while len(unread) > self.is_open and len(queries.arrived) >= unread[0][4]:
            submit_ns, frame, thread, events, stamps, stretches = unread[0]
            values = self.counting.read(stretches, submit_ns, wait) if self.counting else {}
            if values is None:
                break
            if events != self._packed[0]:
                self._packed = events, r.pack_events([(0, events)])
            found = self._packed[1], [values], array("Q", queries.arrived[:stamps]).tobytes()
            log.add((r.RUN, self.number, thread, frame, submit_ns, (), *found, perf_counter_ns()))
            del queries.arrived[:stamps], unread[0]
        self.frames.flush()

    def finish(self, call_driver: bool) -> None:
        if call_driver and self in log.queues:  # and not a context that came through a fork
            self.close()
            self.read(wait=True)
        self._queries, self.is_open = None, False
        super().finish(call_driver)

    def _describe_target(self) -> None:
        # GLX cannot be asked for every window's size without the risk of an X error, so the viewport serves.
        viewport = (c_int * 4)()
        self.context.gl.glGetIntegerv(native.GL_VIEWPORT, viewport)
        if self._color_depth is None:
            with suppress(GaugeError):
                self._color_depth = _color_depth(self.context)
        size = tuple(viewport[2:])
        log.facts(resolution=size if all(size) else None, color_depth=self._color_depth or None)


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
