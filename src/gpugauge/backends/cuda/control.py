"""Tells the probe what to trace on CUDA, and starts it in this process."""

import ctypes
import functools
import os
import re
import sys
import threading
from enum import IntEnum

from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.layouts import FIELDS, Kind
from gpugauge.backends.cuda.library import CuptiError, check_release, cupti
from gpugauge.backends.cuda.records import DOMAINS
from gpugauge.model.errors import DeviceError, UnavailableError
from gpugauge.probe import guest, library
from gpugauge.probe.channel import Channel, functions
from gpugauge.probe.protocol import PYTHONS, VERSION, Blob, Call, CallRule, KindRule, Settings, Want

CUDA_INJECTION, NVTX_INJECTION = "CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"
# CUPTI's errors when another profiler traces kernels, and when a debugger has its place.
NOT_COMPATIBLE, _MULTIPLE_SUBSCRIBERS = 14, 39
# Nsight Systems, Nsight Compute and compute-sanitizer enter a process through these.
_INJECTIONS = (CUDA_INJECTION, "NV_NSIGHT_INJECTION_PORT_BASE", "NV_SANITIZER_INJECTION_PORT_BASE")
_TIMED = Call.TRACED | Call.TIMED
_CALLS = {
    "cuLaunchHostFunc": Call(0),
    "cuLaunch": Call.TRACED | Call.NAMES_KERNEL,
    "cuMemset": Call.TRACED,
    # Even an asynchronous copy waits, if its host memory is pageable.
    **dict.fromkeys(("cuGraphLaunch", "cuMemcpy", "Synchronize", "cuMemAllocPitch"), _TIMED),
    **dict.fromkeys(("cuMemAlloc", "cuMemHostAlloc", "cuMemCreate"), _TIMED | Call.ALLOCATES),
    **dict.fromkeys(("cuMemFree", "cuMemRelease"), _TIMED | Call.FREES),
    **dict.fromkeys(("cuMemMap", "cuMemUnmap", "cuMemHostRegister", "cuMemHostUnregister"), _TIMED),
}
_KINDS = (
    KindRule(Kind.CONCURRENT_KERNEL, Want.KERNELS, FIELDS["Kernel"]["name"][1]),
    KindRule(Kind.KERNEL, Want.SERIAL_KERNELS, FIELDS["Kernel"]["name"][1]),
    *(KindRule(kind, Want.TRANSFERS) for kind in (Kind.MEMCPY, Kind.MEMSET, Kind.MEMCPY2)),
)
_CUPTI_NAMES = [f"libcupti.so.{major}" for major in (14, 13, 12, 11.8)]
_FLUSH_MS, _SAMPLE_US = 100, 1000
# Of 4 MB each. Past this CUPTI drops records and counts them, so that a slow reader cannot use up the memory.
_MOST_BUFFERS = 256
# Rows, records and blobs. A collector empties its rings every few milliseconds, and `measure` only between
# its rounds. Pages that are never written take no memory.
_SHARED_RINGS, _OWN_RINGS = (16 << 20, 16 << 20, 8 << 20), (256 << 20, 64 << 20, 64 << 20)


class Detail(IntEnum):
    """Which of the host's calls are traced. They give work its submit time, thread and stack."""

    WORK = 0  # none
    LAUNCHES = 1  # those that submit work, wait for it or allocate
    EVERYTHING = 2

    @property
    def wanted(self) -> Want:
        return (Want(0), Want.CALLS, Want.CALLS | Want.ALL_CALLS)[self]


def probe_settings(wanted: Want, for_collector: bool = True) -> Settings:
    settings = Settings(VERSION, wanted, _FLUSH_MS, _SAMPLE_US, guest.PATIENCE_MS, _MOST_BUFFERS)
    settings.ring_bytes[:] = _SHARED_RINGS if for_collector else _OWN_RINGS
    settings.pythons[: len(PYTHONS)] = PYTHONS
    settings.calls[: len(_CALLS)] = [CallRule(part.encode(), flags) for part, flags in _CALLS.items()]
    settings.kinds[: len(_KINDS)] = _KINDS
    variables = [name for pair in guest.RANK_VARIABLES for name in pair]
    for places, names in ((settings.cupti_names, _CUPTI_NAMES), (settings.variables, variables)):
        for place, name in zip(places, names, strict=False):
            place.value = name.encode()
    settings.helper_thread = b"pt_autograd"
    return settings


def another_client() -> DeviceError:
    return DeviceError(
        "Another profiler is using CUPTI in this process (torch.profiler, Proton, JAX's profiler, "
        "Nsight, cuda-gdb or compute-sanitizer), and CUPTI serves only one. Stop it, or run without it."
    )


