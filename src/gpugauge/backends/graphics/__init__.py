"""What the OpenGL, Vulkan and WebGPU back ends share."""

import ctypes
import os
import sys
from ctypes import c_char_p, c_void_p
from typing import Any


def library_at(function: Any) -> str:
    """The path of the loaded library that holds a ctypes function, or an address."""
    address = ctypes.cast(function, c_void_p)
    if sys.platform == "win32":
        module, path, by_address = c_void_p(), ctypes.create_unicode_buffer(32768), 4
        ctypes.windll.kernel32.GetModuleHandleExW(by_address, address, ctypes.byref(module))
        ctypes.windll.kernel32.GetModuleFileNameW(module, path, len(path))
        return path.value
    found = (c_char_p * 4)()  # a Dl_info, which begins with the path
    ctypes.CDLL(None).dladdr(address, found)
    return os.fsdecode(found[0] or b"")
