"""A context's timestamp queries, from writing them to reading them. The OpenGL layer uses this too."""

from collections.abc import Callable
from ctypes import byref, c_int64
from time import perf_counter_ns

from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.context import Context
from gpugauge.backends.opengl.native import GL_TIMESTAMP
from gpugauge.model.errors import UnavailableError

_NEW_NAMES = 64
# With this many queries unread, those that have arrived are reused before more are made.
_MANY_UNREAD = 8192


def timestamp_bits(context: Context) -> int:
    """The width of the device's clock. Raises UnavailableError if the context has no timestamps."""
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


class TimestampQueries:
    """`write` takes a timestamp, and `collect` appends those that have run to `arrived`, in order.

    They are nanoseconds of the device's own clock, which has `bits` bits. The context must be current.
    """

    def __init__(self, context: Context) -> None:
        self._context, self.bits = context, timestamp_bits(context)
        self.arrived: list[int] = []
        self.unread: list[int] = []
        self._free: list[int] = []
        self._query_counter, self._finish = context.gl.unconverted("glQueryCounter"), context.gl.glFinish
        # llvmpipe stamps each tile, and runs dispatches ahead of the stamps, so milliseconds of work would
        # read as nanoseconds. Its device is this CPU, whose clock tells the truth once the work is finished.
        self.finishes = context.renderer.startswith("llvmpipe")
        self.write: Callable[[], None] = self._finish_and_read if self.finishes else self._write_query

    def _write_query(self) -> None:
        if not self._free:
            self._find_names()
        name = self._free.pop()
        self._query_counter(name, GL_TIMESTAMP)
        self.unread.append(name)

    def _finish_and_read(self) -> None:
        self._finish()
        self.arrived.append(perf_counter_ns())

    def _find_names(self) -> None:
        if len(self.unread) >= _MANY_UNREAD:
            self.collect()
        if not self._free:
            self._free = self._context.new_queries(max(_NEW_NAMES, len(self.unread) // 4))

    def read_clock(self) -> int:
        """The device's clock now. It does not wait for the GPU's work."""
        if self.finishes:
            return perf_counter_ns()
        now = c_int64()
        self._context.gl.glGetInteger64v(GL_TIMESTAMP, byref(now))
        return now.value % 2**64

    def collect(self, wait: bool = False) -> None:
        """Moves timestamps that have run to `arrived`. With `wait`, it waits for all, up to the deadline."""
        if wait and self.unread:
            self._context.wait_for(
                lambda: self._available() == len(self.unread), "a timestamp", progress=self._available
            )
        if count := self._available():
            self.arrived += self._context.query_results(names := self.unread[:count])
            self._free += names
            del self.unread[:count]

    def _available(self) -> int:
        return self._context.count_available(self.unread)

    def close(self) -> None:
        # In another context these names would be the program's own queries. They go with their context.
        if self._context.is_current():
            self._context.delete_queries(self._free + self.unread)
        self._free, self.unread = [], []
