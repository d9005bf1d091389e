"""What a measurement does in the workload's context: ordering calls, clearing the cache, reading clocks."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from ctypes import byref, c_size_t, c_uint32, c_void_p
from functools import cached_property
from typing import ParamSpec, TypeVar

from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.library import cupti
from gpugauge.backends.cuda.own_kernels import OwnKernels, own_kernels
from gpugauge.model.errors import DeviceError

P = ParamSpec("P")
T = TypeVar("T")

# Replacement is not strictly oldest first, hence the margin. On an H100 five times the size changes no time.
_CLEARED_CACHES = 1.25
_NON_BLOCKING_STREAM = 1
_EVENT_WITHOUT_TIMING = 2

# CUPTI's numbers for the streams that run gpugauge's own work, which no measurement counts. An outer
# measurement gets the records of an inner one after its stream is gone, so the numbers are kept for good.
own_streams: set[int] = set()


class Context:
    """Everything that it acquires is released by `resources`. It leaves the current context as it is."""

    def __init__(self, index: int, resources: ExitStack) -> None:
        self.index = index
        self.handle = resources.enter_context(driver.context_of(index))
        self._resources = resources

    def synchronise(self) -> None:
        self._in_context(driver.call, "cuCtxSynchronize")

    def barrier(self) -> None:
        """Make later work, on every stream, wait for earlier work, without holding up the host."""
        if has_barriers():
            driver.call("cuCtxRecordEvent", self.handle, self._event)
            driver.call("cuCtxWaitEvent", self.handle, self._event)
        else:
            self.synchronise()

    def clear_cache(self) -> None:
        """By writing, as do_bench and nvbench do, so that cold times compare with theirs."""
        buffer, words = self._clearing_buffer
        self._in_context(driver.call, "cuMemsetD32Async", buffer, 0, words, self._stream)

    def hold(self, most_ns: int) -> None:
        """Keep gpugauge's stream busy until `kernels.release()`, or for `most_ns`."""
        self._in_context(self.kernels.hold, self._stream, most_ns)

    def stamp(self) -> int:
        """Read the GPU's clocks on gpugauge's stream. Gives a number for `kernels.between`."""
        return self._in_context(self.kernels.stamp, self._stream)

    @cached_property
    def kernels(self) -> OwnKernels:
        return own_kernels(self.index, self.handle)

    @cached_property
    def _event(self) -> c_void_p:
        return self._acquire("cuEventCreate", _EVENT_WITHOUT_TIMING, release="cuEventDestroy_v2")

    @cached_property
    def _stream(self) -> c_void_p:
        stream = self._acquire("cuStreamCreate", _NON_BLOCKING_STREAM, release="cuStreamDestroy_v2")
        number = c_uint32()
        cupti().call("cuptiGetStreamIdEx", self.handle, stream, 0, byref(number))
        own_streams.add(number.value)
        return stream

    @cached_property
    def _clearing_buffer(self) -> tuple[c_void_p, c_size_t]:
        size = int(_CLEARED_CACHES * driver.l2_bytes(self.index))
        try:
            return self._acquire("cuMemAlloc_v2", c_size_t(size), release="cuMemFree_v2"), c_size_t(size >> 2)
        except driver.DriverError as error:
            raise DeviceError(
                f"Clearing the cache needs {size >> 20} MiB of GPU memory: {error} "
                'Free some, or pass cache="warm".'
            ) from None

    def _acquire(self, make: str, argument: object, release: str) -> c_void_p:
        handle = self._in_context(driver.make_handle, make, argument)
        self._resources.callback(self._release, release, handle)
        return handle

    def _release(self, name: str, handle: c_void_p) -> None:
        # After a fault in the workload every call fails, and the workload's own error is the one to raise.
        with suppress(driver.DriverError):
            self._in_context(driver.call, name, handle)

    def _in_context(self, function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        if driver.make_handle("cuCtxGetCurrent").value == self.handle.value:
            return function(*arguments, **named)
        with driver.made_current(self.handle):
            return function(*arguments, **named)


def has_barriers() -> bool:
    """Whether the driver can order a whole context without the host waiting. That is new in CUDA 12.5."""
    return hasattr(driver.load_driver_library(), "cuCtxWaitEvent")
