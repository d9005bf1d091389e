"""Finds the context that is current on this thread, through EGL, GLX or WGL, and that context's functions."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from dataclasses import dataclass
from typing import Any

from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.native import Signature
from gpugauge.model.errors import DeviceError, UnavailableError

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
        self.unconverted = functools.cache(self._unconverted)
        # For the calls that each timestamp takes: their functions, and what turns addresses into arguments.
        self.hot: Callable[[str], Callable[..., None]] = self.unconverted
        self.pointers: Callable[[range], Iterable[object]] = functools.partial(map, c_void_p)

    def __getattr__(self, name: str) -> Any:
        if name not in self._declared:
            raise AttributeError(name)
        if not (address := self._address(name)):
            raise UnavailableError(f"The OpenGL driver has no {name}. Update the driver.")
        function = prototype(*self._declared[name])(address)
        setattr(self, name, function)
        return function

    def _unconverted(self, name: str) -> Callable[..., None]:
        """A function that takes only 32-bit integers and pointers, without ctypes' costly conversions."""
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


class GLError(DeviceError):
    """The driver refused `call` with the error `code`."""

    def __init__(self, message: str, call: str = "", code: int = 0) -> None:
        super().__init__(message)
        self.call = call
        self.code = code


@contextmanager
def checked(gl: Functions, has_debug_output: bool, call: str, advice: str) -> Iterator[None]:
    theirs = _take_errors(gl)
    # The program's debug callback is to hear neither our errors nor its own twice. PyOpenGL's raises them.
    silenced = has_debug_output and gl.glIsEnabled(native.GL_DEBUG_OUTPUT)
    if silenced:
        gl.glDisable(native.GL_DEBUG_OUTPUT)
    try:
        if lost := [code for code in theirs if code not in _PROVOKE]:
            raise DeviceError(
                f"{_describe(lost[0])} was pending in the OpenGL context before gpugauge called {call}. "
                "Mend the program's call that caused it."
            )
        yield
        if ours := _take_errors(gl):
            raise GLError(f"{call} failed with {_describe(ours[0])}. {advice}".strip(), call, ours[0])
    except BaseException:
        _take_errors(gl)
        raise
    finally:
        for code in theirs:
            if code in _PROVOKE:
                _PROVOKE[code](gl)
        if silenced:
            gl.glEnable(native.GL_DEBUG_OUTPUT)


def _describe(code: int) -> str:
    return f"{native.ERROR_NAMES.get(code, 'an unknown error')} ({code:#06x})"


def _take_errors(gl: Functions) -> list[int]:
    codes = []
    # A driver may keep a flag for each kind of error, and a lost context may report one for ever.
    while (code := gl.glGetError()) != native.GL_NO_ERROR and code not in codes:
        codes.append(code)
    return codes


def _clear_incomplete_framebuffer(gl: Functions) -> None:
    bound, empty = c_int(), c_uint()
    gl.glGetIntegerv(native.GL_DRAW_FRAMEBUFFER_BINDING, byref(bound))
    gl.glGenFramebuffers(1, byref(empty))
    gl.glBindFramebuffer(native.GL_DRAW_FRAMEBUFFER, empty)
    gl.glClear(native.GL_COLOR_BUFFER_BIT)
    gl.glBindFramebuffer(native.GL_DRAW_FRAMEBUFFER, bound.value)
    gl.glDeleteFramebuffers(1, byref(empty))


_PROVOKE: dict[int, Callable[[Functions], object]] = {
    native.GL_INVALID_ENUM: lambda gl: gl.glIsEnabled(0),
    native.GL_INVALID_VALUE: lambda gl: gl.glDeleteQueries(-1, None),
    native.GL_INVALID_OPERATION: lambda gl: gl.glGetQueryObjectuiv(
        0, native.GL_QUERY_RESULT, byref(c_uint())
    ),
    native.GL_INVALID_FRAMEBUFFER_OPERATION: _clear_incomplete_framebuffer,
}
