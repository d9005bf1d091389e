"""All that gpugauge needs of wgpu beyond its public WebGPU calls."""

import functools
import itertools
import os
import sys
import tempfile
from typing import Any

from gpugauge.model.errors import DeviceError, UnavailableError

TIMESTAMPS = "timestamp-query"
IN_ENCODERS = "timestamp-query-inside-encoders"
IN_PASSES = "timestamp-query-inside-passes"
STATISTICS = "pipeline-statistics-query"

_OLDEST_WGPU = (0, 33)
_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_APIS = ("Vulkan", "Metal", "D3D12")


def package() -> Any:
    """The `wgpu` package, or an UnavailableError that says how to install it."""
    remedy = "Install it with: pip install 'gpugauge[webgpu]'"
    try:
        import wgpu
    except ImportError:
        raise UnavailableError(f"WebGPU needs the package wgpu, which is not installed. {remedy}") from None
    if wgpu.version_info < _OLDEST_WGPU:
        oldest = ".".join(map(str, _OLDEST_WGPU))
        raise UnavailableError(f"WebGPU needs wgpu {oldest}, and {wgpu.__version__} is installed. {remedy}")
    return wgpu


def adapters() -> list[Any]:
    """Those that can write timestamps, the best first. wgpu's OpenGL adapters are left out."""
    wgpu = package()
    # Mesa complains on stderr when it looks for a window system without this, as in a container.
    unset = sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ
    if unset:
        os.environ["XDG_RUNTIME_DIR"] = tempfile.gettempdir()
    try:
        found = wgpu.gpu.enumerate_adapters_sync()
    finally:
        if unset:
            del os.environ["XDG_RUNTIME_DIR"]
    usable = [each for each in found if TIMESTAMPS in each.features and each.info["backend_type"] in _APIS]
    if not usable:
        raise UnavailableError(
            "WebGPU found no Vulkan, Metal or Direct3D 12 device that can write timestamps. Install your "
            "GPU's driver, or Mesa's software one (apt-get install libvulkan1 mesa-vulkan-drivers)."
        )
    rank = {kind: place for place, kind in enumerate(_KINDS)}
    return sorted(usable, key=lambda each: rank.get(each.info["adapter_type"], rank["Unknown"]))


def is_lavapipe(device: Any) -> bool:
    return str(device.adapter.info["device"]).startswith("llvmpipe")


def timestamp_period_ns(device: Any) -> float:
    """WebGPU promises nanoseconds, but wgpu gives the device's ticks: 52 ns each on some Intel GPUs."""
    from wgpu.backends.wgpu_native._ffi import lib

    return float(lib.wgpuQueueGetTimestampPeriod(handle(device.queue)))


def write_timestamp(commands: Any, query_set: Any, index: int) -> None:
    from wgpu.backends.wgpu_native.extras import write_timestamp

    write_timestamp(commands, query_set, index)


def bare_writer(commands: Any) -> tuple[Any, Any]:
    """The C function that writes a timestamp into an encoder or a pass, and its first argument.

    It takes a fifth of the time of wgpu's wrapper. The caller must keep `commands` alive.
    """
    from wgpu.backends.wgpu_native._ffi import lib

    return getattr(lib, type(commands)._write_timestamp_function.__name__), handle(commands)


def handle(thing: Any) -> Any:
    return thing._internal


def device_of(commands: Any) -> Any:
    return commands._device


def check_alive(device: Any) -> None:
    """wgpu ends the process if a destroyed device is given work."""
    if device._poller is None:
        raise DeviceError("The wgpu device has been destroyed. Destroy it after measuring or recording ends.")


def poll(device: Any, wait: bool) -> bool:
    """Run the callbacks of finished work, after waiting for all of it if asked. Tells if none is left."""
    from wgpu.backends.wgpu_native._api import ffi, libf

    return bool(libf.wgpuDevicePoll(handle(device), wait, ffi.NULL))


_mapped: dict[int, bool] = {}  # by ticket: whether it went well
_tickets = itertools.count(1)


@functools.cache
def _on_mapped() -> Any:
    from wgpu.backends.wgpu_native._ffi import ffi, lib

    def note(status: int, message: object, ticket: object, _: object) -> None:
        _mapped[int(ffi.cast("uintptr_t", ticket))] = status == lib.WGPUMapAsyncStatus_Success

    return ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)", note)


class Reading:
    """The first bytes of a buffer, on their way to the host. `poll` moves it on.

    `map_async` would set a thread waiting for the device, and the program's next submission behind that.
    """

    def __init__(self, buffer: Any, size: int) -> None:
        from wgpu.backends.wgpu_native._api import ffi, lib, libf

        self._buffer, self._size, self._ticket = buffer, size, next(_tickets)
        ticket = ffi.cast("void *", self._ticket)
        told = {
            "mode": lib.WGPUCallbackMode_AllowProcessEvents,
            "callback": _on_mapped(),
            "userdata1": ticket,
        }
        info = ffi.new("WGPUBufferMapCallbackInfo *", told)
        libf.wgpuBufferMapAsync(handle(buffer), lib.WGPUMapMode_Read, 0, size, info[0])

    def done(self) -> bool:
        return self._ticket in _mapped

    def take(self) -> bytes:
        from wgpu.backends.wgpu_native._api import ffi, libf

        if not _mapped.pop(self._ticket):
            raise DeviceError("wgpu could not read timestamps back. The device may have been lost.")
        data = bytes(
            ffi.buffer(libf.wgpuBufferGetConstMappedRange(handle(self._buffer), 0, self._size), self._size)
        )
        libf.wgpuBufferUnmap(handle(self._buffer))
        return data
