"""The few calls into the CUDA driver that profiling needs."""

import ctypes
import functools
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from enum import IntEnum

from gpugauge.model.errors import DeviceError, UnavailableError

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class Attribute(IntEnum):
    """Values of CUdevice_attribute."""

    SM_COUNT = 16
    L2_BYTES = 38
    THREADS_PER_SM = 39
    SHARED_BYTES_PER_SM = 81
    REGISTERS_PER_SM = 82
    DOUBLE_SLOWDOWN = 87
    BLOCKS_PER_SM = 106
    RESERVED_SHARED_BYTES = 111  # for each block


class DriverError(DeviceError):
    def __init__(self, call: str, code: int, result: str) -> None:
        super().__init__(f"{call} failed with {result} ({code}).")
        self.result = result


@functools.cache
def load_driver_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError:
        raise UnavailableError(
            f"NVIDIA's driver ({_LIBRARY}) was not found. Install it, or in a container pass the GPU in "
            "(docker run --gpus all). `gpugauge doctor` shows what else this machine can measure on."
        ) from None


def is_installed() -> bool:
    try:
        load_driver_library()
    except UnavailableError:
        return False
    return True


def is_loaded() -> bool:
    """Whether something in this process has loaded the driver already."""
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.GetModuleHandleW(_LIBRARY))
    try:
        ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def call(name: str, *arguments: object) -> None:
    """Integers are passed as C ints, so wrap pointers and sizes in their ctypes types."""
    library = load_driver_library()
    if code := getattr(library, name)(*arguments):
        text = c_char_p()
        library.cuGetErrorName(code, byref(text))
        raise DriverError(name, code, (text.value or b"an unknown code").decode())


def _integer(name: str, *arguments: object) -> int:
    value = c_int()
    call(name, byref(value), *arguments)
    return value.value


def make_handle(name: str, *arguments: object) -> c_void_p:
    """Call a function whose first parameter receives a handle or a device address."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def initialise() -> None:
    try:
        call("cuInit", 0)
    except DriverError as error:
        raise UnavailableError(
            f"NVIDIA's driver found no usable GPU: {error} Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        ) from None


def version() -> str:
    """The newest CUDA release that the driver supports."""
    number = _integer("cuDriverGetVersion")
    return f"{number // 1000}.{number % 1000 // 10}"


def device_count() -> int:
    """0 until something has initialised the driver; asking does not."""
    count = c_int()
    return 0 if load_driver_library().cuDeviceGetCount(byref(count)) else count.value


def device_name(index: int) -> str:
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), index)
    return name.value.decode(errors="replace")


def device_uuid(index: int) -> str:
    raw = ctypes.create_string_buffer(16)
    call("cuDeviceGetUuid_v2", raw, index)
    return str(uuid.UUID(bytes=raw.raw))


def memory_bytes(index: int) -> int:
    size = c_size_t()
    call("cuDeviceTotalMem_v2", byref(size), index)
    return size.value


def attribute(index: int, which: int) -> int:
    return _integer("cuDeviceGetAttribute", which, index)


def l2_bytes(index: int) -> int:
    return attribute(index, Attribute.L2_BYTES)


def current_device() -> int | None:
    """The device of this thread's context, if it has one."""
    device = c_int()
    return None if load_driver_library().cuCtxGetDevice(byref(device)) else device.value


def devices_in_use() -> list[int]:
    """The devices on which this process has a context. Asking makes none."""
    in_use = {current_device()}
    for index in range(device_count()):
        flags, active = c_uint(), c_int()
        call("cuDevicePrimaryCtxGetState", index, byref(flags), byref(active))
        if active.value:
            in_use.add(index)
    return sorted(index for index in in_use if index is not None)


@contextmanager
def context_of(index: int) -> Iterator[c_void_p]:
    """This thread's context if it is on that device, or else the device's primary context, kept alive."""
    if current_device() == index:
        yield make_handle("cuCtxGetCurrent")
        return
    context = make_handle("cuDevicePrimaryCtxRetain", index)
    try:
        yield context
    finally:
        call("cuDevicePrimaryCtxRelease_v2", index)


def context_id(context: c_void_p) -> int:
    """Unlike a context's address, its id is never given to a later one."""
    number = c_ulonglong()
    call("cuCtxGetId", context, byref(number))
    return number.value


@contextmanager
def made_current(context: c_void_p) -> Iterator[None]:
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        make_handle("cuCtxPopCurrent_v2")


def synchronise_all() -> None:
    for index in devices_in_use():
        with context_of(index) as context, made_current(context):
            call("cuCtxSynchronize")
