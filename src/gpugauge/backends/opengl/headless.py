"""A context without a window, made through EGL. A test compares its declarations with Khronos's headers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from ctypes import Array, byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

from gpugauge.backends.opengl.functions import Functions, current_window_system, load_egl
from gpugauge.backends.opengl.native import Signature
from gpugauge.model.errors import InputError, UnavailableError

EGL_NOT_INITIALIZED = 0x3001
EGL_BAD_ACCESS = 0x3002
EGL_BAD_ALLOC = 0x3003
EGL_BAD_ATTRIBUTE = 0x3004
EGL_BAD_CONFIG = 0x3005
EGL_BAD_DISPLAY = 0x3008
EGL_BAD_MATCH = 0x3009
EGL_BAD_PARAMETER = 0x300C
ERROR_NAMES = {code: name for name, code in vars().items() if name.startswith("EGL_")}  # those above

EGL_NONE = 0x3038
EGL_EXTENSIONS = 0x3055
EGL_DRAW = 0x3059
EGL_READ = 0x305A
EGL_OPENGL_ES_API = 0x30A0
EGL_OPENGL_API = 0x30A2
EGL_PLATFORM_DEVICE_EXT = 0x313F
EGL_PLATFORM_SURFACELESS_MESA = 0x31DD

EGL_SURFACE_TYPE = 0x3033
EGL_PBUFFER_BIT = 0x0001
EGL_RENDERABLE_TYPE = 0x3040
EGL_OPENGL_BIT = 0x0008
EGL_OPENGL_ES3_BIT = 0x0040
EGL_ALPHA_SIZE = 0x3021
EGL_DEPTH_SIZE = 0x3025
EGL_HEIGHT = 0x3056
EGL_WIDTH = 0x3057

EGL_CONTEXT_MAJOR_VERSION = 0x3098
EGL_CONTEXT_MINOR_VERSION = 0x30FB
EGL_CONTEXT_OPENGL_PROFILE_MASK = 0x30FD
EGL_CONTEXT_OPENGL_CORE_PROFILE_BIT = 0x0001
EGL_CONTEXT_OPENGL_COMPATIBILITY_PROFILE_BIT = 0x0002

FUNCTIONS: dict[str, Signature] = {
    "eglGetError": (c_int,),
    "eglQueryString": (c_char_p, c_void_p, c_int),
    "eglQueryDevicesEXT": (c_uint, c_int, c_void_p, c_void_p),
    "eglQueryDeviceStringEXT": (c_char_p, c_void_p, c_int),
    "eglGetPlatformDisplayEXT": (c_void_p, c_uint, c_void_p, c_void_p),
    "eglGetDisplay": (c_void_p, c_void_p),
    "eglInitialize": (c_uint, c_void_p, c_void_p, c_void_p),
    "eglQueryAPI": (c_uint,),
    "eglBindAPI": (c_uint, c_uint),
    "eglChooseConfig": (c_uint, c_void_p, c_void_p, c_void_p, c_int, c_void_p),
    "eglGetConfigAttrib": (c_uint, c_void_p, c_void_p, c_int, c_void_p),
    "eglCreatePbufferSurface": (c_void_p, c_void_p, c_void_p, c_void_p),
    "eglDestroySurface": (c_uint, c_void_p, c_void_p),
    "eglCreateContext": (c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "eglDestroyContext": (c_uint, c_void_p, c_void_p),
    "eglMakeCurrent": (c_uint, c_void_p, c_void_p, c_void_p, c_void_p),
    "eglGetCurrentDisplay": (c_void_p,),
    "eglGetCurrentSurface": (c_void_p, c_int),
    "eglGetCurrentContext": (c_void_p,),
}


_MOST_DEVICES = 64
_MOST_CONFIGS = 1024


def devices() -> list[int]:
    """EGL's devices, hardware first."""
    return _devices(_egl())


def make_current(device: int | None, es: bool, size: tuple[int, int]) -> ExitStack:
    """Makes a context current. Closing the result destroys it and brings back the one before it."""
    if not isinstance(size, Sequence) or [isinstance(side, int) and side > 0 for side in size] != [True] * 2:
        raise InputError(f"size is a width and a height in pixels, as in (1920, 1080); got {size!r}.")
    system = current_window_system()
    if system is not None and system.name != "EGL":
        raise UnavailableError(
            f"A headless context cannot be made while a {system.name} context is current on this thread. "
            "Use that one with gg.OpenGL(), or release it first."
        )
    egl, failures = _egl(), []
    for display in _displays(egl, device):
        try:
            return _make_current_on(egl, display, es, size)
        except UnavailableError as error:
            failures.append(str(error))
    raise UnavailableError(
        f"EGL could not make an {'OpenGL ES 3.0' if es else 'OpenGL 3.3'} context: "
        f"{'; '.join(dict.fromkeys(failures))}. Install your GPU's driver, or Mesa's software one (on "
        "Debian and Ubuntu: libegl-mesa0 and libgl1-mesa-dri)."
    )


def _egl() -> Functions:
    return Functions(load_egl().address, FUNCTIONS)


def _offers(egl: Functions, extension: bytes) -> bool:
    return extension in (egl.eglQueryString(None, EGL_EXTENSIONS) or b"").split()


def _is_software(egl: Functions, device: int) -> bool:
    return b"EGL_MESA_device_software" in (egl.eglQueryDeviceStringEXT(device, EGL_EXTENSIONS) or b"")


