"""Timestamps in the command stream, read back later. Measuring and recording both use them."""

import itertools
from bisect import bisect_right
from contextlib import ExitStack
from dataclasses import replace
from time import perf_counter_ns

import numpy as np

from gpugauge.backends.graphics import Closing, WarmCache
from gpugauge.backends.graphics.ticks import TickAxis
from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.context import Context
from gpugauge.backends.opengl.queries import TimestampQueries
from gpugauge.backends.opengl.statistics import ComputeWatch, runs_compute_apart, watching
from gpugauge.backends.protocols import Timings
from gpugauge.model.source import ClockPair
from gpugauge.timeline.clocks import read_pair


class Timestamps(Closing):
    """`mark()` numbers a point in the command stream, and `poll` gives the times of those that have run.

    Marks count up from 0. Where the context is not current, `mark` writes nothing and gives -1.
    `may_stall` lets a mark wait for the GPU where only that keeps it in order with compute work.
    """

    def __init__(self, context: Context | None = None, *, may_stall: bool = False) -> None:
        self._context = context = context or Context()
        self._queries = TimestampQueries(context)
        self._write = self._queries.write
        self._issued_ns: list[int] = []  # the host's time of each mark that has not been delivered
        self._numbers = itertools.count()
        self._delivered = 0
        self._spoiled_until_ns = 0  # marks issued before this are not to be trusted
        self._current = context.system.current_context
        self._held = ExitStack()
        self._watch: ComputeWatch | None = None
        self._drain = context.finish if may_stall else context.gl.glFlush
        # The way to mark is chosen once, since a further call in each mark would show in a scope's cost.
        self.mark = self._mark
        if runs_compute_apart(context):
            self.mark, self._watch = self._mark_in_order, self._held.enter_context(watching(context))
        self._clock_jumped()  # what happened before now is of no concern
        now = self._pair = read_pair(self._queries.read_clock, tries=3)
        self._axis = TickAxis(self._queries.bits, 1.0, ClockPair(now.host_ns - now.device_ns, 0))

    def close(self) -> None:
        self._queries.close()
        self._watch = None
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
        self._queries.collect(wait)
        # Asked after the results are read, since the flag speaks of everything up to now.
        if self._clock_jumped():
            self._spoiled_until_ns = perf_counter_ns()
        if self._watch:
            self._watch.update(wait)
        return self._deliver()

    def calibrate(self) -> ClockPair:
        """Reads the host's clock and the device's at one moment, without waiting for the GPU's work."""
        if self._context.is_current():
            self._pair = self._axis.pair_in_ns(read_pair(self._queries.read_clock, tries=3))
        return self._pair

    def _mark(self, commands: object = None) -> int:
        if self._current() != self._context.handle:
            return -1
        self._write()
        self._issued_ns.append(perf_counter_ns())
        return next(self._numbers)

    def _mark_in_order(self, commands: object = None) -> int:
        watch = self._watch
        if watch is None or watch.active or not self._context.is_current() or watch.resume():
            return self._mark()
        self._drain()
        number = self._mark()
        self._context.gl.glFlush()
        return number

    def _deliver(self) -> Timings:
        arrived, spoiled_until_ns = self._queries.arrived, self._spoiled_until_ns
        count = len(arrived)
        if self._watch and self._watch.seen_ns:
            spoiled_until_ns = max(spoiled_until_ns, self._watch.seen_ns)
        elif self._watch:
            count = bisect_right(self._issued_ns, self._watch.clear_until_ns, hi=count)
        readings, issued_ns = np.array(arrived[:count], np.uint64), np.array(self._issued_ns[:count])
        timings = Timings(
            marks=np.arange(self._delivered, self._delivered + count, dtype=np.int64),
            times_ns=self._axis.to_ns(readings, issued_ns, perf_counter_ns()),
            disjoint=count > 0 and self._issued_ns[0] < spoiled_until_ns,
        )
        self._delivered += count
        del arrived[:count], self._issued_ns[:count]
        return timings

    def _clock_jumped(self) -> bool:
        """Reads and clears OpenGL ES's disjoint flag. Desktop OpenGL has none, and gives False."""
        return self._context.es and bool(self._context.integer(native.GL_GPU_DISJOINT_EXT))


class Timer(WarmCache):
    """The timer of a measurement. OpenGL has no submissions of its own, so a flush stands for one."""

    def __init__(self, context: Context, timestamps: Timestamps) -> None:
        self._context = context
        self._mark = timestamps.mark
        self._opening = False
        self.poll = timestamps.poll

    def begin(self) -> tuple[object, ...]:
        self._context.require_current()
        self._opening = True
        return ()

    def mark(self, commands: object = None) -> int:
        if self._opening and self._context.is_current():
            self._opening = False
            self._context.barrier()
        return self._mark()

    def submit(self) -> None:
        self._context.require_current()
        self._context.gl.glFlush()
