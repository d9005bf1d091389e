"""Tells the probe of the blocks of PyTorch's caching allocator, and of errors for lack of GPU memory.

PyTorch's allocator reports every block to one function of another library, for its profiler. We put a
function of memory.c in that place in its table of imports. The function's C++ name spells out its parameters,
so a PyTorch that passes anything else is left alone. Like `guest`, this runs inside recorded programs, and
imports only the standard library.
"""

from __future__ import annotations

import ctypes
import mmap
import re
import sys
import traceback
from contextlib import suppress
from ctypes import c_int64, c_size_t, c_uint64, c_void_p
from functools import partial
from types import FunctionType
from typing import Any, Callable  # noqa: UP035 - Python 3.8

from .protocol import Row

POOLS = ("pytorch", "cupy", "jax")  # by the number in a REFUSAL row
# How CuPy and JAX word their errors.
_OUT_OF_MEMORY = r"Out of memory (allocating|while trying to allocate) (\d[\d,]*\.?\d*) ?([KMGT]?)"
_ALLOCATOR = "/libc10_cuda.so"
_REPORT = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
_is_observing = False


def follow_allocator(torch: Any, probe: ctypes.CDLL, blocks: bool) -> Callable[[], None]:
    """Follow errors, and with `blocks` all allocations too. Gives the function that stops the latter.

    It does not start CUDA, which would keep the program from forking.
    """
    if not torch.version.cuda:
        return lambda: None
    torch.cuda._lazy_call(lambda: _observe_errors(torch, probe))
    if not blocks:
        return lambda: None
    if sys.platform != "linux":
        raise LookupError("Its allocator can be followed only on Linux.")
    theirs = ctypes.cast(ctypes.CDLL(torch._C.__file__)[_REPORT], c_void_p).value or 0
    ours = ctypes.cast(probe.gg_report_block, c_void_p).value or 0
    c_void_p.in_dll(probe, "gg_pytorchs_report").value = theirs
    replaced = _replace_import(theirs, ours)
    if not (replaced or _replace_import(ours, ours)):  # else a recording around this one has done it
        raise LookupError(f"The allocator of version {torch.__version__} reports them in an unknown way.")
    for device in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        _tell_totals(torch, probe, device)

    def stop() -> None:
        if replaced:
            _replace_import(ours, theirs)

    return stop


def tell_error(error: BaseException, probe: ctypes.CDLL) -> None:
    """If this error says that CuPy's or JAX's pool ran out, tell the probe. CUDA may have refused nothing."""
    message = "".join(traceback.format_exception_only(type(error), error))  # `str` could raise
    if not (found := re.search(_OUT_OF_MEMORY, message)):
        return
    pool = POOLS.index("cupy" if found[1] == "allocating" else "jax")
    size = round(float(found[2].replace(",", "")) * 1024 ** " KMGT".index(found[3] or " "))
    tell = partial(probe.gg_put_memory, Row.REFUSAL, *map(c_int64, (0, 0, size, -1, pool)))
    # The probe reads the stack that is running, so the call goes through a stand-in for each of the error's.
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_code.co_filename.endswith((".pyx", ".pxi", ".pxd")):  # Cython adds frames of its own
            continue
        names = filter(partial(hasattr, frame.f_code), ("co_filename", "co_name", "co_qualname"))
        place = {name: getattr(frame.f_code, name) for name in names}
        relay = (lambda call: call()).__code__.replace(co_firstlineno=max(line or 1, 1), **place)
        tell = partial(FunctionType(relay, {}), tell)
    tell()


def _replace_import(old: int, new: int) -> bool:
    """Make the allocator's library call the function at `new` instead of `old`. Gives whether it had that."""
    with open("/proc/self/maps", "rb") as maps:  # noqa: PTH123
        mappings = [line.split()[:2] for line in maps if _ALLOCATOR.encode() in line]
    protect, found = ctypes.CDLL(None).mprotect, False
    for span, access in (each for each in mappings if each[1] in (b"r--p", b"rw-p")):
        start, end = (int(edge, 16) for edge in span.split(b"-"))
        words = (c_uint64 * ((end - start) // 8)).from_address(start)
        places = [at for at, word in enumerate(memoryview(words).cast("B").cast("Q")) if word == old]
        # Some builds make the table read-only once it is filled in.
        pages = c_void_p(start), c_size_t(end - start)
        if places and protect(*pages, mmap.PROT_READ | mmap.PROT_WRITE) == 0:
            for at in places:
                words[at], found = new, True
            if access == b"r--p":
                protect(*pages, mmap.PROT_READ)
    return found


def _observe_errors(torch: Any, probe: ctypes.CDLL) -> None:
    """PyTorch cannot remove an observer, so the first one serves all later recordings."""
    global _is_observing

    def tell(device: int, size: int, _limit: int, free_bytes: int) -> None:
        with suppress(Exception):  # the program must get PyTorch's error, and none of ours
            _tell_totals(torch, probe, device)  # it has just emptied its cache
            probe.gg_put_memory(Row.REFUSAL, *map(c_int64, (device, 0, size, free_bytes, 0)))

    # With another back end, each allocation goes to the driver, where the probe hears of it.
    with suppress(Exception):  # an error here would become the program's, as CUDA starts
        if not _is_observing and torch.cuda.get_allocator_backend() == "native":
            _is_observing = True
            torch._C._cuda_attach_out_of_memory_observer(tell)


def _tell_totals(torch: Any, probe: ctypes.CDLL, device: int) -> None:
    if torch.cuda.get_allocator_backend() == "native":
        totals = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
        probe.gg_put_memory(Row.BLOCK, *map(c_int64, (device, 0, 0, *totals)))
