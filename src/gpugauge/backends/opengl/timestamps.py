"""Timestamps in the command stream, read back later. Measuring and recording both use them."""

import itertools
from bisect import bisect_left, bisect_right
from contextlib import ExitStack
from ctypes import byref, c_int64
from dataclasses import replace
from time import perf_counter_ns
from typing import Self

import numpy as np

from gpugauge.backends.graphics.ticks import TickAxis
from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.compute_watch import ComputeWatch, runs_compute_apart, watching
from gpugauge.backends.opengl.context import Context
from gpugauge.backends.opengl.native import GL_TIMESTAMP
from gpugauge.backends.protocols import Timings
from gpugauge.model.errors import UnavailableError
from gpugauge.model.source import ClockPair
from gpugauge.timeline.clocks import read_pair

_NEW_NAMES = 64
# With this many queries unread, those that have arrived are reused before more are made.
_MANY_UNREAD = 8192


def timestamp_bits(context: Context) -> int:
    """The width of the device's clock, or an UnavailableError."""
    if context.es:
        context.require("GL_EXT_disjoint_timer_query")
    else:
        context.require("GL_ARB_timer_query", (3, 3))
    context.require("GL_ARB_sync", (3, 2), (3, 0))
    bits = context.target_state(GL_TIMESTAMP, native.GL_QUERY_COUNTER_BITS)
    if not bits:
        raise UnavailableError(
            f"{context.renderer} keeps no OpenGL timestamps: its GL_QUERY_COUNTER_BITS is 0. "
            "Try gg.Vulkan or gg.WebGPU on this device."
        )
    return bits


