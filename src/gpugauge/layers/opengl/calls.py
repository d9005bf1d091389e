"""The hook of each OpenGL, GLX and EGL function that the layer watches."""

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
        submissions.counting.give_way(target)


_DRAWS = """
    Begin CallList CallLists Clear ClearBufferiv ClearBufferuiv ClearBufferfv ClearNamedFramebufferiv
    ClearNamedFramebufferuiv ClearNamedFramebufferfv ClearTexImage BlitFramebuffer GenerateMipmap
    GenerateTextureMipmap DrawPixels CopyPixels DrawArrays DrawArraysInstanced DrawArraysInstancedBaseInstance
    DrawArraysIndirect DrawElements DrawElementsBaseVertex DrawElementsInstanced DrawElementsIndirect
    DrawElementsInstancedBaseVertex DrawElementsInstancedBaseInstance DrawRangeElementsBaseVertex
    DrawElementsInstancedBaseVertexBaseInstance DrawRangeElements DrawTransformFeedback MultiDrawArrays
    MultiDrawArraysIndirect MultiDrawArraysIndirectCount MultiDrawElements MultiDrawElementsBaseVertex
    MultiDrawElementsIndirect MultiDrawElementsIndirectCount
""".split()  # noqa: SIM905
_READS = ("Finish", "ReadPixels", "ReadnPixels", "GetTexImage", "GetTextureImage", "GetBufferSubData")
_SWAPS = ("glXSwapBuffers", "eglSwapBuffers", "eglSwapBuffersWithDamageKHR", "eglSwapBuffersWithDamageEXT")
_POP = Hook("", _pop_group, when=When.WHILE_LABELS)
_GL_HOOKS = {
    **dict.fromkeys(_DRAWS, Hook("", _when_in_use(Submissions.open), when=When.UNLESS_MUTED)),
    **dict.fromkeys(
        ("DispatchCompute", "DispatchComputeIndirect"), Hook("", _when_in_use(Submissions.dispatch))
    ),
    **dict.fromkeys(("Flush", "FenceSync"), Hook("", _flush)),
    **{name: Hook("", _wait, partial(_waited, f"gl{name}")) for name in (*_READS, "GetNamedBufferSubData")},
    **{name: Hook("II", _map, partial(_waited, f"gl{name}")) for name in ("MapBuffer", "MapNamedBuffer")},
    **{
        name: Hook("IKKI", _map_range, partial(_waited, f"gl{name}"))
        for name in ("MapBufferRange", "MapNamedBufferRange")
    },
    "ClientWaitSync": Hook("", after=partial(_waited, "glClientWaitSync")),
    "PushDebugGroup": Hook("IIiK", _push_group, when=When.WHILE_LABELS),
    "PushGroupMarker": Hook("iK", _push_marker, when=When.WHILE_LABELS),
    "PopDebugGroup": _POP,
    "PopGroupMarker": _POP,
    "NewList": Hook("", _when_in_use(_begin_list)),
    "EndList": Hook("", after=_ended_list),
}
if ASKED_COUNTERS:
    _GL_HOOKS |= dict.fromkeys(("BeginQuery", "BeginQueryIndexed"), Hook("I", _when_in_use(_own_query)))
    _GL_HOOKS |= dict.fromkeys(
        ("BeginPerfMonitorAMD", "BeginPerfQueryINTEL"), Hook("", _when_in_use(_own_query))
    )


def hooks_for(system: WindowSystem) -> dict[bytes, Hook]:
    """The hooks of one vendor, by the names of its functions."""
    made_current, destroy = partial(_made_current, system), partial(_destroy, system)
    interval = _when_in_use(_set_interval)
    hooks = {
        **{
            f"gl{name}{end}": hook
            for name, hook in _GL_HOOKS.items()
            for end in ("", "ARB", "EXT", "KHR", "OES")
        },
        **{name: Hook("KK", _wait, partial(_swapped, name)) for name in _SWAPS},
        "glXMakeCurrent": Hook("KKK", _flush, made_current),
        **dict.fromkeys(("glXMakeContextCurrent", "eglMakeCurrent"), Hook("KKKK", _flush, made_current)),
        "eglReleaseThread": Hook("K", _flush, made_current),
        **dict.fromkeys(("glXDestroyContext", "eglDestroyContext"), Hook("KK", destroy)),
        "eglTerminate": Hook("K", destroy),
        **dict.fromkeys(("glXSwapIntervalMESA", "glXSwapIntervalSGI"), Hook("i", interval)),
        "eglSwapInterval": Hook("Ki", interval),
        "glXSwapIntervalEXT": Hook("KKi", interval),
    }
    return {name.encode(): hook for name, hook in hooks.items()}
