"""All that gpugauge needs of wgpu beyond its public WebGPU calls."""

import functools
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from gpugauge.backends.graphics import DEADLINE_S, wait_for
from gpugauge.model.errors import DeviceError, UnavailableError

TIMESTAMPS = "timestamp-query"
IN_ENCODERS = "timestamp-query-inside-encoders"
IN_PASSES = "timestamp-query-inside-passes"
STATISTICS = "pipeline-statistics-query"

# The methods that begin a pass, and the name of one without a label.
PASSES = {"begin_compute_pass": "compute pass", "begin_render_pass": "render pass"}

OUR_LABEL = "gpugauge"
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
    """The adapters that can write timestamps, the best first. wgpu's OpenGL adapters are left out."""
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


def is_metal(device: Any) -> bool:
    return bool(device.adapter.info["backend_type"] == "Metal")


def timestamp_period_ns(device: Any) -> float:
    """The length of a tick. WebGPU promises 1 ns, but wgpu gives the device's: 52 ns on some Intel GPUs."""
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
    """Raises DeviceError for a destroyed device. wgpu would end the process if that were given work."""
    if device._poller is None:
        raise DeviceError("The wgpu device has been destroyed. Destroy it after measuring or recording ends.")


def poll(device: Any) -> None:
    """Runs the callbacks of finished work. It never waits, and its result says nothing of other work."""
    from wgpu.backends.wgpu_native._api import ffi, libf

    libf.wgpuDevicePoll(handle(device), False, ffi.NULL)


def is_idle(device: Any) -> bool:
    done = _when_done(device)
    poll(device)
    return done()


def wait(device: Any, until: Callable[[], bool] | None = None) -> None:
    """Waits for all that has been submitted, or else for `until`. wgpu's own waits have no deadline."""
    done = until or _when_done(device)

    def has_ended() -> bool:
        poll(device)
        return done()

    if not wait_for(has_ended, DEADLINE_S):
        raise DeviceError(f"The wgpu device did not finish its work within {DEADLINE_S:g} s.")


def read_queries(device: Any, query_sets: Sequence[Any], count: int, size: int = 8) -> bytes:
    """Waits for the first `count` queries of some sets, of `size` bytes each. All must have been written."""
    if not count:
        return b""
    resolved = device.create_buffer(size=size * count, usage="QUERY_RESOLVE|COPY_SRC")
    mapped = device.create_buffer(size=size * count, usage="COPY_DST|MAP_READ")
    encoder, in_set = device.create_command_encoder(label=OUR_LABEL), query_sets[0].count
    for queries, first in zip(query_sets, range(0, count, in_set), strict=False):
        encoder.resolve_query_set(queries, 0, min(in_set, count - first), resolved, size * first)
    encoder.copy_buffer_to_buffer(resolved, 0, mapped, 0, size * count)
    device.queue.submit([encoder.finish()])
    reading = Reading(mapped, size * count)
    wait(device, reading.done)
    return reading.take()


# wgpu's callbacks name a request by its ticket.
_tickets = itertools.count(1)
_pending: set[int] = set()
_failed: set[int] = set()


@functools.cache
def _callback(status_type: str) -> Any:
    from wgpu.backends.wgpu_native._ffi import ffi, lib

    def note(status: int, _message: object, ticket: object, _: object) -> None:
        number = int(ffi.cast("uintptr_t", ticket))
        if status != getattr(lib, f"{status_type}_Success"):
            _failed.add(number)
        _pending.discard(number)

    return ffi.callback(f"void({status_type}, WGPUStringView, void *, void *)", note)


def _request(info_type: str, status_type: str) -> tuple[int, Any]:
    """A new ticket, and the structure that asks wgpu to call back with it."""
    from wgpu.backends.wgpu_native._ffi import ffi, lib

    _pending.add(ticket := next(_tickets))
    fields = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": _callback(status_type)}
    return ticket, ffi.new(f"{info_type} *", fields | {"userdata1": ffi.cast("void *", ticket)})[0]


def _when_done(device: Any) -> Callable[[], bool]:
    """Gives a function that tells whether a `poll` has seen the end of all that is submitted now."""
    from wgpu.backends.wgpu_native._api import libf

    ticket, info = _request("WGPUQueueWorkDoneCallbackInfo", "WGPUQueueWorkDoneStatus")
    libf.wgpuQueueOnSubmittedWorkDone(handle(device.queue), info)
    return lambda: ticket not in _pending


class Reading:
    """The first bytes of a buffer, on their way to the host. `poll` moves it on.

    `map_async` would set a thread waiting for the device, and the program's next submission behind that.
    """

    def __init__(self, buffer: Any, size: int) -> None:
        from wgpu.backends.wgpu_native._api import lib, libf

        self._buffer, self._size = buffer, size
        self._ticket, info = _request("WGPUBufferMapCallbackInfo", "WGPUMapAsyncStatus")
        libf.wgpuBufferMapAsync(handle(buffer), lib.WGPUMapMode_Read, 0, size, info)

    def done(self) -> bool:
        return self._ticket not in _pending

    def take(self) -> bytes:
        from wgpu.backends.wgpu_native._api import ffi, libf

        if self._ticket in _failed:
            raise DeviceError("wgpu could not read timestamps back. The device may have been lost.")
        data = bytes(
            ffi.buffer(libf.wgpuBufferGetConstMappedRange(handle(self._buffer), 0, self._size), self._size)
        )
        libf.wgpuBufferUnmap(handle(self._buffer))
        return data