def _devices(egl: Functions) -> list[int]:
    found, count = (c_void_p * _MOST_DEVICES)(), c_int()
    # ANGLE can open a device, but not list them.
    can_list = _offers(egl, b"EGL_EXT_device_enumeration") or _offers(egl, b"EGL_EXT_device_base")
    if can_list and _offers(egl, b"EGL_EXT_platform_device"):
        egl.eglQueryDevicesEXT(len(found), found, byref(count))
    return sorted(filter(None, found[: count.value]), key=lambda device: _is_software(egl, device))


def _displays(egl: Functions, index: int | None) -> Iterator[int | None]:
    """The displays to try, best first."""
    found = _devices(egl)
    if index is not None:
        if index not in range(len(found)):
            raise InputError(f"There is no OpenGL device {index!r}: EGL has {len(found)}, counted from 0.")
        yield egl.eglGetPlatformDisplayEXT(EGL_PLATFORM_DEVICE_EXT, found[index], None)
        return
    for device in found:
        if not _is_software(egl, device):
            yield egl.eglGetPlatformDisplayEXT(EGL_PLATFORM_DEVICE_EXT, device, None)
    # Here Mesa looks for hardware in ways of its own, and then falls back to software.
    if _offers(egl, b"EGL_MESA_platform_surfaceless"):
        yield egl.eglGetPlatformDisplayEXT(EGL_PLATFORM_SURFACELESS_MESA, None, None)
    else:
        yield egl.eglGetDisplay(None)


def _make_current_on(egl: Functions, display: int | None, es: bool, size: tuple[int, int]) -> ExitStack:
    # The display is never terminated: it is one object for the whole process, and others may be using it.
    _call(egl, "eglInitialize", display, None, None)
    config = _config(egl, display, es)
    surfaces = map(egl.eglGetCurrentSurface, (EGL_DRAW, EGL_READ))
    before = egl.eglGetCurrentDisplay() or display, *surfaces, egl.eglGetCurrentContext()
    with ExitStack() as undo:
        sides = _attributes(EGL_WIDTH, size[0], EGL_HEIGHT, size[1])
        surface = _call(egl, "eglCreatePbufferSurface", display, config, sides)
        undo.callback(egl.eglDestroySurface, display, surface)
        undo.callback(egl.eglBindAPI, egl.eglQueryAPI())
        context = _context(egl, display, config, es)
        undo.callback(egl.eglDestroyContext, display, context)
        _call(egl, "eglMakeCurrent", display, surface, surface, context)
        undo.callback(_leave, egl, context, before)
        return undo.pop_all()


def _leave(egl: Functions, context: int, before: tuple[int | None, ...]) -> None:
    # The context from before may have been destroyed since.
    if egl.eglGetCurrentContext() == context and not egl.eglMakeCurrent(*before):
        egl.eglMakeCurrent(egl.eglGetCurrentDisplay(), None, None, None)


def _config(egl: Functions, display: int | None, es: bool) -> c_void_p:
    kinds = (
        EGL_SURFACE_TYPE,
        EGL_PBUFFER_BIT,
        EGL_RENDERABLE_TYPE,
        EGL_OPENGL_ES3_BIT if es else EGL_OPENGL_BIT,
    )
    wanted = _attributes(*kinds, EGL_ALPHA_SIZE, 8, EGL_DEPTH_SIZE, 24)
    configs, count = (c_void_p * _MOST_CONFIGS)(), c_int()
    _call(egl, "eglChooseConfig", display, wanted, configs, len(configs), byref(count))
    if not count:
        raise UnavailableError("eglChooseConfig found no configuration for drawing off screen")

    def alpha_bits(config: int | None) -> int:
        bits = c_int()
        _call(egl, "eglGetConfigAttrib", display, config, EGL_ALPHA_SIZE, byref(bits))
        return bits.value

    # EGL lists the deepest colours first, and 16 bits for each would double the traffic of every draw.
    return c_void_p(min(configs[: count.value], key=alpha_bits))


def _context(egl: Functions, display: int | None, config: c_void_p, es: bool) -> Any:
    """Makes a context. Drivers give their newest version that is compatible with the one asked for."""
    _call(egl, "eglBindAPI", EGL_OPENGL_ES_API if es else EGL_OPENGL_API)
    major = (EGL_CONTEXT_MAJOR_VERSION, 3)
    if es:
        return _call(egl, "eglCreateContext", display, config, None, _attributes(*major))
    profile = (*major, EGL_CONTEXT_MINOR_VERSION, 3, EGL_CONTEXT_OPENGL_PROFILE_MASK)
    compatible = _attributes(*profile, EGL_CONTEXT_OPENGL_COMPATIBILITY_PROFILE_BIT)
    core = _attributes(*profile, EGL_CONTEXT_OPENGL_CORE_PROFILE_BIT)
    return egl.eglCreateContext(display, config, None, compatible) or _call(
        egl, "eglCreateContext", display, config, None, core
    )


def _attributes(*words: int) -> Array[c_int]:
    return (c_int * (len(words) + 1))(*words, EGL_NONE)


def _call(egl: Functions, name: str, *arguments: object) -> Any:
    if result := getattr(egl, name)(*arguments):
        return result
    code = egl.eglGetError()
    raise UnavailableError(f"{name} failed with {ERROR_NAMES.get(code, 'the code')} ({code:#x})")
