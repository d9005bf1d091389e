"""What the OpenGL, Vulkan and WebGPU back ends share."""

import ctypes
import sys
from ctypes import c_char_p, c_void_p


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", c_char_p), ("base", c_void_p), ("symbol", c_char_p), ("address", c_void_p))


def loaded_path(library: ctypes.CDLL, exported: str) -> str:
    """The path of a library that was loaded by its bare name. `exported` names any of its functions."""
    if sys.platform == "win32":
        path = ctypes.create_unicode_buffer(32768)
        ctypes.windll.kernel32.GetModuleFileNameW(c_void_p(library._handle), path, len(path))
        return path.value
    found = _SymbolInfo()
    ctypes.CDLL(None).dladdr(library[exported], ctypes.byref(found))
    return str((found.file or b"").decode(errors="replace") or library._name)
