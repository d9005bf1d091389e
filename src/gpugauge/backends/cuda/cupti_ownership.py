"""Taking CUPTI over for a while, and leaving it as other profilers expect to find it."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p

from gpugauge.backends.cuda.layouts import Kind
from gpugauge.backends.cuda.library import CuptiError, cupti
from gpugauge.backends.cuda.names import cpp_function
from gpugauge.model.errors import DeviceError, UnavailableError
from gpugauge.timeline.clocks import read_pair

_NOT_COMPATIBLE, _MULTIPLE_SUBSCRIBERS = 14, 39
_SYSTEM_THREAD_IDS = 1
# Nsight Systems, Nsight Compute and compute-sanitizer enter a process through these.
_INJECTIONS = ("CUDA_INJECTION64_PATH", "NV_NSIGHT_INJECTION_PORT_BASE", "NV_SANITIZER_INJECTION_PORT_BASE")
# CUPTI wants a native function that returns nanoseconds. These are std::chrono's monotonic and wall clocks.
_MONOTONIC_CLOCK = "_ZNSt6chrono3_V212steady_clock3nowEv"
_WALL_CLOCK = "_ZNSt6chrono3_V212system_clock3nowEv"
_IGNORE = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_uint32, c_void_p)(lambda *_: None)


def another_client() -> DeviceError:
    return DeviceError(
        "Another profiler is using CUPTI in this process (torch.profiler, Proton, JAX's profiler, "
        "Nsight or compute-sanitizer), and CUPTI serves only one. Stop it, or run without it."
    )


def traces_kernels() -> bool:
    """CUPTI has no call that tells. But it refuses to trace kernels in both of its ways at once."""
    library = cupti()
    try:
        library.call("cuptiActivityEnable", Kind.KERNEL)
    except CuptiError as error:
        if error.code == _NOT_COMPATIBLE:
            return True
        raise UnavailableError(
            f"CUPTI {library.release} ({library.path}) cannot trace here: {error} "
            "It may be newer than the driver, or older than the GPU. `gpugauge doctor` shows the versions."
        ) from None
    library.call("cuptiActivityDisable", Kind.KERNEL)
    return False


@contextmanager
def tenancy() -> Iterator[int]:
    """Gives what to add to CUPTI's times to put them on the clock of `time.perf_counter_ns`."""
    library = cupti()
    with ExitStack() as undo:
        _subscribe(undo)
        if traces_kernels():
            raise another_client()

        thread_ids = c_int()
        library.call("cuptiGetThreadIdType", byref(thread_ids))
        library.call("cuptiSetThreadIdType", _SYSTEM_THREAD_IDS)
        undo.callback(library.functions.cuptiSetThreadIdType, thread_ids)

        # torch.profiler leaves behind a clock that counts processor cycles, and says nothing of it.
        if (monotonic := cpp_function(_MONOTONIC_CLOCK)) is not None:
            library.call("cuptiActivityRegisterTimestampCallback", monotonic)
            undo.callback(library.call, "cuptiActivityRegisterTimestampCallback", cpp_function(_WALL_CLOCK))
            yield 0
        else:
            pair = read_pair(_timestamp)
            yield pair.host_ns - pair.device_ns


def _subscribe(undo: ExitStack) -> None:
    subscriber = c_void_p()
    try:
        cupti().call("cuptiSubscribe", byref(subscriber), _IGNORE, None)
    except CuptiError as error:
        if error.code != _MULTIPLE_SUBSCRIBERS:
            return  # `traces_kernels` fails next, and explains
        # Once torch.profiler has run, it stays subscribed but idle for the life of the process.
        if "torch" not in sys.modules or any(name in os.environ for name in _INJECTIONS):
            raise another_client() from None
    else:
        undo.callback(cupti().functions.cuptiUnsubscribe, subscriber)


def _timestamp() -> int:
    now = c_uint64()
    cupti().call("cuptiGetTimestamp", byref(now))
    return now.value
