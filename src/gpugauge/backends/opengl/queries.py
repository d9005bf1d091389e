"""OpenGL's queries: the base of those that count over a range of commands, and timestamps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes import byref, c_int64
from time import perf_counter_ns
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from gpugauge.backends.graphics import Closing
from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.context import Context
from gpugauge.backends.opengl.native import GL_TIMESTAMP
from gpugauge.model.errors import DeviceError, InputError, UnavailableError

Key = TypeVar("Key")

State = Literal["new", "counting", "ended", "closed"]

NOT_DELIVERED = (
    "Another profiler may hold the GPU's counters, or this user may not read them (on Intel: "
    "sysctl dev.i915.perf_stream_paranoid=0). Timing works without them."
)


class RangeQuery(Closing, ABC, Generic[Key]):
    """Counts over one range of commands at a time, and can then be used again. Leaving `with` closes it."""

    def __init__(self, context: Context | None) -> None:
        self.context = context or Context()
        self.state: State = "new"

    def begin(self) -> None:
        self._expect("begin", "new", "ended")
        self.state = "new"  # a refused begin has discarded the last result too
        self._begin()
        self.state = "counting"

    def end(self) -> None:
        self._expect("end", "counting")
        self.state = "new"
        self._end()
        self.state = "ended"

    @contextmanager
    def counting(self) -> Iterator[None]:
        """`begin` and `end` around a block."""
        self.begin()
        try:
            yield
        except BaseException:
            self._abandon()
            raise
        self.end()

    def available(self) -> bool:
        """Whether `read` would answer at once. It neither waits nor flushes."""
        self._expect("poll", "ended")
        return self._available()

    def read(self) -> Mapping[Key, int | float]:
        """The values of the last range. It waits for them, up to the context's deadline."""
        if not self.available():
            self.context.wait_for(self._available, "the counters", NOT_DELIVERED)
        return self._values()

    def close(self) -> None:
        # In another context our names would be the program's own. They go with their context.
        if self.state != "closed" and self.context.is_current():
            self._abandon()
            self._delete()
        self.state = "closed"

    def _abandon(self) -> None:
        # An error is on its way out, and is the one to tell.
        with suppress(DeviceError):
            if self.state == "counting":
                self.end()

    def _expect(self, action: str, *states: State) -> None:
        if self.state not in states:
            raise InputError(
                f"Cannot {action} a {type(self).__name__} that is {self.state}. "
                "The order is: begin, end, read, and then begin again or close."
            )
        self.context.require_current()

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _end(self) -> None: ...

    @abstractmethod
    def _available(self) -> bool: ...

    @abstractmethod
    def _values(self) -> Mapping[Key, int | float]: ...

    @abstractmethod
    def _delete(self) -> None: ...


class Selection(NamedTuple):
    """Counters that one query reads: how to make that query, and each counter's key in its result."""

    new_query: Callable[[], RangeQuery[Any]]
    keys: Mapping[str, Hashable]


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
        self._query_counter, self._finish = context.gl.hot("glQueryCounter"), context.gl.glFinish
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