class Timestamps:
    """`mark()` numbers a point in the command stream, and `poll` gives the times of those that have run.

    Marks count up from 0. Where the context is not current, `mark` writes nothing and gives -1.
    `may_stall` lets a mark wait for the GPU where only that keeps it in order with compute work.
    """

    def __init__(self, context: Context | None = None, *, may_stall: bool = False) -> None:
        self._context = context = context or Context()
        bits = timestamp_bits(context)
        self._free: list[int] = []
        self._unread: list[int] = []
        self._arrived_ns: list[int] = []  # as the device gave them, wraps and all
        self._issued_ns: list[int] = []  # on the host's clock: the arrived marks, and then the unread ones
        self._numbers = itertools.count()
        self._delivered = 0
        self._spoiled_until_ns = 0  # marks issued before this are not to be trusted
        self._current = context.system.current_context
        self._query_counter = context.gl.unconverted("glQueryCounter")
        self._finish = context.gl.glFinish
        self._held = ExitStack()
        self._watch: ComputeWatch | None = None
        self._drain = context.finish if may_stall else context.gl.glFlush
        # The way to mark is chosen once, since a further call in each mark would show in a scope's cost.
        self.mark, self._read_clock = self._mark_by_query, self._read_device_clock
        if context.renderer.startswith("llvmpipe"):
            self.mark, self._read_clock = self._mark_by_finishing, perf_counter_ns
        elif runs_compute_apart(context):
            self.mark, self._watch = self._mark_in_order, self._held.enter_context(watching(context))
        self._clock_jumped()  # what happened before now is of no concern
        now = self._pair = read_pair(self._read_clock, tries=3)
        self._axis = TickAxis(bits, 1.0, ClockPair(now.host_ns - now.device_ns, 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        # In another context these names would be the program's own queries. They go with their context.
        if self._context.is_current():
            self._context.delete_queries(self._free + self._unread)
        self._free, self._unread, self._watch = [], [], None
        self._current = lambda: 0  # a late mark must not make queries that nobody deletes
        self._held.close()

    def poll(self, wait: bool = False) -> Timings:
        """The marks that have run since the last poll. Only `wait` waits, and then for all of them.

        If the result is `disjoint`, its times are wrong, and the work has to be timed again.
        Where the context is not current, `wait` counts the marks that it cannot reach as `lost`.
        """
        if not self._context.is_current():
            # A program may close its window before its recording ends.
            return replace(self._deliver(), lost=len(self._issued_ns) if wait else 0)
        if wait and self._unread:
            self._context.wait_for(self._all_available, "a timestamp", progress=self._available)
        self._collect()
        # Asked after the results are read, since the flag speaks of everything up to now.
        if self._clock_jumped():
            self._spoiled_until_ns = perf_counter_ns()
        if self._watch:
            self._watch.update(wait)
        return self._deliver()

    def calibrate(self) -> ClockPair:
        """The host's clock and the device's at one moment. It does not wait for the GPU's work."""
        if self._context.is_current():
            self._pair = self._axis.pair_in_ns(read_pair(self._read_clock, tries=3))
        return self._pair

    def _mark_by_query(self, commands: object = None) -> int:
        if self._current() != self._context.handle:
            return -1
        if not self._free:
            self._find_names()
        name = self._free.pop()
        self._query_counter(name, GL_TIMESTAMP)
        self._unread.append(name)
        self._issued_ns.append(perf_counter_ns())
        return next(self._numbers)

    def _mark_by_finishing(self, commands: object = None) -> int:
        """llvmpipe stamps each tile, and runs dispatches ahead of the stamps, so milliseconds of work would
        read as nanoseconds. Its device is this CPU, whose clock tells the truth once the work is finished.
        """
        if self._current() != self._context.handle:
            return -1
        self._finish()
        self._issued_ns.append(now_ns := perf_counter_ns())
        self._arrived_ns.append(now_ns)
        return next(self._numbers)

    def _mark_in_order(self, commands: object = None) -> int:
        watch = self._watch
        if watch is None or watch.active or not self._context.is_current() or watch.resume():
            return self._mark_by_query()
        self._drain()
        number = self._mark_by_query()
        self._context.gl.glFlush()
        return number

    def _deliver(self) -> Timings:
        count, spoiled_until_ns = len(self._arrived_ns), self._spoiled_until_ns
        if self._watch and self._watch.seen_ns:
            spoiled_until_ns = max(spoiled_until_ns, self._watch.seen_ns)
        elif self._watch:
            count = bisect_right(self._issued_ns, self._watch.clear_until_ns, hi=count)
        readings, issued_ns = np.array(self._arrived_ns[:count], np.uint64), np.array(self._issued_ns[:count])
        timings = Timings(
            marks=np.arange(self._delivered, self._delivered + count, dtype=np.int64),
            times_ns=self._axis.to_ns(readings, issued_ns, perf_counter_ns()),
            disjoint=count > 0 and self._issued_ns[0] < spoiled_until_ns,
        )
        self._delivered += count
        del self._arrived_ns[:count], self._issued_ns[:count]
        return timings

    def _read_device_clock(self) -> int:
        now = c_int64()
        self._context.gl.glGetInteger64v(GL_TIMESTAMP, byref(now))
        return now.value % 2**64

    def _clock_jumped(self) -> bool:
        """Only OpenGL ES tells. Reading the flag clears it."""
        return self._context.es and bool(self._context.integer(native.GL_GPU_DISJOINT_EXT))

    def _find_names(self) -> None:
        if len(self._unread) >= _MANY_UNREAD:
            self._collect()
        if not self._free:
            self._free = self._context.new_queries(max(_NEW_NAMES, len(self._unread) // 4))

    def _all_available(self) -> bool:
        return self._available() == len(self._unread)

    def _available(self) -> int:
        """How many of the unread queries have arrived. They do so in order."""
        if not self._unread or self._context.query_available(self._unread[-1]):
            return len(self._unread)
        return bisect_left(self._unread, True, key=lambda name: not self._context.query_available(name))

    def _collect(self) -> None:
        if not (count := self._available()):
            return
        names = self._unread[:count]
        self._arrived_ns += self._context.query_results(names)
        self._free += names
        del self._unread[:count]
