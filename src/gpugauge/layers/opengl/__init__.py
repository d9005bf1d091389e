"""The OpenGL layer, which libglvnd loads as a vendor, and which wraps the real one.

libglvnd gets every GL, GLX and EGL function from its vendor's getProcAddress, so hooking that one function
reaches linked calls, dlsym and every loader library alike, with no LD_PRELOAD.
"""

import ctypes
import functools
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_int, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from gpugauge.backends.graphics import library_at
from gpugauge.backends.opengl.functions import WindowSystem
from gpugauge.layers import hooks
from gpugauge.layers import records as r
from gpugauge.layers.hooks import WORDS, Hook, word
from gpugauge.layers.log import log
from gpugauge.layers.opengl import calls
from gpugauge.model.errors import UnavailableError

# Places in libglvnd's tables of functions, from libglxabi.h and libeglabi.h.
GET_CURRENT_CONTEXT = 3
GET_PROC_ADDRESS = {"GLX": 1, "EGL": 3}
IS_PATCH_SUPPORTED = {"GLX": 5, "EGL": 6}
GLX_VENDOR_NAMES_EXT = 0x20F6
_VENDOR_MAIN = CFUNCTYPE(c_int, c_uint32, c_void_p, c_void_p, c_void_p)


def egl(version: int, exports: int, vendor: int, imports: int) -> bool:
    """Answers __egl_Main: starts the next of the real vendors, and wraps it.

    libglvnd passes over a library that one of its vendors already has. So the real library is put into this
    vendor's place for it, and its own manifest, which comes later, then serves only where the probe does not.
    """
    if word(vendor + 8) != hooks.probe._handle:
        raise UnavailableError("This release of libglvnd keeps its vendors in a form that is not known.")
    for library in _egl_vendors(exports):
        if _start("EGL", library, (version, exports, vendor, imports)):
            WORDS[vendor + 8 >> 3] = library._handle
            return True
    return False


def glx(version: int, exports: int, vendor: int, imports: int) -> bool:
    """Answers __glx_Main: starts the vendor that libglvnd would have chosen, and wraps it."""
    hooks.load(library_at(exports))  # for good: a vendor cannot be started again and again
    arguments = version, exports, vendor, imports
    for name in (_getenv("__GLX_VENDOR_LIBRARY_NAME") or "").split() or _vendors_of_display():
        try:
            library = hooks.load(f"libGLX_{name}.so.0")
        except OSError:
            continue
        # libglvnd has started a vendor that the user named, and Mesa's answers only once. A copy does anew.
        if _start("GLX", library, arguments) or _start("GLX", _copy_of(library), arguments):
            return True
    return False


def _start(system: str, library: ctypes.CDLL, arguments: tuple[int, int, int, int]) -> bool:
    """Lets a real vendor fill in its table of functions, and hooks that. Gives whether the vendor agreed."""
    _, exports, _, imports = arguments
    place = (imports >> 3) + GET_PROC_ADDRESS[system]
    if not _VENDOR_MAIN((f"__{system.lower()}_Main", library))(*arguments) or not WORDS[place]:
        return False
    current = PYFUNCTYPE(c_void_p)(word(exports + 8 * GET_CURRENT_CONTEXT))
    found = WindowSystem(system, None, current, CFUNCTYPE(c_void_p, c_char_p)(WORDS[place]))
    hook_for = functools.cache(functools.partial(calls.hook_for, found))  # so that it takes one slot

    def looked_up(address: int, _began_ns: int, function: bytes) -> int:
        return hooks.install(hook, address) if address and (hook := hook_for(function)) else address

    WORDS[place] = hooks.install(Hook("y", after=looked_up, answers=True), WORDS[place])
    WORDS[(imports >> 3) + IS_PATCH_SUPPORTED[system]] = 0  # patched entry points would go round the hooks
    return True


def _getenv(name: str) -> str | None:
    """A variable as the program has it now. `os.environ` is a copy from when this Python started."""
    value = CFUNCTYPE(c_char_p, c_char_p)(("getenv", hooks.program))(name.encode())
    return None if value is None else os.fsdecode(value)


@functools.cache
def _egl_vendors(exports: int) -> Iterator[ctypes.CDLL]:
    """The libraries that libEGL would load after the probe, in its order. `exports` lies inside libEGL."""
    libegl, ours = library_at(exports), log.folder / r.EGL_MANIFESTS
    hooks.load(libegl)  # for good, so that it asks only once
    folders = _getenv(r.EGL_FOLDERS) or ""
    if folders == f"{ours}:{r.USUAL_EGL_FOLDERS}":  # a libEGL such as conda's has others built in
        built_in = (text for text in Path(libegl).read_bytes().split(b"\0") if b"/egl_vendor.d" in text)
        folders = f"{ours}:{os.fsdecode(next(built_in, b''))}:{r.USUAL_EGL_FOLDERS}"
    if (files := _getenv(r.EGL_FILES)) is not None:
        manifests = list(map(Path, files.split(":")))
    else:
        manifests = [one for each in folders.split(":") if each for one in sorted(Path(each).glob("*.json"))]
    libraries: dict[int, ctypes.CDLL] = {}
    for manifest in manifests:
        with suppress(OSError, ValueError, LookupError, TypeError):  # libglvnd passes over these too
            name = os.fsdecode(json.loads(manifest.read_bytes())["ICD"]["library_path"].encode())
            library = hooks.load(str(manifest.parent / name) if "/" in name else name)
            libraries.setdefault(library._handle, library)
    after = list(libraries.values())[list(libraries).index(hooks.probe._handle) + 1 :]
    return (library for library in after if hasattr(library, "__egl_Main"))


def _copy_of(library: ctypes.CDLL) -> ctypes.CDLL:
    descriptor = os.memfd_create("gpugauge")
    try:
        os.write(descriptor, Path(library_at(library["__glx_Main"])).read_bytes())
        return hooks.load(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def _vendors_of_display() -> list[str]:
    """Asks the X server which vendors serve its first screen, on a connection of our own."""
    library = hooks.load("libxcb-glx.so.0")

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
        held.callback(hooks.program.free, reply)
        size = xcb("glx_query_server_string_string_length", c_int, reply)
        text = ctypes.string_at(xcb("glx_query_server_string_string", c_void_p, reply), size)
        return text.rstrip(b"\0").decode().split()
