"""Finds the context that is current on this thread, through EGL, GLX or WGL, and that context's functions."""

import ctypes
import os
import sys
from collections.abc import Callable, Mapping
from ctypes import c_char_p, c_void_p
from dataclasses import dataclass
from typing import Any

from gpugauge.backends.opengl.native import Signature
from gpugauge.model.errors import UnavailableError

if sys.platform == "win32":
    prototype = ctypes.WINFUNCTYPE
else:
    prototype = ctypes.CFUNCTYPE

EGL_LIBRARY = {"win32": "libEGL.dll", "darwin": "libEGL.dylib"}.get(sys.platform, "libEGL.so.1")

# The interface, its library, and its call that looks a function up. Without libGLX, libGL has GLX.
_INTERFACES = (
    ("EGL", EGL_LIBRARY, "eglGetProcAddress"),
    *(
        [("WGL", "opengl32.dll", "wglGetProcAddress")]
        if sys.platform == "win32"
        else [("GLX", "libGLX.so.0", "glXGetProcAddressARB"), ("GLX", "libGL.so.1", "glXGetProcAddressARB")]
    ),
)


@dataclass(frozen=True)
class WindowSystem:
    """EGL, GLX or WGL: how to find the current context, and the address of an OpenGL function."""

    name: str
    library: ctypes.CDLL | None
    current_context: Callable[[], int | None]
    look_up: Callable[[bytes], int | None]

    def address(self, function: str) -> int | None:
        address = self.look_up(function.encode())
        # WGL leaves OpenGL 1.1 to the library's exports, and some of its drivers say so with 1, 2, 3 or -1.
        if address is None or address <= 3 or address == c_void_p(-1).value:
            return ctypes.cast(getattr(self.library, function, 0), c_void_p).value
        return address


class Functions:
    """Declared functions as attributes, each looked up on first use."""

    def __init__(self, address: Callable[[str], int | None], declared: Mapping[str, Signature]) -> None:
        self._address = address
        self._declared = declared

    def __getattr__(self, name: str) -> Any:
        if name not in self._declared:
            raise AttributeError(name)
        if not (address := self._address(name)):
            raise UnavailableError(f"The OpenGL driver has no {name}. Update the driver.")
        function = prototype(*self._declared[name])(address)
        setattr(self, name, function)
        return function

    def unconverted(self, name: str) -> Callable[..., None]:
        """A function that takes only 32-bit integers and `byref`, without ctypes' costly conversions."""
        return prototype(None)(ctypes.cast(getattr(self, name), c_void_p).value)  # type: ignore[arg-type]


_found: dict[str, WindowSystem] = {}


def current_window_system() -> WindowSystem | None:
    """EGL, GLX or WGL, whichever has a context on this thread, or None. It loads no library."""
    for interface in _INTERFACES:
        system = _window_system(*interface)
        if system is not None and system.current_context():
            return system
    return None


def load_egl() -> WindowSystem:
    try:
        library = ctypes.CDLL(EGL_LIBRARY)
    except OSError as error:
        raise UnavailableError(
            f"A headless OpenGL context needs EGL, which did not load: {error}. Install it (on Debian and "
            "Ubuntu: libegl1), or make a context with GLFW or moderngl and use gg.OpenGL()."
        ) from None
    return _bind("EGL", library, "eglGetProcAddress")


def _window_system(name: str, file: str, look_up: str) -> WindowSystem | None:
    if file not in _found and (library := _if_loaded(file)) is not None:
        _found[file] = _bind(name, library, look_up)
    return _found.get(file)


def _bind(name: str, library: ctypes.CDLL, look_up: str) -> WindowSystem:
    # Every mark makes this call. It cannot block, so it keeps the GIL.
    current = ctypes.PYFUNCTYPE(c_void_p)((f"{look_up[:3]}GetCurrentContext", library))
    return WindowSystem(name, library, current, prototype(c_void_p, c_char_p)((look_up, library)))


def _if_loaded(file: str) -> ctypes.CDLL | None:
    if sys.platform == "win32":
        module = prototype(c_void_p, ctypes.c_wchar_p)(("GetModuleHandleW", ctypes.windll.kernel32))
        return ctypes.CDLL(file) if module(file) else None
    try:
        return ctypes.CDLL(file, mode=os.RTLD_NOLOAD)
    except OSError:
        return None
