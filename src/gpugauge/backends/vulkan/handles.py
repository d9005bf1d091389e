"""Handles as users hold them: integers, ctypes pointers, or the objects of the `vulkan` package."""

import ctypes
import functools
import operator
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from gpugauge.model.errors import InputError, UnavailableError

# A dispatchable handle is an address. A smaller number is an index or a count in the wrong place.
_LOWEST_ADDRESS = 4096


def address_of(handle: Any, kind: str) -> int:
    """The integer behind a handle of `kind`, such as "VkDevice"."""
    address = 0
    if hasattr(handle, "__index__"):
        address = operator.index(handle)
    elif type(handle).__module__ == "_cffi_backend":
        if _ffi().typeof(handle).cname in (f"struct {kind}_T *", "void *"):
            address = int(_ffi().cast("uintptr_t", handle))
    elif isinstance(handle, ctypes.c_void_p | ctypes._Pointer):
        address = ctypes.cast(handle, ctypes.c_void_p).value or 0
    if not _LOWEST_ADDRESS <= address < 2**64:
        raise InputError(
            f"Expected a {kind}, as an integer or an object of the vulkan package, but got {handle!r}."
        )
    return address


@functools.cache
def _ffi() -> Any:
    return sys.modules["_cffi_backend"].FFI()


def as_object(kind: str, address: int) -> object:
    """The `vulkan` package's object for a handle."""
    try:
        return import_module("vulkan").ffi.cast(kind, address)
    except ImportError:
        raise UnavailableError("The vulkan package is not installed. Run: pip install vulkan") from None


def handle_converter(device: object) -> Callable[[int], object]:
    """Gives a function that turns a command buffer's address into the form that `device` has."""
    ffi = getattr(sys.modules.get("vulkan"), "ffi", None)
    if ffi is not None and isinstance(device, ffi.CData) and ffi.typeof(device) is ffi.typeof("VkDevice"):
        return functools.partial(as_object, "VkCommandBuffer")
    return int
