"""Wraps a vendor of libglvnd.

libglvnd gets every GL, GLX and EGL function from its vendor's getProcAddress, so hooking that one function
reaches linked calls, dlsym and every loader library alike, with no LD_PRELOAD.
"""

import ctypes
import os
from contextlib import ExitStack
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_int, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from gpugauge.backends.graphics import loaded_path
from gpugauge.backends.opengl.loader import WindowSystem
from gpugauge.layers import hooks
from gpugauge.layers.hooks import Hook, set_word, word
from gpugauge.layers.opengl.calls import hooks_for

# Places in libglvnd's tables of functions, from libglxabi.h and libeglabi.h.
GET_CURRENT_CONTEXT = 3
GET_PROC_ADDRESS = {"GLX": 1, "EGL": 3}
IS_PATCH_SUPPORTED = {"GLX": 5, "EGL": 6}
GLX_VENDOR_NAMES_EXT = 0x20F6
_VENDOR_MAIN = CFUNCTYPE(c_int, c_uint32, c_void_p, c_void_p, c_void_p)


def egl(_version: int, exports: int, _vendor: int, imports: int) -> bool:
    """Called once the real vendor has filled in `imports`."""
    _wrap("EGL", exports, imports)
    return True


def glx(version: int, exports: int, vendor: int, imports: int) -> bool:
    """Starts the vendor that libglvnd would have chosen, and wraps it."""

    def started(library: ctypes.CDLL) -> bool:
        accepted = _VENDOR_MAIN(("__glx_Main", library))(version, exports, vendor, imports)
        return bool(accepted and word(imports + 8 * GET_PROC_ADDRESS["GLX"]))

    for name in os.environ.get("__GLX_VENDOR_LIBRARY_NAME", "").split() or _vendors_of_display():
        try:
            library = hooks.load(f"libGLX_{name}.so.0")
        except OSError:
            continue
        # libglvnd has started a vendor that the user named, and Mesa's answers only once. A copy does anew.
        if started(library) or started(_copy_of(library)):
            _wrap("GLX", exports, imports)
            return True
    return False


def _wrap(name: str, exports: int, imports: int) -> None:
    place = imports + 8 * GET_PROC_ADDRESS[name]
    current_context = PYFUNCTYPE(c_void_p)(word(exports + 8 * GET_CURRENT_CONTEXT))
    watched = hooks_for(WindowSystem(name, None, current_context, CFUNCTYPE(c_void_p, c_char_p)(word(place))))

    def looked_up(address: int, _began_ns: int, function: int) -> int | None:
        hook = watched.get(ctypes.string_at(function))
        return hooks.install(hook, address) if hook and address else None

    set_word(place, hooks.install(Hook("p", after=looked_up, counted=False), word(place)))
    set_word(imports + 8 * IS_PATCH_SUPPORTED[name], 0)  # patched entry points would go round the hooks


def _copy_of(library: ctypes.CDLL) -> ctypes.CDLL:
    descriptor = os.memfd_create("gpugauge")
    try:
        os.write(descriptor, Path(loaded_path(library, "__glx_Main")).read_bytes())
        return hooks.load(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def _vendors_of_display() -> list[str]:
    """Asks the X server which vendors serve its first screen, on a connection of our own."""
    library, libc = hooks.load("libxcb-glx.so.0"), hooks.load("libc.so.6")

    def xcb(name: str, result: Any, *arguments: Any) -> Any:
        return CFUNCTYPE(result, *map(type, arguments))((f"xcb_{name}", library))(*arguments)

    with ExitStack() as held:
        connection = c_void_p(xcb("connect", c_void_p, c_char_p(), c_void_p()))
        held.callback(xcb, "disconnect", None, connection)
        asked = xcb(
            "glx_query_server_string", c_uint32, connection, c_uint32(0), c_uint32(GLX_VENDOR_NAMES_EXT)
        )
        reply = c_void_p(
            xcb("glx_query_server_string_reply", c_void_p, connection, c_uint32(asked), c_void_p())
        )
        if not reply:
            return []
        held.callback(libc.free, reply)
        size = xcb("glx_query_server_string_string_length", c_int, reply)
        text = ctypes.string_at(xcb("glx_query_server_string_string", c_void_p, reply), size)
        return text.rstrip(b"\0").decode().split()