def cannot_trace(code: int, release: str) -> DeviceError:
    """The error for one of CUPTI's result codes when tracing was to begin."""
    if code in (NOT_COMPATIBLE, _MULTIPLE_SUBSCRIBERS):
        return another_client()
    return UnavailableError(
        f"CUPTI {release} cannot trace here (its error {code}). It may be newer than the driver, or older "
        "than the GPU. `gpugauge doctor` shows the versions."
    )


def has_other_injection() -> bool:
    """Whether the environment puts another tool into CUDA programs."""
    return any("gpugauge_probe" not in os.environ.get(name, "gpugauge_probe") for name in _INJECTIONS)


def route_nvtx() -> None:
    """Each library reads this once, at its first NVTX call, so it is set early and stays set."""
    os.environ.setdefault(NVTX_INJECTION, library()._name)


def traces_kernels() -> bool:
    """CUPTI has no call that tells. But it refuses to trace kernels in both of its ways at once."""
    try:
        cupti().call("cuptiActivityEnable", Kind.KERNEL)
    except CuptiError as error:
        return error.code == NOT_COMPATIBLE
    cupti().call("cuptiActivityDisable", Kind.KERNEL)
    return False


def switch(channel: Channel, wanted: Want) -> None:
    """Make CUPTI trace what this process's channel wants from now on. If that fails, it wants nothing."""
    probe, library = functions(), cupti()
    check_release(library.version)
    if not probe.gg_load_cupti(os.fsencode(library.path)):
        raise UnavailableError("This process was forked after CUDA had started, so it cannot use CUDA.")
    channel.header.wanted = wanted
    try:
        if code := probe.gg_apply():
            raise cannot_trace(code, library.release)
        # Once torch.profiler has run, it stays subscribed but idle for the life of the process.
        if wanted and not channel.header.subscribed and ("torch" not in sys.modules or has_other_injection()):
            raise another_client()
    except DeviceError:
        channel.header.wanted = 0
        probe.gg_apply()
        raise
    finally:
        _call_records.follow(Want(0) if channel.header.subscribed else Want(probe.gg_wanted()))


class _CallRecords:
    """Has CUPTI make records of calls, where another profiler has its callbacks. They come without stacks.

    cuptiActivityEnableLatencyTimestamps would give kernels a submit time for a tenth of the cost. But once it
    has been on, CUPTI 13.0 leaks with each traced launch.
    """

    _SWITCHES = (
        (Kind.DRIVER, "cuptiActivityEnableDriverApi"),
        (Kind.RUNTIME, "cuptiActivityEnableRuntimeApi"),
    )
    _LAUNCHES = re.compile(
        "^cu(da)?(Launch|GraphLaunch|Memcpy|Memset|Malloc|MemAlloc|Free|MemFree)|Synchronize"
    )
    _SYSTEM_THREAD_IDS = 1

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._wanted = Want(0)
        self._thread_ids = ctypes.c_int()

    def follow(self, wanted: Want) -> None:
        wanted &= Want.CALLS | Want.ALL_CALLS
        with self._lock:
            library, was, self._wanted = cupti(), self._wanted, wanted
            if wanted and not was:
                library.call("cuptiGetThreadIdType", ctypes.byref(self._thread_ids))
                library.call("cuptiSetThreadIdType", self._SYSTEM_THREAD_IDS)
            for kind, switch_name in self._SWITCHES if wanted or was else ():
                # Single functions give no records unless their kind is on, which switches on them all.
                if wanted != was:
                    library.call("cuptiActivityEnable" if wanted else "cuptiActivityDisable", kind)
                # CUPTI before 12.5 has no such switch, and records every call.
                one = getattr(library.functions, switch_name, None)
                for number, name in _functions_of(kind).items() if wanted else ():
                    functions().gg_define(Blob.TEXT, DOMAINS[kind] << 32 | number, name, len(name))
                    if one and wanted != was:
                        one(number, Want.ALL_CALLS in wanted or bool(self._LAUNCHES.search(name.decode())))
            if was and not wanted:
                library.functions.cuptiSetThreadIdType(self._thread_ids)


_call_records = _CallRecords()


@functools.cache
def _functions_of(kind: Kind) -> dict[int, bytes]:
    """The driver's or the runtime's functions by number. Release 13.5 has fewer than 1,000 of each."""
    get_name, name = cupti().functions.cuptiGetCallbackName, ctypes.c_char_p()
    numbers = (n for n in range(1, 1200) if get_name(DOMAINS[kind], n, ctypes.byref(name)) == 0)
    return {number: name.value for number in numbers if name.value}


def driver_major() -> int:
    """The newest major release of CUDA that the driver runs, or 0 without a driver. It starts no CUDA."""
    return int(driver.version().partition(".")[0]) if driver.is_installed() else 0
