"""The hook of each OpenGL, GLX and EGL function that the layer watches."""

import re
import threading
from collections.abc import Callable
from ctypes import c_char_p
from functools import partial
from time import perf_counter_ns

from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.functions import WindowSystem
from gpugauge.layers.hooks import MEMORY, Hook, mute
from gpugauge.layers.log import ASKED_COUNTERS, log
from gpugauge.layers.opengl.submissions import Submissions
from gpugauge.probe.protocol import When


class _Current(threading.local):
    """This thread's context. The layer takes one up only when the program first uses it."""

    made_current: tuple[WindowSystem, int, int] | None = None  # with its display and handle
    submissions: Submissions | None = None


_current = _Current()
_contexts: dict[tuple[str, int], Submissions] = {}  # by window system and handle
_streams: dict[tuple[int, int], str] = {}  # by display and surface


def _in_use() -> Submissions | None:
    if _current.submissions is None and _current.made_current:
        (system, display, handle), _current.made_current = _current.made_current, None
        _current.submissions = _contexts[system.name, handle] = Submissions(system, display)
    return _current.submissions


def _when_in_use(method: Callable[..., None]) -> Callable[..., None]:
    def hook(*arguments: object) -> None:
        if submissions := _current.submissions or _in_use():
            method(submissions, *arguments)
        else:
            mute(1)

    return hook


# Contexts


def _flush(*_: int) -> None:
    if submissions := _current.submissions:
        submissions.close()
        submissions.read_if_due()


def _made_current(system: WindowSystem, result: int, _state: None, display: int, *arguments: int) -> None:
    if result:
        handle = arguments[-1] if arguments else 0
        _current.submissions = known = _contexts.get((system.name, handle))
        _current.made_current = (system, display, handle) if handle and not known else None
        mute(0)


def _destroy(system: WindowSystem, display: int, handle: int | None = None) -> None:
    """Without a handle, all contexts of the display go."""
    for key, submissions in list(_contexts.items()):
        if key == (system.name, handle) or (handle is None and submissions.display == display):
            del _contexts[key]
            submissions.finish(call_driver=submissions is _current.submissions)


# Flushing and waiting


def on_scope(_name: bytes | None, _commands: int) -> None:
    """A submission ends at each edge of a `gg.scope`, so that all of it belongs to one."""
    if submissions := _current.submissions:
        submissions.close()
        submissions.read_if_due()


def _wait(*_: int) -> int:
    if submissions := _current.submissions:
        submissions.close()
    return perf_counter_ns()


def _waited(name: str, _result: int, began_ns: int | None, *_: int) -> None:
    if began_ns is not None:
        log.call(name, "wait", began_ns)
        if submissions := _current.submissions:
            submissions.read()


def _map(_target: int, access: int) -> int | None:
    return _wait() if access != native.GL_WRITE_ONLY else None


def _map_range(_target: int, _offset: int, _length: int, access: int) -> int | None:
    return _wait() if access & native.GL_MAP_READ_BIT else None


def _swapped(name: str, _result: int, began_ns: int, display: int, surface: int) -> None:
    log.call(name, "wait", began_ns)
    if submissions := _in_use():
        if (display, surface) not in _streams:
            _streams[display, surface] = log.new_name("window")
        submissions.end_frame(_streams[display, surface])


def _set_interval(submissions: Submissions, *arguments: int) -> None:
    submissions.sync_interval = abs(arguments[-1])


# Debug groups, display lists, and the program's own queries


def _push_group(_source: int, _number: int, length: int, text: int) -> None:
    if text and (submissions := _current.submissions or _in_use()):
        submissions.open_label(c_char_p(text).value if length < 0 else MEMORY[text : text + length].tobytes())


def _push_marker(length: int, text: int) -> None:
    _push_group(0, 0, length or -1, text)


def _pop_group() -> None:
    if submissions := _current.submissions:
        submissions.close_label()


def _begin_list(submissions: Submissions) -> None:
    submissions.compiling = True


def _ended_list(_result: int, _began_ns: int) -> None:
    if submissions := _current.submissions:
        submissions.compiling = False
        mute(submissions.is_open)


def _own_query(submissions: Submissions, target: int | None = None) -> None:
    if submissions.counting:
        submissions.counting.leave_to_program(target)


# Commands that give the GPU work. None may have floats, which no hook passes on.
_WORK = re.compile(
    r"gl((Multi)?Draw(Arrays|Elements|RangeElements|TransformFeedback|MeshTasks|Pixels)|CallList|Begin$|Clear$"
    r"|Clear(Buffer|NamedFramebuffer)(iv|uiv|fv)|ClearTex|Blit|Copy(Image|Tex|Pixels)|Generate\w*Mipmap)"
)
_READS = re.compile(r"gl(Finish|Readn?Pixels|GetTex(ture)?Image|Get(Named)?BufferSubData)$")
_OPEN = Hook("", _when_in_use(Submissions.open), when=When.UNLESS_MUTED)
_POP, _INTERVAL = Hook("", _pop_group, when=When.WHILE_LABELS), _when_in_use(_set_interval)


def hook_for(system: WindowSystem, function: bytes) -> Hook | None:
    """The hook for one of a vendor's functions, if it has one."""
    name = re.sub("(ARB|EXT|KHR|OES)$", "", function.decode(errors="replace"))
    match name:
        case "glDispatchCompute" | "glDispatchComputeIndirect" | "glDispatchComputeGroupSize":
            return Hook("", _when_in_use(Submissions.dispatch))
        case "glFlush" | "glFenceSync":
            return Hook("", _flush)
        case "glMapBuffer" | "glMapNamedBuffer":
            return Hook("II", _map, partial(_waited, name))
        case "glMapBufferRange" | "glMapNamedBufferRange":
            return Hook("IKKI", _map_range, partial(_waited, name))
        case "glClientWaitSync":
            return Hook("", after=partial(_waited, name))
        case "glPushDebugGroup":
            return Hook("IIiK", _push_group, when=When.WHILE_LABELS)
        case "glPushGroupMarker":
            return Hook("iK", _push_marker, when=When.WHILE_LABELS)
        case "glPopDebugGroup" | "glPopGroupMarker":
            return _POP
        case "glNewList":
            return Hook("", _when_in_use(_begin_list))
        case "glEndList":
            return Hook("", after=_ended_list)
        case "glBeginQuery" | "glBeginQueryIndexed" | "glBeginPerfMonitorAMD" | "glBeginPerfQueryINTEL":
            return Hook("" if "Perf" in name else "I", _when_in_use(_own_query)) if ASKED_COUNTERS else None
        case "glXSwapBuffers" | "eglSwapBuffers" | "eglSwapBuffersWithDamage":
            return Hook("KK", _wait, partial(_swapped, name))
        case "glXMakeCurrent" | "glXMakeContextCurrent" | "eglMakeCurrent" | "eglReleaseThread":
            count = {"glXMakeCurrent": 3, "eglReleaseThread": 1}.get(name, 4)
            return Hook("K" * count, _flush, partial(_made_current, system))
        case "glXDestroyContext" | "eglDestroyContext" | "eglTerminate":
            return Hook("K" if name == "eglTerminate" else "KK", partial(_destroy, system))
        case "glXSwapIntervalMESA" | "glXSwapIntervalSGI" | "eglSwapInterval" | "glXSwapInterval":
            return Hook({"eglSwapInterval": "Ki", "glXSwapInterval": "KKi"}.get(name, "i"), _INTERVAL)
    if _READS.match(name):
        return Hook("", _wait, partial(_waited, name))
    return _OPEN if _WORK.match(name) else None
